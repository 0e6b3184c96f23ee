// The table of one environment's runs: their intervals, success rates and histograms. Its rows are `Row` in runs.py.
"use strict";

function runsTable(rows, grouped, measure) {
  const ends = rows.flatMap(({ returns, bars }) => [returns.low, returns.high, ...bars.flatMap((bar) => bar.slice(0, 2))]);
  const axis = new Axis(ends, 0.01, 4),
    hasSuccess = measure !== "success" && rows.some((row) => row.success);
  const means = [...new Set(rows.map((row) => row.returns.mean).filter(Number.isFinite))].sort((a, b) => a - b);
  const heading = (label, className) => element("th", { scope: "col", className }, label);
  const labels = axis.ticks.map((tick) => svg("text", { x: axis.across(tick), y: 14 }, tickText(tick)));
  const head = element(
    "tr",
    {},
    heading(grouped ? "Group" : "Run", ""),
    heading("Episodes", "number"),
    heading("Mean", "number"),
    heading("95% interval", "number interval"),
    ...(measure ? ["Least", "Median", "Greatest"] : ["Worst", "Median", "Best"]).map((label) => heading(grouped ? `${label} run` : label, "number extra")),
    hasSuccess && heading("Success", "number success"),
    heading(svg("svg", { "aria-label": `Distribution of ${measure || "returns"}` }, ...labels), "spread"),
  );
  const table = element("table", { className: "runs" }, element("thead", {}, head));
  for (const row of rows) {
    const at = means.indexOf(row.returns.mean),
      neighbours = [means[at - 1], means[at + 1]];
    if (row.agent === null) table.append(element("tbody"));
    table.lastChild.append(runRow(row, { axis, neighbours, grouped, hasSuccess, measure }));
    if (!row.remarks.length) continue;
    const remarks = row.remarks.map((remark) => element("p", {}, remark));
    table.lastChild.append(element("tr", { className: "remarks" }, element("td", { colSpan: 9 }, ...remarks)));
  }
  return element("div", { className: "card scrolls" }, table);
}

function runRow(row, { axis, neighbours, grouped, hasSuccess, measure }) {
  const cell = (className, ...children) => element("td", { className: `number ${className}` }, ...children);
  const { n, mean, low, high, min, median, max } = row.returns;
  const more = digitsToTell(mean, [...neighbours, low, high, min, median, max]);
  const list = () => (location.hash = episodesAddress(row.runs));
  const name = element(
    "button",
    { className: "link", title: "List its episodes", onclick: list },
    ...wrappable(row.label),
  );
  return element(
    "tr",
    { className: row.agent === null ? "" : "agent" },
    element(
      "th",
      { scope: "row" },
      row.agent === null ? name : row.label,
      !row.complete && element("span", { className: "badge worst" }, "incomplete"),
      grouped && element("small", {}, counted(n || row.runs.length, "run")),
    ),
    cell("count", whole(row.episodes)),
    cell("mean", amount(mean, more)),
    cell(
      "interval",
      intervalText(row.returns, (end) => amount(end, more)),
    ),
    ...[min, median, max].map((value, at) => cell("extra", landmarkLink(amount(value, more), row, at))),
    hasSuccess && cell("success", ...successParts(row.success)),
    element("td", { className: "spread" }, histogram(row, axis, measure)),
  );
}

function intervalText({ low, high }, format) {
  return Number.isFinite(low) ? `${format(low)} to ${format(high)}` : "–";
}

function landmarkLink(text, { runs: [run], agent, landmarks, returns }, at) {
  const choice = { run, episode: landmarks[at], agent };
  if (!landmarks.length || Number.isNaN(returns.median) || !source.hasPlayer(choice)) return text;
  return element("a", { href: playerAddress([choice]), title: `Watch episode ${choice.episode}` }, text);
}

function successParts(success) {
  if (!success) return ["–"];
  const more = digitsToTell(100 * success.mean, [0, 100, 100 * success.low, 100 * success.high]);
  const percent = (rate) => `${Number(amount(100 * rate, more))}%`;
  return [percent(success.mean), success.low !== null && element("small", {}, intervalText(success, percent))];
}

function histogram(row, axis, measure) {
  const tallest = Math.max(...row.bars.map(([, , size]) => size));
  const bars = row.bars.map(([left, right, size, least, most]) => {
    const height = Math.max(2.5, (22 * size) / tallest); // One episode in 100,000 must show: readers look for it.
    const box = { x: axis.across(left), width: `${axis.place(right) - axis.place(left)}%` };
    const href = barAddress(row, least, most, measure),
      range = [...new Set([amount(least), amount(most)])].join(" to ");
    return svg(
      href ? "a" : "g",
      { class: "bar", ...(href && { href }) },
      svg("title", {}, `${counted(size, "episode")} with a ${measure ? "value" : "return"} of ${range}`),
      svg("rect", { ...box, class: "target", height: 30 }),
      svg("rect", { ...box, y: 28 - height, height }),
    );
  });
  const { mean, low, high } = row.returns;
  const whisker = Number.isFinite(low) && { x1: axis.across(low), x2: axis.across(high), y1: 34, y2: 34 };
  return svg(
    "svg",
    { role: "group", "aria-label": `Histogram of the ${measure ? "values" : "returns"} of ${row.label}` },
    ...axis.ticks.map((tick) =>
      svg("line", { class: "grid", x1: axis.across(tick), x2: axis.across(tick), y2: "100%" }),
    ),
    rovingFocus(svg("g", {}, ...bars)),
    whisker && svg("line", { class: "whisker", ...whisker }),
    Number.isFinite(mean) && svg("circle", { class: "dot", cx: axis.across(mean), cy: 34, r: 3.5 }),
  );
}

/** The table has each episode's return over all agents, so one agent's returns can be selected only with SQL. */
function barAddress({ runs, agent }, least, most, measure) {
  const filters = measure && measureFilters(measure, least, most);
  if (measure) return filters && episodesAddress(runs, filters);
  if (agent === null) return episodesAddress(runs, { total_reward_from: least, total_reward_to: most });
  const own = `agent = '${agent.replaceAll("'", "''")}' and total_reward between '${least}' and '${most}'`;
  const where = `(run, episode) in (select run, episode from agent_episodes where ${own})`;
  return SETTINGS.live && episodesAddress(runs, { where });
}

/** Tab stops at the first link of a figure, and the arrow keys reach the others. */
function rovingFocus(figure) {
  const links = [...figure.querySelectorAll("a")];
  links.forEach((link, at) => link.setAttribute("tabindex", at ? -1 : 0));
  figure.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.altKey && !event.metaKey) links[links.indexOf(event.target) + move]?.focus();
  };
  return figure;
}
