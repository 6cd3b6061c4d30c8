// The files that go with a chat message: chosen, pasted or dropped.

import { $, el } from "../dom.js";

// Browsers give some of these no type.
const ENDINGS = { image: /\.(heic|heif|avif)$/i, video: /\.(mkv|mov)$/i, audio: /\.(flac|opus|m4a)$/i };

let attached = [];
/** Files with a video's type in which the server has found only sound. */
const soundOnly = new WeakSet();

export const attachedFiles = () => attached;

export function setAttached(files) {
  attached = files;
  $("chat-attached").replaceChildren(...files.map(chip));
}

/** The file as a content part of a chat request. */
export async function contentPart(file) {
  const url = await dataUrl(file);
  const kind = kindOf(file);
  if (kind === "audio") return { type: "input_audio", input_audio: { data: url.slice(url.lastIndexOf(",") + 1) } };
  return { type: `${kind}_url`, [`${kind}_url`]: { url } };
}

/** Returns whether the server refused `file` for having no picture. From then on it counts as a recording. */
export function takeAsRecording(file, error) {
  return kindOf(file) === "video" && error.message.includes("no video track") && Boolean(soundOnly.add(file));
}

/** Its name stands in for a file that the server can read and the browser cannot. */
export function preview(file) {
  const [kind, src] = [kindOf(file), URL.createObjectURL(file)];
  const shown =
    kind === "image" ? el("img", { src, alt: file.name }) : el(kind, { src, controls: true, ariaLabel: file.name });
  shown.addEventListener("error", () => {
    URL.revokeObjectURL(src);
    shown.replaceWith(el("span", { className: "tag" }, file.name));
  });
  return shown;
}

export function freePreviews(parent) {
  for (const shown of parent.querySelectorAll("[src]")) URL.revokeObjectURL(shown.src);
}

function kindOf(file) {
  if (soundOnly.has(file)) return "audio";
  const kinds = Object.keys(ENDINGS);
  return kinds.find((kind) => file.type.startsWith(`${kind}/`)) ?? kinds.find((kind) => ENDINGS[kind].test(file.name));
}

function attach(files) {
  const odd = files.filter((file) => !kindOf(file));
  $("chat-error").textContent = odd.map(({ name }) => `${name} is not a picture, a video or a recording.`).join(" ");
  setAttached([...attached, ...files.filter(kindOf)]);
}

function chip(file) {
  const onclick = () => {
    setAttached(attached.filter((other) => other !== file));
    $("chat-error").textContent = "";
    $("chat-text").focus();
  };
  const remove = el("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×");
  return el("li", {}, el("span", {}, file.name), remove);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const onerror = () => reject(new Error(`${file.name} could not be read.`));
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
    reader.readAsDataURL(file);
  });
}

function take(event, { files, types }) {
  if (!files.length) return;
  // Text that is pasted with the files goes into the message as usual.
  if (event.type === "drop" || !types.includes("text/plain")) event.preventDefault();
  attach([...files]);
}

$("chat-attach").addEventListener("click", () => $("chat-files").click());
$("chat-files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
$("chat-text").addEventListener("paste", (event) => take(event, event.clipboardData));
$("chat-card").addEventListener("dragover", (event) => event.preventDefault());
$("chat-card").addEventListener("drop", (event) => take(event, event.dataTransfer));
