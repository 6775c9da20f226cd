// The server words its refusals for programmers. This adds the cure, by the names that the page's controls have.

import { labelOf } from "./settings.js";

const TOO_LONG = {
  message: "This message is too long for the model. Shorten it with “Edit”, or “Remove” it.",
  history: "This conversation is full. Start a “New chat”, or “Remove” some earlier messages.",
  images: "This message is too much for the model. Use “Edit” to remove an image or to shorten it.",
  system: "The “System prompt” is too long for the model. Shorten it in Settings.",
};
const PROXY_LIMIT = "A proxy in front of the server refused images of this size. Attach smaller ones with “Edit”.";
/** About what an image takes of a context. */
const CHARACTERS_PER_IMAGE = 4000;

export function advise({ message, code, param, status }, request) {
  const hasImages = request.messages.some(({ content }) => Array.isArray(content));
  // Without a code, it is a proxy's. Many take only a megabyte unless they are told otherwise.
  if (status === 413 && !code && hasImages) return PROXY_LIMIT;
  if (code === "context_length_exceeded" || status === 413) {
    const room = message.match(/ask for (\d+) at most/)?.[1];
    const cause = message.replace(/[.:] shorten it.*/i, ".");
    if (!room || !request.max_new_tokens) return `${TOO_LONG[largestPart(request.messages)]} ${cause}`;
    return `“Max tokens” is too high. In Settings, empty it or lower it to ${room}. ${cause}`;
  }
  if (param === "model" || code === "model_not_found") return `${message} You can choose another model in the top bar.`;
  if (code === "overloaded") return `The server is busy. Choose “Retry” in a moment. ${message}`;
  if (hasImages && status === 400 && /\bimage/i.test(message)) {
    return `${message} Take an image out with “Edit”, or “Remove” its message.`;
  }
  const label = labelOf(param === "max_tokens" ? "max_new_tokens" : param);
  return label ? `Change “${label}” in Settings. ${message}` : message;
}

function largestPart(messages) {
  const last = messages.at(-1).content;
  const sizes = { [Array.isArray(last) ? "images" : "message"]: sizeOf(last), history: 0, system: 0 };
  for (const { role, content } of messages.slice(0, -1)) sizes[role === "system" ? role : "history"] += sizeOf(content);
  return Object.keys(sizes).reduce((a, b) => (sizes[b] > sizes[a] ? b : a));
}

function sizeOf(content) {
  if (!Array.isArray(content)) return content.length;
  return content.reduce((sum, part) => sum + (part.text?.length ?? CHARACTERS_PER_IMAGE), 0);
}
