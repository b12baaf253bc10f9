// Files that the user chooses. They stay in the page's memory, and go nowhere but to the server.

import { el } from "../dom.js";

export const imageInput = (more) => el("input", { type: "file", accept: "image/*", ...more });

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`the file ${file.name} cannot be read; choose it again`));
    reader.readAsDataURL(file);
  });
}

/** An address for showing the file, until `signal` ends. */
export function shownUrl(file, signal) {
  const url = URL.createObjectURL(file);
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return url;
}

// By EXIF orientation, from 2 on: the matrix that sets a stored picture upright.
const UPRIGHTING = [
  [-1, 0, 0, 1], [-1, 0, 0, -1], [1, 0, 0, -1], [0, 1, 1, 0], [0, 1, -1, 0], [0, -1, -1, 0], [0, -1, 1, 0],
];
const ORIENTATION_TAG = 0x112;

/** The image as the server sees it. That turns a WebP as its EXIF data says, and only some browsers do. */
export async function upright(file) {
  try {
    const bytes = new Uint8Array(await file.arrayBuffer());
    const at = exifChunkOf(bytes);
    const matrix = at && UPRIGHTING[orientationIn(bytes.subarray(at + 8)) - 2];
    if (!matrix) return file;
    bytes[at] = 0x20; // a chunk of another name is passed over, so no browser turns it a second time
    const stored = await createImageBitmap(new Blob([bytes], { type: "image/webp" }));
    const [width, height] = matrix[0] ? [stored.width, stored.height] : [stored.height, stored.width];
    const pen = new OffscreenCanvas(width, height).getContext("2d");
    pen.setTransform(...matrix, width / 2, height / 2);
    pen.drawImage(stored, -stored.width / 2, -stored.height / 2);
    return await pen.canvas.convertToBlob();
  } catch { // the server ignores damaged EXIF data too
    return file;
  }
}

const wordAt = (bytes, at) => String.fromCharCode(...bytes.subarray(at, at + 4));

function exifChunkOf(bytes) {
  if (wordAt(bytes, 0) !== "RIFF" || wordAt(bytes, 8) !== "WEBP") return null;
  const view = new DataView(bytes.buffer);
  for (let at = 12; at < bytes.length; at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2)) {
    if (wordAt(bytes, at) === "EXIF") return at;
  }
  return null;
}

function orientationIn(exif) {
  const view = new DataView(exif.buffer, exif.byteOffset + (wordAt(exif, 0) === "Exif" ? 6 : 0));
  const isLittle = view.getUint8(0) === 0x49;
  const first = view.getUint32(4, isLittle);
  const entries = Array.from({ length: view.getUint16(first, isLittle) }, (_, index) => first + 2 + 12 * index);
  const entry = entries.find((at) => view.getUint16(at, isLittle) === ORIENTATION_TAG);
  return entry ? view.getUint16(entry + 8, isLittle) : 1;
}
