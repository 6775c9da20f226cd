// The message box, and its button, which sends or stops.

import { touchScreen } from "./clicks.js";

/** Safari reports the Enter that ends an input method's composition only by this code. */
const COMPOSING = 229;

export class Composer {
  #form = document.querySelector("#composer");
  #box = this.#form.querySelector("textarea");
  #button = this.#form.querySelector("button");
  #editing = document.querySelector("#editing");

  constructor({ onSend, onStop, onType, onCancelEdit }) {
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#form.classList.contains("busy")) onStop();
      else onSend();
    });
    this.#box.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      if (!event.repeat) onSend();
    });
    this.#box.addEventListener("input", () => {
      this.#fit();
      onType(this.#box.value);
    });
    this.#editing.querySelector("button").addEventListener("click", onCancelEdit);
    window.addEventListener("resize", () => this.#fit());
  }

  get text() {
    return this.#box.value;
  }

  draw({ text, edit, isBusy }) {
    if (this.#box.value !== text) {
      this.#box.value = text;
      this.#fit();
    }
    this.#editing.hidden = !edit;
    this.#form.classList.toggle("busy", isBusy);
    this.#button.setAttribute("aria-label", isBusy ? "Stop" : "Send");
  }

  focus() {
    this.#box.focus();
  }

  /** Not on a touch screen, where the keyboard would cover the reply. */
  offerFocus() {
    if (!touchScreen.matches) this.focus();
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}

function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === COMPOSING) return false;
  // A phone's keyboard has no Shift+Enter, so there Enter adds a line.
  return event.ctrlKey || event.metaKey || !touchScreen.matches;
}
