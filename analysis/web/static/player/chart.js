// One column in a pane: its chart, the cursor, and its values at the cursor.
"use strict";

const ROW_HEIGHT = 20; // Matches .readout in player.css, so that each value is beside its row of a heatmap.
const MAX_ALIGNED_ROWS = 20;

class Chart {
  columns = new Recent(1);
  lines = []; // The rows of the readout.

  /** `header` is the episode's, and the second argument a `ChartHeader` of columns.py. */
  constructor(header, { key, name, about, open, scalar }) {
    Object.assign(this, { header, key, name, scalar, startsOpen: open, root: fromTemplate("chart") });
    this.root.dataset.column = this.part("strong").textContent = name;
    this.root.open = this.isOpen();
    this.part("small").append(about);
    this.part(".plot").ariaLabel = `${name} over the steps`;
    this.picker = this.part("select");
    pickFrom(this.picker, name);
    this.part("summary").onclick = (event) => {
      event.preventDefault();
      const opens = !this.isOpen(),
        listed = (field, has) => [...fields.getAll(field).filter((other) => other !== name), ...(has ? [name] : [])];
      player.change({ expand: listed("expand", opens && !open), collapse: listed("collapse", !opens && open) });
    };
    this.sizes = new ResizeObserver(() => this.draw());
    this.sizes.observe(this.part(".plot"));
    player.seekOn(this.part(".track"), () => player.window);
    [this.cursor, this.glance] = [this.part(".cursor"), this.part(".glance")];
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  isOpen() {
    return fields.getAll(this.startsOpen ? "collapse" : "expand").includes(this.name) !== this.startsOpen;
  }

  load() {
    return this.columns.get(this.key, async () => this.adopt(await Column.open(this.header, this.key)));
  }

  /** Shows what depends only on the column: its legend and its picker. */
  adopt(column) {
    const key = (className, text) => this.part("small").append(element("span", { className: `key ${className}` }, text));
    this.root.classList.add(column.kind);
    if (column.flags & CHOSEN) key("chosen", "chosen");
    if (column.flags & ILLEGAL) key("illegal", "illegal");
    for (const kind of new Set(column.marks?.map(([kind]) => kind))) key(markClass(kind), kind);
    this.picker.append(...column.choices.map((label) => new Option(label, label)));
    if (column.ranges) this.part(".groups").firstChild.textContent = "Joint ";
    this.part(".groups").hidden = column.groups.length < 2;
    return column;
  }

  /** Loads the values at a step, and returns the function that shows them. A hidden column is never loaded. */
  async prepare(step) {
    const open = this.isOpen(),
      { window } = player;
    try {
      if (this.failure?.status && player.playing) throw this.failure; // A refusal is not asked for at every step.
      const column = open || this.scalar ? await this.load() : null;
      const [values, figure] = await Promise.all([column?.at(step), open ? this.figureAt(step, window) : null]);
      if (column && player.playing) column.at(step + column.tileBins / 4).catch(() => {}); // Loads the next tile early.
      return () => this.show(open, figure, step, values);
    } catch (error) {
      return () => this.show(open, null, step, null, error);
    }
  }

  /** What to draw, as drawing.js takes it. The column's charts in both panes are drawn to one scale. */
  async figureAt(step, window) {
    const own = async (pane) => (await pane.trackAt(step)).charts.find(({ name }) => name === this.name)?.load();
    const [column, ...peers] = await Promise.all([this.load(), ...player.panes.map((pane) => own(pane).catch(() => null))]);
    const alike = [column, ...peers.filter((peer) => peer?.kind === column.kind && peer !== column)],
      choiceIn = (one) => picked(this.name, one.choices);
    const { theme } = document.documentElement.dataset,
      key = JSON.stringify([window, theme, alike.map((one) => [one.header.base, one.header.agent, choiceIn(one)])]);
    if (key === this.figure?.key) return this.figure;
    const figure = { key, column, window, box: this.part(".plot"), ...column.selection(choiceIn(column)) };
    if (column.kind === "text") return figure;
    const rangeOf = (one) => one.rangeIn(window, choiceIn(one)),
      [binned, ...ranges] = await Promise.all([column.bins(window), ...alike.map(rangeOf)]);
    const ends = ranges.flat().length ? ranges.flat() : column.range;
    return { ...figure, ...binned, range: [Math.min(...ends), Math.max(...ends)] };
  }

  show(open, figure, step, values, failure = null) {
    if (failure !== this.failure) showError(this.part(".notice"), (this.failure = failure));
    if (open !== this.root.open) this.root.open = open;
    this.glance.textContent = failure ? "cannot be read" : this.scalar ? values.text(0) : "";
    if (figure !== this.figure) this.arrange(figure);
    if (!figure) return;
    if (figure.choice !== this.picker.selectedIndex) this.picker.selectedIndex = figure.choice;
    this.plan = values.plan;
    this.drawPlan();
    this.cursor.style.left = `${(100 * (step - figure.window.first + 0.5)) / figure.window.span}%`;
    figure.cells.forEach((cell, at) => {
      const line = this.lines[at];
      line.lastChild.textContent = values.text(cell);
      line.classList.toggle("chosen", Boolean(values.flag(cell) & CHOSEN));
      line.classList.toggle("illegal", Boolean(values.flag(cell) & ILLEGAL));
    });
  }

  /** Lists a figure's rows, and draws it. A collapsed chart has no figure, and so costs nothing. */
  arrange(figure) {
    this.figure = figure;
    this.part(".body").hidden = !figure;
    const { column, cells = [], groups } = figure ?? {},
      names = groups?.length > 1 ? groups.flatMap(([name, size]) => Array(size).fill(name)) : [];
    this.lines = cells.map((cell, at) => {
      const label = [names[at], column.labels[cell]].filter(Boolean).join(": "),
        className = column.kind === "lines" ? `series${column.ranges ? at : cell}` : "";
      return element("div", { className }, element("dt", { title: label }, label), element("dd"));
    });
    this.part(".readout").replaceChildren(...this.lines);
    if (!figure) return;
    const rows = cells.length * clamp(Math.floor((ROW_HEIGHT * MAX_ALIGNED_ROWS) / cells.length), 1, ROW_HEIGHT),
      least = column.kind === "heatmap" ? 0 : column.ranges ? 140 : 72;
    this.root.style.setProperty("--height", `${Math.max(least, rows)}px`);
    this.part(".readout").classList.toggle("long", cells.length > MAX_ALIGNED_ROWS);
    this.drawnSize = null;
    this.draw();
  }

  draw() {
    const { figure } = this,
      size = figure?.bins && figure.box.clientWidth && `${figure.box.clientWidth} ${figure.box.clientHeight}`;
    if (!size || size === this.drawnSize) return;
    this.drawnSize = size;
    this.plot?.destroy();
    this.plot = figure.column.kind === "lines" ? drawLines(figure) : this.drawHeatmap(figure);
    this.part(".marks").replaceChildren(...figure.column.marks.flatMap((mark) => markOn(figure.window, mark)));
  }

  drawPlan() {
    const { column, window: { first, span }, choice, range } = this.figure;
    if (!column.ranges) return;
    const [low, high] = paddedRange(range);
    const dots = this.plan.flatMap(([step, ...values]) => {
      const value = values[choice],
        dot = element("i", { title: `planned for step ${whole(step)}: ${amount(value)}` });
      dot.style.left = `${(100 * (step - first + 0.5)) / span}%`;
      dot.style.top = `${(100 * (high - value)) / (high - low)}%`;
      return step >= first && step < first + span && value >= low && value <= high ? [dot] : [];
    });
    this.part(".plan").replaceChildren(...dots);
  }

  drawHeatmap(figure) {
    const { column, cells, groups } = figure,
      [high, bar, low] = this.part(".colour-bar").children;
    [low.textContent, high.textContent] = scaleEnds(figure.range);
    bar.style.background = `linear-gradient(to top, ${themed(`ramp-${column.ramp}`).split(/\s+/)})`;
    const perColumn = figure.window.span / heatmapColumns(figure);
    this.part(".binning").textContent = perColumn > 1 ? `means of about ${whole(Math.round(perColumn))} steps` : "";
    const aligned = cells.length <= MAX_ALIGNED_ROWS && this.part(".readout").offsetLeft > figure.box.offsetLeft;
    const names = groups.length > 1 ? groups : cells.map((cell) => [column.labels[cell], 1]);
    return drawHeatmap(figure, groups, aligned ? [] : names);
  }

  close() {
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
