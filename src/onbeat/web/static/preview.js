// Says what a schedule means while it is typed.

import { call, sentence, withQuery } from "./api.js";
import { byId, debounced, element, on } from "./dom.js";

const TYPING_MS = 250;

let latest = 0;

const previewSoon = debounced(preview, TYPING_MS);
on("input", "[data-preview] :is([name=schedule], [name=timezone], [name=dialect])", (field) => previewSoon(field.form));

on("focusin", "[list=zones]", () => {
  const zones = byId("zones");
  if (zones.children.length) return;
  const names = new Set(["UTC", ...Intl.supportedValuesOf("timeZone")]);
  zones.append(...[...names].map((value) => element("option", { value })));
});

export async function preview(form) {
  const [schedule, timezone] = [form.elements.schedule.value.trim(), form.elements.timezone.value.trim()];
  const dialect = form.elements.dialect.value;
  const query = { schedule, timezone, ...(dialect && { dialect }) };
  const output = form.querySelector(".preview");
  const own = ++latest;
  let lines = [];
  let failed = false;
  try {
    if (schedule) lines = described(await call("GET", withQuery(form.dataset.preview, query)));
  } catch (error) {
    [lines, failed] = [[error.message], true];
  }
  // Answers may overtake one another.
  if (own !== latest) return;
  output.classList.toggle("bad", failed);
  output.replaceChildren(...lines);
}

function described({ in_words: words, timezone, next }) {
  const windows = next.length ? next.map((instant) => `${wallClock(instant)} ${timezone}`) : ["It never fires."];
  return [element("b", {}, sentence(words)), element("ul", {}, ...windows.map((text) => element("li", {}, text)))];
}

// As the server wrote it, since the browser's rules for that zone may be older.
function wallClock(instant) {
  const day = { timeZone: "UTC", weekday: "short", day: "numeric", month: "short", year: "numeric" };
  const date = new Date(instant.slice(0, 10)).toLocaleDateString("en-GB", day).replace(",", "");
  return `${date}, ${instant.slice(11, 19)}`;
}
