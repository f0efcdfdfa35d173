// Small helpers for the document.

/** Listens on the document, so that elements which a live update adds need no setting up. */
export function on(type, selector, handler) {
  const listener = (event) => {
    const target = event.target.closest?.(selector);
    if (target) handler(target, event);
  };
  document.addEventListener(type, listener);
}

/** Strings among the children become text, and never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function byId(id) {
  return document.getElementById(id);
}

/** Calls `action` once the calls have paused. */
export function debounced(action, milliseconds) {
  let timer;
  return (...values) => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds, ...values);
  };
}

/** Ignores presses meanwhile. Not by `disabled`, which would take the focus from the button. */
export async function whileBusy(button, work) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  try {
    await work();
  } finally {
    button.ariaDisabled = null;
  }
}

/** Sends a form by `work`, and shows in the form why that failed. */
export function onSubmit(selector, work) {
  on("submit", selector, (form, event) => {
    event.preventDefault();
    const mistake = form.querySelector(".mistake");
    whileBusy(form.querySelector(".primary"), async () => {
      mistake.hidden = true;
      try {
        await work(form);
      } catch (error) {
        mistake.textContent = error.message;
        mistake.hidden = false;
        mistake.scrollIntoView({ block: "nearest" });
      }
    });
  });
}
