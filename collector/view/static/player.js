// One episode: its frames and plots, all at one row.

import {
  $,
  clamp,
  count,
  definitions,
  isDated,
  json,
  moment,
  press,
  pressed,
  revealEpisode,
  short,
  toNumber,
} from "./common.js";
import { Instruction, Plot, Text } from "./panels.js";
import { Stage } from "./stage.js";
import { Trimmer } from "./trimmer.js";

const LEAST_WINDOW = 12;
const USUAL_RATE = 30;
const isInstruction = ({ name, kind }) => name === "info/task" && kind === "text";

export class Player {
  /** The episode that is shown, and the one that was last asked for. */
  id = null;
  wanted = null;
  row = 0;
  rows = 0;
  /** The plots and the scrubber span the rows from `start` to `stop`. */
  start = 0;
  stop = 0;
  stage = new Stage(this);
  plots = [];

  /** `settled` is called when the row has changed, or what is shown of it. */
  constructor(settled, tagger) {
    this.settled = settled;
    this.trimmer = new Trimmer(this, tagger);
    this.inSight = new IntersectionObserver(
      (changes) => {
        for (const { target, isIntersecting } of changes) {
          const plot = this.plots.find(({ node }) => node === target);
          if (plot && (plot.visible = isIntersecting)) plot.refresh();
        }
      },
      { root: $("#plots"), rootMargin: "120px" },
    );
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe($("#plots"));
    $("#play").onclick = () => this.playOrPause();
    $("#back").onclick = () => this.jump(this.row - 1);
    $("#forward").onclick = () => this.jump(this.row + 1);
    $("#zoom-in").onclick = () => this.zoom(0.5);
    $("#zoom-out").onclick = () => this.zoom(2);
    $("#scrubber").oninput = ({ target }) => this.jump(+target.value);
    $("#row").onchange = ({ target }) => this.jump(Math.round(+target.value));
    $("#row").onfocus = ({ target }) => {
      this.pause();
      target.select();
    };
    $("#row").onkeydown = ({ key, target }) => {
      if (key === "Escape") target.value = this.row;
      if (key === "Enter" || key === "Escape") target.blur();
    };
    $("#speed").onchange = ({ target }) => {
      if (this.pointing) target.blur();
      this.settled();
    };
    $("#speed").onpointerdown = () => (this.pointing = true);
    $("#speed").onblur = () => (this.pointing = false);
  }

  get playing() {
    return pressed($("#play"));
  }

  /** Rows a second. */
  get rate() {
    return (this.fps ?? USUAL_RATE) * $("#speed").value;
  }

  /** Fast playing of cameras fetches and shows only every `step`th row. */
  get step() {
    const cameras = this.stage.pictures.some(({ column }) => column.previewChunk);
    if (!this.playing || !cameras) return 1;
    return clamp(
      Math.floor(this.rate / (this.rate > 60 ? USUAL_RATE : (this.fps ?? USUAL_RATE))),
      1,
      1000,
    );
  }

  get place() {
    const zoomed = this.stop - this.start < this.rows;
    return { row: this.row, rows: zoomed && `${this.start}-${this.stop}` };
  }

  /** Show an episode, at a `place` if one is given, or bring the one shown up to date. */
  async open(id, place) {
    const ticket = (this.ticket = {});
    if (id === this.wanted) place ??= this.pending;
    Object.assign(this, { wanted: id, pending: place, failed: false });
    $("#content").ariaBusy = id !== this.id;
    const episode = await json("episode", { id }).catch((error) => error);
    if (ticket !== this.ticket) return;
    if (episode instanceof Error) {
      this.close(episode.message);
      Object.assign(this, { wanted: id, pending: place, failed: true });
      return;
    }
    const same = id === this.id,
      whole = !same || place || this.stop - this.start === this.rows;
    const atEnd = same && this.row > 0 && this.row === this.rows - 1;
    const { rows, fps, ending, columns, instruction } = episode;
    const layout = JSON.stringify([columns, instruction]);
    Object.assign(this, { id, rows, fps, running: ending === "unfinished", pending: null });
    this.row = clamp(place?.row ?? (atEnd ? Infinity : same ? this.row : 0), 0, rows - 1);
    if (whole || this.stop > rows) Object.assign(this, { start: 0, stop: rows });
    const [start, stop] = (place?.rows || "").split("-").map((number) => parseInt(number));
    if (start < stop && stop <= rows) Object.assign(this, { start, stop });
    $("#message").hidden = true;
    document.body.classList.add("open");
    Object.assign($("#content"), { hidden: false, ariaBusy: false });
    this.describe(episode);
    this.trimmer.show(episode);
    if (!same || layout !== this.layout) this.build(episode);
    this.layout = layout;
    this.frame(this.start, this.stop - this.start);
    this.seek(this.row);
    if (place) this.settled();
  }

  /** Ask again for whatever could not be read. */
  retry() {
    if (this.failed) return this.open(this.wanted);
    if (!this.id) return;
    [...this.stage.pictures, ...this.plots, this.instruction].forEach((panel) => panel.retry());
    this.seek(this.row);
  }

  close(message) {
    this.release();
    this.stage.build([]);
    Object.assign(this, { id: null, wanted: null, ticket: null, failed: false, plots: [] });
    this.pause();
    Object.assign($("#message"), { hidden: false, textContent: message });
    $("#content").hidden = true;
    document.body.classList.remove("open");
  }

  release() {
    this.requests?.abort();
    this.inSight.disconnect();
  }

  describe(episode) {
    const { id, rows, fps, ending, created, seed, group, metadata, instruction, columns } = episode;
    $("#id").textContent = id;
    $("#ending").textContent = $("#ending").dataset.ending = ending;
    $("#ending").hidden = ending === "unknown";
    $("#last").textContent = count(rows - 1);
    $("#row").max = rows - 1;
    $("#row").style.setProperty("--digits", String(rows).length);
    for (const option of $("#speed").options)
      option.text = `${option.value}× · ${short((fps ?? USUAL_RATE) * option.value, 3)} fps`;
    const facts = [
      ["Return", short(toNumber(episode.return), 6)],
      ["Steps", count(rows - 1)],
      ["Seed", seed],
      ["Recorded", isDated(created) ? moment(created) : null],
      ["Group", group],
    ];
    // The episode's task stands above the pictures, unless each row has its own.
    const task = instruction && metadata.find(([key]) => ["task", "tasks"].includes(key));
    const others = metadata.filter((pair) => pair !== task);
    if (task && columns.some(isInstruction)) others.unshift([task[0], instruction]);
    definitions($("#facts"), [...facts.filter(([, value]) => value !== null), ...others]);
    const { verdict } = episode;
    Object.assign($("#verdict"), { textContent: verdict, className: verdict, hidden: !verdict });
  }

  build({ columns, instruction }) {
    this.release();
    this.requests = new AbortController();
    this.signal = this.requests.signal;
    const pages = new Map(this.plots.map(({ column, first }) => [column.name, first]));
    const { scrollTop } = $("#plots");
    const focused = document.activeElement.closest("#plots figure")?.dataset.column;
    const spoken = columns.find(isInstruction);
    this.instruction = new Instruction(this, spoken, instruction);
    this.stage.build(columns.filter(({ kind }) => kind === "picture"));
    this.plots = columns
      .filter((column) => column.kind !== "picture" && column !== spoken)
      .sort((a, b) => !a.layer - !b.layer || !a.names - !b.names)
      .map((column) => new (column.kind === "text" ? Text : Plot)(this, column));
    $("#plots").replaceChildren(...this.plots.map(({ node }) => node));
    for (const plot of this.plots) {
      const first = pages.get(plot.column.name);
      if (first && first < plot.column.size) plot.page(first);
      if (plot.column.name === focused) plot.area?.focus({ preventScroll: true });
      this.inSight.observe(plot.node);
    }
    this.draw();
    $("#plots").scrollTop = scrollTop;
  }

  draw() {
    this.stage.arrange();
    this.plots.forEach((plot) => plot.draw?.());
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
    this.trimmer.draw();
  }

  zoom(factor) {
    const span = Math.min(
      this.rows,
      Math.max(LEAST_WINDOW, Math.ceil((this.stop - this.start) * factor)),
    );
    this.frame(this.row - span / 2, span);
    this.seek(this.row);
    this.settled();
  }

  seek(row) {
    const span = this.stop - this.start,
      moved = row !== this.row;
    this.row = row = clamp(row, 0, this.rows - 1);
    if (row < this.start || row >= this.stop)
      this.frame(row - span * (row < this.start ? 0.9 : 0.1), span);
    $("#scrubber").value = row;
    if (moved || document.activeElement !== $("#row")) $("#row").value = row;
    $("#time").textContent = this.fps ? `${(row / this.fps).toFixed(2)} s` : "";
    const at = (row - this.start) / Math.max(1, span - 1);
    for (const node of document.querySelectorAll("#scrubber, .area i"))
      node.style.setProperty("--at", at);
    this.stage.present();
    [this.instruction, ...this.plots].forEach((panel) => panel.seek(row));
  }

  jump(row) {
    this.pause();
    this.seek(row);
  }

  scrub(share) {
    this.jump(this.start + Math.round(share * (this.stop - 1 - this.start)));
  }

  changeSpeed(sign) {
    const speed = $("#speed");
    speed.selectedIndex = clamp(speed.selectedIndex + sign, 0, speed.length - 1);
    this.settled();
  }

  pause() {
    press($("#play"), false);
    cancelAnimationFrame(this.animation);
    this.settled();
  }

  /** Playing waits for frames that have not arrived. It loops, unless the episode is running. */
  playOrPause() {
    if (this.playing) return this.jump(this.row);
    press($("#play"), true);
    revealEpisode();
    let before,
      owed = 0;
    const tick = (now) => {
      this.animation = requestAnimationFrame(tick);
      const { row, rows, step } = this,
        whole = (at) => Math.floor(at / step) * step;
      owed += (Math.min(now - (before ?? now), 250) / 1000) * this.rate;
      before = now;
      if (owed < step) return;
      const again = whole(row) === whole(rows - 1) && !this.running;
      const next = again ? 0 : whole(Math.min(row + owed, rows - 1));
      if (this.stage.visible.every(({ shown }) => shown >= 0) && this.stage.has(next)) {
        this.seek(next);
        this.settled();
        owed %= step;
      } else owed = step;
    };
    this.animation = requestAnimationFrame(tick);
  }
}
