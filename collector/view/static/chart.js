// Axes on a canvas.

import { count, short } from "./common.js";

export const LEFT = 52,
  RIGHT = 14;
const TOP = 7,
  BOTTOM = 18;

export function colours() {
  const style = getComputedStyle(document.documentElement);
  const get = (name) => style.getPropertyValue(`--${name}`).trim();
  const names = ["ink", "muted", "grid", "accent", "cursor", "bad", "card"];
  return { ...Object.fromEntries(names.map((n) => [n, get(n)])), lines: get("lines").split(" ") };
}

/** The least and greatest finite value. */
export function extent(lists) {
  let low = Infinity,
    high = -Infinity;
  for (const list of lists) {
    for (let i = 0; i < list.length; i++) {
      const value = list[i];
      if (!Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return low > high ? [0, 1] : [low, high];
}

function ticks(low, high, most, least = 0) {
  const rough = high / most - low / most || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: most + 1 }, (_, i) => (first + i) * step + 0).filter(
    (t) => t <= high,
  );
}

function compact(value) {
  const size = Math.abs(value);
  if (size < 1e4 || size >= 1e9) return short(value, size < 1e-3 || size >= 1e9 ? 4 : 5);
  return size >= 1e6 ? `${+(value / 1e6).toPrecision(4)}M` : `${+(value / 1e3).toPrecision(4)}k`;
}

/** Clear the canvas and draw its axes, the upright one only given a `range`. */
export function axes(canvas, [left, right], range, { label, whole = false } = {}) {
  let [low, high] = range ?? [0, 1];
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  if (high / 2 - low / 2 === 0) {
    const margin = Math.abs(low) / 2 || 1;
    [low, high] = [low - margin, Math.min(high + margin, Number.MAX_VALUE)];
  }
  const pen = canvas.getContext("2d"),
    colour = colours();
  const bottom = height - BOTTOM,
    inner = width - LEFT - RIGHT;
  const x = (value) => LEFT + (right > left ? (value - left) / (right - left) : 0.5) * inner;
  const y = (value) => bottom - ((value / 2 - low / 2) / (high / 2 - low / 2)) * (bottom - TOP);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `10.5px ${getComputedStyle(canvas).fontFamily}`;
  pen.textBaseline = "middle";
  pen.textAlign = "right";
  let levels = [];
  for (
    let most = Math.max(2, Math.floor(height / 26));
    range && levels.length < 2 && most < 8;
    most++
  ) {
    levels = ticks(low, high, most, whole ? 1 : 0);
  }
  // Where the labels could not tell the levels apart, they count from the lowest.
  const step = levels[1] - levels[0];
  const rough = (tick) => Math.abs(+tick.toPrecision(4) - tick) > step / 100;
  const base = levels.some(rough) ? levels[0] : 0;
  for (const tick of levels) {
    pen.fillStyle = colour.grid;
    pen.fillRect(LEFT, Math.round(y(tick)), inner, 1);
    pen.fillStyle = colour.muted;
    const text = base ? `+${compact(+(tick - base).toPrecision(2))}` : compact(tick);
    pen.fillText(text, LEFT - 8, y(tick) + 0.5, LEFT - 10);
  }
  pen.textAlign = "left";
  if (base) pen.fillText(`from ${+base.toPrecision(15)}`, LEFT + 4, TOP + 2);
  pen.textAlign = "center";
  pen.fillStyle = colour.muted;
  const marks = label
    ? [0.1, 0.5, 0.9].map((share) => left + share * (right - left))
    : ticks(left, right, Math.max(2, Math.floor(inner / 70)), 1);
  for (const tick of marks) {
    const text = (label ?? count)(tick),
      half = pen.measureText(text).width / 2;
    pen.fillText(text, Math.min(x(tick), width - half - 2), bottom + 11);
  }
  pen.lineJoin = "round";
  return { pen, colour, x, y, top: TOP, bottom };
}
