// Rows of one column, fetched `size` at a time. While scrubbing, only the latest wish counts.

export class Chunks {
  kept = new Map();
  busy = false;
  closed = false;

  constructor(size, limit, load, arrived) {
    Object.assign(this, { size, limit, load, arrived });
  }

  /**
   * Return the chunk that holds `row`, with `rows` or `error`; undefined until it has arrived.
   * The `ahead` rows after it are fetched next.
   */
  get(row, rows, ahead = 1) {
    const { size, kept } = this,
      start = (this.current = row - (row % size));
    const stop = Math.min(rows, start + size + ahead, start + (this.limit - 1) * size);
    for (let first = start; first < stop && !this.busy; first += size) {
      const expected = Math.min(size, rows - first);
      if (!(kept.get(first)?.expected >= expected)) this.fetch(first, expected);
    }
    const chunk = kept.get(start);
    return chunk && row < start + chunk.expected ? chunk : undefined;
  }

  async fetch(start, expected) {
    this.busy = true;
    const chunk = { start, expected };
    try {
      chunk.rows = await this.load(start);
    } catch (error) {
      chunk.error = error.message;
    }
    this.drop(start);
    if (this.kept.size >= this.limit) {
      const distance = (first) =>
        Math.max(first - this.current, this.limit * (this.current - first));
      this.drop([...this.kept.keys()].sort((a, b) => distance(b) - distance(a))[0]);
    }
    this.kept.set(start, chunk);
    this.busy = false;
    if (this.closed) this.close();
    else this.arrived();
  }

  drop(start) {
    this.kept.get(start)?.rows?.close?.();
    this.kept.delete(start);
  }

  forgetErrors() {
    for (const [start, { error }] of this.kept) if (error) this.drop(start);
  }

  close() {
    this.closed = true;
    [...this.kept.keys()].forEach((start) => this.drop(start));
  }
}
