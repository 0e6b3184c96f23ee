// One image panel of a pane: a picture or a map, perhaps with a mask over it. It is a `ViewHeader` of playback.py.
"use strict";

const PICTURES_AHEAD = 8; // Playback asks for this many at a time, since a request costs more than a picture.
const DEFAULT_OPACITY = 0.5;

function maskOpacity() {
  const opacity = parseFloat(fields.get("opacity"));
  return Number.isNaN(opacity) ? DEFAULT_OPACITY : clamp(opacity, 0, 1);
}

class View {
  /** `rowAt` maps a step to a row of the view's layers, or to -1. */
  constructor(header, { title, choices }, rowAt) {
    Object.assign(this, { header, title, choices, rowAt, root: fromTemplate("view") });
    Object.assign(this, { layers: new Recent(8), pictures: new Recent(8 * PICTURES_AHEAD) });
    [this.canvas, this.picker] = [this.part("canvas"), this.part("select")];
    this.canvas.ariaLabel = this.part("strong").textContent = title;
    this.picker.append(...choices.map(([label]) => new Option(label, label)));
    this.picker.hidden = choices.length < 2;
    pickFrom(this.picker, title);
    this.part(".opacity input").oninput = ({ target }) => player.change({ opacity: target.value });
    const colours = SETTINGS.maskColours.map((colour) => `rgb(${colour})`);
    this.part(".scale i").style.background = `linear-gradient(to right, ${colours})`;
    player.seekOn(this.canvas, () => ({ first: 0, span: header.steps + 1 }));
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  /** Decodes a step's images, and returns the function that shows them. */
  async prepare(wanted) {
    const { steps } = this.header,
      step = Math.min(wanted, steps);
    const describe = (key) =>
      this.layers.get(key, async () => ({ key, ...(await source.part(this.header, `layer-${key}`)) }));
    const choice = picked(this.title, this.choices.map(([label]) => label));
    try {
      const layers = await Promise.all(this.choices[choice][1].map(describe));
      const rows = layers.map((layer) => this.rowOf(layer, step)),
        loading = layers.map((layer, at) => (rows[at] < 0 ? null : this.load(layer, [rows[at]])[0]));
      if (player.playing) for (const layer of layers) this.loadAhead(layer, step);
      const loaded = await Promise.all(loading),
        images = loaded[0] ? loaded.filter(Boolean) : [], // A mask is never shown without its picture.
        unmasked = images.length < layers.length ? ", which has no mask" : "";
      let absence = wanted > steps ? `Ended at step ${whole(steps)}` : "";
      if (!images.length)
        absence ||= this.isLeftOut(step) ? "This step's picture is left out of the report" : "No picture at this step";
      return () => {
        if (choice !== this.picker.selectedIndex) this.picker.selectedIndex = choice;
        this.part(".opacity input").value = maskOpacity();
        this.arrange(layers);
        this.show(images, absence, images.length ? `step ${whole(step)}${unmasked}` : "");
      };
    } catch (error) {
      return () => this.show([], error.message, "");
    }
  }

  isLeftOut(step) {
    const [start, stop] = this.header.gap ?? [0, 0];
    return start <= step && step < stop;
  }

  /** A layer's row at a step, or -1 if it has no picture there. */
  rowOf(layer, step) {
    const row = this.isLeftOut(step) ? -1 : this.rowAt(step);
    return row < layer.rows ? row : -1;
  }

  /** Keeps from one to two batches of the coming pictures loaded. */
  loadAhead(layer, step) {
    const { stride } = player,
      next = Math.floor(step / stride) + 1;
    const steps = Array.from({ length: 2 * PICTURES_AHEAD }, (_, at) => (next + at) * stride);
    const rows = steps.map((coming) => this.rowOf(layer, coming)).filter((row) => row >= 0);
    const first = rows.findIndex((row) => !this.pictures.has(`${layer.key} ${row}`));
    if (first >= 0 && first <= PICTURES_AHEAD) this.load(layer, rows.slice(first, first + PICTURES_AHEAD));
  }

  /** A promise of an image for each row. Those that are not kept come in one request. */
  load(layer, rows) {
    const keyOf = (row) => `${layer.key} ${row}`;
    const missing = rows.filter((row) => !this.pictures.has(keyOf(row)));
    const loading = missing.length && source.pictures(this.header, layer, missing);
    const one = async (row) => (await loading)[missing.indexOf(row)];
    // The kept ones are taken first, since adding the others may push them out.
    const order = [...rows.filter((row) => !missing.includes(row)), ...missing];
    const images = new Map(order.map((row) => [row, this.pictures.get(keyOf(row), () => one(row))]));
    return rows.map((row) => images.get(row));
  }

  /** Sizes the canvas, and shows the scale of the map. */
  arrange(layers) {
    if (layers.at(-1) === this.arranged) return;
    const [width, height] = layers[0].size,
      { range } = (this.arranged = layers.at(-1));
    // Whole multiples of a small picture keep its pixels square, and leave room for a finer mask.
    const factor = Math.max(1, Math.floor(480 / Math.max(width, height)));
    Object.assign(this.canvas, { width: width * factor, height: height * factor });
    this.root.style.setProperty("--aspect", width / height);
    const remarks = [...new Set(layers.flatMap((layer) => layer.remarks))].join(", ");
    Object.assign(this.part(".losses"), { textContent: remarks, title: remarks });
    this.part(".mask").hidden = !range;
    this.part(".opacity").hidden = layers.length < 2;
    const [low, , high] = this.part(".scale").children;
    if (range) [low.textContent, high.textContent] = scaleEnds(range);
  }

  show(images, absence, caption) {
    const pen = this.canvas.getContext("2d"),
      { width, height } = this.canvas;
    pen.clearRect(0, 0, width, height);
    pen.imageSmoothingEnabled = false;
    images.forEach((image, layer) => {
      pen.globalAlpha = layer ? maskOpacity() : 1;
      pen.drawImage(...image, 0, 0, width, height);
    });
    this.part(".absence").textContent = absence;
    this.part(".shown").textContent = caption;
  }
}
