// One episode in the player: its pictures, and the charts of one of its agents. `header` is playback.py's `Header`.
"use strict";

/** An option for each of some episodes. Its value is the episode's position in the list. */
function episodeOptions(episodes) {
  return episodes.map(({ run, episode, reasons, total }, at) => {
    return new Option(
      `${run} · episode ${episode}${reasons.length ? ` (${reasons.join(", ")})` : ""} · ${amount(total)}`,
      at,
    );
  });
}

function isSameEpisode(a, b) {
  return a.run === b.run && a.episode === b.episode;
}

class Pane {
  static async open(choice) {
    return new Pane(await unpackAll(await source.episode(choice)));
  }

  constructor(header) {
    const { run, episode, agent, times } = header;
    Object.assign(this, { header, choice: { run, episode, agent }, root: fromTemplate("pane") });
    this.rowsByStep = times && new Map(Array.from(times, (step, row) => [step, row]));
    this.views = header.views.map((view) => new View(header, view, (step) => (view.shared ? step : this.rowAt(step))));
    this.charts = header.charts.map((chart) => new Chart(header, chart));
    this.scene = header.scene && new SceneView(header);
    this.hasFrames = Boolean(header.views[0]?.shared);
    this.screens = [...this.views];
    if (this.scene) this.screens.splice(Number(this.hasFrames), 0, this.scene);
    this.part(".views").append(...this.screens.map(({ root }) => root));
    this.part(".charts").append(...this.charts.map(({ root }) => root));
    this.addPickers();
    this.describe();
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  /** The agent's row at a step of the environment, or -1 if it did not act. */
  rowAt(step) {
    return this.rowsByStep ? (this.rowsByStep.get(step) ?? -1) : step;
  }

  addPickers() {
    const { header, choice } = this,
      agents = this.part(".agent select");
    agents.append(...header.agents.map((name) => new Option(name, name, false, name === header.agent)));
    agents.parentElement.hidden = !header.agent;
    agents.onchange = () => player.replace(this, { ...choice, agent: agents.value });
    this.part(".video").onclick = () => this.saveVideo();
    const picker = this.part(".episode");
    if (!SETTINGS.live) {
      picker.append(...episodeOptions(header.related));
      picker.value = header.related.findIndex((other) => isSameEpisode(other, header));
      picker.onchange = () => player.replace(this, header.related[picker.value]);
      return;
    }
    const number = this.part(".number input"),
      open = (episode) => player.replace(this, { run: picker.value, episode });
    picker.append(
      ...[...new Set([...site.runs, header.run])].map((name) => new Option(name, name, false, name === header.run)),
    );
    number.value = header.episode;
    picker.onchange = number.onchange = () => open(number.value);
    [".previous", ".next"].forEach((selector, side) => {
      this.part(selector).onclick = () => header.neighbours[side] !== null && open(header.neighbours[side]);
      this.part(selector).ariaDisabled = header.neighbours[side] === null;
    });
  }

  describe() {
    const { header } = this,
      several = header.agents.length > 1;
    const entry = (label, value) => element("span", {}, `${label} `, element("b", {}, value));
    const entries = [
      several && entry("its return", amount(header.agentTotal)),
      entry(several ? "all agents" : "return", amount(header.total)),
      entry("steps", whole(header.steps)),
      header.seed !== null && entry("seed", header.seed),
      header.ending && element("span", { className: "badge" }, header.ending),
      header.parent && entry("branched from", parentLink(header.parent)),
      ...header.annotations.map(([name, text]) => entry(name, text)),
    ];
    this.part(".metadata").append(...entries.filter(Boolean));
    const notices = header.omissions.map((text) => notice(text));
    for (const { step, text } of header.notes)
      if (step === null) notices.push(element("p", { className: "note" }, text));
    if (header.canRender) {
      const command = commandFor("render", header);
      notices.push(element("p", { className: "hint" }, "This episode has no frames. To add them, run ", command));
    } else if (!this.screens.length && header.seed === null) {
      const reason = "This episode has no frames, and cannot be replayed for them, since its seed is not known.";
      notices.push(element("p", { className: "hint" }, reason));
    }
    this.part(".notes").append(...notices);
  }

  async saveVideo() {
    const button = this.part(".video"),
      label = button.textContent;
    const drawsScene = this.scene && !this.hasFrames,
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

  /** Takes a newer header of the same episode, and returns false if the pane has to be built again for it. */
  accept(header) {
    const shown = (one) =>
      JSON.stringify([one.run, one.total, one.views, one.scene, one.charts, one.notes, one.annotations]);
    if (shown(header) !== shown(this.header)) return false;
    this.scene?.forget(); // It may have been replaced.
    this.header.neighbours = header.neighbours;
    this.part(".next").ariaDisabled = header.neighbours[1] === null;
    return true;
  }

  /** Loads a step's images and values, then returns a function that shows them together. */
  async prepare(step) {
    if (!this.started) {
      // The first picture does not wait for the charts, which read whole columns.
      this.started = true;
      (await this.screens[0]?.prepare(step))?.();
    }
    const shows = await Promise.all([...this.screens, ...this.charts].map((part) => part.prepare(step)));
    const tasks = this.charts.find(({ name }) => name === "info.task")?.column,
      task = await tasks?.at(Math.min(step, this.header.steps - 1)).catch(() => null);
    return () => {
      for (const show of shows) show();
      Object.assign(this.part(".task"), { hidden: !task, textContent: task?.text(0) ?? "" });
      const note = this.header.notes.find((one) => one.step === step),
        status = this.part(".status");
      status.replaceChildren(element("b", {}, `Step ${whole(step)}`), note?.text ?? this.remark(step));
      status.classList.toggle("noted", Boolean(note));
    };
  }

  remark(step) {
    const { steps, agent, times, agentTotal } = this.header,
      row = this.rowAt(step);
    if (step > steps) return `This episode ended at step ${whole(steps)}.`;
    if (step === steps) return "The final state. No decision was made on it.";
    if (row < 0) return `${agent} did not act.`;
    if (row === times?.length - 1) return `The final observation of ${agent}, which left on or after its last move.`;
    return agentTotal === null ? "The decision made here." : "The decision made here, and the reward that came back.";
  }

  close() {
    for (const chart of this.charts) chart.close();
    this.scene?.close();
  }
}
