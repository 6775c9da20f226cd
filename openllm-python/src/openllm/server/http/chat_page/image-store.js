// The bytes of images. One photo would fill the storage that holds the conversations, so they lie in IndexedDB.
//
// That outlasts the tab, which a conversation may not. So each image is encrypted, and its key is in the record that
// names it: the image ends with that record. The browser's own cryptography is missing on a page on plain HTTP.
//
// No tab can see which images another needs. Each says so in claims, and an image with no claim is deleted.

import "./vendor/nacl-fast.min.js";
import { newId } from "./ids.js";
import { keyFor, reportUnsaved, stored, TAB } from "./storage.js";

const { secretbox, randomBytes } = self.nacl;
/** A key encrypts only one image, so this need not vary. */
const NONCE = new Uint8Array(secretbox.nonceLength);
const DATABASE = keyFor("v1", "images");
/** Stands in a claim, in place of a tab's id, for the conversations that all tabs share. */
const KEPT = "kept";
/** A closed tab cannot be told from a sleeping one, or from one that the browser will restore. */
const CLAIM_MS = 30 * 24 * 3600 * 1000;
const FIRST_RETRY_MS = 1000;

const FULL = "The browser has no room for an image, so a reload will lose it. Export and delete some conversations.";
const REFUSED = "This browser does not let the page save images, so a reload will lose them. An export keeps them.";

/** By id, each image that this page has seen. Undo and a failed store both rely on them. */
const blobs = new Map();
const tab = inheritTabId();
/** The `{ image, holder }` of each claim that this tab should have, and of each that it has, by `nameOf`. */
let wanted = null;
let claimed = new Map();
let settling = Promise.resolve();
let retry = null;

document.addEventListener("visibilitychange", () => wanted && settleSoon());

/** Returns the `{ id, key }` of a new image. It is stored once `holdImages` names it. */
export function addBlob(blob) {
  const id = newId();
  blobs.set(id, blob);
  return { id, key: btoa(String.fromCharCode(...randomBytes(secretbox.keyLength))) };
}

/** Resolves to null if the browser no longer has it. */
export async function blobOf(image) {
  if (!blobs.has(image.id)) {
    const bytes = await load(image).catch(() => null);
    if (bytes) blobs.set(image.id, new Blob([bytes], { type: image.type }));
  }
  return blobs.get(image.id) ?? null;
}

/** Store these images, and let go of all others. The `kept` ones outlast the tab. */
export function holdImages({ own, kept }) {
  const claims = [...own.map((image) => ({ image, holder: tab })), ...kept.map((image) => ({ image, holder: KEPT }))];
  const before = wanted;
  wanted = new Map(claims.map((claim) => [nameOf(claim.image.id, claim.holder), claim]));
  if (wanted.size !== before?.size || [...wanted.keys()].some((name) => !before.has(name))) settleSoon();
}

/** A duplicated tab copies the session storage, so the id lies there only between one page and the next. */
function inheritTabId() {
  const saved = stored(TAB, "tab");
  const id = saved.read() ?? newId();
  saved.erase();
  window.addEventListener("pagehide", () => saved.write(id));
  window.addEventListener("pageshow", () => saved.erase());
  return id;
}

function nameOf(id, holder) {
  return `${id}/${holder}`;
}

/** A browser gives room back only a while after a delete, so a failure is tried again, ever more slowly. */
function settleSoon(pause = FIRST_RETRY_MS) {
  settling = settling.then(async () => {
    const problem = await settle();
    reportUnsaved(DATABASE, problem);
    clearTimeout(retry);
    if (problem) retry = setTimeout(() => settleSoon(2 * pause), pause);
  });
}

/** Resolves to why an image is unsaved, if one is. The steps are apart, so that a full store can still be emptied. */
async function settle() {
  const claims = wanted;
  const images = new Map([...claims.values()].map(({ image }) => [image.id, image]));
  const failures = [];
  const attempt = (step) => step.catch((error) => void failures.push(error));
  await attempt(renew(claims));
  // What has only changed its holder must keep its old claim, if it got no new one.
  const spared = failures.length ? images : new Map();
  for (const { image } of claimed.values()) {
    if (!images.has(image.id)) await blobOf(image);
  }
  const storedIds = await attempt(sweep(claims, spared));
  claimed = claims;
  const unstored = [...images.values()].filter(({ id }) => blobs.has(id) && !storedIds?.has(id));
  for (const image of unstored) await attempt(store(image));
  if (!unstored.length || !failures.length) return "";
  return failures.some((error) => error?.name === "QuotaExceededError") ? FULL : REFUSED;
}

function renew(claims) {
  return transact("readwrite", (stores) => {
    for (const { image, holder } of claims.values()) stores.claims.put({ id: image.id, holder, time: Date.now() });
  });
}

/** Deletes the claims that have ended and the images that have none. Resolves to the ids of the rest. */
function sweep(claims, spared) {
  // Of the shared claims, only those that this tab has seen end: it may not yet have heard of a new one.
  const hasEnded = ({ id, holder, time }) =>
    !spared.has(id) &&
    !claims.has(nameOf(id, holder)) &&
    (holder === tab || claimed.has(nameOf(id, holder)) || Date.now() - time > CLAIM_MS);
  return transact("readwrite", async (stores) => {
    const [all, ids] = await Promise.all([stores.claims.getAll(), stores.bytes.getAllKeys()].map(resultOf));
    const needed = new Set(spared.keys());
    for (const claim of all) {
      if (hasEnded(claim)) stores.claims.delete([claim.id, claim.holder]);
      else needed.add(claim.id);
    }
    for (const id of ids.filter((id) => !needed.has(id))) stores.bytes.delete(id);
    return new Set(ids.filter((id) => needed.has(id)));
  });
}

async function store(image) {
  const box = secretbox(new Uint8Array(await blobs.get(image.id).arrayBuffer()), NONCE, keyOf(image));
  await transact("readwrite", ({ bytes }) => bytes.put(box, image.id));
}

async function load(image) {
  const box = await transact("readonly", ({ bytes }) => resultOf(bytes.get(image.id)));
  return box && secretbox.open(box, NONCE, keyOf(image));
}

function keyOf({ key }) {
  return Uint8Array.from(atob(key), (character) => character.charCodeAt(0));
}

/** It connects each time, since a browser drops a connection when it clears its storage or puts a tab to sleep. */
async function transact(mode, work) {
  const opening = indexedDB.open(DATABASE);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("bytes");
    opening.result.createObjectStore("claims", { keyPath: ["id", "holder"] });
  };
  const database = await resultOf(opening);
  try {
    const transaction = database.transaction(["bytes", "claims"], mode);
    const outcome = work({ bytes: transaction.objectStore("bytes"), claims: transaction.objectStore("claims") });
    const end = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return (await Promise.all([outcome, end]))[0];
  } finally {
    database.close();
  }
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
