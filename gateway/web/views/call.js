// The Call tab.

import { insecureOrigin } from "../audio/microphone.js";
import { Player } from "../audio/player.js";
import { Call } from "../call/call.js";
import { showLatency, showServerTimings, summary } from "../call/latency.js";
import { Transcript } from "../call/transcript.js";
import { $, onSubmit, setText } from "../dom.js";
import { Picker } from "../parts/picker.js";

const picker = new Picker("call", ["chat", "duplex"], draw);
const player = new Player(draw);
let call = null;

function start() {
  const { model, voice } = picker;
  const transcript = new Transcript($("call-log"));
  const timings = [];
  const interrupted = new Set();
  showLatency(timings);
  showServerTimings(null);
  $("call-error").textContent = "";
  $("call-microphone").textContent = "";
  player.wake();
  call = new Call(model.task === "duplex", player, {
    changed: draw,
    level: showLevel,
    event: (event) => transcript.handle(event),
    error: (message) => setText($("call-error"), message),
    noMicrophone: (reason) => setText($("call-microphone"), `${reason} You can still type.`),
    interrupted(itemId) {
      if (!interrupted.has(itemId)) transcript.note(itemId, "Interrupted");
      interrupted.add(itemId);
    },
    timed(itemId, timing) {
      if (timing.overlaps) return transcript.note(itemId, "Began while you spoke");
      timings.push(timing);
      transcript.note(itemId, summary(timing));
      showLatency(timings);
    },
    timedByServer: showServerTimings,
    ended() {
      call = null;
      transcript.close();
      showLevel(0);
      draw();
    },
  });
  call.start({
    type: "realtime",
    model: model.name,
    instructions: $("call-instructions").value.trim() || undefined,
    audio: { input: { transcription: {} }, output: { voice } },
  });
  draw();
}

function draw() {
  setText($("call-state"), call?.state ?? "Not in a call");
  setText($("call-transport"), call?.transport ?? "");
  setText($("call-toggle"), call ? "Hang up" : "Start call");
  $("call-toggle").className = call ? "danger" : "primary";
  $("call-toggle").disabled = !call && !picker.model;
  $("call-level").classList.toggle("live", Boolean(call?.connected));
  $("call-mute").hidden = !call?.hasMicrophone;
  $("call-mute").ariaPressed = Boolean(call?.muted);
  $("call-settings").disabled = Boolean(call);
  $("call-typing").disabled = !call?.connected || call.duplex;
  $("call-text").placeholder = picker.model?.task === "duplex" ? "This model takes no text" : "Or type a turn";
}

function showLevel(loudness) {
  $("call-level").style.setProperty("--level", Math.min(1, 2.5 * Math.sqrt(loudness)).toFixed(1));
}

$("call-toggle").addEventListener("click", () => (call ? call.hangUp() : start()));
$("call-mute").addEventListener("click", () => {
  call.muted = !call.muted;
  draw();
});
onSubmit($("call-form"), () => {
  const text = $("call-text").value.trim();
  if (!text) return;
  $("call-error").textContent = "";
  $("call-text").value = "";
  call.type(text);
});
$("call-microphone").textContent = insecureOrigin;
showLatency([]);
draw();
