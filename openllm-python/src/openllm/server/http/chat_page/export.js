// A conversation as a file.

import { element } from "./dom.js";
import { dataUrlsOf, imagesOf } from "./image.js";
import { answered, messagesOf } from "./turn.js";

const FORMAT_VERSION = 1;
const DOWNLOAD_MS = 60_000;
const MARKS = /[\\`*_~#&<>[\]]/g;
const FENCES = /^( {0,3})(`{3,}(?!.*`)|~{3,})(.*)$/gm;

const WRITERS = {
  md: async ({ title, turns }) => {
    const urls = await dataUrlsOf(turns.flatMap(imagesOf));
    // The images' data comes last, so that the file can still be read as text.
    const sources = [...urls].map(([id, url]) => `[image-${id}]: ${url}`);
    return `${[`# ${asText(title)}`, ...turns.flatMap((turn) => sections(turn, urls)), ...sources].join("\n\n")}\n`;
  },
  json: async ({ title, turns, places }) => {
    const all = places.flatMap((entry) => entry.versions).flatMap(imagesOf);
    const urls = await dataUrlsOf(all);
    const images = Object.fromEntries(all.map(({ id, name }) => [id, { name, url: urls.get(id) ?? null }]));
    const versions = places.map((entry) => entry.versions.map((turn) => describe(turn, turn === entry.turn)));
    const messages = messagesOf(answered(turns), urls);
    const data = { version: FORMAT_VERSION, title, messages, turns: versions, images };
    return `${JSON.stringify(data, null, 2)}\n`;
  },
};

/** `extension` is "md" or "json". */
export async function download(conversation, extension) {
  const name = conversation.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "Conversation";
  const href = URL.createObjectURL(new Blob([await WRITERS[extension](conversation)]));
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

function asText(line) {
  return line.replace(/\s+/g, " ").replace(MARKS, "\\$&");
}

/** A message is plain text, and a fence keeps it so. */
function sections(turn, urls) {
  const { prompt, model, answer } = turn;
  const images = imagesOf(turn).map(({ id, name }) =>
    urls.has(id) ? `![${asText(name)}][image-${id}]` : `No longer in this browser: ${asText(name)}`,
  );
  const longest = (prompt.match(/`+/g) ?? []).reduce((length, run) => Math.max(length, run.length), 2);
  const fence = "`".repeat(longest + 1);
  const reply = answer ? [`## ${model || "The model"}`, withCodeClosed(answer)] : [];
  return ["## You", ...images, ...(prompt ? [`${fence}text\n${prompt}\n${fence}`] : []), ...reply];
}

/** A reply that was stopped in a block of code would take in the messages after it. */
function withCodeClosed(answer) {
  let open = null;
  for (const [, indent, fence, rest] of answer.matchAll(FENCES)) {
    if (!open) open = { indent, fence };
    else if (fence.startsWith(open.fence) && !rest.trim()) open = null;
  }
  return open ? `${answer}\n${open.indent}${open.fence}` : answer;
}

function describe(turn, shown) {
  const { time, model, prompt, thinking, answer, end, error } = turn;
  const images = imagesOf(turn).map(({ id }) => id);
  return { shown, time: new Date(time).toISOString(), model, prompt, images, thinking, answer, end, error };
}
