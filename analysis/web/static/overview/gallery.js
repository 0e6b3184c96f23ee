// The cards of the episodes that have a player in a report. Each is a `PlayerCard` of report.py.
"use strict";

function showGallery() {
  const { players, rule, made, site } = SETTINGS;
  byId("rule").textContent = `${whole(players.length)} of ${counted(site.episodes, "episode")} can be played. ${rule}`;
  document.querySelector(".gallery").append(...players.map((card) => element("li", {}, playerCard(card))));
  byId("made").textContent = `Made on ${made}`;
  if (players.length) Object.assign(byId("to-player"), { href: playerAddress(players[0]), hidden: false });
}

function playerCard(card) {
  const badge = (reason) => element("span", { className: `badge ${reason.split(" ")[0]}` }, reason);
  const src = `${SETTINGS.files}/${card.folder}/poster.webp?${SETTINGS.stamp}`;
  const poster = card.poster ? [element("img", { loading: "lazy", alt: "", src })] : sparkline(card.curve);
  return element(
    "a",
    { className: "card", href: playerAddress(card) },
    element("span", { className: "poster", ariaHidden: true }, ...poster),
    element("strong", {}, ...wrappable(card.run)),
    element("span", { title: "Return" }, amount(card.total)),
    element("span", { className: "badges" }, ...card.reasons.map(badge)),
    element("small", {}, `episode ${card.episode} · ${counted(card.steps, "step")}`),
  );
}

function sparkline(returns) {
  const y = new Axis(returns, 0.1),
    point = (value, at) => `${(100 * at) / (returns.length - 1 || 1)},${100 - y.place(value)}`;
  const points = returns.flatMap((value, at) => (Number.isFinite(value) ? [point(value, at)] : [])).join(" ");
  return [
    stretched(svg("polyline", { points })),
    element("small", {}, returns.length ? "return so far" : "no rewards"),
  ];
}
