// A conversation, streamed, with an image if the model takes one.

import { el, fill } from "../dom.js";
import { field, numberInput, numberOf } from "../parts/fields.js";
import { outputArea } from "./bench.js";
import { events } from "./events.js";
import { dataUrl, imageInput, shownUrl, upright } from "./media.js";

// By signed-in key and then by model, so that one outlives a look at another page, and not its key's sign-out.
const CONVERSATIONS = new WeakMap();

export function generateForm(model, signal, me) {
  const kept = CONVERSATIONS.get(me) ?? CONVERSATIONS.set(me, new Map()).get(me);
  const message = el("textarea", { rows: 4, required: true, placeholder: "Why is the sky blue?", onkeydown });
  const image = imageInput();
  const room = Math.ceil((model.max_model_len ?? Infinity) / 4);
  const most = numberInput("max_tokens", Math.min(128, room), { min: 1, step: 1 });
  const temperature = numberInput("temperature", 0.7, { min: 0, max: 2 });
  const pace = numberInput("token_budget_ms", null, { min: 0.001, placeholder: "None" });
  const output = outputArea("The conversation appears here.");
  const restart = el("button.small", { type: "button", onclick: () => begin() }, "New conversation");
  let { messages, turns, draft = "" } = kept.get(model.id) ?? {};
  let stopAnswer;

  function begin() {
    stopAnswer?.();
    [messages, turns] = [[], el("div.turns", { tabindex: 0, role: "log", "aria-label": "Conversation" })];
    fill(output);
  }

  async function run(send, { stop }) {
    stopAnswer = stop;
    const [said, [file], history, shown] = [message.value, image.files, messages, turns];
    const picture = file && { type: "image_url", image_url: { url: await dataUrl(file) } };
    const asked = { role: "user", content: picture ? [picture, { type: "text", text: said }] : said };
    const response = await send("/v1/chat/completions", {
      json: {
        model: model.id, messages: [...history, asked], stream: true, stream_options: { include_usage: true },
        max_tokens: numberOf(most), temperature: numberOf(temperature), token_budget_ms: numberOf(pace),
      },
    });
    // Only now, so that a message which was refused can be sent again as it is.
    const [answer, bubble] = [{ role: "assistant", content: "" }, el("div.turn.assistant")];
    history.push(asked, answer);
    if (message.value.startsWith(said)) message.value = message.value.slice(said.length); // more may have been typed
    if (image.files[0] === file) image.value = "";
    const seen = file && el("img", { src: shownUrl(await upright(file), signal), alt: file.name });
    shown.append(el("div.turn.user", seen, said), bubble);
    if (shown === turns && !output.contains(shown)) fill(output, shown, el("div", restart));
    let usage, reason;
    for await (const event of events(response)) {
      bubble.textContent = answer.content += event.choices[0]?.delta.content ?? "";
      shown.scrollTop = shown.scrollHeight;
      [usage, reason] = [event.usage ?? usage, event.choices[0]?.finish_reason ?? reason];
    }
    return [
      ["Tokens", usage && `${usage.prompt_tokens} in, ${usage.completion_tokens} out`],
      ["Ended", reason === "length" ? "At the most tokens" : null],
    ];
  }

  if (messages?.length) fill(output, turns, el("div", restart));
  else begin();
  message.value = draft;
  signal.addEventListener("abort", () => kept.set(model.id, { messages, turns, draft: message.value }));
  const fields = [
    field("Message", message, "Enter sends it, and Shift+Enter starts a line. The budget is for the first token."),
    field("Image", image, "Optional, for a model that sees."),
    el("div.pairs.thirds",
      field("Most tokens", most), field("Temperature", temperature), field("Pace (ms)", pace)),
  ];
  return { fields, output, verb: "Send", run };
}

function onkeydown(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.stopPropagation();
  event.target.form.requestSubmit();
}
