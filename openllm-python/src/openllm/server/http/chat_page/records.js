// The parts of conversations, each stored under a key of its own. A tab writes only the part that it changed, so it
// cannot undo another tab's work, and a part that does not fit keeps no other from being saved.

import { erase, isUnsaved, keyFor, keysIn, LASTING, read, save, TAB } from "./storage.js";

const FORMAT = "v2";

export class Records {
  /** A conversation's id -> a record's name -> `{ time, value }`. Of two copies, the later one holds. */
  #conversations = new Map();
  #prefix;
  #isLasting;

  /** `isLasting()` says whether they should outlast the tab. */
  constructor(kind, isLasting) {
    this.#prefix = keyFor(FORMAT, `${kind}/`);
    this.#isLasting = isLasting;
    this.settle();
  }

  get ids() {
    return [...this.#conversations.keys()];
  }

  get values() {
    return this.ids.flatMap((id) => this.all(id).map(([, value]) => value));
  }

  /** Pairs of a name and a value. */
  all(id) {
    return [...this.#recordsOf(id)].map(([name, { value }]) => [name, value]);
  }

  get(id, name) {
    return this.#recordsOf(id).get(name)?.value;
  }

  set(id, name, value) {
    const time = Math.max(Date.now(), (this.#recordsOf(id).get(name)?.time ?? 0) + 1);
    this.#recordsOf(id).set(name, { time, value });
    this.#save(id, name);
  }

  /** Returns a function that brings them back. */
  delete(id, names = [...this.#recordsOf(id).keys()]) {
    const deleted = this.all(id).filter(([name]) => names.includes(name));
    for (const name of names) {
      this.#recordsOf(id).delete(name);
      erase(this.#key(id, name));
    }
    return () => {
      for (const [name, value] of deleted) this.set(id, name, this.get(id, name) ?? value);
    };
  }

  /** Read all that is stored, and move it to where it now belongs. */
  settle() {
    const [home, away] = this.#isLasting() ? [LASTING, TAB] : [TAB, LASTING];
    const [atHome, strays] = [home, away].map((area) => new Set(keysIn(area)));
    for (const key of atHome) this.#take(home, key);
    for (const key of strays) this.#take(away, key);
    for (const [id, records] of this.#conversations) {
      for (const name of records.keys()) {
        const key = this.#key(id, name);
        if (strays.has(key) || isUnsaved(key) || !atHome.has(key)) this.#save(id, name);
      }
    }
  }

  /** Follow what another tab did to this key. */
  follow(key) {
    if (!this.#isLasting() || !key.startsWith(this.#prefix) || isUnsaved(key)) return;
    const [id, name] = this.#split(key);
    if (read(LASTING, key) === null) this.#recordsOf(id).delete(name);
    else if (!this.#take(LASTING, key) && this.#recordsOf(id).has(name)) this.#save(id, name);
  }

  /** Returns whether the stored copy was taken. A damaged or an older one is not. */
  #take(area, key) {
    if (!key.startsWith(this.#prefix)) return false;
    const [id, name] = this.#split(key);
    const record = read(area, key);
    const isTaken = Boolean(name && record?.value) && record.time >= (this.#recordsOf(id).get(name)?.time ?? 0);
    if (isTaken) this.#recordsOf(id).set(name, record);
    return isTaken;
  }

  #save(id, name) {
    save(this.#isLasting() ? [LASTING, TAB] : [TAB], this.#key(id, name), this.#recordsOf(id).get(name));
  }

  #recordsOf(id) {
    if (!this.#conversations.has(id)) this.#conversations.set(id, new Map());
    return this.#conversations.get(id);
  }

  #key(id, name) {
    return `${this.#prefix}${id}/${name}`;
  }

  #split(key) {
    return key.slice(this.#prefix.length).split("/");
  }
}
