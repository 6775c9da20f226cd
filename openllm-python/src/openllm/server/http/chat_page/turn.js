// A turn is a message and its reply, as plain data that can be stored.

import { advise } from "./advice.js";
import { streamChat } from "./api.js";
import { newId } from "./ids.js";
import { dataUrlsOf, imagesOf } from "./image.js";
import { findModel } from "./models.js";
import { objection, sees } from "./sight.js";

/** A reply that arrives faster than this came in one piece, so its arrival says nothing of its speed. */
const MIN_STREAM_SECONDS = 0.05;
/** Stands for an earlier image that cannot be sent, so that the reply to it still makes sense. */
const UNSENT = "[An image, which is left out]";

export function newTurn(message, model, place) {
  return {
    id: newId(),
    place,
    time: Date.now(),
    prompt: message.prompt,
    images: imagesOf(message),
    /** Earlier images that the model could not see, or that the browser no longer had. */
    numUnsent: 0,
    /** Empty for a server's only model. */
    model,
    thinking: "",
    answer: "",
    error: "",
    /** null while the reply runs, then "stop", "length", "full", "stopped" or "error". */
    end: null,
    /** Counted by the chunk, which may hold several, until the server gives the true count. */
    numTokens: 0,
    isCountExact: false,
    secondsToFirst: null,
    secondsToLast: null,
  };
}

export function isTurn(value) {
  return [value.id, value.prompt, value.thinking, value.answer].every((text) => typeof text === "string");
}

export function hasReply(turn) {
  return Boolean(turn.answer.trim() || turn.thinking.trim());
}

export function isSameMessage(first, second) {
  const idsOf = (message) => imagesOf(message).map(({ id }) => id).join();
  return first.prompt === second.prompt && idsOf(first) === idsOf(second);
}

/** A turn with no answer is left out of the history: many chat templates insist that the roles alternate. */
export function answered(turns) {
  return turns.filter((turn) => turn.answer);
}

/** `urls` are the images' data URLs, by id. */
export function messagesOf(history, urls) {
  return history.flatMap((turn) => [userMessage(turn, urls), { role: "assistant", content: turn.answer }]);
}

/** Images go before the text, which is the order that models were trained on. */
function userMessage(turn, urls) {
  const sent = imagesOf(turn).filter(({ id }) => urls.has(id));
  const gaps = Array(imagesOf(turn).length - sent.length).fill(UNSENT);
  const text = [...gaps, turn.prompt].filter(Boolean).join("\n");
  if (!sent.length) return { role: "user", content: text };
  const parts = sent.map(({ id }) => ({ type: "image_url", image_url: { url: urls.get(id) } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

/** Throws if the turn's own images cannot be sent. */
async function requestFor(turn, { system, sampling, history }) {
  const problem = objection(turn.model, turn.images, history);
  if (problem) throw new Error(problem);
  const earlier = history.flatMap(imagesOf);
  const urls = await dataUrlsOf(sees(turn.model) ? [...earlier, ...turn.images] : []);
  const lost = turn.images.find(({ id }) => !urls.has(id));
  if (lost) throw new Error(`This browser no longer has “${lost.name}”. Use “Edit” to attach it again.`);
  turn.numUnsent = earlier.filter(({ id }) => !urls.has(id)).length;
  const opening = system ? [{ role: "system", content: system }] : [];
  const messages = [...opening, ...messagesOf(history, urls), userMessage(turn, urls)];
  return { ...sampling, model: turn.model || undefined, messages };
}

/** Stream the reply into the turn. It never throws: the turn says how it ended, unless it was aborted. */
export async function fillReply(turn, context, signal, onText) {
  const start = performance.now();
  let end = "stop";
  let request;
  try {
    request = await requestFor(turn, context);
    for await (const { choices, usage } of streamChat(request, signal)) {
      for (const { delta, finish_reason } of choices) {
        end = finish_reason ?? end;
        // A server with nothing to say sends empty deltas, to keep the connection open.
        if (!delta.content && !delta.reasoning_content) continue;
        addDelta(turn, delta, (performance.now() - start) / 1000);
        onText();
      }
      if (!usage) continue;
      Object.assign(turn, { numTokens: usage.completion_tokens, isCountExact: true });
      if (end === "length" && usage.total_tokens >= (findModel(turn.model)?.contextLength ?? Infinity)) end = "full";
    }
    turn.end = end;
  } catch (error) {
    if (signal.aborted) return;
    Object.assign(turn, { end: "error", error: request ? advise(error, request) : error.message });
  }
}

function addDelta(turn, delta, seconds) {
  turn.thinking += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  turn.numTokens += 1;
  turn.secondsToFirst ??= seconds;
  turn.secondsToLast = seconds;
}

/** The speed after the first token, so that neither the queue nor the prompt counts. */
export function tokensPerSecond({ numTokens, secondsToFirst, secondsToLast }) {
  const seconds = secondsToLast - secondsToFirst;
  return seconds > MIN_STREAM_SECONDS ? (numTokens - 1) / seconds : numTokens / secondsToLast;
}
