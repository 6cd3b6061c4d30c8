"""Turns a call's events into those of the Live API, which has one stream of audio and no responses or items."""

import time
from functools import partial
from typing import Any

import msgspec

from gateway.realtime.formats import OutputEncoder
from gateway.realtime.inbox import Inbox, Notice
from gateway.realtime.playback import BYTES_PER_MS, PacedSink, ticks
from gateway.realtime.sink import Transmit
from gateway.wire import live
from gateway.wire.common import Json

_FRAME_MS = 40
_USAGE_EVERY_MS = 10_000
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
# The session acts on these.
_NOTICES = ("input_audio_buffer.speech_started", f"{_TRANSCRIPTION}.completed", "response.done")


class LiveSink(PacedSink):
    """Times count from the start of the session."""

    def __init__(self, transmit: Transmit, stalled_s: float, inbox: Inbox) -> None:
        super().__init__(transmit, stalled_s)
        self.session: Json = {}
        """What `session.started` and `session.closed` carry."""
        self.allowed: set[live.EventSelector] | None = None
        """The only events that the client gets, if it is a browser that may not have all. Sidebands have all."""
        self.client_event_id: str | None = None
        """That of the command being handled."""
        self._inbox = inbox
        self._started = time.monotonic()
        self._usage_due_ms = _USAGE_EVERY_MS
        self._turn_ms = 0, 0
        self._spoken_ms = 0
        self._transcribed_items: dict[str, str] = {}

    @property
    def now_ms(self) -> int:
        return round(1000 * (time.monotonic() - self._started))

    def emit(self, kind: str, /, **fields: Any) -> None:
        """Takes an event of the Live API."""
        super().send(kind, **fields)

    def acknowledge(self, kind: str, /, **fields: Any) -> None:
        self.emit(kind, **fields, **({"client_event_id": self.client_event_id} if self.client_event_id else {}))

    def send(self, kind: str, /, **fields: Any) -> None:
        if kind == "session.created":
            self.acknowledge("session.started", session=self.session)
        elif kind == "input_audio_buffer.speech_started":
            self._turn_ms = self.now_ms, 0
        elif kind == "input_audio_buffer.committed":
            start_ms, end_ms = self._turn_ms
            self._turn_ms = max(start_ms, end_ms), self.now_ms
        elif kind == f"{_TRANSCRIPTION}.delta":
            start_ms, end_ms = self._turn_ms
            self._transcript("input", fields["item_id"], fields["delta"], start_ms, end_ms or self.now_ms)
        elif kind == "output_audio_buffer.started":
            self._spoken_ms = self.now_ms
        elif kind == "response.output_audio_transcript.delta":
            self.when_played(fields["item_id"], partial(self._spoken, fields["item_id"], fields["delta"]))
        elif kind in ("error", f"{_TRANSCRIPTION}.failed"):
            self._error(fields["error"])
        elif kind == "response.done" and fields["response"]["status"] == "failed":
            self._error(fields["response"]["status_details"]["error"])
        if kind in _NOTICES:
            self._inbox.put(Notice(kind, fields))

    def read(self, size_bytes: int) -> bytes:
        pcm, now_ms = super().read(size_bytes), self.now_ms
        span = {"start_ms": now_ms, "end_ms": now_ms + size_bytes // BYTES_PER_MS}
        self.reflect("session.output_audio.delta", delta=pcm, **span)
        if now_ms >= self._usage_due_ms:
            self._usage_due_ms += _USAGE_EVERY_MS
            self.emit("session.usage.updated", usage={"seconds": now_ms // 1000})
        return pcm

    def reflect(self, kind: str, /, **fields: Any) -> None:
        """Audio, for sidebands alone."""
        if self.sidebands:
            self.sidebands.publish(msgspec.json.encode({"type": kind, **fields}))

    async def stream_audio(self, encoder: OutputEncoder) -> None:
        """For a WebSocket. Silence is sent too, and playback waits for a client that is behind."""
        async for _ in ticks(_FRAME_MS):
            await super(PacedSink, self).drain()
            if audio := encoder.push(self.read(_FRAME_MS * BYTES_PER_MS)):
                self.enqueue(msgspec.json.encode({"type": "session.output_audio.delta", "delta": audio}))

    def close(self) -> None:
        if self.session:
            reason, usage = self._inbox.end_reason or "connection_lost", {"seconds": self.now_ms // 1000}
            self.acknowledge("session.closed", reason=reason, session=self.session, usage=usage)
        super().close()

    def _spoken(self, item_id: str, words: str) -> None:
        start_ms, self._spoken_ms = self._spoken_ms, self.now_ms
        self._transcript("output", item_id, words, start_ms, self._spoken_ms)

    def _transcript(self, side: str, item_id: str, words: str, start_ms: int, end_ms: int) -> None:
        """Clients join all of a side's fragments, so a space goes between two turns."""
        if self._transcribed_items.get(side, item_id) != item_id:
            words = f" {words.lstrip()}"
        self._transcribed_items[side] = item_id
        self.emit(f"session.{side}_transcript.delta", delta=words, start_ms=start_ms, end_ms=end_ms)

    def _error(self, error: Json) -> None:
        if error["code"] == "session_expired":
            self._inbox.end("expired")
            return
        cause = {"client_event_id": event_id} if (event_id := error.get("event_id")) else {}
        details = {"type": error["type"], "code": error["code"] or error["type"], "message": error["message"]}
        self.emit("error", error=details | {"param": error.get("param")} | cause, **cause)

    def _post(self, event: Json, message: bytes) -> None:
        selector = live.EventSelector(event["type"], event.get("event", {}).get("type"))
        if self.allowed is None or selector in self.allowed:
            self.enqueue(message)
        self.sidebands.publish(message)
