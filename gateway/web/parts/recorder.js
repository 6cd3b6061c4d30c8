// A form's recording, made with the microphone or uploaded.

import { openMicrophone } from "../audio/microphone.js";
import { lengthMs, wavFile } from "../audio/pcm.js";
import { $, reporting, setAudio, setText } from "../dom.js";
import { onLocked } from "../overview.js";

export class Recorder {
  file = null;
  #form;
  #longestMs;
  #onChange;
  #recording = null;

  /** Drives the elements `FORM-record`, `-upload`, `-file`, `-audio`, `-state`, `-clock` and `-error`. */
  constructor(form, longestMs, onChange) {
    this.#form = form;
    this.#onChange = onChange;
    this.#longestMs = longestMs;
    const toggle = () => (this.#recording ? this.stop() : this.#record());
    this.#part("record").addEventListener("click", () => reporting(this.#part("error"), toggle));
    this.#part("upload").addEventListener("click", () => this.#part("file").click());
    this.#part("file").addEventListener("change", ({ target }) => {
      this.stop();
      this.choose(target.files[0] ?? this.file);
      target.value = "";
    });
    // The server reads more formats than a browser does.
    this.#part("audio").addEventListener("error", ({ target }) => (target.hidden = true));
    onLocked(() => this.stop());
  }

  choose(file) {
    if (file !== this.file) this.#onChange?.();
    this.file = file;
    setAudio(this.#part("audio"), file);
    this.#part("audio").hidden = !file;
    this.#part("state").textContent = file?.name ?? "";
  }

  stop() {
    if (!this.#recording) return;
    const { over, pieces } = this.#recording;
    over.abort();
    this.choose(pieces.length ? wavFile(pieces, "recording.wav") : this.file);
    this.#recording = null;
    Object.assign(this.#part("record"), { textContent: "Record", className: "" });
    this.#part("clock").textContent = "";
  }

  async playFrom(startS) {
    const audio = Object.assign(this.#part("audio"), { currentTime: startS });
    await audio.play().catch((error) => {
      throw error.name === "NotSupportedError" ? new Error(`This browser cannot play ${this.file.name}.`) : error;
    });
  }

  #part(name) {
    return $(`${this.#form}-${name}`);
  }

  async #record() {
    const mine = (this.#recording = { pieces: [], ms: 0, over: new AbortController() });
    this.#part("audio").pause();
    Object.assign(this.#part("record"), { textContent: "Stop recording", className: "danger" });
    this.#part("state").textContent = "Waiting for the microphone…";
    const onPiece = (piece) => {
      mine.pieces.push(piece);
      mine.ms += lengthMs(piece);
      setText(this.#part("state"), "Recording");
      setText(this.#part("clock"), `${Math.floor(mine.ms / 1000)} s`);
      if (mine.ms >= this.#longestMs) this.stop();
    };
    try {
      await openMicrophone({ onPiece, onLost: () => this.stop(), signal: mine.over.signal });
    } catch (error) {
      if (this.#recording === mine) this.stop();
      throw error;
    }
  }
}
