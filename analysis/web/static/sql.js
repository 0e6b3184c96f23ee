// The SQL page: #page=sql&q=QUERY. A row that names an episode, or a step of one, links to the player.
"use strict";

/** Only those that the database can answer. */
function exampleQueries() {
  const step = `run, episode, ${site.hasAgents ? "agent, " : ""}t`;
  return [
    ["The five worst episodes", "select run, episode, length, total_reward\nfrom episodes\norder by total_reward\nlimit 5"],
    site.hasProbs && [
      "Where was the policy least sure?",
      `select ${step}, entropy_of(probs) as entropy\nfrom steps\norder by entropy desc nulls last\nlimit 20`,
    ],
    ["The largest penalties", `select ${step}, reward\nfrom steps\norder by reward\nlimit 20`],
    ["Mean return by run", "select run, count(*) as n, avg(total_reward) as mean\nfrom episodes\ngroup by run\norder by run"],
  ].filter(Boolean);
}

class SqlPage {
  root = byId("sql");
  answered = null; // The query whose outcome is shown, and the version of the database that it ran on.

  constructor() {
    byId("query-form").onsubmit = (event) => {
      event.preventDefault();
      this.answered = null;
      changeFields({ q: byId("query").value, draft: null });
    };
    byId("query").onkeydown = (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("query-form").requestSubmit();
    };
    byId("query").oninput = ({ target }) => amend({ draft: target.value });
    byId("query").onfocus = () => source.prepareForQuery();
    byId("stop-query").onclick = () => this.request.abort();
    byId("download").onclick = ({ detail }) => detail < 2 && this.answered && !this.root.ariaBusy && this.download();
    if (SETTINGS.live) this.showHelp();
  }

  /** A query may take long, so a change of the database does not run it again while its result is on the screen. */
  show() {
    const query = fields.get("q") ?? "",
      link = ([title, q]) => asItem(element("a", { href: addressOf({ page: "sql", q }) }, title), title);
    replaceKeepingFocus(byId("examples"), exampleQueries().map((example) => element("li", {}, link(example))));
    fill(byId("query"), fields.get("draft") ?? query);
    if (query !== this.answered?.query || (this.root.hidden && this.isStale())) this.run(query);
    byId("query-stale").hidden = byId("result").hidden || !this.isStale();
  }

  isStale() {
    return this.answered?.version !== site.version;
  }

  close() {
    if (this.root.ariaBusy) this.answered = null;
    this.request?.abort();
  }

  async run(query) {
    const answered = (this.answered = { query, version: site.version });
    byId("result").hidden = byId("query-stale").hidden = byId("download").disabled = true;
    byId("query-warnings").replaceChildren();
    this.summary = "";
    const error = await this.ask(async (signal) => query.trim() && this.showResult(await source.sql(query, signal)));
    if (error?.isPassing && answered === this.answered) this.answered = null;
    return !error;
  }

  /** The file is of the result that is shown, whatever has been typed since. */
  async download() {
    const { query } = this.answered;
    if (!this.isStale() || (await this.run(query))) await this.ask((signal) => source.saveCsv(query, signal));
  }

  /** Runs one request at a time, with the Stop button shown meanwhile. Gives its error, if any. */
  async ask(send) {
    this.request?.abort();
    const request = (this.request = new AbortController());
    this.root.ariaBusy = true;
    byId("query-status").value = "Running…";
    byId("query-error").hidden = true;
    const error = await send(request.signal).then(() => null, (failure) => failure);
    if (request !== this.request) return error;
    this.root.ariaBusy = null;
    showError(byId("query-error"), error);
    byId("query-status").value = request.signal.aborted ? "Stopped." : this.summary;
    byId("query-stale").hidden = byId("result").hidden || !this.isStale();
    return error;
  }

  showResult({ columns, rows, links, more, warnings }) {
    const hasLinks = links.some(Boolean);
    const link = (to) => to && element("a", { href: playerAddress(to, to.step) }, to.step ? `Step ${to.step}` : "Open");
    const className = (at) => (columns[at].numeric ? "number" : "");
    const heading = ({ name, type }, at) =>
      element("th", { scope: "col", className: className(at), title: type }, name);
    const cell = (text, at) =>
      element("td", { className: text?.length > 60 ? "long" : className(at) }, text ?? element("small", {}, "NULL"));
    const line = (row, at) => element("tr", {}, hasLinks && element("td", {}, link(links[at])), ...row.map(cell));
    const head = element("tr", {}, hasLinks && element("th", { scope: "col" }, "Player"), ...columns.map(heading));
    byId("result").replaceChildren(
      element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map(line))),
    );
    byId("result").hidden = byId("download").disabled = false;
    byId("result").scrollTo(0, 0);
    byId("query-warnings").replaceChildren(...warnings.map((text) => notice(text)));
    this.summary = more
      ? `The first ${whole(rows.length)} rows. The download has the others too.`
      : counted(rows.length, "row");
  }

  showHelp() {
    const { seconds, memory_bytes, shown_rows, downloaded_rows } = SETTINGS.limits;
    byId("limits").textContent =
      `A query only reads. It stops at ${seconds} seconds or ${whole(memory_bytes / 2 ** 20)} MB. ` +
      `The page shows ${whole(shown_rows)} rows, and a download holds ${whole(downloaded_rows)}.`;
    byId("tables").append(...SETTINGS.tables.map(tableColumns));
  }
}

/** A table's columns, which are read when it is expanded. A click on one writes it in the query. */
function tableColumns(table) {
  const list = element("ul"),
    details = element("details", {}, element("summary", {}, table), list);
  const insert = (name) => {
    const box = byId("query"),
      text = /^[a-z_]\w*$/i.test(name) ? name : `"${name.replaceAll('"', '""')}"`;
    box.setRangeText(text, box.selectionStart, box.selectionEnd, "end");
    box.focus();
    amend({ draft: box.value });
  };
  const column = ([name, type]) => {
    const button = element("button", { className: "link", onclick: () => insert(name) }, name);
    return element("li", {}, button, element("small", { title: type }, type));
  };
  details.ontoggle = async () => {
    if (!details.open) return;
    list.replaceChildren(element("li", {}, "Loading…"));
    const described = source.sql(`describe ${table}`).then(({ rows }) => rows.map(column));
    list.replaceChildren(
      ...(await described.catch(({ message }) => [element("li", { className: "warning" }, message)])),
    );
  };
  return details;
}
