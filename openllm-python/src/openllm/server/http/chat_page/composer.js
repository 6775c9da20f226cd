// The message box, and its images, and its button, which sends or stops.

import { touchScreen } from "./clicks.js";
import { showText } from "./dom.js";
import { ImageRow } from "./image-view.js";

/** Safari reports the Enter that ends an input method's composition only by this code. */
const COMPOSING = 229;

export class Composer {
  #form = document.querySelector("#composer");
  #box = this.#form.querySelector("textarea");
  #button = this.#form.querySelector(".primary");
  #editing = document.querySelector("#editing");
  #objection = document.querySelector("#objection");
  #caveat = document.querySelector("#caveat");
  #images;

  constructor({ onSend, onStop, onType, onDetach, onCancelEdit }) {
    this.#images = new ImageRow(this.#form.querySelector(".images"), onDetach);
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

  /** `objection` is why the draft cannot be sent, and `caveat` what to know before it is. */
  draw({ text, images, hasDraft, edit, isBusy }, { objection, caveat }) {
    if (this.#box.value !== text) {
      this.#box.value = text;
      this.#fit();
    }
    this.#images.draw(images);
    showText(this.#objection, objection);
    showText(this.#caveat, objection ? "" : caveat);
    this.#editing.hidden = !edit;
    this.#form.classList.toggle("empty", !hasDraft);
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
