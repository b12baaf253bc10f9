// A part of a page that loads its data, and keeps it fresh.

import { server } from "../api.js";
import { el, fill, refill } from "../dom.js";
import { currentPlace, link } from "../place.js";
import { failure } from "./notices.js";

// A report over many traces takes the node's time from inference, so a slow load is repeated less often.
const REST_PER_LOAD = 20;
const LONGEST_REST_MS = 60_000;

/** Gives `take` each `{ data }` or `{ error }` until `signal` ends. Returns a function that loads at once. */
export function poll(signal, load, take, everyMs, isHeld = () => false) {
  let timer;
  let turns = 0;

  async function refresh() {
    if (signal.aborted) return;
    clearTimeout(timer);
    const [turn, began] = [++turns, performance.now()];
    const result = await load().then((data) => ({ data }), (error) => ({ error }));
    if (turn !== turns || signal.aborted) return;
    const restMs = Math.min((performance.now() - began) * REST_PER_LOAD, LONGEST_REST_MS);
    timer = setTimeout(tick, Math.max(everyMs, restMs));
    take(result);
  }

  function tick() {
    if (document.hidden || isHeld()) timer = setTimeout(tick, 1000);
    else refresh();
  }

  server.addEventListener("found", refresh, { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return refresh;
}

/**
 * Gives an element that is drawn again only when its data has changed. Its `refresh` loads the data now. Its `reload`
 * is for another question, under which the old answer must not stand.
 */
export function live(signal, load, draw, everyMs = 5000) {
  const waiting = el("p.waiting", "Loading…");
  const region = el("div.stack", waiting);
  let shown;

  function take({ data, error }) {
    if (error?.code === "unreachable" && shown) return; // the shell's banner says so
    const state = JSON.stringify([data, error?.message]);
    if (state === shown) return;
    shown = state;
    refill(region, error ? failure(error, "This could not be loaded", wayOut(error, refresh)) : draw(data));
  }

  function isInUse() {
    const selection = getSelection();
    return (!selection.isCollapsed && selection.containsNode(region, true)) || region.querySelector(".tip");
  }

  function reload() {
    shown = undefined;
    fill(region, waiting);
    return refresh();
  }

  const refresh = poll(signal, load, take, everyMs, isInUse);
  return Object.assign(region, { refresh, reload });
}

/** A link may have a filter for which the page has no control. */
function wayOut({ param }, again) {
  const { page, query } = currentPlace();
  if (!Object.hasOwn(query, param)) return el("button.small", { onclick: again }, "Try again");
  return el("a", { href: link(page, { ...query, [param]: null }) }, "Remove this filter");
}
