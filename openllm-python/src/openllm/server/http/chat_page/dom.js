// Making and updating nodes. A string always becomes a text node, so nothing is ever parsed as HTML.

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
  } else if (!(shown instanceof HTMLButtonElement)) {
    // A button keeps its own label, such as "Copied".
    patchChildren(shown, wanted);
  }
}
