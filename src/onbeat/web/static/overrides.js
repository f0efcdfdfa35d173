// The dialogs that override a job's schedule, its shards and its limits, or pause a partition.

import { call, parseExactly } from "./api.js";
import { byId, on, onSubmit } from "./dom.js";
import { refresh } from "./live.js";
import { preview } from "./preview.js";
import { toast } from "./toasts.js";

// Such a schedule has no zone and no dialect.
const INTERVAL = /^\s*(@?every\s|rate\()/i;

on("click", "[data-open]", (button) => {
  const dialog = byId(button.dataset.open);
  const form = dialog.querySelector("form");
  form.reset();
  form.querySelector(".mistake").hidden = true;
  dialog.showModal();
  if (!form.dataset.preview) return;
  offerZone(form);
  preview(form);
});

on("input", "[data-form=schedule] [name=schedule]", (field) => offerZone(field.form));

on("click", "[data-close]", (button) => button.closest("dialog").close());

onSubmit("[data-form=schedule]", (form) => {
  const { schedule, timezone, dialect } = form.elements;
  const text = schedule.value.trim();
  if (timezone.disabled) return override(form, { schedule: text });
  return override(form, { schedule: text, timezone: timezone.value.trim(), dialect: dialect.value || null });
});

onSubmit("[data-form=shards]", (form) => override(form, { shards: readShards(form.elements.shards.value) }));

onSubmit("[data-form=limits]", (form) => {
  const filled = [...form.querySelectorAll("input")].filter((input) => input.value.trim());
  if (!filled.length) throw new Error("Fill in a limit to change.");
  const read = (input) => (input.type === "number" ? input.valueAsNumber : input.value.trim());
  return override(form, Object.fromEntries(filled.map((input) => [input.name, read(input)])));
});

onSubmit("[data-form=partition]", (form) => {
  const partition = encodeURIComponent(form.elements.partition.value.trim());
  return save(form, "POST", `${form.dataset.url}&partition=${partition}`);
});

export function readShards(typed) {
  const text = typed.trim();
  if (text === "per-node") return text;
  try {
    const value = parseExactly(text);
    if (Number.isInteger(value) || Array.isArray(value)) return value;
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
  }
  throw new Error(`The shards cannot be ${text}. Give a count, per-node, or a JSON array such as ["north", "south"].`);
}

function offerZone(form) {
  const { schedule, timezone, dialect } = form.elements;
  timezone.disabled = dialect.disabled = INTERVAL.test(schedule.value);
}

function override(form, body) {
  return save(form, "PUT", form.dataset.url, body);
}

async function save(form, method, url, body) {
  const { changed } = await call(method, url, body);
  form.closest("dialog").close();
  if (changed) toast(form.dataset.done);
  else toast("Nothing changed: it was so already.", "calm");
  await refresh({ asked: true });
}
