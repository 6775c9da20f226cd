// Markdown to DOM nodes. Only marked's lexer is used: every tag and attribute name is written in this file.

import { copyButton } from "./copy.js";
import { element, patchChildren } from "./dom.js";
import { Lexer } from "./vendor/marked.esm.js";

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
  def: () => [],
  paragraph: (token) => element("p", { dir: "auto" }, build(token.tokens)),
  // The page's own headings take the first two levels.
  heading: (token) => element(`h${Math.min(token.depth + 2, 6)}`, { dir: "auto" }, build(token.tokens)),
  blockquote: (token) => element("blockquote", {}, build(token.tokens)),
  list: ({ ordered, start, items }) => element(ordered ? "ol" : "ul", ordered ? { start } : {}, build(items)),
  list_item: (token) => element("li", {}, build(token.tokens)),
  checkbox: (token) => element("input", { type: "checkbox", disabled: "", ...(token.checked && { checked: "" }) }),
  hr: () => element("hr"),
  br: () => element("br"),
  strong: (token) => element("strong", {}, build(token.tokens)),
  em: (token) => element("em", {}, build(token.tokens)),
  del: (token) => element("del", {}, build(token.tokens)),
  codespan: (token) => element("code", {}, [token.text]),
  escape: (token) => token.text,
  text: (token) => (token.tokens ? build(token.tokens) : decode(token.text)),
  link: (token) => (token.autolink ? link(token.href, [token.text]) : link(decode(token.href), build(token.tokens))),
  // Loading an image would let a reply send the conversation to any host, in the image's address.
  image: (token) => link(decode(token.href), [`Image: ${decode(token.text) || token.href}`]),
  html,
  code,
  table,
};

export function showMarkdown(container, source) {
  patchChildren(container, element("div", {}, parse(source)));
}

function parse(source) {
  try {
    return build(Lexer.lex(source, { gfm: true, breaks: true }));
  } catch {
    // A model that is stuck in a loop can nest quotes or lists until the stack overflows.
    return [verbatim(source)];
  }
}

function build(tokens) {
  return tokens.flatMap((token) => BUILDERS[token.type]?.(token) ?? token.raw);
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

function link(address, children) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!LINK_PROTOCOLS.includes(url?.protocol)) return children;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function code(token) {
  const language = element("span", {}, [token.lang?.split(/\s/)[0] || "text"]);
  const listing = element("pre", { tabindex: 0 }, [element("code", {}, [token.text])]);
  // The block may grow after this, so its text is read at the click.
  const button = copyButton(() => button.closest("figure").querySelector("pre").textContent);
  return element("figure", { class: "code" }, [element("figcaption", {}, [language, button]), listing]);
}

function table(token) {
  const cell = ({ header, align, tokens }) => element(header ? "th" : "td", { class: align ?? "" }, build(tokens));
  const row = (cells) => element("tr", {}, cells.map(cell));
  const parts = [element("thead", {}, [row(token.header)]), element("tbody", {}, token.rows.map(row))];
  return element("div", { class: "table", tabindex: 0 }, [element("table", {}, parts)]);
}
