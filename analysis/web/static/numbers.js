// Formats numbers, so that no label says something untrue.
"use strict";

function clamp(value, least, most) {
  return Math.min(Math.max(value, least), most);
}

/** The shortest text that reads back as exactly this item of an array. */
function exact(values, index) {
  const value = values[index];
  if (values instanceof Float32Array && Number.isFinite(value)) {
    for (let digits = 1; digits <= 9; digits++) {
      const shorter = Number(value.toPrecision(digits));
      if (Math.fround(shorter) === value) return String(shorter);
    }
  }
  return String(value).replace("Infinity", "inf");
}

/** The number that SQL has written as this text. */
function numberIn(text) {
  return text === null ? null : Number(text.replace("inf", "Infinity"));
}

function whole(count) {
  return count.toLocaleString("en-US");
}

function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** A return: two decimals, or three significant digits if it is under 1 or very large, and `more` digits besides. */
function amount(value, more = 0) {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return exact([value], 0);
  if (value !== 0 && (Math.abs(value) < 1 || Math.abs(value) >= 1e9)) return value.toPrecision(3 + more);
  return (value + 0).toLocaleString("en-US", { minimumFractionDigits: 2 + more, maximumFractionDigits: 2 + more });
}

/** How many more digits `amount` needs to tell a value from each of some others. */
function digitsToTell(value, others) {
  const shown = (number, more) => Number(amount(number, more).replaceAll(",", ""));
  const differ = others.filter((other) => Number.isFinite(other) && Math.abs(other - value) > 1e-12 * Math.abs(value));
  let more = 0;
  while (more < 10 && differ.some((other) => shown(other, more) === shown(value, more))) more++;
  return more;
}

/** A round number in full. Twelve digits drop only the error of binary fractions. */
function tickText(value, digits = 12) {
  const rounded = Number(value.toPrecision(digits)),
    size = Math.abs(rounded);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return rounded.toExponential().replace("+", "");
  return rounded.toLocaleString("en-US", { maximumFractionDigits: 20 }).replace(/^-0$/, "0");
}

/** Labels for the two ends of a colour scale, each within 1% of the scale's length. */
function scaleEnds(ends) {
  const isTrue = (digits) => ends.every((end) => Math.abs(end.toPrecision(digits) - end) <= (ends[1] - ends[0]) / 100);
  let digits = 3;
  while (digits < 17 && !isTrue(digits)) digits++;
  return ends.map((end) => tickText(end, digits));
}

/** The ends of an axis, with a margin. Values that differ only by rounding error are treated as one. */
function paddedRange([low, high], margin = 0.1) {
  const size = Math.abs(high),
    pad = high - low > 1e-10 * size ? (high - low) * margin : size * 0.1 || 1;
  return [low - pad, high + pad];
}

/** About `count` round numbers from low to high, at least `leastGap` apart. */
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap),
    power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8),
    first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}
