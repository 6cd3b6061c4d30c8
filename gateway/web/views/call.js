// The Call tab.

import { insecureOrigin } from "../audio/microphone.js";
import { Player } from "../audio/player.js";
import { Call } from "../call/call.js";
import { showLatency, showServerTimings, summary } from "../call/latency.js";
import { Transcript } from "../call/transcript.js";
import { $, followEnd, onSubmit, setText } from "../dom.js";
import { literal, showCode } from "../parts/code.js";
import { Picker } from "../parts/picker.js";

const picker = new Picker("call", ["chat", "duplex"], draw);
const player = new Player(draw);
let call = null;

function start() {
  const { model, voice } = picker;
  const session = {
    type: "realtime",
    model: model.name,
    instructions: $("call-instructions").value.trim() || undefined,
    audio: { input: { transcription: {} }, output: { voice } },
  };
  const transcript = new Transcript($("call-log"));
  const timings = [];
  const interrupted = new Set();
  $("call-error").textContent = "";
  $("call-microphone").textContent = "";
  player.wake();
  call = new Call(model.task === "duplex", player, {
    changed: draw,
    level: showLevel,
    event(event) {
      // The last call stays on the page until there is a new one.
      if (event.type === "session.created") begin(session);
      if (event.type === "response.created") $("call-error").textContent = "";
      transcript.handle(event);
    },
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
  call.start(session);
  draw();
}

function begin(session) {
  $("call-log").replaceChildren();
  showLatency([]);
  showServerTimings(null);
  showCode("call", [
    `with client.realtime.connect(model=${literal(session.model)}) as call:`,
    `    call.session.update(session=${literal(session)})`,
    "    # Send the microphone as 24 kHz PCM, with call.input_audio_buffer.append.",
    "    for event in call:",
    "        print(event.type)",
  ]);
}

function draw() {
  setText($("call-state"), call?.state ?? "Not in a call");
  setText($("call-transport"), call?.transport ?? "");
  setText($("call-toggle"), call ? "Hang up" : "Start call");
  $("call-toggle").className = call ? "danger" : "primary";
  $("call-toggle").disabled = !call && !picker.model;
  $("call-level").classList.toggle("live", Boolean(call?.connected));
  $("call-mute").hidden = !call?.hasMicrophone;
  setText($("call-mute"), call?.muted ? "Unmute" : "Mute");
  $("call-mute").className = call?.muted ? "warn" : "";
  $("call-settings").disabled = Boolean(call);
  $("call-typing").disabled = !call?.connected || call.duplex;
  $("call-text").placeholder = picker.model?.task === "duplex" ? "This model takes no text" : "Or type a turn";
}

function showLevel(loudness) {
  $("call-level").style.setProperty("--level", Math.min(1, 2.5 * Math.sqrt(loudness)).toFixed(1));
}

$("call-toggle").addEventListener("click", () => (call ? call.leave() : start()));
$("call-mute").addEventListener("click", () => {
  call.muted = !call.muted;
  draw();
});
onSubmit($("call-form"), () => {
  const text = $("call-text").value.trim();
  $("call-error").textContent = text ? "" : "Type something first.";
  if (!text) return;
  $("call-text").value = "";
  call.type(text);
});
$("call-microphone").textContent = insecureOrigin;
followEnd($("call-log"));
showLatency([]);
draw();
