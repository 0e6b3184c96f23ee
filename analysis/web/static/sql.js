// The SQL page: #page=sql&q=QUERY. A row that names an episode, or a step of one, links to the player.
"use strict";

const EXAMPLES = {
  "The five worst episodes": "select run, episode, length, total_reward\nfrom episodes\norder by total_reward\nlimit 5",
  "Where was the policy least sure?":
    "select run, episode, t, entropy_of(probs) as entropy\nfrom steps\norder by entropy desc nulls last\nlimit 20",
  "The largest penalties": "select run, episode, t, reward\nfrom steps\norder by reward\nlimit 20",
  "Mean return by run":
    "select run, count(*) as episodes, avg(total_reward) as mean\nfrom episodes\ngroup by run\norder by run",
};

class SqlPage {
  root = byId("sql");

  constructor() {
    byId("query-form").onsubmit = (event) => {
      event.preventDefault();
      this.shown = null;
      changeFields({ q: byId("query").value });
    };
    byId("query").onkeydown = (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("query-form").requestSubmit();
    };
    byId("query").onfocus = () => source.prepareForQuery();
    byId("stop-query").onclick = () => this.leave();
    byId("download").onclick = () => this.ask((signal) => source.saveCsv(byId("query").value, signal));
  }

  async show(fields) {
    document.title = `SQL · ${site.title} · rollbook`;
    if (!byId("tables").children.length) this.showHelp();
    const query = fields.get("q") ?? "";
    if (query === this.shown) return;
    this.leave();
    byId("query").value = query;
    byId("result").hidden = byId("query-error").hidden = true;
    byId("query-warnings").replaceChildren();
    byId("query-status").value = this.summary = "";
    this.shown = null;
    if (!query.trim()) return;
    await this.ask(async (signal) => {
      this.showResult(await source.sql(query, signal));
      this.shown = query;
    });
  }

  /** A result stays as it is until the query is run again. */
  refresh() {}

  leave() {
    this.request?.abort();
  }

  /** Runs one request at a time, with the Stop button shown meanwhile. */
  async ask(send) {
    this.leave();
    const request = (this.request = new AbortController());
    byId("query-status").value = "Running…";
    byId("stop-query").hidden = false;
    const error = await send(request.signal).catch((failure) => failure);
    if (request !== this.request) return;
    showError(byId("query-error"), error);
    byId("stop-query").hidden = true;
    byId("query-status").value = request.signal.aborted ? "Stopped." : this.summary;
  }

  showResult({ columns, rows, more, warnings }) {
    const linkOf = playerLinks(columns.map(({ name }) => name.toLowerCase()));
    const className = (at) => (columns[at].numeric ? "number" : "");
    const heading = ({ name, type }, at) =>
      element("th", { scope: "col", className: className(at), title: type }, name);
    const cell = (text, at) =>
      element("td", { className: text?.length > 60 ? "long" : className(at) }, text ?? element("small", {}, "NULL"));
    const line = (row) => element("tr", {}, linkOf && element("td", {}, linkOf(row)), ...row.map(cell));
    const head = element("tr", {}, linkOf && element("th", { scope: "col" }, "Player"), ...columns.map(heading));
    byId("result").replaceChildren(
      element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map(line))),
    );
    byId("result").hidden = false;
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
    const example = ([title, q]) => element("li", {}, element("a", { href: addressOf({ page: "sql", q }) }, title));
    byId("examples").append(...Object.entries(EXAMPLES).map(example));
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

/** A function from a row to its link, or null if the columns name no episode. */
function playerLinks(names) {
  const find = (...wanted) => wanted.map((name) => names.indexOf(name)).find((at) => at >= 0);
  const [run, episode, step, agent] = [find("run", "run_id"), find("episode"), find("t", "step"), find("agent")];
  if (episode === undefined || (run === undefined && site.runs.length !== 1)) return null;
  return (row) => {
    const choice = { run: run === undefined ? site.runs[0] : row[run], episode: row[episode], agent: row[agent] };
    if (choice.run === null || !/^\d+$/.test(choice.episode)) return "";
    const t = /^\d+$/.test(row[step]) ? row[step] : null;
    return element("a", { href: playerAddress([choice], t) }, t === null ? "Open" : `Step ${t}`);
  };
}
