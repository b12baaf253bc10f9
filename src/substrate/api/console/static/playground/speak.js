// A text, said aloud.

import { ApiError } from "../api.js";
import { el, fill } from "../dom.js";
import { field, numberInput, numberOf, textInput, textOf, withoutNulls } from "../parts/fields.js";
import { outputArea } from "./bench.js";
import { shownUrl } from "./media.js";

export function speakForm(model, signal) {
  const text = el("textarea", { name: "input", rows: 5, required: true });
  const voice = textInput("voice", null, { placeholder: "The model's" });
  const speed = numberInput("speed", null, { min: 0.25, max: 4, placeholder: "The model's" });
  const output = outputArea("The sound plays here.");
  let shown = new AbortController();

  async function run(send) {
    shown.abort();
    shown = new AbortController();
    fill(output);
    const options = withoutNulls({ voice: textOf(voice), speed: numberOf(speed) });
    const json = { model: model.id, input: text.value, response_format: "wav", ...options };
    const sound = await (await send("/v1/audio/speech", { json })).blob().catch(() => {
      throw new ApiError("the sound broke off before its end");
    });
    const src = shownUrl(sound, AbortSignal.any([signal, shown.signal]));
    fill(output, el("audio", { src, controls: true, autoplay: true, "aria-label": "The speech" }));
  }

  const fields = [field("Text", text), el("div.pairs", field("Voice", voice), field("Speed", speed))];
  return { fields, output, verb: "Speak", run };
}
