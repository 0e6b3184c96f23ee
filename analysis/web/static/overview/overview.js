// The overview: totals, each environment's figures, the table of episodes and provenance. #page=episodes is the table.
"use strict";

class Overview {
  root = byId("overview");
  table = new EpisodeTable();

  constructor() {
    byId("group-by").onchange = ({ target }) => changeFields({ by: target.value });
    byId("measure").onchange = ({ target }) => changeFields({ value: target.value });
  }

  async show(fields) {
    this.onlyEpisodes = fields.get("page") === "episodes";
    this.tag = fields.get("by") ?? "";
    this.measure = fields.get("value") ?? "";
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
    const offer = (picker, chosen, first, names, label) => {
      if (JSON.stringify(names) !== picker.listed)
        picker.replaceChildren(new Option(first, ""), ...names.map((name) => new Option(label(name), name)));
      Object.assign(picker, { listed: JSON.stringify(names), value: chosen });
      picker.parentElement.hidden = !names.length;
    };
    offer(byId("group-by"), this.tag, "run", site.tags, (tag) => `tags.${tag}`);
    offer(byId("measure"), this.measure, "return", site.measures, (name) => name.replace("=", " = "));
  }

  /** Draws the figures, unless they are hidden or up to date. */
  async showRuns() {
    const { tag, measure } = this,
      wanted = JSON.stringify([site.version, tag, measure]);
    if (this.onlyEpisodes || wanted === this.wanted) return;
    this.wanted = wanted;
    const forget = (error) => {
      this.wanted = null;
      throw error;
    };
    const both = [source.overview("", tag ? "" : measure), tag && source.overview(tag, measure)];
    const [ungrouped, grouped] = await Promise.all(both).catch(forget);
    if (wanted !== this.wanted) return;
    const { method, remarks, sections } = grouped || ungrouped;
    byId("method").textContent = sections.length ? method : "This database has no runs.";
    byId("remarks").replaceChildren(...remarks.map((text) => notice(capitalised(text))));
    const figures = ({ env, curves, rows }) => {
      return [
        element("h3", {}, env),
        ...(curves ? [learningCurves(curves, measure)] : []),
        runsTable(rows, Boolean(tag), measure),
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
