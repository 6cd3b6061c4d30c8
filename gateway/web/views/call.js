// The Call tab.

import { insecureOrigin } from "../audio/microphone.js";
import { wavFile } from "../audio/pcm.js";
import { Player } from "../audio/player.js";
import { Call } from "../call/call.js";
import { showLatency, showServerTimings, summary } from "../call/latency.js";
import { Transcript } from "../call/transcript.js";
import { hideCode } from "../code/panel.js";
import { showCallSample, showDuplexSample } from "../code/samples.js";
import { $, followEnd, keepingFocus, onSubmit, setText } from "../dom.js";
import { onLocked, server } from "../overview.js";
import { Picker } from "../parts/picker.js";

// Less than this is the ordinary delay of a network, or a word that ended softly.
const BEHIND_MS = 1500;
// A duplex call's code replays the microphone's first 30 s.
const SAMPLE_PIECES = 1500;

const picker = new Picker("call", ["chat", "duplex"], draw);
const player = new Player(draw);
let call = null;

const listens = (model) => model.transcribes_calls || model.takes.includes("audio");

function chosenSession() {
  const { model, voice } = picker;
  const noise = $("call-noise").value;
  const input = {
    transcription: model.transcribes_calls ? {} : undefined,
    noise_reduction: noise ? { type: noise } : undefined,
  };
  return {
    type: "realtime",
    model: model.name,
    instructions: $("call-instructions").value.trim() || undefined,
    output_modalities: voice || model.task === "duplex" ? undefined : ["text"],
    audio: { input, output: { voice } },
  };
}

function start() {
  const [session, duplex] = [chosenSession(), picker.model.task === "duplex"];
  const opening = [];
  const transcript = new Transcript($("call-log"));
  const timings = [];
  const interrupted = new Set();
  $("call-error").textContent = "";
  $("call-microphone").textContent = "";
  player.wake();
  call = new Call({ duplex, listens: listens(picker.model) }, player, {
    changed: draw,
    // The last call stays on the page until there is a new one.
    connected() {
      $("call-log").replaceChildren();
      showLatency([]);
      showServerTimings(null);
      hideCode("call");
    },
    heard(piece, level) {
      if (duplex && opening.length < SAMPLE_PIECES) opening.push(piece);
      showLevel(level);
      showTrouble();
    },
    event(event) {
      if (event.type === "response.created") $("call-error").textContent = "";
      transcript.handle(event);
      if (event.type === "response.done" && !duplex) showCallSample(session, transcript.turns);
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
      if (opening.length) showDuplexSample(session, wavFile(opening, "microphone.wav"));
      $("call-microphone").textContent = insecureOrigin;
      showLevel(0);
      draw();
    },
  });
  call.start(session);
  draw();
}

function draw() {
  const { model } = picker;
  const lacksWorker = call?.state === "Thinking" && (model?.awaited.length || model?.loading.length);
  setText($("call-state"), lacksWorker ? "Waiting for a model" : (call?.state ?? "Not in a call"));
  setText($("call-transport"), call?.transport ?? "");
  setText($("call-toggle"), call ? "Hang up" : "Start call");
  setText($("call-mute"), call?.muted ? "Unmute" : "Mute");
  setText($("call-advice"), advice(model));
  $("call-toggle").className = call ? "danger" : "primary";
  $("call-mute").className = call?.muted ? "warn" : "";
  $("call-level").classList.toggle("live", Boolean(call?.connected));
  $("call-text").placeholder = model?.task === "duplex" ? "This model takes no text" : "Or type a turn";
  keepingFocus([$("call-toggle")], () => {
    $("call-toggle").disabled = !call && !model;
    $("call-mute").hidden = !call?.hasMicrophone;
    $("call-settings").disabled = Boolean(call);
    $("call-typing").disabled = !call?.connected || call.duplex;
  });
  showTrouble();
}

function advice(model) {
  if (model && !listens(model)) {
    const why = server.limited ? "This API key may not use a transcriber" : "No transcriber is served here";
    return `${why}, so you can only type.`;
  }
  if (!call) return "Start a call and speak. You can talk over a reply to interrupt it.";
  if (!call.connected) return "";
  return call.hasMicrophone ? "Go ahead and speak." : "Type a turn below.";
}

function showTrouble() {
  const behindMs = call?.behindMs ?? 0;
  const behind = behindMs > BEHIND_MS && `The server fell ${Math.round(behindMs / 1000)} s behind in this turn.`;
  setText($("call-trouble"), (call && picker.model?.problem) || behind || "");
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
onLocked(() => call?.hangUp());
followEnd($("call-log"));
showLatency([]);
draw();
