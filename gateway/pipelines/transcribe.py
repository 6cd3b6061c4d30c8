"""Speech to text: one job for each window of speech in a recording, joined into one transcript."""

import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from gateway.broker.messages import Done, Partial, Segment, Transcribe, Transcript
from gateway.errors import ApiError, quoted
from gateway.media.audio import check_recording, decode_audio
from gateway.media.pcm import to_pcm16
from gateway.media.vad import RATE
from gateway.media.windows import Window, speech_windows
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import Restarted, TaskStream

# Enough for a worker to batch, and few enough that one recording does not fill it.
_WINDOWS_AHEAD = 4
# The language heard in a window this long holds for the rest of the recording.
_SETTLES_LANGUAGE_S = 5
# A window's output is small, and one that paused for credit could hold the slot that an earlier window needs.
_AMPLE_CREDIT = 100_000


@dataclass(frozen=True)
class Transcription:
    """The whole recording's result, with times from its start. Its language is a code, or empty with no speech."""

    transcript: Transcript
    duration_s: float
    usage: Done

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.transcript.segments).strip()


async def open_recording(context: RequestContext, source: bytes | BinaryIO) -> Iterator[np.ndarray]:
    """Checks a file against the limits, and returns its 16 kHz samples, which are decoded as they are read."""
    max_seconds = context.services.config.limits.recording_s
    await context.services.decoding.run(check_recording, source, max_seconds=max_seconds)
    return decode_audio(source, max_seconds=max_seconds)


def language_code(model: ServedModel, language: str | None) -> str | None:
    """The code for a language given as a code, a tag such as en-US, or an English name."""
    wanted = (language or "").strip().casefold()
    if wanted in ("", "auto"):
        return None
    for code, name in model.info.languages.items():
        if wanted.replace("_", "-").partition("-")[0] == code or wanted == name.casefold():
            return code
    message = f"Model {model.name!r} does not know the language {quoted(wanted)}. Give an ISO 639-1 code, such as 'en'."
    raise ApiError(message, "unsupported_language", param="language")


def with_keywords(prompt: str, keywords: list[str]) -> str:
    """They go last, where a long prompt keeps them."""
    return " ".join(filter(None, [prompt, ", ".join(keywords)]))


async def transcribe_whole(context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray]) -> Transcription:
    async with aclosing(transcribe(context, model, blocks, Transcribe(b""))) as events:
        async for event in events:
            if isinstance(event, Transcription):
                return event
    raise AssertionError("A transcription ends with its result.")


async def transcribe(
    context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe
) -> AsyncGenerator[Partial | Transcription, None]:
    """Yields the text in parts if `task.stream`, then the result.

    `blocks` are 16 kHz samples, read on a thread. Each job is `task` with one window of them as its `pcm`.
    """
    services, waited_s = context.services, 0.0
    pool = services.streaming if context.live else services.decoding
    language = language_code(model, task.language)
    recording = _Recording(blocks)
    whole, usage = Transcript(language or "", []), Done()
    runs: deque[tuple[TaskStream, float, float]] = deque()
    admitted = spoke = False
    try:
        while True:
            while len(runs) < (_WINDOWS_AHEAD if language else 1) and (window := await pool.run(recording.next_window)):
                run = _run(context, model, replace(task, pcm=to_pcm16(window.samples), language=language), admitted)
                runs.append((run, window.start_s, len(window.samples) / RATE))
                await run.start()
                admitted = True
            if not runs:
                break
            run, start_s, length_s = runs[0]
            heard = sent = 0
            async for event in run:
                if isinstance(event, Restarted):
                    heard = 0
                elif isinstance(event, Partial):
                    text = event.text[max(0, sent - heard) :]
                    heard += len(event.text)
                    sent = max(sent, heard)
                    if text := text if spoke else text.lstrip():
                        spoke = True
                        yield Partial(text)
                elif isinstance(event, Transcript):
                    result = event
                elif isinstance(event, Done):
                    usage.input_tokens += event.input_tokens
                    usage.output_tokens += event.output_tokens
            runs.popleft()
            waited_s += run.waited_s
            whole.segments += [_shifted(segment, start_s) for segment in result.segments]
            whole.logprobs += result.logprobs
            if language is None and result.segments:
                whole.language = result.language
                language = result.language if length_s >= _SETTLES_LANGUAGE_S else None
    finally:
        recording.abandoned.set()
        for run, _, _ in runs:
            run.close()
    context.record_real_time_factor(model.name, waited_s, recording.seconds)
    yield Transcription(whole, recording.seconds, usage)


def _run(context: RequestContext, model: ServedModel, task: Transcribe, admitted: bool) -> TaskStream:
    return TaskStream(context, model.name, lambda: task, follow_up=admitted, credit=_AMPLE_CREDIT)


def _shifted(segment: Segment, by_s: float) -> Segment:
    words = [replace(word, start_s=word.start_s + by_s, end_s=word.end_s + by_s) for word in segment.words]
    return replace(segment, start_s=segment.start_s + by_s, end_s=segment.end_s + by_s, words=words)


class _Recording:
    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self.seconds = 0.0
        self.abandoned = threading.Event()
        self._windows = speech_windows(self._counted(blocks))

    def next_window(self) -> Window | None:
        return next(self._windows, None)

    def _counted(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            # The search for the next window can run through hours of silence.
            if self.abandoned.is_set():
                return
            self.seconds += len(block) / RATE
            yield block
