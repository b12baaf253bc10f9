// A table, whose rows become small cards on a narrow screen.

import { el } from "../dom.js";

/** A column is `{ name, cell, kind }`, where `kind` is a class: number, wide or buttons. A false one is left out. */
export function table(name, allColumns, rows) {
  const columns = allColumns.filter(Boolean);
  const head = (column) =>
    el("th", { scope: "col", class: column.kind }, column.name ?? el("span.unseen", "Actions"));
  const cell = (column, row) => el("td", { class: column.kind, "data-name": column.name }, column.cell(row));
  return el("div.scrolls",
    el("table.rows", { "aria-label": name },
      el("thead", el("tr", columns.map(head))),
      el("tbody", rows.map((row) => el("tr", columns.map((column) => cell(column, row)))))));
}

export const figureColumn = (name, key, write) => ({ name, kind: "number", cell: (row) => write(row[key]) });

export const titled = (title, below) => [el("strong", title), below && el("small", below)];

export const rowButton = (verb, name, onclick) =>
  el("button.small", { onclick, "aria-label": `${verb} ${name}` }, verb);

/** A bar for a part of 1, and beside it the words for that. */
export const meter = (part, words, tone = "accent") =>
  el(`span.meter.${tone}`,
    el("span.track", el("span", { style: { width: `${Math.min(Math.max(part, 0), 1) * 100}%` } })), el("span", words));

/** Of a name in a row that nothing has: a slip, or something that is yet to be added. */
export const checkedName = (name, known) =>
  (!known || known.includes(name) ? name : el("span.absent", `${name} (does not exist)`));
