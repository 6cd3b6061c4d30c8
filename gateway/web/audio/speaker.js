// Asks the server for speech, and plays it as it streams.

import { CUT_OFF, requestEvents } from "../api.js";
import { onLocked } from "../overview.js";
import { fromBase64, lengthMs } from "./pcm.js";
import { Player } from "./player.js";

export class Speaker {
  #onChange;
  #player;
  #request = null;
  #receivedS = 0;

  /** `onChange` is called when `state` may have changed. */
  constructor(onChange) {
    this.#onChange = onChange;
    this.#player = new Player(onChange);
    onLocked(() => this.stop());
  }

  get state() {
    return this.#player.playing ? "playing" : this.#request ? "waiting" : "idle";
  }

  get playedS() {
    return this.#receivedS - this.#player.queuedS;
  }

  /** Replaces whatever is being said. Returns when all the audio has arrived. */
  async say(fields, onPiece, onEvent) {
    this.stop();
    this.#receivedS = 0;
    this.#player.wake();
    const request = (this.#request = new AbortController());
    this.#onChange();
    // Unlike plain audio, events can say why a stream failed part of the way through.
    const json = { ...fields, response_format: "pcm", stream_format: "sse" };
    try {
      let done = false;
      for await (const event of requestEvents("v1/audio/speech", { json, signal: request.signal })) {
        if (event.type === "speech.audio.done") done = true;
        onEvent?.(event);
        if (!event.audio) continue;
        const piece = fromBase64(event.audio);
        this.#receivedS += lengthMs(piece) / 1000;
        this.#player.play(piece);
        onPiece?.(piece);
      }
      if (!done) throw new Error(CUT_OFF);
    } finally {
      if (this.#request === request) this.#request = null;
      this.#onChange();
    }
  }

  stop() {
    this.#request?.abort();
    this.#request = null;
    this.#player.stop();
  }
}
