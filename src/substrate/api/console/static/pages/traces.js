// The list of traces, newest first.

import { get } from "../api.js";
import { el } from "../dom.js";
import { moment, ms, text } from "../format.js";
import { field, textInput } from "../parts/fields.js";
import { RANGES, filter, pager, sumFilters } from "../parts/filters.js";
import { live } from "../parts/live.js";
import { empty, heading } from "../parts/notices.js";
import { CAUSES, OUTCOMES, outcomeBadges } from "../parts/outcomes.js";
import { figureColumn, table } from "../parts/table.js";
import { link, searchOf } from "../place.js";
import { seesAllTenants } from "../roles.js";

const PAGE_SIZE = 25;
const IN_TIME = [["", "Either"], ["true", "On time"], ["false", "Not on time"]];
const FELL_BACK = [["", "Either"], ["true", "Fell back"], ["false", "Did not"]];

const wordsOf = (kinds) => Object.entries(kinds).map(([name, { word }]) => [name, word]);
const traceLink = (id, tenant, filters) => link("trace", { id, tenant, from: searchOf(filters) });

export function tracesPage(me, query, signal) {
  const load = async () => ({ ...(await get("/v1/traces", { ...query, limit: PAGE_SIZE })), filters: { ...query } });
  const region = live(signal, load, (page) => draw(me, page));
  const names = seesAllTenants(me) ? ["model", "tenant", "node"] : ["model", "node"];
  const id = textInput("id", null, { type: "search", required: true, placeholder: "x-request-id", enterkeyhint: "go" });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = traceLink(id.value.trim(), null, query);
  }
  return [
    heading("Traces", "One for each request: its times and counts, and never its content."),
    el("div.filters",
      filter("Time", "since", [["", "Any time"], ...RANGES], query, region.reload),
      filter("Outcome", "outcome", [["", "All outcomes"], ...wordsOf(OUTCOMES)], query, region.reload),
      filter("Cause", "cause", [["", "All causes"], ...wordsOf(CAUSES)], query, region.reload),
      filter("Budget", "on_time", IN_TIME, query, region.reload),
      filter("Fallback", "fell_back", FELL_BACK, query, region.reload),
      sumFilters(signal, "/v1/report", names, query, region.reload),
      el("form.find", { onsubmit }, field("Request id", id), el("button", "Find"))),
    region,
  ];
}

function draw(me, page) {
  const { data: traces, filters } = page;
  if (!traces.length && Object.values(filters).some(Boolean)) {
    return empty("No trace matches", "Choose a longer time, or fewer filters.",
      el("a", { href: link("traces") }, "Clear the filters"));
  }
  if (!traces.length) return empty("No traces yet", "Every request for inference leaves one here.");
  const named = ({ id, tenant }) => el("a.mono.cut", { href: traceLink(id, tenant, filters), title: id }, id);
  return [
    el("div.card", table("Traces", [
      { name: "Request", kind: "wide", cell: named },
      { name: "Time", kind: "unbroken", cell: (trace) => moment(trace.time) },
      seesAllTenants(me) && { name: "Tenant", cell: (trace) => trace.tenant },
      { name: "Model", cell: (trace) => text(trace.model) },
      { name: "Outcome", cell: (trace) => [outcomeBadges(trace), why(trace)] },
      figureColumn("Latency", "latency_ms", ms),
      figureColumn("Budget", "budget_ms", ms),
    ], traces)),
    pager("traces", filters, page),
  ];
}

const why = ({ cause, param, fault }) => el("small", CAUSES[cause]?.word ?? [param, fault].filter(Boolean).join(": "));
