// A row of images, in the message box or in a turn. A click shows one at full size.

import { placeAt } from "./dom.js";
import { blobOf } from "./image-store.js";

const viewer = document.querySelector("#viewer");

export class ImageRow {
  #list;
  #onRemove;
  /** By an image's id. */
  #tiles = new Map();

  /** With `onRemove`, each image has a button for that. */
  constructor(list, onRemove) {
    this.#list = list;
    this.#onRemove = onRemove;
  }

  draw(images) {
    const olds = this.#tiles;
    this.#tiles = new Map(images.map((image) => [image.id, olds.get(image.id) ?? new Tile(image, this.#onRemove)]));
    for (const [id, tile] of olds) {
      if (!this.#tiles.has(id)) tile.discard();
    }
    [...this.#tiles.values()].forEach((tile, index) => {
      tile.load();
      placeAt(this.#list, index, tile.node);
    });
    this.#list.hidden = !images.length;
  }
}

class Tile {
  node = document.querySelector("#tile").content.firstElementChild.cloneNode(true);
  #image;
  #picture = this.node.querySelector("img");
  #isWanting = true;

  constructor(image, onRemove) {
    const { name, width, height } = (this.#image = image);
    const [view, remove] = this.node.querySelectorAll("button");
    // With its size known, nothing moves when it arrives.
    view.style.setProperty("--ratio", width / height);
    this.#picture.alt = view.title = name;
    view.addEventListener("click", () => this.#enlarge());
    this.node.querySelector(".lost bdi").textContent = name;
    remove.hidden = !onRemove;
    remove.setAttribute("aria-label", `Remove ${name}`);
    remove.addEventListener("click", () => onRemove(image));
  }

  /** A missing image is looked for again, since another tab may still be storing it. */
  async load() {
    if (!this.#isWanting) return;
    this.#isWanting = false;
    const blob = await blobOf(this.#image);
    this.#isWanting = !blob;
    this.node.querySelector(".view").hidden = !blob;
    this.node.querySelector(".lost").hidden = Boolean(blob);
    if (blob) this.#picture.src = URL.createObjectURL(blob);
  }

  discard() {
    this.node.remove();
    URL.revokeObjectURL(this.#picture.src);
  }

  #enlarge() {
    viewer.querySelector("h2").textContent = this.#image.name;
    Object.assign(viewer.querySelector("img"), { src: this.#picture.src, alt: this.#image.name });
    viewer.showModal();
  }
}
