// The frame around every page: navigation, who is signed in, and the page that the address names.

import { server } from "./api.js";
import { el, fill } from "./dom.js";
import { auditPage } from "./pages/audit.js";
import { bridgePage } from "./pages/bridge.js";
import { capacityPage } from "./pages/capacity.js";
import { keysPage } from "./pages/keys.js";
import { modelsPage } from "./pages/models.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { playgroundPage } from "./pages/playground.js";
import { pricesPage } from "./pages/prices.js";
import { tenantsPage } from "./pages/tenants.js";
import { tracePage } from "./pages/trace.js";
import { tracesPage } from "./pages/traces.js";
import { usagePage } from "./pages/usage.js";
import { icon } from "./parts/icons.js";
import { empty, heading, notice } from "./parts/notices.js";
import { themeChoice } from "./parts/theme_choice.js";
import { currentPlace, link } from "./place.js";
import { isAdmin, mayInfer } from "./roles.js";

const MOST_GAPS = 5;

// `build` takes the key, the hash's query, and a signal that ends when the page is left.
const PAGES = new Map(Object.entries({
  overview: { title: "Overview", build: overviewPage },
  traces: { title: "Traces", build: tracesPage },
  trace: { title: "Trace", build: tracePage, under: "traces" },
  capacity: { title: "Capacity", build: capacityPage, allows: isAdmin },
  playground: { title: "Playground", build: playgroundPage, allows: mayInfer },
  models: { title: "Models", build: modelsPage, allows: mayInfer },
  nodes: { title: "Nodes", build: nodesPage, allows: isAdmin },
  tenants: { title: "Tenants", build: tenantsPage, allows: isAdmin },
  keys: { title: "Keys", build: keysPage },
  usage: { title: "Usage", build: usagePage },
  prices: { title: "Prices", build: pricesPage, allows: isAdmin },
  bridge: { title: "Bridge", build: bridgePage, allows: isAdmin },
  audit: { title: "Audit log", build: auditPage, allows: isAdmin },
}));

export const brand = () => el("div.brand", el("img", { src: "/console/mark.svg", alt: "" }), "Substrate");

export function shell(me, signOut, signal) {
  const allowed = (page) => page.allows?.(me) ?? true;
  const listed = [...PAGES].filter(([, page]) => !page.under && allowed(page));
  const links = new Map(listed.map(([name, page]) => [name, el("a", { href: link(name) }, icon(name), page.title)]));
  const main = el("main", { tabindex: -1 });
  const banner = el("div.banner");
  const gaps = el("div.gaps");
  let shownGaps = "";
  let visit = new AbortController();

  function showGaps(missing) {
    const lines = missing.slice(0, MOST_GAPS).map(({ message }) => `${message}.`);
    if (missing.length > MOST_GAPS) lines.push(`And ${missing.length - MOST_GAPS} more nodes.`);
    if (shownGaps === String(lines)) return;
    shownGaps = String(lines);
    fill(gaps, lines.length > 0 && notice("warn", "Some records may be missing", lines.map((line) => el("p", line))));
  }

  function show() {
    showGaps([]);
    visit.abort();
    visit = new AbortController();
    const { page: name, query } = currentPlace();
    const page = PAGES.get(name);
    document.title = `${page?.title ?? "Not found"} · Substrate`;
    links.forEach((each, key) => (each.ariaCurrent = key === (page?.under ?? name) ? "page" : null));
    fill(main, page && allowed(page) ? page.build(me, query, visit.signal) : missing(page, me));
  }

  const on = (target, name, listener) => target.addEventListener(name, listener, { signal });
  on(window, "hashchange", () => {
    document.querySelectorAll("dialog:not([closedby=none])").forEach((dialog) => dialog.close());
    show();
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  });
  on(server, "lost", () =>
    fill(banner, notice("bad", "The server cannot be reached", "What is shown may be out of date. Trying again…")));
  on(server, "missing", ({ detail }) => showGaps(detail));
  on(server, "found", () => fill(banner));
  signal.addEventListener("abort", () => visit.abort());
  show();

  return el("div.shell",
    el("button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    el("header.side",
      brand(),
      el("nav", { "aria-label": "Pages" }, [...links.values()], el("a", { href: "/status" }, icon("status"), "Status")),
      el("div.who",
        el("div.identity", el("strong", { title: me.tenant }, me.tenant), el("small", `${me.role} key`)),
        el("div.actions", themeChoice(), el("button.small", { onclick: signOut }, "Sign out")))),
    el("div.content", banner, gaps, main),
    el("div.toasts", { role: "status" }));
}

function missing(page, me) {
  const back = el("a", { href: link("overview") }, "Go to the overview");
  if (!page) return [heading("Not found"), empty("There is no such page", "Check the address.", back)];
  return [heading(page.title), empty("This key cannot open this page", `Its role is ${me.role}.`, back)];
}
