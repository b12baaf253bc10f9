// A recording's words, with the time of each segment; or those spoken at the microphone.

import { el, fill } from "../dom.js";
import { field, select, textInput, textOf } from "../parts/fields.js";
import { outputArea } from "./bench.js";
import { listen } from "./listen.js";
import { shownUrl } from "./media.js";

const SOURCES = [["file", "A recording"], ["microphone", "The microphone"]];
const TASKS = [["transcriptions", "As spoken"], ["translations", "In English"]];

const stamp = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

export function transcribeForm(model, signal) {
  const file = el("input", { type: "file", accept: "audio/*,video/*", required: true, onchange });
  const player = el("audio", { controls: true, hidden: true, "aria-label": "The recording" });
  const language = textInput("language", null, { placeholder: "Detected" });
  const task = select("task", TASKS);
  const source = select("source", SOURCES, null, { onchange: chooseSource });
  const recording = el("div.stack", field("Recording", file, "WAV, MP3, M4A, WebM, Ogg, FLAC and others."), player);
  const output = outputArea("The words appear here.");

  function chooseSource() {
    recording.hidden = file.disabled = task.disabled = source.value === "microphone";
    if (task.disabled) task.selectedIndex = 0;
    player.pause();
  }

  function onchange() {
    fill(output);
    player.hidden = !file.files.length;
    if (file.files.length) player.src = shownUrl(file.files[0], signal);
  }

  async function run(send, terms) {
    if (source.value === "microphone") {
      return listen({ model: model.id, language: textOf(language) }, output, { ...terms, left: signal });
    }
    fill(output);
    const body = new FormData();
    body.set("model", model.id);
    body.set("response_format", "verbose_json");
    if (textOf(language)) body.set("language", textOf(language));
    const [chosen] = file.files;
    body.set("file", chosen);
    const heard = await (await send(`/v1/audio/${task.value}`, { body })).json();
    if (chosen !== file.files[0]) throw new Error("another recording was chosen meanwhile; send it again");
    const lines = heard.segments.map(({ start, text }) => el("p.segment", el("small", stamp(start)), el("span", text)));
    fill(output, lines.length ? lines : el("p.muted", "No speech was heard."));
    return [["Language", heard.language], ["Length", stamp(heard.duration)]];
  }

  const fields = [
    field("Source", source),
    recording,
    el("div.pairs", field("Language", language), field("Words", task)),
  ];
  return { fields, output, verb: "Transcribe", run };
}
