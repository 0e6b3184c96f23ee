// The table of episodes. Its filters, order and page are fields of the address, and the source applies them.
"use strict";

const ENDINGS = ["", "terminated", "truncated", "terminated and truncated"];

class EpisodeTable {
  pager = new Pager(byId("episodes").querySelector(".pager"));

  constructor() {
    const form = byId("filters");
    const valueOf = ({ type, checked, value }) => (type === "checkbox" && !checked ? "" : value);
    form.oninput = ({ target }) => {
      if (target.name === "where") return; // Half-typed SQL would only give errors.
      changeFields({ [target.name]: valueOf(target), start: "" }, { replace: target.type === "number" });
    };
    form.elements.where?.addEventListener("focus", () => source.prepareForQuery());
    form.onsubmit = (event) => {
      event.preventDefault();
      changeFields({ where: form.elements.where?.value, start: "" });
    };
    form.onreset = (event) => {
      event.preventDefault();
      const names = [...currentFields().keys()].filter((name) => !["page", "by", "value"].includes(name));
      changeFields(Object.fromEntries(names.map((name) => [name, ""])));
    };
    document.querySelector(".episodes thead").onclick = ({ target }) => {
      const heading = target.closest("[data-field]"),
        order = heading?.ariaSort === "ascending" ? "descending" : "";
      if (heading) changeFields({ sort: heading.dataset.field, order, start: "" });
    };
  }

  inputs() {
    return [...byId("filters").elements].filter(({ name }) => name);
  }

  show(fields) {
    const whereChanged = fields.get("where") !== this.fields?.get("where");
    Object.assign(this, { fields, start: Number(fields.get("start")) });
    this.showFields(whereChanged);
    return this.refresh();
  }

  showFields(whereChanged = false) {
    const { fields } = this;
    for (const input of this.inputs()) {
      const value = fields.get(input.name) ?? "";
      const isBeingTyped = input.name === "where" ? !whereChanged : input.validity.badInput || input.value === value;
      const isUnlisted = input.name.endsWith("_is") && ![...input.options].some((option) => option.value === value);
      if (isUnlisted) input.add(new Option(value, value));
      if (input.type === "checkbox") input.checked = Boolean(value);
      else if (!isBeingTyped) input.value = value;
    }
    for (const heading of document.querySelectorAll(".episodes th[data-field]")) {
      const order = fields.get("order") === "descending" ? "descending" : "ascending";
      heading.ariaSort = heading.dataset.field === (fields.get("sort") ?? "run") ? order : null;
    }
  }

  showFindings(findings) {
    if (JSON.stringify(findings) === this.listedFindings) return;
    this.listedFindings = JSON.stringify(findings);
    replaceKeepingFocus(byId("finding-filters"), findingFilters(findings));
    for (const old of document.querySelectorAll(".episodes th.finding")) old.remove();
    document.querySelector('.episodes [data-field="ending"]').after(...findings.map(findingHeading));
    this.showFields();
    this.listed = null;
    this.listRuns();
  }

  leave() {
    this.request?.abort();
  }

  async refresh() {
    this.leave();
    this.listRuns();
    const { signal } = (this.request = new AbortController());
    byId("episodes").ariaBusy = true;
    let page = null,
      failure = null;
    try {
      page = await source.episodes(this.fields, signal);
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    if (page && !page.rows.length && this.start) return changeFields({ start: "" }, { replace: true });
    byId("episodes").ariaBusy = null;
    showError(byId("episodes-error"), failure);
    if (page) this.showFindings(page.findings);
    const rows = page?.rows.map((row) => episodeRow(row, page.findings));
    replaceKeepingFocus(document.querySelector(".episodes tbody"), rows ?? []);
    byId("groups").hidden = !page?.groups.length;
    replaceKeepingFocus(byId("groups"), page?.groups.length ? [groupsTable(page, this.fields.get("group"))] : []);
    this.pager.show(this.start, page?.total ?? 0, page ? this.summary(page) : "");
  }

  listRuns() {
    const picker = byId("filters").elements.in,
      chosen = this.fields.getAll("in");
    const names = [...new Set([...site.runs, ...chosen])],
      listed = JSON.stringify([names, chosen]);
    if (listed === this.listed) return;
    this.listed = listed;
    picker.replaceChildren(
      new Option("all", ""),
      ...names.map((name) => new Option(name, name, false, name === chosen[0])),
    );
    if (chosen.length > 1)
      picker.add(element("option", { disabled: true, selected: true }, counted(chosen.length, "run")));
  }

  summary({ total, rows, unlisted }) {
    const gone = this.fields.getAll("in").filter((name) => !site.runs.includes(name));
    const range = `${whole(this.start + 1)} to ${whole(this.start + rows.length)} of ${unlisted ? "at least " : ""}`;
    return [
      total ? range + whole(total) : `No ${unlisted ? "listed " : ""}episode matches`,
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
  const link = source.hasPlayer(row) && element("a", { href: playerAddress([row]) }, "Open");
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
