// Draws the stopwatch's timings.

import { $, counted, duration, el } from "../dom.js";

const STAGES = { pause: "End of turn", transcript: "Transcript", reply: "Reply", playback: "Playback" };
const SERVER_STAGES = {
  detection_ms: "Detection",
  transcription_ms: "Transcription",
  first_token_ms: "First token",
  first_audio_ms: "First audio",
};
const UNTIMED = "Each reply is timed here, stage by stage, from your last word to its first sound.";

/** Shows the last of a call's timings in full. */
export function showLatency(timings) {
  $("call-latency").replaceChildren(...(timings.length ? breakdown(timings) : [hint(UNTIMED)]));
}

/** The server's own account of the latest spoken turn, or nothing. */
export function showServerTimings(timings) {
  const rows = Object.entries(SERVER_STAGES)
    .filter(([name]) => name in (timings ?? {}))
    .map(([name, label]) => el("div", {}, el("dt", {}, label), el("dd", {}, duration(timings[name]))));
  const shown = [hint("On the server, where the models start during detection:"), el("dl", {}, ...rows)];
  $("call-server-timings").replaceChildren(...(rows.length ? shown : []));
}

/** For under a reply. */
export function summary({ stages, totalMs }) {
  const text = stages.map(({ name, ms }) => `${STAGES[name]} ${duration(ms)}`).join(", ");
  return el("span", { className: "timing", title: text }, bar(stages), duration(totalMs));
}

function breakdown(timings) {
  const { spoken, stages, totalMs } = timings.at(-1);
  const end = stages.at(-1).name === "playback" ? "sound" : "word";
  const rows = stages.map(({ name, ms }) =>
    el("div", {}, el("dt", {}, el("i", { className: name }), STAGES[name]), el("dd", {}, duration(ms))),
  );
  const alike = timings.filter((timing) => timing.spoken === spoken).map((timing) => timing.totalMs);
  const turns = counted(alike.length, spoken ? "spoken turn" : "typed turn");
  return [
    el(
      "div",
      {},
      el("p", { className: "total" }, duration(totalMs)),
      hint(`from ${spoken ? "your last word" : "sending"} to the reply's first ${end}`),
    ),
    bar(stages),
    el("dl", { className: "stages" }, ...rows),
    ...(alike.length > 1 ? [hint(`Median of ${turns}: ${duration(median(alike))}`)] : []),
  ];
}

function bar(stages) {
  const parts = stages.map(({ name, ms }) => {
    const part = el("i", { className: name });
    part.style.flexGrow = ms;
    return part;
  });
  return el("span", { className: "bar", ariaHidden: "true" }, ...parts);
}

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

const hint = (text) => el("p", { className: "hint" }, text);
