// One picture column. Large frames play as JPEG, and the row at rest is fetched exactly.

import { Chunks } from "./chunks.js";
import { clamp, element, request, typeOf } from "./common.js";

const KEPT_PIXELS = 2 ** 24;
const PLAYING_AHEAD = 30;
const REST_MILLISECONDS = 150;
const MAX_SCALE = 16;
/** By column, so that a zoom outlasts the episode: the scale, and the corner as a share of the view. */
const zooms = new Map();

export class Picture {
  /** The row on the canvas. */
  shown = -1;

  /** The name's first `shared` characters are those of all pictures, and give way first. */
  constructor(stage, column, shared) {
    const { name, width, height, planes, shownPlanes } = column;
    const { player } = stage;
    Object.assign(this, { stage, player, column, id: player.id, signal: player.signal });
    this.canvas = Object.assign(element("canvas"), { width, height });
    this.failure = Object.assign(element("p", "error"), { hidden: true });
    this.view = element("div", "view", this.canvas);
    const alone = Object.assign(
      element("button", "", element("span", "muted", name.slice(0, shared)), name.slice(shared)),
      { title: `${name}: ${typeOf(column)}. Show it alone, or all (C)` },
    );
    alone.onclick = () => stage.showAlone(stage.alone === name ? "" : name);
    const part = shownPlanes < planes ? `, ${shownPlanes} of ${planes} planes` : "";
    const about = element("span", "muted about", typeOf(column) + part);
    this.node = element(
      "figure",
      "",
      this.view,
      this.failure,
      element("figcaption", "", alone, about),
    );
    this.node.dataset.column = name;
    this.listen();
    this.zoomBy(1);
  }

  async image(route, query) {
    const response = await request(
      route,
      { id: this.id, column: this.column.name, ...query },
      this.signal,
    );
    return createImageBitmap(await response.blob());
  }

  /** Return whether `show(row)` can be called, and else fetch that row. */
  has(row) {
    const { width, height, chunk, previewChunk } = this.column,
      { rows, playing } = this.player;
    const step = previewChunk ? this.player.step : 1;
    // A preview needs no more pixels than the screen gives it.
    const spare = height / (this.height * this.zoom.scale * devicePixelRatio);
    const shrink = previewChunk ? clamp(Math.floor(1.1 * spare), 1, Math.min(8, width, height)) : 1;
    if (step !== this.step || shrink !== this.shrink) {
      this.chunks?.close();
      const size = previewChunk ?? chunk,
        limit = Math.max(3, Math.floor((KEPT_PIXELS * shrink) / (width * height * size)));
      const load = (start) =>
        this.image(previewChunk ? "preview" : "frames", { start: start * step, step, shrink });
      this.chunks = new Chunks(size, limit, load, () => this.stage.present());
      Object.assign(this, { step, shrink });
    }
    const ahead = playing ? PLAYING_AHEAD : 1;
    this.chunk = this.chunks.get(Math.floor(row / step), Math.ceil(rows / step), ahead);
    return row === this.shown || Boolean(this.chunk);
  }

  /** Put the frame with this number, of those in `strip`, on the canvas. */
  paint(strip, number, shrink) {
    const { canvas, column } = this;
    const [width, height] = [column.width, column.height].map((side) => Math.floor(side / shrink));
    if (canvas.width !== width) Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d", { alpha: false });
    if (strip) pen.drawImage(strip, 0, number * height, width, height, 0, 0, width, height);
    else pen.clearRect(0, 0, width, height);
  }

  show(row) {
    const { previewChunk } = this.column;
    if (row !== this.shown) {
      const { rows, start, error } = this.chunk;
      this.paint(rows, Math.floor(row / this.step) - start, this.shrink);
      if (this.failure.textContent !== (error ?? ""))
        Object.assign(this.failure, { hidden: !error, textContent: error ?? "" });
      this.shown = this.node.dataset.row = row;
      this.exact = this.node.dataset.exact = !previewChunk;
    }
    clearTimeout(this.resting);
    if (!this.exact && !this.player.playing && this.failure.hidden)
      this.resting = setTimeout(() => this.showExactly(row), REST_MILLISECONDS);
  }

  async showExactly(row) {
    this.exact = true;
    const frame = await this.image("frames", { start: row, rows: 1 }).catch(() => null);
    if (frame && row === this.shown) {
      this.paint(frame, 0, 1);
      this.node.dataset.exact = true;
    }
    frame?.close();
  }

  retry() {
    this.chunks?.forgetErrors();
    if (!this.failure.hidden) this.shown = -1;
  }

  close() {
    clearTimeout(this.resting);
    this.chunks?.close();
  }

  resize(width, height) {
    Object.assign(this.view.style, { width: `${width}px`, height: `${height}px` });
    this.height = height;
    this.zoomBy(1);
  }

  get zoom() {
    return zooms.get(this.column.name) ?? { scale: 1, left: 0, top: 0 };
  }

  /** Scale around the point (x, y) of the view, then move by (dx, dy); all as shares of the view. */
  zoomBy(factor, x = 0.5, y = 0.5, dx = 0, dy = 0) {
    const old = this.zoom,
      scale = clamp(old.scale * factor, 1, MAX_SCALE);
    const corner = (at, fixed, moved) =>
      clamp(fixed + ((at - fixed) * scale) / old.scale + moved, 1 - scale, 0);
    const left = corner(old.left, x, dx),
      top = corner(old.top, y, dy);
    zooms.set(this.column.name, { scale, left, top });
    this.canvas.style.transform = `translate(${100 * left}%, ${100 * top}%) scale(${scale})`;
    this.canvas.classList.toggle("smooth", this.height * scale < 3 * this.column.height);
    this.view.dataset.zoom = scale > 1 ? `${+scale.toFixed(1)}×` : "";
  }

  listen() {
    const { view, canvas } = this;
    const place = ({ clientX, clientY }) => {
      const { left, top, width, height } = view.getBoundingClientRect();
      return [(clientX - left) / width, (clientY - top) / height];
    };
    let last, travelled;
    canvas.onwheel = (event) => {
      // Where the page scrolls, the wheel is the page's; a pinch arrives with Ctrl.
      if (!event.ctrlKey && document.documentElement.scrollHeight > innerHeight) return;
      event.preventDefault();
      this.zoomBy(2 ** (-event.deltaY / 300), ...place(event));
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      [last, travelled] = [place(event), 0];
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      const [x, y] = place(event);
      this.zoomBy(1, x, y, x - last[0], y - last[1]);
      travelled += Math.hypot(x - last[0], y - last[1]);
      last = [x, y];
    };
    canvas.onclick = () => travelled > 0.02 || this.player.playOrPause();
  }
}
