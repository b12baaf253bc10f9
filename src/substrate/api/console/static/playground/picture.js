// A chosen image, with boxes, masks or shades drawn over it. Coordinates are pixels of the image as a viewer shows it.

import { el, fill } from "../dom.js";
import { notice } from "../parts/notices.js";
import { outputArea } from "./bench.js";
import { dataUrl, imageInput, shownUrl, upright } from "./media.js";

const COLOURS = ["#ffd23f", "#3ddcff", "#ff7ab8", "#7dff8a", "#ff9f45", "#b79bff", "#5cf2d0", "#ff8a80"];
const LONGEST_SIDE = 1600; // of the masks' canvas, since a photograph may have more pixels than a canvas can

const colour = (index) => COLOURS[index % COLOURS.length];

export class Picture {
  input = imageInput({ required: true, onchange: () => this.#open() });
  image = el("img", { alt: "The chosen image", draggable: "false" });
  #masks = el("canvas", { "aria-hidden": "true" });
  #boxes = el("div.layer");
  #found = el("div.badges");
  frame = el("div.picture", this.image, this.#masks, this.#boxes);
  output = outputArea("Choose an image, and it appears here.");
  #signal;

  constructor(signal) {
    this.#signal = signal;
    this.image.onerror = () =>
      fill(this.output, notice("bad", "This file cannot be shown", "Choose a JPEG, PNG, WebP, GIF, BMP or AVIF."));
    this.image.onload = () => {
      this.frame.style.setProperty("--shape", this.size[0] / this.size[1]);
      fill(this.output, this.frame, this.#found);
    };
  }

  get size() {
    return [this.image.naturalWidth, this.image.naturalHeight];
  }

  /** What `post` makes of the image, or an error if another was chosen meanwhile. */
  async ask(post) {
    this.clear();
    const [file] = this.input.files;
    const reply = await (await post(await dataUrl(file))).json();
    if (file !== this.input.files[0]) throw new Error("another image was chosen meanwhile; send it again");
    return reply;
  }

  /** The style that lays an element over a box, or over a point. */
  over([left, top, right = left, bottom = top]) {
    const [x, y] = this.size.map((side) => (pixels) => `${(pixels / side) * 100}%`);
    return { left: x(left), top: y(top), width: x(right - left), height: y(bottom - top) };
  }

  clear() {
    this.#masks.width = 0;
    this.#masks.classList.remove("shades");
    fill(this.#boxes);
    fill(this.#found);
  }

  drawBoxes(objects, otherwise) {
    const words = objects.map(({ label, score }) => `${label} ${Math.round(score * 100)}%`);
    // The surest last, and so on top.
    fill(this.#boxes, objects.map(({ box }, index) =>
      el("div.box", { style: { ...this.over(box), "--colour": colour(index) } }, el("span", words[index]))).reverse());
    this.#list(words, otherwise);
  }

  drawMasks(masks, otherwise) {
    const [height, width] = masks[0]?.size ?? [1, 1];
    const scale = Math.min(LONGEST_SIDE / Math.max(width, height), 1);
    Object.assign(this.#masks, { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
    const pen = this.#masks.getContext("2d");
    // The largest first, so that none hides another.
    const area = ({ counts }) => counts.reduce((sum, length, index) => sum + (index % 2) * length, 0);
    for (const mask of masks.toSorted((a, b) => area(b) - area(a))) {
      pen.fillStyle = colour(masks.indexOf(mask));
      for (const [x, y, length] of strokes(mask)) pen.fillRect(Math.floor(x * scale), y * scale, 1, length * scale);
    }
    this.#list(masks.map(({ score }, index) => `mask ${index + 1}, score ${score.toFixed(2)}`), otherwise);
  }

  /** `levelAt` gives a number from 0 to 1 for each pixel, counted row by row. */
  drawShades([height, width], levelAt) {
    const step = Math.ceil(Math.max(width, height) / LONGEST_SIDE);
    const shades = new ImageData(Math.ceil(width / step), Math.ceil(height / step));
    for (let at = 0; at < shades.width * shades.height; at += 1) {
      const level = levelAt(step * (Math.floor(at / shades.width) * width + (at % shades.width)));
      shades.data.fill(255 * level, 4 * at, 4 * at + 3);
      shades.data[4 * at + 3] = 255;
    }
    Object.assign(this.#masks, { width: shades.width, height: shades.height }).classList.add("shades");
    this.#masks.getContext("2d").putImageData(shades, 0, 0);
  }

  #list(names, otherwise) {
    const chip = (name, index) => el("span.chip.found", { style: { "--colour": colour(index) } }, name);
    fill(this.#found, names.length ? names.map(chip) : el("p.muted", otherwise));
  }

  async #open() {
    this.clear();
    fill(this.output);
    const [file] = this.input.files;
    const shown = file && await upright(file);
    if (file && file === this.input.files[0]) this.image.src = shownUrl(shown, this.#signal);
  }
}

/** COCO's run lengths go down each column in turn, outside first. Yields `[x, y, length]` for each part inside. */
function* strokes({ counts, size: [height] }) {
  let at = 0;
  for (const [index, length] of counts.entries()) {
    const end = at + length;
    while (index % 2 && at < end) {
      const part = Math.min(end - at, height - (at % height));
      yield [Math.floor(at / height), at % height, part];
      at += part;
    }
    at = end;
  }
}
