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
  const given = [...new FormData(form)].filter(([, value]) => value !== "");
  const url = new URL(form.action);
  url.search = new URLSearchParams(given);
  history.replaceState(null, "", url);
  refresh({ asked: true });
}
