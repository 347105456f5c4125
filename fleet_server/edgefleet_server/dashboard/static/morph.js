// Changes a part of the page into its newer form, and touches only what differs.
// Whatever the reader typed, ticked, opened or focused lives in nodes that stay.

const OURS = ["open", "aria-disabled", "tabindex"];
const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("data-key") ?? null;
const kindOf = (node) => `${node.nodeName} ${keyOf(node)}`;

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches("dialog[open], select:focus") && !old.isEqualNode(fresh)) {
    copyAttributes(old, fresh);
    copyChildren(old, fresh);
  }
}

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OURS.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function copyChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, kindOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = spare.get(kindOf(node))?.shift();
    if (twin) morph(twin, node);
    return twin ?? node;
  });
  for (const node of [...spare.values()].flat()) if (!node.matches?.("dialog[open]")) remove(node);
  // Moving a node takes its focus away, and closes a dialog. So the others move round it.
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(document.activeElement) || node.matches?.("dialog[open]")) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

// If it has the focus, its parent takes that, so that Tab goes on from the same place.
function remove(node) {
  if (node.contains(document.activeElement)) {
    Object.assign(node.parentElement, { tabIndex: -1 }).focus({ preventScroll: true });
  }
  node.remove();
}
