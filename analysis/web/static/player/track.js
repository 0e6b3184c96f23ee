// One agent's part of a pane: the pictures of its own columns, and its charts. `header` is playback.py's `Header`.
"use strict";

class Track {
  constructor(header) {
    this.header = header;
    this.rowsByStep = header.times && new Map(Array.from(header.times, (step, row) => [step, row]));
    const own = header.views.filter(({ shared }) => !shared);
    this.views = own.map((view) => new View(header, view, (step) => this.rowAt(step)));
    this.charts = header.charts.map((chart) => new Chart(header, chart));
  }

  /** The agent's row at a step of the environment, or -1 if it did not act. */
  rowAt(step) {
    return this.rowsByStep ? (this.rowsByStep.get(step) ?? -1) : step;
  }

  /** The text of `info.task` at a step, if there is such a column. */
  async taskAt(step) {
    const column = await this.charts.find(({ name }) => name === "info.task")?.load();
    return (await column?.at(Math.min(step, this.header.steps - 1)))?.text(0);
  }

  remark(step) {
    const { steps, agent, times, agentTotal } = this.header,
      row = this.rowAt(step);
    if (step > steps) return `This episode ended at step ${whole(steps)}.`;
    if (step === steps) return "The final state. No decision was made on it.";
    if (row < 0) return `${agent} did not act.`;
    if (row === times?.length - 1) return `The final observation of ${agent}, which left on or after its last move.`;
    const decision = agent ? `The decision of ${agent}` : "The decision made here";
    return agentTotal === null ? `${decision}.` : `${decision}, and the reward that came back.`;
  }

  close() {
    for (const chart of this.charts) chart.close();
  }
}
