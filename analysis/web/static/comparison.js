// Two runs, seed by seed: #page=compare&a=old&b=new. The data is a `ComparisonPage` of server/run_comparison.py.
"use strict";

class ComparisonPage {
  root = byId("comparison");
  pager = new Pager(this.root.querySelector(".pager"));
  pickers = [byId("run-a"), byId("run-b")];

  constructor() {
    const [a, b] = this.pickers;
    a.onchange = b.onchange = () => changeFields({ a: a.value, b: b.value, start: "" });
  }

  show(fields) {
    document.title = `Compare · ${site.title} · rollbook`;
    this.fields = fields;
    return this.refresh();
  }

  leave() {
    this.request?.abort();
  }

  async refresh() {
    const names = ["a", "b"].map((side) => this.fields.get(side)),
      start = Number(this.fields.get("start"));
    this.pickers.forEach((picker, at) => {
      const options = site.runs.map((name) => new Option(name, name, false, name === names[at]));
      picker.replaceChildren(new Option("choose a run", ""), ...options);
    });
    this.leave();
    const { signal } = (this.request = new AbortController());
    let page = { total: 0, rows: [], remarks: [] };
    this.root.ariaBusy = true;
    try {
      if (names.every(Boolean)) page = await source.comparison(...names, start, signal);
    } catch (error) {
      page.remarks = [error.message];
    }
    if (signal.aborted) return;
    this.root.ariaBusy = null;
    byId("change").value = page.change ? changeText(page.change) : "";
    byId("comparison-remarks").replaceChildren(...page.remarks.map((text) => notice(capitalised(text))));
    replaceKeepingFocus(
      this.root.querySelector("tbody"),
      page.rows.map((pair) => pairRow(pair, names)),
    );
    const range = `${whole(start + 1)} to ${whole(start + page.rows.length)} of ${whole(page.total)}`;
    this.pager.show(start, page.total, page.rows.length ? range : "");
  }
}

function changeText(change) {
  const more = digitsToTell(change.difference, [0, change.low, change.high]),
    format = (value) => amount(value, more);
  const interval = `95% interval ${intervalText(change, format)}`;
  return `Mean of B − A over ${counted(change.seeds, "seed")}: ${format(change.difference)} (${interval})`;
}

function pairRow(pair, [a, b]) {
  const step = pair.first_difference,
    more = digitsToTell(pair.return_a, [pair.return_b]);
  const href = playerAddress(
    [
      { run: a, episode: pair.episode_a },
      { run: b, episode: pair.episode_b },
    ],
    step,
  );
  const link = element("a", { href }, step === null ? "none" : `step ${whole(step)}`);
  const cells = [pair.seed, amount(pair.return_a, more), amount(pair.return_b, more), amount(pair.difference), link];
  return rowThatOpens(link, ...cells.map((content) => element("td", { className: "number" }, content)));
}
