// Learning curves: mean return against checkpoint step. The data is `Curves` of curves.py.
"use strict";

function learningCurves({ lines: curves, caption }, measure) {
  const points = curves.flatMap((curve) => curve.points);
  const x = new Axis(
    points.map(({ step }) => step),
    0.02,
    innerWidth < 640 ? 3 : 6,
  );
  const y = new Axis(
    points.flatMap(({ mean, low, high }) => [mean, low, high]),
    0.06,
  );
  const style = (at) => `series${at % 8} dashes${Math.floor(at / 8) % 3}`;
  const swatch = () => svg("svg", { "aria-hidden": true }, svg("line", { x2: 22, y1: 4, y2: 4 }));
  const legend = curves.map(({ label }, at) => element("li", { className: style(at) }, swatch(), label));
  if (curves.some(({ points }) => points.some(isHollow))) legend.push(element("li", {}, "○ incomplete, or a lower n"));
  if (points.some(({ mean }) => !Number.isFinite(mean))) legend.push(element("li", {}, "× no finite mean"));
  const labelled = curves.flatMap(({ label, points }) => points.map((point) => ({ label, point })));
  const placeOf = ({ step, mean }) => `${Math.round(2 * x.place(step))} ${Math.round(y.place(mean))}`,
    places = Map.groupBy(labelled, ({ point }) => placeOf(point));
  const dots = (curve) => curvePoints(curve, x, y, (point) => places.get(placeOf(point)));
  const plot = svg(
    "svg",
    { role: "group", "aria-label": "Learning curves" },
    ...y.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x2: "100%", y1: y.down(tick), y2: y.down(tick) }),
      svg("text", { class: "level", x: -8, y: y.down(tick), dy: 4 }, tickText(tick)),
    ]),
    ...x.ticks.map((tick) => svg("text", { x: x.across(tick), y: "100%", dy: 22 }, tickText(tick))),
    ...curves.map((curve, at) => svg("g", { class: style(at) }, curveLines(curve.points, x, y))),
    ...curves.map((curve, at) => rovingFocus(svg("g", { class: style(at) }, ...dots(curve)))),
  );
  const title = element("span", {}, `Mean ${measure || "return"} by checkpoint step: ${caption}`);
  const heading = element("figcaption", {}, title, element("ul", { className: "legend" }, ...legend));
  return withReading(element("figure", { className: "card curves" }, heading, plot));
}

function isHollow(point, _, line) {
  return !point.complete || line.some(({ n }) => n > point.n);
}

/** The line is broken at each point that has no finite mean, and the band at each that has no interval. */
function curveLines(points, x, y) {
  const piecesWith = (name) => {
    const pieces = [[]];
    for (const point of points) {
      if (Number.isFinite(point[name])) pieces.at(-1).push(point);
      else pieces.push([]);
    }
    return pieces;
  };
  const through = (piece, name) => piece.map((one) => `${x.place(one.step)},${100 - y.place(one[name])}`);
  const band = (piece) => {
    const outline = [...through(piece, "low"), ...through(piece, "high").reverse()].join(" ");
    return piece.length > 1 ? svg("polygon", { points: outline }) : svg("polyline", { class: "lone", points: outline });
  };
  const line = (piece) => svg("polyline", { points: through(piece, "mean").join(" ") });
  return stretched(...piecesWith("low").map(band), ...piecesWith("mean").map(line));
}

function pointText({ label, point }) {
  const { runs, step, mean, complete } = point,
    more = digitsToTell(mean, [point.low, point.high]);
  const figures = `${amount(mean, more)} (${intervalText(point, (end) => amount(end, more))}), n = ${whole(point.n)}`;
  return `${runs.length === 1 ? runs[0] : `${label}, step ${whole(step)}`}: ${figures}${complete ? "" : ", incomplete"}`;
}

/** `coinciding` gives the points of all lines at a point's place. They are drawn as rings, and each title tells of all. */
function curvePoints({ label, points }, x, y, coinciding) {
  return points.map((point, at) => {
    const { runs, step, mean } = point,
      hollow = isHollow(point, at, points),
      others = coinciding(point).filter((one) => one.point === point || one.label !== label);
    const above = others.length - 1 - others.findIndex((one) => one.point === point),
      radius = (points.length < 40 || hollow ? 4.5 : 2.5) + above * Math.min(3.5, 12 / others.length);
    const link = svg(
      "a",
      { ...(runs.length && { href: episodesAddress(runs) }), class: hollow ? "point hollow" : "point" },
      svg("title", {}, others.map(pointText).join("\n")),
      Number.isFinite(mean)
        ? svg("circle", { cx: x.across(step), cy: y.down(mean), r: radius })
        : svg("text", { class: "no-mean", x: x.across(step), y: "100%", dy: 5 }, "×"),
    );
    return asItem(link, "point", label, step);
  });
}
