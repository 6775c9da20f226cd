// The browser's storage. A browser may refuse it or run out of it. The page then says so, and works without.

import { showText } from "./dom.js";

/** Ends with the tab. */
export const TAB = "sessionStorage";
/** Lasts, and all tabs share it. */
export const LASTING = "localStorage";

/** A fifth of what browsers grant, so that one paste cannot crowd out everything else. */
const MAX_CHARACTERS = 1_000_000;

const TOO_LONG = "A message is too long to save, and a reload will lose it.";
const FULL = "The browser's storage is full, so your latest changes may be lost. Export and delete some conversations.";
const REFUSED = "This browser lets the page save nothing. Export a conversation to keep it.";

/** By key: why it is not saved, and how to try again. */
const unsaved = new Map();

/** Servers under different prefixes of one host share its storage. */
export function keyFor(format, name) {
  return `openllm:${format}:${location.pathname}:${name}`;
}

/** One small value, which is replaced whole. */
export function stored(area, name) {
  const key = keyFor("v1", name);
  return {
    read: () => read(area, key),
    write: (value) => save([area], key, value),
    erase: () => erase(key),
    /** The listener hears of changes by other tabs. A null key means that all was cleared. */
    watch: (listener) => window.addEventListener("storage", (event) => [key, null].includes(event.key) && listener()),
  };
}

export function keysIn(area) {
  return attempt(() => Object.keys(window[area])) ?? [];
}

export function read(area, key) {
  return attempt(() => JSON.parse(window[area].getItem(key)));
}

/** Move the value to the first area. If that has no room, the next holds it for the time being. */
export function save(areas, key, value) {
  const text = JSON.stringify(value);
  const isTooLong = text.length > MAX_CHARACTERS;
  const taker = isTooLong ? null : areas.find((area) => attempt(() => (window[area].setItem(key, text), true)));
  if (taker === areas[0]) return erase(key, { except: taker });
  const isRefused = !attempt(() => window[areas[0]]);
  const problem = isTooLong ? TOO_LONG : isRefused ? REFUSED : FULL;
  unsaved.set(key, { problem, retry: () => save(areas, key, value) });
  showProblems();
}

export function erase(key, { except } = {}) {
  for (const area of [TAB, LASTING]) {
    if (area !== except) attempt(() => window[area].removeItem(key));
  }
  if (unsaved.delete(key)) showProblems();
}

export function isUnsaved(key) {
  return unsaved.has(key);
}

/** For what is stored elsewhere. An empty problem says that all is saved. */
export function reportUnsaved(key, problem) {
  if (problem) unsaved.set(key, { problem });
  else unsaved.delete(key);
  showProblems();
}

/** For when room has been made. */
export function saveTheRest() {
  for (const { problem, retry } of [...unsaved.values()]) {
    if (problem === FULL) retry();
  }
}

function showProblems() {
  const problems = new Set([...unsaved.values()].map(({ problem }) => problem));
  showText(document.querySelector("#unsaved"), [...problems].join(" "));
}

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
