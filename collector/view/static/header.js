// What is said of the whole dataset: its totals, columns and problems, and the colours.

import { $, count, definitions, element, json } from "./common.js";

export function showSummary(
  { name, where, environments, layers, steps, size, shards, formats },
  episodes,
) {
  document.title = `${name} · collector`;
  Object.assign($("#name"), { textContent: name, title: where });
  const added = layers.map((layer) => `+ ${layer}`);
  $("#environments").textContent = [environments.join(", "), ...added].join(" ");
  const counted = (number, noun) => [noun + (number === 1 ? "" : "s"), count(number)];
  definitions($("#totals"), [
    counted(episodes, "episode"),
    counted(steps, "step"),
    counted(shards, `${formats.join(", ")} shard`),
    ["on disk", size],
  ]);
  $("#columns-button").disabled = !episodes;
}

export function showProblems({ problems, problemCount }) {
  const box = $("#problems"),
    key = JSON.stringify([problems, problemCount]);
  if (box.dataset.key === key) return;
  box.dataset.key = key;
  box.hidden = !problemCount;
  const noun = problemCount === 1 ? "problem" : "problems";
  box.firstChild.textContent = `${count(problemCount)} ${noun}: not everything in the folder is shown`;
  const more = problemCount - problems.length,
    lines = more ? [...problems, `${count(more)} more. \`collector verify\` lists all.`] : problems;
  box.lastChild.replaceChildren(...lines.map((line) => element("li", "", line)));
}

export function showStatus(textContent, className, title = "") {
  if ($("#status").textContent !== textContent)
    Object.assign($("#status"), { textContent, className, title });
}

$("#columns-button").onclick = async () => {
  const line = (cells, i) =>
    element("tr", "", ...cells.map((cell) => element(i ? "td" : "th", "", cell)));
  const lines = await json("columns", {}).catch((error) => [[error.message]]);
  $("#columns").replaceChildren(element("table", "", ...lines.map(line)));
};

/** Follow the system's colours until the user chooses the others. */
export function followTheme(changed) {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const theme = localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    changed();
  };
  $("#theme").onclick = () => {
    const dark = document.documentElement.dataset.theme !== "dark";
    if (dark === systemIsDark.matches) localStorage.removeItem("theme");
    else localStorage.setItem("theme", dark ? "dark" : "light");
    apply();
  };
  systemIsDark.onchange = apply;
  apply();
}
