// Calls to the REST API, through which the pages make every change.

const PATIENCE_MS = 60_000;

/** The reply's JSON. A refusal is thrown, with a message for people. */
export async function call(method, url, body) {
  // The second asks for errors in the console's words, which name pages and not commands.
  const headers = { Accept: "application/json", "X-Onbeat-Console": "1" };
  if (method !== "GET") headers["X-CSRF-Token"] = document.getElementById("page")?.dataset.csrf ?? "";
  if (body !== undefined) headers["Content-Type"] = "application/json";
  let response, text;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    response = await fetch(url, { method, headers, signal, body: JSON.stringify(body) });
    text = await response.text();
  } catch {
    const doubt = method === "GET" ? "" : " Check whether this took effect before you try again.";
    throw new Error(`The console did not answer.${doubt}`);
  }
  if (response.ok) return parseExactly(text);
  throw Object.assign(new Error(refusal(response, text)), { status: response.status, details: detailsOf(text) });
}

/** JSON whose large numbers, such as ids, keep every digit when they are sent back. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => {
    if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
    if (JSON.rawJSON) return JSON.rawJSON(context.source);
    throw new Error(`This browser would round the number ${value}. Use a newer one.`);
  });
}

export function withQuery(url, values) {
  const result = new URL(url, location.href);
  for (const [name, value] of Object.entries(values)) result.searchParams.set(name, value);
  return result;
}

/** For onbeat's own messages, which begin in lower case and have no full stop. */
export function sentence(text) {
  const begun = text.replace(/^[a-z](?=[a-z]*[ :,])/, (letter) => letter.toUpperCase());
  return /[.?!]$/.test(begun) ? begun : `${begun}.`;
}

function detailsOf(text) {
  try {
    return JSON.parse(text).details;
  } catch {
    return [];
  }
}

function refusal(response, text) {
  if (response.status === 401 && document.getElementById("page")) {
    return "Your session has ended. Sign in again, in another tab to keep what you have typed.";
  }
  try {
    const { error, details } = JSON.parse(text);
    return [error, ...details].map(sentence).join("\n");
  } catch {
    // A proxy in front may answer in its own way.
    return `The request failed with status ${response.status}.`;
  }
}
