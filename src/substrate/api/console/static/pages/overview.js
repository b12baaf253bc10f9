// Were budgets kept? The totals, the same over time, and by model, tenant or node.

import { list, serverNow } from "../api.js";
import { el } from "../dom.js";
import { compact, count, ms, percent } from "../format.js";
import { chart } from "../parts/chart.js";
import { RANGES, TITLES, filter, sumFilters } from "../parts/filters.js";
import { live } from "../parts/live.js";
import { card, empty, heading, tile } from "../parts/notices.js";
import { CAUSES } from "../parts/outcomes.js";
import { figureColumn, meter, table, titled } from "../parts/table.js";
import { amend, link } from "../place.js";
import { isAdmin, mayInfer, seesAllTenants } from "../roles.js";
import { bridgeAlerts } from "./bridge.js";

// For each range, the seconds in a period and the number of periods.
const PERIODS = new Map(Object.entries({
  "15m": [20, 45], "1h": [60, 60], "6h": [300, 72], "24h": [1800, 48], "7d": [10800, 56], "30d": [43200, 60],
}));

export function overviewPage(me, query, signal) {
  const names = seesAllTenants(me) ? ["model", "tenant", "node"] : ["model", "node"];
  if (!PERIODS.has(query.since)) delete query.since;
  if (!names.includes(query.by)) delete query.by;
  const chosen = () => ({ since: query.since ?? "1h", model: query.model, tenant: query.tenant, node: query.node });

  async function load() {
    const [[periodS, length], by] = [PERIODS.get(chosen().since), query.by ?? "model"];
    const [filters, first] = [chosen(), (Math.floor(serverNow() / periodS) - length) * periodS];
    const report = (more) => list("/v1/report", { ...filters, ...more });
    const [[total], periods, groups] = await Promise.all([
      report({ by: "" }), report({ by: "", period: `${periodS}s` }), report({ by }),
    ]);
    // The time begins and ends inside a period.
    const times = Array.from({ length: length + 1 }, (_, index) => first + index * periodS);
    return { total, periods, groups, times, by, filters };
  }

  function draw({ total, periods, groups, times, by, filters }) {
    if (!total) {
      return empty("No requests in this time", "Choose a longer time or fewer filters, or send a request.",
        mayInfer(me) && el("a", { href: link("playground") }, "Open the playground"));
    }
    const choose = (name) => {
      amend(query, { by: name });
      region.refresh();
    };
    const tabs = el("div.tabs", names.map((name) =>
      el("button", { "aria-pressed": String(name === by), onclick: () => choose(name) }, TITLES[name])));
    return [
      tiles(total),
      charts(periods, times),
      causes(total, filters, me),
      card(`By ${by}`, tabs, el("div.dense", breakdown(groups, by, filters))),
    ];
  }

  const region = live(signal, load, draw);
  return [
    el("div.heading",
      heading("Overview", "How well budgets were kept."),
      el("div.filters",
        filter("Time", "since", RANGES, query, region.reload, "1h"),
        sumFilters(signal, "/v1/report", names, query, region.reload))),
    isAdmin(me) && bridgeAlerts(signal),
    region,
  ];
}

const share = (part) => (part > 1 ? `${count(Number(part.toPrecision(3)))}×` : percent(part));
const onTime = (row) => (row.budgeted ? row.on_time / row.budgeted : null);
const otherErrors = (row) => row.failed + row.invalid + row.cancelled + row.unreachable;

function tiles(total) {
  const ofAll = (number) => `${percent(number / total.offered)} of requests`;
  const missed = total.missed + total.late;
  return el("div.tiles",
    tile("Requests", count(total.offered), `${count(total.budgeted)} with a budget`),
    tile("On time", percent(onTime(total)), `${count(total.on_time)} budgets kept`, "good"),
    tile("Refused", count(total.refused), ofAll(total.refused), "warn"),
    tile("Missed or late", count(missed), ofAll(missed), "bad"),
    tile("Fell back", count(total.fell_back), ofAll(total.fell_back), "fallback"));
}

function charts(periods, times) {
  const rows = new Map(periods.map((row) => [row.period, row]));
  const series = (name, tone, shape, read) =>
    ({ name, tone, shape, values: times.map((time) => (rows.has(time) ? read(rows.get(time)) : null)) });
  const plotted = (name, about, options) => card(name, el("small", about), chart({ name, times, ...options }));
  return [
    plotted("Outcomes", "Requests in each period", {
      write: (value) => count(value ?? 0), mark: compact, least: 4, height: 170,
      series: [
        series("Missed or late", "bad", "bar", (row) => row.missed + row.late),
        series("Refused", "warn", "bar", (row) => row.refused),
        series("On time", "good", "bar", (row) => row.on_time),
        series("No budget", "quiet", "bar", (row) => row.unbudgeted),
        series("Other errors", "ink", "bar", otherErrors),
        series("Fell back", "fallback", "line", (row) => row.fell_back),
      ],
    }),
    el("div.halves",
      plotted("Latency against budget", "Whole answers, on a log scale", {
        write: ms, height: 150, log: true,
        series: [
          series("Median", "accent", "line", (row) => row.latency_ms_p50),
          series("99th percentile", "pale", "line", (row) => row.latency_ms_p99),
          series("Median budget", "ink", "dashed", (row) => row.budget_ms_p50),
        ],
      }),
      plotted("Share of the budget needed", "Over 100% did not fit", {
        write: share, mark: (part) => (part > 1 ? `${compact(part)}×` : percent(part)), height: 150, log: true,
        series: [
          series("Median", "accent", "line", (row) => row.budget_used_p50),
          series("99th percentile", "pale", "line", (row) => row.budget_used_p99),
          { name: "The whole budget", tone: "ink", shape: "dashed", values: times.map(() => 1) },
        ],
      })),
  ];
}

function causes(total, filters, me) {
  const found = Object.entries(total.causes).filter(([, number]) => number).sort(([, a], [, b]) => b - a);
  if (!found.length) return null;
  const all = found.reduce((sum, [, number]) => sum + number, 0);
  const named = ([cause]) => titled(
    el("a", { href: link("traces", { ...filters, cause }) }, CAUSES[cause].word), CAUSES[cause].meaning);
  const capacity = isAdmin(me)
    && el("a", { href: link("capacity", { since: filters.since }) }, "Would more nodes help?");
  return card("Why requests were refused, missed or late", capacity, table("Causes", [
    { name: "Cause", kind: "wide", cell: named },
    { name: "Requests", kind: "full", cell: ([, number]) => meter(number / all, count(number), "warn") },
    { name: "What helps", kind: "full", cell: ([cause]) => CAUSES[cause].advice },
  ], found));
}

function breakdown(groups, by, filters) {
  const traces = (row, words, more) =>
    row[by] === null ? words : el("a", { href: link("traces", { ...filters, [by]: row[by], ...more }) }, words);
  const linked = (name, key, more) =>
    ({ name, kind: "number", cell: (row) => (row[key] ? traces(row, count(row[key]), more) : "0") });
  const latency = (row) =>
    [ms(row.latency_ms_p50), row.latency_ms_p99 !== null && el("small", `p99 ${ms(row.latency_ms_p99)}`)];
  const needed = ({ budget_used_p50: median, budget_used_p99: most, budget_ms_p50: budget }) => (
    median === null ? "–" : [
      meter(median, share(median), toneOf(median)), el("small.unbroken", `p99 ${share(most)} · budget ${ms(budget)}`),
    ]);
  return table(`By ${by}`, [
    { name: TITLES[by], kind: "wide", cell: (row) => el("strong", traces(row, row[by] ?? `No ${by}`)) },
    figureColumn("Requests", "offered", count),
    figureColumn("No budget", "unbudgeted", count),
    { name: "On time", kind: "number", cell: (row) => percent(onTime(row)) },
    linked("Refused", "refused", { outcome: "refused" }),
    linked("Missed", "missed", { outcome: "missed" }),
    linked("Late", "late", { outcome: "answered", on_time: "false" }),
    { name: "Other errors", kind: "number", cell: (row) => count(otherErrors(row)) },
    linked("Fell back", "fell_back", { fell_back: "true" }),
    { name: "Median latency", kind: "number", cell: latency },
    { name: "Budget needed, median", kind: "full", cell: needed },
  ], groups.toSorted((a, b) => b.offered - a.offered));
}

const toneOf = (part) => (part >= 1 ? "bad" : part >= 0.8 ? "warn" : "good");
