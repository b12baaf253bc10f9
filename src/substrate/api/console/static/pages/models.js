// The models: for an admin where each is resident, with add, swap and remove; for others, those that they may call.

import { change, get, list, path } from "../api.js";
import { el } from "../dom.js";
import { count, duration, moment, percent, sentence, text } from "../format.js";
import { confirmDialog, formDialog } from "../parts/dialogs.js";
import { live } from "../parts/live.js";
import { badge, chips, empty, heading, notice, toast } from "../parts/notices.js";
import { figureColumn, meter, rowButton, table, titled } from "../parts/table.js";
import { link } from "../place.js";
import { isAdmin } from "../roles.js";
import { isUpstream, modelDialog } from "./model_dialog.js";

export function modelsPage(me, query, signal) {
  if (!isAdmin(me)) {
    return [heading("Models", "Those that this key may call."), live(signal, () => list("/v1/models"), drawCards)];
  }
  const draw = ({ data, failures }) =>
    [failures.map((each) => drawFailure(each, region.refresh)), drawRows(data, region.refresh)];
  const region = live(signal, () => get("/v1/admin/models"), draw, 2000);
  const add = el("button.primary", { onclick: () => modelDialog(null, region.refresh) }, "Add a model");
  return [heading("Models", "What is served, and where it is in memory.", add), region];
}

const tryIt = (model) =>
  el("a.button", { href: link("playground", { model }), "aria-label": `Try ${model}` }, "Try");

function drawCards(models) {
  if (!models.length) return empty("No models for this key", "An admin can add one, or let this key use more.");
  return el("div.card", table("Models", [
    { name: "Model", kind: "wide", cell: (model) => titled(model.id) },
    { name: "Kind", cell: (model) => model.kind },
    figureColumn("Context", "max_model_len", count),
    { kind: "buttons", cell: (model) => tryIt(model.id) },
  ], models));
}

function drawRows(rows, changed) {
  if (!rows.length) return empty("No models yet", "Add one by its Hugging Face id, or from a folder on the server.");
  const about = (row) => (row.base ? `Adapter of ${row.base}: ${row.source}` : row.source);
  const buttons = (row) => [
    row.kind && tryIt(row.name),
    row.progress
      ? rowButton("Cancel", row.name, () => cancel(row, changed))
      : rowButton("Swap", row.name, () => modelDialog(row, changed)),
    rowButton("Remove", row.name, () => remove(row, changed)),
  ];
  return el("div.card.dense", table("Models", [
    { name: "Model", kind: "wide", cell: (row) => titled(row.name, about(row)) },
    { name: "Kind", kind: "unbroken", cell: (row) => [text(row.kind), el("small", row.weights)] },
    { name: "Version", cell: (row) => el("code", { title: row.version }, text(row.version?.slice(0, 8))) },
    { name: "Tenant", cell: (row) => row.tenant ?? el("span.muted", "All") },
    { name: "State", cell: state },
    { name: "Resident on", cell: (row) => (row.nodes.length ? chips(row.nodes) : "–") },
    { kind: "buttons", cell: buttons },
  ], rows));
}

function state({ progress, error, upstream_error: upstreamError, source, resident, pinned, idle }) {
  if (progress) return [meter(progress.fraction, percent(progress.fraction)), el("small", progress.activity)];
  if (error) return [badge("bad", "Failed"), el("small", sentence(error))];
  if (upstreamError) return [badge("bad", "Failing"), el("small", `At its last request, ${upstreamError}.`)];
  if (isUpstream(source)) return [badge("quiet", "Upstream"), el("small", "Its last request was answered")];
  if (!resident) return [badge("quiet", "Not resident"), el("small", "Loads when called")];
  return [badge("good", "Resident"), el("small", pinned ? "Pinned" : idle && `Idle limit ${duration(idle)}`)];
}

function drawFailure({ name, source, error, time }, changed) {
  const dismiss = () => change("DELETE", path`/v1/admin/failures/${name}`)
    .catch((fault) => toast(sentence(fault.message), "bad")).then(changed);
  return notice("bad", `${name} could not be loaded`,
    el("p", sentence(error)), el("p.muted", `${moment(time)}, from ${source}`), rowButton("Dismiss", name, dismiss));
}

function cancel({ name, kind }, changed) {
  formDialog({
    title: `Cancel the load of ${name}?`,
    content: el("p", kind ? "The version that serves now goes on." : "The model is not added."),
    verb: "Cancel the load",
    otherwise: "Let it go on",
    danger: true,
    async act() {
      await change("DELETE", path`/v1/admin/loads/${name}`);
      changed();
    },
  });
}

function remove({ name, declared }, changed) {
  confirmDialog({
    verb: "Remove",
    name,
    content: [
      el("p", "Requests that are running finish. New ones for this name are turned away."),
      declared && el("p", el("strong", "It returns at the next start"),
        ", unless it is also taken out of the server's command line or configuration file."),
    ],
    act: () => change("DELETE", path`/v1/admin/models/${name}`),
    done: `Removed ${name}.`,
    changed,
  });
}
