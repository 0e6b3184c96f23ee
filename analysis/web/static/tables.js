// What the tables of episodes and of pairs share: pages, and rows that open a player.
"use strict";

const PAGE_ROWS = 20;
const MAX_GROUPS = 50;

/** The Previous and Next buttons under a table. They change the address's field `start`. */
class Pager {
  constructor(root) {
    [this.output, this.previous, this.next] = root.children;
    this.previous.onclick = this.next.onclick = ({ target }) => {
      const start = Math.max(0, firstRow() + (target === this.next ? PAGE_ROWS : -PAGE_ROWS));
      if (target.ariaDisabled !== "true") changeFields({ start: start || "" });
    };
  }

  show(total, text) {
    this.output.value = text;
    // Not `disabled`, which would take the keyboard's focus away on the last page.
    this.previous.ariaDisabled = !firstRow();
    this.next.ariaDisabled = firstRow() + PAGE_ROWS >= total;
  }
}

function firstRow() {
  return Number(fields.get("start"));
}

/** As in "21 to 40". */
function rangeText(rows) {
  return `${whole(firstRow() + 1)} to ${whole(firstRow() + rows.length)}`;
}

/** A row on which a click follows its link, unless it selects text. */
function rowThatOpens(link, ...cells) {
  const onclick = ({ target }) => {
    if (target === link || getSelection().toString()) return;
    link.focus({ preventScroll: true });
    link.click();
  };
  return element("tr", { className: "opens", onclick }, ...cells);
}
