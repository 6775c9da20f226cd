// The line that offers to bring back what was just removed.

import { announce } from "./dom.js";

const bar = document.querySelector("#undo");
const [undoButton, dismissButton] = bar.querySelectorAll("button");
/** They are undone from the last to the first. */
const offers = [];

undoButton.addEventListener("click", () => {
  offers.pop().undo();
  show();
});
dismissButton.addEventListener("click", () => {
  offers.length = 0;
  show();
});

export function offerUndo(message, undo) {
  offers.push({ message, undo });
  show();
  announce(message);
}

function show() {
  if (offers.length) bar.querySelector("span").textContent = offers.at(-1).message;
  else document.querySelector("#scroller").focus();
  bar.hidden = !offers.length;
}
