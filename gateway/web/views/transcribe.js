// The Transcribe tab.

import { requestEvents, requestJson } from "../api.js";
import { $, el, onSubmit, reporting, setDownload } from "../dom.js";
import { invocation, opened, showCode } from "../parts/code.js";
import { Picker } from "../parts/picker.js";
import { Recorder } from "../parts/recorder.js";

// As a WAV file, this is within the server's usual limit on a request.
const LONGEST_MS = 3_600_000;

const picker = new Picker("transcribe", ["transcription"], draw);
const recorder = new Recorder("transcribe", LONGEST_MS);
let request = null;

async function transcribe() {
  recorder.stop();
  const { file } = recorder;
  if (!file) throw new Error("Record or upload something first.");
  const withSpeakers = $("transcribe-speakers").checked && picker.model.speakers;
  const fields = { model: picker.model.name, response_format: withSpeakers ? "diarized_json" : "verbose_json" };
  const { signal } = (request = new AbortController());
  const segments = [];
  $("transcribe-progress").removeAttribute("value");
  draw();
  try {
    for await (const segment of requestSegments(file, fields, signal)) {
      if (!segments.length) $("transcribe-lines").replaceChildren();
      segments.push(segment);
      $("transcribe-lines").append(line(segment));
      const share = segment.end / $("transcribe-audio").duration;
      if (share > 0) $("transcribe-progress").value = share;
    }
    if (!segments.length) throw new Error(`No speech was heard in ${file.name}.`);
  } finally {
    request = null;
    draw();
    // What came before a stop or a failure is kept too.
    if (segments.length) offer(file.name.replace(/\.\w+$/, ""), segments);
  }
  const call = invocation("audio.transcriptions.create", { ...fields, file: opened(file) });
  const shown = `segment.start, ${withSpeakers ? "segment.speaker, " : ""}segment.text`;
  showCode("transcribe", [`transcript = ${call}`, "for segment in transcript.segments:", `    print(${shown})`]);
}

/** Only a transcript with speakers streams with its times. */
async function* requestSegments(file, fields, signal) {
  const form = new FormData();
  for (const [name, value] of Object.entries({ ...fields, file })) form.set(name, value);
  if (fields.response_format === "verbose_json") {
    yield* (await requestJson("v1/audio/transcriptions", { form, signal })).segments;
    return;
  }
  form.set("stream", "true");
  for await (const event of requestEvents("v1/audio/transcriptions", { form, signal })) {
    if (event.type === "transcript.text.segment") yield event;
  }
}

function line({ start, speaker, text }) {
  const time = timestamp(start).slice(start < 3600 ? 3 : 0, 8);
  const onclick = () => {
    $("transcribe-audio").currentTime = start;
    reporting($("transcribe-error"), () => $("transcribe-audio").play());
  };
  return el(
    "li",
    {},
    el("button", { ariaLabel: `Play from ${time}`, onclick }, time),
    speaker && el("span", { className: "tag" }, `Speaker ${speaker}`),
    el("p", { className: "grow", dir: "auto" }, text.trim()),
  );
}

function offer(name, segments) {
  const said = ({ speaker, text }) => `${speaker ? `${speaker}: ` : ""}${text.trim().replace(/\s+/g, " ")}`;
  const span = ({ start, end }) => `${timestamp(start)} --> ${timestamp(end)}`;
  const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const files = {
    txt: segments.map((each) => `${said(each)}\n`),
    srt: segments.map((each, index) => `${index + 1}\n${span(each).replaceAll(".", ",")}\n${said(each)}\n\n`),
    vtt: ["WEBVTT\n\n", ...segments.map((each) => `${span(each)}\n${escaped(said(each))}\n\n`)],
  };
  for (const [ending, parts] of Object.entries(files)) {
    setDownload($(`transcribe-${ending}`), new File(parts, `${name}.${ending}`));
  }
  $("transcribe-downloads").hidden = false;
}

const timestamp = (seconds) => new Date(Math.round(1000 * seconds)).toISOString().slice(11, 23);

function draw() {
  $("transcribe-start").disabled = !picker.model || Boolean(request);
  $("transcribe-stop").disabled = !request;
  $("transcribe-progress").hidden = !request;
  $("transcribe-speakers").disabled = !picker.model?.speakers;
}

onSubmit($("transcribe-form"), () => reporting($("transcribe-error"), transcribe));
$("transcribe-stop").addEventListener("click", () => request.abort());
draw();
