// Calls to the server. Every error that they throw has a message for the user.

import { askForKey, keyHeaders } from "./key.js";
import { eventData } from "./sse.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";
const CUT_OFF = "The connection was lost before the reply ended. Check that the server is running, then try again.";
const NO_KEY = "This server needs an API key. Try again to enter it.";

export async function describeServer() {
  const { data: models } = await (await request("v1/models")).json();
  const { configuration } = await (await request("v1/metadata")).json();
  return {
    model: models[0].id,
    adapters: models.filter((model) => model.parent).map((model) => model.id),
    defaults: JSON.parse(configuration).generation_config,
  };
}

/** Yields the chunks of a chat completion. The last has its usage. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, n: 1, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const data of untilDone(response)) {
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
}

async function* untilDone(response) {
  try {
    for await (const data of eventData(response.body)) {
      if (data === "[DONE]") return;
      yield data;
    }
  } catch (cause) {
    throw new Error(CUT_OFF, { cause });
  }
  throw new Error(CUT_OFF);
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...keyHeaders() };
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error(UNREACHABLE, { cause });
  });
  if (response.ok) return response;
  // A proxy's error is not JSON.
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code !== "invalid_api_key") throw new Error(explain(error, response));
  if (await askForKey()) return request(path, options);
  throw new Error(NO_KEY);
}

function explain(error, { status, statusText }) {
  if (!error?.message) return `The server answered ${`${status} ${statusText}`.trim()}. Check that it is running.`;
  if (error.code === "context_length_exceeded") return `${error.message} The prompt includes all earlier messages.`;
  return error.message;
}
