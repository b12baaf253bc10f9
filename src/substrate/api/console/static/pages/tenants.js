// Tenants: each one's share of the server, and deleting one.

import { ApiError, change, list, namesAt, path, serverNow } from "../api.js";
import { el, fill } from "../dom.js";
import { count, decimal, duration, percent } from "../format.js";
import { confirmDialog, formDialog } from "../parts/dialogs.js";
import { checkbox, checkedIn, field, listOf, numberInput, numberOf, textInput, withAbsent } from "../parts/fields.js";
import { live } from "../parts/live.js";
import { heading, toast } from "../parts/notices.js";
import { figureColumn, meter, rowButton, table } from "../parts/table.js";
import { link } from "../place.js";
import { regionsOfGrid } from "./nodes.js";

const BUILT_IN = "admin";

async function load() {
  const [tenants, keys] = await Promise.all([list("/v1/admin/tenants"), list("/v1/admin/keys")]);
  const active = keys.filter((key) => !key.revoked && (key.expires ?? Infinity) > serverNow());
  return tenants.map((row) => ({ ...row, keys: active.filter((key) => key.tenant === row.name).length }));
}

export function tenantsPage(me, query, signal) {
  const region = live(signal, load, (rows) => draw(rows, me, region.refresh));
  const add = el("button.primary", { onclick: () => edit(null, region.refresh) }, "Add a tenant");
  return [heading("Tenants", "Who shares the server, and in what parts.", add), region];
}

function draw(rows, me, changed) {
  const terms = (row) => [
    row.certificates.length > 0 && `Certificates: ${row.certificates.join(", ")}`,
    row.regions.length > 0 && `Regions: ${row.regions.join(", ")}`,
    row.keep_for && `Retains content for ${duration(row.keep_for)}`,
  ].filter(Boolean).map((each) => el("div", each));
  const keys = (row) => [
    el("a", { href: link("keys", { tenant: row.name, show: "active" }) }, count(row.keys)),
    row.name === BUILT_IN && el("small", "and the admin key"),
  ];
  const buttons = (row) => [
    rowButton("Edit", row.name, () => edit(row, changed)),
    row.name !== BUILT_IN && rowButton("Delete", row.name, () => remove(row.name, me, changed)),
  ];
  const reserved = rows.reduce((sum, row) => sum + row.reserved, 0);
  return [
    el("div.card", table("Tenants", [
      { name: "Tenant", kind: "wide", cell: (row) => el("strong.spaced", row.name) },
      { name: "Active keys", kind: "number", cell: keys },
      figureColumn("Weight", "weight", decimal),
      { name: "Reserved", cell: (row) => meter(row.reserved, percent(row.reserved)) },
      rows.some((row) => terms(row).length) && { name: "Terms", kind: "full", cell: terms },
      { kind: "buttons", cell: buttons },
    ], rows)),
    el("p.muted", "A busy server is divided by weight, and nobody can book what another has reserved. ",
      `${percent(reserved)} is reserved, and 90% can be.`),
  ];
}

function edit(old, changed) {
  const regions = el("fieldset", { hidden: true });
  regionsOfGrid().then((known) => {
    const had = old?.regions ?? [];
    regions.hidden = !known.length;
    fill(regions, el("legend", "Regions"),
      withAbsent(known, had).map(([name, words]) => checkbox("regions", name, words, had.includes(name))),
      el("small", "With none ticked, each request stays in the region where it came in."));
  }, () => {});
  const certificates = field("Client certificates", textInput("certificates", old?.certificates.join(", ")),
    "Names, with commas. Its keys then work only with one of them.");
  certificates.hidden = location.protocol !== "https:" && !old?.certificates.length;
  const reserved = Number(((old?.reserved ?? 0) * 100).toPrecision(12));
  formDialog({
    title: old ? `Edit ${old.name}` : "Add a tenant",
    content: [
      !old && field("Name", textInput("tenant", null, { required: true, pattern: ".*\\S.*" })),
      el("div.pairs",
        field("Weight", numberInput("weight", old?.weight ?? 1, { required: true, min: 0.01, max: 1000 }),
          "Against the others' weights."),
        field("Reserved (%)", numberInput("reserved", reserved, { required: true, min: 0, max: 90 }),
          "Of device time and KV cache.")),
      certificates,
      regions,
    ],
    verb: old ? "Save" : "Add",
    async act(form) {
      const name = old?.name ?? form.tenant.value.trim();
      // The route makes or changes one, without a word of which.
      const exists = (await namesAt("/v1/admin/tenants")).includes(name);
      if (exists && !old) throw new ApiError("a tenant has this name already", { param: "tenant" });
      if (old && !exists) throw new ApiError("this tenant has been deleted meanwhile");
      await change("PATCH", path`/v1/admin/tenants/${name}`, {
        weight: numberOf(form.weight),
        reserved: numberOf(form.reserved) / 100,
        ...(form.certificates.value !== form.certificates.defaultValue && { certificates: listOf(form.certificates) }),
        ...(!regions.hidden && { regions: checkedIn(regions, "regions") }),
      });
      toast(`Saved ${name}.`);
      changed();
    },
  });
}

function remove(name, me, changed) {
  confirmDialog({
    verb: "Delete",
    name,
    content: [
      el("p", "Its keys are revoked for good, and the content that it retains is erased.",
        name === me.tenant && el("strong", " You are signed in with one of them.")),
      el("p", "Its usage and traces stay, so its name cannot be used again."),
    ],
    act: () => change("DELETE", path`/v1/admin/tenants/${name}`),
    done: `Deleted ${name}.`,
    changed,
  });
}
