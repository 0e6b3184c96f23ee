// The data of `rollbook serve`. ReportSource has the same methods, but for comparisons, SQL and videos.
"use strict";

class LiveSource {
  site() {
    return this.json("api/site");
  }

  overview(by, value) {
    return this.json("api/overview", { by, value });
  }

  /** One page of the table of episodes, for the fields of an address. */
  async episodes(fields, signal) {
    const page = await this.json("api/episodes", fields, signal);
    const numeric = ["episode", "length", "total_reward", "discounted_return", "ending"];
    for (const row of page.rows) for (const name of numeric) row[name] = numberIn(row[name]);
    return { ...page, unlisted: 0 };
  }

  /** The run's id and the number of each listed episode, from the page's first on. */
  queue(fields) {
    return this.json("api/queue", fields);
  }

  /** Stores an "annotation" or a "note" on the episode that has this header. */
  write(header, what, content) {
    // Under the page's own policy, some browsers would hide the origin that the server checks.
    const options = { method: "POST", body: JSON.stringify(content), referrerPolicy: "same-origin" };
    return this.request(`${header.base}/${what}`, {}, undefined, options);
  }

  hasPlayer() {
    return true;
  }

  /** The header of a choice of run, episode and agent. */
  episode({ run, episode, agent }) {
    return this.json("api/episode", { run, episode, agent: agent ?? "" });
  }

  /** A chart, a layer, or a tile of a chart or of the scene, of the episode that has this header. */
  part(header, name) {
    return this.json(`${header.base}/${name}`);
  }

  /** The items of an asset that the scene has on a row. */
  asset(header, key, row) {
    return this.part(header, `asset-${key}-${row}`);
  }

  /** For each of some rows of a layer, an image and the part of it that is the picture, as `drawImage` takes them. */
  async pictures(header, { key, size: [width, height] }, rows) {
    const response = await this.request(`${header.base}/pictures-${key}`, { rows: rows.join("-") });
    const strip = await createImageBitmap(await response.blob());
    return rows.map((_, at) => [strip, 0, at * height, width, height]);
  }

  comparison(a, b, start, signal) {
    return this.json("api/comparison", { a, b, start }, signal);
  }

  sql(query, signal) {
    return this.json("api/sql", { q: query }, signal);
  }

  /** The server takes a second to start a process for queries, which can pass while the user types the first. */
  prepareForQuery() {
    this.prepared ??= this.sql("select 1").catch(() => {});
  }

  saveCsv(query, signal) {
    return this.save("api/sql.csv", { q: query }, signal);
  }

  /** `camera` is as `analysis.draw` takes it. */
  saveVideo(header, camera, signal) {
    return this.save(`${header.base}/video`, { camera: JSON.stringify(camera) }, signal);
  }

  /** Downloads through a request and not a link, so that an error is shown in place. */
  async save(...request) {
    const response = await this.request(...request);
    const name = response.headers.get("Content-Disposition").match(/filename\*?=(?:utf-8'')?"?([^"]*)/)[1];
    const href = URL.createObjectURL(await response.blob());
    element("a", { href, download: decodeURIComponent(name) }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async json(...request) {
    return fromJson(await (await this.request(...request)).text());
  }

  async request(path, fields = {}, signal = undefined, options = {}) {
    const response = await fetch(`${path}?${new URLSearchParams(fields)}`, { signal, ...options }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer. Is rollbook serve still running?");
    });
    if (response.ok) return response;
    if (response.status === 403) throw new Error("The server has a new token. Open the address that it printed.");
    const failure = { error: `The server failed (${response.status}). Its terminal may say why.` };
    throw Object.assign(new Error((await response.json().catch(() => failure)).error), { status: response.status });
  }
}
