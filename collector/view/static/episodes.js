// The dataset's records, column by column, and the order in which the table shows them.

import { toNumber } from "./common.js";

export class Episodes {
  version = "";
  count = 0;
  rows = { index: [], id: [], steps: [], return: [], ending: [], created: [], seed: [], group: [] };
  /** Metadata by key. */
  tags = new Map();
  /** The indices of the episodes that pass the filter. */
  matching = [];

  /** Take in the rows that changed. Returns whether there were any. */
  update({ version, count, positions, rows, tags, summary, varying, matching, hint = "" }) {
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
    Object.assign(this, { version, count, summary, varying, hint });
    this.rewarded = this.rows.return.some((total) => total !== 0);
    this.matching = matching ?? this.rows.index;
    return true;
  }

  /** The index of the episode with this id, if there is one. */
  find(id) {
    const index = this.rows.id.indexOf(id);
    return index < 0 ? undefined : index;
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
