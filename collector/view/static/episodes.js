// The dataset's records, column by column, and the order in which the table shows them.

import { toNumber } from "./common.js";

const COMPARISON = /^([^<>=!]+)(<=|>=|!=|<|>|=)(.+)$/;
const TESTS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
  "=": (a, b) => a === b,
  "!=": (a, b) => a !== b,
};

export class Episodes {
  version = "";
  count = 0;
  rows = { index: [], id: [], steps: [], return: [], ending: [], created: [], seed: [], group: [] };
  /** Metadata by key. */
  tags = new Map();

  /** Take in the rows that changed. Returns whether there were any. */
  update({ version, count, positions, rows, tags }) {
    if (version === this.version) return false;
    const patch = (column, values) => {
      if (positions.length === count) return values;
      column.length = Math.min(column.length, count);
      while (column.length < count) column.push(null);
      positions.forEach((position, i) => (column[position] = values[i]));
      return column;
    };
    const cells = { ...rows, index: positions, return: rows.return.map(toNumber) };
    for (const [key, column] of Object.entries(this.rows))
      this.rows[key] = patch(column, cells[key]);
    this.tags = new Map(
      tags.map(([key, values]) => [key, patch(this.tags.get(key) ?? [], values)]),
    );
    Object.assign(this, { version, count });
    return true;
  }

  /** The indices of the episodes that pass every word of `filter`. */
  matching(filter) {
    const tests = filter
      .replace(/\s*([<>!]?=|[<>])\s*/g, "$1")
      .split(/\s+/)
      .filter(Boolean)
      .map((word) => this.test(word));
    return tests.reduce((indices, test) => indices.filter(test), this.rows.index.slice());
  }

  test(word) {
    const { id, ending, group, seed } = this.rows;
    const [, key, sign, wanted] = COMPARISON.exec(word) ?? [];
    const name = { length: "steps", "#": "index" }[key] ?? key;
    const column = Object.hasOwn(this.rows, name) ? this.rows[name] : this.tags.get(key);
    if (column) {
      const typed = (value) => (typeof value === "number" ? +wanted : wanted);
      return (i) => column[i] !== null && TESTS[sign](column[i], typed(column[i]));
    }
    const lower = word.toLowerCase(),
      others = [ending, group, ...this.tags.values()];
    return (i) =>
      id[i].startsWith(word) ||
      String(seed[i]) === word ||
      others.some(
        (values) => values[i] !== null && String(values[i]).toLowerCase().includes(lower),
      );
  }
}

/** Sort indices by a column: numbers, then text. NaN and empty cells stay at the end. */
export function sortBy(indices, column, descending) {
  const sign = descending ? -1 : 1;
  const rank = (value) =>
    value === null || value !== value ? 2 : typeof value === "string" ? 1 : 0;
  return indices.sort((i, j) => {
    const a = column[i],
      b = column[j];
    return rank(a) - rank(b) || (a < b ? -sign : a > b ? sign : i - j);
  });
}
