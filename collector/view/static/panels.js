// The views of one column of one episode. Each has `node`, and `seek(row)`, which says whether
// that row is on the screen.

import { Chunks, clamp, count, element, json, request, short, toNumber } from "./common.js";
import { LEFT, RIGHT, colours } from "./chart.js";
import { drawBands, drawLines } from "./series.js";

const KEPT_PIXELS = 2 ** 24;
// More lines than this make a tangle, so such a column starts out as bands of colour.
const MAX_LINES = 4;
/** The user's choice between the two, by column. */
const asBands = new Map();
const typeOf = ({ dtype, shape }) => (shape.length ? `${dtype}[${shape.join("×")}]` : dtype);

export class Picture {
  constructor(player, column) {
    const { name, width, height, chunk, planes, shownPlanes } = column;
    Object.assign(this, { player, column });
    this.canvas = Object.assign(element("canvas"), {
      width,
      height,
      onclick: () => player.playOrPause(),
    });
    this.about =
      typeOf(column) + (shownPlanes < planes ? `, ${shownPlanes} of ${planes} planes` : "");
    this.note = element("span", "muted", this.about);
    this.node = element("figure", "", this.canvas, element("figcaption", "", name, this.note));
    this.node.dataset.column = name;
    const { id, signal } = player;
    const load = async (start) =>
      createImageBitmap(
        await (await request("frames", { id, column: name, start }, signal)).blob(),
      );
    const limit = Math.max(3, KEPT_PIXELS / (width * height * chunk));
    this.chunks = new Chunks(chunk, limit, load, () => signal.aborted || this.seek(player.row));
  }

  seek(row) {
    const chunk = this.chunks.get(row, this.player.rows),
      { width, height, name } = this.column;
    if (!chunk) return false;
    const pen = this.canvas.getContext("2d");
    if (chunk.error) pen.clearRect(0, 0, width, height);
    else
      pen.drawImage(
        chunk.rows,
        0,
        (row - chunk.start) * height,
        width,
        height,
        0,
        0,
        width,
        height,
      );
    this.note.className = chunk.error ? "error" : "muted";
    this.note.textContent = chunk.error ?? this.about;
    this.node.title = `${name}: ${chunk.error ?? this.about}`;
    this.node.dataset.row = row;
    return true;
  }
}

/** What plots and text share: a caption, pages of components, and their values in each row. */
class Values {
  visible = false;
  first = 0;

  constructor(player, column, body) {
    Object.assign(this, { player, column });
    this.note = element("span", "muted");
    this.legend = element("span", "legend");
    const name = Object.assign(element("b", "", column.name), { title: column.name });
    const caption = element("figcaption", "", name, element("span", "muted", typeOf(column)));
    if (column.size > column.lines) caption.append(...this.pager());
    caption.append(this.note, this.legend);
    this.node = element("figure", column.kind, caption, body);
    this.node.dataset.column = column.name;
  }

  pager() {
    const { size, lines } = this.column,
      pages = Math.ceil(size / lines);
    const turn = (sign, text, ariaLabel) =>
      Object.assign(element("button", "", text), {
        ariaLabel,
        onclick: () => this.page(((this.first / lines + sign + pages) % pages) * lines),
      });
    this.range = element("span", "muted");
    return [turn(-1, "‹", "Earlier components"), this.range, turn(1, "›", "Later components")];
  }

  page(first) {
    const { id, signal } = this.player,
      { name, size, lines, chunk } = this.column;
    this.first = first;
    this.lines = Math.min(lines, size - first);
    this.range?.replaceChildren(`${first}–${first + this.lines - 1}`);
    const load = (start) => json("values", { id, column: name, start, first }, signal);
    this.chunks = new Chunks(chunk, 16, load, () => signal.aborted || this.seek(this.player.row));
    this.refresh();
  }

  refresh() {
    this.seek(this.player.row);
  }

  seek(row) {
    const chunk = this.visible && this.chunks.get(row, this.player.rows);
    if (chunk?.error) this.fail(chunk.error);
    else if (chunk) {
      this.write(chunk.rows[row - chunk.start]);
      this.node.dataset.row = row;
    }
    return true; // Numbers may lag; only frames hold up playing.
  }

  fail(message) {
    Object.assign(this.note, { className: "error", textContent: message, title: message });
  }
}

export class Text extends Values {
  constructor(player, column) {
    const words = element("p", "words");
    super(player, column, words);
    this.words = words;
    this.page(0);
  }

  write(texts) {
    this.words.textContent = texts.join("\n");
  }
}

export class Plot extends Values {
  constructor(player, column) {
    const canvas = element("canvas"),
      area = element("div", "area", canvas, element("i"));
    super(player, column, area);
    this.canvas = canvas;
    this.form = Object.assign(element("button", "form"), { hidden: column.size === 1 });
    this.note.before(this.form);
    if (column.size > MAX_LINES) area.classList.add("tall");
    const scrub = ({ clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      player.scrub(clamp((clientX - left - LEFT) / (width - LEFT - RIGHT), 0, 1));
    };
    area.onpointerdown = (event) => {
      area.setPointerCapture(event.pointerId);
      scrub(event);
    };
    area.onpointermove = (event) => area.hasPointerCapture(event.pointerId) && scrub(event);
    this.page(0);
  }

  page(first) {
    this.cells = Array.from(
      { length: Math.min(this.column.lines, this.column.size - first) },
      (_, i) =>
        Object.assign(element("span"), {
          onpointerenter: () => this.draw(i),
          onpointerleave: () => this.draw(),
        }),
    );
    this.legend.replaceChildren(...this.cells);
    super.page(first);
  }

  /** Fetch the rows that the player's window shows, if they are not here yet. */
  async refresh() {
    super.refresh();
    const { id, signal, start, stop } = this.player;
    const query = { id, column: this.column.name, start, stop, first: this.first };
    const key = JSON.stringify(query);
    if (!this.visible || this.busy || key === this.loaded) return;
    this.busy = true;
    try {
      this.series = await json("series", query, signal);
      const { broken } = this.series;
      Object.assign(this.note, {
        className: "error",
        textContent: broken.length ? "NaN or ∞" : "",
      });
      this.draw();
    } catch (error) {
      this.fail(error.message);
    }
    Object.assign(this, { busy: false, loaded: key });
    if (!signal.aborted) this.refresh();
  }

  write(values) {
    const { dtype, size } = this.column,
      float = dtype.startsWith("float");
    values.forEach((value, i) => {
      const number = toNumber(value),
        small = size > 1 && Math.abs(number) < 10;
      const text = !float
        ? String(value)
        : small
          ? number.toFixed(3)
          : short(number, size > 1 ? 4 : 6);
      Object.assign(this.cells[i], {
        textContent: text,
        title: `[${count(this.first + i)}] ${value}`,
      });
    });
  }

  /** Draw every component, or only the one with the number `alone`. */
  draw(alone) {
    const { column, series, canvas } = this,
      bands = asBands.get(column.name) ?? column.size > MAX_LINES;
    const palette = colours().lines;
    this.cells.forEach((cell, i) => (cell.style.color = bands ? "" : palette[i]));
    this.form.textContent = bands ? "Lines" : "Bands";
    this.form.onclick = () => {
      asBands.set(column.name, !bands);
      this.draw();
    };
    if (!series || !canvas.clientWidth) return;
    if (bands && alone === undefined) drawBands(canvas, series, this.first);
    else drawLines(canvas, series, !column.dtype.startsWith("float"), alone);
    this.node.dataset.window = `${series.start}-${series.stop}`;
  }
}
