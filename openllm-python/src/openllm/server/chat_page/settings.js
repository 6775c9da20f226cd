// The adapter choice and the settings drawer. Only what the user has set is sent.

import { stored } from "./storage.js";

const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");
const adapterChoice = document.querySelector("#adapter");
const fields = [...form.querySelectorAll("[name]")];
const savedFields = stored("localStorage", "settings");
const savedAdapter = stored("localStorage", "adapter");

const saved = savedFields.read();
for (const field of fields) field.value = saved?.[field.name] ?? "";

form.addEventListener("input", () => savedFields.write(Object.fromEntries(new FormData(form))));
form.addEventListener("reset", () => savedFields.write({}));
adapterChoice.addEventListener("change", () => savedAdapter.write(adapterChoice.value));
document.querySelector("#open-settings").addEventListener("click", () => dialog.showModal());

export function offerChoices({ adapters, defaults }) {
  const options = adapters.map((name) => new Option(name, name, false, name === savedAdapter.read()));
  adapterChoice.replaceChildren(new Option("No adapter", ""), ...options);
  adapterChoice.hidden = adapters.length === 0;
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
  return { system, adapter: adapterChoice.value, sampling };
}
