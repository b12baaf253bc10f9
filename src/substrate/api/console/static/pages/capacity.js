// Where device time went, and what more nodes or longer budgets would have kept.

import { request } from "../api.js";
import { el, fill } from "../dom.js";
import { count, duration, moment, ms, percent, plural, sentence } from "../format.js";
import { RANGES, filter } from "../parts/filters.js";
import { card, empty, failure, heading } from "../parts/notices.js";
import { figureColumn, meter, table } from "../parts/table.js";
import { link } from "../place.js";

const USUAL_TIME = "24h";

/** A replay takes up to half a minute of the server's time, so it is asked for and never repeated by itself. */
export function capacityPage(me, query, signal) {
  const region = el("div.stack");
  let asking = new AbortController();

  async function ask() {
    asking.abort();
    asking = new AbortController();
    const ended = AbortSignal.any([signal, asking.signal]);
    fill(region, el("p.waiting", { role: "status" }, "Replaying the traces, which can take half a minute…"));
    try {
      const times = { since: query.since ?? USUAL_TIME, until: query.until };
      fill(region, draw(await (await request("GET", "/v1/capacity", { query: times, signal: ended })).json()));
    } catch (error) {
      if (!ended.aborted) fill(region, failure(error, "This could not be worked out"));
    }
  }

  ask();
  return [
    el("div.heading",
      heading("Capacity", "Would more hardware help? The traces are replayed through the scheduler."),
      el("div.filters",
        filter("Time", "since", RANGES, query, ask, USUAL_TIME), el("button", { onclick: ask }, "Replay again"))),
    region,
  ];
}

const busyTime = (seconds) => (seconds < 60 ? ms(seconds * 1000) : duration(seconds));
const kept = (part) =>
  (part === null ? "–" : meter(part, percent(part), part >= 0.99 ? "good" : part >= 0.9 ? "warn" : "bad"));

function draw({ since, until, advice, data: models, tenants, nodes }) {
  if (!models.length) return empty("No requests in this time", "Choose a longer time.");
  const named = (by) => ({
    name: by[0].toUpperCase() + by.slice(1),
    kind: "wide",
    cell: (row) => el("strong", el("a", { href: link("overview", { [by]: row[by] }) }, row[by])),
  });
  const sums = [figureColumn("Requests", "requests", count), figureColumn("Busy", "busy_s", busyTime)];
  const busiest = (rows) => rows.toSorted((a, b) => b.busy_s - a.busy_s);
  return [
    card("By model", since != null && el("small", `${moment(since)} to ${moment(until)}`), table("By model", [
      named("model"),
      ...sums,
      figureColumn("With a budget", "budgeted", count),
      { name: "On time", kind: "full", cell: (row) => kept(row.on_time) },
    ], busiest(models))),
    el("div.halves",
      card("By tenant", null, el("div.dense", table("By tenant", [named("tenant"), ...sums], busiest(tenants)))),
      card("By node", null, el("div.dense", table("By node", [
        named("node"), ...sums, { name: "Of its time", cell: (row) => meter(row.busy, percent(row.busy)) },
      ], busiest(nodes))))),
    busiest(models).filter((row) => row.with_nodes.length).map(whatIf),
    card("What to do", null, el("p.verdict", sentence(advice))),
  ];
}

function whatIf({ model, with_nodes: withNodes, with_budgets: withBudgets, advice }) {
  const options = (name, rows, words) => table(`${model}: ${name}`, [
    { name, cell: words }, { name: "On time, replayed", kind: "full", cell: (row) => kept(row.on_time) },
  ], rows);
  return card(`What would have helped ${model}`, null,
    el("div.halves",
      options("Nodes", withNodes, (row) => plural(row.nodes, "node") + (row === withNodes[0] ? ", as now" : "")),
      options("Budgets", withBudgets, ({ factor }) => (factor === 1 ? "As now" : `${factor} times as long`))),
    el("p", sentence(advice)));
}
