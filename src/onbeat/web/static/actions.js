// Buttons that call the API: one at a time, or for all the runs that are ticked.

import { call, sentence } from "./api.js";
import { byId, on, whileBusy } from "./dom.js";
import { refresh } from "./live.js";
import { leaveWith, toast } from "./toasts.js";

// What an action returns if it goes to another page.
const LEAVING = Symbol("leaving");

on("click", "[data-call]", (button) => {
  // A copy, because a live update may change the button while the question is open.
  const { call: url, method, done, ask, because, verb, then } = { ...button.dataset };
  act(button, async () => {
    if (ask && !(await confirmed(ask, because, verb))) return;
    const message = outcome(await call(method, url), done);
    if (!then) return toast(...message);
    leaveWith(then, message);
    return LEAVING;
  });
});

on("click", "[data-retry-ticked]", (button) => {
  const versions = Object.fromEntries(ticks(":checked").map((box) => [box.value, box.dataset.version]));
  const ids = Object.keys(versions);
  act(button, async () => {
    const because = "Each starts afresh, with all its retries, once it is due.";
    if (!(await confirmed(`Retry ${runs(ids.length)}?`, because, "Retry"))) return;
    toast(...outcome(await call("POST", button.dataset.retryTicked, { ids, versions }), "Retrying {count}."));
    for (const box of ticks()) box.checked = false;
  });
});

on("click", "[data-logout]", (button) => {
  act(button, async () => {
    await call("POST", button.dataset.logout);
    location.assign(byId("page").dataset.login);
    return LEAVING;
  });
});

on("change", "[data-tick-all]", (all) => {
  for (const box of ticks()) box.checked = all.checked;
  countTicks();
});
on("change", "[data-tick]", countTicks);
document.addEventListener("patched", countTicks);

// A refusal usually means that the page is out of date, so it is refreshed after one too.
function act(button, work) {
  whileBusy(button, async () => {
    const result = await work().catch((error) => toast(error.message, "bad"));
    if (result !== LEAVING) await refresh({ asked: true });
  });
}

/** The text and tone that tell what a reply means. In `done`, "{count}" is the number of runs. */
function outcome({ changed, remark, count, left }, done) {
  if (remark) return [sentence(remark), changed ? "calm" : "warn"];
  if (left) {
    const why = "A run stays if it has changed meanwhile, or its key or shard has another. Retry one alone to see why.";
    return [`Retrying ${count} of ${runs(count + left)}. ${why}`, "warn"];
  }
  if (changed === false) return ["Nothing changed: it was so already, or it is too late.", "calm"];
  return [count === undefined ? done : done.replace("{count}", runs(count))];
}

function confirmed(question, because, verb) {
  const dialog = byId("confirm");
  byId("confirm-question").textContent = question;
  byId("confirm-because").textContent = because;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

function ticks(state = "") {
  return [...document.querySelectorAll(`[data-tick]${state}`)];
}

function countTicks() {
  const count = ticks(":checked").length;
  const [button, all] = [byId("retry-ticked"), document.querySelector("[data-tick-all]")];
  if (button) {
    button.disabled = !count;
    button.textContent = count ? `Retry ${count} selected` : "Retry selected";
  }
  if (all) {
    all.checked = count > 0 && count === ticks().length;
    all.indeterminate = count > 0 && !all.checked;
  }
}

function runs(count) {
  return `${count.toLocaleString("en")} ${count === 1 ? "run" : "runs"}`;
}
