// Starts the front end, shows the page that the address names, and keeps it up to date with a live database.
"use strict";

const POLL_MILLISECONDS = 2000;

const source = SETTINGS.live ? new LiveSource() : new ReportSource();
let site; // The `Site` of resources/site.py.

// Each page has a `root`, and `show(fields)`, `refresh()` for when the database has changed, and `leave()`.
const player = new Player(),
  overview = new Overview();
const pages = { overview, episodes: overview, compare: new ComparisonPage(), sql: new SqlPage(), player };
const review = SETTINGS.write ? new Review() : null;
let shown = null; // The name of the current page.

// Where the user was on each entry of the browser's history, so that Back returns there.
const places = new Map();
let entry;

function pageNamedBy(fields) {
  if (fields.has("run")) return "player";
  const name = fields.get("page");
  return name === "episodes" || (SETTINGS.live && ["compare", "sql"].includes(name)) ? name : "overview";
}

function turnTo(name) {
  if (pages[shown] !== pages[name]) pages[shown]?.leave();
  shown = name;
  for (const [other, page] of Object.entries(pages)) {
    page.root.hidden = page !== pages[name];
    byId(`to-${other}`).ariaCurrent = other === name ? "page" : null;
  }
}

/** With `stay`, the page neither scrolls nor moves the focus. */
async function route({ stay = false } = {}) {
  places.set(entry, { top: scrollY, focus: document.activeElement });
  if (!history.state) history.replaceState(Math.random(), "");
  const fields = currentFields(),
    name = pageNamedBy(fields),
    isNewPage = name !== shown,
    mine = (entry = history.state);
  const place = places.get(entry),
    { root } = pages[name];
  complain(null);
  turnTo(name);
  if (name !== "overview") Object.assign(byId(`to-${name}`), { href: location.hash, hidden: false });
  if (isNewPage) root.focus({ preventScroll: true });
  if (isNewPage && !place) scrollTo(0, 0);
  try {
    await pages[name].show(fields);
    if (name === "player") review?.show();
  } catch (error) {
    if (mine !== entry) return;
    complain(error);
    if (name !== "player") return;
    turnTo("overview");
    return overview.show(new URLSearchParams()).catch(complain);
  }
  if (stay || mine !== entry || !isNewPage) return;
  if (place?.focus.isConnected) place.focus.focus({ preventScroll: true });
  if (place) scrollTo(0, place.top);
  else root.querySelector(`section#${CSS.escape(location.hash.slice(1) || "-")}`)?.scrollIntoView();
}

async function followChanges() {
  try {
    const latest = document.hidden ? site : await source.site(),
      changed = latest.version !== site.version;
    site = latest;
    showError(byId("offline"), null);
    if (changed) await pages[shown].refresh();
    if (changed && shown === "player") review?.show();
  } catch (error) {
    showError(byId("offline"), error);
  }
  setTimeout(followChanges, POLL_MILLISECONDS);
}

function startTheme() {
  const darkness = matchMedia("(prefers-color-scheme: dark)"),
    root = document.documentElement;
  const setTheme = (theme) => {
    root.dataset.theme = theme;
    player.redraw();
  };
  const followSystem = () => setTheme(sessionStorage.theme ?? (darkness.matches ? "dark" : "light"));
  byId("theme").onclick = () => setTheme((sessionStorage.theme = root.dataset.theme === "dark" ? "light" : "dark"));
  darkness.onchange = followSystem;
  followSystem();
}

async function start() {
  byId("unstarted").remove();
  document.querySelector(".masthead").hidden = false;
  startTheme();
  history.scrollRestoration = "manual";
  // The cookie now holds the token, so the address can be sent without it.
  if (SETTINGS.live) history.replaceState(history.state, "", location.pathname + location.hash);
  site = await source.site();
  if (SETTINGS.live) setTimeout(followChanges, POLL_MILLISECONDS);
  else showGallery(site);
  const first = SETTINGS.players?.[0];
  if (first) Object.assign(byId("to-player"), { href: playerAddress([first]), hidden: false });
  addEventListener("hashchange", () => route());
  await route();
}

start().catch(complain);
