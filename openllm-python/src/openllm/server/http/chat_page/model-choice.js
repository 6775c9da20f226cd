// The model's name in the top bar, which becomes a list if the server has adapters.

import { element } from "./dom.js";
import { stored } from "./storage.js";

const label = document.querySelector("#model-name");
const list = document.querySelector("#adapter");
const savedAdapter = stored("localStorage", "adapter");

list.addEventListener("change", () => savedAdapter.write(list.value));

export function showModel({ model, adapters }) {
  const name = model.split("/").findLast(Boolean);
  document.title = `${name} · OpenLLM`;
  label.textContent = name;
  label.title = model;
  const options = adapters.map((adapter) => new Option(adapter, adapter, false, adapter === savedAdapter.read()));
  list.replaceChildren(new Option(name, ""), element("optgroup", { label: "Adapters" }, options));
  list.hidden = adapters.length === 0;
  label.hidden = !list.hidden;
}

/** Empty for the base model. */
export function chosenAdapter() {
  return list.value;
}
