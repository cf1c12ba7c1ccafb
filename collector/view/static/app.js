// Ties the table, the overview and the player together, and follows the folder.

import { readAddress, writeAddress } from "./address.js";
import { $, count, isDated, json, press, pressed, toggle } from "./common.js";
import { Episodes } from "./episodes.js";
import { followTheme, showProblems, showStatus, showSummary } from "./header.js";
import { listenToKeys } from "./keys.js";
import { Overview } from "./overview.js";
import { Player } from "./player.js";
import { Table } from "./table.js";
import { Tagger } from "./tagger.js";

const POLL_MILLISECONDS = 1000,
  LIVE_MILLISECONDS = 15000,
  STALLED_MILLISECONDS = 4000;
// Safari refuses more than 100 changes of the address in 30 seconds.
const ADDRESS_MILLISECONDS = 320;

const episodes = new Episodes();
const table = new Table(episodes, choose, () => {
  showPlace();
  remember();
});
const overviews = [
  new Overview($("#returns"), episodes, "return", choose),
  new Overview($("#lengths"), episodes, "steps", choose),
];
const tagger = new Tagger({
  chosen: () => table.selected >= 0 && { id: chosen, index: table.selected },
  chooseNext: () => choose(table.next((index) => !tagger.hasJudged(episodes, index))),
  chooseId: (id) => choose(episodes.find(id)),
  sync,
});
const player = new Player(remember, tagger);
/** The id of the chosen episode, which the dataset may lack. */
let chosen = null;
/** The row and the window that the address asks for, until that episode has been found. */
let asked = null;
let grewAt = -Infinity,
  remembering,
  polling,
  syncing = false,
  syncAgain = false;

function remember() {
  remembering ??= setTimeout(() => {
    remembering = null;
    const { row, rows } = asked ?? (chosen === player.id ? player.place : {});
    writeAddress({
      id: chosen,
      row,
      rows,
      filter: $("#filter").value,
      sort: table.sorting,
      time: pressed($("#clock")),
      follow: pressed($("#follow")),
      large: pressed($("#large")),
      camera: player.stage.alone,
      speed: $("#speed").value !== "1" && $("#speed").value,
    });
  }, ADDRESS_MILLISECONDS);
}

function recall() {
  const { id, row, rows, filter, sort, time, follow, large, camera, speed } = readAddress();
  [chosen, asked] = id ? [id, { row, rows }] : [null, null];
  $("#filter").value = filter ?? "";
  table.sorting = sort ?? "";
  press($("#clock"), time);
  press($("#follow"), follow);
  press($("#large"), large);
  player.stage.alone = camera ?? "";
  $("#speed").value = speed;
  $("#speed").value ||= "1";
  enlarge();
  if (episodes.version) showDataset();
  sync();
}

function enlarge() {
  document.body.classList.toggle("large", pressed($("#large")));
  player.draw();
  if (!pressed($("#large"))) table.reveal();
}

/** Open an episode at the user's wish. Returns whether there is one. */
function choose(index) {
  if (index === undefined) return false;
  press($("#follow"), false);
  table.fromTop = false;
  asked = null;
  select(index, false);
  return true;
}

function select(index, changed, reveal = true) {
  const id = episodes.rows.id[index];
  if (changed || asked || id !== player.wanted) player.open(id, asked);
  if (id !== chosen) remember();
  [chosen, asked] = [id, null];
  $("#title").textContent = `Episode ${count(index)}`;
  highlight(index);
  if (reveal) table.reveal();
}

function highlight(index) {
  for (const view of [table, ...overviews]) view.selected = index;
  overviews.forEach((overview) => overview.mark());
  table.draw();
  showPlace();
}

function showPlace() {
  const place = table.order.indexOf(table.selected);
  $("#place").textContent =
    place < 0 ? "filtered out" : `${count(place + 1)} of ${count(table.order.length)}`;
}

/** `changed` lists the episodes whose record has changed. */
function showDataset(changed = []) {
  const indices = episodes.matching,
    index = episodes.find(chosen);
  $("#shown").textContent = indices.length < episodes.count ? `${count(indices.length)} shown` : "";
  $("#hint").textContent = episodes.hint;
  $("#clock").hidden = !episodes.rows.created.some(isDated);
  document.body.classList.toggle("unrewarded", !episodes.rewarded);
  const byTime = pressed($("#clock")) && !$("#clock").hidden;
  overviews.forEach((overview) => overview.show(indices, byTime));
  table.show(indices.slice());
  tagger.showProgress(episodes);
  if (pressed($("#follow")) && indices.length) {
    if (index !== indices.at(-1)) asked = null;
    select(indices.at(-1), changed.includes(indices.at(-1)));
  } else if (index !== undefined) select(index, changed.includes(index), Boolean(asked));
  else if (!chosen && indices.length) select(table.order[0], false);
  else {
    highlight(-1);
    player.close(whyNothingIsOpen());
  }
}

function whyNothingIsOpen() {
  if (asked) return `Episode ${chosen} is not in the dataset. It may have been pruned.`;
  if (chosen) return `Episode ${chosen} is no longer in the dataset.`;
  if (episodes.count) return "No episode passes the filter.";
  return "No episodes yet. They appear here as they are written. Subfolders are not searched.";
}

/** Ask what has changed, now and then every second. One request is under way at a time. */
async function sync() {
  if (syncing) return (syncAgain = true);
  clearTimeout(polling);
  [syncing, syncAgain] = [true, false];
  const query = { version: episodes.version, filter: $("#filter").value };
  const resting = document.hidden && episodes.version;
  const stalled = setTimeout(
    () => showStatus("No answer", "error", "`collector view` is busy or has been suspended"),
    STALLED_MILLISECONDS,
  );
  const answer = resting ? undefined : await json("episodes", query).catch((error) => error);
  clearTimeout(stalled);
  syncing = false;
  polling = setTimeout(sync, syncAgain ? 0 : POLL_MILLISECONDS);
  if (answer?.status === 401) {
    showStatus(answer.message, "error");
    if (!episodes.version) player.close(answer.message);
  } else if (answer instanceof Error)
    showStatus("Disconnected", "error", "Is `collector view` still running?");
  else if (answer) takeIn(answer);
}

function takeIn(answer) {
  const { version, summary } = episodes;
  showProblems(answer);
  tagger.enable(answer.editable, `${answer.summary.where} ${answer.home}`);
  if (episodes.update(answer)) {
    if (version && JSON.stringify(summary) !== JSON.stringify(answer.summary))
      grewAt = performance.now();
    showSummary(answer.summary, episodes.count);
    showDataset(answer.positions);
  }
  player.retry();
  if (performance.now() - grewAt < LIVE_MILLISECONDS)
    showStatus("Live", "live", "The folder is changing");
  else showStatus("Watching", "", "New episodes appear as they are written");
}

$("#filter").oninput = () => {
  table.toTop();
  remember();
  sync();
};
for (const [button, changed] of [
  [$("#clock"), showDataset],
  [$("#follow"), showDataset],
  [$("#large"), enlarge],
]) {
  toggle(button, () => {
    changed();
    remember();
  });
}
addEventListener("hashchange", recall);
listenToKeys({ player, table, tagger, choose });
followTheme(() => [player, ...overviews].forEach((view) => view.draw()));
recall();
