// What a token of each model costs.

import { change, list, path } from "../api.js";
import { el } from "../dom.js";
import { count } from "../format.js";
import { confirmDialog, formDialog } from "../parts/dialogs.js";
import { field, numberInput, numberOf } from "../parts/fields.js";
import { live } from "../parts/live.js";
import { empty, heading, toast } from "../parts/notices.js";
import { checkedName, rowButton, table, titled } from "../parts/table.js";

const PARTS = { input: "Input", cached_input: "Cached input", output: "Output" };

/** A row for each model, and for each price whose model is not there. */
async function load() {
  const [prices, models] = await Promise.all([list("/v1/admin/prices"), list("/v1/admin/models")]);
  const priceOf = (name) => prices.find(({ model }) => model === name);
  const known = models.map(({ name }) => name);
  const rows = [...new Set([...known, ...prices.map(({ model }) => model)])].sort().map((name) =>
    ({ name, own: priceOf(name), ofBase: priceOf(models.find((row) => row.name === name)?.base) }));
  return { rows, known };
}

export function pricesPage(me, query, signal) {
  const region = live(signal, load, (found) => draw(found, region.refresh));
  const about = "Of one token, in a unit that you choose. With billionths of a dollar, 150 is $0.15 for a million.";
  return [heading("Prices", about), region];
}

function draw({ rows, known }, changed) {
  if (!rows.length) return empty("No models yet", "Each model that is added can be given a price here.");
  const named = ({ name, own, ofBase }) =>
    titled(checkedName(name, known), !own && (ofBase ? `As its base, ${ofBase.model}` : "Free"));
  const figure = ({ own, ofBase }, part) => count((own ?? ofBase)?.[part] ?? (own ?? ofBase)?.input);
  const buttons = ({ name, own }) => [
    own && rowButton("Remove", `the price of ${name}`, () => remove(name, changed)),
    rowButton("Set", `the price of ${name}`, () => edit(name, own, changed)),
  ];
  return el("div.card", table("Prices", [
    { name: "Model", kind: "wide", cell: named },
    ...Object.entries(PARTS).map(([part, name]) => ({ name, kind: "number", cell: (row) => figure(row, part) })),
    { kind: "buttons", cell: buttons },
  ], rows));
}

function edit(name, old, changed) {
  const input = (part) => numberInput(part, old?.[part],
    { min: 0, max: 10 ** 7, step: 1, ...(part === "cached_input" ? { placeholder: "As input" } : { required: true }) });
  formDialog({
    title: `The price of ${name}`,
    content: [
      el("p.muted", "Whole numbers for one token. They hold for requests from now on."),
      el("div.pairs.thirds", Object.entries(PARTS).map(([part, title]) => field(title, input(part)))),
    ],
    verb: "Save",
    async act(form) {
      const price = Object.fromEntries(Object.keys(PARTS).map((part) => [part, numberOf(form[part])]));
      await change("PUT", path`/v1/admin/prices/${name}`, price);
      toast(`Saved the price of ${name}.`);
      changed();
    },
  });
}

function remove(name, changed) {
  confirmDialog({
    verb: "Remove",
    name: `the price of ${name}`,
    content: el("p", "An adapter then costs what its base does, and any other model nothing."),
    act: () => change("DELETE", path`/v1/admin/prices/${name}`),
    done: `Removed the price of ${name}.`,
    changed,
  });
}
