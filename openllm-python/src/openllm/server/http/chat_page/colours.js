// Code as coloured nodes.

import { element } from "./dom.js";
import highlighter from "./vendor/highlight.min.js";

/** A block is coloured afresh as it grows, and some grammars take more than linear time. */
const MAX_CHARACTERS = 30_000;

/** highlight.js answers in HTML, which has only these spans and escapes. It is read here, and never by the browser. */
const PIECES = /<span class="([^"]*)">|(<\/span>)|([^<]+)/g;
const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

/** A `code` element. It stays plain if the language is not known. */
export function colouredCode(text, language) {
  if (text.length > MAX_CHARACTERS || !highlighter.getLanguage(language)) return element("code", {}, [text]);
  const open = [element("code")];
  for (const [, names, closing, words] of highlighter.highlight(text, { language }).value.matchAll(PIECES)) {
    if (words) open.at(-1).append(words.replace(/&[#\w]+;/g, (escape) => ESCAPES[escape]));
    else if (closing) open.pop();
    else open.push(open.at(-1).appendChild(element("span", { class: names })));
  }
  return open[0];
}
