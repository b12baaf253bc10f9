// Sends one request to a model of any kind, with a budget.

import { list } from "../api.js";
import { el, fill } from "../dom.js";
import { field, numberInput, select } from "../parts/fields.js";
import { live } from "../parts/live.js";
import { empty, failure, heading, notice } from "../parts/notices.js";
import { amend, link } from "../place.js";
import { actForm } from "../playground/act.js";
import { bench } from "../playground/bench.js";
import { classifyForm } from "../playground/classify.js";
import { depthForm } from "../playground/depth.js";
import { detectForm } from "../playground/detect.js";
import { embedForm } from "../playground/embed.js";
import { generateForm } from "../playground/generate.js";
import { rerankForm } from "../playground/rerank.js";
import { segmentForm } from "../playground/segment.js";
import { speakForm } from "../playground/speak.js";
import { tensorsForm } from "../playground/tensors.js";
import { transcribeForm } from "../playground/transcribe.js";

const KINDS = {
  generate: { title: "Chat", build: generateForm },
  embed: { title: "Embeddings", build: embedForm },
  rerank: { title: "Reranking", build: rerankForm },
  classify: { title: "Classification", build: classifyForm },
  transcribe: { title: "Speech to text", build: transcribeForm },
  speak: { title: "Text to speech", build: speakForm },
  detect: { title: "Detection", build: detectForm },
  segment: { title: "Segmentation", build: segmentForm },
  depth: { title: "Depth", build: depthForm },
  act: { title: "Robot actions", build: actForm },
  infer: { title: "Tensors", build: tensorsForm },
};

export function playgroundPage(me, query, signal) {
  // Drawing again would wipe what has been typed, so once there are models only the choice among them changes.
  let desk;
  async function load() {
    const models = await list("/v1/models").catch((error) => (desk ? null : Promise.reject(error)));
    if (models?.length && !desk) desk = deskFor(me, models, query, signal);
    else if (models) desk?.offer(models);
    return Boolean(desk);
  }
  const none = () =>
    empty("No model to try", "None is served to this key.", el("a", { href: link("models") }, "Models"));
  return [
    heading("Playground", "Real requests: each is traced and metered. What you put in is gone once you sign out."),
    live(signal, load, (hasModels) => (hasModels ? desk.content : none())),
  ];
}

function deskFor(me, first, query, signal) {
  const choice = select("model", [], null, { onchange: choose });
  let models = [];
  let listed;

  /** The chosen one stays, though it has been removed: a request then says so. */
  function offer(served) {
    const chosen = choice.value || query.model;
    const isGone = (model) => !served.some(({ id }) => id === model.id);
    models = [...served, ...models.filter((model) => model.id === chosen && isGone(model))];
    const names = JSON.stringify(served.map(({ id, kind }) => [id, kind]));
    if (names === listed) return;
    listed = names;
    const ofKind = (kind) => models.filter((model) => model.kind === kind).sort((a, b) => a.id.localeCompare(b.id));
    const option = (model) =>
      el("option", { value: model.id, selected: model.id === chosen }, model.id, isGone(model) && " (removed)");
    fill(choice, Object.entries(KINDS).filter(([kind]) => ofKind(kind).length).map(([kind, { title }]) =>
      el("optgroup", { label: title }, ofKind(kind).map(option))));
  }

  offer(first);
  const budget = numberInput("budget_ms", null, {
    min: 0.001, max: 86_400_000, form: "bench", placeholder: me.budget_ms ? `${me.budget_ms}, the key's` : "None",
  });
  const place = el("div");
  let use = new AbortController();

  async function choose() {
    use.abort();
    use = new AbortController();
    const [model, ended] = [models.find(({ id }) => id === choice.value), AbortSignal.any([signal, use.signal])];
    amend(query, { model: model.id });
    fill(place);
    try {
      const form = await KINDS[model.kind].build(model, ended, me);
      if (!ended.aborted) fill(place, bench(me, KINDS[model.kind].title, form, budget, ended));
    } catch (error) {
      if (!ended.aborted) fill(place, failure(error, "This model cannot be tried now"));
    }
  }

  const isMissing = query.model && !models.some(({ id }) => id === query.model);
  const warning = isMissing && notice("warn", `This key has no model named ${query.model}`, "Another is chosen below.");
  if (warning) choice.addEventListener("change", () => warning.remove());
  choose();
  return { offer, content: [warning, el("div.filters", field("Model", choice), field("Budget (ms)", budget)), place] };
}
