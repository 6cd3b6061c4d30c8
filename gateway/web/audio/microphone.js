// The microphone, as pieces of PCM.

import { UNREACHABLE } from "../api.js";
import { $ } from "../dom.js";
import { RATE } from "./pcm.js";

const PROBLEMS = {
  NotAllowedError: "The microphone is blocked. Allow it in the browser's settings for this site, then try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};
// The two stages of a fourth-order Butterworth filter. Web Audio takes a low-pass filter's Q in decibels.
const STAGES_DB = [-5.33, 2.32];

let openTracks = 0;

/** Why this page can have no microphone at all, or "". */
export const insecureOrigin = isSecureContext
  ? ""
  : "Browsers allow the microphone only on HTTPS or localhost. Use one of those, or an SSH tunnel.";

/** Gives each piece to `onPiece` until `signal` aborts. `onLost` is told if the device goes away. Returns the track. */
export async function openMicrophone({ onPiece, onLost, signal }) {
  if (insecureOrigin) throw new Error(insecureOrigin);
  const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true, autoGainControl: true };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    signal.throwIfAborted();
    throw new Error(PROBLEMS[error.name] ?? `The microphone could not be opened: ${error.message}`);
  });
  const [track] = stream.getTracks();
  if (signal.aborted) track.stop();
  signal.throwIfAborted();

  // At the device's own rate, since not every browser resamples a microphone for a context.
  const context = new AudioContext();
  countTracks(1);
  signal.addEventListener("abort", () => {
    countTracks(-1);
    track.stop();
    context.close();
  });
  track.addEventListener("ended", () => onLost("The microphone was disconnected."));
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url)).catch(() => {
    signal.throwIfAborted();
    throw new Error(UNREACHABLE);
  });
  signal.throwIfAborted();

  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  capture.port.onmessage = ({ data }) => signal.aborted || onPiece(data);
  const frequency = 0.42 * Math.min(RATE, context.sampleRate);
  const filters = STAGES_DB.map((Q) => new BiquadFilterNode(context, { type: "lowpass", frequency, Q }));
  [context.createMediaStreamSource(stream), ...filters, capture].reduce((from, to) => from.connect(to));
  return track;
}

/** The header shows that the microphone is on, whichever tab is open. */
function countTracks(change) {
  openTracks += change;
  $("microphone-on").hidden = !openTracks;
}
