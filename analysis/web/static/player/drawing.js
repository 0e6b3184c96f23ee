// Draws a chart with uPlot. A `figure` is a box to fill, a column, its chosen cells, their bins, and the ranges to show.
"use strict";

const PLOT_INSETS = { top: 6, right: 8, bottom: 20, left: 64 }; // As .track in player.css.
// The gaps between ticks on an axis of integers.
const WHOLE_GAPS = Array.from({ length: 20 }, (_, power) => [1, 2, 5].map((factor) => factor * 10 ** power)).flat();

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** 256 colours, as [red, green, blue], through the stops of a ramp in base.css. */
function rampOf(name) {
  const channels = (hex) => hex.match(/\w\w/g).map((pair) => parseInt(pair, 16));
  const stops = themed(`ramp-${name}`).split(/\s+/).map(channels);
  return Array.from({ length: 256 }, (_, level) => {
    const place = (level / 255) * (stops.length - 1),
      at = Math.min(Math.floor(place), stops.length - 2);
    return stops[at].map((from, channel) => Math.round(from + (stops[at + 1][channel] - from) * (place - at)));
  });
}

/**
 * A plot with the axis of steps. Its vertical axis runs from 0 to 1, since uPlot hangs on a range that is tiny for its
 * size. It has `labels` at `splits`, and widens so that none is cut or rounded.
 */
function newPlot({ box, window: { first, span } }, data, { series, splits = [], labels = [], hooks = {} }) {
  const axis = { stroke: themed("muted"), font: `11px ${themed("sans")}`, ticks: { show: false }, gap: 5 };
  const gutter = Math.max(PLOT_INSETS.left, ...labels.map((label) => 7 * label.length + 8));
  box.style.setProperty("--left", `${gutter}px`);
  const fitting = (plot, steps) => {
    const room = (step) => plot.bbox.width / uPlot.pxRatio - plot.valToPos(step, "x") + PLOT_INSETS.right;
    return steps.map((step) => (3.5 * tickText(step).length <= room(step) ? tickText(step) : null));
  };
  const options = {
    width: box.clientWidth,
    height: box.clientHeight,
    padding: [PLOT_INSETS.top, PLOT_INSETS.right, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: [first - 0.5, first + span - 0.5] }, y: { range: [0, 1] } },
    axes: [
      { ...axis, values: fitting, size: PLOT_INSETS.bottom, space: 70, incrs: WHOLE_GAPS, grid: { show: false } },
      { ...axis, splits, values: labels, size: gutter, space: 1, grid: { stroke: themed("line"), width: 1 } },
    ],
    series: [{}, ...series],
    hooks,
  };
  return new uPlot(options, data, box);
}

/**
 * For each point that draws a bin of `size` steps: how far it is from the bin's first step, and its tile's array.
 * Several steps are drawn from their least value to their greatest, so that no spike is lost, and integers as stairs.
 */
function cornersOfBin(size, isWhole) {
  if (size > 1) return ["least", "most"].map((array, at) => [size / 2 - 0.6 + 0.2 * at, array]);
  return (isWhole ? [-0.499, 0.499] : [0]).map((shift) => [shift, "values"]);
}

/** The ends of each piece of a line that is shorter than `least` steps, and so would not show. */
function specks(steps, line, least) {
  const found = [];
  for (let at = 0, start = 0; at < line.length; at++) {
    if (line[at] === null) start = at + 1;
    else if (line[at + 1] == null && steps[at] - steps[start] < least) found.push(start, at);
  }
  return [...new Set(found)];
}

function drawLines(figure) {
  const { box, column, cells, size, bins, window } = figure,
    isWhole = column.dtypeKind !== "f",
    corners = cornersOfBin(size, isWhole);
  const [low, high] = paddedRange(figure.range),
    place = (value) => (value === null ? null : (value - low) / (high - low));
  const steps = bins.flatMap(({ step }) => corners.map(([shift]) => step + shift));
  const lines = cells.map((cell) => bins.flatMap((bin) => corners.map(([, array]) => place(drawable(bin, cell, array)))));
  const series = cells.map((cell, at) => {
    const colour = themed(`series${column.ranges ? at : cell}`),
      dots = specks(steps, lines[at], (4 * window.span) / box.clientWidth);
    const points = { show: false, filter: () => (dots.length ? dots : null), size: 4, fill: colour };
    return { stroke: colour, width: bins.length > 2000 ? 1 : 1.5, points };
  });
  const levels = ticks(low, high, box.clientHeight / 30, Number(isWhole)),
    labels = levels.map((level) => tickText(level));
  return newPlot(figure, [steps, ...lines], { series, splits: levels.map(place), labels });
}

/** `names` are [name, rows] pairs to write on the heatmap, and `groups` likewise the blocks of rows to rule off. */
function drawHeatmap(figure, groups, names) {
  const draw = ({ ctx: pen, bbox }) => {
    const scale = uPlot.pxRatio,
      area = { pen };
    for (const side of ["left", "top", "width", "height"]) area[side] = bbox[side] / scale;
    pen.save();
    pen.scale(scale, scale);
    Object.assign(pen, { font: `11px ${themed("sans")}`, textBaseline: "middle", lineJoin: "round" });
    paintCells(area, figure, meansByPixel(figure, heatmapColumns(figure)));
    paintRowNames(area, groups, names);
    pen.restore();
  };
  const series = [{ paths: () => null, points: { show: false } }];
  return newPlot(figure, [[0, 1], [0, 1]], { series, hooks: { draw: [draw] } });
}

/** At most one column for each pixel, so that no step is dropped. */
function heatmapColumns({ box, size, window: { span } }) {
  const pixels = Math.floor((box.clientWidth - PLOT_INSETS.left - PLOT_INSETS.right) * devicePixelRatio);
  return Math.max(1, size === 1 && span <= pixels ? span : Math.min(pixels, Math.floor(span / Math.max(size, 2))));
}

/** Arrays [cells, count]: the mean value, the fraction of steps chosen, and whether any step was illegal. */
function meansByPixel({ cells, size, bins, window: { first, span } }, count) {
  const tally = () => new Float64Array(count * cells.length);
  const sums = tally(),
    counts = tally(),
    chosen = tally(),
    illegal = tally(),
    acting = new Float64Array(count);
  for (const bin of bins) {
    const across = clamp(Math.floor(((bin.step + (size - 1) / 2 - first) * count) / span), 0, count - 1);
    acting[across]++;
    for (let down = 0, at = across; down < cells.length; down++, at += count) {
      const value = drawable(bin, cells[down]),
        index = bin.offset + cells[down],
        flag = bin.tile.flags[index];
      if (value !== null) {
        sums[at] += value;
        counts[at]++;
      }
      chosen[at] += bin.tile.chosen?.[index] ?? Boolean(flag & CHOSEN);
      illegal[at] ||= flag & ILLEGAL;
    }
  }
  const means = sums.map((sum, at) => sum / counts[at]);
  return { count, means, illegal, chosen: chosen.map((sum, at) => sum / acting[at % count]) };
}

function paintCells({ pen, left, top, width, height }, { column, cells, range: [low, high] }, pixels) {
  const { count, means, chosen, illegal } = pixels,
    ramp = rampOf(column.ramp),
    image = new ImageData(count, cells.length);
  means.forEach((mean, at) => {
    const level = Math.round(255 * clamp((mean - low) / (high - low), 0, 1));
    if (!Number.isNaN(mean)) image.data.set([...ramp[level], 255], 4 * at);
    else if (illegal[at]) image.data.set([128, 128, 128, 150], 4 * at);
  });
  const small = element("canvas", { width: count, height: cells.length });
  small.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(small, left, top, width, height);

  // A dot on each choice, or where dots would touch, a band whose thickness is the fraction of steps with that choice.
  const wide = width / count,
    tall = height / cells.length,
    marks = new Path2D();
  chosen.forEach((fraction, at) => {
    if (!fraction) return;
    const x = left + (at % count) * wide,
      y = top + (Math.floor(at / count) + 0.5) * tall;
    const thick = fraction * Math.min(wide >= 7 ? 5 : 3, tall / 2);
    if (wide >= 7) marks.roundRect(x + (wide - thick) / 2, y - thick / 2, thick, thick, thick / 2);
    else marks.rect(x, y - thick / 2, wide, thick);
  });
  pen.fillStyle = themed("accent");
  pen.fill(marks);
}

/** Lines between the groups of a heatmap's rows, and on it the names of as many `parts`, [name, rows], as fit. */
function paintRowNames({ pen, left, top, width, height }, groups, parts) {
  const tall = height / groups.reduce((rows, [, size]) => rows + size, 0);
  pen.fillStyle = themed("muted");
  let y = top;
  for (const [, size] of groups.slice(0, -1)) pen.fillRect(left, Math.round((y += size * tall)) - 0.5, width, 0.5);
  Object.assign(pen, { fillStyle: themed("ink"), strokeStyle: themed("card"), lineWidth: 3, textAlign: "left" });
  let free = (y = top);
  for (const [name, size] of parts) {
    if (y >= free && y + 12 <= top + height) {
      const middle = y + clamp(size * tall, 12, 20) / 2;
      pen.strokeText(name, left + 4, middle);
      pen.fillText(name, left + 4, middle);
      free = y + 14;
    }
    y += size * tall;
  }
}
