// The open conversation's turns on the page.

import { placeAt } from "./dom.js";
import { TurnView } from "./turn-view.js";

export class ConversationView {
  #list = document.querySelector("#turns");
  /** By a conversation's id and a place. */
  #views = new Map();
  #actions;

  /** `actions` are the handlers of a turn's buttons. */
  constructor(actions) {
    this.#actions = actions;
  }

  draw({ id, places, attempt, edit, isBusy }) {
    const olds = this.#views;
    const keyOf = ({ turn }) => `${id}/${turn.place}`;
    this.#views = new Map(places.map(keyOf).map((key) => [key, olds.get(key) ?? new TurnView(this.#actions)]));
    for (const [key, view] of olds) {
      if (!this.#views.has(key)) view.discard();
    }
    this.#list.classList.toggle("busy", isBusy);
    places.forEach((entry, index) => {
      const view = this.#views.get(keyOf(entry));
      const isHere = (thing) => thing?.place === entry.turn.place;
      view.draw({ ...entry, attempt: isHere(attempt?.turn) ? attempt : null, isEdited: isHere(edit) });
      placeAt(this.#list, index, view.node);
    });
  }
}
