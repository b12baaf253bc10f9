// What was served and what it cost, as a table or a CSV file.

import { list, request, serverNow } from "../api.js";
import { el } from "../dom.js";
import { count, percent, sentence } from "../format.js";
import { RANGES, TITLES, filter, sumFilters } from "../parts/filters.js";
import { live } from "../parts/live.js";
import { empty, heading, tile, toast } from "../parts/notices.js";
import { figureColumn, meter, table, titled } from "../parts/table.js";
import { seesAllTenants } from "../roles.js";

const MOST_ROWS = 500;
const FIGURES = {
  requests: "Requests", input_tokens: "Input tokens", cached_tokens: "Cached tokens", output_tokens: "Output tokens",
  cost: "Cost",
};
const PERIODS = [["", "One sum"], ["hour", "Each hour"], ["day", "Each day"], ["month", "Each month"]];
const PERIOD_LENGTHS = { hour: 16, day: 10, month: 7 }; // of an ISO 8601 time
const CALENDAR = [["today", "Today (UTC)"], ["month", "This month (UTC)"], ["last-month", "Last month (UTC)"]];
const BYTE_ORDER_MARK = "\ufeff"; // without which Excel does not read UTF-8

/** In UTC, as the meter's periods and the spending caps are. */
function timesOf(since) {
  const now = new Date(serverNow() * 1000);
  const start = (months, day = 1) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + months, day) / 1000;
  if (since === "today") return { since: start(0, now.getUTCDate()) };
  if (since === "month") return { since: start(0) };
  return since === "last-month" ? { since: start(-1), until: start(0) } : { since };
}

const iso = (seconds, length) => new Date(seconds * 1000).toISOString().slice(0, length).replace("T", " ");

/** The first hour that the sums have, for a time like 7d. The meter counts an hour whole. */
function firstHour(since) {
  const [, number, unit] = /^(\d{1,5})([hd])$/.exec(since) ?? [];
  return unit ? Math.floor((serverNow() - number * { h: 3600, d: 86400 }[unit]) / 3600) * 3600 : null;
}

export function usagePage(me, query, signal) {
  const names = seesAllTenants(me) ? ["tenant", "model", "key"] : ["model", "key"];
  const groupings = [...names, "node"].map((name) => [name, TITLES[name]]);
  if (seesAllTenants(me)) groupings.unshift(["tenant,model", "Tenant, model"]);
  const asked = () => ({ ...query, ...timesOf(query.since), by: query.by ?? groupings[0][0] });
  const load = async (wanted = asked()) =>
    ({ wanted, rows: await list("/v1/usage", wanted), from: firstHour(wanted.since), now: iso(serverNow(), 13) });
  const region = live(signal, load, draw);
  return [
    heading("Usage", "The tokens that were served. A refusal or a miss costs nothing.",
      el("button", { onclick: () => download(asked()) }, "Download CSV")),
    el("div.filters",
      filter("Time", "since", [["", "All time"], ...CALENDAR, ...RANGES.slice(3)], query, region.reload),
      sumFilters(signal, "/v1/usage", names, query, region.reload),
      filter("Group by", "by", groupings, query, region.reload, groupings[0][0]),
      filter("Period", "period", PERIODS, query, region.reload)),
    region,
  ];
}

function draw({ wanted, rows, from, now }) {
  if (!rows.length) return empty("No usage here", "It appears when a request is answered. Try fewer filters.");
  const sum = (name) => rows.reduce((total, row) => total + row[name], 0);
  const tokens = (row) => row.input_tokens + row.output_tokens;
  const all = sum("input_tokens") + sum("output_tokens") || 1;
  function when({ period }) {
    const name = iso(period, PERIOD_LENGTHS[wanted.period]);
    const part = from > period ? `Only from ${iso(from, 16)}` : now.startsWith(name.slice(0, 13)) && "So far";
    return [name, part && el("small", part)];
  }
  const named = (row, name) =>
    (name === "key" && row.key_name ? titled(row.key_name, el("code", row.key)) : titled(row[name]));
  const groups = ["tenant", "model", "key", "node"].filter((name) => name in rows[0]);
  const sorted = rows.toSorted((a, b) => (b.period ?? 0) - (a.period ?? 0) || tokens(b) - tokens(a));
  return [
    el("div.tiles", Object.entries(FIGURES).map(([name, title]) => tile(title, count(sum(name))))),
    el("div.card.dense", table("Usage", [
      wanted.period && { name: "Period (UTC)", kind: "unbroken", cell: when },
      ...groups.map((name) => ({ name: TITLES[name], cell: (row) => named(row, name) })),
      ...Object.entries(FIGURES).map(([name, title]) => figureColumn(title, name, count)),
      { name: "Share of tokens", kind: "full", cell: (row) => meter(tokens(row) / all, percent(tokens(row) / all)) },
    ], sorted.slice(0, MOST_ROWS))),
    rows.length > MOST_ROWS && el("p.muted", `These are ${MOST_ROWS} of ${count(rows.length)} rows. The CSV has all.`),
  ];
}

async function download(wanted) {
  try {
    const response = await request("GET", "/v1/usage", { query: { ...wanted, format: "csv" } });
    const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, await response.blob()], { type: "text/csv" }));
    el("a", { href, download: "usage.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    toast(sentence(error.message), "bad");
  }
}
