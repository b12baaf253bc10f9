// The row of choices above a report or a list. Each is kept in the address.

import { list } from "../api.js";
import { el } from "../dom.js";
import { amend, link } from "../place.js";
import { field, offer, select } from "./fields.js";
import { poll } from "./live.js";

const NAMES_EVERY_MS = 15_000;

export const TITLES = { model: "Model", tenant: "Tenant", node: "Node", key: "Key" };

export const RANGES = [
  ["15m", "Last 15 minutes"], ["1h", "Last hour"], ["6h", "Last 6 hours"],
  ["24h", "Last 24 hours"], ["7d", "Last 7 days"], ["30d", "Last 30 days"],
];

export function filter(title, name, options, query, changed, otherwise = "") {
  const onchange = (event) => {
    amend(query, { [name]: event.target.value, after: null });
    changed();
  };
  const chosen = query[name] ?? otherwise;
  const linked = options.some(([value]) => value === chosen) ? [] : [[chosen, chosen]];
  return field(title, select(name, [...options, ...linked], chosen, { onchange }));
}

/** One filter for each of `names`. `load` gives rows with the values that there are, each maybe with its `_name`. */
export function nameFilters(signal, load, names, query, changed) {
  const all = (name) => ["", `All ${name}s`];
  const made = names.map((name) => filter(TITLES[name], name, [all(name)], query, changed));
  poll(signal, load, ({ data: rows }) => rows && names.forEach((name, index) => { // the page's own load shows errors
    const words = new Map([[query[name], query[name]], ...rows.map((row) => [row[name], nameIn(row, name)])]);
    const options = [...words].filter(([value]) => value).sort(([, a], [, b]) => a.localeCompare(b));
    offer(made[index].querySelector("select"), [all(name), ...options]);
  }), NAMES_EVERY_MS);
  return made;
}

/** The same, with the values that the sums at `route` have. */
export const sumFilters = (signal, route, names, query, changed) =>
  nameFilters(signal, () => list(route, { by: names.join() }), names, query, changed);

const nameIn = (row, name) => (row[`${name}_name`] ? `${row[`${name}_name`]} (${row[name]})` : row[name]);

/** The links under one page of a list that is read newest first. */
export const pager = (page, filters, { data, has_more: hasMore }) => el("div.actions.end",
  filters.after && el("a", { href: link(page, { ...filters, after: null }) }, "← Newest"),
  hasMore && el("a", { href: link(page, { ...filters, after: data.at(-1).id }) }, "Older →"));
