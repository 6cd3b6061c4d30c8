// The Transcribe tab.

import { CUT_OFF, form, request, requestEvents, requestJson } from "../api.js";
import { hideCode } from "../code/panel.js";
import { showTranscribeSample } from "../code/samples.js";
import { $, download, el, keepingFocus, onSubmit, reporting, setText, whileBusy } from "../dom.js";
import { Picker } from "../parts/picker.js";
import { Recorder } from "../parts/recorder.js";

const PATH = "v1/audio/transcriptions";
// As a WAV file, this is within the server's usual limit on a request.
const LONGEST_MS = 3_600_000;

const picker = new Picker("transcribe", ["transcription"], draw);
const recorder = new Recorder("transcribe", LONGEST_MS, clear);
/** The transcript on the page: its request, its segments so far, and whether more are coming or all have come. */
let shown = null;

async function transcribe() {
  recorder.stop();
  const { file } = recorder;
  if (!file) throw new Error("Record or upload something first.");
  const fields = {
    model: picker.model.name,
    response_format: namesSpeakers() ? "diarized_json" : "verbose_json",
    num_speakers: (namesSpeakers() && $("transcribe-count").valueAsNumber) || undefined,
    file,
  };
  clear();
  const mine = (shown = { fields, segments: [], running: true, whole: false, over: new AbortController() });
  $("transcribe-progress").removeAttribute("value");
  showTranscribeSample(fields);
  draw();
  try {
    for await (const segment of requestSegments(fields, mine.over.signal)) {
      mine.segments.push(segment);
      $("transcribe-lines").append(line(segment));
      const share = segment.end / $("transcribe-audio").duration;
      if (share > 0) $("transcribe-progress").value = share;
    }
    mine.whole = true;
    if (!mine.segments.length) throw new Error(`No speech was heard in ${file.name}.`);
  } finally {
    mine.running = false;
    draw();
  }
}

/** Only a transcript with speakers streams with its times. */
async function* requestSegments(fields, signal) {
  if (fields.response_format === "verbose_json") {
    yield* (await requestJson(PATH, { body: form(fields), signal })).segments;
    return;
  }
  let last;
  for await (last of requestEvents(PATH, { body: form({ ...fields, stream: true }), signal })) {
    if (last.type === "transcript.text.segment") yield last;
  }
  if (last?.type !== "transcript.text.done") throw new Error(CUT_OFF);
}

const namesSpeakers = () => Boolean($("transcribe-speakers").checked && picker.model?.speakers);

function clear() {
  shown?.over.abort();
  shown = null;
  $("transcribe-lines").replaceChildren();
  hideCode("transcribe");
  draw();
}

function line({ start, speaker, text }) {
  const onclick = () => reporting($("transcribe-error"), () => recorder.playFrom(start));
  return el(
    "li",
    {},
    el("button", { ariaLabel: `Play from ${clock(start)}`, onclick }, clock(start)),
    speaker && el("span", { className: "tag" }, `Speaker ${speaker}`),
    el("p", { className: "grow", dir: "auto" }, text.trim()),
  );
}

const clock = (seconds) => new Date(1000 * seconds).toISOString().slice(seconds < 3600 ? 14 : 11, 19);

const nameOf = ({ fields, whole }, ending) =>
  `${fields.file.name.replace(/\.\w+$/, "")}${whole ? "" : " (incomplete)"}.${ending}`;

function saveText() {
  const said = ({ speaker, text }) => `${speaker ? `${speaker}: ` : ""}${text.trim().replace(/\s+/g, " ")}\n`;
  download(new Blob(shown.segments.map(said), { type: "text/plain" }), nameOf(shown, "txt"));
}

/** The server makes them by hearing the recording again, since it needs each word's time to place the cues. */
async function saveSubtitles(format) {
  const [{ fields, over }, name] = [shown, nameOf(shown, format)];
  const body = form({ ...fields, response_format: format, diarize: fields.response_format === "diarized_json" });
  download(await (await request(PATH, { body, signal: over.signal })).blob(), name);
}

function draw() {
  const { running = false, whole = false, segments = [] } = shown ?? {};
  const isCut = segments.length && !running && !whole;
  setText($("transcribe-cut"), isCut ? `Incomplete: this transcript stops at ${clock(segments.at(-1).end)}.` : "");
  keepingFocus([$("transcribe-start"), $("transcribe-stop")], () => {
    $("transcribe-start").disabled = !picker.model || running;
    $("transcribe-stop").disabled = !running;
    $("transcribe-progress").hidden = !running;
    $("transcribe-downloads").hidden = running || !segments.length;
    $("transcribe-srt").hidden = $("transcribe-vtt").hidden = !whole;
    $("transcribe-speakers").disabled = !picker.model?.speakers;
    $("transcribe-count").disabled = !namesSpeakers();
  });
}

onSubmit($("transcribe-form"), () => reporting($("transcribe-error"), transcribe));
$("transcribe-stop").addEventListener("click", () => shown.over.abort());
$("transcribe-speakers").addEventListener("change", draw);
$("transcribe-txt").addEventListener("click", saveText);
for (const format of ["srt", "vtt"]) {
  const button = $(`transcribe-${format}`);
  const save = () => whileBusy(button, "Making subtitles…", () => saveSubtitles(format));
  button.addEventListener("click", () => reporting($("transcribe-error"), save));
}
draw();
