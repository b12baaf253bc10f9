// What every kind shares: sending with a budget, stopping, and saying how the request went.

import { request } from "../api.js";
import { el, fill } from "../dom.js";
import { ms, sentence } from "../format.js";
import { findTrace, traceButton } from "../pages/trace.js";
import { badge, card, facts, failure, notice } from "../parts/notices.js";
import { outcomeBadges } from "../parts/outcomes.js";

const TRACE_TRIES = 10;
const TRACE_EVERY_MS = 500;

/**
 * A kind's form is `{ fields, output, verb, run }`. `run(send)` shows its answer in `output`, and may return more
 * `[name, value]` pairs for the receipt. `send(route, options)` posts with the budget, and gives the response.
 * A form that does not post takes what it needs from `run`'s second argument.
 */
export function bench(me, title, { fields, output, verb, run }, budget, signal) {
  const receipt = el("div.receipt", { role: "status" });
  const submit = el("button.primary", verb);
  const stop = el("button", { type: "button", hidden: true, onclick: () => running.abort() }, "Stop");
  let running = null;

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    const given = budget.valueAsNumber || null;
    const stopping = running.abort.bind(running);
    let headers, isPaced;
    async function send(route, options) {
      const response = await request("POST", route, {
        ...options,
        headers: given ? { "Substrate-Budget-Ms": given } : {},
        signal: AbortSignal.any([signal, running.signal]),
      });
      [headers, isPaced] = [response.headers, options.json?.token_budget_ms];
      return response;
    }
    const timed = (more = []) => headers && timing(me, headers, given ?? me.budget_ms, more);
    setBusy(true);
    fill(receipt, el("p.waiting", "Running…"));
    answer.scrollIntoView({ block: "nearest" }); // on a phone it is under the form
    try {
      const more = await run(send, { budgetMs: given, tenant: me.tenant, stopped: running.signal, stop: stopping });
      const mayBeLate = headers && (given ?? me.budget_ms ?? isPaced);
      const verdict = badge(mayBeLate ? "quiet" : "good", "Answered");
      fill(receipt, verdict, timed(more));
      if (mayBeLate) judge(verdict, headers.get("x-request-id"), me.tenant);
    } catch (error) {
      headers ??= error.headers;
      fill(receipt, running.signal.aborted ? badge("quiet", "Stopped") : explain(error), timed());
    }
    running = null;
    setBusy(false);
    receipt.scrollIntoView({ block: "nearest" });
  }

  function setBusy(isBusy) {
    if (document.activeElement === stop) submit.focus();
    stop.hidden = !isBusy;
    submit.ariaDisabled = String(isBusy); // a disabled button would lose the keyboard's focus
  }

  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
  }

  function onchange(event) {
    if (event.target.type === "file" && !running) fill(receipt); // which was another file's
  }

  const answer = card("Answer", null, output, receipt);
  return el("div.bench",
    card(title, null,
      el("form.stack", { id: "bench", onsubmit, onkeydown, onchange }, fields, el("div.actions", submit, stop))),
    answer);
}

/** An answer that came may still have been late, as a stream that lost its pace is. Only its trace tells. */
async function judge(verdict, id, tenant) {
  for (let tries = 0; tries < TRACE_TRIES && verdict.isConnected; tries += 1) {
    const trace = await findTrace(id, tenant).catch(() => null);
    if (trace) return verdict.replaceWith(outcomeBadges(trace));
    await new Promise((resolve) => setTimeout(resolve, TRACE_EVERY_MS));
  }
}

/** Where an answer goes, with words for while there is none. */
export const outputArea = (words) => el("div.output", { "data-empty": words });

export function explain(error) {
  const words = el("p", sentence(error.message));
  if (error.code === "budget_exceeded") return notice("bad", "Missed its budget", words);
  if (error.code === "budget_unmeetable") {
    const advice = error.predicted_ms && el("p", "Predicted need: ", el("b", ms(error.predicted_ms)));
    return notice("warn", "Refused: the budget cannot be kept", words, advice);
  }
  if (error.status === 429 || error.code === "overloaded") return notice("warn", "Refused", words);
  return failure(error, "No answer");
}

function timing(me, headers, budgetMs, more) {
  const found = [...(headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const times = Object.fromEntries(found.map(([, name, value]) => [name, ms(Number(value))]));
  const type = headers.get("Content-Type") ?? "";
  const until = type.startsWith("text/event-stream") ? "First token" : type.startsWith("audio/") && "First sound";
  const [, input, output] = headers.get("Substrate-Usage")?.match(/input_tokens=(\d+), output_tokens=(\d+)/) ?? [];
  return [
    facts([
      [until || "Total", times.total],
      ["Budget", budgetMs ? ms(budgetMs) : "None"],
      ["Waiting", times.queue],
      ["Computing", times.compute],
      ["Tokens", input && `${input} in, ${output} out`],
      ...more,
      ["Node", headers.get("Substrate-Node")],
    ]),
    traceButton("Open its trace", headers.get("x-request-id"), me.tenant),
  ];
}
