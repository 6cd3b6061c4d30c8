"""How a call's events and audio leave it. A transport or a dialect is a sink."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

from gateway.errors import ApiError
from gateway.media.pcm import OUTPUT_RATE
from gateway.realtime.formats import OutputEncoder
from gateway.wire.common import Json, new_id
from gateway.wire.realtime import Format
from gateway.wire.realtime_beta import downgrade

# A model's output pauses beyond this. What waits when the caller interrupts has to cross the link before the news.
MAX_WAITING_BYTES = 64_000


Transmit = Callable[[bytes], Awaitable[None]]
"""Sends one message, and waits while the connection has no room."""


class ClientStalled(Exception):
    """The client has stopped reading."""


class AudioOutput(Protocol):
    """Takes one message's 24 kHz PCM."""

    def write(self, pcm: bytes) -> None: ...

    def close(self) -> None: ...


class Sink(ABC):
    """Sending never waits, so a change of state and its events are one step. Whoever sends much awaits `drain`."""

    max_write_bytes = OUTPUT_RATE
    """The most audio in one write. Half a second is far below any client's limit on messages."""

    @abstractmethod
    def send(self, kind: str, /, **fields: Any) -> None:
        """Takes an event of the GA dialect."""

    @abstractmethod
    def open_audio(self, content_ids: Json, audio_format: Format) -> AudioOutput: ...

    @abstractmethod
    async def drain(self, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None: ...

    @abstractmethod
    async def deliver(self) -> None:
        """Runs until all that was sent before `close` has gone out. Raises `ClientStalled`."""

    @abstractmethod
    def close(self) -> None: ...

    def stop_playback(self) -> dict[str, float]:
        """A sink that plays audio itself drops the rest, and returns how many ms of each cut item were heard."""
        return {}

    def send_error(self, error: ApiError, client_event_id: str | None = None) -> None:
        self.send("error", error=error.envelope()["error"] | {"event_id": client_event_id})


class MessageSink(Sink):
    """Sends everything as JSON messages, as fast as the client reads them. The client does the playing."""

    def __init__(self, transmit: Transmit, stalled_s: float, *, beta: bool = False) -> None:
        self._transmit = transmit
        self._stalled_s = stalled_s
        self._beta = beta
        self._messages: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting_bytes = 0
        self._progress = asyncio.Event()
        self._event_ids = map(f"{new_id('event_')}{{:x}}".format, itertools.count())

    def send(self, kind: str, /, **fields: Any) -> None:
        event = {"type": kind, "event_id": next(self._event_ids), **fields}
        if translated := downgrade(event) if self._beta else event:
            self._post(translated, msgspec.json.encode(translated))

    def enqueue(self, message: bytes) -> None:
        self._waiting_bytes += len(message)
        self._messages.put_nowait(message)

    def open_audio(self, content_ids: Json, audio_format: Format) -> AudioOutput:
        return _AudioDeltas(self, content_ids, OutputEncoder(audio_format))

    async def drain(self, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None:
        while self._waiting_bytes > max_waiting_bytes:
            self._progress.clear()
            await self._progress.wait()

    async def deliver(self) -> None:
        while (message := await self._messages.get()) is not None:
            try:
                async with asyncio.timeout(self._stalled_s):
                    await self._transmit(message)
            except TimeoutError:
                raise ClientStalled from None
            self._waiting_bytes -= len(message)
            self._progress.set()

    def close(self) -> None:
        self._messages.put_nowait(None)

    def _post(self, event: Json, message: bytes) -> None:
        self.enqueue(message)


class _AudioDeltas:
    def __init__(self, sink: Sink, content_ids: Json, encoder: OutputEncoder) -> None:
        self._sink = sink
        self._content_ids = content_ids
        self._encoder = encoder

    def write(self, pcm: bytes) -> None:
        self._send(self._encoder.push(pcm))

    def close(self) -> None:
        self._send(self._encoder.flush())

    def _send(self, audio: bytes) -> None:
        if audio:
            self._sink.send("response.output_audio.delta", **self._content_ids, delta=audio)
