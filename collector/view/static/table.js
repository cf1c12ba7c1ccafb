// The table of episodes. Only the rows in sight exist in the page.

import { $, clamp, count, element, isDated, moment, sharedStart, short } from "./common.js";
import { extent } from "./chart.js";
import { sortBy } from "./episodes.js";

const ROW = 28;
const LONG_START = 12;
// Browsers cannot scroll much further than this, so a longer table scrolls faster.
const MAX_HEIGHT = 8e6;

/** A metadata column. The words with which all its cells begin are left out, if they are many. */
function tagColumn(key, values) {
  const distinct = [...new Set(values)];
  const texts = distinct.filter((value) => typeof value === "string");
  const shared = sharedStart(texts),
    cut = shared > LONG_START ? shared : 0;
  const text = (value) => {
    if (typeof value === "string") return cut ? `…${value.slice(cut)}` : value;
    // A number that is cut off at the cell's edge would read as another one.
    return Number.isInteger(value) || `${value}`.length <= 8 ? `${value}` : short(value, 5);
  };
  const longest = distinct.reduce((most, value) => Math.max(most, text(value).length), 6);
  const width = clamp(34 + 6.5 * Math.max(longest, key.length), 56, 190);
  return { key: `tag:${key}`, title: key, width, className: "", text, values };
}

export class Table {
  order = [];
  selected = -1;
  sorted = { key: "index", descending: false };
  /** Whether the order is new, so that the arrow keys begin at its top. */
  fromTop = false;

  constructor(episodes, choose, sortedAnew) {
    Object.assign(this, { episodes, sortedAnew, box: $("#table"), columns: [] });
    this.box.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.box);
    $("#rows").onpointerdown = ({ target, button }) => {
      const row = target.closest("[role=row]");
      if (row && button === 0) choose(+row.dataset.index);
    };
    $("#rows").onpointerup = () => this.box.focus();
  }

  /** The order as text: a column's key, after a minus if it descends. Empty for the usual one. */
  get sorting() {
    const { key, descending } = this.sorted;
    return descending ? `-${key}` : key === "index" ? "" : key;
  }

  set sorting(text) {
    this.sorted = { key: text.replace(/^-/, "") || "index", descending: text.startsWith("-") };
  }

  toTop() {
    this.box.scrollTop = 0;
    this.fromTop = true;
  }

  show(indices) {
    const { rows, tags, varying } = this.episodes;
    const any = (values) => values.some((value) => value !== null);
    const digits = count(this.episodes.count).length;
    const own = (key, title, width, className, text = String) => ({
      key,
      title,
      width,
      className,
      text,
      values: rows[key],
    });
    const created = rows.created.map((at) => (isDated(at) ? at : null));
    const figures = [
      own("return", "Return", 78, "number share", short),
      own("steps", "Steps", 66, "number", count),
      own("ending", "Ending", 88, ""),
    ];
    // Demonstrations often have no rewards and no known ending. Their tags matter more.
    const empty = [!this.episodes.rewarded, false, rows.ending.every((one) => one === "unknown")];
    this.columns = [
      own("index", "#", Math.max(42, 20 + 7.5 * digits), "number muted", count),
      ...figures.filter((_, i) => !empty[i]),
      ...varying.map((key) => tagColumn(key, tags.get(key))),
      ...figures.filter((_, i) => empty[i]),
      ...(any(created)
        ? [
            {
              ...own("created", "Recorded", 118, "muted", (at) => moment(at).slice(5)),
              values: created,
            },
          ]
        : []),
      ...(any(rows.seed) ? [own("seed", "Seed", 98, "number muted")] : []),
      ...(any(rows.group) ? [own("group", "Group", 90, "mono muted")] : []),
    ];
    this.range = extent([rows.return, [0]]);
    this.order = indices;
    this.arrange();
  }

  arrange() {
    const { key, descending } = this.sorted;
    const column = this.columns.find((one) => one.key === key) ?? this.columns[0];
    // Seeds past 2**53 arrive as text.
    const values = column.key === "seed" ? column.values.map((s) => s && BigInt(s)) : column.values;
    sortBy(this.order, values, descending);
    const widths = this.columns.map(({ width }) => width);
    this.box.style.setProperty("--template", widths.map((w) => `minmax(${w}px, ${w}fr)`).join(" "));
    this.box.style.setProperty("--width", `${widths.reduce((a, b) => a + b)}px`);
    this.box.setAttribute("aria-rowcount", this.order.length + 1);
    $("#extent").style.height = `${Math.min(MAX_HEIGHT, this.order.length * ROW)}px`;
    this.drawHead(column);
    this.draw();
  }

  drawHead(sortedBy) {
    const keys = JSON.stringify(this.columns.map(({ key }) => key));
    if (keys !== this.keys) $("#head").replaceChildren(...this.columns.map((c) => this.heading(c)));
    this.keys = keys;
    this.columns.forEach((column, i) => {
      const way = this.sorted.descending ? "descending" : "ascending";
      $("#head").children[i].ariaSort = column === sortedBy ? way : null;
    });
  }

  heading({ key, title, className }) {
    const button = element("button", className.includes("number") ? "number" : "", title);
    button.setAttribute("role", "columnheader");
    button.title = title;
    button.onclick = ({ detail }) => {
      const first = ["return", "steps", "created"].includes(key);
      this.sorted = { key, descending: key === this.sorted.key ? !this.sorted.descending : first };
      this.toTop();
      this.arrange();
      this.sortedAnew();
      if (detail) this.box.focus();
    };
    return button;
  }

  /** The height in sight, and how many pixels of rows one pixel of scrolling covers. */
  get geometry() {
    const sight = this.box.clientHeight - ROW,
      full = this.order.length * ROW;
    return { sight, ratio: full > MAX_HEIGHT ? (full - sight) / (MAX_HEIGHT - sight) : 1 };
  }

  draw() {
    const { sight, ratio } = this.geometry;
    const top = this.box.scrollTop * ratio,
      first = Math.floor(top / ROW);
    const shown = this.order.slice(first, first + Math.ceil(sight / ROW) + 1);
    $("#rows").style.transform = `translateY(${this.box.scrollTop - (top % ROW)}px)`;
    $("#rows").replaceChildren(...shown.map((index) => this.row(index)));
  }

  row(index) {
    const row = element(
      "div",
      "",
      ...this.columns.map(({ key, className, text, values }) => {
        const value = values[index];
        const cell = element("span", className, value === null ? "" : text(value));
        cell.setAttribute("role", "gridcell");
        cell.title = key === "created" && value ? moment(value) : (value ?? "");
        if (key === "tag:bad" && value) cell.className = value === "true" ? "bad" : "good";
        if (key === "ending") cell.dataset.ending = value;
        if (key === "return") {
          const [low, high] = this.range;
          cell.style.setProperty("--share", clamp((value - low) / (high - low), 0, 1) || 0);
        }
        return cell;
      }),
    );
    row.setAttribute("role", "row");
    row.setAttribute("aria-selected", index === this.selected);
    row.dataset.index = index;
    return row;
  }

  /** The episode that is `offset` rows from the selected one. */
  neighbour(offset) {
    const place = this.order.indexOf(this.selected);
    if (place < 0 || (this.fromTop && place > 0)) return this.order[0];
    return this.order[clamp(place + offset, 0, this.order.length - 1)];
  }

  /** The episode after the selected one. In a new order or after the last, the first that `waits`. */
  next(waits) {
    const after = this.fromTop ? undefined : this.order[this.order.indexOf(this.selected) + 1];
    return after ?? this.order.find((index) => index !== this.selected && waits(index));
  }

  get page() {
    return Math.max(1, Math.floor(this.geometry.sight / ROW) - 1);
  }

  reveal() {
    const { sight, ratio } = this.geometry,
      top = this.order.indexOf(this.selected) * ROW;
    if (top >= 0 && sight > 0)
      this.box.scrollTop = clamp(this.box.scrollTop * ratio, top + ROW - sight, top) / ratio;
    this.draw();
  }
}
