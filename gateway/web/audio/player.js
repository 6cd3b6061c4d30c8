// Plays pieces of PCM back to back as they arrive, and knows how much has been heard.

import { RATE } from "./pcm.js";

// Playback starts this far ahead, so that a piece which is a little late leaves no gap.
const LEAD_S = 0.06;

export class Player {
  #context;
  #onChange;
  #endSample = 0;
  /** Those that have not ended, in order. */
  #pieces = new Set();

  /** `onChange` is called when `playing` may have changed. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  get playing() {
    return this.#pieces.size > 0;
  }

  /** How much of the audio that it was given has yet to be heard. */
  get queuedS() {
    return Math.max(0, this.#endSample / RATE - this.#heardS);
  }

  /** Call it from a click or a key press: browsers allow sound only after one. */
  wake() {
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
  }

  /** Returns how many milliseconds from now the piece will be heard. */
  play(samples, label) {
    const context = this.#context;
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    // Whole samples, or the joins would click.
    if (this.#endSample <= context.currentTime * RATE) {
      this.#endSample = Math.ceil((context.currentTime + LEAD_S) * RATE);
    }
    const piece = { source, label, startS: this.#endSample / RATE, lengthS: buffer.duration };
    this.#endSample += samples.length;
    source.start(piece.startS);
    source.onended = () => this.#pieces.delete(piece) && this.#onChange();
    this.#pieces.add(piece);
    this.#onChange();
    return 1000 * (piece.startS - this.#heardS);
  }

  /** Returns, by label, how many milliseconds will now never be heard. */
  stop() {
    const unheardMs = new Map();
    for (const { source, label, startS, lengthS } of this.#pieces) {
      source.stop();
      const leftS = Math.min(lengthS, startS + lengthS - this.#context.currentTime);
      if (leftS > 0) unheardMs.set(label, (unheardMs.get(label) ?? 0) + 1000 * leftS);
    }
    this.#pieces.clear();
    this.#endSample = 0;
    this.#onChange();
    return unheardMs;
  }

  /** The context's time that is leaving the loudspeaker now. */
  get #heardS() {
    return this.#context.currentTime - (this.#context.outputLatency ?? 0);
  }
}
