// The form for a stored job. It changes only the keys whose fields were changed, so that a key
// which it cannot show stays. The save is refused if somebody else has changed the job meanwhile.

import { call, parseExactly, sentence, withQuery } from "./api.js";
import { byId, element, on, onSubmit } from "./dom.js";
import { readShards } from "./overrides.js";
import { preview } from "./preview.js";
import { leaveWith } from "./toasts.js";

const COMMAND_KEYS = ["command", "env", "cwd"];
const HTTP_KEYS = ["url", "method", "headers", "body"];
// The keys of a table whose field has another name.
const FIELD_OF_KEY = { name: "job", cron: "schedule", every: "schedule", http: "url" };

const READERS = {
  after: (text) => {
    const names = text.split("\n").map((name) => name.trim()).filter(Boolean);
    return names.length > 1 ? names : names[0];
  },
  command: (text, form) => ("array" in form.dataset && jsonArray(text)) || text,
  env: (text) => pairs(text, "=", "NAME=value"),
  headers: (text) => pairs(text, /:\s*/, "Name: value"),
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

on("input", "#editor [aria-invalid]", clearMistake);

onSubmit("#editor", async (form) => {
  form.querySelectorAll("[aria-invalid]").forEach(clearMistake);
  const { version } = form.dataset;
  const name = version ? form.elements.job.value : form.elements.job.value.trim();
  for (const field of form.querySelectorAll("[required]:enabled")) {
    if (!field.value.trim()) showMistake(field, "Fill this in.");
  }
  stopAtMistakes(form);
  const url = withQuery(form.dataset.url, { name });
  const table = version ? (await call("GET", url)).table : {};
  applyChanges(form, table);
  stopAtMistakes(form);
  const { warnings } = await call("PUT", url, { table, version, create: !version }).catch((error) => {
    // Of a new job, only the name can be refused as a whole.
    const isName = !version && [400, 409].includes(error.status) && !error.details?.length;
    const details = isName ? [`name: ${error.message}`] : (error.details ?? []);
    stopAtMistakes(form, details.filter((detail) => !placeMistake(form, detail)));
    throw error;
  });
  const done = [`${version ? "Saved" : "Created"} ${name}.`];
  const notes = warnings.map((text) => [sentence(text), "warn"]);
  if (byId("overrides")) notes.push(["Its overrides are still in force.", "warn"]);
  leaveWith(withQuery(form.dataset.jobPage, { name }), done, ...notes);
});

/** Shows a detail such as "retries: ..." beside its key's field. False if the form has none. */
function placeMistake(form, detail) {
  const [, key, text] = /^(?:http\.)?(\w+): (.*)$/s.exec(detail) ?? [];
  const field = key && form.querySelector(`.field [name=${FIELD_OF_KEY[key] ?? key}]:enabled`);
  // The label says which option it is.
  if (field) showMistake(field, sentence(text.replace(/^\w+=(?=\S)/, "").replace(/^url /, "the URL ")));
  return Boolean(field);
}

function showMistake(field, text) {
  const id = `mistake-${field.name}`;
  if (byId(id)) return byId(id).append(`\n${text}`);
  field.after(element("p", { id, className: "field-mistake" }, text));
  field.setAttribute("aria-invalid", "true");
  field.setAttribute("aria-errormessage", id);
}

function clearMistake(field) {
  byId(`mistake-${field.name}`).remove();
  field.removeAttribute("aria-invalid");
  field.removeAttribute("aria-errormessage");
}

/** Throws if a field is marked, or if there are `others`, which belong to no field. */
function stopAtMistakes(form, others = []) {
  const marked = form.querySelector("[aria-invalid]");
  if (!marked && !others.length) return;
  // After the summary at the form's end has been scrolled to.
  if (marked) setTimeout(() => marked.focus());
  throw new Error([`Nothing was saved.${marked ? " Correct the marked fields." : ""}`, ...others.map(sentence)].join("\n"));
}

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
    try {
      if (field.name === "schedule") setSchedule(table, text);
      else if (text) owner[field.name] = READERS[field.name]?.(text, form) ?? text;
      else delete owner[field.name];
    } catch (error) {
      showMistake(field, error.message);
    }
  }
  if (table.dialect && !table.cron) showMistake(form.elements.dialect, "Only a cron expression has a dialect.");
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

function pairs(text, separator, shape) {
  const entries = text.split("\n").flatMap((line, index) => {
    if (!line.trim()) return [];
    const found = line.match(separator);
    // By its number, since the line may hold a secret.
    if (!found?.index) throw new Error(`Write line ${index + 1} as ${shape}.`);
    return [[line.slice(0, found.index).trim(), line.slice(found.index + found[0].length)]];
  });
  return Object.fromEntries(entries);
}
