// Names for conversations, turns, images and tabs.

/** Not `randomUUID`, which a page on plain HTTP lacks. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}
