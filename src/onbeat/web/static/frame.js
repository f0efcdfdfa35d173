// The menus, the theme switch, the sections, and the key that leads to the search.

import { byId, on } from "./dom.js";
import { chooseTheme } from "./preferences.js";

on("change", "#theme input", (choice) => chooseTheme(choice.value));

for (const type of ["click", "focusin"]) {
  document.addEventListener(type, (event) => {
    for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target);
  });
}

on("keydown", ".menu[open]", (menu, event) => {
  if (event.key !== "Escape") return;
  menu.open = false;
  menu.querySelector("summary").focus();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  const isTaken = event.ctrlKey || event.metaKey || event.target.closest("input, select, textarea, dialog");
  if (event.key !== "/" || !search || isTaken) return;
  event.preventDefault();
  search.focus();
  search.select();
});

// On a phone the sections scroll sideways, and this one may be out of sight.
const sections = byId("sections");
const current = sections.querySelector("[aria-current]");
if (current) sections.scrollLeft = current.offsetLeft - (sections.clientWidth - current.offsetWidth) / 2;
