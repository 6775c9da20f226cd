// The settings drawer. Only what the user has set is sent.

import { chosenAdapter } from "./model-choice.js";
import { stored } from "./storage.js";

const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const savedFields = stored("localStorage", "settings");

const saved = savedFields.read();
for (const field of fields) field.value = saved?.[field.name] ?? "";

form.addEventListener("input", () => savedFields.write(Object.fromEntries(new FormData(form))));
form.addEventListener("reset", () => savedFields.write({}));
document.querySelector("#open-settings").addEventListener("click", () => dialog.showModal());

export function showDefaults(defaults) {
  for (const field of fields) {
    if (typeof defaults[field.name] === "number") field.placeholder = defaults[field.name];
  }
}

/** If a value is out of range, this shows it to the user and returns null. */
export function readSettings() {
  if (!form.checkValidity()) {
    dialog.showModal();
    form.reportValidity();
    return null;
  }
  const given = fields.filter((field) => field.value.trim());
  const { system, ...sampling } = Object.fromEntries(
    given.map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]),
  );
  return { system, adapter: chosenAdapter(), sampling };
}
