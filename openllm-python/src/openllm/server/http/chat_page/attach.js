// The three ways in for an image: the button, a paste and a drop.

import { announce, showText } from "./dom.js";
import { MEDIA_TYPES, readImage } from "./image.js";

const picker = document.querySelector("#picker");
const refusals = document.querySelector("#refusals");
const offer = document.querySelector("#pasted");
const dropZone = document.querySelector("#drop-zone");

export class Attacher {
  /** While files are being read, a promise of whether all of them were taken. */
  pending = null;
  #conversations;
  #onDone;
  /** The files that came with the text that was last pasted. */
  #offered = [];

  constructor(conversations, { onDone }) {
    this.#conversations = conversations;
    this.#onDone = onDone;
    this.#listenToPicker();
    this.#listenToPastes();
    this.#listenToDrops();
    for (const note of [refusals, offer]) note.querySelector(".quiet").addEventListener("click", () => this.#finish());
  }

  /** Take away what was said about earlier files. */
  clear() {
    this.#offered = [];
    refusals.hidden = offer.hidden = true;
  }

  #finish() {
    this.clear();
    this.#onDone();
  }

  #listenToPicker() {
    // With these named, an iPhone hands over a JPEG in place of a HEIC.
    picker.accept = MEDIA_TYPES.join();
    picker.addEventListener("change", () => {
      this.#attach([...picker.files]);
      picker.value = ""; // Or choosing the same file again would be no change.
    });
    document.querySelector("#attach").addEventListener("click", () => picker.click());
  }

  #listenToPastes() {
    document.addEventListener("paste", (event) => {
      const files = [...event.clipboardData.files];
      if (!files.length || document.querySelector("dialog[open]")) return;
      if (isPasteOfFiles(event.clipboardData, files)) {
        event.preventDefault();
        return this.#attach(files);
      }
      // The browser then pastes the text into the box, wherever the focus was.
      document.querySelector("#composer textarea").focus();
      this.#offered = files;
      offer.hidden = false;
      announce(offer.querySelector("span").textContent);
    });
    offer.querySelector("button").addEventListener("click", () => this.#attach(this.#offered));
  }

  #listenToDrops() {
    // Each node that the pointer passes has an enter and a leave of its own.
    let entered = null;
    const onFiles = (type, handle) => {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // Or the browser would open the file.
        handle(event);
        dropZone.hidden = !entered;
      });
    };
    onFiles("dragenter", ({ target }) => (entered = target));
    onFiles("dragover", ({ dataTransfer }) => (dataTransfer.dropEffect = "copy"));
    onFiles("dragleave", ({ target }) => (entered = target === entered ? null : entered));
    onFiles("drop", ({ dataTransfer }) => {
      entered = null;
      this.#attach([...dataTransfer.files]);
    });
    // A node that goes during a drag, as those of a running reply do, never reports its leave.
    document.addEventListener("pointermove", () => (dropZone.hidden ||= true));
  }

  /** They arrive in the order in which they were given, and in the conversation that was then open. */
  #attach(files) {
    const { current } = this.#conversations;
    const earlier = this.pending;
    if (!earlier) this.clear();
    const mine = (this.pending = (async () => {
      const isWhole = (await earlier) ?? true;
      const problems = await addTo(current, files);
      if (problems.length) showRefusals(problems);
      if (this.pending === mine) this.pending = null;
      return isWhole && !problems.length;
    })());
    this.#onDone();
  }
}

/**
 * A spreadsheet or a document copies a picture of its text along with the text, and then the text is what is meant.
 * A file manager or a browser copies an image along with its name or address, and then the image is.
 */
function isPasteOfFiles(clipboard, files) {
  const isName = (line) => files.some(({ name }) => line.split(/[\\/]/).at(-1) === name.normalize());
  // A cell may hold an address too.
  const isCell = /<table\b/i.test(clipboard.getData("text/html"));
  const isAddress = (line) => !isCell && /^(https?|file|data|blob):\S+$/.test(line);
  const text = clipboard.getData("text/plain").normalize();
  const lines = text.split(/[\r\n]+/).map((line) => line.trim()).filter(Boolean);
  return lines.length <= files.length && lines.every((line) => isName(line) || isAddress(line));
}

/** Resolves to why some of the files were not taken. */
async function addTo(conversation, files) {
  const [names, problems] = [[], []];
  for (const file of files) {
    try {
      const image = await readImage(file);
      conversation.images = [...conversation.images, image];
      names.push(image.name);
    } catch (error) {
      problems.push(error.message);
    }
  }
  if (names.length) announce(`Attached ${names.join(", ")}.`);
  return problems;
}

function showRefusals(problems) {
  const text = refusals.querySelector("span");
  showText(text, [...(refusals.hidden ? [] : [text.textContent]), ...problems].join("\n"));
  refusals.hidden = false;
}
