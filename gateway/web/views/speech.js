// The Speech tab.

import { request } from "../api.js";
import { lengthMs, wavFile } from "../audio/pcm.js";
import { Speaker } from "../audio/speaker.js";
import { randomSeed, showSpeechSample } from "../code/samples.js";
import { $, download, duration, el, keepingFocus, onSubmit, reporting, setAudio, setText, whileBusy } from "../dom.js";
import { Picker } from "../parts/picker.js";

const STATES = { idle: "", waiting: "Waiting for audio…", playing: "Playing" };

const picker = new Picker("speech", ["speech"], draw);
const speaker = new Speaker(draw);
/** The latest take that has made a sound: its request, its text as code points, and what has come of it so far. */
let latest = null;
let marked = null;
let frame = 0;

async function speak() {
  const { model, voice } = picker;
  const input = $("speech-text").value;
  if (!input.trim()) throw new Error("Type some text first.");
  const instructions = (model.designs && $("speech-instructions").value.trim()) || undefined;
  const [speed, subtitles] = [$("speech-speed").valueAsNumber, $("speech-subtitles").value || undefined];
  const fields = { model: model.name, voice, input, instructions, speed, seed: randomSeed(), subtitles };
  const take = { fields, text: [...input], pieces: [], words: [], ms: 0, subtitles: null };

  const started = performance.now();
  const onPiece = (piece) => {
    if (!take.pieces.length) begin(take, performance.now() - started);
    take.pieces.push(piece);
    take.ms += lengthMs(piece);
    $("speech-length").textContent = duration(take.ms);
  };
  const onEvent = ({ type, words, format, text }) => {
    if (words) take.words.push(...words);
    if (type === "speech.subtitles.done") take.subtitles = new File([text], `speech.${format}`);
  };
  try {
    await speaker.say({ ...fields, word_times: true }, onPiece, onEvent);
    $("speech-rate").textContent = `${(take.ms / (performance.now() - started)).toFixed(1)}×`;
  } catch (error) {
    if (latest === take) $("speech-cut").textContent = "Incomplete: this is only the start of the text.";
    throw error;
  } finally {
    if (latest === take) offer(take);
  }
}

function begin(take, afterMs) {
  latest = take;
  $("speech-first").textContent = duration(afterMs);
  $("speech-rate").textContent = "–";
  $("speech-cut").textContent = "";
  $("speech-result").hidden = true;
  setAudio($("speech-audio"), null);
  showSample();
}

function offer({ pieces, subtitles }) {
  setAudio($("speech-audio"), wavFile(pieces, "speech.wav"));
  setText($("speech-download-subtitles"), `Download ${subtitles?.name ?? ""}`);
  $("speech-download-subtitles").hidden = !subtitles;
  $("speech-result").hidden = false;
}

/** The take that was played, in the format that is chosen now. */
async function save() {
  const [{ pieces }, format] = [latest, $("speech-format").value];
  if (format === "wav") return download(wavFile(pieces, "speech.wav"));
  await whileBusy($("speech-download"), `Making the ${format}…`, async () => {
    const reply = await request(`playground/encode?response_format=${format}`, { body: new Blob(pieces) });
    download(await reply.blob(), `speech.${format}`);
  });
}

const showSample = () => latest && showSpeechSample(latest.fields, $("speech-format").value);

/** Marks the word that is being heard, live or in a replay, for as long as either plays. */
function highlight() {
  cancelAnimationFrame(frame);
  const audio = $("speech-audio");
  const atS = speaker.state === "playing" ? speaker.playedS : audio.paused ? null : audio.currentTime;
  const word = (atS !== null && latest?.words.findLast(({ start }) => start <= atS)) || null;
  if (atS !== null) frame = requestAnimationFrame(highlight);
  if (word === marked) return;
  marked = word;
  const part = (start, end) => latest.text.slice(start, end).join("");
  const mark = word && el("mark", {}, part(word.text_start, word.text_end));
  $("speech-words").replaceChildren(...(word ? [part(0, word.text_start), mark, part(word.text_end)] : [part(0)]));
  if (mark) $("speech-words").scrollTop = mark.offsetTop - mark.offsetHeight;
}

function draw() {
  setText($("speech-state"), STATES[speaker.state]);
  keepingFocus([$("speech-speak")], () => {
    $("speech-speak").disabled = !picker.model;
    $("speech-stop").disabled = speaker.state === "idle";
  });
  $("speech-design").hidden = !picker.model?.designs;
  highlight();
}

onSubmit($("speech-form"), () => reporting($("speech-error"), speak));
$("speech-stop").addEventListener("click", () => speaker.stop());
$("speech-download").addEventListener("click", () => reporting($("speech-error"), save));
$("speech-download-subtitles").addEventListener("click", () => download(latest.subtitles));
$("speech-format").addEventListener("change", showSample);
$("speech-audio").addEventListener("play", () => speaker.stop());
$("speech-speed").addEventListener("input", ({ target }) => setText($("speech-speed-value"), `${target.value}×`));
draw();
