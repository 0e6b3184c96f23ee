// The overview: totals, each environment's figures, the table of episodes and provenance. #page=episodes is the table.
"use strict";

class Overview {
  root = byId("overview");
  table = new EpisodeTable();
  figures = new Recent(2); // By the database's version and what is asked for.

  constructor() {
    byId("group-by").onchange = ({ target }) => changeFields({ by: target.value });
    byId("measure").onchange = ({ target }) => changeFields({ value: target.value });
  }

  async show(signal) {
    const onlyEpisodes = fields.get("page") === "episodes";
    const shows = await Promise.all([this.table.prepare(signal), onlyEpisodes ? null : this.prepareRuns()]);
    signal.throwIfAborted();
    this.root.classList.toggle("only-episodes", onlyEpisodes);
    this.showSite();
    for (const show of shows) show?.();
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
    const rest = site.notices.length - 5,
      more = rest > 0 ? [`There are ${whole(rest)} more such notices: see each run.`] : [];
    byId("notices").replaceChildren(...[...site.notices.slice(0, 5), ...more].map((text) => notice(text)));
    const choose = (picker, field, first, known, label) => {
      const names = [...new Set([...known, ...fields.getAll(field)])];
      offer(picker, [[first, ""], ...names.map((name) => [label(name), name])], fields.get(field) ?? "");
      picker.parentElement.hidden = !names.length;
    };
    choose(byId("group-by"), "by", "run", site.tags, (tag) => `tags.${tag}`);
    choose(byId("measure"), "value", "return", site.measures, (name) => name.replace("=", " = "));
  }

  /** Loads the figures, and returns the function that shows them, or why there are none. */
  async prepareRuns() {
    const [tag, measure] = ["by", "value"].map((name) => fields.get(name) ?? "");
    const load = (...asked) => this.figures.get(JSON.stringify([site.version, ...asked]), () => source.overview(...asked));
    try {
      // Only the figures that are not grouped come with the runs' settings.
      const [{ provenance }, figures] = await Promise.all([load("", tag ? "" : measure), load(tag, measure)]);
      return () => this.showRuns(figures, provenance, tag, measure);
    } catch (error) {
      return () => this.showRuns({ remarks: [error.message], sections: [] }, [], tag, measure);
    }
  }

  showRuns(figures, provenance, tag, measure) {
    const { method, remarks, sections } = figures,
      rank = fields.get("rank") ?? "";
    if (figures === this.drawn?.figures && rank === this.drawn.rank) return;
    this.drawn = { figures, rank };
    byId("method").textContent = site.runs.length ? method : "This database has no runs.";
    byId("remarks").replaceChildren(...remarks.map((text) => notice(capitalised(text))));
    const parts = ({ env, curves, rows }) => [
      element("h3", {}, env),
      curves && learningCurves(curves, measure),
      runsTable(rows, { env, grouped: Boolean(tag), measure, rank }),
    ];
    replaceKeepingFocus(byId("environments"), sections.flatMap(parts).filter(Boolean));
    this.showProvenance(provenance);
  }

  showProvenance(runs) {
    const box = byId("provenance").querySelector(".card");
    const opened = [...box.querySelectorAll("[open] > summary")].map((summary) => summary.textContent);
    const details = ({ name, entries, parent }) => {
      const lines = [...(parent ? [["branched from", parentLink(parent)]] : []), ...entries];
      const parts = lines.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]);
      const open = runs.length === 1 || opened.includes(name);
      return element("details", { open }, asItem(element("summary", {}, name), name), element("dl", {}, ...parts));
    };
    replaceKeepingFocus(box, runs.map(details));
    byId("provenance").hidden = !runs.length;
  }
}

/** The episode and step that a branch began at, as a link if it has a player. */
function parentLink(parent, agent) {
  const step = parent.step === null ? "several steps" : `step ${whole(parent.step)}`,
    text = `${parent.run ?? "a run that is not here"} · episode ${parent.episode} · ${step}`;
  if (parent.runId === null || !source.hasPlayer(parent)) return text;
  return element("a", { href: playerAddress({ ...parent, agent }, parent.step ?? 0) }, text);
}
