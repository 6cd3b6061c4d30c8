// Whether the server can be used: its state in the header, and the form for an API key.

import { forgetKey, hasKey, setKey } from "../api.js";
import { $, counted, keepingFocus, onSubmit, setText } from "../dom.js";
import { isLocked, onOverview, refresh, server } from "../overview.js";

onOverview(() => {
  const locked = isLocked();
  keepingFocus([document.querySelector("[aria-selected=true]")], () => ($("key-form").hidden = !locked));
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
  // Copying from a page or a chat can bring invisible characters along.
  const key = $("key").value.replace(/\p{Default_Ignorable_Code_Point}/gu, "").trim();
  const [odd] = key.match(/[^ -~]/u) ?? [];
  if (!key) return setText($("key-error"), "Type or paste the key first.");
  if (odd) return setText($("key-error"), `A key cannot hold "${odd}" (${codePoint(odd)}). Copy it again.`);
  setKey(key);
  refresh();
});

$("key-change").addEventListener("click", () => {
  forgetKey();
  $("key").value = "";
  refresh();
});

function health() {
  if (server.error) return ["bad", "Offline"];
  const down = server.models.filter((model) => model.problem && !model.parts.length);
  if (down.length) return ["bad", `${counted(down.length, "model")} down`];
  const awaited = new Set(server.models.flatMap((model) => model.awaited));
  return awaited.size ? ["warn", `Waiting for ${counted(awaited.size, "model")}`] : ["good", "Ready"];
}

const codePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
