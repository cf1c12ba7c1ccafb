// The keyboard. index.html lists the keys for the user.

import { $, revealEpisode } from "./common.js";

/** Move the focus to the next chart that is shown, or to the one before. */
function focusChart(sign) {
  const charts = [...document.querySelectorAll("#overview canvas, .area")].filter(
    (chart) => chart.offsetParent,
  );
  const at = charts.indexOf(document.activeElement);
  charts.at(at < 0 ? Math.min(0, sign) : (at + sign) % charts.length)?.focus();
}

export function listenToKeys({ player, table, tagger, choose }) {
  const anywhere = {
    arrowup: (stride) => choose(table.neighbour(-stride)),
    arrowdown: (stride) => choose(table.neighbour(stride)),
    pageup: () => choose(table.neighbour(-table.page)),
    pagedown: () => choose(table.neighbour(table.page)),
    "/": () => {
      if (!$("#filter").offsetParent) $("#large").click();
      $("#filter").select();
    },
    p: (stride) => focusChart(stride > 1 ? -1 : 1),
    f: () => $("#large").click(),
    "?": () => $("#keys").togglePopover(),
  };
  const inTable = {
    home: () => choose(table.order[0]),
    end: () => choose(table.order.at(-1)),
  };
  const inFilter = {
    arrowup: anywhere.arrowup,
    arrowdown: anywhere.arrowdown,
    enter: () => $("#table").focus(),
    escape: () => $("#table").focus(),
  };
  const inPlayer = {
    " ": () => player.playOrPause(),
    arrowleft: (stride) => player.jump(player.row - stride),
    arrowright: (stride) => player.jump(player.row + stride),
    home: () => player.jump(0),
    end: () => player.jump(player.rows - 1),
    "[": () => player.changeSpeed(-1),
    "]": () => player.changeSpeed(1),
    "+": () => player.zoom(0.5),
    "=": () => player.zoom(0.5),
    "-": () => player.zoom(2),
    c: () => player.stage.showNextAlone(),
    z: () => player.stage.zoom(),
  };

  addEventListener("keydown", (event) => {
    const { target } = event,
      key = event.key.toLowerCase();
    const command = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
    if (event.defaultPrevented || command || (event.altKey && !"[]".includes(key))) return;
    if (key === " " && target.matches("button, summary")) return;
    let action;
    if (target.matches("#filter")) action = inFilter[key];
    else if (target.matches("select, input:not([type=range])")) return;
    else {
      action = (target.closest("#table") && inTable[key]) || anywhere[key];
      const trims = tagger.editable && player.id && player.trimmer.keys[key];
      action ??= !event.repeat && (tagger.keys[key] || trims);
      if (inPlayer[key] && !action) revealEpisode();
      // Home and End go to the player again once it has been used.
      if (!action && player.id && (action = inPlayer[key]) && target.closest("#table"))
        $("#episode").focus({ preventScroll: true });
    }
    if (!action) return;
    event.preventDefault();
    action(event.shiftKey ? 10 : 1);
  });
  // A click leaves the keys to the player, where the keyboard's own focus would keep them.
  addEventListener("click", ({ target, detail }) => detail && target.closest("button")?.blur());
}
