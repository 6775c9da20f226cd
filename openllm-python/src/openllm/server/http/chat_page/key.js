// The API key: asking for it, and keeping it for as long as the tab is open.

import { stored, TAB } from "./storage.js";

const dialog = document.querySelector("#key");
const field = dialog.querySelector("input");
const forgetButton = document.querySelector("#forget-key");
const savedKey = stored(TAB, "key");

let key = savedKey.read() ?? "";
forgetButton.hidden = !key;
forgetButton.addEventListener("click", () => {
  setKey("");
  location.reload();
});

/** Not Authorization, which a proxy in front may need for a login of its own. */
export function keyHeaders() {
  // A header is a string of bytes, and the server compares the key as UTF-8.
  return key ? { "X-API-Key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
}

export function isAskingForKey() {
  return dialog.open;
}

/** Resolves to whether the user gave one. */
export async function askForKey() {
  dialog.querySelector(".error").hidden = !key;
  dialog.returnValue = "";
  dialog.showModal();
  field.select();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const isGiven = dialog.returnValue === "given";
  setKey(isGiven ? field.value.trim() : "");
  return isGiven;
}

function setKey(value) {
  key = value;
  if (key) savedKey.write(key);
  else savedKey.erase();
  forgetButton.hidden = !key;
}
