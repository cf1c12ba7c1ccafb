// Ties the table, the overview and the player together, and follows the folder.

import { $, count, definitions, element, json, pressed, toggle } from "./common.js";
import { Episodes } from "./episodes.js";
import { Overview } from "./overview.js";
import { Player } from "./player.js";
import { Table } from "./table.js";

const POLL_MILLISECONDS = 1000,
  LIVE_MILLISECONDS = 15000;

const episodes = new Episodes();
const table = new Table(episodes, choose);
const overviews = [
  new Overview($("#returns"), episodes, "return", choose),
  new Overview($("#lengths"), episodes, "steps", choose),
];
const player = new Player(remember);
/** The chosen episode: its id, and the steps and ending that the player has been told of. */
let chosen = null;
let grewAt = -Infinity,
  remembering;

/** The address names the episode and the row, so that it can be reloaded or shared. */
function remember() {
  clearTimeout(remembering);
  remembering = setTimeout(() => {
    const row = chosen?.id === player.id && player.row ? `/${player.row}` : "";
    if (chosen) history.replaceState(null, "", `#${chosen.id}${row}`);
  }, 200);
}

function recall() {
  const [id, row] = location.hash.slice(1).split("/");
  const index = episodes.rows.id.indexOf(id),
    number = parseInt(row) || 0;
  if (index >= 0 && id === player.id) player.jump(number);
  else if (index >= 0) select(index, number);
  return index >= 0;
}

function choose(index) {
  if (index === undefined) return;
  $("#follow").setAttribute("aria-pressed", false);
  select(index);
}

function select(index, row = 0, reveal = true) {
  const { id, steps, ending } = episodes.rows;
  const next = { id: id[index], steps: steps[index], ending: ending[index] };
  if (JSON.stringify(next) !== JSON.stringify(chosen) || !player.id) player.open(next.id, row);
  if (next.id !== chosen?.id) remember();
  chosen = next;
  $("#title").textContent = `Episode ${count(index)}`;
  highlight(index);
  if (reveal) table.reveal();
}

function highlight(index) {
  for (const view of [table, ...overviews]) view.selected = index;
  overviews.forEach((overview) => overview.mark());
  table.draw();
}

function list() {
  const indices = episodes.matching($("#filter").value);
  $("#shown").textContent = indices.length < episodes.count ? `${count(indices.length)} shown` : "";
  overviews.forEach((overview) => overview.show(indices, pressed($("#clock"))));
  table.show(indices.slice());
  return indices;
}

function showDataset() {
  const indices = list(),
    index = episodes.rows.id.indexOf(chosen?.id);
  if (pressed($("#follow")) && indices.length) select(indices.at(-1));
  else if (index >= 0) select(index, 0, false);
  else if (chosen) {
    highlight(-1);
    player.close(`Episode ${chosen.id} is no longer in the dataset.`);
  } else if (!episodes.count) {
    player.close(
      "No episodes yet. They appear here as they are written. Subfolders are not searched.",
    );
  } else if (!recall()) select(0);
}

function showSummary({ name, where, environments, steps, size, shards, formats }) {
  document.title = `${name} · collector`;
  Object.assign($("#name"), { textContent: name, title: where });
  $("#environments").textContent = environments.join(", ");
  const counted = (number, noun) => [noun + (number === 1 ? "" : "s"), count(number)];
  definitions($("#totals"), [
    counted(episodes.count, "episode"),
    counted(steps, "step"),
    counted(shards, `${formats.join(", ")} shard`),
    ["on disk", size],
  ]);
  $("#columns-button").disabled = !episodes.count;
}

async function showColumns() {
  const line = (cells, i) =>
    element("tr", "", ...cells.map((cell) => element(i ? "td" : "th", "", cell)));
  const lines = await json("columns", {}).catch((error) => [[error.message]]);
  $("#columns").replaceChildren(element("table", "", ...lines.map(line)));
}

function showProblems({ problems, problemCount }) {
  const box = $("#problems"),
    key = JSON.stringify([problems, problemCount]);
  if (box.dataset.key === key) return;
  box.dataset.key = key;
  box.hidden = !problemCount;
  box.firstChild.textContent =
    problemCount === 1
      ? "1 problem: not everything in the folder is shown"
      : `${count(problemCount)} problems: not everything in the folder is shown`;
  box.lastChild.replaceChildren(...problems.map((problem) => element("li", "", problem)));
}

function showStatus(textContent, className, title = "") {
  if ($("#status").textContent !== textContent)
    Object.assign($("#status"), { textContent, className, title });
}

async function poll() {
  const first = !episodes.version;
  const news =
    document.hidden && !first
      ? undefined
      : await json("episodes", { version: episodes.version }).catch(() => null);
  setTimeout(poll, POLL_MILLISECONDS);
  if (news === null) showStatus("Disconnected", "error", "Is `collector view` still running?");
  if (!news) return;
  if ($("#status").className === "error" && player.id) {
    player.layout = null; // Build the panels again, which forgets what failed meanwhile.
    player.open(player.id);
  }
  showProblems(news);
  if (episodes.update(news)) {
    if (!first) grewAt = performance.now();
    showSummary(news.summary);
    showDataset();
  }
  if (performance.now() - grewAt < LIVE_MILLISECONDS)
    showStatus("Live", "live", "The folder is changing");
  else showStatus("Watching", "", "New episodes appear as they are written");
}

const KEYS = {
  " ": () => player.playOrPause(),
  ArrowLeft: (stride) => player.jump(player.row - stride),
  ArrowRight: (stride) => player.jump(player.row + stride),
  Home: () => player.jump(0),
  End: () => player.jump(player.rows - 1),
  "+": () => player.zoom(0.5),
  "=": () => player.zoom(0.5),
  "-": () => player.zoom(2),
};
const LIST_KEYS = {
  ArrowUp: (stride) => choose(table.neighbour(-stride)),
  ArrowDown: (stride) => choose(table.neighbour(stride)),
  "/": () => $("#filter").focus(),
};

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const action = LIST_KEYS[key] ?? (player.id && KEYS[key]);
  const typing =
    target.matches("#row, select") || (target.matches("#filter") && !/Up|Down/.test(key));
  if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === " " && target.matches("button, summary")) return;
  event.preventDefault();
  action(event.shiftKey ? 10 : 1);
});
// A click leaves the keys to the player, where the keyboard's own focus would keep them.
addEventListener("click", ({ target, detail }) => detail && target.closest("button")?.blur());

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  [player, ...overviews].forEach((view) => view.draw());
}

$("#theme").onclick = () => {
  const dark = document.documentElement.dataset.theme !== "dark";
  if (dark === systemIsDark.matches) localStorage.removeItem("theme");
  else localStorage.setItem("theme", dark ? "dark" : "light");
  applyTheme();
};
systemIsDark.onchange = applyTheme;
$("#columns-button").onclick = showColumns;
$("#filter").oninput = list;
toggle($("#clock"), list);
toggle($("#follow"), showDataset);
addEventListener("hashchange", recall);
applyTheme();
poll();
