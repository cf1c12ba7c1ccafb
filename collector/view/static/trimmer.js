// The ranges of rows that an episode keeps, as `[start, stop]` or `[start, stop, name]`.
// They are shown above the scrubber and on the plots, and are stored as the tag that `clip` reads.

import { $, clamp, element } from "./common.js";

const TAG = "keep";
const LEAST_ROWS = 2;

export class Trimmer {
  /** Null for an episode that stays whole. */
  ranges = null;
  /** The changes that the server has yet to confirm. Until then, its ranges are out of date. */
  waiting = 0;

  constructor(player, tagger) {
    Object.assign(this, { player, tagger });
    this.keys = {
      i: () => this.begin(),
      o: () => this.end(),
      n: () => this.askForName(),
      delete: () => this.remove(),
      backspace: () => this.remove(),
    };
    $("#begin").onclick = this.keys.i;
    $("#end").onclick = this.keys.o;
    $("#range-name").onblur = ({ target }) => (target.hidden = true);
    $("#range-name").onkeydown = ({ key, target, isComposing }) => {
      if (isComposing) return;
      if (key === "Enter") this.name(target.value.trim());
      if (key === "Enter" || key === "Escape") target.blur();
    };
    const track = $("#ranges");
    track.onpointerdown = (event) => this.grab(event);
    track.onpointermove = (event) => this.drag(event);
    track.onlostpointercapture = () => this.drop();
  }

  /** Take in what the server says of the episode that is shown. */
  show({ id, ranges, trimmable }) {
    if (id !== this.id || !(this.waiting || this.dragged)) this.ranges = ranges;
    if (id !== this.id) this.dragged = null;
    Object.assign(this, { id, trimmable });
    document.body.classList.toggle("trimmable", trimmable);
  }

  /** The place of the range that has the current row, or -1. */
  get current() {
    const { row } = this.player;
    return (this.ranges ?? []).findIndex(([start, stop]) => start <= row && row < stop);
  }

  /** Inside a range this moves its start. Elsewhere it begins one that reaches to the next. */
  begin() {
    const { row, rows } = this.player,
      ranges = this.ranges ?? [];
    const next = ranges.find(([start]) => start > row);
    if (this.current >= 0) this.change(this.current, ranges[this.current].with(0, row));
    else this.change(ranges.length, [row, next?.[0] ?? rows]);
  }

  /** The last range that begins by this row ends with it. Without one, it begins at row 0. */
  end() {
    const { row } = this.player,
      ranges = this.ranges ?? [];
    const at = ranges.findLastIndex(([start]) => start <= row);
    if (at >= 0) this.change(at, ranges[at].with(1, row + 1));
    else this.change(ranges.length, [0, row + 1]);
  }

  remove() {
    if (this.current < 0) return this.tagger.say("This row is in no range");
    this.store(this.ranges.toSpliced(this.current, 1));
  }

  askForName() {
    if (this.current < 0) return this.tagger.say("This row is in no range. I and O mark one.");
    this.player.pause();
    this.named = this.current;
    Object.assign($("#range-name"), { hidden: false, value: this.ranges[this.named][2] ?? "" });
    $("#range-name").select();
  }

  name(text) {
    const [start, stop] = this.ranges[this.named];
    this.change(this.named, text ? [start, stop, text] : [start, stop]);
  }

  change(at, range) {
    if (range[1] - range[0] < LEAST_ROWS) return this.tagger.say("A range needs two rows");
    this.store((this.ranges ?? []).toSpliced(at, 1, range));
  }

  /** An empty list would drop the episode, so removing the last range removes the tag. */
  store(ranges) {
    if (!this.trimmable) return this.tagger.say("To trim, start without --clip and --view");
    if (this.id !== this.player.wanted) return;
    this.ranges = ranges.length ? ranges.toSorted((a, b) => a[0] - b[0]) : null;
    this.draw();
    this.waiting++;
    this.tagger.tag({ key: TAG, value: JSON.stringify(this.ranges) }, false).then(() => {
      if (!--this.waiting && this.player.wanted) this.player.open(this.player.wanted);
    });
  }

  rowAt({ clientX }) {
    const { left, width } = $("#ranges").getBoundingClientRect(),
      { start, stop } = this.player;
    return start + Math.round(clamp((clientX - left) / width, 0, 1) * (stop - 1 - start));
  }

  /** An edge moves by itself, and the middle of a range moves both. */
  grab(event) {
    const node = event.target.closest("[data-at]");
    if (!node || event.button) return;
    this.player.jump(this.rowAt(event));
    if (!this.trimmable || !this.tagger.editable) return;
    const at = +node.dataset.at;
    const edge = event.target.dataset.edge;
    this.dragged = { at, edge, from: this.rowAt(event), range: this.ranges[at] };
    $("#ranges").setPointerCapture(event.pointerId);
  }

  drag(event) {
    if (!this.dragged) return;
    const { at, edge, from, range } = this.dragged,
      row = this.rowAt(event);
    let [start, stop, ...name] = range;
    const low = Math.min(start, this.ranges[at - 1]?.[1] ?? 0),
      high = Math.max(stop, this.ranges[at + 1]?.[0] ?? this.player.rows);
    if (edge === "start") start = clamp(row, low, stop - LEAST_ROWS);
    else if (edge === "stop") stop = clamp(row + 1, start + LEAST_ROWS, high);
    else {
      const shift = clamp(row - from, low - start, high - stop);
      [start, stop] = [start + shift, stop + shift];
    }
    this.ranges = this.ranges.with(at, [start, stop, ...name]);
    this.player.jump(edge === "stop" ? stop - 1 : start);
    this.draw();
  }

  drop() {
    const { at, range } = this.dragged ?? {};
    this.dragged = null;
    if (range && String(range) !== String(this.ranges[at])) this.store(this.ranges);
  }

  draw() {
    const { start, stop, rows } = this.player;
    const share = (row) => clamp((row - start) / Math.max(1, stop - 1 - start), 0, 1);
    const placed = (node, first, last) => {
      node.style.left = `${100 * share(first)}%`;
      node.style.right = `${100 - 100 * share(last)}%`;
      node.hidden = last < start || first >= stop;
      return node;
    };
    const handle = (edge) => {
      const node = element("b");
      node.dataset.edge = edge;
      return node;
    };
    const bars = (this.ranges ?? []).map(([first, end, name = ""], at) => {
      const bar = element("div", "", handle("start"), element("span", "", name), handle("stop"));
      Object.assign(bar.dataset, { at, rows: `${first}-${end}` });
      bar.title = `Rows ${first} to ${end - 1} are kept${name && `: ${name}`}`;
      return placed(bar, first, end - 1);
    });
    $("#ranges").replaceChildren(...bars);
    $("#ranges").hidden = !this.ranges && !this.tagger.editable;
    const leftOut = [];
    let reached = 0;
    for (const [first, end] of this.ranges ? [...this.ranges, [rows, rows]] : []) {
      if (first > reached) leftOut.push([Math.max(0, reached - 1), first]);
      reached = Math.max(reached, end);
    }
    for (const shade of document.querySelectorAll(".area .left-out"))
      shade.replaceChildren(...leftOut.map((range) => placed(element("div"), ...range)));
  }
}
