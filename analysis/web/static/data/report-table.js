// Sorts, filters and pages a report's episodes, as server/episode_list.py does for the live viewer.
"use strict";

class ReportTable {
  /** The arguments are those of EpisodeTable in episode_table.py, and a test of whether an episode has a player. */
  constructor(columns, findings, leftOut, hasPlayer) {
    Object.assign(this, { columns, leftOut, names: SETTINGS.site.runs });
    columns.episode = Float64Array.from(columns.episode, Number);
    columns.length = Float64Array.from(columns.length, Number);
    const byName = this.names.toSorted(),
      ranks = this.names.map((name) => byName.indexOf(name));
    this.keys = {
      ...columns,
      run: columns.run.map((run) => ranks[run]),
      seed: Array.from(columns.seed, (seed, row) => (columns.has_seed[row] ? seed : NaN)),
      ending: columns.terminated.map((terminated, row) => terminated + 2 * columns.truncated[row]),
      player: columns.run.map((run, row) => !hasPlayer({ run: this.names[run], episode: columns.episode[row] })),
    };
    this.findings = SETTINGS.site.findings.filter(({ name }) => Object.hasOwn(findings, name));
    this.texts = new Map(); // For each finding, a function from a row to its text or null.
    for (const { name, kind } of this.findings) {
      const { texts, codes } = findings[name],
        keys = texts.map((text, rank) => (kind === "number" ? numberIn(text) : rank));
      this.keys[`findings.${name}`] = Float64Array.from(codes, (code) => keys[code]);
      this.texts.set(name, (row) => texts[codes[row]] ?? null);
    }
  }

  page(fields) {
    const wanted = fields.getAll("in"),
      chosen = this.names.map((name) => !wanted.length || wanted.includes(name));
    const tests = [(row) => chosen[this.columns.run[row]], ...this.tests(fields)];
    const rows = this.sorted(fields).filter((row) => tests.every((test) => test(row)));
    const start = firstRow();
    return {
      total: rows.length,
      findings: this.findings,
      groups: this.texts.has(fields.get("group")) ? this.groups(rows, fields.get("group")) : [],
      rows: Array.from(rows.subarray(start, start + PAGE_ROWS), (row) => this.row(row)),
      // Every episode that has a player is listed.
      unlisted: fields.get("player") ? 0 : this.leftOut.reduce((sum, count, run) => sum + count * chosen[run], 0),
    };
  }

  *tests(fields) {
    const { keys } = this,
      ending = fields.get("ending");
    if (fields.get("where")) throw new Error("A report cannot filter with SQL. rollbook serve can.");
    if (ending === "terminated" || ending === "truncated") yield (row) => keys[ending][row];
    if (fields.get("player")) yield (row) => !keys.player[row];
    const ranges = ["total_reward", "length", "episode"].map((name) => [name, keys[name]]);
    for (const [field, text] of fields) {
      const name = field.match(/(.*)_(is|from|to)$/)?.[1];
      if (name && text && text !== "null" && !this.texts.has(name) && !ranges.some(([own]) => own === name))
        throw new Error(`No episode has a value of "${name}" to filter by. Clear the filters.`);
    }
    for (const { name, kind } of this.findings) {
      const wanted = fields.get(`${name}_is`),
        text = this.texts.get(name),
        values = keys[`findings.${name}`];
      if (kind === "number") ranges.push([name, values]);
      if (wanted === "null" || wanted === "not null") yield (row) => (text(row) === null) === (wanted === "null");
      else if (wanted)
        yield (row) => text(row) === wanted.replace(/^=/, "") || (kind === "number" && values[row] === numberIn(wanted));
    }
    for (const [name, values] of ranges) {
      const [least, most] = ["from", "to"].map((end) => parseFloat(fields.get(`${name}_${end}`)));
      if (!Number.isNaN(least)) yield (row) => values[row] >= least;
      if (!Number.isNaN(most)) yield (row) => values[row] <= most;
    }
  }

  groups(rows, name) {
    const { columns } = this,
      keys = this.keys[`findings.${name}`];
    const mean = (own, values) => (own.length ? own.reduce((sum, row) => sum + values[row], 0) / own.length : null);
    const inOrder = ([, [a]], [, [b]]) => keys[a] - keys[b] || Number.isNaN(keys[a]) - Number.isNaN(keys[b]);
    const all = [...Map.groupBy(rows, this.texts.get(name))].sort((a, b) => b[1].length - a[1].length || inOrder(a, b));
    return all.slice(0, MAX_GROUPS).sort(inOrder).map(([value, own]) => {
      const rewarded = own.filter((row) => !columns.no_rewards[row]);
      return { value, size: own.length, total_reward: mean(rewarded, columns.total_reward), length: mean(own, columns.length) };
    });
  }

  /** NaN comes last either way, and ties are in the order of run and episode. */
  sorted(fields) {
    const keys = this.keys[fields.get("sort")] ?? this.keys.run,
      sign = fields.get("order") === "descending" ? -1 : 1;
    if (this.last?.keys !== keys || this.last.sign !== sign) {
      const { run } = this.keys;
      const order = Uint32Array.from(run.keys()).sort((a, b) => {
        const x = keys[a],
          y = keys[b];
        return x < y ? -sign : x > y ? sign : (x !== x) - (y !== y) || run[a] - run[b] || a - b;
      });
      this.last = { keys, sign, order };
    }
    return this.last.order;
  }

  row(row) {
    const { columns } = this,
      copied = ["episode", "length", "total_reward", "discounted_return", "ending"];
    return {
      ...Object.fromEntries(copied.map((name) => [name, this.keys[name][row]])),
      ...(columns.no_rewards[row] && { total_reward: null, discounted_return: null }),
      run: this.names[columns.run[row]],
      findings: [...this.texts.values()].map((text) => text(row)),
      seed: columns.has_seed[row] ? String(columns.seed[row]) : null,
    };
  }
}
