// One agent's values in one column, loaded a tile at a time. resources/charts.py describes the tiles.
"use strict";

const ABSENT = 1,
  CHOSEN = 2,
  ILLEGAL = 4,
  IDLE = 8;
const LEVEL_FACTOR = 4,
  MAX_TILES_SHOWN = 4;

class Column {
  static async open(header, key) {
    const description = await source.part(header, `chart-${key}`);
    return Object.assign(new Column(), description, { header, key, width: description.labels.length });
  }

  tiles = new Recent(16);

  /** The labels of the picker. A column that has `ranges` shows one group at a time. */
  get choices() {
    return [...(this.ranges ? [] : ["all"]), ...this.groups.map(([name]) => name)];
  }

  /** The groups and the cells of one of those choices. */
  selection(choice) {
    const group = this.ranges ? choice : choice - 1,
      isShown = (cell) => group < 0 || Math.floor(cell / this.groups[0][1]) === group;
    return { choice, groups: group < 0 ? this.groups : [this.groups[group]], cells: [...this.labels.keys()].filter(isShown) };
  }

  /** The ends of the vertical axis or of the colours, or none. Lines that are zoomed fill their chart. */
  async rangeIn(window, choice) {
    const isZoomed = window.first > 0 || window.span <= this.header.steps;
    if (this.kind !== "lines" || !isZoomed) return this.ranges?.[choice] ?? this.range;
    const { size, bins } = await this.bins(window),
      { cells } = this.selection(choice);
    const arrays = size > 1 ? ["least", "most"] : ["values"],
      values = bins.flatMap((bin) => cells.flatMap((cell) => arrays.map((array) => drawable(bin, cell, array))));
    for (const { plans = [] } of new Set(bins.map(({ tile }) => tile)))
      for (let at = 0; at < plans.length; at += 2 + this.groups.length)
        if (plans[at + 1] >= window.first && plans[at + 1] < window.first + window.span) values.push(plans[at + 2 + choice]);
    const finite = values.filter(Number.isFinite);
    return finite.length ? [Math.min, Math.max].map((end) => finite.reduce((a, b) => end(a, b))) : [];
  }

  tile(level, index) {
    const name = `tile-${this.key}-${level}-${index}`;
    return this.tiles.get(name, async () => unpackAll(await source.part(this.header, name)));
  }

  /** The text and the flags of each value at a step. */
  async at(step) {
    const tile = step > this.header.steps ? null : await this.tile(0, Math.floor(step / this.tileBins));
    const row = step % this.tileBins,
      flag = (cell) => (tile ? (tile.flags?.[row * this.width + cell] ?? 0) : IDLE);
    const text = (cell) => {
      if (flag(cell) & IDLE) return "–";
      if (tile.texts) return tile.texts[row] ?? "–";
      const index = row * this.width + cell,
        value = tile.values[index];
      if (flag(cell) & ABSENT) return "absent";
      if (this.dtypeKind === "b") return value ? "true" : "false";
      return this.digits ? exact([Number(value.toPrecision(this.digits))], 0) : exact(tile.values, index);
    };
    return { flag, text, plan: tile?.plans ? this.planAt(tile.plans, step) : [] };
  }

  /** The rows of the latest plan that was made by this step. */
  planAt(values, step) {
    const width = 2 + this.groups.length;
    let stop = values.length;
    while (stop && values[stop - width] > step) stop -= width;
    const rows = [];
    for (let at = stop - width; at >= 0 && values[at] === values[stop - width]; at -= width)
      rows.unshift(values.subarray(at + 1, at + width));
    return rows;
  }

  /**
   * The bins that cover some steps, at the finest level that needs few tiles. Each bin spans `size` steps from its
   * `step`, and its values are in the arrays of its `tile`, from `offset` on.
   */
  async bins({ first, span }) {
    let level = 0,
      size = 1;
    while (level < this.levels - 1 && span > MAX_TILES_SHOWN * this.tileBins * size) {
      level++;
      size *= LEVEL_FACTOR;
    }
    const start = Math.floor(first / size),
      stop = Math.ceil(Math.min(first + span, this.header.steps + 1) / size);
    const indexOf = (bin) => Math.floor(bin / this.tileBins),
      length = stop > start ? indexOf(stop - 1) - indexOf(start) + 1 : 0;
    const tiles = await Promise.all(Array.from({ length }, (_, i) => this.tile(level, indexOf(start) + i)));
    const bins = [],
      keepsGaps = this.kind === "lines" && this.dtypeKind !== "f"; // There is nothing between two moves of a game.
    for (let bin = start; bin < stop; bin++) {
      const tile = tiles[indexOf(bin) - indexOf(start)],
        offset = (bin % this.tileBins) * this.width;
      if (keepsGaps || !(tile.flags[offset] & IDLE)) bins.push({ step: bin * size, tile, offset });
    }
    return { size, bins };
  }
}

/** A bin's value in one of its tile's arrays, or null where there is nothing to draw. */
function drawable({ tile, offset }, cell, array = "values") {
  const value = Number(tile[array][offset + cell]);
  return tile.flags[offset + cell] & (ABSENT | ILLEGAL | IDLE) || !Number.isFinite(value) ? null : value;
}
