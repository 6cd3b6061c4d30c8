"""Runs the models that hear a caller's turn: the transcriber, and the one that judges whether the turn is over."""

import asyncio
import hashlib
import io
import time
import wave
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import msgspec

from gateway.broker.messages import Media, Partial
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.transcription.transcribe import Transcription, transcribe, transcribe_whole
from gateway.realtime.context import CallContext
from gateway.realtime.core.commands import Recognized
from gateway.realtime.core.items import Utterance
from gateway.realtime.core.session import Session, TurnDetection
from gateway.realtime.sessions import transcriber
from gateway.realtime.turns import endings
from gateway.realtime.turns.captions import Captioned, logprobs_of

_BLOCK_BYTES = 4 * RATE


class Recognizer:
    """Transcribes a caller's turns, and judges whether they are over.

    It works in the background, and gives the call a `Recognized` command whenever it has more.
    """

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._tasks: dict[Utterance, asyncio.Task[None]] = {}

    def start(self, session: Session, pcm: bytes | bytearray, captioned: Captioned | None = None) -> Utterance:
        """Begins to transcribe 16 kHz PCM, of which the client may already have been sent some captions."""
        utterance = Utterance(len(pcm) / (2 * RATE), len(pcm), time.monotonic())
        self._track(utterance, self._context.start(self._recognize(session, utterance, pcm, captioned or Captioned())))
        return utterance

    def judge(self, utterance: Utterance, detection: TurnDetection, ending: bytes) -> None:
        """Begins to work out the `wait_ms` of an utterance that is transcribed. `ending` is the last of its audio."""
        self._track(utterance, self._context.start(self._judge(utterance, detection, ending)))

    def cancel(self, utterance: Utterance) -> None:
        if task := self._tasks.pop(utterance, None):
            task.cancel()

    def caption(self, session: Session, pcm: bytes) -> asyncio.Future[Transcription | None]:
        """Begins a pass over a turn that is still being spoken. It gives None if it fails, or would cost money."""
        return self._context.start(self._caption(session, pcm))

    def _track(self, utterance: Utterance, task: asyncio.Task[None]) -> None:
        """Remembers an utterance's task until it ends, so that it can be cancelled."""
        self._tasks[utterance] = task
        task.add_done_callback(lambda _: self._tasks.get(utterance) is task and self._tasks.pop(utterance))

    async def _recognize(self, session: Session, utterance: Utterance, pcm: bytes | bytearray, sent: Captioned) -> None:
        """Fills in an utterance's recording and its transcript or error, and marks it done."""
        try:
            if session.hears and pcm:
                utterance.recording = await self._context.services.streaming.run(_as_wav, pcm)
            utterance.recorded.set()
            await self._transcribe(session, utterance, sent.audio(pcm), sent)
        except Exception as error:
            utterance.error = self._context.explain(error)
        utterance.has_words = endings.has_words(utterance.transcript or "")
        utterance.recorded.set()
        utterance.done.set()
        self._context.submit(Recognized())

    async def _transcribe(self, session: Session, utterance: Utterance, pcm: memoryview, sent: Captioned) -> None:
        """Writes an utterance's transcript. One that was captioned keeps the words that were sent."""
        model, task = transcriber(self._context.services.registry, session.settings)
        blocks = (from_pcm16(pcm[start : start + _BLOCK_BYTES]) for start in range(0, len(pcm), _BLOCK_BYTES))
        if sent.text:
            task = msgspec.structs.replace(task, stream=False, timestamps="word")
            result = await transcribe_whole(self._context.new_request(), model, blocks, task)
            words = sent.unsent(result)
            utterance.pieces += [word.text for word in words]
            utterance.transcript, utterance.language = sent.text + "".join(utterance.pieces), result.transcript.language
            utterance.logprobs = [*sent.logprobs, *logprobs_of(words, result, [])]
            return
        async with aclosing(transcribe(self._context.new_request(), model, blocks, task)) as events:
            async for event in events:
                if isinstance(event, Partial):
                    utterance.pieces.append(event.text)
                    self._context.submit(Recognized())
                elif isinstance(event, Transcription):
                    utterance.transcript, utterance.logprobs = event.text, event.transcript.logprobs
                    utterance.language, utterance.transcribed_at = event.transcript.language, time.monotonic()

    async def _judge(self, utterance: Utterance, detection: TurnDetection, ending: bytes) -> None:
        """Sets how long a pause must be to end the turn, from its words and from how it sounds."""
        # A transcriber that does not name the language is most likely an English one.
        wait_ms = partial(endings.wait_ms, detection, utterance.transcript or "", language=utterance.language or "en")
        services, sounds_finished = self._context.services, None
        if services.turn_model and wait_ms() < endings.longest_wait_ms(detection):
            # It takes as long as many frames of voice detection, which must not wait behind it.
            sounds_finished = await services.decoding.run(services.turn_model.finished, ending) > endings.FINISHED
        utterance.wait_ms = wait_ms(sounds_finished)
        self._context.submit(Recognized())

    async def _caption(self, session: Session, pcm: bytes) -> Transcription | None:
        """Runs one quick pass over a turn that is still being spoken."""
        with suppress(Exception):
            model, task = transcriber(self._context.services.registry, session.settings)
            if not model.info.metered:
                task = msgspec.structs.replace(task, stream=False, timestamps="word", tentative=True)
                # Not live work, so that every call's turns and replies go before it.
                request = replace(self._context.new_request(), live=False)
                return await transcribe_whole(request, model, [from_pcm16(pcm)], task)
        return None


def _as_wav(pcm: bytes | bytearray) -> Media:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return Media("audio", hashlib.sha256(file.getbuffer()).hexdigest(), file.getvalue())
