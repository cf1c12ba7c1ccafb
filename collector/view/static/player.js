// One episode: its frames and plots, all at one row.

import { $, clamp, count, definitions, json, moment, pressed, short, toNumber } from "./common.js";
import { Picture, Plot, Text } from "./panels.js";

const LEAST_WINDOW = 12;
const GAP = 10,
  CAPTION = 24;

export class Player {
  id = null;
  row = 0;
  rows = 0;
  /** The plots and the scrubber span the rows from `start` to `stop`. */
  start = 0;
  stop = 0;
  pictures = [];
  plots = [];

  /** `settled` is called when the user has come to rest on a row. */
  constructor(settled) {
    this.settled = settled;
    this.inSight = new IntersectionObserver(
      (changes) => {
        for (const { target, isIntersecting } of changes) {
          const plot = this.plots.find(({ node }) => node === target);
          if (plot && (plot.visible = isIntersecting)) plot.refresh();
        }
      },
      { root: $("#plots"), rootMargin: "120px" },
    );
    const resized = new ResizeObserver(() => this.draw());
    ["#plots", "#stage"].forEach((selector) => resized.observe($(selector)));
    $("#play").onclick = () => this.playOrPause();
    $("#back").onclick = () => this.jump(this.row - 1);
    $("#forward").onclick = () => this.jump(this.row + 1);
    $("#zoom-in").onclick = () => this.zoom(0.5);
    $("#zoom-out").onclick = () => this.zoom(2);
    $("#scrubber").oninput = ({ target }) => this.jump(+target.value);
    $("#row").onchange = ({ target }) => this.jump(Math.round(+target.value));
  }

  /** Show an episode, or bring the one shown up to date. */
  async open(id, row = 0) {
    const ticket = (this.ticket = {});
    let episode;
    try {
      episode = await json("episode", { id });
    } catch (error) {
      if (ticket === this.ticket) this.close(error.message);
      return;
    }
    if (ticket !== this.ticket) return;
    const same = id === this.id,
      whole = !same || this.stop - this.start === this.rows;
    const atEnd = same && this.row > 0 && this.row === this.rows - 1;
    const layout = JSON.stringify(episode.columns);
    Object.assign(this, { id, rows: episode.rows, running: episode.ending === "unfinished" });
    this.row = clamp(atEnd ? Infinity : same ? this.row : row, 0, this.rows - 1);
    if (whole || this.stop > this.rows) Object.assign(this, { start: 0, stop: this.rows });
    $("#message").hidden = true;
    $("#content").hidden = false;
    this.describe(episode);
    if (!same || layout !== this.layout) this.build(episode.columns);
    this.layout = layout;
    this.frame(this.start, this.stop - this.start);
    this.seek(this.row);
  }

  close(message) {
    this.release();
    this.pause();
    Object.assign(this, { id: null, ticket: null, pictures: [], plots: [] });
    Object.assign($("#message"), { hidden: false, textContent: message });
    $("#content").hidden = true;
  }

  release() {
    this.requests?.abort();
    this.inSight.disconnect();
    this.pictures.forEach(({ chunks }) => chunks.clear());
  }

  describe({ id, rows, ending, created, seed, group, metadata, return: total }) {
    $("#id").textContent = id;
    $("#ending").textContent = $("#ending").dataset.ending = ending;
    $("#last").textContent = count(rows - 1);
    $("#row").max = rows - 1;
    $("#row").style.setProperty("--digits", String(rows).length);
    const facts = [
      ["Return", short(toNumber(total), 6)],
      ["Steps", count(rows - 1)],
      ["Seed", seed ?? "none"],
      ["Recorded", moment(created)],
      ...(group === null ? [] : [["Group", group]]),
    ];
    definitions($("#facts"), [...facts, ...metadata]);
  }

  build(columns) {
    this.release();
    this.requests = new AbortController();
    this.signal = this.requests.signal;
    const pages = new Map(this.plots.map(({ column, first }) => [column.name, first]));
    const { scrollTop } = $("#plots");
    this.pictures = columns
      .filter(({ kind }) => kind === "picture")
      .map((c) => new Picture(this, c));
    this.plots = columns
      .filter(({ kind }) => kind !== "picture")
      .map((column) => new (column.kind === "text" ? Text : Plot)(this, column));
    $("#stage").classList.toggle("plain", !this.pictures.length);
    $("#pictures").replaceChildren(...this.pictures.map(({ node }) => node));
    $("#plots").replaceChildren(...this.plots.map(({ node }) => node));
    $("#plots").scrollTop = scrollTop;
    for (const plot of this.plots) {
      if (pages.get(plot.column.name) < plot.column.size) plot.page(pages.get(plot.column.name));
      this.inSight.observe(plot.node);
    }
    this.draw();
  }

  draw() {
    this.plots.forEach((plot) => plot.draw?.());
    const room = $("#pictures").offsetWidth - 2 * GAP - 2,
      depth = $("#pictures").offsetHeight - GAP - 4;
    const shapes = this.pictures.map(({ column }) => column.width / column.height);
    // The greatest height at which all the pictures fit, in one row or several.
    const fits = (height) => {
      let lines = 1,
        used = -GAP;
      for (const width of shapes.map((shape) => shape * height)) {
        if (width > room) return false;
        if ((used += GAP + width) > room) [lines, used] = [lines + 1, width];
      }
      return lines * (height + CAPTION) <= depth;
    };
    let height = depth;
    while (height > 48 && !fits(height)) height -= 1;
    this.pictures.forEach(({ canvas }, i) => {
      Object.assign(canvas.style, {
        height: `${height}px`,
        width: `${Math.floor(shapes[i] * height)}px`,
      });
      canvas.classList.toggle("smooth", height < 2 * canvas.height);
    });
  }

  /** Let the plots and the scrubber span `span` rows from about `start`. */
  frame(start, span) {
    this.start = clamp(Math.round(start), 0, this.rows - span);
    this.stop = this.start + span;
    Object.assign($("#scrubber"), { min: this.start, max: this.stop - 1 });
    $("#window").textContent =
      span < this.rows ? `rows ${count(this.start)} to ${count(this.stop - 1)}` : "";
    $("#zoom-out").disabled = span >= this.rows;
    $("#zoom-in").disabled = span <= LEAST_WINDOW;
    this.plots.forEach((plot) => plot.refresh());
  }

  zoom(factor) {
    const span = Math.min(
      this.rows,
      Math.max(LEAST_WINDOW, Math.ceil((this.stop - this.start) * factor)),
    );
    this.frame(this.row - span / 2, span);
    this.seek(this.row);
  }

  /** Go to a row. Returns whether its frames are on the screen. */
  seek(row) {
    const span = this.stop - this.start,
      moved = row !== this.row;
    this.row = row = clamp(row, 0, this.rows - 1);
    if (row < this.start || row >= this.stop)
      this.frame(row - span * (row < this.start ? 0.9 : 0.1), span);
    $("#scrubber").value = row;
    if (moved || document.activeElement !== $("#row")) $("#row").value = row;
    $("#content").style.setProperty("--at", (row - this.start) / Math.max(1, span - 1));
    return [...this.pictures, ...this.plots].map((panel) => panel.seek(row)).every(Boolean);
  }

  jump(row) {
    this.seek(row);
    this.pause();
  }

  scrub(share) {
    this.jump(this.start + Math.round(share * (this.stop - 1 - this.start)));
  }

  pause() {
    $("#play").setAttribute("aria-pressed", false);
    cancelAnimationFrame(this.animation);
    this.settled();
  }

  /** Playing waits for frames rather than skip them. It loops, unless the episode is running. */
  playOrPause() {
    if (pressed($("#play"))) return this.pause();
    $("#play").setAttribute("aria-pressed", true);
    let before,
      owed = 0;
    const tick = (now) => {
      owed += (Math.min(now - (before ?? now), 100) / 1000) * $("#speed").value;
      before = now;
      if (!this.pictures.every((picture) => picture.seek(this.row))) owed = 0;
      if (owed >= 1) {
        const again = this.row === this.rows - 1 && !this.running;
        this.seek(again ? 0 : this.row + Math.floor(owed));
        owed %= 1;
      }
      this.animation = requestAnimationFrame(tick);
    };
    this.animation = requestAnimationFrame(tick);
  }
}
