"""A reply's audio on its way to the client: its speed, its encoding and its playback."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import IO, TypeVar

from gateway.broker.messages import Audio, Done
from gateway.media.encode import AudioEncoder, AudioFormat
from gateway.media.pcm import OUTPUT_RATE, seconds_of
from gateway.media.stretch import Stretcher
from gateway.pipelines.context import RequestContext, ThreadPool
from gateway.pipelines.retries import Restarted

E = TypeVar("E")
# What any player buffers anyway.
_SLACK_S = 0.08


class SpeedControl:
    """Stretches a job's audio to `speed`, for a model that has no control of its pace."""

    def __init__(self, pool: ThreadPool, speed: float) -> None:
        self._pool = pool
        self._speed = speed
        self._stretcher: Stretcher | None = None

    async def apply(self, event: E) -> list[E | Audio]:
        """The events to send for a job's next event: its audio is stretched, with its word times to match."""
        if isinstance(event, Audio) and self._speed != 1:
            self._stretcher = self._stretcher or await self._pool.run(Stretcher, self._speed)
            pcm = await self._pool.run(self._stretcher.push, event.pcm)
            word_ends_s = [end_s / self._speed for end_s in event.word_ends_s]
            return [Audio(pcm, word_ends_s)] if pcm or word_ends_s else []
        if isinstance(event, Done | Restarted) and self._stretcher:
            rest, self._stretcher = await self._pool.run(self._stretcher.finish), None
            return [Audio(rest), event] if rest else [event]
        return [event]


class StreamEncoder:
    """Encodes a reply's PCM into an audio format, off the event loop.

    Whoever makes one must close it. A plain stream of wav or pcm needs no trip to a thread.
    """

    def __init__(
        self, pool: ThreadPool, format: AudioFormat, rate: int = OUTPUT_RATE, file: IO[bytes] | None = None
    ) -> None:
        self._pool = None if format in ("wav", "pcm") and rate == OUTPUT_RATE and not file else pool
        self._encoder = AudioEncoder(format, rate, file)
        # Cancelling a request does not stop a thread that is inside its codec.
        self._in_use = threading.Lock()

    async def push(self, pcm: bytes) -> bytes:
        return await self._run(partial(self._encoder.push, pcm)) if self._pool else self._encoder.push(pcm)

    async def finish(self) -> bytes:
        return await self._run(self._encoder.finish)

    def close(self) -> None:
        if self._pool:
            self._pool.start(partial(self._locked, self._encoder.close))

    async def _run(self, step: Callable[[], bytes]) -> bytes:
        return await self._pool.run(self._locked, step) if self._pool else step()

    def _locked(self, step: Callable[[], bytes | None]) -> bytes:
        """Runs a step of the encoder while no other thread does."""
        with self._in_use:
            return step() or b""


class PlaybackClock:
    """Follows a listener who plays the audio as it arrives, and records time to first audio and underruns."""

    def __init__(self, context: RequestContext, model: str) -> None:
        self.audio_s = 0.0
        self._context = context
        self._model = model
        self._runs_out: float | None = None

    @property
    def lead_s(self) -> float:
        """How much audio has yet to be played."""
        return max(0.0, (self._runs_out or 0.0) - time.monotonic())

    def add(self, pcm: bytes) -> None:
        """Notes audio that has been sent to the listener."""
        now, metrics, timings = time.monotonic(), self._context.services.metrics, self._context.timings
        if self._runs_out is None:
            self._context.record_time(metrics.first_audio.labels(self._model))
            # So that the series exists, at zero, before anything goes wrong.
            metrics.underruns.labels(self._model)
        elif now > self._runs_out + _SLACK_S and (timings is None or timings.released):
            metrics.underruns.labels(self._model).inc()
        length_s = seconds_of(pcm)
        self.audio_s += length_s
        self._runs_out = max(now, self._runs_out or now) + length_s
