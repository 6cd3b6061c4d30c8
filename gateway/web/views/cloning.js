// The Voices tab's form for a recorded or uploaded sample.

import { form, request } from "../api.js";
import { showVoiceSample } from "../code/samples.js";
import { $, onSubmit, reporting, whileBusy } from "../dom.js";
import { checkVoiceName, refresh } from "../overview.js";
import { Recorder } from "../parts/recorder.js";

// Just within the server's limit.
const LONGEST_MS = 29_500;
const CONSENT = "The speaker's agreement was confirmed in the playground.";

const recorder = new Recorder("clone", LONGEST_MS);

async function save() {
  recorder.stop();
  const [name, sample] = [checkVoiceName($("clone-name").value), recorder.file];
  if (!sample) throw new Error("Record or upload a sample first.");
  const fields = { name, consent: CONSENT, audio_sample: sample };
  await whileBusy($("clone-save"), "Saving…", () => request("v1/audio/voices", { body: form(fields) }));
  $("clone-form").reset();
  recorder.choose(null);
  $("clone-saved").textContent = `Saved ${name}.`;
  $("clone-saved").scrollIntoView({ block: "nearest" });
  showVoiceSample(fields);
  await refresh();
}

onSubmit($("clone-form"), () => reporting($("clone-error"), save));
$("clone-form").addEventListener("input", () => ($("clone-saved").textContent = ""));
