// The button that copies a reply or a block of code.

import { element } from "./dom.js";

const FEEDBACK_MS = 1500;

export function copyButton(readText) {
  const button = element("button", { type: "button", class: "quiet copy", "aria-live": "polite" }, ["Copy"]);
  button.addEventListener("click", async () => {
    button.textContent = (await copy(readText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
  });
  return button;
}

async function copy(text) {
  if (!navigator.clipboard) return copyBySelection(text);
  return navigator.clipboard.writeText(text).then(() => true, () => false);
}

/** Plain HTTP to another machine, as from a phone, has no Clipboard API. */
function copyBySelection(text) {
  const focused = document.activeElement;
  const field = element("textarea", { class: "unseen", readonly: "" }, [text]);
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus();
  return isCopied;
}
