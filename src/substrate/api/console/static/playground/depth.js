// An image's depth, as shades laid over it.

import { decimal } from "../format.js";
import { field } from "../parts/fields.js";
import { Picture } from "./picture.js";

export function depthForm(model, signal) {
  const picture = new Picture(signal);

  async function run(send) {
    const { size, depth } = await picture.ask((image) =>
      send("/v1/vision/depth", { json: { model: model.id, image } }));
    const text = atob(depth);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at += 1) bytes[at] = text.charCodeAt(at);
    const values = new Float32Array(bytes.buffer);
    const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
    picture.drawShades(size, (index) => (values[index] - least) / (most - least || 1));
    return [["Black", decimal(least)], ["White", decimal(most)]];
  }

  return { fields: field("Image", picture.input), output: picture.output, verb: "Estimate", run };
}
