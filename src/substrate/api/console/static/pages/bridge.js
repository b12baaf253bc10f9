// The Local Bridge: where results are sent, what is waiting, and what has failed.

import { change, get, list, namesAt, path, request, serverNow } from "../api.js";
import { el } from "../dom.js";
import { bytes, count, duration, moment, plural, sentence, text } from "../format.js";
import { confirmDialog, formDialog, secretDialog } from "../parts/dialogs.js";
import { live } from "../parts/live.js";
import { badge, empty, facts, heading, notice } from "../parts/notices.js";
import { checkedName, figureColumn, meter, rowButton, table } from "../parts/table.js";
import { link } from "../place.js";
import { routeDialog } from "./route_dialog.js";

const MOST_REFUSED = 10; // that are listed for one route

async function load() {
  const [{ data, unreached }, models] = await Promise.all([get("/v1/admin/routes"), namesAt("/v1/admin/models")]);
  const refused = ({ name, error }) => error && get(path`/v1/admin/routes/${name}/refused`, { limit: MOST_REFUSED });
  const waited = ({ oldest }) => (oldest === null ? null : duration(serverNow() - oldest));
  const whole = async (route) => ({ ...route, waited: waited(route), refused: await refused(route) });
  return { routes: await Promise.all(data.map(whole)), unreached, models };
}

export function bridgePage(me, query, signal) {
  const region = live(signal, load, (found) => draw(found, region.refresh), 2000);
  const add = el("button.primary", { onclick: () => routeDialog(null, region.refresh) }, "Add a route");
  return [heading("Bridge", "Sends results on to the site's own systems, by webhook or MQTT.", add), region];
}

/** For the overview: nothing, unless a route is failing or full. */
export function bridgeAlerts(signal) {
  const troubled = () => list("/v1/admin/routes").then((routes) => routes.filter((x) => x.error || x.full), () => []);
  const region = live(signal, troubled, (routes) => (routes.length ? [drawTrouble(routes)] : []));
  region.replaceChildren();
  return region;
}

function drawTrouble(routes) {
  const [which, state] = [routes[1] ? `${routes.length} routes are` : `route ${routes[0].name} is`,
    routes.some((route) => route.full) ? "dropping results" : "failing"];
  const waiting = routes.reduce((sum, route) => sum + route.backlog, 0);
  return notice("bad", `The Bridge's ${which} ${state}`, `The backlog has ${plural(waiting, "result")}. `,
    el("a", { href: link("bridge") }, "Open the Bridge"));
}

function draw({ routes, unreached, models }, changed) {
  return [
    unreached.length > 0 &&
      notice("warn", "Some figures are missing", `These nodes did not answer: ${unreached.join(", ")}.`),
    routes.map((route) => drawRoute(route, models, changed)),
    !routes.length && empty("No routes yet", "A route sends each result of a tenant or a model to a URL or a topic."),
  ];
}

function drawRoute(route, models, changed) {
  const held = route.backlog_bytes / route.outbox_bytes;
  return el("section.card", { "aria-label": route.name },
    el("div.card-head",
      el("div.badges", el("h2", route.name), states(route)),
      el("div.actions",
        rowButton("Edit", route.name, () => routeDialog(route, changed)),
        !route.topic && rowButton("Renew the secret", `of ${route.name}`, () => renew(route, changed)),
        rowButton("Remove", route.name, () => remove(route, changed)))),
    el("p.muted", el("code", route.url), route.topic && [", topic ", el("code", route.topic)]),
    route.error && notice("bad", "Deliveries are failing, and are tried again", sentence(route.error)),
    route.full && notice("bad", "The outbox or its disk is full", "New results are dropped until there is room."),
    facts([
      ["Backlog", [count(route.backlog), route.waited && el("span.muted", `, for up to ${route.waited}`)]],
      ["Delivered", count(route.delivered)],
      ["Failures", count(route.failures)],
      ["Dropped", count(route.dropped)],
      ["Tenant", route.tenant ?? "All"],
      ["Model", route.model ? checkedName(route.model, models) : "All"],
      ["Outcomes", route.outcomes.join(", ")],
      [`Outbox, of ${bytes(route.outbox_bytes)} a node`,
        meter(held, bytes(route.backlog_bytes), route.full ? "bad" : "accent")],
    ]),
    route.refused && drawRefused(route, changed));
}

function states({ error, full, backlog }) {
  if (error || full) return [error && badge("bad", "Failing"), full && badge("bad", "Full")];
  return backlog ? badge("warn", "Sending") : badge("good", "Up to date");
}

function drawRefused({ name, refused }, changed) {
  const discard = (id) => confirmDialog({
    verb: "Discard",
    name: id ? "this result" : `all that ${name} did not take`,
    content: el("p", "What is discarded is erased and never sent, and counts as dropped."),
    act: () => request("DELETE", path`/v1/admin/routes/${name}/refused`, { query: { id } }),
    done: "Discarded.",
    changed,
  });
  const traced = ({ request_id: id, tenant }) => el("a.mono.cut", { href: link("trace", { id, tenant }) }, id);
  // Another node of a Grid may hold some that this one does not list, so all can be discarded even then.
  return [
    el("div.card-head",
      el("h3", refused.has_more ? "The oldest results on this node that it did not take"
        : `${plural(refused.data.length, "result")} on this node that it did not take`),
      el("button.small", { onclick: () => discard() }, "Discard all")),
    refused.data.length > 0 && table(`Refused by ${name}`, [
      { name: "Request", kind: "wide", cell: traced },
      { name: "Time", kind: "unbroken", cell: (row) => moment(row.time) },
      { name: "Model", cell: (row) => text(row.model) },
      figureColumn("Size", "bytes", bytes),
      figureColumn("Tries", "tries", count),
      { kind: "buttons", cell: (row) => rowButton("Discard", row.request_id, () => discard(row.id)) },
    ], refused.data),
  ];
}

function renew({ name }, changed) {
  formDialog({
    title: `Renew the secret of ${name}?`,
    content: el("p", "Results are signed with the new one from now on. Those that the webhook turns away until it has "
      + "that wait, and are sent again."),
    verb: "Renew",
    async act() {
      const { secret } = await change("POST", path`/v1/admin/routes/${name}/secret`);
      secretDialog(`The secret of ${name}`, "Signing secret", secret);
      changed();
    },
  });
}

function remove({ name }, changed) {
  const closed = new AbortController();
  const backlog = async () => (await list("/v1/admin/routes")).find((route) => route.name === name)?.backlog ?? 0;
  const words = (number) => el("p", `Nothing more is sent, and its backlog of ${plural(number, "result")} is erased.`);
  confirmDialog({
    verb: "Remove",
    name,
    content: live(closed.signal, backlog, words, 1000),
    act: () => change("DELETE", path`/v1/admin/routes/${name}`),
    done: `Removed ${name}.`,
    changed,
  }).addEventListener("close", () => closed.abort());
}
