// A turn is a message and its reply, as plain data that can be stored.

import { streamChat } from "./api.js";

/** A reply that arrives faster than this came in one piece, so its arrival says nothing of its speed. */
const MIN_STREAM_SECONDS = 0.05;

export function newTurn(prompt, adapter) {
  return {
    prompt,
    adapter,
    thinking: "",
    answer: "",
    error: "",
    /** null while the reply runs, then "stop", "length", "stopped" or "error". */
    end: null,
    /** Counted by the chunk, which may hold several, until the server gives the true count. */
    numTokens: 0,
    isCountExact: false,
    secondsToFirst: null,
    secondsToLast: null,
  };
}

/** A turn with no answer is left out: many chat templates insist that the roles alternate. */
export function messagesFor(turns, system) {
  const history = turns.slice(0, -1).filter((turn) => turn.answer);
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...history.flatMap(({ prompt, answer }) => [
      { role: "user", content: prompt },
      { role: "assistant", content: answer },
    ]),
    { role: "user", content: turns.at(-1).prompt },
  ];
}

/** Stream the reply into the turn. It never throws: the turn says how it ended. */
export async function fillReply(turn, request, signal, onProgress) {
  const start = performance.now();
  let finishReason = "stop";
  try {
    for await (const { choices, usage } of streamChat(request, signal)) {
      for (const { delta, finish_reason } of choices) {
        addDelta(turn, delta, (performance.now() - start) / 1000);
        finishReason = finish_reason ?? finishReason;
      }
      if (usage) Object.assign(turn, { numTokens: usage.completion_tokens, isCountExact: true });
      onProgress();
    }
    turn.end = finishReason;
  } catch (error) {
    Object.assign(turn, signal.aborted ? { end: "stopped" } : { end: "error", error: error.message });
  }
}

function addDelta(turn, delta, seconds) {
  turn.thinking += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  if (!delta.role) turn.numTokens += 1;
  turn.secondsToFirst ??= seconds;
  turn.secondsToLast = seconds;
}

/** The speed after the first token, so that neither the queue nor the prompt counts. */
export function tokensPerSecond({ numTokens, secondsToFirst, secondsToLast }) {
  const seconds = secondsToLast - secondsToFirst;
  return seconds > MIN_STREAM_SECONDS ? (numTokens - 1) / seconds : numTokens / secondsToLast;
}
