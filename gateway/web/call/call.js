// One realtime call: its link, the microphone, playback and barge-in. It tells its `view` what to show.

import { UNREACHABLE } from "../api.js";
import { openMicrophone } from "../audio/microphone.js";
import { fromBase64, lengthMs, loudness, toBase64 } from "../audio/pcm.js";
import { NoRoute, RtcLink, SocketLink } from "./links.js";
import { Stopwatch } from "./stopwatch.js";

// How long hanging up waits to learn which words were heard.
const LEAVING_MS = 10_000;

/** Each try counts against a key's rate, so WebRTC is not tried again where its packets did not get through. */
let triesWebRtc = "RTCPeerConnection" in window;

export class Call {
  #view;
  #player;
  #over = new AbortController();
  #link;
  #microphone = null;
  #muted = false;
  /** Whether the server is playing a reply over WebRTC. */
  #playing = false;
  #latestReply;
  /** Set once the server has taken the call. */
  #stopwatch;
  /** What was said before then. */
  #early = [];
  #refused = false;
  #leaving = false;
  #phase = "Waiting for the microphone…";
  #thinking = false;
  #hearing = false;
  /** By reply, how much audio has been played or is queued. */
  #audioMs = new Map();

  /** A call that does not `listen` is by keyboard alone. */
  constructor({ duplex, listens }, player, view) {
    this.duplex = duplex;
    this.listens = listens;
    this.#player = player;
    this.#view = view;
  }

  get connected() {
    return Boolean(this.#stopwatch);
  }

  get hasMicrophone() {
    return Boolean(this.#microphone);
  }

  get transport() {
    return this.connected ? this.#link.name : "";
  }

  get muted() {
    return this.#muted;
  }

  set muted(muted) {
    this.#muted = muted;
    if (this.#microphone) this.#microphone.enabled = !muted;
  }

  /** How much later than it should the server is finding the end of the caller's speech. */
  get behindMs() {
    return this.#stopwatch?.behindMs(performance.now(), this.#hearing) ?? 0;
  }

  get state() {
    if (!this.connected) return this.#phase;
    if (this.#leaving) return "Hanging up…";
    if (this.#link.isStalled) return "Reconnecting…";
    // Over WebRTC, a reply counts as playing even while the server waits for more of it.
    const hasRunDry = this.#thinking && this.#link.isSilent;
    if ((this.#playing && !hasRunDry) || this.#player.playing) return "Speaking";
    if (this.#hearing) return "Hearing you";
    if (this.#thinking) return "Thinking";
    if (!this.hasMicrophone) return "Type to talk";
    return this.muted ? "Muted" : "Listening";
  }

  async start(session) {
    const { signal } = this.#over;
    try {
      if (this.listens) await this.#listen(signal);
      this.#phase = "Connecting…";
      this.#view.changed();
      await this.#connect({ ...session, report_timings: true }, signal);
    } catch (error) {
      if (!signal.aborted) this.#view.error(error.message);
      this.hangUp();
    }
  }

  type(text) {
    this.#send("output_audio_buffer.clear");
    this.#interrupt();
    const item = { type: "message", role: "user", content: [{ type: "input_text", text }] };
    this.#send("conversation.item.create", { item });
    this.#send("response.create");
    this.#stopwatch.typed(performance.now());
  }

  /** Hangs up, but first cuts a reply that is playing, so that the transcript keeps only what was heard. */
  leave() {
    if (this.#leaving || !(this.#playing || this.#player.playing)) return this.hangUp();
    this.#leaving = this.muted = true;
    this.#send("output_audio_buffer.clear");
    this.#interrupt();
    setTimeout(() => this.hangUp(), LEAVING_MS);
    this.#view.changed();
  }

  hangUp() {
    if (this.#over.signal.aborted) return;
    this.#over.abort();
    this.#player.stop();
    this.#view.ended();
  }

  /** Without a microphone, a model that takes turns can still be typed to. */
  async #listen(signal) {
    const onLost = (reason) => {
      this.#view.error(reason);
      this.hangUp();
    };
    try {
      this.#microphone = await openMicrophone({ onPiece: (piece) => this.#hear(piece), onLost, signal });
      this.#microphone.enabled = !this.#muted;
    } catch (error) {
      if (this.duplex || signal.aborted || error.message === UNREACHABLE) throw error;
      this.#view.noMicrophone(error.message);
    }
  }

  /** Over WebRTC, unless the browser lacks it or its packets do not get through. */
  async #connect(session, signal) {
    const onClose = () => {
      if (!this.#refused) this.#view.error(this.connected ? "The connection to the server was lost." : UNREACHABLE);
      this.hangUp();
    };
    const handlers = { onEvent: (event) => this.#receive(event), onChange: this.#view.changed, onClose, signal };
    if (triesWebRtc) {
      try {
        this.#link = new RtcLink();
        return await this.#link.connect(session, this.#microphone, handlers);
      } catch (error) {
        signal.throwIfAborted();
        triesWebRtc = !(error instanceof NoRoute);
      }
    }
    this.#link = new SocketLink(session, handlers);
  }

  #send(type, fields) {
    this.#link.send({ type, ...fields });
  }

  /** Muting sends silence, so that a turn which is under way still ends. */
  #hear(piece) {
    if (this.muted) piece.fill(0);
    if (this.connected) this.#sendAudio(piece);
    // A duplex model hears only in real time.
    else if (!this.duplex) this.#early.push(piece);
  }

  #sendAudio(piece) {
    const level = loudness(piece);
    if (!this.#link.playsAudio) this.#send("input_audio_buffer.append", { audio: toBase64(piece) });
    this.#stopwatch.sentAudio(lengthMs(piece), level, performance.now());
    this.#view.heard(piece, level);
  }

  #receive(event) {
    const now = performance.now();
    // A server that ends a call says why in its last event.
    this.#refused = event.type === "error";
    this.#view.event(event);
    switch (event.type) {
      case this.#link.openingEvent:
        this.#stopwatch = new Stopwatch(this.duplex, event.session.audio.input.turn_detection.silence_duration_ms);
        this.#view.connected();
        for (const piece of this.#early.splice(0)) this.#sendAudio(piece);
        break;
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        this.#interrupt();
        break;
      case "output_audio_buffer.cleared":
        this.#playing = false;
        // For audio that was already on its way.
        this.#interrupt();
        break;
      case "response.output_item.added":
        this.#latestReply = event.item.id;
        break;
      case "output_audio_buffer.started":
        this.#playing = true;
        this.#link.expectSound();
        this.#advance(this.#latestReply, 0, now, this.#link.playbackMs);
        break;
      case "output_audio_buffer.stopped":
        this.#playing = false;
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        this.#stopwatch.speechStopped(event, now, this.#link.playsAudio);
        break;
      case "conversation.item.input_audio_transcription.completed":
        this.#stopwatch.transcribed(event, now);
        break;
      case "response.created":
        this.#thinking = true;
        break;
      case "response.output_audio.delta":
        if (!this.#leaving) this.#play(event.item_id, fromBase64(event.delta), now);
        break;
      case "response.output_text.delta":
        this.#advance(event.item_id, 0, now);
        break;
      case "response.done":
        this.#thinking = false;
        if (event.response.timings) this.#view.timedByServer(event.response.timings);
        if (event.response.status === "failed") this.#view.error(event.response.status_details.error.message);
        break;
      case "conversation.item.truncated":
        this.#view.interrupted(event.item_id);
        // Only the item itself says which words were kept.
        this.#send("conversation.item.retrieve", { item_id: event.item_id });
        break;
      case "conversation.item.retrieved":
        if (this.#leaving) this.hangUp();
        break;
      case "error":
        this.#view.error(event.error.message);
        if (!this.connected) this.hangUp();
        break;
    }
    this.#view.changed();
  }

  #play(itemId, samples, now) {
    this.#advance(itemId, lengthMs(samples), now, this.#player.play(samples, itemId));
  }

  /** Counts more of a reply, and times its first output. */
  #advance(itemId, audioMs, now, playbackMs) {
    const timing = !this.#audioMs.has(itemId) && this.#stopwatch.replied(now, playbackMs);
    this.#audioMs.set(itemId, (this.#audioMs.get(itemId) ?? 0) + audioMs);
    if (timing) this.#view.timed(itemId, timing);
  }

  /** Stops playback, and has the server forget the words that were not heard. */
  #interrupt() {
    for (const [itemId, unheardMs] of this.#player.stop()) {
      const heardMs = Math.max(0, Math.round(this.#audioMs.get(itemId) - unheardMs));
      this.#audioMs.set(itemId, heardMs);
      this.#send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms: heardMs });
      this.#view.interrupted(itemId);
    }
  }
}
