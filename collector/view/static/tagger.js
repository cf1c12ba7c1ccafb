// Tagging, which the server allows only with --edit. Changes are sent one at a time, in order.

import { $, count, element, post } from "./common.js";

const VERDICT = "bad";
const MAX_UNDOS = 1000;

/** Read `key=value`. The value is JSON (`True` too) where it can be, else text; true without one. */
function parse(typed) {
  const [, key, equals, value] = /^\s*([^=]*?)\s*(?:(=)\s*(.*?))?\s*$/s.exec(typed);
  if (!value) return { key, value: equals ? "null" : "true" };
  if (/^(true|false|null|none)$/i.test(value)) {
    return { key, value: value.toLowerCase().replace("none", "null") };
  }
  try {
    JSON.parse(value);
    return { key, value };
  } catch {
    return { key, value: JSON.stringify(value) };
  }
}

export class Tagger {
  keys = {};
  queue = Promise.resolve();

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
      if (key === "Enter" || key === "Escape") target.blur();
    };
  }

  /** What can be undone lasts as long as the tab, and the typed tags longer; both by dataset. */
  enable(editable, where) {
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
      Object.assign(element("button", "", element("kbd", "", i + 1), typed), {
        title: `${typed}. Right-click to free the key.`,
        onclick: () => this.tag(parse(typed), false),
        oncontextmenu: (event) => {
          event.preventDefault();
          this.setPresets(this.presets.filter((other) => other !== typed));
        },
      }),
    );
    $("#presets").replaceChildren(...buttons);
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
    if (tag.key && tag.value !== "null" && !presets.includes(typed) && presets.length < 9)
      this.setPresets([...presets, typed]);
    this.tag(tag, false);
  }

  /** `value` is JSON text, so that no number is rounded on the way. "null" removes the key. */
  tag({ key, value }, advance) {
    const chosen = this.app.chosen();
    if (!chosen) return;
    const { id, index } = chosen,
      name = `Episode ${count(index)}`;
    const last = advance && !this.app.chooseNext();
    this.send(name, id, async () => {
      const { previous } = await post("tag", { id, key, value });
      this.undos = [...this.undos.slice(1 - MAX_UNDOS), { id, key, value: previous, name }];
      const done = value === "null" ? `${key} removed` : `${key}=${value}`;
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
      this.saveUndos();
      this.app.sync();
    });
  }

  saveUndos() {
    sessionStorage.setItem(`undo ${this.where}`, JSON.stringify(this.undos));
    $("#undo").disabled = !this.undos.length;
  }

  showProgress(episodes) {
    const done = episodes.tags.get(VERDICT)?.filter((value) => value !== null).length ?? 0;
    $("#progress").textContent = `${count(done)} of ${count(episodes.count)} judged`;
  }
}
