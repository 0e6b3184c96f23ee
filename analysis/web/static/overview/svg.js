// The parts of the overview's figures. They are SVG, so that each point and bar can be a link, with keyboard focus.
"use strict";

function svg(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

/** A figure places things in percentages, so that text and dots keep their shape. Lines need this, which stretches. */
function stretched(...children) {
  return svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", width: "100%", height: "100%" },
    ...children,
  );
}

/** Tab stops at the first link of a figure, and the arrow keys reach the others. */
function rovingFocus(figure) {
  const links = [...figure.querySelectorAll("a")];
  links.forEach((link, at) => link.setAttribute("tabindex", at ? -1 : 0));
  figure.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.altKey && !event.metaKey) links[links.indexOf(event.target) + move]?.focus();
  };
  return figure;
}

/** Keys and fingers cannot hover. So the title of a point or a bar that they reach is written out, with its link. */
function withReading(card) {
  const reading = element("p", { className: "reading", role: "status", hidden: true });
  const read = ({ target }) => {
    const mark = target.closest("svg a"),
      href = mark?.getAttribute("href");
    if (!mark) return false;
    reading.replaceChildren(mark.firstChild.textContent, " ", href ? element("a", { href }, "List the episodes") : "");
    reading.hidden = false;
    return true;
  };
  let isTouched = false;
  card.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && read(event));
  card.onpointerdown = ({ pointerType }) => (isTouched = pointerType === "touch");
  card.onclick = (event) => {
    if (isTouched && event.detail && read(event)) event.preventDefault();
  };
  card.append(reading);
  return card;
}

/** A linear axis that covers the finite ones of some values, with a margin. */
class Axis {
  constructor(values, margin, tickCount = 5) {
    const finite = values.filter(Number.isFinite);
    const [least, most] = [Math.min, Math.max].map((end) => finite.reduce((a, b) => end(a, b), finite[0] ?? 0));
    [this.low, this.high] = paddedRange([least, most], margin);
    this.ticks = finite.length ? ticks(this.low, this.high, tickCount) : [];
  }

  /** From 0 to 100. */
  place(value) {
    return (100 * (value - this.low)) / (this.high - this.low);
  }

  across(value) {
    return `${this.place(value)}%`;
  }

  down(value) {
    return `${100 - this.place(value)}%`;
  }
}
