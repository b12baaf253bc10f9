// The nodes, as the one that serves this page sees them.

import { change, get, list, path } from "../api.js";
import { el } from "../dom.js";
import { count, ms, sentence } from "../format.js";
import { formDialog } from "../parts/dialogs.js";
import { live } from "../parts/live.js";
import { badge, chips, heading, notice, toast } from "../parts/notices.js";
import { figureColumn, rowButton, table, titled } from "../parts/table.js";
import { link } from "../place.js";

const STATES = {
  ready: ["good", "Ready"], loading: ["warn", "Loading"], leaving: ["warn", "Leaving"],
  faulty: ["bad", "Faulty"], lost: ["bad", "Lost"],
};
const CHANGES = {
  Drain: { method: "PATCH", body: { drained: true }, effect: "Its models and its work move to other nodes." },
  Resume: { method: "PATCH", body: { drained: false }, effect: "It takes models and requests again." },
  Remove: { method: "DELETE", effect: "The Grid forgets it, and no longer waits for what it has not sent." },
};

/** None, for a server that stands alone. */
export const regionsOfGrid = async () =>
  [...new Set((await list("/v1/admin/nodes")).filter((node) => node.url).map((node) => node.region))];

export function nodesPage(me, query, signal) {
  const region = live(signal, () => get("/v1/admin/nodes"), (reply) => draw(reply, region.refresh), 2000);
  return [heading("Nodes", "As the node that serves this page sees them."), region];
}

function draw({ data: nodes, advice }, changed) {
  const isGrid = nodes.some((node) => node.url);
  const named = (node) => titled(el("a", { href: link("overview", { node: node.name }) }, node.name), node.url);
  const button = (verb, node) => rowButton(verb, node.name, () => confirm(verb, node.name, changed));
  const buttons = (node) =>
    [button(node.drained ? "Resume" : "Drain", node), node.state === "lost" && button("Remove", node)];
  return [
    advice && notice("warn", "This Grid needs a trace store", el("p", advice)),
    el("div.card", table("Nodes", [
      { name: "Node", kind: "wide", cell: named },
      { name: "State", cell: state },
      { name: "Region", cell: (node) => [node.region, node.tenant && el("small", `Only for ${node.tenant}`)] },
      figureColumn("Open requests", "requests", count),
      isGrid && figureColumn("Round trip", "round_trip_ms", ms),
      { name: "Models", kind: "full", cell: (node) => chips(node.models) },
      isGrid && { kind: "buttons", cell: buttons },
    ], nodes)),
    !isGrid && el("p.muted", "This server stands alone. Servers that are started with ", el("code", "--grid"),
      " share their keys, models and traces, and stand in for each other."),
  ];
}

function state(node) {
  return [
    el("span.badges", badge(...STATES[node.state]), node.drained && badge("warn", "Drained")),
    node.error && el("small", sentence(node.error)),
    node.has_unsent && el("small", "Has records to send"),
  ];
}

function confirm(verb, name, changed) {
  const { method, body, effect } = CHANGES[verb];
  formDialog({
    title: `${verb} ${name}?`,
    content: el("p", effect),
    verb,
    danger: verb !== "Resume",
    async act() {
      await change(method, path`/v1/admin/nodes/${name}`, body);
      toast(`${name}: ${effect}`);
      changed();
    },
  });
}
