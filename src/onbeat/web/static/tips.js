// Shows an element's `data-tip` under the pointer, and a chart's values under the arrow keys.

import { byId, on } from "./dom.js";

const MARGIN = 8;

let subject = null;

document.addEventListener("pointerover", (event) => show(event.target.closest("[data-tip]")));
document.documentElement.addEventListener("pointerleave", (event) => event.pointerType === "touch" || show(null));
document.addEventListener("patched", () => show(subject?.isConnected ? subject : null));
document.addEventListener("keydown", (event) => event.key === "Escape" && show(null));
addEventListener("scroll", () => show(subject?.hasAttribute("data-read") ? subject : null), { passive: true });

on("keydown", ".chart", (chart, event) => {
  const columns = [...chart.querySelectorAll(".column")];
  const last = columns.length - 1;
  const at = columns.findIndex((column) => column.hasAttribute("data-read"));
  if (event.key === "Enter" && columns[at]?.hasAttribute("href")) location.assign(columns[at].getAttribute("href"));
  const wanted = { ArrowLeft: at < 0 ? last : at - 1, ArrowRight: at < 0 ? last : at + 1, Home: 0, End: last }[event.key];
  if (wanted === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  read(chart, columns[Math.min(Math.max(wanted, 0), last)]);
});

on("focusout", ".chart", (chart) => read(chart, null));

function read(chart, column) {
  chart.querySelector("[data-read]")?.removeAttribute("data-read");
  column?.setAttribute("data-read", "");
  show(column);
}

function show(target) {
  const tip = byId("tip");
  subject = target;
  tip.hidden = !target;
  if (!target) return;
  if (tip.textContent !== target.dataset.tip) tip.textContent = target.dataset.tip;
  const box = target.getBoundingClientRect();
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - MARGIN;
  const above = box.top - tip.offsetHeight - MARGIN;
  tip.style.left = `${Math.max(Math.min(box.left + (box.width - tip.offsetWidth) / 2, rightmost), MARGIN)}px`;
  tip.style.top = `${above < MARGIN ? box.bottom + MARGIN : above}px`;
}
