// One place of a conversation on the page: the turn that is shown there, and the way to its other versions.

import { copyButton } from "./copy.js";
import { announce, showText } from "./dom.js";
import { imagesOf } from "./image.js";
import { ImageRow } from "./image-view.js";
import { showMarkdown } from "./markdown.js";
import { shortName } from "./models.js";
import { hasReply, tokensPerSecond } from "./turn.js";

/** What is shown of a long message. The rest stays out of the page, since laying out megabytes takes seconds. */
const OPENING = /^(?:[^\n]{0,80}\n?){0,12}/u;

const ENDINGS = {
  stopped: "Stopped",
  length: "Cut off at the token limit: raise “Max tokens” in Settings",
  full: "Cut off, because the conversation is full: start a “New chat”",
};

export class TurnView {
  node = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #images = new ImageRow(this.#part(".images"));
  #turn;
  #versions;
  /** The text that each part was last drawn from. */
  #sources = {};
  #isUnfolded = false;
  #wasThinking = false;

  constructor({ onRetry, onEdit, onRemove, onChoose }) {
    const step = (by) => onChoose(this.#versions.at((this.#versions.indexOf(this.#turn) + by) % this.#versions.length));
    const handlers = {
      ".retry": () => onRetry(this.#turn),
      ".edit": () => onEdit(this.#turn),
      // A refused message goes alone, and leaves the versions that took its place.
      ".remove": () => onRemove(hasReply(this.#turn) ? this.#versions : [this.#turn]),
      ".earlier": () => step(-1),
      ".later": () => step(1),
      ".unfold": () => {
        this.#isUnfolded = !this.#isUnfolded;
        this.#drawPrompt();
      },
    };
    for (const [selector, handler] of Object.entries(handlers)) this.#part(selector).addEventListener("click", handler);
    this.#part(".foot").prepend(copyButton(() => this.#turn.answer));
  }

  /** `attempt` is the latest request, if that was for this place. */
  draw({ turn, versions, attempt, isEdited }) {
    this.#turn = turn;
    this.#versions = versions;
    const isBusy = attempt?.turn.end === null;
    const replacement = attempt && !attempt.isPlaced ? attempt.turn : null;
    this.node.setAttribute("aria-busy", isBusy);
    this.node.classList.toggle("leaving", isEdited || Boolean(isBusy && replacement));
    this.#images.draw(imagesOf(turn));
    this.#drawPrompt();
    this.#drawThinking();
    this.#drawMarkdown(".answer", turn.answer);
    showText(this.#part(".error"), (replacement ?? turn).error);
    this.#drawHint(isBusy ? attempt.hint : "");
    showText(this.#part(".facts"), facts(turn, isBusy).filter(Boolean).join(" · "));
    showText(this.#part(".versions span"), `${versions.indexOf(turn) + 1} of ${versions.length}`);
    this.#part(".versions").hidden = versions.length < 2;
    this.#part(".foot .copy").hidden = !turn.answer;
  }

  discard() {
    this.#images.draw([]);
    this.node.remove();
  }

  #drawPrompt() {
    const { prompt } = this.#turn;
    const [opening] = prompt.match(OPENING);
    const isLong = prompt.length > opening.length;
    const text = isLong && !this.#isUnfolded ? `${opening.trimEnd()}…` : prompt;
    if (this.#isNew(".prompt", text)) showText(this.#part(".prompt"), text);
    const label = this.#isUnfolded ? "Show less" : `Show all ${prompt.length.toLocaleString("en")} characters`;
    showText(this.#part(".unfold"), isLong ? label : "");
  }

  /** It opens when the thinking begins and folds when the answer does. At other times it is the user's to move. */
  #drawThinking() {
    const details = this.#part(".thinking");
    details.hidden = !this.#turn.thinking.trim();
    const isThinking = !details.hidden && !this.#turn.answer.trim();
    if (isThinking !== this.#wasThinking) details.open = this.#wasThinking = isThinking;
    this.#drawMarkdown(".thinking .markdown", this.#turn.thinking);
  }

  /** A screen reader says nothing of a busy turn by itself. */
  #drawHint(hint) {
    showText(this.#part(".wait"), hint);
    if (this.#isNew(".wait", hint) && hint) announce(hint);
  }

  #drawMarkdown(selector, source) {
    if (this.#isNew(selector, source)) showMarkdown(this.#part(selector), source);
  }

  #isNew(selector, source) {
    const isNew = this.#sources[selector] !== source;
    this.#sources[selector] = source;
    return isNew;
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function facts(turn, isBusy) {
  const isEmpty = turn.end === "stop" && !turn.answer.trim();
  const hasSpeed = turn.numTokens > 1 && turn.secondsToLast;
  return [
    // Another tab is still writing it, or was closed in the middle.
    !turn.end && !isBusy && "Unfinished",
    isEmpty ? "The model gave no answer" : ENDINGS[turn.end],
    turn.numUnsent && `Without ${turn.numUnsent} earlier ${turn.numUnsent === 1 ? "image" : "images"}`,
    turn.model && shortName(turn.model),
    hasSpeed && `${turn.isCountExact ? "" : "~"}${tokensPerSecond(turn).toFixed(1)} tokens/s`,
    turn.isCountExact && `${turn.numTokens} ${turn.numTokens === 1 ? "token" : "tokens"}`,
  ];
}
