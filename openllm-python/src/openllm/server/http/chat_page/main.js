// Joins the parts of the page. An action changes the conversations, and the page is then drawn from them.

import { Attacher } from "./attach.js";
import { ignoreRepeatedPresses } from "./clicks.js";
import { Composer } from "./composer.js";
import { ConversationView } from "./conversation-view.js";
import { Conversations } from "./conversations.js";
import { announce, paced } from "./dom.js";
import { followEnd } from "./follow.js";
import { holdImages } from "./image-store.js";
import { chooseModel, chosenModel, loadModels, refreshModels, watchModels } from "./models.js";
import { readSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { caveat, objection } from "./sight.js";
import { isSameMessage } from "./turn.js";
import { offerUndo } from "./undo.js";

const offline = document.querySelector("#offline");
const drawing = paced(() => {
  holdImages(conversations.images);
  draw();
});
const conversations = new Conversations(({ isProgress } = {}) => (isProgress ? drawing.soon() : drawing.now()));
const sidebar = new Sidebar(conversations, { onOpen: open, onDelete: deleteConversation });
const view = new ConversationView({
  onRetry: (turn) => ask(turn, turn.place),
  onEdit: edit,
  onRemove: (turns) => removed("Message removed.", conversations.current.remove(turns)),
  onChoose: (turn) => conversations.current.choose(turn),
});
const composer = new Composer({
  onSend: send,
  onStop: () => conversations.current.stop(),
  onType: (text) => (conversations.current.text = text),
  onDetach: (image) => removed(`Removed “${image.name}”.`, conversations.current.detach(image)),
  onCancelEdit: cancelEdit,
});
const attacher = new Attacher(conversations, { onDone: () => composer.offerFocus() });

function draw() {
  const { current } = conversations;
  view.draw(current);
  composer.draw(current, sightOf(current));
  sidebar.draw();
}

function sightOf(conversation) {
  const [model, history] = [chosenModel(), conversation.historyBefore(conversation.edit?.place)];
  return {
    objection: conversation.hasDraft ? objection(model, conversation.images, history) : "",
    caveat: caveat(model, history),
  };
}

async function send() {
  const { current } = conversations;
  // Enter may follow a paste before its image has been read. If that is refused, the message must not go without it.
  if (attacher.pending && !((await attacher.pending) && current === conversations.current)) return;
  if (!current.hasDraft || current.isBusy) return;
  const { objection } = sightOf(current);
  if (!objection) return ask(current.draft, current.edit?.place);
  announce(`Not sent. ${objection}`);
  refreshModels(); // The server may have been started anew.
}

async function ask(message, place) {
  const { current } = conversations;
  const settings = !current.isBusy && readSettings();
  if (!settings) return;
  // An edited message stays in the box until its reply begins.
  if (place === undefined) Object.assign(current, { text: "", images: [] });
  attacher.clear();
  announce("");
  composer.offerFocus();
  followEnd();
  const turn = await current.ask(message, { ...settings, model: chosenModel() }, place);
  // A screen reader gets the reply once, and not token by token.
  if (turn.end !== "stopped" && current === conversations.current) announce(turn.answer);
  if (offline.hidden) refreshModels();
  else if (!turn.error) connect();
}

function edit(turn) {
  conversations.current.beginEdit(turn);
  composer.focus();
}

function cancelEdit() {
  const { current } = conversations;
  const isChanged = !current.turns.some((turn) => isSameMessage(turn, current.draft));
  const undo = current.endEdit();
  if (isChanged) removed("Edit discarded.", undo);
  composer.offerFocus();
}

/** With no conversation, a new one. */
function open(conversation) {
  conversations.open(conversation?.id);
  attacher.clear();
  chooseModel(conversation?.turns.at(-1)?.model);
  announce("");
  followEnd();
  composer.offerFocus();
}

function deleteConversation(conversation) {
  const message = `Deleted “${conversation.title}”.`;
  if (conversation === conversations.current) open();
  removed(message, conversation.delete(), conversation);
}

function removed(message, undo, conversation = conversations.current) {
  composer.offerFocus();
  offerUndo(message, () => {
    undo();
    if (conversation !== conversations.current) open(conversation);
  });
}

async function connect() {
  offline.hidden = true;
  try {
    await loadModels(() => showOffline("The server is not answering yet. It may still be starting."));
    offline.hidden = true;
  } catch (error) {
    showOffline(error.message);
  }
}

function showOffline(message) {
  offline.hidden = false;
  offline.querySelector("span").textContent = message;
}

offline.querySelector("button").addEventListener("click", () => {
  composer.offerFocus();
  connect();
});
document.querySelector("#new-chat").addEventListener("click", () => open());
document.addEventListener("keydown", (event) => {
  const isForUs = !event.isComposing && !document.querySelector("dialog[open]");
  if (event.key === "Escape" && isForUs) conversations.current.stop();
});

watchModels(drawing.now);
ignoreRepeatedPresses();
// On a slow line, the user may have begun to type before the scripts came. This also draws the page.
conversations.current.text += composer.text;
connect();
