// The list of turns, of which only the last can be running.

import { stored } from "./storage.js";
import { fillReply, messagesFor, newTurn } from "./turn.js";
import { TurnView } from "./turn-view.js";

const savedTurns = stored("sessionStorage", "turns");

export class Conversation {
  #list = document.querySelector("#turns");
  #turns = [];
  #running = null;
  #actions;

  /** `actions` are the handlers of a turn's buttons. */
  constructor(actions) {
    this.#actions = actions;
    for (const turn of savedTurns.read() ?? []) this.#add({ ...turn, end: turn.end ?? "stopped" });
    // Or the browser ends the request itself, which looks like a lost connection.
    window.addEventListener("beforeunload", () => this.stop());
    // A phone may discard a hidden tab with no further event.
    document.addEventListener("visibilitychange", () => this.#save());
  }

  get isBusy() {
    return this.#running !== null;
  }

  /** Resolves to the turn, once its reply has ended. */
  async ask(prompt, { system, adapter, sampling }) {
    const turn = newTurn(prompt, adapter);
    const view = this.#add(turn);
    const request = { ...sampling, model: adapter || undefined, messages: messagesFor(this.#turns, system) };
    this.#running = new AbortController();
    await fillReply(turn, request, this.#running.signal, () => view.drawSoon());
    this.#running = null;
    view.draw();
    this.#save();
    return turn;
  }

  stop() {
    this.#running?.abort();
  }

  /** Remove the last turn, and return its message. */
  takeBack() {
    this.#list.lastElementChild.remove();
    return this.#turns.pop().prompt;
  }

  clear() {
    this.stop();
    this.#turns = [];
    this.#list.replaceChildren();
    this.#save();
  }

  #add(turn) {
    const view = new TurnView(turn, this.#actions);
    this.#turns.push(turn);
    this.#list.append(view.node);
    return view;
  }

  #save() {
    savedTurns.write(this.#turns);
  }
}
