// Keeps the page up to date by fetching it again, and says so when it cannot.

import { byId, element } from "./dom.js";
import { isSelected, patch } from "./patch.js";

const INTERVAL_MS = 3000;
const AWAITING_MS = 700;
const PATIENCE_MS = 20_000;
// Rows stay in place for this long after the pointer has moved over them.
const AIMING_MS = 2500;

let timer, request;
let shownAt = new Date();
let aim = { list: null, at: 0 };

export function keepLive() {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  document.addEventListener("pointermove", (event) => {
    aim = { list: event.target.closest?.("[data-rows]"), at: performance.now() };
  });
  addEventListener("pageshow", (event) => event.persisted && refresh());
  showLiveStatus(false);
  schedule();
}

/** `asked` means that the user has just done something, and expects the rows to change. */
export async function refresh({ asked = false } = {}) {
  clearTimeout(timer);
  request?.abort();
  const own = (request = new AbortController());
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]);
  const answer = await fetchPage(signal).catch(() => null);
  if (own.signal.aborted) return;
  schedule();
  show(answer, asked);
}

function schedule() {
  const delay = document.querySelector("[data-awaited]") ? AWAITING_MS : INTERVAL_MS;
  timer = setTimeout(() => document.hidden || refresh(), delay);
}

async function fetchPage(signal) {
  const response = await fetch(location.href, { headers: { Accept: "text/html" }, redirect: "manual", signal });
  // Only a login leads away from a page. It may be the hosting application's, and on another host.
  if (response.type === "opaqueredirect") return { needsLogin: true };
  const copy = new DOMParser().parseFromString(await response.text(), "text/html");
  return { status: response.status, copy };
}

function show(answer, asked) {
  const page = byId("page");
  const fresh = answer?.copy?.getElementById("page");
  if (answer?.needsLogin) {
    const next = new URLSearchParams({ next: location.pathname + location.search });
    warn("Your session has ended.", element("a", { href: `${page.dataset.login}?${next}` }, "Sign in again"));
  } else if (!fresh) {
    warn("The console is not answering.");
  } else if (answer.status === 200 || page.dataset.status !== "200") {
    update(page, fresh, asked);
    document.title = answer.copy.title;
  } else if (answer.status === 503) {
    // What was last known is of more use than an error page.
    warn("The store is not answering.");
  } else {
    warn(fresh.querySelector(".fault p").textContent);
  }
}

function update(page, fresh, asked) {
  const restoreFocus = rememberFocus();
  let holding = false;
  patch(page, fresh, (list) => {
    const held = !asked && isInUse(list);
    holding ||= held;
    return held;
  });
  shownAt = new Date();
  byId("stale").hidden = true;
  restoreFocus();
  showLiveStatus(holding);
  document.dispatchEvent(new Event("patched"));
}

/** Returns a function that, if the focused element has gone, focuses the link that took its place. */
function rememberFocus() {
  const focused = document.activeElement;
  const ancestors = [];
  for (let each = focused.parentElement; each; each = each.parentElement) ancestors.push(each);
  return () => {
    if (focused.isConnected && !focused.closest("[hidden]")) return;
    const home = ancestors.find((each) => each.isConnected);
    // Never a button, whose next press would act on something that the user did not choose.
    const hasHeir = focused.matches("a, summary") && home.closest("#main section");
    const alike = hasHeir ? [...home.querySelectorAll(focused.localName)] : [];
    const heir = alike.find((each) => each.textContent === focused.textContent) ?? alike[0];
    (heir ?? byId("main")).focus({ preventScroll: true });
  };
}

// Were its rows to shift, a click could land on another run's button.
function isInUse(list) {
  const aimed = aim.list === list && performance.now() - aim.at < AIMING_MS;
  return aimed || isSelected(list) || Boolean(list.querySelector(":checked, :focus-visible"));
}

function showLiveStatus(holding) {
  if (byId("page").dataset.status === "503") setLiveStatus("bad", "Store is down");
  else setLiveStatus(holding ? "busy" : "good", holding ? "Live, rows held" : "Live");
}

function setLiveStatus(tone, text) {
  byId("pulse").className = `pulse ${tone}`;
  byId("pulse").lastElementChild.textContent = text;
}

function warn(cause, remedy = "") {
  const banner = byId("stale");
  const time = shownAt.toLocaleTimeString("en-GB", { timeZoneName: "short" });
  const text = `${cause} This page is as of ${time}.`;
  // A screen reader would repeat it at every attempt.
  if (banner.hidden || banner.firstChild?.data !== text) banner.replaceChildren(text, remedy);
  banner.hidden = false;
  setLiveStatus("warn", "Not live");
}
