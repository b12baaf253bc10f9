// Labelled controls, and the reading of what was typed into them.

import { el, fill } from "../dom.js";

let made = 0;

export function field(name, control, hint) {
  control.id = `field-${++made}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return el("div.field",
    el("label", { for: control.id }, name), control, hint && el("small", { id: `${control.id}-hint` }, hint));
}

export const textInput = (name, value, more) =>
  el("input", { name, value, autocomplete: "off", spellcheck: "false", ...more });

export const numberInput = (name, value, more) => textInput(name, value, { type: "number", step: "any", ...more });

/** Of `[value, words]` pairs. */
export const select = (name, options, chosen, more) => el("select", { name, ...more }, optionsOf(options, chosen));

const optionsOf = (options, chosen) =>
  options.map(([value, words]) => el("option", { value, selected: value === (chosen ?? "") }, words));

/** Changes a select's options, and keeps its choice. One that is open stays so, unless they differ. */
export function offer(control, options) {
  const had = [...control.options].map(({ value, textContent }) => [value, textContent]);
  if (JSON.stringify(had) !== JSON.stringify(options)) fill(control, optionsOf(options, control.value));
}

/** A name that was set before its model or tenant was made, or that outlived it, stays among the choices. */
export const withAbsent = (names, chosen) => [
  ...names.map((name) => [name, name]),
  ...chosen.filter((name) => name && !names.includes(name)).map((name) => [name, `${name} (does not exist)`]),
];

/** The `first` options, and then the names that the promise gives. */
export function nameSelect(name, first, names, chosen, more) {
  const control = select(name, [...first, ...(chosen ? [[chosen, chosen]] : [])], chosen, more);
  names.then((found) => offer(control, [...first, ...withAbsent(found, [chosen])]), () => {});
  return control;
}

export const checkbox = (name, value, words, checked) =>
  el("label", el("input", { type: "checkbox", name, value, checked }), words);

export const checkedIn = (within, name) =>
  [...within.querySelectorAll(`input[name=${name}]:checked`)].map((box) => box.value);

/** Null for what was left empty. */
export const textOf = (control) => control.value.trim() || null;
export const numberOf = (control) => (control.value === "" ? null : Number(control.value));
export const listOf = (control, between = ",") =>
  control.value.split(between).map((each) => each.trim()).filter(Boolean);

export const withoutNulls = (object) =>
  Object.fromEntries(Object.entries(object).filter(([, value]) => value !== null));
