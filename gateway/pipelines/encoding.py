"""Encodes a reply's audio as it is made, without holding up the event loop."""

import threading
from collections.abc import Callable
from functools import partial

from gateway.media.encode import AudioEncoder, AudioFormat
from gateway.pipelines.context import ThreadPool


class StreamEncoder:
    """Whoever makes one must close it. wav and pcm need no codec, and so no trip to a thread."""

    def __init__(self, pool: ThreadPool, format: AudioFormat) -> None:
        self._pool = None if format in ("wav", "pcm") else pool
        self._encoder = AudioEncoder(format)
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
        with self._in_use:
            return step() or b""
