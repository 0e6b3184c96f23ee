// The overview: totals, each environment's figures, the table of episodes and provenance. #page=episodes is the table.
"use strict";

class Overview {
  root = byId("overview");
  table = new EpisodeTable();

  constructor() {
    byId("group-by").onchange = ({ target }) => changeFields({ by: target.value });
  }

  async show(fields) {
    this.onlyEpisodes = fields.get("page") === "episodes";
    this.tag = fields.get("by") ?? "";
    this.root.classList.toggle("only-episodes", this.onlyEpisodes);
    document.title = `${site.title} · rollbook`;
    this.showSite();
    await Promise.all([this.table.show(fields), this.showRuns()]);
  }

  async refresh() {
    this.showSite();
    await Promise.all([this.table.refresh(), this.showRuns()]);
  }

  leave() {
    this.table.leave();
  }

  showSite() {
    const total = (noun, count) => {
      return element("div", {}, element("dt", {}, count === 1 ? noun : `${noun}s`), element("dd", {}, whole(count)));
    };
    byId("title").textContent = site.title;
    byId("totals").replaceChildren(
      total("run", site.runs.length),
      total("episode", site.episodes),
      total("step", site.steps),
    );
    for (const old of this.root.querySelectorAll(":scope > .notice")) old.remove();
    const more =
      site.notices.length > 5 ? [`There are ${whole(site.notices.length - 5)} more such notices: see each run.`] : [];
    byId("runs").before(...[...site.notices.slice(0, 5), ...more].map((text) => notice(text)));
    const picker = byId("group-by");
    if (String(site.tags) !== this.listedTags) {
      picker.replaceChildren(new Option("run", ""), ...site.tags.map((tag) => new Option(`tags.${tag}`, tag)));
      this.listedTags = String(site.tags);
    }
    picker.value = this.tag;
    picker.parentElement.hidden = !site.tags.length;
  }

  /** Draws the figures, unless they are hidden or up to date. */
  async showRuns() {
    const { tag } = this,
      wanted = `${site.version} ${tag}`;
    if (this.onlyEpisodes || wanted === this.wanted) return;
    this.wanted = wanted;
    const forget = (error) => {
      this.wanted = null;
      throw error;
    };
    const [ungrouped, grouped] = await Promise.all([source.overview(), tag && source.overview(tag)]).catch(forget);
    if (wanted !== this.wanted) return;
    const { method, remarks, sections } = grouped || ungrouped;
    byId("method").textContent = sections.length ? method : "This database has no runs.";
    byId("remarks").replaceChildren(...remarks.map((text) => notice(capitalised(text))));
    const figures = ({ env, curves, rows }) => {
      return [
        element("h3", {}, env),
        ...(curves ? [learningCurves(curves)] : []),
        runsTable(rows, Boolean(tag)),
      ];
    };
    replaceKeepingFocus(byId("environments"), sections.flatMap(figures));
    this.showProvenance(ungrouped.provenance);
  }

  showProvenance(runs) {
    const box = byId("provenance").querySelector(".card");
    const opened = [...box.querySelectorAll("[open] > summary")].map((summary) => summary.textContent);
    const details = ({ name, entries, parent }) => {
      const lines = [...(parent ? [["branched from", parentLink(parent)]] : []), ...entries];
      const parts = lines.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]);
      const open = runs.length === 1 || opened.includes(name);
      return element("details", { open }, element("summary", {}, name), element("dl", {}, ...parts));
    };
    replaceKeepingFocus(box, runs.map(details));
    byId("provenance").hidden = !runs.length;
  }
}

/** The episode and step that a branch began at, as a link if it has a player. */
function parentLink(parent) {
  const step = parent.step === null ? "several steps" : `step ${whole(parent.step)}`,
    text = `${parent.run ?? "a run that is not here"} · episode ${parent.episode} · ${step}`;
  if (parent.run === null || !source.hasPlayer(parent)) return text;
  return element("a", { href: playerAddress([parent], parent.step ?? 0) }, text);
}
