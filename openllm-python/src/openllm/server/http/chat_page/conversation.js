// One conversation: its turns, its title and its draft.
//
// A turn has a place, which is a number that orders it. Retry and Edit put another turn at the same place, and these
// are its versions. The records are "title", "turn-ID" and, for the version that is shown, "choice-PLACE".
// The draft's are "text", "attached" and "edit".

import { imagesOf } from "./image.js";
import { sees } from "./sight.js";
import { watchSilence } from "./silence.js";
import { saveTheRest } from "./storage.js";
import { answered, fillReply, hasReply, isSameMessage, isTurn, newTurn } from "./turn.js";

const TITLE_CHARACTERS = 60;
const SAVE_EVERY_MS = 2000;

export class Conversation {
  /** The latest request, as `{ turn, hint, isPlaced }`. A replacement is not placed until its reply begins. */
  attempt = null;
  #controller;
  #savedAt = 0;
  #records;
  #drafts;
  #onChange;

  constructor(id, { records, drafts, onChange }) {
    this.id = id;
    this.#records = records;
    this.#drafts = drafts;
    this.#onChange = onChange;
  }

  /** Each place in order, as the turn that is shown and all its versions. */
  get places() {
    const running = this.isBusy && this.attempt.isPlaced ? [this.attempt.turn] : [];
    const saved = this.#records.all(this.id).map(([, value]) => value).filter(isTurn);
    const turns = [...new Map([...saved, ...running].map((turn) => [turn.id, turn])).values()];
    turns.sort((a, b) => a.place - b.place || a.time - b.time);
    return [...Map.groupBy(turns, (turn) => turn.place)].map(([place, versions]) => {
      const choice = this.#records.get(this.id, `choice-${place}`);
      return { turn: versions.find((turn) => turn.id === choice) ?? versions.at(-1), versions };
    });
  }

  get turns() {
    return this.places.map(({ turn }) => turn);
  }

  get isBusy() {
    return this.attempt?.turn.end === null;
  }

  get title() {
    const first = this.turns[0] ?? this.draft;
    const opening = (first.prompt.trim() || imagesOf(first)[0]?.name || "").slice(0, TITLE_CHARACTERS).toWellFormed();
    return this.#records.get(this.id, "title") ?? opening.replace(/\s+/g, " ");
  }

  /** An empty title gives way to the start of the first message. */
  set title(title) {
    if (title) this.#records.set(this.id, "title", title);
    else this.#records.delete(this.id, ["title"]);
    this.#onChange();
  }

  /** The `{ place, text, images }` of the message that is being edited, if any. The draft waits behind it. */
  get edit() {
    return this.#drafts.get(this.id, "edit");
  }

  /** What is in the message box. */
  get text() {
    return this.edit?.text ?? this.#drafts.get(this.id, "text") ?? "";
  }

  set text(text) {
    if (this.edit) this.#drafts.set(this.id, "edit", { ...this.edit, text });
    else if (text) this.#drafts.set(this.id, "text", text);
    else this.#drafts.delete(this.id, ["text"]);
    this.#onChange();
  }

  /** Those in the message box. */
  get images() {
    return imagesOf(this.edit ?? this.#drafts.get(this.id, "attached"));
  }

  set images(images) {
    if (this.edit) this.#drafts.set(this.id, "edit", { ...this.edit, images });
    else if (images.length) this.#drafts.set(this.id, "attached", { images });
    else this.#drafts.delete(this.id, ["attached"]);
    this.#onChange();
  }

  /** The message that Send would send. */
  get draft() {
    return { prompt: this.text.trimEnd(), images: this.images };
  }

  get hasDraft() {
    return Boolean(this.text.trim() || this.images.length);
  }

  /** The turns that go to the model with a message at this place, or at the end. */
  historyBefore(place = Infinity) {
    return answered(this.turns).filter((turn) => turn.place < place);
  }

  beginEdit(turn) {
    if (!this.edit) this.#drafts.set(this.id, "edit", { place: turn.place, text: turn.prompt, images: imagesOf(turn) });
    this.#onChange();
  }

  /** Take an image out of the message box. Returns a function that puts it back. */
  detach(image) {
    const index = this.images.findIndex(({ id }) => id === image.id);
    const others = () => this.images.filter(({ id }) => id !== image.id);
    this.images = others();
    return () => (this.images = others().toSpliced(index, 0, image));
  }

  /** Like `remove` and `delete`, it returns a function that undoes it. */
  endEdit() {
    return this.#undoable(this.#drafts.delete(this.id, ["edit"]));
  }

  remove(turns) {
    this.attempt = this.isBusy ? this.attempt : null;
    return this.#undoable(this.#records.delete(this.id, turns.map((turn) => `turn-${turn.id}`)));
  }

  delete() {
    this.stop();
    this.attempt = null;
    return this.#undoable(this.#records.delete(this.id), this.#drafts.delete(this.id));
  }

  choose(turn) {
    this.attempt = this.isBusy ? this.attempt : null;
    this.#records.set(this.id, `choice-${turn.place}`, turn.id);
    this.#onChange();
  }

  /** Ask at the end, or again at a place. Resolves to the turn, once its reply has ended. */
  async ask(message, { system, model, sampling }, place = this.#nextPlace()) {
    const turn = newTurn(message, model, place);
    const history = this.historyBefore(place);
    const hasImages = sees(model) && [...history, turn].flatMap(imagesOf).length > 0;
    const attempt = (this.attempt = { turn, hint: "", isPlaced: false });
    const { signal } = (this.#controller = new AbortController());
    const silence = watchSilence({ model, hasImages }, (hint) => {
      attempt.hint = hint;
      this.#onChange({ isProgress: true });
    });
    if (!this.turns.some((old) => old.place === place)) this.#place();
    this.#onChange();
    await fillReply(turn, { system, sampling, history }, signal, () => {
      silence.break();
      if (!attempt.isPlaced && hasReply(turn)) this.#place();
      if (performance.now() - this.#savedAt > SAVE_EVERY_MS) this.saveReply();
    });
    silence.end();
    if (signal.aborted) return turn;
    if (!attempt.isPlaced && !turn.error) this.#place();
    this.#end();
    return turn;
  }

  stop() {
    if (!this.isBusy) return;
    this.attempt.turn.end = "stopped";
    this.#controller.abort();
    this.#end();
  }

  saveReply() {
    if (!this.attempt?.isPlaced) return;
    this.#records.set(this.id, `turn-${this.attempt.turn.id}`, this.attempt.turn);
    this.#savedAt = performance.now();
  }

  #nextPlace() {
    return Math.max(Date.now(), (this.turns.at(-1)?.place ?? 0) + 1);
  }

  #place() {
    const { turn } = this.attempt;
    const old = this.turns.find(({ place }) => place === turn.place);
    this.attempt.isPlaced = true;
    this.saveReply();
    if (old) this.#records.set(this.id, `choice-${turn.place}`, turn.id);
    if (old && isSameMessage(old, turn) && !hasReply(old)) this.#records.delete(this.id, [`turn-${old.id}`]);
    // An edit ends once it has been sent, unless the user has typed on.
    if (this.edit?.place === turn.place && isSameMessage(this.draft, turn)) this.endEdit();
  }

  #end() {
    this.saveReply();
    this.#onChange();
  }

  #undoable(...restorers) {
    saveTheRest();
    this.#onChange();
    return () => {
      for (const restore of restorers) restore();
      this.#onChange();
    };
  }
}
