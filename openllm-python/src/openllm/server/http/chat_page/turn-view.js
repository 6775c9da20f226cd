// One turn on the page.

import { copyButton } from "./copy.js";
import { showText } from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { tokensPerSecond } from "./turn.js";

const MIN_PAUSE_MS = 40;
/** The model may be running on this same processor, so drawing gets about a tenth of one core. */
const PAUSE_PER_DRAWING_MS = 10;

const ENDINGS = { stopped: "Stopped", length: "Cut off at the token limit" };

export class TurnView {
  node = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #turn;
  #timer = null;
  #pause = 0;
  #wasThinking = false;

  constructor(turn, { onRetry, onEdit }) {
    this.#turn = turn;
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".foot").prepend(copyButton(() => turn.answer));
    this.#part(".retry").addEventListener("click", onRetry);
    this.#part(".edit").addEventListener("click", onEdit);
    this.draw();
  }

  drawSoon() {
    this.#timer ??= setTimeout(() => this.draw(), this.#pause);
  }

  draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const start = performance.now();
    const turn = this.#turn;
    this.node.setAttribute("aria-busy", !turn.end);
    this.#drawThinking();
    showMarkdown(this.#part(".answer"), turn.answer);
    showText(this.#part(".error"), turn.error);
    showText(this.#part(".facts"), facts(turn).filter(Boolean).join(" · "));
    this.#part(".foot .copy").hidden = !turn.answer;
    this.#pause = Math.max(MIN_PAUSE_MS, PAUSE_PER_DRAWING_MS * (performance.now() - start));
  }

  /** It opens when the thinking begins and folds when the answer does. At other times it is the user's to move. */
  #drawThinking() {
    const details = this.#part(".thinking");
    details.hidden = !this.#turn.thinking.trim();
    const isThinking = !details.hidden && !this.#turn.answer.trim();
    if (isThinking !== this.#wasThinking) details.open = this.#wasThinking = isThinking;
    showMarkdown(details.lastElementChild, this.#turn.thinking);
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function facts(turn) {
  const isEmpty = turn.end === "stop" && !turn.answer.trim();
  const hasSpeed = turn.numTokens > 1;
  return [
    isEmpty ? "The model gave no answer" : ENDINGS[turn.end],
    turn.adapter,
    hasSpeed && `${turn.isCountExact ? "" : "~"}${tokensPerSecond(turn).toFixed(1)} tokens/s`,
    turn.isCountExact && `${turn.numTokens} ${turn.numTokens === 1 ? "token" : "tokens"}`,
  ];
}
