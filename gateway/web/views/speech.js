// The Speech tab.

import { request } from "../api.js";
import { lengthMs, wavFile } from "../audio/pcm.js";
import { Speaker } from "../audio/speaker.js";
import { $, duration, el, onSubmit, reporting, setAudio, setDownload, setText } from "../dom.js";
import { invocation, literal, showCode } from "../parts/code.js";
import { Picker } from "../parts/picker.js";

const STATES = { idle: "", waiting: "Waiting for audio…", playing: "Playing" };

const picker = new Picker("speech", ["speech"], draw);
const speaker = new Speaker(draw);
/** The latest text, as code points, with its audio and the times of its words so far. */
let latest = null;
let marked = null;
let frame = 0;

async function speak() {
  const { model, voice } = picker;
  const [input, format] = [$("speech-text").value, $("speech-format").value];
  if (!input.trim()) throw new Error("Type some text first.");
  const instructions = (model.designs && $("speech-instructions").value.trim()) || undefined;
  const speed = $("speech-speed").valueAsNumber;
  const fields = { model: model.name, voice, input, instructions, speed };
  // With one seed, the file in another format is the speech that was played.
  const seed = Math.floor(Math.random() * 2 ** 31);
  const mine = (latest = { text: [...input], pieces: [], words: [], ms: 0 });
  for (const figure of ["first", "length", "rate"]) $(`speech-${figure}`).textContent = "–";

  const started = performance.now();
  const onPiece = (piece) => {
    if (!mine.pieces.length) {
      $("speech-first").textContent = duration(performance.now() - started);
      offer(null);
    }
    mine.pieces.push(piece);
    mine.ms += lengthMs(piece);
    $("speech-length").textContent = duration(mine.ms);
  };
  try {
    await speaker.say({ ...fields, seed, word_times: true }, onPiece, (words) => mine.words.push(...words));
  } finally {
    // What came before a stop or a failure is kept too.
    if (latest === mine && mine.pieces.length) offer(wavFile(mine.pieces, "speech.wav"));
  }
  $("speech-rate").textContent = `${(mine.ms / (performance.now() - started)).toFixed(1)}×`;
  const [name, asked] = [`speech.${format}`, { ...fields, response_format: format }];
  const call = invocation("audio.speech.create", asked);
  showCode("speech", [`speech = ${call}`, `speech.write_to_file(${literal(name)})`]);
  if (format === "wav") return;
  const file = await (await request("v1/audio/speech", { json: { ...asked, seed, stream: false } })).blob();
  if (latest === mine) setDownload($("speech-download"), new File([file], name));
}

function offer(file) {
  setAudio($("speech-audio"), file);
  setDownload($("speech-download"), file);
  $("speech-result").hidden = !file;
}

/** Marks the word that is being heard, live or in a replay, for as long as either plays. */
function highlight() {
  cancelAnimationFrame(frame);
  const audio = $("speech-audio");
  const atS = speaker.state === "playing" ? speaker.playedS : audio.paused ? null : audio.currentTime;
  const word = (atS !== null && latest.words.findLast(({ start }) => start <= atS)) || null;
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
  $("speech-speak").disabled = !picker.model;
  $("speech-stop").disabled = speaker.state === "idle";
  $("speech-design").hidden = !picker.model?.designs;
  highlight();
}

onSubmit($("speech-form"), () => reporting($("speech-error"), speak));
$("speech-stop").addEventListener("click", () => {
  speaker.stop();
  $("speech-speak").focus();
});
$("speech-audio").addEventListener("play", () => speaker.stop());
$("speech-speed").addEventListener("input", ({ target }) => setText($("speech-speed-value"), `${target.value}×`));
draw();
