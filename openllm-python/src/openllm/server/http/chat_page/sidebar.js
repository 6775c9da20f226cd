// The list of conversations. It stands beside the page on a wide screen, and in a drawer on a narrow one.

import { patchChildren } from "./dom.js";
import { download } from "./export.js";

const wideScreen = matchMedia("(width >= 60rem)");

export class Sidebar {
  #node = document.querySelector("#sidebar");
  #list = this.#node.querySelector("ul");
  #keep = this.#node.querySelector("input");
  #drawer = document.querySelector("#drawer");
  #options = document.querySelector("#options");
  #name = this.#options.querySelector("input");
  #conversations;
  /** The conversation whose options are open. */
  #subject;

  constructor(conversations, { onOpen, onDelete }) {
    this.#conversations = conversations;
    this.#keep.addEventListener("change", () => (conversations.areKept = this.#keep.checked));
    this.#list.addEventListener("click", ({ target }) => {
      const button = target.closest("button");
      const conversation = conversations.all.find(({ id }) => id === button?.parentElement.dataset.id);
      if (!conversation) return;
      if (button.matches(".more")) return this.#showOptions(conversation);
      this.#drawer.close();
      onOpen(conversation);
    });
    this.#options.querySelector("form").addEventListener("submit", ({ submitter: { value } }) => {
      if (value === "cancel") return;
      const name = this.#name.value.trim();
      if (name !== this.#name.defaultValue.trim()) this.#subject.title = name;
      if (value === "md" || value === "json") download(this.#subject, value);
      if (value !== "delete") return;
      this.#options.close();
      this.#drawer.close();
      onDelete(this.#subject);
    });
    document.querySelector("#open-drawer").addEventListener("click", () => this.#drawer.showModal());
    this.#node.querySelector(".close").addEventListener("click", () => this.#drawer.close());
    wideScreen.addEventListener("change", () => this.#position());
    this.#position();
  }

  draw() {
    const { all, current, areKept } = this.#conversations;
    const wanted = document.createDocumentFragment();
    wanted.append(...all.map((conversation) => row(conversation, conversation === current)));
    patchChildren(this.#list, wanted);
    this.#keep.checked = areKept;
  }

  #showOptions(conversation) {
    this.#subject = conversation;
    this.#name.value = this.#name.defaultValue = conversation.title;
    this.#options.showModal();
    this.#name.select();
  }

  #position() {
    this.#drawer.close();
    (wideScreen.matches ? document.body : this.#drawer).prepend(this.#node);
  }
}

function row({ id, title, isBusy }, isCurrent) {
  const node = document.querySelector("#row").content.firstElementChild.cloneNode(true);
  const [open, more] = node.querySelectorAll("button");
  node.dataset.id = id;
  open.setAttribute("aria-current", isCurrent);
  open.querySelector(".title").textContent = title;
  open.querySelector(".dot").hidden = !isBusy;
  more.querySelector("span").textContent = `Rename, export or delete ${title}`;
  return node;
}
