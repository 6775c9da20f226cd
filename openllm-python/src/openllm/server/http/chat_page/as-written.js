// Where Markdown would take a part of a number, a sum or a name for its own marks, and so change what a reply says.

const OPERAND_END = /[a-z\p{Script=Greek}\p{N})\]%!]$/iu;
const OPERAND_START = /^[a-z\p{Script=Greek}\p{N}(.$€£+\-−]/iu;

/** The marks around this token, if they are not there to style it: 2*3*4, x**2 + y**2, 3~4 or 5~6, __init__. */
export function literalMarks(token, before, after) {
  if (!["em", "strong", "del"].includes(token.type)) return null;
  const marks = token.raw.slice(0, (token.raw.length - token.text.length) / 2);
  const joinsOperands = OPERAND_END.test(before?.raw.slice(-2) ?? "") && OPERAND_START.test(token.text);
  const meetsNumber = /^\.?\d/.test(after?.raw ?? "") && OPERAND_END.test(token.text);
  return joinsOperands || meetsNumber || marks === "~" || /^__[a-z_]+__$/.test(token.raw) ? marks : null;
}

/** An item's marker, if a browser's own would clip it or differ from it: 86400., 007., or the plus of a sum. */
export function literalMarker(item) {
  const [marker] = item.raw.match(/\d+[.)]|\S/);
  return /^([-*]|[1-9]?\d[.)])$/.test(marker) ? null : marker;
}

/** Whether a row has more cells than the header, as with |x| in a cell. A table would drop the rest. */
export function overflows(table) {
  const cellsIn = (line) => line.replace(/\\./g, "").trim().replace(/^\||[|\s]+$/g, "").split("|").length;
  return table.raw.split("\n").some((line) => cellsIn(line) > table.header.length);
}
