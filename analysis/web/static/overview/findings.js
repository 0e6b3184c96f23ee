// Success, annotations and notes in the table of episodes. Each is a `Finding` of resources/findings.py.
"use strict";

/** A value as a field `NAME_is` has it. The sign tells the label "null" from no label. */
function exactly(text) {
  return /^(=|(not )?null$|$)/.test(text) ? `=${text}` : text;
}

/** A filter for each finding, and the choice of one to group by. */
function findingFilters(findings) {
  const picker = (name, options) => element("select", { name }, ...options.map((option) => new Option(...option)));
  const filter = ({ name, kind, labels }) => {
    const own = labels.map((label) => [label, exactly(label)]),
      choices = [["any", ""], ...own, ["(given)", "not null"], ["(not given)", "null"]];
    const is = Object.assign(picker(`${name}_is`, choices), { ariaLabel: name });
    const end = (side) => {
      const ariaLabel = `${name} ${side}`;
      return element("input", { type: "number", step: "any", name: `${name}_${side}`, placeholder: side, ariaLabel });
    };
    const ends = kind === "number" ? ["from", "to"].map(end) : [];
    return asItem(element("span", { className: "pair", role: "group", ariaLabel: name }, name, is, ...ends), "filter", name);
  };
  const groups = picker("group", [["nothing", ""], ...findings.map(({ name }) => [name, name])]);
  return findings.length ? [...findings.map(filter), asItem(element("label", {}, "Group by", groups), "group by")] : [];
}

function findingHeading({ name, kind }) {
  const className = kind === "number" ? "finding number" : "finding",
    heading = element("th", { scope: "col", className }, element("button", {}, name));
  heading.dataset.field = `findings.${name}`;
  return heading;
}

function findingCell(text, { kind }) {
  const isRounded = kind === "number" && text !== null && !/^-?\d+$/.test(text);
  const className = kind === "number" ? "finding number" : "finding";
  return element("td", { className, title: text ?? "" }, isRounded ? amount(numberIn(text)) : (text ?? "–"));
}

/** The listed episodes by their value of one finding. A click on a row lists only that row's. */
function groupsTable({ groups, total, findings }, name) {
  const finding = findings.find((one) => one.name === name),
    number = (tag, text) => element(tag, { className: "number" }, text);
  const row = ({ value, size, total_reward, length }) => {
    const cell = findingCell(value, { kind: finding.kind }),
      onclick = () => changeFields({ [`${name}_is`]: value === null ? "null" : exactly(value), start: "" });
    const link = element("button", { className: "link", onclick }, value === null ? "(not given)" : cell.textContent);
    cell.replaceChildren(link);
    cell.className = "finding";
    const figures = [whole(size), `${Number(amount((100 * size) / total))}%`, amount(total_reward), amount(length)];
    return asItem(rowThatOpens(link, cell, ...figures.map((text) => number("td", text))), "group", value);
  };
  const rest = total - groups.reduce((sum, { size }) => sum + size, 0),
    headings = ["Episodes", "Share", "Mean return", "Mean steps"].map((text) => number("th", text));
  return element(
    "table",
    {},
    rest > 0 && element("caption", { className: "hint" }, `Smaller groups have ${counted(rest, "more episode")}.`),
    element("thead", {}, element("tr", {}, element("th", {}, name), ...headings)),
    element("tbody", {}, ...groups.map(row)),
  );
}

/** The filters for the episodes in which one of the site's `measures` is from `least` to `most`, if there are such. */
function measureFilters(measure, least, most) {
  const [, name, label] = measure.match(/^([^=]*)(?:=(.*))?$/s);
  if (label) return least ? { [`${name}_is`]: exactly(label) } : null;
  if (name === "notes") return { notes_is: least ? "not null" : "null" };
  const isBool = site.findings.some((one) => one.name === name && one.kind === "bool");
  return isBool ? { [`${name}_is`]: String(Boolean(least)) } : { [`${name}_from`]: least, [`${name}_to`]: most };
}
