// Buttons that call the API: one at a time, or for all the runs that are ticked.

import { call } from "./api.js";
import { byId, on, whileBusy } from "./dom.js";
import { refresh } from "./live.js";
import { leaveWith, toast } from "./toasts.js";

on("click", "[data-call]", (button) => {
  // A copy, because a live update may change the button while the question is open.
  const { call: url, method, done, ask, because, verb, then } = { ...button.dataset };
  act(button, async () => {
    if (ask && !(await confirmed(ask, because, verb))) return;
    const { changed } = await call(method, url);
    const message = changed === false ? ["Nothing changed: it was so already, or it is too late.", "calm"] : [done];
    if (then) return leaveWith(then, message);
    toast(...message);
    await refresh({ asked: true });
  });
});

on("click", "[data-retry-ticked]", (button) => {
  const ids = ticks(":checked").map((box) => box.value);
  act(button, async () => {
    const because = "Each starts afresh, with all its retries.";
    if (!(await confirmed(`Retry ${runs(ids.length)}?`, because, "Retry"))) return;
    const { count } = await call("POST", button.dataset.retryTicked, { ids });
    if (count === ids.length) toast(`Retrying ${runs(count)}.`);
    else toast(`Retrying ${count} of ${runs(ids.length)}. The others can no longer be retried.`, "warn");
    for (const box of ticks()) box.checked = false;
    await refresh({ asked: true });
  });
});

on("click", "[data-logout]", (button) => {
  act(button, async () => {
    await call("POST", button.dataset.logout);
    location.assign(byId("page").dataset.login);
  });
});

on("change", "[data-tick-all]", (all) => {
  for (const box of ticks()) box.checked = all.checked;
  countTicks();
});
on("change", "[data-tick]", countTicks);
document.addEventListener("patched", countTicks);

function act(button, work) {
  whileBusy(button, () => work().catch((error) => toast(error.message, "bad")));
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
  return `${count} ${count === 1 ? "run" : "runs"}`;
}
