// One column in a pane: its chart, the cursor, and its values at the cursor.
"use strict";

const ROW_HEIGHT = 20; // Matches .readout in player.css, so that each value is beside its row of a heatmap.
const MAX_ALIGNED_ROWS = 20;

class Chart {
  /** For each column that the user has expanded or collapsed, which of the two. It is kept when the episode changes. */
  static expanded = new Map();

  static setExpanded(name, expanded) {
    Chart.expanded.set(name, expanded);
    for (const chart of player.charts(name)) {
      chart.root.open = expanded;
      chart.arrange();
    }
  }

  /** `header` is the episode's, and the second argument a `ChartHeader` of columns.py. */
  constructor(header, { key, name, about, open, scalar }) {
    Object.assign(this, { header, key, name, scalar, startsOpen: open, root: fromTemplate("chart") });
    this.root.dataset.column = this.part("strong").textContent = name;
    this.part("small").append(about);
    this.part(".plot").ariaLabel = `${name} over the steps`;
    this.part("select").onchange = () => {
      this.arrange();
      player.update();
    };
    this.root.open = Chart.expanded.get(name) ?? open;
    this.part("summary").onclick = (event) => {
      event.preventDefault();
      Chart.setExpanded(name, !this.root.open);
      player.update();
    };
    this.sizes = new ResizeObserver(() => this.draw());
    player.seekOn(this.part(".track"), () => player.window);
    [this.cursor, this.glance] = [this.part(".cursor"), this.part(".glance")];
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  /** Loads the values at a step, and returns the function that shows them. A hidden column is never loaded. */
  async prepare(step) {
    if (!this.root.open && !this.scalar) return () => {};
    try {
      await (this.opening ??= this.open());
      const values = await this.column.at(step);
      if (player.playing) this.column.at(step + this.column.tileBins / 4).catch(() => {}); // Loads the next tile early.
      return () => this.show(step, values);
    } catch (error) {
      return () => this.fail(error);
    }
  }

  async open() {
    const column = (this.column = await Column.open(this.header, this.key));
    const key = (className, text) =>
      this.part("small").append(element("span", { className: `key ${className}` }, text));
    this.root.classList.add(column.kind);
    if (column.flags & CHOSEN) key("chosen", "chosen");
    if (column.flags & ILLEGAL) key("illegal", "illegal");
    for (const kind of new Set(column.marks?.map(([kind]) => kind))) key(markClass(kind), kind);
    this.part("select").append(...column.groups.map(([name], at) => new Option(name, at)));
    if (column.ranges) {
      this.part("select").remove(0);
      this.part(".groups").firstChild.textContent = "Joint ";
    }
    this.part(".groups").hidden = column.groups.length < 2;
    this.arrange();
    this.sizes.observe(this.part(".plot"));
    for (const peer of player.charts(this.name)) if (peer !== this) peer.draw();
  }

  fail(error) {
    showError(this.part(".notice"), error);
    this.glance.textContent = "cannot be read";
    for (const line of this.lines ?? []) line.lastChild.textContent = "";
  }

  /** Lists the selected rows. A collapsed chart lists none, and so costs nothing. */
  arrange() {
    if (!this.column) return;
    const { groups, labels, kind } = this.column,
      picked = this.part("select").value;
    const names = groups.flatMap(([name, size]) => Array(size).fill(picked ? "" : name));
    this.groups = picked ? [groups[picked]] : groups;
    this.cells = [...labels.keys()].filter((cell) => !picked || Math.floor(cell / groups[0][1]) === Number(picked));
    this.lines = (this.root.open ? this.cells : []).map((cell, at) => {
      const label = [names[cell], labels[cell]].filter(Boolean).join(": ");
      const parts = [element("dt", { title: label }, label), element("dd")];
      return element("div", { className: kind === "lines" ? `series${this.column.ranges ? at : cell}` : "" }, ...parts);
    });
    this.listed = false;
    const count = this.cells.length;
    const tall = clamp(Math.floor((ROW_HEIGHT * MAX_ALIGNED_ROWS) / count), 1, ROW_HEIGHT);
    this.root.style.setProperty("--height", `${kind === "heatmap" ? count * tall : Math.max(this.column.ranges ? 140 : 72, count * tall)}px`);
    this.part(".readout").classList.toggle("long", count > MAX_ALIGNED_ROWS);
    this.draw();
  }

  async draw() {
    const { column, cells } = this,
      box = this.part(".plot"),
      { window } = player,
      turn = (this.turn = Symbol());
    if (!this.root.open || !column || column.kind === "text" || !box.clientWidth) return;
    const binned = await column.bins(window).catch((error) => this.fail(error));
    if (!binned || turn !== this.turn) return;
    // Two episodes are drawn to one scale.
    const ends = player
      .charts(this.name)
      .filter((peer) => peer.column?.kind === column.kind)
      .flatMap((peer) => peer.column.ranges?.[this.part("select").value] ?? peer.column.range);
    const figure = { box, column, cells, window, range: [Math.min(...ends), Math.max(...ends)], ...binned };
    this.plot?.destroy();
    this.plot = column.kind === "lines" ? drawLines(figure) : this.drawHeatmap(figure);
    this.part(".marks").replaceChildren(...column.marks.flatMap((mark) => markOn(window, mark)));
    this.range = paddedRange(figure.range);
    this.drawPlan();
  }

  drawPlan() {
    if (!this.range || !this.column.ranges) return;
    const { first, span } = player.window,
      [low, high] = this.range;
    const dots = (this.plan ?? []).flatMap(([step, ...values]) => {
      const value = values[this.part("select").value],
        dot = element("i", { title: `planned for step ${whole(step)}: ${amount(value)}` });
      dot.style.left = `${(100 * (step - first + 0.5)) / span}%`;
      dot.style.top = `${(100 * (high - value)) / (high - low)}%`;
      return step >= first && step < first + span && Number.isFinite(value) ? [dot] : [];
    });
    this.part(".plan").replaceChildren(...dots);
  }

  drawHeatmap(figure) {
    const { column, cells, groups } = this,
      [high, bar, low] = this.part(".colour-bar").children;
    [low.textContent, high.textContent] = scaleEnds(figure.range);
    bar.style.background = `linear-gradient(to top, ${themed(`ramp-${column.ramp}`).split(/\s+/)})`;
    const perColumn = figure.window.span / heatmapColumns(figure);
    this.part(".binning").textContent = perColumn > 1 ? `means of about ${whole(Math.round(perColumn))} steps` : "";
    const aligned = cells.length <= MAX_ALIGNED_ROWS && this.part(".readout").offsetLeft > figure.box.offsetLeft;
    const names = groups.length > 1 ? groups : cells.map((cell) => [column.labels[cell], 1]);
    return drawHeatmap(figure, groups, aligned ? [] : names);
  }

  show(step, { text, flag, plan }) {
    this.plan = plan;
    this.drawPlan();
    const { first, span } = player.window;
    this.part(".notice").hidden = true;
    this.cursor.style.left = `${(100 * (step - first + 0.5)) / span}%`;
    this.glance.textContent = this.scalar ? text(0) : "";
    this.lines.forEach((line, at) => {
      line.lastChild.textContent = text(this.cells[at]);
      line.classList.toggle("chosen", Boolean(flag(this.cells[at]) & CHOSEN));
      line.classList.toggle("illegal", Boolean(flag(this.cells[at]) & ILLEGAL));
    });
    if (!this.listed) this.part(".readout").replaceChildren(...this.lines); // Only now, so that no row is ever blank.
    this.listed = true;
  }

  close() {
    this.turn = null;
    this.sizes.disconnect();
    this.plot?.destroy();
  }
}

function markClass(kind) {
  return kind === "a rare value" ? "rare" : "not-finite";
}

/** A button on a chart for a `Mark` of charts.py, in a list that is empty if the mark is outside the window. */
function markOn({ first, span }, [kind, from, to, count]) {
  const start = Math.max(from, first),
    stop = Math.min(to + 1, first + span);
  if (start >= stop) return [];
  const where =
    from === to ? `at step ${whole(from)}` : `on ${whole(count)} of the steps ${whole(from)} to ${whole(to)}`;
  const title = `${kind} ${where}`,
    onclick = () => player.seek(from);
  const mark = element("button", { className: `mark ${markClass(kind)}`, title, ariaLabel: title, onclick });
  Object.assign(mark.style, {
    left: `${(50 * (start + stop - 2 * first)) / span}%`,
    width: `${(100 * (stop - start)) / span}%`,
  });
  return [mark];
}
