// Makes the page equal to a newer copy, and touches only what differs.
//
// An element is known by its `id` or `data-key`, and else by its place. One with `data-still`
// belongs to the scripts or to the user, and is left alone.

// The user or a script sets these, so the server's copy says nothing about them.
const OWN_ATTRIBUTES = new Set(["open", "aria-disabled", "data-read"]);

/** `isHeld(list)` says that a list's rows may change, but not come, go or move. */
export function patch(old, fresh, isHeld) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
  } else if (!old.matches("[data-still], dialog[open]") && !old.isEqualNode(fresh)) {
    patchAttributes(old, fresh);
    patchChildren(old, fresh, isHeld);
  }
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// What was typed or ticked is a property, which no longer follows its attribute.
function patchAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !OWN_ATTRIBUTES.has(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !OWN_ATTRIBUTES.has(name)) old.setAttribute(name, value);
  }
}

function patchChildren(old, fresh, isHeld) {
  const spare = new Map();
  for (const child of old.childNodes) {
    const key = keyOf(child);
    spare.has(key) ? spare.get(key).push(child) : spare.set(key, [child]);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const twin = spare.get(keyOf(child))?.shift();
    if (twin) patch(twin, child, isHeld);
    return twin ?? child;
  });
  const gone = [...spare.values()].flat();
  if (old.hasAttribute("data-rows") && isHeld(old)) return;
  for (const child of gone) child.remove();
  arrange(old, wanted);
}

// A node that is moved loses its focus, selection and scroll, so the others move around it.
function arrange(parent, wanted) {
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next || (child.parentNode === parent && isInUse(child))) {
      next = child.nextSibling;
    } else {
      parent.insertBefore(child, next);
    }
  }
}

function isInUse(node) {
  return node.nodeType === Node.ELEMENT_NODE && (node.contains(document.activeElement) || isSelected(node));
}

// Blank text has a key of its own, so that indentation never takes the place of words.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return `${node.nodeName} ${node.data.trim() === ""}`;
  return `${node.nodeName} ${node.getAttribute("id") ?? node.getAttribute("data-key") ?? ""}`;
}
