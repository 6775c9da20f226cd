// The server words its refusals for programmers. This adds the cure, by the names that the page's controls have.

import { labelOf } from "./settings.js";

const TOO_LONG = {
  message: "This message is too long for the model. Shorten it with “Edit”, or “Remove” it.",
  history: "This conversation is full. Start a “New chat”, or “Remove” some earlier messages.",
  system: "The “System prompt” is too long for the model. Shorten it in Settings.",
};

export function advise({ message, code, param, status }, request) {
  if (code === "context_length_exceeded" || status === 413) {
    const room = message.match(/ask for (\d+) at most/)?.[1];
    const cause = message.replace(/[.:] shorten it.*/i, ".");
    if (!room || !request.max_new_tokens) return `${TOO_LONG[largestPart(request.messages)]} ${cause}`;
    return `“Max tokens” is too high. In Settings, empty it or lower it to ${room}. ${cause}`;
  }
  if (param === "model" || code === "model_not_found") return `${message} You can choose another model in the top bar.`;
  if (code === "overloaded") return `The server is busy. Choose “Retry” in a moment. ${message}`;
  const label = labelOf(param === "max_tokens" ? "max_new_tokens" : param);
  return label ? `Change “${label}” in Settings. ${message}` : message;
}

function largestPart(messages) {
  const sizes = { message: messages.at(-1).content.length, history: 0, system: 0 };
  for (const { role, content } of messages.slice(0, -1)) sizes[role === "system" ? role : "history"] += content.length;
  return Object.keys(sizes).reduce((a, b) => (sizes[b] > sizes[a] ? b : a));
}
