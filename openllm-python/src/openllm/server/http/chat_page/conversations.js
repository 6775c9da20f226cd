// All conversations, which of them is open in this tab, and whether they outlast it.

import { Conversation } from "./conversation.js";
import { newId } from "./ids.js";
import { imagesOf } from "./image.js";
import { Records } from "./records.js";
import { LASTING, saveTheRest, stored, TAB } from "./storage.js";
import { newTurn } from "./turn.js";

const savedKeeping = stored(LASTING, "keep");
const savedOpenId = stored(TAB, "open");

export class Conversations {
  #records = new Records("conversation", () => this.areKept);
  /** Never shared, or two tabs would type over each other. */
  #drafts = new Records("draft", () => false);
  #byId = new Map();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.current = this.#find(savedOpenId.read() ?? newId());
    savedOpenId.write(this.current.id);
    this.#adoptOldTurns();
    savedKeeping.watch(() => this.#settle());
    window.addEventListener("storage", ({ key }) => {
      if (key) this.#records.follow(key);
      const wereKept = this.areKept;
      saveTheRest();
      if (this.areKept !== wereKept) this.#settle();
      onChange({ isProgress: true });
    });
    // Or the browser ends the requests itself, which looks like a lost connection.
    window.addEventListener("beforeunload", () => this.#running.forEach((each) => each.stop()));
    // A phone may discard a hidden tab with no further event.
    document.addEventListener("visibilitychange", () => this.#running.forEach((each) => each.saveReply()));
    // A page that comes back from the browser's history has missed what other tabs did.
    window.addEventListener("pageshow", (event) => event.persisted && this.areKept && location.reload());
  }

  /** Those that hold something, with the latest first. */
  get all() {
    const known = [...new Set([...this.#records.ids, ...this.#drafts.ids])].map((id) => this.#find(id));
    const times = new Map(known.map((each) => [each, each.turns.at(-1)?.time ?? (each.hasDraft && Date.now())]));
    return known.filter((each) => times.get(each)).sort((a, b) => times.get(b) - times.get(a));
  }

  /** All that a record or a draft names: those that end with this tab, and those that outlast it. */
  get images() {
    const [drafted, sent] = [this.#drafts, this.#records].map(({ values }) => values.flatMap(imagesOf));
    return this.areKept ? { own: drafted, kept: sent } : { own: [...drafted, ...sent], kept: [] };
  }

  get areKept() {
    return savedKeeping.read() === true;
  }

  set areKept(areKept) {
    if (areKept) savedKeeping.write(true);
    else savedKeeping.erase();
    this.#settle();
  }

  /** With no id, a new one. */
  open(id = newId()) {
    this.current = this.#find(id);
    savedOpenId.write(id);
    this.#onChange();
  }

  get #running() {
    return [...this.#byId.values()].filter((each) => each.isBusy);
  }

  #find(id) {
    const parts = { records: this.#records, drafts: this.#drafts, onChange: this.#onChange };
    if (!this.#byId.has(id)) this.#byId.set(id, new Conversation(id, parts));
    return this.#byId.get(id);
  }

  #settle() {
    this.#records.settle();
    this.#onChange();
  }

  /** Release 1.0.0 stored a tab's one conversation as a list. */
  #adoptOldTurns() {
    const saved = stored(TAB, "turns");
    const olds = saved.read();
    if (!Array.isArray(olds)) return;
    saved.erase(); // There may be no room for both.
    olds.forEach(({ adapter, ...old }, place) => {
      const turn = { ...newTurn(old, adapter, place), ...old, end: old.end ?? "stopped" };
      this.#records.set(this.current.id, `turn-${turn.id}`, turn);
    });
  }
}
