// The table of episodes. Its filters, order and page are fields of the address, and the source applies them.
"use strict";

const ENDINGS = ["", "terminated", "truncated", "terminated and truncated"];

class EpisodeTable {
  pager = new Pager(byId("episodes").querySelector(".pager"));

  constructor() {
    const form = byId("filters");
    const valueOf = ({ type, checked, value }) => (type === "checkbox" && !checked ? "" : value);
    form.oninput = ({ target }) => {
      if (target.name === "where") return amend({ draft: target.value }); // Half-typed SQL would only give errors.
      changeFields({ [target.name]: valueOf(target), start: "" }, { replace: target.type === "number" });
    };
    form.elements.where?.addEventListener("focus", () => source.prepareForQuery());
    form.onsubmit = (event) => {
      event.preventDefault();
      changeFields({ where: form.elements.where?.value, draft: null, start: "" });
    };
    form.onreset = (event) => {
      event.preventDefault();
      const names = ["page", "by", "value", "rank"];
      for (const input of form.querySelectorAll("[type=number]")) input.value = ""; // It may hold what is no number.
      navigate(addressOf(Object.fromEntries(names.map((name) => [name, fields.get(name)]))));
    };
    document.querySelector(".episodes thead").onclick = ({ target }) => {
      const heading = target.closest("[data-field]"),
        order = heading?.ariaSort === "ascending" ? "descending" : "";
      if (heading) changeFields({ sort: heading.dataset.field, order, start: "" });
    };
  }

  /** Loads the address's page of the table, and returns the function that shows it. */
  async prepare(signal) {
    try {
      const page = await source.episodes(fields, signal);
      signal.throwIfAborted();
      if (page.rows.length || !firstRow()) return () => this.show(page, null);
    } catch (error) {
      return () => this.show(null, error);
    }
    amend({ start: "" }); // That page is past the last.
    return this.prepare(signal);
  }

  show(page, failure) {
    showError(byId("episodes-error"), failure);
    this.showFindings((page ?? site).findings);
    this.showFields();
    const rows = page?.rows.map((row) => asItem(episodeRow(row, page.findings), "episode", row.run, row.episode));
    replaceKeepingFocus(document.querySelector(".episodes tbody"), rows ?? []);
    byId("groups").hidden = !page?.groups.length;
    replaceKeepingFocus(byId("groups"), page?.groups.length ? [groupsTable(page, fields.get("group"))] : []);
    this.pager.show(page?.total ?? 0, page ? this.summary(page) : "");
  }

  showFindings(findings) {
    if (JSON.stringify(findings) === this.listedFindings) return;
    this.listedFindings = JSON.stringify(findings);
    replaceKeepingFocus(byId("finding-filters"), findingFilters(findings));
    for (const old of document.querySelectorAll(".episodes th.finding")) old.remove();
    document.querySelector('.episodes [data-field="ending"]').after(...findings.map(findingHeading));
  }

  showFields() {
    const chosen = fields.getAll("in"),
      several = chosen.length > 1 ? [[counted(chosen.length, "run"), chosen[0]]] : [];
    const runs = [["all", ""], ...several, ...named([...new Set([...site.runs, ...chosen])])];
    offer(byId("filters").elements.in, runs, chosen[0] ?? "");
    for (const input of [...byId("filters").elements].filter(({ name }) => name)) {
      const value = (input.name === "where" ? fields.get("draft") : null) ?? fields.get(input.name) ?? "";
      const isUnlisted = input.name.endsWith("_is") && ![...input.options].some((option) => option.value === value);
      if (isUnlisted) input.add(new Option(value, value));
      if (input.type === "checkbox") input.checked = Boolean(value);
      else fill(input, value);
    }
    for (const heading of document.querySelectorAll(".episodes th[data-field]")) {
      const order = fields.get("order") === "descending" ? "descending" : "ascending";
      heading.ariaSort = heading.dataset.field === (fields.get("sort") ?? "run") ? order : null;
    }
  }

  summary({ total, rows, unlisted }) {
    const gone = fields.getAll("in").filter((name) => !site.runs.includes(name));
    return [
      total && `${rangeText(rows)} of ${unlisted ? "at least " : ""}${whole(total)}`,
      !total && `No ${unlisted ? "listed " : ""}episode matches`,
      unlisted &&
        `This is partial: ${whole(unlisted)} episodes with middling returns, or none, are not in the report's table, ` +
          "and any of them may match. rollbook serve lists all",
      gone.length && `There is no run "${gone[0]}". It may have been deleted or renamed`,
    ]
      .filter(Boolean)
      .join(". ");
  }
}

function episodeRow(row, findings) {
  const number = (text, title = "") => element("td", { className: "number", title }, text);
  const rounded = (value) => number(amount(value), value === null ? "" : exact([value], 0));
  const link = source.hasPlayer(row) && element("a", { href: playerAddress(row) }, "Open");
  const cells = [
    element("td", {}, ...wrappable(row.run)),
    number(String(row.episode)),
    number(row.seed ?? "–"),
    number(whole(row.length)),
    rounded(row.total_reward),
    rounded(row.discounted_return),
    element("td", {}, ENDINGS[row.ending]),
    ...row.findings.map((text, at) => findingCell(text, findings[at])),
    element("td", { title: link ? "" : "This command gives it a player" }, link || commandForPlayer(row)),
  ];
  return link ? rowThatOpens(link, ...cells) : element("tr", {}, ...cells);
}
