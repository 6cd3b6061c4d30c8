// The two ways to carry a call. Each passes the server's events to `onEvent`, and tells `onClose` if it is cut off.

import { request } from "../api.js";

// How long WebRTC may take to connect before a WebSocket is tried.
const CONNECT_MS = 4000;
const STATS_EVERY_MS = 1000;

export class SocketLink {
  name = "WebSocket";
  playsAudio = false;
  #socket;

  /** A secret is always a valid subprotocol name, which an API key need not be. */
  constructor(secret, { onEvent, onClose, signal }) {
    const url = new URL("v1/realtime", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url, ["realtime", `openai-insecure-api-key.${secret}`]);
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
  /** How long audio waits in the browser before it is heard. */
  playbackMs = 0;
  #peer = new RTCPeerConnection({ iceServers: [] });
  #channel = this.#peer.createDataChannel("oai-events");
  #speaker = new Audio();

  /** Throws if it cannot connect, and leaves no call behind. `microphone` is a track, or null. */
  async connect(session, microphone, { onEvent, onClose, signal }) {
    const peer = this.#peer;
    signal.addEventListener("abort", () => peer.close());
    peer.addTransceiver(microphone ?? "audio");
    peer.addEventListener("track", ({ track }) => {
      this.#speaker.autoplay = true;
      this.#speaker.srcObject = new MediaStream([track]);
    });
    this.#channel.addEventListener("message", ({ data }) => onEvent(JSON.parse(data)), { signal });
    await peer.setLocalDescription();
    const form = new FormData();
    form.set("sdp", peer.localDescription.sdp);
    form.set("session", JSON.stringify(session));
    let callId;
    try {
      const reply = await request("v1/realtime/calls", { form, signal });
      callId = reply.headers.get("location").split("/").at(-1);
      await peer.setRemoteDescription({ type: "answer", sdp: await reply.text() });
      await this.#opened();
    } catch (error) {
      peer.close();
      if (callId) await request(`v1/realtime/calls/${callId}/hangup`, { method: "POST" }).catch(() => {});
      throw error;
    }
    this.#channel.addEventListener("close", onClose, { signal });
    peer.addEventListener("connectionstatechange", () => peer.connectionState === "failed" && onClose(), { signal });
    const measuring = setInterval(() => this.#measurePlayback(), STATS_EVERY_MS);
    signal.addEventListener("abort", () => clearInterval(measuring));
  }

  send(event) {
    if (this.#channel.readyState === "open") this.#channel.send(JSON.stringify(event));
  }

  #opened() {
    return new Promise((resolve, reject) => {
      if (this.#channel.readyState === "open") resolve();
      this.#channel.addEventListener("open", resolve);
      setTimeout(() => reject(new Error("WebRTC did not connect.")), CONNECT_MS);
    });
  }

  async #measurePlayback() {
    for (const stats of (await this.#peer.getStats()).values()) {
      if (stats.jitterBufferEmittedCount) {
        this.playbackMs = (1000 * stats.jitterBufferDelay) / stats.jitterBufferEmittedCount;
      }
    }
  }
}
