// One episode in the player: its frames and scene, and one agent's track. `header` is playback.py's `Header`.
"use strict";

const REPLAY_HINTS = {
  "by id": "This episode has no frames. To add them, run ",
  "with env": "This episode has no frames. To add them, give db.render its environment.",
  "no seed": "This episode has no frames, and cannot be replayed for them, since its seed is not known.",
};

/** An option for each of some episodes. Its value is a choice, as JSON. */
function episodeOptions(episodes) {
  return episodes.map((one) => {
    const reasons = one.reasons?.length ? ` (${one.reasons.join(", ")})` : "";
    return [`${one.run} · episode ${one.episode}${reasons} · ${amount(one.total)}`, choiceText(one)];
  });
}

function choiceText({ run, runId, episode }) {
  return JSON.stringify({ run, runId, episode });
}

function isSameEpisode(a, b) {
  return (a.runId ?? a.run) === (b.runId ?? b.run) && a.episode === b.episode;
}

/** It lasts as long as its header's `base`, under which nothing changes. `describe` shows what may. */
class Pane {
  tracks = new Recent(8, (track) => track.close());

  constructor(header, side) {
    Object.assign(this, { header, side, root: asItem(fromTemplate("pane"), "pane", side) });
    this.frames = header.views[0]?.shared && new View(header, header.views[0], (step) => step);
    this.scene = header.scene && new SceneView(header);
    this.screens = [this.frames, this.scene].filter(Boolean);
    this.part(".views").append(...this.screens.map(({ root }) => root));
    this.part(".agent select").onchange = ({ target }) => changeFields({ [`agent${side}`]: target.value });
    this.part(".video").onclick = ({ detail }) => detail < 2 && this.saveVideo();
    const picker = this.part(".episode");
    if (!SETTINGS.live) {
      picker.onchange = () => player.open(JSON.parse(picker.value), side);
      return;
    }
    const number = this.part(".number input"),
      open = (episode) => episode !== null && player.open({ runId: header.runId, episode }, side);
    number.onchange = () => open(number.value);
    this.part(".previous").onclick = () => open(this.header.neighbours[0]);
    this.part(".next").onclick = () => open(this.header.neighbours[1]);
    // Another run opens at the same seed, or else at its first episode.
    const alike = (name) => this.header.related.find(({ run }) => run === name) ?? { run: name };
    picker.onchange = () => player.open(alike(picker.value), side);
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  /** The agent that the address names, if the episode has it. */
  get chosenAgent() {
    const name = fields.get(`agent${this.side}`);
    return this.header.agents.includes(name) ? name : null;
  }

  /** That of the chosen agent. Without one, it is that of the agent whose turn it is, or of the first. */
  trackAt(step) {
    const { header } = this,
      agent = this.chosenAgent ?? header.agents[header.turns?.[Math.min(step, header.steps - 1)] ?? 0];
    const own = async () => (agent === header.agent ? header : unpackAll(await source.episode({ ...header, agent })));
    return this.tracks.get(agent, async () => new Track(await own()));
  }

  showPickers() {
    const { header, chosenAgent } = this,
      agents = [...(header.turns ? [["whose turn it is", ""]] : []), ...named(header.agents)];
    offer(this.part(".agent select"), agents, chosenAgent ?? agents[0][1]);
    this.part(".agent").hidden = !header.agent;
    if (!SETTINGS.live) return offer(this.part(".episode"), episodeOptions(header.related), choiceText(header));
    offer(this.part(".episode"), named([...new Set([...site.runs, header.run])]), header.run);
    const number = this.part(".number input");
    if (!player.active || number !== document.activeElement) number.value = header.episode; // A refresh spares typing.
    [".previous", ".next"].forEach((selector, at) => (this.part(selector).ariaDisabled = header.neighbours[at] === null));
  }

  /** Takes the newest header. */
  describe(header) {
    this.header = header;
    this.showPickers();
    const fact = (label, value) => element("span", {}, `${label} `, element("b", {}, value));
    const facts = [
      fact(header.agents.length > 1 ? "all agents" : "return", amount(header.total)),
      fact("steps", whole(header.steps)),
      header.seed !== null && fact("seed", header.seed),
      header.ending && element("span", { className: "badge" }, header.ending),
      header.parent && fact("branched from", parentLink(header.parent, this.chosenAgent)),
      ...header.annotations.map(([name, text]) => fact(name, text)),
    ];
    replaceKeepingFocus(this.part(".facts"), facts.filter(Boolean));
    const agent = fields.get(`agent${this.side}`),
      command = header.replay === "by id" && commandFor("render", header),
      needsHint = command || (header.replay && !header.views.length);
    const notes = [
      agent && !this.chosenAgent && notice(`This episode has no agent "${agent}".`),
      ...header.notes.map(({ step, text }) => step === null && element("p", { className: "note" }, text)),
      needsHint && element("p", { className: "hint" }, REPLAY_HINTS[header.replay], command),
    ];
    this.part(".remarks").replaceChildren(...notes.filter(Boolean));
  }

  /** Shows a track's parts in place of another's, or none. */
  mount(track) {
    if (track === this.track) return;
    for (const { root } of [...(this.track?.views ?? []), ...(this.track?.charts ?? [])]) root.remove();
    this.track = track;
    this.part(".own").hidden = !track || this.header.agents.length < 2;
    this.part(".omissions").replaceChildren(...(track?.header.omissions ?? []).map((text) => notice(text)));
    if (!track) return;
    this.part(".own").replaceChildren(`return of ${track.header.agent} `, element("b", {}, amount(track.header.agentTotal)));
    this.part(".views").append(...track.views.map(({ root }) => root));
    this.part(".charts").append(...track.charts.map(({ root }) => root));
  }

  /** Loads a step's images and values, then returns a function that shows them together. */
  async prepare(step) {
    let failure = null;
    const track = await this.trackAt(step).catch((error) => void (failure = error)),
      screens = [...this.screens, ...(track?.views ?? [])];
    if (!this.track) {
      // The first picture does not wait for the charts, which read whole columns.
      this.mount(track);
      (await screens[0]?.prepare(step))?.();
    }
    const parts = [...screens, ...(track?.charts ?? [])].map((part) => part.prepare(step)),
      [task, ...shows] = await Promise.all([track?.taskAt(step).catch(() => null), ...parts]);
    return () => {
      this.mount(track);
      for (const show of shows) show();
      Object.assign(this.part(".task"), { hidden: !task, textContent: task ?? "" });
      const note = this.header.notes.find((one) => one.step === step),
        status = this.part(".status");
      status.replaceChildren(element("b", {}, `Step ${whole(step)}`), failure?.message ?? note?.text ?? track.remark(step));
      status.classList.toggle("noted", Boolean(note));
    };
  }

  async saveVideo() {
    const button = this.part(".video"),
      label = button.textContent;
    const drawsScene = this.scene && !this.frames,
      camera = (drawsScene && this.scene.argument) || null;
    if (!SETTINGS.live) {
      const flags = camera ? ["--camera", typeof camera === "string" ? camera : JSON.stringify(camera)] : [];
      return complain({
        message: `To save its video, ${drawsScene ? "install the extra mujoco and " : ""}run`,
        command: commandFor("video", this.header, ...flags, "-o", "episode.mp4"),
      });
    }
    if (this.saving) return this.saving.abort();
    this.saving = new AbortController();
    button.textContent = "Drawing… Cancel";
    await source.saveVideo(this.header, camera, this.saving.signal).catch(complain);
    [this.saving, button.textContent] = [null, label];
  }

  close() {
    this.saving?.abort();
    this.tracks.clear();
    this.scene?.close();
  }
}
