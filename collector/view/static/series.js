// Drawing the components of a column over the rows of an episode. Where a point stands for
// `stride` rows, it has their `low` and `high`; it is null where none of them is finite.

import { axes, extent } from "./chart.js";

const middle = ({ start, stop, stride }, point) =>
  Math.min(start + point * stride + (stride - 1) / 2, stop - 1);

function markBroken({ pen, colour, x, top, bottom }, series) {
  Object.assign(pen, { fillStyle: colour.bad, globalAlpha: 0.45 });
  for (const point of series.broken)
    pen.fillRect(x(middle(series, point)) - 1, top, 2, bottom - top);
  pen.globalAlpha = 1;
}

/** Whether neighbouring points differ by little of the whole range, as a robot's joints do. */
export function isSmooth({ low, high }) {
  const [least, most] = extent([...low, ...(high ?? [])]);
  const jumps = low.flatMap((line, i) =>
    line.slice(2).map((value, point) => Math.abs(value - (high ?? low)[i][point + 1])),
  );
  return jumps.reduce((sum, jump) => sum + jump, 0) / jumps.length <= 0.01 * (most - least);
}

/** One line a component. `whole` numbers jump, and pass through nothing in between. */
export function drawLines(canvas, series, whole, alone) {
  const { start, stop, stride, low } = series,
    high = series.high ?? low;
  const lines = alone === undefined ? [...low.keys()] : [alone].filter((line) => line < low.length);
  const range = extent(lines.flatMap((line) => [low[line], high[line]]));
  const chart = axes(canvas, [start, stop - 1], range, { whole }),
    { pen, colour, x, y } = chart;
  const pitch = x(start + stride) - x(start);
  // A choice among a few values that changes all the time reads better as dashes than as a line.
  const dashes = whole && stride === 1 && pitch < 6 && range[1] - range[0] < 32;
  markBroken(chart, series);
  pen.lineWidth = lines.length > 3 || pitch < 2 ? 1 : 1.5;
  for (const line of lines) {
    pen.strokeStyle = pen.fillStyle = colour.lines[line];
    pen.beginPath();
    low[line].forEach((value, point, values) => {
      if (value === null) return;
      const at = x(middle(series, point)),
        before = values[point - 1] ?? null;
      if (dashes) return pen.fillRect(at - pitch / 2, y(value) - 1.5, Math.max(pitch, 1.5), 3);
      if (before === null) {
        pen.moveTo(at, y(value));
        if ((values[point + 1] ?? null) === null) pen.fillRect(at - 1.5, y(value) - 1.5, 3, 3);
      } else if (whole && stride === 1) {
        pen.lineTo(at - pitch / 2, y(before));
        pen.lineTo(at - pitch / 2, y(value));
      }
      pen.lineTo(at, y(value));
      if (stride > 1) pen.lineTo(at, y(high[line][point]));
    });
    pen.stroke();
  }
}

/** One band a component: warm above zero and cool below, each on the scale of its own extremes. */
export function drawBands(canvas, series, first) {
  const { start, stop, stride, low } = series,
    high = series.high ?? low;
  const chart = axes(canvas, [start, stop - 1], null),
    { pen, colour, x, top, bottom } = chart;
  const height = (bottom - top) / low.length,
    snap = (at) => Math.round(at * devicePixelRatio) / devicePixelRatio;
  const edge = (point) =>
    snap(x(Math.max(start, Math.min(start + point * stride - 0.5, stop - 1))));
  low.forEach((lows, line) => {
    const [least, most] = extent([lows, high[line]]),
      reach = Math.max(-least, most) || 1;
    const above = snap(top + line * height),
      below = snap(top + (line + 1) * height);
    lows.forEach((value, point) => {
      if (value === null) return;
      if (high[line][point] > -value) value = high[line][point];
      pen.fillStyle = colour.lines[value > 0 ? 1 : 0];
      pen.globalAlpha = 0.9 * Math.abs(value / reach);
      pen.fillRect(edge(point), above, edge(point + 1) - edge(point), below - above - 1);
    });
    if (line === 0 || line === low.length - 1) {
      Object.assign(pen, { globalAlpha: 1, fillStyle: colour.muted, textAlign: "right" });
      pen.fillText(`[${first + line}]`, x(start) - 8, (above + below) / 2);
    }
  });
  markBroken(chart, series);
}
