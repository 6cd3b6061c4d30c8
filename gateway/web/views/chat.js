// The Chat tab.

import { requestEvents } from "../api.js";
import { fromBase64 } from "../audio/pcm.js";
import { Player } from "../audio/player.js";
import { hideCode } from "../code/panel.js";
import { randomSeed, showChatSample } from "../code/samples.js";
import { $, duration, followEnd, keepingFocus, onSubmit, reporting, setText } from "../dom.js";
import { onLocked } from "../overview.js";
import {
  attachedFiles,
  contentPart,
  freePreviews,
  preview,
  setAttached,
  takeAsRecording,
} from "../parts/attachments.js";
import { Message } from "../parts/message.js";
import { Picker } from "../parts/picker.js";

const KINDS = { audio: "recordings", image: "pictures", video: "video" };
// The API's default of 1 makes small models ramble.
const TEMPERATURE = 0.7;

const picker = new Picker("chat", ["chat"], draw);
const player = new Player(draw);
let history = [];
let request = null;
/** The file behind each content part. */
const sources = new WeakMap();

async function send() {
  const [text, files, turns] = [$("chat-text").value.trim(), attachedFiles(), history];
  if (request || !picker.model) return;
  if (!text && !files.length) throw new Error("Type a message, or attach a file.");
  const { signal } = (request = new AbortController());
  const settings = chosenSettings();
  player.stop();
  if (settings.audio) player.wake();
  $("chat-text").value = "";
  setAttached([]);
  const question = new Message($("chat-log"), "user", files.map(preview));
  question.finish(text);
  const answer = new Message($("chat-log"), "assistant");
  $("chat-log").scrollTop = $("chat-log").scrollHeight;

  let asked = { role: "user" };
  const ask = async () => {
    const parts = await Promise.all(files.map(contentPart));
    parts.forEach((part, index) => sources.set(part, files[index]));
    asked.content = text ? [...parts, { type: "text", text }] : parts;
    await stream({ ...settings, messages: [...turns, asked] }, signal, answer).catch((error) => {
      const file = fileAtFault(error, [...turns, asked]);
      if (file && takeAsRecording(file, error)) return ask();
      throw file ? new Error(`${file.name}: ${error.message}`) : error;
    });
  };
  try {
    await ask();
    answer.finish();
  } catch (error) {
    if (answer.text) {
      answer.finish();
      answer.note(signal.aborted ? "Stopped" : "Cut off");
    } else {
      asked = null;
      answer.element.remove();
      if (turns === history) takeBack(question, files);
    }
    throw error;
  } finally {
    if (asked && turns === history) showChatSample(settings, [...turns, asked], sources);
    if (asked) turns.push(asked, { role: "assistant", content: answer.text });
    request = null;
    draw();
  }
}

function fileAtFault(error, messages) {
  const [, message, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  return sources.get(messages[message]?.content[part]);
}

function chosenSettings() {
  const spoken = $("chat-spoken").checked && picker.voice;
  const audio = spoken ? { modalities: ["text", "audio"], audio: { voice: picker.voice, format: "pcm16" } } : {};
  return { model: picker.model.name, temperature: TEMPERATURE, seed: randomSeed(), stream: true, ...audio };
}

async function stream(json, signal, answer) {
  const started = performance.now();
  const firsts = new Map();
  const time = (what) => firsts.has(what) || firsts.set(what, duration(performance.now() - started));
  for await (const { choices } of requestEvents("v1/chat/completions", { json, signal })) {
    const { content, audio } = choices[0].delta;
    const words = content || audio?.transcript;
    if (words) {
      time("word");
      answer.add(words);
    }
    if (audio?.data) {
      time("audio");
      player.play(fromBase64(audio.data));
    }
  }
  for (const [what, after] of firsts) answer.note(`First ${what} ${after}`);
}

/** A message that got no answer goes back to the composer, to be changed or sent again. */
function takeBack(question, files) {
  freePreviews(question.element);
  question.element.remove();
  $("chat-text").value = [question.text, $("chat-text").value].filter(Boolean).join("\n");
  setAttached([...files, ...attachedFiles()]);
}

function stop() {
  request?.abort();
  player.stop();
}

function draw() {
  const { model } = picker;
  const takes = ["text", ...(model?.takes ?? []).map((kind) => KINDS[kind])];
  setText($("chat-takes"), model ? `Takes ${new Intl.ListFormat("en-GB").format(takes)}.` : "");
  $("chat-spoken").disabled = !model?.voices.length;
  keepingFocus([$("chat-text")], () => {
    $("chat-send").disabled = !model;
    $("chat-send").hidden = Boolean(request);
    $("chat-stop").hidden = !request && !player.playing;
  });
}

onSubmit($("chat-form"), () => reporting($("chat-error"), send));
$("chat-text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat-form").requestSubmit();
});
$("chat-stop").addEventListener("click", stop);
$("chat-clear").addEventListener("click", () => {
  stop();
  history = [];
  freePreviews($("chat-log"));
  $("chat-log").replaceChildren();
  $("chat-error").textContent = "";
  hideCode("chat");
  $("chat-text").focus();
});
onLocked(stop);
followEnd($("chat-log"));
draw();
