// Makes and changes elements. A string always becomes text here, never HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

/** Equal text is left alone, since writing it again would drop a selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * Makes the children of `shown` equal to those of `wanted`, and keeps the nodes that it can.
 * Returns false if it stopped early, to spare a selection.
 */
export function patchChildren(shown, wanted) {
  const oldNodes = [...shown.childNodes];
  const newNodes = [...wanted.childNodes];
  for (const [index, node] of newNodes.entries()) {
    if (index >= oldNodes.length) shown.append(node);
    else if (!patch(oldNodes[index], node)) return false;
  }
  const surplus = oldNodes.slice(newNodes.length);
  if (surplus.some(isSelected)) return false;
  for (const node of surplus) node.remove();
  return true;
}

function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return true;
  if (shown instanceof Text && wanted instanceof Text && wanted.data.startsWith(shown.data)) {
    shown.appendData(wanted.data.slice(shown.length));
    return true;
  }
  const isSameTag = shown.cloneNode().isEqualNode(wanted.cloneNode());
  if (isSameTag) return patchChildren(shown, wanted);
  if (isSelected(shown)) return false;
  shown.replaceWith(wanted);
  return true;
}
