// The Voices tab: designing a voice, and the list in which voices are tried and deleted.

import { request } from "../api.js";
import { Speaker } from "../audio/speaker.js";
import { showVoiceSample } from "../code/samples.js";
import { $, drawList, el, onSubmit, reporting, setText, whileBusy } from "../dom.js";
import { checkVoiceName, onOverview, refresh, server, speechModelThat, unknownModels } from "../overview.js";
import { noteOn } from "../parts/picker.js";

const TRIAL = "Hello. This is how I sound when I read a sentence aloud.";
const NOT_ALLOWED = "This API key may not use any model that speaks in a custom voice.";

const speaker = new Speaker(drawTrial);
let tried = null;

onOverview(() => {
  const cloner = speechModelThat("clones");
  // A model that is still loading may turn out to have the ability.
  const allKnown = !unknownModels().length;
  const noDesigner = allKnown && !speechModelThat("designs");
  $("voices-no-cloner").hidden = !allKnown || Boolean(cloner) || server.limited;
  $("voices-no-designer").hidden = !noDesigner || server.limited;
  $("design-save").hidden = noDesigner;
  for (const field of [$("design-name"), $("design-prompt")]) field.disabled = noDesigner;
  setText($("voices-note"), cloner ? noteOn(cloner) : server.limited ? NOT_ALLOWED : "");
  // The option replaces what is served, so the command names today's models too.
  const served = server.models.filter((model) => !model.parts.length).map((model) => model.name);
  for (const code of $("voices").querySelectorAll("[data-adds]")) {
    setText(code, `omni-gateway serve --model ${served.join(" ")} --model ${code.dataset.adds}`);
  }
  const voices = server.customVoices.map((voice) => ({ ...voice, damage: server.damagedVoices[voice.id] }));
  drawList($("voices-list"), [...voices, ...server.unreadableVoices], row);
  drawTrial();
});

function row({ id, label: name, prompt, damage }) {
  const act = (action) => () => reporting($("voices-error"), () => action(id, name));
  return el(
    "li",
    {},
    el(
      "div",
      { className: "grow" },
      el("h3", {}, name, damage && el("span", { className: "tag warn" }, "Damaged")),
      el("p", { className: "hint" }, damage ?? prompt ?? "From a sample"),
    ),
    el("code", { className: "hint" }, id),
    !damage && el("button", { className: "trial", name, value: id, onclick: act(toggleTrial) }),
    el("button", { ariaLabel: `Delete ${name}`, onclick: act(remove) }, "Delete"),
  );
}

const isPlaying = (id) => tried === id && speaker.state !== "idle";

function drawTrial() {
  for (const button of $("voices-list").querySelectorAll(".trial")) {
    const verb = isPlaying(button.value) ? "Stop" : "Try";
    setText(button, verb);
    button.ariaLabel = `${verb} ${button.name}`;
    button.disabled = !speechModelThat("clones");
  }
}

async function toggleTrial(id) {
  if (isPlaying(id)) return speaker.stop();
  tried = id;
  await speaker.say({ model: speechModelThat("clones").name, voice: { id }, input: TRIAL });
}

async function remove(id, name) {
  if (!confirm(`Delete the voice "${name}"? This cannot be undone.`)) return;
  if (isPlaying(id)) speaker.stop();
  await request(`v1/audio/voices/${encodeURIComponent(id)}`, { method: "DELETE" });
  await refresh();
  $("voices-heading").focus();
}

async function design() {
  const json = { type: "prompt", name: checkVoiceName($("design-name").value), prompt: $("design-prompt").value };
  await whileBusy($("design-save"), "Designing…", () => request("v1/audio/voices", { json }));
  $("design-form").reset();
  $("design-saved").textContent = `Saved ${json.name}.`;
  $("design-saved").scrollIntoView({ block: "nearest" });
  showVoiceSample(json);
  await refresh();
}

onSubmit($("design-form"), () => reporting($("design-error"), design));
$("design-form").addEventListener("input", () => ($("design-saved").textContent = ""));
