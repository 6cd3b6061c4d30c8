// Starts the page. Each view sets itself up when it is imported, and follows the overview from then on.

import { watchServer } from "./overview.js";
import "./parts/access.js";
import "./parts/notices.js";
import "./parts/tabs.js";
import "./views/call.js";
import "./views/chat.js";
import "./views/cloning.js";
import "./views/speech.js";
import "./views/transcribe.js";
import "./views/voices.js";
import "./views/workers.js";

// A button often turns into its opposite, so the second half of a double click must not reach it.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreRepeat, { capture: true });
watchServer();
