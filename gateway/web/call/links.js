// The two ways to carry a call. Each passes the server's events to `onEvent`, and tells `onClose` if it is cut off.

import { form, openSocket, request } from "../api.js";

// With no STUN server to ask, a browser knows its addresses at once.
const GATHER_MS = 1000;
// Finding a route takes one round trip. The handshakes that follow take more, and work on the server.
const ROUTE_MS = 2000;
const HANDSHAKES_MS = 10_000;
const STATS_EVERY_MS = 1000;
// The energy of a second at -60 dB.
const SILENT_ENERGY = 1e-6;

/** WebRTC's packets do not get through. */
export class NoRoute extends Error {}

export class SocketLink {
  name = "WebSocket";
  playsAudio = false;
  /** The event that says that the call has begun, with its settings. */
  openingEvent = "session.updated";
  #socket;

  constructor(session, { onEvent, onClose, signal }) {
    this.#socket = openSocket("v1/realtime", { model: session.model });
    this.#socket.addEventListener("open", () => this.send({ type: "session.update", session }));
    this.#socket.addEventListener("message", ({ data }) => onEvent(JSON.parse(data)), { signal });
    this.#socket.addEventListener("close", onClose, { signal });
    signal.addEventListener("abort", () => this.#socket.close());
  }

  send(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }
}

export class RtcLink {
  name = "WebRTC";
  playsAudio = true;
  openingEvent = "session.created";
  /** How long audio waits in the browser before it is heard. */
  playbackMs = 0;
  /** Whether no sound has come for the last two seconds. */
  isSilent = false;
  #energies = [];
  #peer = new RTCPeerConnection({ iceServers: [] });
  #channel = this.#peer.createDataChannel("oai-events");
  #speaker = new Audio();

  /** Whether the server has stopped answering. The browser tries for some seconds more before it gives up. */
  get isStalled() {
    return this.#peer.connectionState === "disconnected";
  }

  /** Throws if it cannot connect, and leaves no call behind. `microphone` is a track, or null. */
  async connect(session, microphone, { onEvent, onChange, onClose, signal }) {
    const peer = this.#peer;
    signal.addEventListener("abort", () => peer.close());
    peer.addTransceiver(microphone ?? "audio");
    peer.addEventListener("track", ({ track }) => {
      this.#speaker.autoplay = true;
      this.#speaker.srcObject = new MediaStream([track]);
    });
    this.#channel.addEventListener("message", ({ data }) => onEvent(JSON.parse(data)), { signal });
    let callId;
    try {
      const body = form({ sdp: await this.#offer(), session: JSON.stringify(session) });
      const reply = await request("v1/realtime/calls", { body, signal });
      callId = reply.headers.get("location").split("/").at(-1);
      await this.#open(await reply.text());
    } catch (error) {
      peer.close();
      // If the server has ended the call itself, that is thrown instead, since the route was not at fault.
      if (callId) await request(`v1/realtime/calls/${callId}/hangup`, { method: "POST" });
      throw error;
    }
    this.#channel.addEventListener("close", onClose, { signal });
    peer.addEventListener("connectionstatechange", () => peer.connectionState === "failed" && onClose(), { signal });
    const measuring = setInterval(() => this.#measure().then(onChange), STATS_EVERY_MS);
    signal.addEventListener("abort", () => clearInterval(measuring));
  }

  send(event) {
    if (this.#channel.readyState === "open") this.#channel.send(JSON.stringify(event));
  }

  /** The server knows no candidates but those in the offer, so it waits for them. */
  async #offer() {
    const peer = this.#peer;
    await peer.setLocalDescription();
    const isGathered = () => peer.iceGatheringState === "complete";
    await until(peer, "icegatheringstatechange", isGathered, GATHER_MS);
    if (isGathered() && !peer.localDescription.sdp.includes("a=candidate:")) throw new NoRoute();
    return peer.localDescription.sdp;
  }

  async #open(sdp) {
    const peer = this.#peer;
    await peer.setRemoteDescription({ type: "answer", sdp });
    const isDecided = () => !["new", "checking"].includes(peer.iceConnectionState);
    await until(peer, "iceconnectionstatechange", isDecided, ROUTE_MS);
    if (!["connected", "completed"].includes(peer.iceConnectionState)) throw new NoRoute();
    const isOpen = () => this.#channel.readyState === "open";
    await until(this.#channel, "open", isOpen, HANDSHAKES_MS);
    if (!isOpen()) throw new NoRoute();
  }

  async #measure() {
    for (const stats of (await this.#peer.getStats()).values()) {
      if (!stats.jitterBufferEmittedCount) continue;
      this.playbackMs = (1000 * stats.jitterBufferDelay) / stats.jitterBufferEmittedCount;
      this.#energies = [...this.#energies.slice(-2), stats.totalAudioEnergy];
      this.isSilent = this.#energies.length > 2 && this.#energies[2] - this.#energies[0] < SILENT_ENERGY;
    }
  }

  /** Call it when a reply starts, since the silence before it says nothing of the reply. */
  expectSound() {
    this.#energies = [];
    this.isSilent = false;
  }
}

/** Waits until `condition` is true at one of `target`'s events of that type, or the time is up. */
function until(target, type, condition, limitMs) {
  return new Promise((resolve) => {
    if (condition()) resolve();
    target.addEventListener(type, () => condition() && resolve());
    setTimeout(resolve, limitMs);
  });
}
