// The message box, and its button, which sends or stops.

const touchScreen = matchMedia("(pointer: coarse)");
/** Safari reports the Enter that ends an input method's composition only by this code. */
const COMPOSING = 229;

export class Composer {
  #form = document.querySelector("#composer");
  #box = this.#form.querySelector("textarea");
  #button = this.#form.querySelector("button");

  constructor({ onSend, onStop }) {
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#form.classList.contains("busy")) onStop();
      else onSend();
    });
    this.#box.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      onSend();
    });
    this.#box.addEventListener("input", () => this.#fit());
    window.addEventListener("resize", () => this.#fit());
  }

  get text() {
    return this.#box.value;
  }

  set text(text) {
    this.#box.value = text;
    this.#fit();
  }

  showBusy(isBusy) {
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
