// Small tools. Text from a dataset only ever enters the page as text nodes.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function definitions(list, pairs) {
  const items = pairs.map(([term, value]) =>
    element("div", "", element("dt", "", term), element("dd", "", value)),
  );
  list.replaceChildren(...items);
}

/** Make a button a switch. */
export function toggle(button, changed) {
  button.onclick = () => {
    button.setAttribute("aria-pressed", !pressed(button));
    changed();
  };
}

export const pressed = (button) => button.getAttribute("aria-pressed") === "true";
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export async function request(route, query, signal) {
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, { signal });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const json = async (...args) => (await request(...args)).json();

// Strict JSON spells these as text, and whole numbers past 2**53 too.
const SPELLED = { nan: NaN, inf: Infinity, "-inf": -Infinity };
export const toNumber = (value) => (typeof value === "string" ? (SPELLED[value] ?? +value) : value);

const GROUPED = new Intl.NumberFormat("en");
export const count = (number) => GROUPED.format(number);

export function short(number, digits = 4) {
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "NaN" : number > 0 ? "∞" : "-∞";
  const size = Math.abs(number);
  if (size >= 1e7 || (size && size < 1e-3)) {
    return number.toExponential(Math.max(0, digits - 2)).replace("e+", "e");
  }
  return size >= 10 ** (digits - 1)
    ? count(Math.round(number))
    : String(+number.toPrecision(digits));
}

const two = (number) => String(number).padStart(2, "0");

/** Local time, as "2030-01-31 23:59:59". */
export function moment(milliseconds) {
  const at = new Date(milliseconds);
  const day = `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())}`;
  return `${day} ${two(at.getHours())}:${two(at.getMinutes())}:${two(at.getSeconds())}`;
}

/** Rows of one column, fetched `size` at a time. While scrubbing, only the latest wish counts. */
export class Chunks {
  constructor(size, limit, load, arrived) {
    Object.assign(this, { size, limit, load, arrived });
    this.kept = new Map();
    this.busy = false;
  }

  /** Return the chunk that holds `row`, with `rows` or `error`; undefined until it has arrived. */
  get(row, rows) {
    const start = row - (row % this.size);
    const lacks = (first) => {
      const chunk = this.kept.get(first);
      return first < rows && (!chunk || chunk.expected < Math.min(this.size, rows - first));
    };
    const wanted = [start, start + this.size].find(lacks);
    if (wanted !== undefined && !this.busy) this.fetch(wanted, Math.min(this.size, rows - wanted));
    const chunk = this.kept.get(start);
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
    this.kept.set(start, chunk);
    if (this.kept.size > this.limit) this.drop(this.kept.keys().next().value);
    this.busy = false;
    this.arrived();
  }

  drop(start) {
    this.kept.get(start)?.rows?.close?.();
    this.kept.delete(start);
  }

  clear() {
    [...this.kept.keys()].forEach((start) => this.drop(start));
  }
}
