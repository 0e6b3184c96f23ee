// Starts the front end. A page is drawn from the address and the data, and drawn again whenever either changes.
"use strict";

const POLL_MILLISECONDS = 2000;
const PAGE_TITLES = { episodes: "Episodes", compare: "Compare", sql: "SQL" };

const source = SETTINGS.live ? new LiveSource() : new ReportSource();
let site; // The `Site` of resources/site.py.

// Each page has a `root` and `show(signal)`, and perhaps `close()`, for when it is no longer shown.
const player = new Player(),
  overview = new Overview();
const pages = { overview, episodes: overview, compare: new ComparisonPage(), sql: new SqlPage(), player };
const review = SETTINGS.write ? new Review() : null;

const places = new Map(); // Where the user was on each entry of the browser's history, so that Back returns there.
let rendering = null; // Cancels the rendering that is under way.

/** Shows the page, or else why it cannot be shown. Returns false if a later call took over. */
async function render(latest = null) {
  rendering?.abort();
  const { signal } = (rendering = new AbortController()),
    name = pageName();
  let failure = null;
  try {
    source.hasFailed = false;
    site = latest ?? (await source.site(signal));
    await pages[name].show(signal);
  } catch (error) {
    failure = error;
  }
  if (signal.aborted) return false;
  showError(byId("unavailable"), failure);
  for (const [other, page] of Object.entries(pages)) {
    page.root.hidden = Boolean(failure) || page !== pages[name];
    if (page.root.hidden) page.close?.();
    byId(`to-${other}`).ariaCurrent = other === name ? "page" : null;
  }
  if (name === "player") byId("to-player").hidden = Boolean(failure);
  const title = name === "player" ? player.title() : PAGE_TITLES[name];
  document.title = [title, site?.title, "rollbook"].filter(Boolean).join(" · ");
  rendering = document.body.ariaBusy = null;
  return true;
}

/** Follows a change of the address. */
async function route() {
  const before = fields && pageName();
  if (!document.body.ariaBusy) places.set(entry, { top: scrollY, refocus: focusMemory() });
  player.stop();
  readAddress();
  complain(null);
  const { root } = pages[pageName()],
    isNewPage = root.hidden || pageName() !== before,
    place = places.get(entry);
  document.body.ariaBusy = true;
  if (!(await render()) || !isNewPage) return;
  root.focus({ preventScroll: true });
  place?.refocus();
  scrollTo(0, place?.top ?? 0);
  if (!place) root.querySelector(`section#${CSS.escape(location.hash.slice(1) || "-")}`)?.scrollIntoView();
}

/** Follows the changes of a live database, and makes up for requests that failed. */
async function followChanges() {
  try {
    const latest = document.hidden || rendering ? null : await source.site();
    if (latest && !rendering && (source.hasFailed || latest.version !== site?.version)) await render(latest);
  } catch (error) {
    source.hasFailed = true;
    showError(byId("unavailable"), error);
  }
}

function poll() {
  setTimeout(() => followChanges().then(poll), POLL_MILLISECONDS);
}

function startTheme() {
  const darkness = matchMedia("(prefers-color-scheme: dark)"),
    root = document.documentElement;
  const setTheme = (theme) => {
    root.dataset.theme = theme;
    player.update();
  };
  const followSystem = () => setTheme(sessionStorage.theme ?? (darkness.matches ? "dark" : "light"));
  byId("theme").onclick = () => setTheme((sessionStorage.theme = root.dataset.theme === "dark" ? "light" : "dark"));
  darkness.onchange = followSystem;
  followSystem();
}

byId("unstarted").remove();
document.querySelector(".masthead").hidden = false;
startTheme();
history.scrollRestoration = "manual";
if (SETTINGS.live) {
  history.replaceState(history.state, "", location.pathname + location.hash); // The cookie now holds the token.
  poll();
} else showGallery();
addEventListener("popstate", route);
addEventListener("click", ({ target }) => target.closest("a") && writeAddress(), { capture: true });
route();
