"""Speech to text: one job for each window of speech in a recording, joined into one transcript."""

import math
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from gateway.broker.messages import Done, Logprob, Partial, Segment, Transcribe, Transcript
from gateway.media.audio import check_recording, decode_sides
from gateway.media.pcm import to_pcm16
from gateway.media.vad import RATE
from gateway.media.windows import Window, scan_for_windows
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import Restarted, TaskStream

# Enough for a worker to batch, and few enough that one recording does not fill it.
_WINDOWS_AHEAD = 8
# A shorter window is told the language that was last heard, since it may be too short to tell its own.
_TELLS_LANGUAGE_S = 5
# A window's output is small, and one that paused for credit could hold the slot that an earlier window needs.
_AMPLE_CREDIT = 100_000


@dataclass(frozen=True)
class Transcription:
    """The whole recording's result, with times from its start."""

    transcript: Transcript
    duration_s: float
    usage: Done

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.transcript.segments).strip()

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that the model heard or was told, the most spoken first."""
        spoken_ms: Counter[str] = Counter()
        for segment in self.transcript.segments:
            spoken_ms[segment.language] += round(1000 * (segment.end_s - segment.start_s))
        return [code for code, _ in spoken_ms.most_common() if code] or list(filter(None, [self.transcript.language]))


async def open_recording(
    context: RequestContext, source: bytes | BinaryIO, max_seconds: float | None = None, language: str | None = None
) -> Iterator[np.ndarray]:
    """Checks a file against the limits, and returns its 16 kHz samples, which are decoded as they are read.

    Each channel that has speech of its own gets a row.
    """
    max_seconds = max_seconds or context.services.config.limits.recording_s
    await context.services.decoding.run(check_recording, source, max_seconds=max_seconds)
    return decode_sides(source, max_seconds=max_seconds, language=language)


def with_keywords(prompt: str, keywords: list[str]) -> str:
    """The prompt with the keywords at its end, where a long prompt keeps them."""
    return " ".join(filter(None, [prompt, ", ".join(keywords)]))


async def transcribe_whole(
    context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe | None = None
) -> Transcription:
    """Transcribes a recording, and returns only the result."""
    async with aclosing(transcribe(context, model, blocks, task or Transcribe(b""))) as events:
        async for event in events:
            if isinstance(event, Transcription):
                return event
    raise AssertionError("A transcription ends with its result.")


async def transcribe(
    context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe
) -> AsyncGenerator[Partial | Transcript | Transcription, None]:
    """Yields each window's text in parts if `task.stream`, and its transcript. Then yields the result.

    `blocks` are 16 kHz samples, read on a thread. Each job is `task` with one window of them as its `pcm`.
    The segments of a recording with several sides are held until all that began before them are known.
    """
    jobs = _WindowJobs(context, model, blocks, task)
    whole, usage, waited_s = Transcript(task.language or "", []), Done(), 0.0
    spoke = False
    held: list[tuple[Segment, list[Logprob]]] = []

    def release(before_s: float, *, as_partials: bool) -> Iterator[Partial | Transcript]:
        """Yields the held segments that start before `before_s`, and adds them to the whole."""
        nonlocal spoke
        ready = [each for each in held if each[0].start_s < before_s]
        del held[: len(ready)]
        segments, logprobs = [segment for segment, _ in ready], [each for _, some in ready for each in some]
        for segment in segments if as_partials else ():
            yield Partial(segment.text if spoke else segment.text.lstrip())
            spoke = True
        whole.segments += segments
        whole.logprobs += logprobs
        yield Transcript(whole.language, segments, logprobs)

    try:
        # A stream's first words come soonest if their window has the worker to itself.
        while job := await jobs.next(1 if task.stream and not spoke else _WINDOWS_AHEAD):
            stream, window = job
            heard, sent, has_sides = 0, 0, window.settled_s < math.inf
            async for event in stream:
                if isinstance(event, Restarted):
                    heard = 0
                elif isinstance(event, Partial) and not has_sides:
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
            waited_s += stream.waited_s
            segments = [_in_recording_time(segment, window, result.language) for segment in result.segments]
            if segments and _tells_language(window):
                jobs.likely_languages[window.side] = segments[-1].language or None
            held += zip(segments, _logprobs_by_segment(result.logprobs, segments), strict=True)
            if has_sides:
                held.sort(key=lambda each: each[0].start_s)
            for released in release(window.settled_s, as_partials=task.stream and has_sides):
                yield released
        for released in release(math.inf, as_partials=task.stream) if held else ():
            yield released
    finally:
        jobs.close()
    context.record_real_time_factor(model.name, waited_s, jobs.seconds)
    yield Transcription(whole, jobs.seconds, usage)


def _tells_language(window: Window) -> bool:
    """Whether the window is long enough to detect its language from."""
    return len(window.samples) >= _TELLS_LANGUAGE_S * RATE


def _logprobs_by_segment(logprobs: list[Logprob], segments: list[Segment]) -> list[list[Logprob]]:
    """Divides a window's log-probabilities among its segments. The last takes any that are left."""
    starts = list(accumulate((len(segment.tokens) for segment in segments), initial=0))[:-1]
    return [logprobs[start:end] for start, end in pairwise([*starts, len(logprobs)])]


def _in_recording_time(segment: Segment, window: Window, language: str) -> Segment:
    """A window's segment, with its times counted from the start of the recording."""
    by_s, language = window.start_s, segment.language or language
    words = [replace(word, start_s=word.start_s + by_s, end_s=word.end_s + by_s) for word in segment.words]
    start_s, end_s = segment.start_s + by_s, segment.end_s + by_s
    return replace(segment, start_s=start_s, end_s=end_s, words=words, language=language, side=window.side)


class _WindowJobs:
    """Finds a recording's windows, and submits each a little before its turn."""

    def __init__(
        self, context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe
    ) -> None:
        self.seconds = 0.0
        self.likely_languages = {0: task.likely_language}
        """By side."""
        self._context, self._model, self._task = context, model, task
        self._scan = scan_for_windows(self._counted(blocks))
        self._unsent: Window | None = None
        self._submitted: deque[tuple[TaskStream, Window]] = deque()

    async def next(self, ahead: int) -> tuple[TaskStream, Window] | None:
        """The next window and its job, with up to `ahead` submitted. The one that this last returned has ended."""
        is_admitted = bool(self._submitted)
        if self._submitted:
            self._submitted.popleft()
        while len(self._submitted) < ahead:
            self._unsent = window = self._unsent or await self._next_window()
            if window is None or self._waits_for_language(window):
                break
            self._unsent = None
            self._submitted.append((self._stream(window, follow_up=is_admitted), window))
            await self._submitted[-1][0].start()
            is_admitted = True
        return self._submitted[0] if self._submitted else None

    def close(self) -> None:
        for stream, _ in self._submitted:
            stream.close()

    def _waits_for_language(self, window: Window) -> bool:
        """Whether a short window should wait for an earlier one to detect the language."""
        is_unsure = not (self._task.language or _tells_language(window))
        return is_unsure and any(_tells_language(earlier) for _, earlier in self._submitted)

    def _stream(self, window: Window, *, follow_up: bool) -> TaskStream:
        """Makes the job that transcribes one window."""
        speech = np.rint(255 * window.probabilities).astype(np.uint8).tobytes()
        likely = self.likely_languages.get(window.side, self.likely_languages[0])
        task = replace(self._task, pcm=to_pcm16(window.samples), speech=speech, likely_language=likely)
        return TaskStream(self._context, self._model.name, lambda: task, follow_up=follow_up, credit=_AMPLE_CREDIT)

    async def _next_window(self) -> Window | None:
        """Finds the next window of speech, in short pieces, since it may have to get through hours of silence."""
        services = self._context.services
        pool = services.streaming if self._context.live else services.scanning
        while found := await pool.run(list, islice(self._scan, 1)):
            if found[0]:
                return found[0]
        return None

    def _counted(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Passes the samples on, and adds up their length."""
        for block in blocks:
            self.seconds += block.shape[-1] / RATE
            yield block
