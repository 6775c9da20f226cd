// Calls to the server. Every error that they throw has a message for the user.

import { askForKey, keyHeaders } from "./key.js";
import { eventData } from "./sse.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";
const CUT_OFF = "The connection was lost before the reply ended. Check that the server is running, then try again.";
const NO_KEY = "This server needs an API key. Try again to enter it.";

/** Those that chat, and their adapters. `name` is what a request calls one: a server's only model needs none. */
export async function listModels(options) {
  const { data } = await (await request("v1/models", options)).json();
  const models = data.filter((model) => model.kind === "generates" && !model.alias_of);
  const isAlone = models.filter((model) => !model.parent).length === 1;
  return models.map(({ id, parent, state, leaving, requests_waiting, max_model_len, images }) => ({
    id,
    parent,
    name: isAlone && !parent ? "" : id,
    state: leaving || state === "stored" ? (requests_waiting ? "waiting" : "stored") : state,
    contextLength: max_model_len,
    imageCaps: images,
  }));
}

/** A model's sampling settings. Asking for them loads it. */
export async function defaultsOf(model) {
  const response = await request("v1/metadata", { method: "POST", body: JSON.stringify({ model }) });
  return JSON.parse((await response.json()).configuration).generation_config;
}

/** Yields the chunks of a chat completion. The last has its usage. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, n: 1, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal, mayAskForKey: true });
  for await (const data of untilDone(response)) {
    const chunk = JSON.parse(data);
    if (chunk.error) throw refusal(chunk.error);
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

/** A refusal carries the server's `status`, `code` and `param`. */
async function request(path, options) {
  const { mayAskForKey, ...init } = options;
  const headers = { "Content-Type": "application/json", ...keyHeaders() };
  const response = await fetch(path, { ...init, headers }).catch((cause) => {
    throw new Error(UNREACHABLE, { cause });
  });
  if (response.ok) return response;
  // A proxy's error is not JSON.
  const error = (await response.json().catch(() => null))?.error;
  const { status, statusText } = response;
  if (error?.code === "invalid_api_key") {
    if (mayAskForKey && (await askForKey())) return request(path, options);
    throw refusal({ message: NO_KEY }, status);
  }
  const message = `The server answered ${`${status} ${statusText}`.trim()}. Check that it is running.`;
  throw refusal(error?.message ? error : { message }, status);
}

function refusal({ message, code, param }, status) {
  return Object.assign(new Error(message), { status, code, param });
}
