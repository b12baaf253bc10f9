// Keys: an admin makes, changes and revokes them, and any other key sees its own terms.

import { change, get, list, namesAt, path, serverNow } from "../api.js";
import { el } from "../dom.js";
import { count, date, ms } from "../format.js";
import { confirmDialog } from "../parts/dialogs.js";
import { filter, nameFilters } from "../parts/filters.js";
import { live } from "../parts/live.js";
import { badge, card, empty, facts, heading } from "../parts/notices.js";
import { checkedName, figureColumn, rowButton, table, titled } from "../parts/table.js";
import { link } from "../place.js";
import { isAdmin } from "../roles.js";
import { SPEND_PERIODS, keyDialog } from "./key_dialog.js";

export function keysPage(me, query, signal) {
  if (!isAdmin(me)) {
    const about = "Only an admin can make keys, or change their terms.";
    return [heading("Keys", about), live(signal, () => get("/v1/key"), drawOwn)];
  }
  async function load() {
    const [all, models] = await Promise.all([
      list("/v1/admin/keys", { tenant: query.tenant }), namesAt("/v1/admin/models"),
    ]);
    const keys = all.map((key) => ({ ...key, ending: ending(key) })); // which changes with the time alone
    return { keys: keys.filter((key) => query.show !== "active" || !key.ending), models };
  }
  const region = live(signal, load, (found) => drawAll(found, me, region.refresh));
  const tenants = async () => (await namesAt("/v1/admin/tenants")).map((tenant) => ({ tenant }));
  const make = el("button.primary", { onclick: () => keyDialog(null, region.refresh) }, "Make a key");
  return [
    heading("Keys", "Each belongs to a tenant, and has a role and limits.", make),
    el("div.filters",
      nameFilters(signal, tenants, ["tenant"], query, region.reload),
      filter("Show", "show", [["", "All keys"], ["active", "Active"]], query, region.reload)),
    region,
  ];
}

const ending = (key) => (key.revoked ? "Revoked" : key.expires !== null && key.expires <= serverNow() && "Expired");

function limits(key, models) {
  return [
    key.models && ["Models: ", key.models.map((name, index) => [index > 0 && ", ", checkedName(name, models)])],
    key.networks && `From ${key.networks.join(", ")}`,
    key.budget_ms && `Default budget ${ms(key.budget_ms)}`,
    key.requests_per_minute && `${count(key.requests_per_minute)} requests a minute`,
    key.tokens_per_minute && `${count(key.tokens_per_minute)} tokens a minute`,
    key.spend_cap !== null && `Cap of ${count(key.spend_cap)} ${SPEND_PERIODS[key.spend_period]}`,
    key.expires && `Until ${date(key.expires)}`,
  ].filter(Boolean).map((each) => el("div", each));
}

const terms = (key, models) => (limits(key).length ? limits(key, models) : el("span.muted", "None"));

function drawOwn(key) {
  return card("This key", el("a", { href: link("usage", { key: key.id }) }, "Its usage"), facts([
    ["Name", key.name],
    ["Id", el("code", key.id)],
    ["Tenant", key.tenant],
    ["Role", key.role],
    [`Spent ${key.spend_period === "total" ? "in total" : `this ${key.spend_period}`}`, count(key.spent)],
    ["Limits", terms(key)],
  ]));
}

function drawAll({ keys, models }, me, changed) {
  if (!keys.length) return empty("No keys here", "Make one for each team or robot, so that each has its own limits.");
  const buttons = (key) => !key.revoked && [
    rowButton("Edit", key.name ?? key.id, () => keyDialog(key, changed)),
    rowButton("Revoke", key.name ?? key.id, () => revoke(key, me, changed)),
  ];
  const named = (key) => titled(key.name ?? "Unnamed", el("a.mono", { href: link("usage", { key: key.id }) }, key.id));
  return el("div.card", table("Keys", [
    { name: "Key", kind: "wide", cell: named },
    { name: "Tenant", cell: (key) => [key.tenant, el("small", key.role)] },
    { name: "State", cell: (key) => (key.ending ? badge("quiet", key.ending) : badge("good", "Active")) },
    figureColumn("Spent", "spent", count),
    { name: "Limits", kind: "full", cell: (key) => terms(key, models) },
    { kind: "buttons", cell: buttons },
  ], keys.toReversed()));
}

function revoke(key, me, changed) {
  confirmDialog({
    verb: "Revoke",
    name: key.name ?? key.id,
    content: el("p", `This key of ${key.tenant} stops working at once, and for good. Its usage stays.`,
      key.id === me.id && el("strong", " You are signed in with it.")),
    act: () => change("DELETE", path`/v1/admin/keys/${key.id}`),
    done: `Revoked ${key.name ?? key.id}.`,
    changed,
  });
}
