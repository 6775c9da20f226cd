// Making and updating nodes. A string always becomes a text node, so nothing is ever parsed as HTML.

const MIN_PAUSE_MS = 40;
/** The model may be running on this same processor, so drawing gets about a tenth of one core. */
const PAUSE_PER_DRAWING_MS = 10;

export function element(tag, attributes = {}, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

/** Show the text in the node, or hide the node if there is none. */
export function showText(node, text) {
  node.hidden = !text;
  if (node.textContent !== text) node.textContent = text;
}

/** Have a screen reader say this. */
export function announce(text) {
  document.querySelector("#announcer").textContent = text;
}

/** Moving a node that is already in place would cost it its focus. */
export function placeAt(parent, index, node) {
  const occupant = parent.children[index] ?? null;
  if (occupant !== node) parent.insertBefore(node, occupant);
}

/** Make the children of `shown` like those of `wanted`. Nodes that stay keep their focus, selection and scrolling. */
export function patchChildren(shown, wanted) {
  const olds = [...shown.childNodes];
  const news = [...wanted.childNodes];
  news.forEach((node, index) => (index < olds.length ? patch(olds[index], node) : shown.append(node)));
  for (const node of olds.slice(news.length)) node.remove();
}

function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown instanceof Text && wanted instanceof Text && wanted.data.startsWith(shown.data)) {
    shown.appendData(wanted.data.slice(shown.length));
  } else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    shown.replaceWith(wanted);
  } else if (!shown.matches(".copy")) {
    // That button keeps its own label, such as "Copied".
    patchChildren(shown, wanted);
  }
}

/** Ways to call `draw`: at once, or after a pause in proportion to the time that it last took. */
export function paced(draw) {
  let timer = null;
  let pause = 0;
  function now() {
    clearTimeout(timer);
    timer = null;
    const start = performance.now();
    draw();
    pause = Math.max(MIN_PAUSE_MS, PAUSE_PER_DRAWING_MS * (performance.now() - start));
  }
  return { now, soon: () => (timer ??= setTimeout(now, pause)) };
}
