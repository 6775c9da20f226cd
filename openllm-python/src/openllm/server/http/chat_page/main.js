// Joins the parts of the page.

import { describeServer } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { followEnd } from "./follow.js";
import { showModel } from "./model-choice.js";
import { readSettings, showDefaults } from "./settings.js";

const offline = document.querySelector("#offline");
const announcer = document.querySelector("#announcer");
const conversation = new Conversation({ onRetry: retry, onEdit: edit });
const composer = new Composer({ onSend: send, onStop: () => conversation.stop() });

function send() {
  const prompt = composer.text.trimEnd();
  const settings = prompt && !conversation.isBusy && readSettings();
  if (!settings) return;
  composer.text = "";
  ask(prompt, settings);
}

function retry() {
  const settings = readSettings();
  if (settings) ask(conversation.takeBack(), settings);
}

function edit() {
  composer.text = [conversation.takeBack(), composer.text].filter(Boolean).join("\n\n");
  composer.focus();
}

async function ask(prompt, settings) {
  announcer.textContent = "";
  composer.showBusy(true);
  composer.offerFocus();
  followEnd();
  const turn = await conversation.ask(prompt, settings);
  composer.showBusy(false);
  // A screen reader gets the reply once, and not token by token.
  if (turn.end !== "stopped") announcer.textContent = turn.answer;
  if (!offline.hidden && !turn.error) connect();
}

async function connect() {
  offline.hidden = true;
  try {
    const server = await describeServer();
    showModel(server);
    showDefaults(server.defaults);
  } catch (error) {
    offline.hidden = false;
    offline.querySelector("span").textContent = error.message;
  }
}

offline.querySelector("button").addEventListener("click", () => {
  composer.offerFocus();
  connect();
});
document.querySelector("#new-chat").addEventListener("click", () => {
  conversation.clear();
  announcer.textContent = "";
  composer.offerFocus();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) conversation.stop();
});

connect();
