// The form for a stored job. It changes only the keys whose fields were changed, in the table as
// the store has it now, so that it undoes neither a colleague's edit nor a key that it cannot show.

import { call, parseExactly, sentence, withQuery } from "./api.js";
import { byId, on, onSubmit } from "./dom.js";
import { readShards } from "./overrides.js";
import { preview } from "./preview.js";
import { leaveWith } from "./toasts.js";

const COMMAND_KEYS = ["command", "env", "cwd"];
const HTTP_KEYS = ["url", "method", "headers", "body"];

const READERS = {
  command: (text, form) => ("array" in form.dataset && jsonArray(text)) || text,
  env: (text) => pairs(text, "=", "Environment", "NAME=value"),
  headers: (text) => pairs(text, /:\s*/, "Headers", "Name: value"),
  retries: (text) => (/^\d+$/.test(text) ? Number(text) : text),
  // A table may give seconds as a number.
  timeout: (text) => (/^\d+(\.\d+)?$/.test(text) ? Number(text) : text),
  shards: readShards,
};

on("change", "#editor [name=kind]", (choice) => showKind(choice.form));

// Some browsers restore the choice when the page is loaded again.
addEventListener("pageshow", () => {
  if (!byId("editor")) return;
  showKind(byId("editor"));
  preview(byId("editor"));
});

onSubmit("#editor", async (form) => {
  const editing = "editing" in form.dataset;
  const name = editing ? form.elements.job.value : form.elements.job.value.trim();
  const url = withQuery(form.dataset.url, { name });
  const table = editing ? (await call("GET", url)).table : {};
  applyChanges(form, table);
  const { warnings } = await call("PUT", url, { table, create: !editing });
  const done = [`${editing ? "Saved" : "Created"} ${name}.`];
  leaveWith(withQuery(form.dataset.jobPage, { name }), done, ...warnings.map((text) => [sentence(text), "warn"]));
});

function showKind(form) {
  for (const group of form.querySelectorAll("[data-kind]")) {
    group.disabled = group.dataset.kind !== form.elements.kind.value;
  }
}

function applyChanges(form, table) {
  const isHttp = form.elements.kind.value === "http";
  for (const key of isHttp ? COMMAND_KEYS : ["http"]) delete table[key];
  if (isHttp) table.http = typeof table.http === "string" ? { url: table.http } : (table.http ?? {});
  for (const field of form.querySelectorAll(".field :is(input, select, textarea):enabled")) {
    if (field.name === "job" || !isChanged(field)) continue;
    const text = field.name === "body" ? field.value : field.value.trim();
    const owner = HTTP_KEYS.includes(field.name) ? table.http : table;
    if (field.name === "schedule") setSchedule(table, text);
    else if (text) owner[field.name] = READERS[field.name]?.(text, form) ?? text;
    else delete owner[field.name];
  }
}

function isChanged(field) {
  if (field.tagName !== "SELECT") return field.value !== field.defaultValue;
  return field.value !== (field.querySelector("[selected]")?.value ?? "");
}

function setSchedule(table, text) {
  const interval = /^every\s+(.*)/i.exec(text)?.[1];
  const isCron = text && !interval;
  if (isCron) table.cron = text;
  else for (const key of ["cron", "dialect"]) delete table[key];
  if (interval) table.every = interval;
  else for (const key of ["every", "mode"]) delete table[key];
}

// A shell's command may begin with a bracket too, as in `[ -f ready ] && go`.
function jsonArray(text) {
  try {
    const value = parseExactly(text);
    return Array.isArray(value) ? value : null;
  } catch {
    return null;
  }
}

function pairs(text, separator, label, shape) {
  const entries = text.split("\n").flatMap((line, index) => {
    if (!line.trim()) return [];
    const found = line.match(separator);
    // By its number, since the line may hold a secret.
    if (!found?.index) throw new Error(`${label}: write line ${index + 1} as ${shape}.`);
    return [[line.slice(0, found.index).trim(), line.slice(found.index + found[0].length)]];
  });
  return Object.fromEntries(entries);
}
