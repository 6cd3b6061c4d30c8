// Times each turn from the ordinary realtime events. Times are the page's, in milliseconds.

// Where no event says when the caller stopped, the microphone's loudness stands in: -34 dB.
const SPEECH_LOUDNESS = 0.02;
// A reply that begins sooner than this after the caller's last sound was not waiting for the end.
const OVERLAP_MS = 100;

export class Stopwatch {
  #duplex;
  #silenceMs;
  #sentMs = 0;
  #sentAt = 0;
  /** When the microphone was loud, since the last turn that was answered. */
  #loudAt = [];
  #lastBehindMs = 0;
  /** The turn that awaits its reply: when it began, and when each stage since then ended. */
  #turn = null;

  constructor(duplex, silenceMs) {
    this.#duplex = duplex;
    this.#silenceMs = silenceMs;
  }

  sentAudio(lengthMs, loudness, now) {
    this.#sentMs += lengthMs;
    this.#sentAt = now;
    if (loudness <= SPEECH_LOUDNESS) return;
    if (this.#duplex) this.#turn = { from: now, spoken: true, ends: {} };
    else this.#loudAt.push(now);
  }

  typed(now) {
    this.#turn = { from: now, spoken: false, ends: {} };
  }

  /** The event's position includes the silence that the server waited for. A track's positions are not known here. */
  speechStopped({ item_id, audio_end_ms }, now, fromTrack = false) {
    const latest = now - this.#silenceMs;
    const from = fromTrack
      ? (this.#loudAt.findLast((at) => at <= latest) ?? latest)
      : this.#sentAt - (this.#sentMs - audio_end_ms) - this.#silenceMs;
    this.#lastBehindMs = latest - from;
    this.#turn = { from, spoken: true, item: item_id, ends: { pause: now } };
  }

  /** How overdue the end of the turn is while the server is `hearing` one, or else how late the last one came. */
  behindMs(now, hearing) {
    if (!hearing) return this.#lastBehindMs;
    return Math.max(0, now - (this.#loudAt.at(-1) ?? now) - this.#silenceMs);
  }

  transcribed({ item_id }, now) {
    if (this.#turn?.item === item_id) this.#turn.ends.transcript = now;
  }

  /** For a reply's first output, which is heard `playbackMs` later if it is audio. Null if it answers no turn. */
  replied(now, playbackMs) {
    const turn = this.#turn;
    this.#turn = null;
    if (!turn) return null;
    this.#loudAt = this.#loudAt.filter((at) => at > turn.from);
    if (this.#duplex && now - turn.from < OVERLAP_MS) return { overlaps: true };
    const ends = { ...turn.ends, reply: now, ...(playbackMs !== undefined && { playback: now + playbackMs }) };
    let before = turn.from;
    const stages = Object.entries(ends).map(([name, end]) => {
      const ms = end - before;
      before = end;
      return { name, ms };
    });
    return { spoken: turn.spoken, stages, totalMs: before - turn.from };
  }
}
