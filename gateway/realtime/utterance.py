"""One stretch of the caller's speech, and its transcript."""

import asyncio
import hashlib
import io
import wave
from collections.abc import AsyncIterator
from contextlib import aclosing

from gateway.broker.messages import Logprob, Media, Partial
from gateway.errors import ApiError
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.transcribe import transcribe
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session

_BLOCK_BYTES = 4 * RATE


class Utterance:
    """Work on it starts at once. Its audio is kept only for a chat model that hears."""

    def __init__(self, scope: Scope, session: Session, pcm: bytes) -> None:
        self.seconds = len(pcm) / (2 * RATE)
        self.transcript: str | None = None
        self.logprobs: list[Logprob] = []
        self.error: ApiError | None = None
        """Why there is no transcript."""
        self.heard_directly = session.hears
        self._scope = scope
        self._recording: Media | None = None
        self._size = len(pcm)
        self._pieces: list[str] = []
        self._progress = asyncio.Event()
        self._recorded = asyncio.Event()
        self._task = scope.start(self._work(session, pcm))

    @property
    def size_bytes(self) -> int:
        return self._size if self.heard_directly else len(self.transcript or "")

    def abandon(self) -> None:
        """Only for an utterance that was never committed, since whoever waits for it will wait for ever."""
        self._task.cancel()

    async def recording(self) -> Media | None:
        await self._recorded.wait()
        return self._recording

    async def pieces(self) -> AsyncIterator[str]:
        """The transcript from its start, as it is made. It ends early if there is an `error`."""
        count = 0
        while count < len(self._pieces) or (self.transcript is None and self.error is None):
            if count < len(self._pieces):
                count += 1
                yield self._pieces[count - 1]
            else:
                self._progress.clear()
                await self._progress.wait()

    async def words(self) -> str:
        """The whole transcript, or nothing if there is an `error`."""
        async for _ in self.pieces():
            pass
        return self.transcript or ""

    async def _work(self, session: Session, pcm: bytes) -> None:
        try:
            if self.heard_directly:
                self._recording = await self._scope.context.services.streaming.run(_as_wav, pcm)
            self._recorded.set()
            await self._transcribe(session, pcm)
        except Exception as error:
            self.error = self._scope.explain(error)
        self._recorded.set()
        self._progress.set()

    async def _transcribe(self, session: Session, pcm: bytes) -> None:
        model, task = session.transcriber()
        blocks = (from_pcm16(pcm[start : start + _BLOCK_BYTES]) for start in range(0, len(pcm), _BLOCK_BYTES))
        async with aclosing(transcribe(self._scope.turn(), model, blocks, task)) as events:
            async for event in events:
                if isinstance(event, Partial):
                    self._pieces.append(event.text)
                    self._progress.set()
                else:
                    self.transcript, self.logprobs = event.text, event.transcript.logprobs


def _as_wav(pcm: bytes) -> Media:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return Media("audio", hashlib.sha256(file.getbuffer()).hexdigest(), file.getvalue())
