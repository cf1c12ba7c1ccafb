// The numbers and the text of one column of one episode. Each view has `seek(row)` and `retry()`.

import { LEFT, RIGHT, colours } from "./chart.js";
import { Chunks } from "./chunks.js";
import { $, clamp, count, element, json, press, short, toNumber, typeOf } from "./common.js";
import { drawBands, drawLines, isSmooth } from "./series.js";

// More lines than this make a tangle, unless they are smooth. Unnamed ones then start as bands.
const MAX_LINES = 4;
/** By column: the user's choice between the two, and the component that is shown alone. */
const asBands = new Map(),
  pinned = new Map();

/** The components from `first` of each row, for a panel with `player`, `column` and `seek`. */
function valuesOf(panel, first, lines) {
  const { player, column } = panel,
    { id, signal } = player;
  const load = (start) => json("values", { id, column: column.name, start, first, lines }, signal);
  return new Chunks(column.chunk, 16, load, () => signal.aborted || panel.seek(player.row));
}

/** What the robot was told in the current row, or else for the whole episode. */
export class Instruction {
  constructor(player, column, whole) {
    Object.assign(this, { player, column, whole });
    this.chunks = column && valuesOf(this, 0, 1);
    Object.assign($("#instruction"), { hidden: !column && !whole, textContent: whole });
  }

  seek(row) {
    const chunk = this.chunks?.get(row, this.player.rows),
      node = $("#instruction");
    node.ariaBusy = Boolean(this.chunks && !chunk);
    if (!chunk) return;
    const text = chunk.error ?? (chunk.rows[row - chunk.start][0] || this.whole || "");
    node.className = chunk.error ? "error" : "";
    if (node.textContent !== text) node.textContent = text;
  }

  retry() {
    this.chunks?.forgetErrors();
  }
}

/** What plots and text share: a caption, pages of components, and their values in each row. */
class Values {
  visible = false;
  first = 0;

  constructor(player, column, body) {
    Object.assign(this, { player, column });
    this.perPage = column.size <= column.maxLines ? column.size : column.lines;
    this.note = element("span", "error");
    this.failure = Object.assign(element("p", "error"), { hidden: true });
    this.legend = element("span", "legend");
    const name = element("b", "", column.name);
    const caption = element("figcaption", "", name, element("span", "muted", typeOf(column)));
    if (column.size > this.perPage) caption.append(...this.pager());
    caption.append(this.note, this.legend);
    this.node = element("figure", column.kind, caption, this.failure, body);
    this.node.dataset.column = column.name;
  }

  pager() {
    const { perPage } = this,
      pages = Math.ceil(this.column.size / perPage);
    const turn = (sign, text, ariaLabel) =>
      Object.assign(element("button", "", text), {
        ariaLabel,
        onclick: () =>
          this.page(((Math.floor(this.first / perPage) + sign + pages) % pages) * perPage),
      });
    this.range = element("span", "muted");
    return [turn(-1, "‹", "Earlier components"), this.range, turn(1, "›", "Later components")];
  }

  page(first) {
    this.first = first;
    const last = Math.min(first + this.perPage, this.column.size) - 1;
    this.range?.replaceChildren(`${first}–${last}`);
    this.chunks = valuesOf(this, first, this.perPage);
    this.refresh();
  }

  refresh() {
    this.seek(this.player.row);
  }

  /** Numbers may lag, and are faint meanwhile. Only frames hold up playing. */
  seek(row) {
    if (!this.visible) return;
    const chunk = this.chunks.get(row, this.player.rows);
    this.node.ariaBusy = !chunk?.rows;
    if (chunk) this.report("values", chunk.error);
    if (!chunk?.rows) return;
    this.write(chunk.rows[row - chunk.start]);
    this.node.dataset.row = row;
  }

  report(source, error) {
    this.errors = { ...this.errors, [source]: error };
    const message = Object.values(this.errors).find(Boolean) ?? "";
    if (message !== this.failure.textContent)
      Object.assign(this.failure, { hidden: !message, textContent: message });
  }

  retry() {
    this.chunks.forgetErrors();
    if (!this.errors?.series) return;
    this.loaded = null;
    this.refresh();
  }
}

export class Text extends Values {
  constructor(player, column) {
    const words = Object.assign(element("p", "words"), { tabIndex: 0 });
    super(player, column, words);
    this.words = words;
    this.page(0);
  }

  write(texts) {
    if (this.words.textContent !== texts.join("\n")) this.words.textContent = texts.join("\n");
  }
}

export class Plot extends Values {
  constructor(player, column) {
    const canvas = element("canvas"),
      area = element("div", "area", canvas, element("div", "left-out"), element("i"));
    super(player, column, area);
    Object.assign(this, { canvas, area });
    Object.assign(area, {
      tabIndex: 0,
      role: "slider",
      ariaLabel: `Row, in the plot of ${column.name}`,
    });
    this.form = Object.assign(element("button", "form"), { hidden: column.size === 1 });
    this.note.before(this.form);
    if (column.size > MAX_LINES) area.classList.add("tall");
    if (column.names) this.legend.classList.add("named");
    const scrub = ({ clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      player.scrub(clamp((clientX - left - LEFT) / (width - LEFT - RIGHT), 0, 1));
    };
    area.onpointerdown = (event) => {
      area.setPointerCapture(event.pointerId);
      scrub(event);
    };
    area.onpointermove = (event) => area.hasPointerCapture(event.pointerId) && scrub(event);
    area.onfocus = () =>
      area.matches(":focus-visible") && this.node.scrollIntoView({ block: "nearest" });
    this.page(0);
  }

  page(first) {
    const { name, names, size } = this.column;
    this.entries = Array.from({ length: Math.min(this.perPage, size - first) }, (_, i) => {
      const label = names ? [element("small", "", names[first + i])] : [];
      return Object.assign(element("button", "", ...label, element("span")), {
        disabled: size === 1,
        onpointerenter: () => this.draw(i),
        onpointerleave: () => this.draw(),
        onclick: () => {
          pinned.set(name, pinned.get(name) === first + i ? undefined : first + i);
          this.draw();
        },
      });
    });
    this.legend.replaceChildren(...this.entries);
    super.page(first);
  }

  /** Fetch the rows that the player's window shows, if they are not here yet. */
  async refresh() {
    super.refresh();
    const { id, signal, start, stop } = this.player,
      { first, perPage: lines } = this;
    const query = { id, column: this.column.name, start, stop, first, lines };
    const key = JSON.stringify(query);
    if (!this.visible || this.busy || key === this.loaded) return;
    this.busy = true;
    try {
      this.series = await json("series", query, signal);
      // Row 0 holds no action, and its zeros would set the scale.
      if (/^action(\/|$)/.test(query.column) && start === 0 && this.series.stride === 1)
        this.series.low.forEach((line) => (line[0] = null));
      this.note.textContent = this.series.broken.length ? "NaN or ∞" : "";
      this.report("series");
      this.draw();
    } catch (error) {
      this.report("series", error.message);
    }
    Object.assign(this, { busy: false, loaded: key });
    if (!signal.aborted) this.refresh();
  }

  write(values) {
    const { dtype, size } = this.column,
      float = dtype.includes("float");
    this.area.ariaValueNow = this.player.row;
    values.forEach((value, i) => {
      const number = toNumber(value),
        magnitude = Math.abs(number);
      let text = String(value);
      if (float && size === 1) text = short(number, 6);
      else if (float && (!number || magnitude >= 0.1) && magnitude < 10) text = number.toFixed(3);
      else if (float) text = short(number, magnitude < 1 ? 3 : 4);
      this.entries[i].lastChild.textContent = text;
      this.entries[i].title = `[${count(this.first + i)}] ${value}`;
    });
  }

  /** Draw every component, or only the one that is pointed at or pinned. */
  draw(pointed) {
    const { column, series, canvas, entries, first } = this;
    const bands =
      asBands.get(column.name) ??
      (column.size > MAX_LINES && !column.names && !(series && isSmooth(series)));
    const kept = pinned.get(column.name) - first,
      alone = pointed ?? (entries[kept] && kept);
    const palette = colours().lines;
    entries.forEach((entry, i) => {
      entry.style.color = bands ? "" : palette[i];
      press(entry, i === kept);
    });
    this.form.textContent = bands ? "Lines" : "Bands";
    this.form.onclick = () => {
      asBands.set(column.name, !bands);
      this.draw();
    };
    if (!series || !canvas.clientWidth) return;
    if (bands && alone === undefined) drawBands(canvas, series, first);
    else drawLines(canvas, series, !column.dtype.includes("float"), alone);
    this.node.dataset.window = `${series.start}-${series.stop}`;
  }
}
