// The form that makes a key, or changes its terms.

import { ApiError, change, namesAt, path, serverNow } from "../api.js";
import { el, fill } from "../dom.js";
import { date } from "../format.js";
import { formDialog, secretDialog } from "../parts/dialogs.js";
import {
  checkbox, checkedIn, field, listOf, numberInput, numberOf, select, textInput, textOf, withAbsent,
} from "../parts/fields.js";
import { toast } from "../parts/notices.js";

export const SPEND_PERIODS = { total: "in total", month: "a month", day: "a day" };

const ROLES = [
  ["caller", "Caller: infers, and sees its tenant's records"],
  ["owner", "Owner: also decides what its tenant retains"],
  ["monitor", "Monitor: only reads, but for every tenant"],
  ["admin", "Admin: does everything"],
];
const EXPIRIES = [
  ["", "Never"], ["1d", "In 24 hours"], ["30d", "In 30 days"], ["90d", "In 90 days"], ["365d", "In a year"],
  ["day", "At the end of a day"],
];

/** `old` is the row of the key to change, or null. */
export function keyDialog(old, changed) {
  const content = el("div.stack", fields(old));
  const before = termsOf(content);
  formDialog({
    title: old ? `Edit ${old.name ?? old.id}` : "Make a key",
    content,
    verb: old ? "Save" : "Make the key",
    async act(form) {
      // Only what was edited is sent, so that another admin's change to the rest stands.
      const edited = Object.fromEntries(Object.entries(termsOf(content)).filter(([name, value]) =>
        JSON.stringify(value) !== JSON.stringify(before[name])));
      if (typeof edited.expires === "number" && edited.expires <= serverNow()) {
        throw new ApiError("that day has passed; to end a key now, revoke it", { param: "last_day" });
      }
      if (old) {
        await change("PATCH", path`/v1/admin/keys/${old.id}`, edited);
        toast("Saved the key's terms.");
      } else {
        const made = await change("POST", "/v1/admin/keys", { tenant: form.tenant.value.trim(), ...edited });
        secretDialog(`A new key for ${made.tenant}`, "Key", made.key);
      }
      changed();
    },
  });
}

function fields(old) {
  const whole = (name, min) => numberInput(name, old?.[name], { min, step: 1, placeholder: "No limit" });
  return [
    !old && tenantField(),
    field("Name", textInput("name", old?.name), "What the key is for."),
    field("Role", select("role", ROLES, old?.role ?? "caller")),
    el("details", { open: Boolean(old) }, el("summary", "Limits"), el("div.stack",
      modelBoxes(old?.models ?? []),
      el("div.pairs",
        field("Networks", textInput("networks", old?.networks?.join(", "), { placeholder: "Like 10.2.0.0/16" })),
        field("Default budget (ms)", numberInput("budget_ms", old?.budget_ms, { min: 0, placeholder: "Best effort" })),
        field("Requests a minute", whole("requests_per_minute", 1)),
        field("Tokens a minute", whole("tokens_per_minute", 1)),
        field("Spending cap", whole("spend_cap", 0)),
        field("The cap counts", select("spend_period", Object.entries(SPEND_PERIODS), old?.spend_period ?? "total")),
        expiryFields(old?.expires)))),
  ];
}

function tenantField() {
  const known = el("datalist", { id: "tenants" });
  const input = textInput("tenant", null, { required: true, list: known.id });
  const made = field("Tenant", input, "Choose one, or type a new name.");
  namesAt("/v1/admin/tenants").then((names) => {
    fill(known, names.map((value) => el("option", { value })));
    (input.oninput = () => {
      const isNew = textOf(input) && !names.includes(textOf(input));
      fill(made.querySelector("small"), isNew
        ? el("span.absent", "No tenant has this name, so one is made.") : "Choose one, or type a new name.");
    })();
  }, () => {});
  return [made, known];
}

function modelBoxes(chosen) {
  const boxes = el("fieldset");
  const draw = (options, checked) => fill(boxes, el("legend", "Models"),
    options.map(([name, words]) => checkbox("models", name, words, checked.includes(name))),
    el("small", "With none ticked it may use all, and those that are added later."));
  namesAt("/v1/admin/models").then((names) => draw(withAbsent(names, chosen), checkedIn(boxes, "models")), () => {});
  return draw(withAbsent(chosen, []), chosen);
}

function expiryFields(old) {
  const input = el("input", { name: "last_day", type: "date", required: true, disabled: true, max: "2999-12-30" });
  const day = Object.assign(field("Last day", input, "In this browser's time zone."), { hidden: true });
  const onchange = (event) => (day.hidden = input.disabled = event.target.value !== "day");
  const options = old == null ? EXPIRIES : [["kept", date(old)], ...EXPIRIES];
  return [field("Expires", select("expires", options, options[0][0], { onchange })), day];
}

function termsOf(content) {
  const control = (name) => content.querySelector(`[name=${name}]`);
  const read = (how, ...names) => names.map((name) => [name, how(control(name))]);
  const some = (names) => (names.length ? names : null);
  const expires = textOf(control("expires"));
  return Object.fromEntries([
    ...read(textOf, "name", "role", "spend_period"),
    ...read(numberOf, "budget_ms", "requests_per_minute", "tokens_per_minute", "spend_cap"),
    ["networks", some(listOf(control("networks")))],
    ["models", some(checkedIn(content, "models").sort())],
    ["expires", expires === "day" ? new Date(`${control("last_day").value}T23:59:59`) / 1000 : expires],
  ]);
}
