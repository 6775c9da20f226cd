// The server's chat models, and the choice among them in the top bar.

import { defaultsOf, listModels } from "./api.js";
import { element, patchChildren, showText } from "./dom.js";
import { isAskingForKey } from "./key.js";
import { showDefaults } from "./settings.js";
import { LASTING, stored, TAB } from "./storage.js";

const PATIENCE_MS = 5000;

const NO_MODEL = "This server has no model that chats. Download one with “openllm pull”, then connect again.";
const STATES = { stored: "Loads with your next message", waiting: "Waiting for room…", loading: "Loading…" };

const label = document.querySelector("#model-name");
const list = document.querySelector("#model");
const stateLabel = document.querySelector("#model-state");
const choiceOfTab = stored(TAB, "model");
/** What a new tab begins with. It has its name from when only adapters could be chosen. */
const lastChoice = stored(LASTING, "adapter");

/** Promises, by a model's id. */
const defaults = new Map();
const listeners = [];
let models = [];
let choice = choiceOfTab.read() ?? lastChoice.read();

list.addEventListener("change", () => {
  chooseModel(list.value);
  lastChoice.write(choice);
});
// Other clients load and unload models too.
window.addEventListener("focus", () => models.length && refreshModels());

/** Asks for the API key if need be, and throws what went wrong. It calls `onSilence` if the server is slow. */
export async function loadModels(onSilence) {
  const timer = setTimeout(() => isAskingForKey() || onSilence(), PATIENCE_MS);
  defaults.clear();
  show(await listModels({ mayAskForKey: true }).finally(() => clearTimeout(timer)));
  if (!models.length) throw new Error(NO_MODEL);
}

/** Resolves to whether the server answered. A refusal is an answer, but a proxy's 502 is none. */
export async function refreshModels() {
  try {
    show(await listModels({ signal: AbortSignal.timeout(PATIENCE_MS) }));
    return true;
  } catch (error) {
    return error.status < 500;
  }
}

export function findModel(name) {
  return models.find((model) => model.name === name);
}

export function hasSeeingModel() {
  return models.some(({ imageCaps }) => imageCaps);
}

/** The listener hears when the list or the choice may have changed. */
export function watchModels(listener) {
  listeners.push(listener);
}

export function chosenModel() {
  return choice ?? "";
}

export function chooseModel(name) {
  if (!findModel(name)) return;
  choice = name;
  choiceOfTab.write(name);
  show(models);
}

export function shortName(id) {
  return id.split("/").findLast(Boolean) ?? id;
}

function show(listed) {
  models = listed;
  const chosen = findModel(choice) ?? models.find(({ state }) => state === "loaded") ?? models[0];
  list.hidden = models.length < 2;
  label.hidden = !list.hidden || !chosen;
  showText(stateLabel, STATES[chosen?.state] ?? "");
  if (!chosen) return;
  // From now on it stays, whichever models are loaded.
  choice = chosen.name;
  patchChildren(list, element("select", {}, options()));
  list.value = choice;
  label.textContent = shortName(chosen.id);
  label.title = list.title = chosen.id;
  document.title = `${label.textContent} · OpenLLM`;
  showDefaultsOf(chosen);
  for (const listener of listeners) listener();
}

async function showDefaultsOf({ id, name, state }) {
  if (state === "loaded" && !defaults.has(id)) defaults.set(id, defaultsOf(id).catch(() => ({})));
  const values = await defaults.get(id);
  if (choice === name) showDefaults(values ?? {});
}

function options() {
  const isUnique = (id) => models.filter((other) => shortName(other.id) === shortName(id)).length === 1;
  const option = ({ id, name, imageCaps }) =>
    new Option(`${isUnique(id) ? shortName(id) : id}${imageCaps ? " (sees images)" : ""}`, name);
  return models.filter(({ parent }) => !parent).flatMap((base) => {
    const adapters = models.filter(({ parent }) => parent === base.id).map(option);
    const group = element("optgroup", { label: `Adapters of ${shortName(base.id)}` }, adapters);
    return adapters.length ? [option(base), group] : option(base);
  });
}
