// Tagging, which the server allows only with --edit. Changes are sent one at a time, in order.

import { $, count, element, post, revealEpisode } from "./common.js";

const VERDICT = "bad";
const MAX_UNDOS = 1000;

/** Split `key=value`, and leave it to the server to read the value. A key alone means true. */
function parse(text) {
  const [, key, equals, typed] = /^\s*([^=]*?)\s*(?:(=)\s*(.*?))?\s*$/s.exec(text);
  return typed ? { key, typed } : { key, value: equals ? "null" : "true" };
}

export class Tagger {
  keys = {};
  queue = Promise.resolve();
  /** How many changes are yet to be stored, and the ids of those among them that are verdicts. */
  waiting = 0;
  judging = new Set();

  /** `app` has `chosen()`, `chooseNext()`, `chooseId(id)` and `sync()`. */
  constructor(app) {
    this.app = app;
    const verdict = (value) => () => this.tag({ key: VERDICT, value }, value !== "null");
    $("#good").onclick = verdict("false");
    $("#bad").onclick = verdict("true");
    $("#clear").onclick = verdict("null");
    $("#undo").onclick = () => this.undo();
    $("#typed").onkeydown = ({ key, target, isComposing }) => {
      if (isComposing) return;
      if (key === "Enter" && target.value.trim()) this.type(target.value.trim());
      if (key === "Escape") target.value = "";
      if (key === "Enter" || key === "Escape") target.blur();
    };
    addEventListener("beforeunload", (event) => {
      if (this.waiting || $("#unsaved").children.length) event.preventDefault();
    });
  }

  /** What can be undone lasts as long as the tab, and the typed tags longer; both by `where` tags go. */
  enable(editable, where) {
    this.editable = editable;
    $("#tagging").hidden = !editable;
    document.body.classList.toggle("editable", editable);
    if (!editable) this.keys = {};
    if (!editable || (where === this.where && this.keys.g)) return;
    this.where = where;
    this.undos = JSON.parse(sessionStorage.getItem(`undo ${where}`)) ?? [];
    this.presets = JSON.parse(localStorage.getItem(`tags ${where}`)) ?? [];
    this.showPresets();
    this.saveUndos();
  }

  showPresets() {
    const buttons = this.presets.map((typed, i) =>
      typed && Object.assign(element("button", "", element("kbd", "", i + 1), typed), {
        title: `${typed}. Right-click to free the key.`,
        onclick: () => this.tag(parse(typed), false),
        oncontextmenu: (event) => {
          event.preventDefault();
          this.setPresets(this.presets.with(i, null));
        },
      }),
    );
    $("#presets").replaceChildren(...buttons.filter(Boolean));
    const keyed = { ...[null, ...buttons], g: $("#good"), b: $("#bad"), x: $("#clear") };
    this.keys = { t: () => $("#typed").focus(), u: () => this.undo() };
    for (const [key, button] of Object.entries(keyed))
      if (button) this.keys[key] = () => button.click();
  }

  setPresets(presets) {
    this.presets = presets;
    localStorage.setItem(`tags ${this.where}`, JSON.stringify(presets));
    this.showPresets();
  }

  type(typed) {
    $("#typed").value = "";
    const tag = parse(typed),
      { presets } = this;
    const free = [...presets, null].indexOf(null),
      removes = /^(null|none)$/i.test(tag.typed ?? tag.value);
    if (tag.key && !removes && !presets.includes(typed) && free < 9)
      this.setPresets(presets.toSpliced(free, 1, typed));
    this.tag(tag, false);
  }

  say(text) {
    $("#tagged").textContent = text;
  }

  /** `value` is JSON text, so that no number is rounded on the way. "null" removes the key. */
  async tag({ key, value, typed }, advance) {
    const chosen = this.app.chosen();
    if (!chosen) return;
    revealEpisode();
    const { id, index } = chosen,
      name = `Episode ${count(index)}`;
    if (advance) this.judging.add(id);
    const last = advance && !this.app.chooseNext();
    await this.send(name, id, async () => {
      const { previous, stored } = await post("tag", { id, key, value, typed });
      this.undos = [...this.undos.slice(1 - MAX_UNDOS), { id, key, value: previous, name }];
      const done = stored === "null" ? `${key} removed` : `${key}=${stored}`;
      return `${name}: ${done}${last ? ". That was the last." : ""}`;
    });
  }

  undo() {
    this.send("The last change", null, async () => {
      if (!this.undos.length) return "Nothing to undo";
      const { id, key, value, name } = this.undos.at(-1);
      try {
        await post("tag", { id, key, value });
      } catch (error) {
        if (error.status === 404) this.undos.pop();
        throw error;
      }
      this.undos.pop();
      this.app.chooseId(id);
      return `${name}: ${key} is as it was`;
    });
  }

  /** A failure stays on the page until it is dismissed, since the user has gone on by then. */
  send(name, id, change) {
    this.waiting++;
    this.queue = this.queue.then(async () => {
      try {
        $("#tagged").textContent = await change();
      } catch (error) {
        const line = element("p", "error", `${name} was not saved: ${error.message} `);
        const onclick = () => {
          line.remove();
          if (id) this.app.chooseId(id);
        };
        line.append(
          Object.assign(element("button", "", id ? "Go back to it" : "Close"), { onclick }),
        );
        $("#unsaved").append(line);
        $("#tagged").textContent = "";
      }
      this.waiting--;
      this.saveUndos();
      this.app.sync();
    });
    return this.queue;
  }

  hasJudged(episodes, index) {
    const verdict = episodes.tags.get(VERDICT)?.[index] ?? null;
    return verdict !== null || this.judging.has(episodes.rows.id[index]);
  }

  saveUndos() {
    sessionStorage.setItem(`undo ${this.where}`, JSON.stringify(this.undos));
    $("#undo").disabled = !this.undos.length;
  }

  showProgress(episodes) {
    if (!this.waiting) this.judging.clear();
    const done = episodes.tags.get(VERDICT)?.filter((value) => value !== null).length ?? 0;
    $("#progress").textContent = `${count(done)} of ${count(episodes.count)} judged`;
  }
}
