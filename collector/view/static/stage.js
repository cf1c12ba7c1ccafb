// The pictures of an episode, as large as they fit. They change rows together or not at all.

import { $, sharedStart } from "./common.js";
import { Picture } from "./picture.js";

const GAP = 6,
  CAPTION = 24,
  LEAST_HEIGHT = 48;

export class Stage {
  pictures = [];
  /** The name of the picture that is shown alone, or "". */
  alone = "";

  constructor(player) {
    this.player = player;
  }

  get visible() {
    const one = this.pictures.filter(({ column }) => column.name === this.alone);
    return one.length ? one : this.pictures;
  }

  build(columns) {
    this.pictures.forEach((picture) => picture.close());
    const shared = sharedStart(columns.map(({ name }) => name));
    this.pictures = columns.map((column) => new Picture(this, column, shared));
    $("#stage").hidden = !columns.length;
    if (columns.some(({ previewChunk }) => previewChunk)) document.body.classList.add("cameras");
    $("#pictures").replaceChildren(...this.pictures.map(({ node }) => node));
  }

  /** Return whether every picture has this row. If not, say on the page that it is coming. */
  has(row) {
    const ready = this.visible.map((picture) => picture.has(row)).every(Boolean);
    $("#stage").ariaBusy = !ready;
    return ready;
  }

  present() {
    const { row } = this.player;
    if (this.has(row)) this.visible.forEach((picture) => picture.show(row));
  }

  showAlone(name) {
    this.alone = name;
    this.arrange();
    this.present();
    this.player.settled();
  }

  showNextAlone() {
    const names = this.pictures.map(({ column }) => column.name);
    this.showAlone(names[names.indexOf(this.alone) + 1] ?? "");
  }

  /** Twice as close, up to four times, and then the whole again. */
  zoom() {
    const factor = this.visible.some(({ zoom }) => zoom.scale >= 4) ? 0 : 2;
    this.visible.forEach((picture) => picture.zoomBy(factor));
  }

  arrange() {
    const { visible } = this;
    for (const picture of this.pictures) picture.node.hidden = !visible.includes(picture);
    const cameras = visible.some(({ column }) => column.previewChunk);
    const share = document.body.classList.contains("large") ? 0.85 : cameras ? 0.66 : 0.45;
    const room = $("#pictures").clientWidth - 1,
      depth = share * ($("#stage").offsetHeight + $("#plots").offsetHeight);
    const shapes = visible.map(({ column }) => column.width / column.height);
    // The greatest height at which all the pictures fit, in one row or several.
    const fits = (height) => {
      let lines = 1,
        used = -GAP;
      for (const width of shapes.map((shape) => shape * height)) {
        if (width > room) return false;
        if ((used += GAP + width) > room) [lines, used] = [lines + 1, width];
      }
      return lines * (height + CAPTION) <= depth;
    };
    let height = Math.floor(depth);
    while (height > LEAST_HEIGHT && !fits(height)) height -= 1;
    visible.forEach((picture, i) => picture.resize(Math.floor(shapes[i] * height), height));
  }
}
