// The labels of texts or of an image, or the entities in texts.

import { el, fill } from "../dom.js";
import { field, listOf, select } from "../parts/fields.js";
import { meter, table } from "../parts/table.js";
import { outputArea } from "./bench.js";
import { Picture } from "./picture.js";

const SCORE = { name: "Score", kind: "full", cell: ({ score }) => meter(score, score.toFixed(4)) };
const LABEL = { name: "Label", cell: ({ label }) => label };
const TEXT = { name: "Text", kind: "wide", cell: ({ text }) => text };

export function classifyForm(model, signal) {
  const picture = new Picture(signal);
  const lines = el("textarea", { rows: 6, placeholder: "The belt is stuck again.\nAll pallets came on time." });
  const given = select("given", [["texts", "Texts"], ["image", "An image"]], null, { onchange: show });
  const [forTexts, forImage] = [field("Texts", lines, "One on each line."), field("Image", picture.input)];
  const [ofTexts, ofImage] = [outputArea("The labels appear here."), el("div")];
  const output = el("div.output");

  function show() {
    const isImage = given.value === "image";
    [forTexts.hidden, forImage.hidden] = [isImage, !isImage];
    [lines.required, picture.input.required] = [!isImage, isImage];
    fill(output, isImage ? [picture.output, ofImage] : ofTexts);
  }

  async function run(send) {
    fill(ofTexts);
    fill(ofImage);
    const post = (fields) => send("/v1/classify", { json: { model: model.id, ...fields } });
    if (given.value === "image") {
      const { data } = await picture.ask((image) => post({ image }));
      return void fill(ofImage, table("Labels", [LABEL, SCORE], data[0].top));
    }
    const input = listOf(lines, "\n");
    const { data } = await (await post({ input })).json();
    const rows = data.flatMap(({ index, top, entities }) => entities ?? [{ ...top[0], text: input[index] }]);
    const title = data[0].entities ? "Entities" : "Labels";
    fill(ofTexts, rows.length ? table(title, [TEXT, LABEL, SCORE], rows) : el("p.muted", "No entity was found."));
  }

  picture.input.addEventListener("change", () => fill(ofImage));
  show();
  return { fields: [field("What to label", given), forTexts, forImage], output, verb: "Classify", run };
}
