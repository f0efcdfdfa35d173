// Applies a page's filters as they are typed, and keeps them in its address.

import { debounced, on } from "./dom.js";
import { refresh } from "./live.js";

const TYPING_MS = 250;

const applySoon = debounced(apply, TYPING_MS);
on("input", "#filters", (form) => applySoon(form));

on("submit", "#filters", (form, event) => {
  event.preventDefault();
  apply(form);
});

function apply(form) {
  const fields = [...form.elements].filter((field) => field.name);
  const given = fields.map((field) => [field.name, valueOf(field)]).filter(([, value]) => value);
  const url = new URL(form.action);
  url.search = new URLSearchParams(given);
  history.replaceState(null, "", url);
  refresh({ asked: true });
}

// A time goes into the address in UTC, so that a link shows the same rows in every zone.
function valueOf(field) {
  if (field.type !== "datetime-local" || !field.value) return field.value.trim();
  return new Date(field.value).toISOString().replace(".000Z", "Z");
}
