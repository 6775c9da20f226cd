// The settings drawer. Only what the user has set is sent.

import { LASTING, stored } from "./storage.js";

const DECIMAL = /^(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const IN_THOUSANDS = /^[1-9]\d{0,2}([., '’]\d{3})+$/;

const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const savedFields = stored(LASTING, "settings");

for (const field of fields) {
  field.dataset.unset = field.placeholder ?? "";
  // Only this field is written, for another tab may have changed the others.
  field.addEventListener("input", () => {
    check(field);
    savedFields.write({ ...savedFields.read(), [field.name]: field.value });
  });
  field.addEventListener("change", () => {
    if (field.inputMode && field.value.trim() && field.validity.valid) field.value = valueOf(field);
  });
}
form.addEventListener("reset", () => {
  savedFields.erase();
  for (const field of fields) field.setCustomValidity("");
});
document.querySelector("#open-settings").addEventListener("click", () => dialog.showModal());
savedFields.watch(showSaved);
showSaved();

export function showDefaults(defaults) {
  for (const field of fields.filter((field) => field.inputMode)) {
    field.placeholder = typeof defaults[field.name] === "number" ? defaults[field.name] : field.dataset.unset;
  }
}

/** What the page calls this field of a request, if it has it. */
export function labelOf(name) {
  return fields.find((field) => field.name === name)?.labels[0].firstChild.data.trim();
}

/** If a value is out of range, this shows it to the user and returns null. */
export function readSettings() {
  if (!form.checkValidity()) {
    dialog.showModal();
    form.reportValidity();
    return null;
  }
  const given = fields.filter((field) => field.value.trim());
  const { system, ...sampling } = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
  return { system, sampling };
}

function showSaved() {
  const saved = savedFields.read();
  for (const field of fields) {
    field.value = saved?.[field.name] ?? "";
    check(field);
  }
}

/** Numbers are typed into text fields, because a field of the type "number" drops the comma of 0,2 without a word. */
function valueOf(field) {
  if (!field.inputMode) return field.value;
  const text = field.value.normalize("NFKC").trim();
  if (field.inputMode === "numeric" && IN_THOUSANDS.test(text)) return Number(text.replace(/\D/g, ""));
  return DECIMAL.test(text) ? Number(text.replace(",", ".")) : NaN;
}

function check(field) {
  if (!field.inputMode) return;
  const { min, max } = field.dataset;
  const [value, isWhole] = [valueOf(field), field.inputMode === "numeric"];
  const isValid = (isWhole ? Number.isSafeInteger : Number.isFinite)(value) && value >= min && !(value > max);
  const wanted = `Enter a ${isWhole ? "whole " : ""}number from ${min} ${max ? `to ${max}` : "up"}.`;
  field.setCustomValidity(isValid || !field.value.trim() ? "" : wanted);
}
