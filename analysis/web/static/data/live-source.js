// The data of `rollbook serve`. ReportSource has the same methods, but for comparisons, SQL and videos.
"use strict";

/** For `catch`: gives nothing if what was asked for is no longer in the database. */
function unlessGone(error) {
  if (error.status !== 404) throw error;
}

class LiveSource {
  hasFailed = false; // Whether a request has failed that may work later. app.js then draws the page again.

  site(signal) {
    return this.json("api/site", {}, signal);
  }

  overview(by, value, signal) {
    return this.json("api/overview", { by, value }, signal);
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
    return this.request(`${header.base}/${what}`, {}, "text", options);
  }

  hasPlayer() {
    return true;
  }

  /** The header of a choice of run, episode and agent. */
  episode({ run, runId, episode, agent }, signal) {
    return this.json("api/episode", { run: runId ?? run, episode: episode ?? "", agent: agent ?? "" }, signal);
  }

  /** A chart, a layer, or a tile of a chart or of the scene, of the episode that has this header. */
  part(header, name) {
    return this.json(`${header.base}/${name}`);
  }

  /** The items of an asset that the scene has on a row. */
  asset(header, key, row) {
    return this.part(header, `asset-${key}-${row}`);
  }

  /** For each of some rows of a layer, null or else an image and its part that is the picture, as for `drawImage`. */
  async pictures(header, { key, size: [width, height] }, rows) {
    const { body, headers } = await this.request(`${header.base}/pictures-${key}`, { rows: rows.join("-") }, "blob");
    const strip = await createImageBitmap(body),
      absent = JSON.parse(headers.get("Absent"));
    return rows.map((_, at) => (absent[at] ? null : [strip, 0, at * height, width, height]));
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
  async save(path, parameters, signal) {
    const { body, headers } = await this.request(path, parameters, "blob", { signal });
    const name = headers.get("Content-Disposition").match(/filename\*?=(?:utf-8'')?"?([^"]*)/)[1];
    const href = URL.createObjectURL(body);
    element("a", { href, download: decodeURIComponent(name) }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async json(path, parameters, signal) {
    return fromJson((await this.request(path, parameters, "text", { signal })).body);
  }

  /** `form` is "text" or "blob". An error has the response's `status`, or else `isPassing`. */
  async request(path, parameters, form, options = {}) {
    let response, refusal;
    try {
      response = await fetch(`${path}?${new URLSearchParams(parameters ?? {})}`, options);
      if (response.ok) return { body: await response[form](), headers: response.headers };
      refusal = (await response.json()).error;
    } catch {
      options.signal?.throwIfAborted();
    }
    if (refusal) throw Object.assign(new Error(refusal), { status: response.status });
    this.hasFailed = true;
    let message = "The server does not answer. Is rollbook serve still running?";
    if (response?.ok === false) message = `The server failed (${response.status}). Its terminal may say why.`;
    if (response?.status === 403) message = "The server has a new token. Open the address that it printed.";
    throw Object.assign(new Error(message), { isPassing: true });
  }
}
