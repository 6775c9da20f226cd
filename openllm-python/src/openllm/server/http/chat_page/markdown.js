// Markdown to DOM nodes. Only marked's lexer is used: every tag and attribute name is written in this file.

import { literalMarker, literalMarks, overflows } from "./as-written.js";
import { colouredCode } from "./colours.js";
import { copyButton } from "./copy.js";
import { element, patchChildren } from "./dom.js";
import { Lexer } from "./vendor/marked.esm.js";

const DIALECT = { gfm: true, breaks: true };
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

// The lexer resolves numeric references, and leaves named ones to an HTML parser. These are the common ones.
const ENTITIES = new Map(
  Object.entries({
    amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", copy: "©", reg: "®", trade: "™",
    ndash: "–", mdash: "—", hellip: "…", larr: "←", rarr: "→", times: "×", deg: "°", le: "≤", ge: "≥",
  }),
);

const BUILDERS = {
  space: () => [],
  // Markdown hides these, and with them a list of sources, or "[Answer]: N/A".
  def: (token) => element("p", { dir: "auto" }, build(Lexer.lexInline(token.raw.trim(), DIALECT))),
  paragraph: (token) => element("p", { dir: "auto" }, build(token.tokens)),
  // The page's own headings take the first two levels.
  heading: (token) => element(`h${Math.min(token.depth + 2, 6)}`, { dir: "auto" }, build(token.tokens)),
  blockquote: (token) => element("blockquote", {}, build(token.tokens)),
  list: ({ ordered, start, items }) => element(ordered ? "ol" : "ul", ordered ? { start } : {}, build(items)),
  checkbox: (token) => element("input", { type: "checkbox", disabled: "", ...(token.checked && { checked: "" }) }),
  hr: () => element("hr"),
  br: () => element("br"),
  strong: (token) => element("strong", {}, build(token.tokens)),
  em: (token) => element("em", {}, build(token.tokens)),
  del: (token) => element("del", {}, build(token.tokens)),
  codespan: (token) => element("code", {}, [token.text]),
  escape: (token) => token.text,
  text: (token) => (token.tokens ? build(token.tokens) : decode(token.text)),
  // Loading an image would let a reply send the conversation to any host, in the image's address.
  image: (token) => link(decode(token.href), [`Image: ${decode(token.text) || token.href}`]),
  link: (token) => (token.autolink ? link(token.href, [token.text]) : link(decode(token.href), build(token.tokens))),
  list_item: item,
  html,
  code,
  table: (token) => (overflows(token) ? verbatim(token.raw.trimEnd()) : table(token)),
};

export function showMarkdown(container, source) {
  patchChildren(container, element("div", {}, parse(source)));
}

function parse(source) {
  try {
    return build(Lexer.lex(source, DIALECT));
  } catch {
    // A model that is stuck in a loop can nest quotes or lists until the stack overflows.
    return [verbatim(source)];
  }
}

function build(tokens) {
  return tokens.flatMap((token, index) => {
    const marks = literalMarks(token, tokens[index - 1], tokens[index + 1]);
    return marks ? [marks, ...build(token.tokens), marks] : (BUILDERS[token.type]?.(token) ?? token.raw);
  });
}

function decode(text) {
  return text.replace(/&(\w+);/g, (reference, name) => ENTITIES.get(name) ?? reference);
}

function verbatim(text) {
  return element("p", { class: "verbatim" }, [text]);
}

/** HTML is shown as it was written, but for <br>, which is the only way to break a line in a table. */
function html(token) {
  if (token.block) return verbatim(token.text.trimEnd());
  return /^<br\s*\/?>$/i.test(token.text) ? element("br") : token.text;
}

/** Each item has its own number, or the browser would count on from the first. */
function item(token) {
  const marker = literalMarker(token);
  if (marker) return element("li", { class: "literal" }, [`${marker} `, ...build(token.tokens)]);
  const value = parseInt(token.raw);
  return element("li", Number.isNaN(value) ? {} : { value }, build(token.tokens));
}

/** Null for any other than a web or mail address, so that steps[0](a/b) stays as it was written. */
function link(address, children) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!LINK_PROTOCOLS.includes(url?.protocol)) return null;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function code(token) {
  const language = token.lang?.split(/\s/)[0] || "text";
  const listing = element("pre", { tabindex: 0 }, [colouredCode(token.text, language)]);
  // The block may grow after this, so its text is read at the click.
  const button = copyButton(() => button.closest("figure").querySelector("pre").textContent);
  const caption = element("figcaption", {}, [element("span", {}, [token.lang || language]), button]);
  return element("figure", { class: "code" }, [caption, listing]);
}

function table(token) {
  const cell = ({ header, align, tokens }) => element(header ? "th" : "td", { class: align ?? "" }, build(tokens));
  const row = (cells) => element("tr", {}, cells.map(cell));
  const parts = [element("thead", {}, [row(token.header)]), element("tbody", {}, token.rows.map(row))];
  return element("div", { class: "table", tabindex: 0 }, [element("table", {}, parts)]);
}
