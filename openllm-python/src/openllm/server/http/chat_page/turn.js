// A turn is a message and its reply, as plain data that can be stored.

import { advise } from "./advice.js";
import { streamChat } from "./api.js";
import { findModel } from "./models.js";

/** A reply that arrives faster than this came in one piece, so its arrival says nothing of its speed. */
const MIN_STREAM_SECONDS = 0.05;

/** Not `randomUUID`, which a page on plain HTTP lacks. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

export function newTurn(prompt, model, place) {
  return {
    id: newId(),
    place,
    time: Date.now(),
    prompt,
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

/** A turn with no answer is left out: many chat templates insist that the roles alternate. */
export function historyOf(turns) {
  return turns.filter((turn) => turn.answer).flatMap(({ prompt, answer }) => [
    { role: "user", content: prompt },
    { role: "assistant", content: answer },
  ]);
}

export function messagesFor(system, turns, prompt) {
  const opening = system ? [{ role: "system", content: system }] : [];
  return [...opening, ...historyOf(turns), { role: "user", content: prompt }];
}

/** Stream the reply into the turn. It never throws: the turn says how it ended, unless it was aborted. */
export async function fillReply(turn, request, signal, onText) {
  const start = performance.now();
  let end = "stop";
  try {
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
    if (!signal.aborted) Object.assign(turn, { end: "error", error: advise(error, request) });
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
