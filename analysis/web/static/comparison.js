// Two runs, seed by seed: #page=compare&a=old&b=new. The data is a `ComparisonPage` of server/run_comparison.py.
"use strict";

class ComparisonPage {
  root = byId("comparison");
  pager = new Pager(this.root.querySelector(".pager"));

  constructor() {
    for (const side of "ab") byId(`run-${side}`).onchange = ({ target }) => changeFields({ [side]: target.value, start: "" });
  }

  async show(signal) {
    const [a, b] = [fields.get("a"), fields.get("b")];
    let page = { total: 0, rows: [], remarks: [] };
    try {
      if (a && b) page = await source.comparison(a, b, firstRow(), signal);
    } catch (error) {
      page.remarks = [error.message];
    }
    signal.throwIfAborted();
    for (const side of "ab") {
      const chosen = fields.get(side) ?? "",
        names = [...new Set([...site.runs, chosen])].filter(Boolean);
      offer(byId(`run-${side}`), [["choose a run", ""], ...named(names)], chosen);
    }
    byId("change").value = page.change ? changeText(page.change) : "";
    byId("comparison-remarks").replaceChildren(...page.remarks.map((text) => notice(capitalised(text))));
    replaceKeepingFocus(this.root.querySelector("tbody"), page.rows.map((pair) => pairRow(pair, a, b)));
    this.pager.show(page.total, page.rows.length ? `${rangeText(page.rows)} of ${whole(page.total)}` : "");
  }
}

function changeText(change) {
  const more = digitsToTell(change.difference, [0, change.low, change.high]),
    format = (value) => amount(value, more);
  const interval = `95% interval ${intervalText(change, format)}`;
  return `Mean of B − A over ${counted(change.seeds, "seed")}: ${format(change.difference)} (${interval})`;
}

function pairRow(pair, a, b) {
  const { first_difference: step, agent } = pair,
    more = digitsToTell(pair.return_a, [pair.return_b]);
  const second = choiceFields({ run: b, episode: pair.episode_b, agent }, "2"),
    href = addressOf({ ...choiceFields({ run: a, episode: pair.episode_a, agent }), ...second, step });
  const link = element("a", { href }, step === null ? "none" : `step ${whole(step)}`);
  const cells = [pair.seed, amount(pair.return_a, more), amount(pair.return_b, more), amount(pair.difference), link];
  const row = rowThatOpens(link, ...cells.map((content) => element("td", { className: "number" }, content)));
  return asItem(row, "pair", pair.episode_a, pair.episode_b);
}
