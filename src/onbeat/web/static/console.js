// The script of every page but the login.

import "./actions.js";
import "./editor.js";
import "./filters.js";
import "./frame.js";
import "./overrides.js";
import "./tips.js";
import { keepLive, refresh } from "./live.js";
import { tellZone } from "./preferences.js";
import { showCarriedToasts } from "./toasts.js";

showCarriedToasts();
keepLive();
if (tellZone()) refresh();
