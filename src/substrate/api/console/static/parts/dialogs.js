// Modal dialogs: a form that changes something, and a secret that is shown once.

import { el, fill } from "../dom.js";
import { sentence } from "../format.js";
import { field } from "./fields.js";
import { failure, toast } from "./notices.js";

/** `act` gets the form's controls by name. The dialog closes when that succeeds, and else shows why not. */
export function formDialog({ title, content, verb, act, danger = false, waiting, otherwise = "Cancel" }) {
  const problem = el("div");
  const submit = el(danger ? "button.danger" : "button.primary", verb);
  const cancel = el("button", { type: "button", autofocus: danger, onclick: () => dialog.close() }, otherwise);
  const form = el("form.stack", { onsubmit }, content, problem, el("div.actions.end", cancel, submit));
  const dialog = open(title, form);

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    cancel.textContent = "Close"; // which does not take the change back
    fill(problem, waiting && el("p.waiting", { role: "status" }, waiting));
    try {
      await act(form.elements);
      dialog.close();
    } catch (error) {
      if (!dialog.open) return toast(`${title}: ${sentence(error.message)}`, "bad");
      submit.disabled = false;
      cancel.textContent = otherwise;
      const atFault = form.querySelector(`[name="${CSS.escape(error.param ?? "")}"]`) ?? submit;
      fill(problem, failure({ message: withLabel(error, atFault) }, "That did not work"));
      atFault.closest("details")?.setAttribute("open", "");
      atFault.focus();
      problem.scrollIntoView({ block: "nearest" });
    }
  }
  return dialog;
}

/** The server names a field as its API does. */
function withLabel({ message, param }, control) {
  const label = (control.closest("fieldset")?.querySelector("legend") ?? control.labels[0])?.textContent;
  return label && message.startsWith(param) && /^[ :[]/.test(message.slice(param.length))
    ? label + message.slice(param.length) : message;
}

/** Asks before something is taken away, and then says that it is `done`. */
export const confirmDialog = ({ verb, name, content, act, done, changed }) => formDialog({
  title: `${verb} ${name}?`,
  content,
  verb,
  danger: true,
  async act() {
    await act();
    toast(done);
    changed();
  },
});

/** One that only shows something. `build` takes a signal that ends when it is closed. */
export function viewDialog(title, build) {
  const closed = new AbortController();
  const close = el("div.actions.end", el("button", { onclick: () => dialog.close() }, "Close"));
  const dialog = open(title, el("div.stack", build(closed.signal), close));
  dialog.classList.add("broad");
  dialog.addEventListener("close", () => closed.abort());
}

/** Only its button closes it, since the secret cannot be had again. */
export function secretDialog(title, name, secret) {
  const input = el("input.mono", { readonly: true, value: secret, onfocus: () => input.select() });
  async function onclick(event) {
    input.select();
    // A page that is served without TLS has no `navigator.clipboard`.
    const copied = await navigator.clipboard?.writeText(secret).then(() => true, () => false);
    event.target.textContent = copied || document.execCommand("copy") ? "Copied" : "Copy it by hand";
  }
  const dialog = open(title, el("div.stack",
    field(name, input, "Copy it now. It is never shown again."),
    el("div.actions.end",
      el("button", { onclick }, "Copy"), el("button.primary", { onclick: () => dialog.close() }, "Done"))));
  dialog.setAttribute("closedby", "none");
  dialog.oncancel = (event) => event.preventDefault(); // for a browser that does not know `closedby`
}

function open(title, content) {
  const dialog = el("dialog", { "aria-label": title, onclose: () => dialog.remove() }, el("h2", title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
