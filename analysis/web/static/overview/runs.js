// The table of one environment's runs: their intervals, success rates and histograms. Its rows are `Row` in runs.py.
"use strict";

// What each column sorts by. The address's field `rank` names one, with a minus sign for the greatest first.
const RANKS = {
  name: (row) => row.label,
  episodes: (row) => row.episodes,
  ...Object.fromEntries(["mean", "low", "min", "median", "max"].map((name) => [name, (row) => row.returns[name]])),
  success: (row) => row.success?.mean,
};

/** Lists of rows: each run's own, and then its agents'. What has no value comes last either way. */
function ranked(rows, rank) {
  const bodies = [];
  for (const row of rows) row.agent === null ? bodies.push([row]) : bodies.at(-1).push(row);
  const name = rank.replace(/^-/, ""),
    sign = rank === name ? 1 : -1;
  if (!Object.hasOwn(RANKS, name)) return bodies;
  const lacks = (value) => value == null || Number.isNaN(value);
  return bodies.sort(([first], [second]) => {
    const [a, b] = [first, second].map(RANKS[name]);
    return lacks(a) - lacks(b) || sign * (name === "name" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  });
}

function runsTable(rows, { env, grouped, measure, rank }) {
  const ends = rows.flatMap(({ returns, bars }) => [returns.low, returns.high, ...bars.flatMap((bar) => bar.slice(0, 2))]);
  const hasLongTicks = ends.some((end) => Math.abs(end) >= 1e5),
    axis = hasLongTicks ? new Axis(ends, 0.06, 2.5) : new Axis(ends, 0.01, 4),
    hasSuccess = measure !== "success" && rows.some((row) => row.success);
  const means = [...new Set(rows.map((row) => row.returns.mean).filter(Number.isFinite))].sort((a, b) => a - b);
  const landmarks = measure ? ["Least", "Median", "Greatest"] : ["Worst", "Median", "Best"],
    labels = [grouped ? "Group" : "Run", "Episodes", "Mean", "95% interval"];
  labels.push(...landmarks.map((label) => (grouped ? `${label} run` : label)), ...(hasSuccess ? ["Success"] : []));
  const heading = (label, at) => {
    const name = Object.keys(RANKS)[at],
      ariaSort = rank === name ? "ascending" : rank === `-${name}` ? "descending" : null;
    const button = element("button", { onclick: () => changeFields({ rank: rank === name ? `-${name}` : name }) }, label);
    return asItem(element("th", { scope: "col", className: at ? "number" : "", ariaSort }, button), "rank", env, name);
  };
  const scale = axis.ticks.map((tick) => svg("text", { x: axis.across(tick), y: 14 }, tickText(tick))),
    spread = svg("svg", { "aria-label": `Distribution of ${measure || "returns"}` }, ...scale);
  const head = element("tr", {}, ...labels.map(heading), element("th", { scope: "col", className: "spread" }, spread));
  const lines = (row) => {
    const at = means.indexOf(row.returns.mean),
      line = runRow(row, { axis, neighbours: [means[at - 1], means[at + 1]], grouped, hasSuccess, measure });
    labels.forEach((label, column) => (line.children[column].dataset.label = label)); // For a narrow screen.
    const remarks = element("td", { colSpan: 9 }, ...row.remarks.map((remark) => element("p", {}, remark)));
    asItem(line, "run", env, row.runs, row.agent);
    return [line, row.remarks.length > 0 && element("tr", { className: "remarks" }, remarks)];
  };
  const bodies = ranked(rows, rank).map((own) => element("tbody", {}, ...own.flatMap(lines)));
  const table = element("table", { className: "runs" }, element("thead", {}, head), ...bodies);
  return withReading(element("div", { className: "card" }, element("div", { className: "scrolls" }, table)));
}

function runRow(row, { axis, neighbours, grouped, hasSuccess, measure }) {
  const cell = (className, ...children) => element("td", { className: `number ${className}` }, ...children);
  const { n, mean, low, high, min, median, max } = row.returns;
  const more = digitsToTell(mean, [...neighbours, low, high, min, median, max]);
  const link = { className: "link", title: "List its episodes", href: episodesAddress(row.runs) };
  return element(
    "tr",
    { className: row.agent === null ? "" : "agent" },
    element(
      "th",
      { scope: "row" },
      row.agent === null ? element("a", link, ...wrappable(row.label)) : row.label,
      !row.complete && element("span", { className: "badge worst" }, "incomplete"),
      grouped && element("small", {}, counted(n || row.runs.length, "run")),
    ),
    cell("count", whole(row.episodes)),
    cell("mean", amount(mean, more)),
    cell("interval", intervalText(row.returns, (end) => amount(end, more))),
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
  return element("a", { href: playerAddress(choice), title: `Watch episode ${choice.episode}` }, text);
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
    const box = { x: axis.across(left), width: `${Math.max(axis.place(right) - axis.place(left), 0.8)}%` };
    const href = barAddress(row, least, most, measure),
      range = [...new Set([amount(least), amount(most)])].join(" to ");
    return svg(
      "a",
      { class: "bar", ...(href && { href }) },
      svg("title", {}, `${row.label}: ${counted(size, "episode")} with a ${measure ? "value" : "return"} of ${range}`),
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
