// Whether the server can be used: its state in the header, and the form for an API key.

import { forgetKey, hasKey, setKey } from "../api.js";
import { $, counted, onSubmit, setText } from "../dom.js";
import { onOverview, refresh, server } from "../overview.js";

onOverview(() => {
  const locked = server.error?.status === 401;
  $("key-form").hidden = !locked;
  $("key-change").hidden = locked || !hasKey();
  $("views").hidden = locked;
  setText($("key-error"), locked && hasKey() ? "The server does not know that key." : "");
  setText($("server-error"), server.error && !locked ? `${server.error.message} Trying again…` : "");
  if (locked) {
    forgetKey();
    $("key").select();
    $("key").focus();
  }
  const [tone, text] = locked ? ["warn", "Key needed"] : health();
  $("health").dataset.tone = tone;
  setText($("health"), text);
});

onSubmit($("key-form"), () => {
  setKey($("key").value.trim());
  refresh();
});

$("key-change").addEventListener("click", () => {
  forgetKey();
  $("key").value = "";
  refresh();
});

function health() {
  if (server.error) return ["bad", "Offline"];
  const awaited = new Set(server.models.flatMap((model) => model.awaited));
  return awaited.size ? ["warn", `Waiting for ${counted(awaited.size, "model")}`] : ["good", "Ready"];
}
