"""The things that a conversation is made of."""

import asyncio
import hashlib
import io
import time
import wave
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

import regex
from msgspec.structs import replace

from gateway.broker.messages import Logprob, Media, Partial
from gateway.errors import ApiError
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.speech.timing import WordEnd
from gateway.pipelines.transcription.transcribe import Transcription, transcribe, transcribe_whole
from gateway.realtime.captions import Captioned, logprobs_of
from gateway.realtime.context import CallContext
from gateway.realtime.session import Session
from gateway.wire.common import Json, new_id
from gateway.wire.realtime import Status

_BLOCK_BYTES = 4 * RATE
# An ordinary pace, for words whose times are not known.
_CHARS_PER_S = 15
_SLOW_TO_SAY = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD_END = regex.compile(rf"(?r)[{_SLOW_TO_SAY}]|\S(?=\s)")


class Utterance:
    """Something that the caller said, and its transcript. Its audio is kept only for a chat model that hears."""

    def __init__(self, audio_bytes: int, *, keeps_audio: bool) -> None:
        self.seconds = audio_bytes / (2 * RATE)
        self.transcript: str | None = None
        self.logprobs: list[Logprob] = []
        self.error: ApiError | None = None
        """Why there is no transcript."""
        self.started_at = time.monotonic()
        self.transcribed_at: float | None = None
        self._kept_bytes = audio_bytes if keeps_audio else 0
        self._recording: Media | None = None
        self._pieces: list[str] = []
        self._task: asyncio.Task[None]
        self._progress = asyncio.Event()
        self._recorded = asyncio.Event()

    @classmethod
    def start(cls, context: CallContext, pcm: bytes | bytearray, captioned: Captioned | None = None) -> "Utterance":
        """Begins to transcribe 16 kHz PCM, of which the client may already have been sent some captions."""
        utterance = cls(len(pcm), keeps_audio=context.session.hears)
        utterance._task = context.start(utterance._work(context, context.session, pcm, captioned or Captioned()))
        return utterance

    @property
    def size_bytes(self) -> int:
        return self._kept_bytes or len(self.transcript or "")

    def cancel(self) -> None:
        """Only for an utterance that was never committed, since whoever waits for it will wait for ever."""
        self._task.cancel()

    async def recording(self) -> Media | None:
        await self._recorded.wait()
        return self._recording

    async def pieces(self) -> AsyncIterator[str]:
        """The transcript after any captions, as it is made. It ends early if there is an `error`."""
        count = 0
        while count < len(self._pieces) or (self.transcript is None and self.error is None):
            if count < len(self._pieces):
                count += 1
                yield self._pieces[count - 1]
            else:
                self._progress.clear()
                await self._progress.wait()

    async def text(self) -> str:
        """The whole transcript, or nothing if there is an `error`."""
        async for _ in self.pieces():
            pass
        return self.transcript or ""

    async def _work(self, context: CallContext, session: Session, pcm: bytes | bytearray, captioned: Captioned) -> None:
        try:
            if self._kept_bytes:
                self._recording = await context.services.streaming.run(_as_wav, pcm)
            self._recorded.set()
            await self._transcribe(context, session, captioned.audio(pcm) if captioned.start_s else pcm, captioned)
        except Exception as error:
            self.error = context.explain(error)
        self._recorded.set()
        self._progress.set()

    async def _transcribe(
        self, context: CallContext, session: Session, pcm: bytes | bytearray, captioned: Captioned
    ) -> None:
        model, task = session.transcriber()
        blocks = (from_pcm16(pcm[start : start + _BLOCK_BYTES]) for start in range(0, len(pcm), _BLOCK_BYTES))
        if captioned.text:
            task = replace(task, stream=False, timestamps="word")
            result = await transcribe_whole(context.new_request(), model, blocks, task)
            words = captioned.unsent(result)
            self._pieces += [word.text for word in words]
            self.transcript = captioned.text + "".join(self._pieces)
            self.logprobs = [*captioned.logprobs, *logprobs_of(words, result, [])]
            return
        async with aclosing(transcribe(context.new_request(), model, blocks, task)) as events:
            async for event in events:
                if isinstance(event, Partial):
                    self._pieces.append(event.text)
                    self._progress.set()
                elif isinstance(event, Transcription):
                    self.transcript, self.logprobs = event.text, event.transcript.logprobs
                    self.transcribed_at = time.monotonic()


@dataclass(frozen=True)
class Turn:
    """When a committed utterance's last speech arrived, and when the turn was found to be over."""

    utterance: Utterance
    spoke_at: float
    ended_at: float


def _as_wav(pcm: bytes | bytearray) -> Media:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return Media("audio", hashlib.sha256(file.getbuffer()).hexdigest(), file.getvalue())


class SpokenText:
    """A spoken reply's text, and how much of it has been said by any moment of its audio."""

    def __init__(self, speed: float = 1.0) -> None:
        self.written = ""
        """All that the model has written, which runs ahead of the audio."""
        self.sent = 0
        """How much of that the client has been sent."""
        self.audio_s = 0.0
        self.word_ends: list[WordEnd] = []
        """Times go back where a retry repeats a sentence, and then the later entries hold."""
        self._chars_per_s = _CHARS_PER_S * speed
        self._heard: int | None = None
        self._complete = False

    @property
    def transcript(self) -> str:
        """The words that the caller has heard, or will."""
        return self.written[: self.sent][: self._heard]

    def complete(self) -> None:
        """All of the text has its audio."""
        self._complete = True

    def truncate(self, audio_s: float) -> None:
        heard = min(self.said_by(audio_s), self.sent)
        self._heard = heard if self._heard is None else min(self._heard, heard)

    def said_by(self, audio_s: float) -> int:
        """Where the last word that has ended by then ends in the text."""
        if self._complete and audio_s >= self.audio_s:
            return len(self.written)
        count = len(self.word_ends)
        while count and self.word_ends[count - 1].audio_s > audio_s:
            count -= 1
        last = self.word_ends[count - 1] if count else WordEnd(0, 0)
        pace = self._chars_per_s
        if count < len(self.word_ends):
            following = self.word_ends[count]
            pace = (following.text_offset - last.text_offset) / (following.audio_s - last.audio_s or 1)
        elif self._complete:
            pace = (len(self.written) - last.text_offset) / (self.audio_s - last.audio_s)
        # Between two known times this only finds a word in a script that has no spaces.
        reached = last.text_offset + int((audio_s - last.audio_s) * pace)
        word = _WORD_END.search(self.written, last.text_offset, reached)
        return word.end() if word else last.text_offset


Part = str | Media | Utterance | SpokenText


@dataclass(eq=False)
class MessageItem:
    role: Literal["user", "assistant", "system"]
    parts: list[Part]
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"
    idle: bool = False
    """Whether it holds only the silence that set off the idle timeout."""


@dataclass(eq=False)
class FunctionCall:
    name: str
    arguments: str = ""
    call_id: str = field(default_factory=lambda: new_id("call_"))
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"


@dataclass(eq=False)
class FunctionOutput:
    call_id: str
    output: str
    id: str
    status: Status = "completed"


Item = MessageItem | FunctionCall | FunctionOutput


def describe(item: Item) -> Json:
    """Without audio or pictures, which would exceed the size of message that clients accept."""
    common = {"id": item.id, "object": "realtime.item", "status": item.status}
    if isinstance(item, MessageItem):
        return common | {"type": "message", "role": item.role, "content": [_content(p, item.role) for p in item.parts]}
    if isinstance(item, FunctionCall):
        return common | {
            "type": "function_call",
            "call_id": item.call_id,
            "name": item.name,
            "arguments": item.arguments,
        }
    return common | {"type": "function_call_output", "call_id": item.call_id, "output": item.output}


def size_bytes(item: Item) -> int:
    """Roughly the memory that it holds."""
    if isinstance(item, MessageItem):
        return sum(map(_part_bytes, item.parts))
    return len(item.arguments if isinstance(item, FunctionCall) else item.output)


def _content(part: Part, role: str) -> Json:
    if isinstance(part, str):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    if isinstance(part, Media):
        return {"type": "input_image", "detail": part.detail}
    return {"type": "input_audio" if isinstance(part, Utterance) else "output_audio", "transcript": part.transcript}


def _part_bytes(part: Part) -> int:
    if isinstance(part, Utterance):
        return part.size_bytes
    return len(part if isinstance(part, str) else part.data if isinstance(part, Media) else part.written)
