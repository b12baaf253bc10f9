// The audit log, newest first.

import { get, list } from "../api.js";
import { el } from "../dom.js";
import { count, date, moment, text } from "../format.js";
import { RANGES, filter, pager } from "../parts/filters.js";
import { live } from "../parts/live.js";
import { badge, empty, heading } from "../parts/notices.js";
import { table, titled } from "../parts/table.js";

const PAGE_SIZE = 25;
// By method and route, without the route's first levels and its names. Any other is shown as it is logged.
const ACTIONS = new Map(Object.entries({
  "denied": "Turned away",
  "PUT models": "Add or swap a model", "DELETE models": "Remove a model",
  "DELETE loads": "Cancel a load", "DELETE failures": "Dismiss a failed load",
  "PATCH nodes": "Change a node", "DELETE nodes": "Remove a node",
  "POST keys": "Make a key", "PATCH keys": "Change a key", "DELETE keys": "Revoke a key",
  "PATCH tenants": "Set a tenant's terms", "DELETE tenants": "Delete a tenant",
  "PUT prices": "Set a price", "DELETE prices": "Remove a price",
  "PUT routes": "Declare a route", "DELETE routes": "Remove a route",
  "POST routes/secret": "Renew a route's secret", "DELETE routes/refused": "Discard refused results",
  "PUT retention": "Set retention", "GET contents": "Export content", "DELETE contents": "Delete content",
}));

export function auditPage(me, query, signal) {
  async function load() {
    const filters = { ...query };
    const [page, keys] = await Promise.all([
      get("/v1/admin/audit", { ...filters, limit: PAGE_SIZE }), list("/v1/admin/keys"),
    ]);
    const names = new Map(keys.map(({ id, name }) => [id, name]));
    const named = (entry) =>
      ({ ...entry, key: names.get(entry.key) ?? entry.key, targetName: names.get(entry.target) });
    return { ...page, data: page.data.map(named), filters };
  }
  const region = live(signal, load, draw);
  return [
    heading("Audit log", "What admins and owners did, and who was turned away."),
    el("div.filters", filter("Time", "since", [["", "Any time"], ...RANGES], query, region.reload)),
    region,
  ];
}

function draw(page) {
  if (!page.data.length) return empty("No entries in this time", "Each change or denial makes one.");
  const action = (entry) => titled(
    ACTIONS.get(entry.action.replace(/\/v1\/(admin\/)?|\/\{\w+\}/g, "")) ?? entry.action,
    entry.targetName ? `${entry.targetName} (${entry.target})` : entry.target);
  const who = ({ key, tenant, address }) => [text(key), el("small", [tenant, address].filter(Boolean).join(" · "))];
  const result = ({ status, error, count: times }) => [
    error ? badge(status >= 500 ? "bad" : "warn", error.replaceAll("_", " ")) : badge("good", "Done"),
    times > 1 && el("small", `${count(times)} times in a minute`),
  ];
  return [
    el("div.card", table("Audit log", [
      { name: "Action", kind: "wide", cell: action },
      { name: "Time", kind: "unbroken", cell: (entry) => moment(entry.time) },
      { name: "By", cell: who },
      { name: "Result", kind: "full", cell: result },
      { name: "Details", kind: "full", cell: details },
    ], page.data)),
    pager("audit", page.filters, page),
  ];
}

function details(entry) {
  const spelled = (name, value) => {
    if (name === "expires" && value !== null) return date(value);
    return typeof value === "string" ? value : JSON.stringify(value);
  };
  // In a change, null lifts a limit. Elsewhere it is only what was not given.
  const isChange = entry.action.startsWith("PATCH");
  const given = Object.entries(entry.details ?? {}).filter(([, value]) => value !== null || isChange);
  return given.length > 0 && el("small", given.map(([name, value]) => `${name}: ${spelled(name, value)}`).join(", "));
}
