// Short messages about what an action did.

import { byId, element } from "./dom.js";

const SHOWN_MS = 6000;
const MOST = 4;
const CARRIED = "onbeat-toasts";

/** One that is "bad" or "warn" stays until it is dismissed. */
export function toast(text, tone = "good") {
  const dismiss = element("button", { type: "button", ariaLabel: "Dismiss" }, "✕");
  const made = element("div", { className: `toast ${tone}` }, element("span", {}, text), dismiss);
  dismiss.addEventListener("click", () => made.remove());
  const toasts = byId("toasts");
  toasts.append(made);
  if (toasts.children.length > MOST) toasts.firstElementChild.remove();
  if (tone !== "bad" && tone !== "warn") setTimeout(() => made.remove(), SHOWN_MS);
}

/** Goes to another page, and shows these `[text, tone]` there. */
export function leaveWith(url, ...messages) {
  sessionStorage.setItem(CARRIED, JSON.stringify(messages));
  location.assign(url);
}

export function showCarriedToasts() {
  const messages = JSON.parse(sessionStorage.getItem(CARRIED) ?? "[]");
  sessionStorage.removeItem(CARRIED);
  for (const message of messages) toast(...message);
}
