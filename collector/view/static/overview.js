// One number of every episode over time: a dot each, and their mean as a line.

import { $, clamp, count, isDated, moment, short } from "./common.js";
import { axes, extent } from "./chart.js";

const MEAN_POINTS = 60;

export class Overview {
  indices = [];
  selected = -1;

  constructor(figure, episodes, key, choose) {
    Object.assign(this, { episodes, key });
    this.canvas = figure.querySelector("canvas");
    this.caption = figure.querySelector("span");
    this.canvas.getContext("2d", { willReadFrequently: true });
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    this.canvas.onclick = (event) => {
      choose(this.nearest(event));
      $("#table").focus({ preventScroll: true });
    };
    this.canvas.onpointermove = (event) => this.mark(this.nearest(event));
    this.canvas.onpointerleave = () => this.mark();
    this.canvas.onmousedown = (event) => event.preventDefault(); // Else it would take the arrows.
    this.canvas.onkeydown = (event) => {
      const stride = event.shiftKey ? 10 : 1;
      const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[
        event.key
      ];
      if (!move || event.altKey) return;
      event.preventDefault();
      const order = this.indices.toSorted((i, j) => this.places[i] - this.places[j]);
      choose(order[clamp(order.indexOf(this.selected) + move, 0, order.length - 1)]);
    };
  }

  /** Plot these episodes, by index or by time. */
  show(indices, byTime) {
    const { rows } = this.episodes;
    if (byTime) indices = indices.filter((i) => isDated(rows.created[i]));
    Object.assign(this, { indices, byTime });
    this.values = rows[this.key];
    this.places = byTime ? rows.created : rows.index;
    this.draw();
  }

  draw() {
    if (!this.values || !this.canvas.clientWidth) return;
    const { values, places, canvas } = this;
    const span = extent([this.byTime ? places.filter(isDated) : places]),
      days = span[1] - span[0] > 864e5;
    const label = this.byTime && ((at) => moment(at).slice(days ? 5 : 11, days ? 16 : 19));
    const options = { label: label || undefined, whole: this.key === "steps" };
    const { pen, colour, x, y } = (this.chart = axes(canvas, span, extent([values]), options));
    const finite = this.indices.filter((i) => Number.isFinite(values[i]));
    const size = finite.length > 2000 ? 1 : finite.length > 200 ? 1.8 : 2.6;
    pen.fillStyle = colour.accent;
    if (size === 1) this.density(finite);
    else {
      pen.globalAlpha = 0.45;
      for (const i of finite) dot(pen, x(places[i]), y(values[i]), size).fill();
    }
    pen.globalAlpha = 1;
    pen.strokeStyle = size === 1 ? colour.ink : colour.accent;
    pen.lineWidth = 1.75;
    pen.beginPath();
    if (this.byTime) finite.sort((i, j) => places[i] - places[j]);
    const shown = new Float64Array(finite.length);
    for (let at = 0; at < finite.length; at++) shown[at] = values[finite[at]];
    const step = Math.ceil(finite.length / MEAN_POINTS),
      reach = Math.max(2, step);
    for (let at = 0; finite.length > 5 && at < finite.length; at += step) {
      const near = shown.subarray(Math.max(0, at - reach), at + reach + 1);
      pen.lineTo(x(places[finite[at]]), y(mean(near)));
    }
    pen.stroke();
    const left = this.indices.length - finite.length;
    const [low, high] = extent([shown]);
    this.summary = [
      ...(finite.length ? [`mean ${short(mean(shown))}`] : []),
      ...(finite.length && low < high ? [`${short(low)} to ${short(high)}`] : []),
      ...(left ? [`${count(left)} not finite`] : []),
    ].join(" · ");
    this.backdrop = pen.getImageData(0, 0, canvas.width, canvas.height);
    this.mark();
  }

  /** Too many for dots: shade each cell by how many fall in it. */
  density(indices) {
    const { pen, x, y } = this.chart,
      { values, places } = this;
    const across = Math.ceil(this.canvas.clientWidth / 2),
      down = Math.ceil(this.canvas.clientHeight / 2);
    const cells = new Uint32Array(across * down);
    for (let at = 0; at < indices.length; at++) {
      cells[(y(values[indices[at]]) >> 1) * across + (x(places[indices[at]]) >> 1)]++;
    }
    const [, most] = extent([cells]),
      mask = new ImageData(across, down);
    cells.forEach((n, cell) => (mask.data[4 * cell + 3] = n && 64 + 150 * Math.sqrt(n / most)));
    const layer = new OffscreenCanvas(across, down),
      brush = layer.getContext("2d");
    brush.putImageData(mask, 0, 0);
    Object.assign(brush, { globalCompositeOperation: "source-in", fillStyle: pen.fillStyle });
    brush.fillRect(0, 0, across, down);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(layer, 0, 0, 2 * across, 2 * down);
  }

  /** Ring the selected episode, and the one under the pointer. */
  mark(hovered) {
    if (!this.backdrop) return;
    const { pen, colour, x, y } = this.chart,
      { values, places } = this;
    pen.putImageData(this.backdrop, 0, 0);
    for (const [index, fill] of [
      [hovered, colour.ink],
      [this.selected, colour.cursor],
    ]) {
      if (!Number.isFinite(values[index])) continue;
      Object.assign(pen, { fillStyle: fill, strokeStyle: colour.card, lineWidth: 1.5 });
      dot(pen, x(places[index]), y(values[index]), 4.5).fill();
      pen.stroke();
    }
    this.caption.textContent =
      hovered === undefined ? this.summary : `episode ${count(hovered)}: ${short(values[hovered])}`;
  }

  nearest({ offsetX, offsetY }) {
    let best,
      least = Infinity;
    for (const i of this.indices) {
      const { x, y } = this.chart;
      const distance = (x(this.places[i]) - offsetX) ** 2 + (y(this.values[i]) - offsetY) ** 2;
      if (distance < least) [best, least] = [i, distance];
    }
    return best;
  }
}

function mean(values) {
  let sum = 0;
  for (let i = 0; i < values.length; i++) sum += values[i] / values.length;
  return sum;
}

function dot(pen, x, y, radius) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  return pen;
}
