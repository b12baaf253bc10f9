// One request: how it ended, its timeline, and every field of its trace.

import { get, path } from "../api.js";
import { el } from "../dom.js";
import { count, moment, ms, sentence } from "../format.js";
import { viewDialog } from "../parts/dialogs.js";
import { live } from "../parts/live.js";
import { card, empty, facts, heading } from "../parts/notices.js";
import { CAUSES, outcomeBadges, outcomeOf } from "../parts/outcomes.js";
import { link } from "../place.js";

/** `from` has the filters of the list that led here. */
export function tracePage(me, { id, tenant, from }, signal) {
  const back = link("traces", Object.fromEntries(new URLSearchParams(from)));
  return [heading("Trace", el("span.mono", id), el("a", { href: back }, "← All traces")), shown(id, tenant, signal)];
}

/** It opens the trace over the page, so that the work there goes on. */
export function traceButton(words, id, tenant) {
  const page = () => el("a.mono", { href: link("trace", { id, tenant }) }, id);
  const onclick = () => viewDialog("Trace", (signal) => [page(), shown(id, tenant, signal)]);
  return el("button.small", { type: "button", onclick }, words);
}

/** Null until it has been written. */
export async function findTrace(id, tenant) {
  try {
    return id ? await get(path`/v1/traces/${id}`, { tenant }) : null;
  } catch (error) {
    if (error.code !== "trace_not_found") throw error;
    return null;
  }
}

function shown(id, tenant, signal) {
  const none = () => empty("No trace has this id",
    "A new one appears here within two seconds. An old one may have been deleted.");
  return live(signal, () => findTrace(id, tenant), (trace) => (trace ? draw(trace) : none()), 1000);
}

function draw(trace) {
  const maybe = (write, value) => (value === null ? null : write(value));
  const code = (value) => el("code", value);
  const others = (name) => maybe((value) => el("a", { href: link("traces", { [name]: value }) }, value), trace[name]);
  return [
    card("Timeline", outcomeBadges(trace), el("p", story(trace)), timeline(trace)),
    card("Details", null, facts([
      ["Arrived", moment(trace.time)],
      ["Tenant", others("tenant")],
      ["Key", maybe(code, trace.key)],
      ["Node", others("node")],
      ["Model", others("model")],
      ["Version", maybe(code, trace.version)],
      ["Kind", trace.kind && `${trace.kind}${trace.streamed ? ", streamed" : ""}`],
      ["Pace", maybe((value) => `${ms(value)} a token`, trace.token_budget_ms)],
      ["Input tokens", count(trace.input_tokens)],
      ["Output tokens", count(trace.output_tokens)],
      ["Cost", maybe(count, trace.cost)],
      ["Error", maybe(code, trace.error)],
      ["Cause", CAUSES[trace.cause]?.word],
      ["Parameter", maybe(code, trace.param)],
      ["Caller's address", trace.address],
      ["Device time", maybe(ms, trace.busy_ms)],
      ["Reason for the fallback", trace.fallback_reason],
    ])),
  ];
}

function story(trace) {
  const isShort = trace.outcome === "refused" && trace.budget_ms !== null && trace.predicted_ms > trace.budget_ms;
  return [
    outcomeOf(trace).meaning,
    trace.fault && sentence(trace.fault),
    CAUSES[trace.cause]?.meaning,
    isShort && `It had ${ms(trace.budget_ms)}, and would have needed about ${ms(trace.predicted_ms)}.`,
    CAUSES[trace.cause]?.advice,
    trace.streamed && trace.budget_ms !== null && "A stream's budget is for its first token.",
    trace.fell_back && "The caller used its own fallback.",
  ].filter(Boolean).join(" ");
}

function timeline(trace) {
  const { latency_ms: total, queue_ms: queue, compute_ms: compute, budget_ms: budget } = trace;
  const rows = [
    ["Budget", "quiet", 0, budget],
    ["Predicted need", "pale", 0, trace.predicted_ms],
    ["Waiting", "warn", 0, queue],
    ["Computing", "accent", queue ?? 0, compute],
    ["First token", "good", 0, trace.first_token_ms],
    ["Whole request", outcomeOf(trace).tone, 0, total],
  ].filter((row) => row[3] !== null);
  if (!rows.length) return null;
  const end = Math.max(...rows.map(([, , from, length]) => from + length)) || 1;
  const part = (value) => `${(value / end) * 100}%`;
  return [
    el("div.timeline", rows.map(([name, tone, from, length]) =>
      el("div", { role: "group", "aria-label": name },
        el("span", name),
        el("span.lane",
          el(`span.span.${tone}`, { style: { left: part(from), width: part(length) } }),
          budget !== null && el("span.deadline", { style: { left: part(budget) } })),
        el("b", ms(length))))),
    total !== null && el("small", budget !== null && "The dashed line is the deadline. ",
      "Waiting and computing are sums over the request's steps, which take turns with other work."),
  ];
}
