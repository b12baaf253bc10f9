// The form that adds a model, or swaps one for a new version.

import { ApiError, change, list, namesAt, path } from "../api.js";
import { el } from "../dom.js";
import { formDialog } from "../parts/dialogs.js";
import { field, nameSelect, numberInput, numberOf, select, textInput, textOf, withoutNulls } from "../parts/fields.js";
import { toast } from "../parts/notices.js";
import { regionsOfGrid } from "./nodes.js";

const FORMATS = ["int8", "int7", "int6", "int5", "int4", "bf16", "fp8"];
const WEIGHTS = [["", "The default"], ...FORMATS.map((name) => [name, name])];
const MEMORY = [["", "May leave memory"], ["pinned", "Pinned in memory"]];
const BATCH = [["", "Each runs alone"], ["batch", "May share a step"]];
const UPSTREAM_KEYS = ["upstream_model", "upstream_key", "upstream_timeout"];
const LOCAL_KEYS = ["weights", "base", "draft", "idle"];

/** `old` is the row of the model to swap, or null. */
export function modelDialog(old, changed) {
  formDialog({
    title: old ? `Swap ${old.name}` : "Add a model",
    content: fields(old),
    verb: old ? "Swap" : "Add",
    waiting: "Loading it, which can take minutes. It goes on if you close this, and the list can cancel it.",
    async act(form) {
      const name = old?.name ?? form.name.value.trim();
      // The route adds or swaps, without a word of which.
      const exists = (await namesAt("/v1/admin/models")).includes(name);
      if (exists && !old) {
        throw new ApiError("a model has this name already; swap it, or choose another name", { param: "name" });
      }
      if (old && !exists) throw new ApiError("this model has been removed meanwhile; add it again if you want it");
      await change("PUT", path`/v1/admin/models/${name}`, listing(form, old)).finally(changed);
      toast(`${old ? "Swapped" : "Added"} ${name}.`);
    },
  });
}

const isPage = (source) => /^https?:\/\/(www\.)?(huggingface|hf)\.co(\/(?!api\/)|$)/i.test(source);
export const isUpstream = (source) => /^https?:\/\//i.test(source) && !isPage(source);

// These widths follow from a quantised source, and would be wrong for the next one.
const chosenWeights = (old) => (old?.base || /^int[567]$/.test(old?.weights) ? "" : old?.weights);

function fields(old) {
  const upstream = el("div.pairs", { hidden: !isUpstream(old?.source ?? "") },
    field("Upstream's model", textInput("upstream_model", old?.upstream_model)),
    field("Upstream's key", textInput("upstream_key", null, { type: "password" }), old && "Give it again."),
    field("Upstream's timeout", textInput("upstream_timeout", null, { placeholder: "120s" }), old && "Likewise."));
  const oninput = (event) => (upstream.hidden = !isUpstream(event.target.value.trim()));
  const bases = list("/v1/admin/models").then((rows) =>
    rows.filter((row) => row.kind && !row.base && row.name !== old?.name).map((row) => row.name));
  const replicas = field("Replicas in a region", numberInput("replicas", old?.replicas, { min: 1, step: 1 }));
  replicas.hidden = true;
  regionsOfGrid().then((regions) => (replicas.hidden = !regions.length), () => {});
  return [
    old
      ? el("p.muted", "The old version serves until the new one is warm, and stays if that fails.")
      : field("Name", textInput("name", null, { required: true, pattern: ".*\\S.*" }), "What callers ask for."),
    field("Source", textInput("source", old?.source, { required: true, oninput }),
      "A Hugging Face id or page; a folder, bundle, .gguf or .onnx file on the server; or an upstream's URL."),
    upstream,
    el("details", el("summary", "More options"), el("div.pairs",
      field("Weights", select("weights", WEIGHTS, chosenWeights(old))),
      field("Private to tenant",
        nameSelect("tenant", [["", "Everybody's"]], namesAt("/v1/admin/tenants"), old?.tenant)),
      field("Memory", select("pinned", MEMORY, old?.pinned ? "pinned" : "")),
      field("Leaves when idle for", textInput("idle", old?.idle && `${old.idle}s`, { placeholder: "Like 15m" })),
      field("Adapter of", nameSelect("base", [["", "Not an adapter"]], bases, old?.base)),
      field("Draft model", textInput("draft", old?.draft, { placeholder: "A smaller relative's source" })),
      field("Requests to an .onnx file", select("batch", BATCH, old?.batch ? "batch" : ""),
        "Share only if no row affects another."),
      field("Image size", numberInput("image_size", old?.image_size, { min: 32, max: 4096, step: 1 }),
        "At which a detector sees an image."),
      replicas)),
  ];
}

function listing(form, old) {
  const source = form.source.value.trim();
  const own = isUpstream(source) ? UPSTREAM_KEYS : LOCAL_KEYS;
  return withoutNulls({
    source,
    tenant: textOf(form.tenant) ?? (old?.tenant ? "" : null), // null would keep it private
    pinned: form.pinned.value === "pinned",
    batch: form.batch.value === "batch" || null, // other sources take no such key
    image_size: numberOf(form.image_size),
    device: isUpstream(source) ? null : old?.device ?? null, // a swap would else move it
    replicas: numberOf(form.replicas),
    ...Object.fromEntries(own.map((name) => [name, textOf(form[name])])),
  });
}
