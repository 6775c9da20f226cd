// A conversation as a file.

import { element } from "./dom.js";
import { historyOf } from "./turn.js";

const FORMAT_VERSION = 1;
const DOWNLOAD_MS = 60_000;
const MARKS = /[\\`*_~#&<>[\]]/g;
const FENCES = /^( {0,3})(`{3,}(?!.*`)|~{3,})(.*)$/gm;

const WRITERS = {
  md: ({ title, turns }) => `${[`# ${title.replace(MARKS, "\\$&")}`, ...turns.flatMap(sections)].join("\n\n")}\n`,
  json: ({ title, turns, places }) => {
    const versions = places.map((entry) => entry.versions.map((turn) => describe(turn, turn === entry.turn)));
    const data = { version: FORMAT_VERSION, title, messages: historyOf(turns), turns: versions };
    return `${JSON.stringify(data, null, 2)}\n`;
  },
};

/** `extension` is "md" or "json". */
export function download(conversation, extension) {
  const name = conversation.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "Conversation";
  const href = URL.createObjectURL(new Blob([WRITERS[extension](conversation)]));
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** A message is plain text, and a fence keeps it so. */
function sections({ prompt, model, answer }) {
  const longest = (prompt.match(/`+/g) ?? []).reduce((length, run) => Math.max(length, run.length), 2);
  const fence = "`".repeat(longest + 1);
  const reply = answer ? [`## ${model || "The model"}`, withCodeClosed(answer)] : [];
  return ["## You", `${fence}text\n${prompt}\n${fence}`, ...reply];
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

function describe({ time, model, prompt, thinking, answer, end, error }, shown) {
  return { shown, time: new Date(time).toISOString(), model, prompt, thinking, answer, end, error };
}
