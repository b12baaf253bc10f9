// The form that adds a route to the Bridge, or changes one.

import { ApiError, change, list, namesAt, path } from "../api.js";
import { el } from "../dom.js";
import { formDialog, secretDialog } from "../parts/dialogs.js";
import { checkbox, field, nameSelect, select, textInput, textOf, withoutNulls } from "../parts/fields.js";
import { toast } from "../parts/notices.js";
import { OUTCOMES } from "../parts/outcomes.js";

// No tenant's name ends with a space, and an empty value would let the choice go unmade.
const EVERY_TENANT = "all ";

const isBroker = (url) => /^\s*mqtts?:/i.test(url);

/** `old` is the row of the route to change, or null. */
export function routeDialog(old, changed) {
  formDialog({
    title: old ? `Edit ${old.name}` : "Add a route",
    content: fields(old),
    verb: old ? "Save" : "Add",
    async act(form) {
      const name = old?.name ?? form.name.value.trim();
      // The route adds or replaces, without a word of which.
      const now = (await list("/v1/admin/routes")).find((route) => route.name === name);
      if (old && !now) throw new ApiError("this route has been removed meanwhile; add it again if you want it");
      if (now && !old) {
        throw new ApiError("a route has this name already; edit it, or choose another name", { param: "name" });
      }
      const { secret } = await change("PUT", path`/v1/admin/routes/${name}`, terms(form, now));
      if (secret) secretDialog(`The secret of ${name}`, "Signing secret", secret);
      else toast(`Saved ${name}.`);
      changed();
    },
  });
}

function fields(old) {
  const topic = el("div.pairs",
    field("Topic", textInput("topic", old?.topic, { placeholder: "line/{model}/{outcome}" })),
    field("MQTT version", select("mqtt_version", [["5", "5"], ["3.1.1", "3.1.1"]], old?.mqtt_version ?? "5")));
  topic.hidden = !isBroker(old?.url ?? "");
  const oninput = (event) => (topic.hidden = !isBroker(event.target.value));
  const chosen = old?.outcomes ?? ["answered"];
  const outcome = ([value, { word }]) => checkbox("outcome", value, word, chosen.includes(value));
  const tenants = [["", "Choose one"], [EVERY_TENANT, "Every tenant"]];
  return [
    !old && field("Name", textInput("name", null, { required: true, pattern: ".*\\S.*" })),
    field("URL", textInput("url", old?.url, { required: true, oninput }),
      "https:// or http:// for a webhook, and mqtts:// or mqtt:// for a broker."),
    topic,
    el("div.pairs",
      !old && field("Tenant", nameSelect("tenant", tenants, namesAt("/v1/admin/tenants"), "", { required: true })),
      field("Model", nameSelect("model", [["", "All models"]], namesAt("/v1/admin/models"), old?.model))),
    el("fieldset", el("legend", "Outcomes to send"),
      Object.entries(OUTCOMES).filter(([name]) => name !== "unreachable").map(outcome)),
  ];
}

function terms(form, old) {
  const outcomes = [...form.outcome].filter((box) => box.checked).map((box) => box.value);
  if (!outcomes.length) throw new ApiError("choose at least one outcome to send");
  const tenant = old ? old.tenant : form.tenant.value === EVERY_TENANT ? null : form.tenant.value;
  const url = form.url.value.trim();
  // The route is replaced whole, so what this form does not show is sent as it was.
  const ofBroker = isBroker(url) && { topic: textOf(form.topic), mqtt_version: form.mqtt_version.value };
  const optional = { model: textOf(form.model), outbox_bytes: old?.outbox_bytes ?? null, ...ofBroker };
  return { tenant, url, outcomes, ...withoutNulls(optional) };
}
