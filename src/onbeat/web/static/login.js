// Exchanges the token for a session, and goes on to the page that was asked for.

import { call } from "./api.js";
import { onSubmit } from "./dom.js";
import { tellZone } from "./preferences.js";

tellZone();

onSubmit("#login", async (form) => {
  const { token, name } = Object.fromEntries(new FormData(form));
  const next = new URLSearchParams(location.search).get("next");
  // The server says where to go, as only a page of this console may be the target.
  const session = await call("POST", form.action, { token: token.trim(), name, next });
  location.replace(session.next);
});
