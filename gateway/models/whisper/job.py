"""One transcription, written as a generator that stops wherever a step may end.

It yields None to end a step, or a row and the tokens to append to it, and is then resumed with the logits.
"""

import codecs
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Done, Event, Logprob, Partial, Segment, Transcribe, Transcript
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.models.whisper.checkpoint import Checkpoint
from gateway.models.whisper.choice import Chooser
from gateway.models.whisper.draft import Draft, before_repeats
from gateway.models.whisper.network import POSITIONS_PER_S, Row
from gateway.models.whisper.sound import WINDOW_S, Spectrogram, has_speech
from gateway.models.whisper.timing import split_segments, timed_words, token_edges
from gateway.runners.base import TaskError

Result = TypeVar("Result")
Request = tuple[Row, list[int]]
Work = Generator[Request | None, Any, Result]

_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# English takes about four tokens a second, but scripts that are spelt in single bytes take five times as many.
_MAX_TOKENS_PER_S, _SPARE_TOKENS = 20, 16
# Less than this after the last segment is the end of its last word.
_MIN_REST_S = 0.5

_MIN_SHORT_CONTEXT_S = 8
_MIN_PADDING_S = 2
_MIN_SHORT_AVG_LOGPROB = -0.6
_MIN_SHORT_LANGUAGE_PROB = 0.7
# A short context's text is held back until it has passed, which a stream can afford only for a short clip.
_MAX_HELD_S = 8


@dataclass(frozen=True)
class Tools:
    """What all jobs of a model share."""

    checkpoint: Checkpoint
    chooser: Chooser
    spectrogram: Spectrogram
    short_context: bool


@dataclass(frozen=True)
class _Heard:
    samples: np.ndarray
    audio: list[Tensor]
    language: str
    language_prob: float
    no_speech_prob: float


class Job:
    def __init__(self, tools: Tools, task: Transcribe) -> None:
        self._tools, self._task = tools, task
        self._network, self._vocabulary = tools.checkpoint.network, tools.checkpoint.vocabulary
        self._samples = from_pcm16(task.pcm)
        if len(self._samples) > WINDOW_S * RATE:
            raise TaskError(f"Whisper takes at most {WINDOW_S} s of audio at a time.", "audio_too_long", "file")
        if not 0 <= task.temperature < math.inf:
            raise TaskError("The temperature must be a number from 0 up.", "invalid_value", "temperature")
        self._language = self._vocabulary.language_code(task.language)
        self._prompt = self._vocabulary.prompt(task.prompt, self._network.shape.max_target_positions // 2)
        self._speech = has_speech(self._samples)
        self._timestamps = task.timestamps != "none"
        self._noise = torch.Generator().manual_seed(0)
        self._segments: list[Segment] = []
        self._logprobs: list[Logprob] = []
        self._done = Done()
        # Segments and partials are decoded apart, but from the same bytes, so they come to the same text.
        self._segment_text = codecs.getincrementaldecoder("utf-8")("ignore")
        self._partial_text = codecs.getincrementaldecoder("utf-8")("ignore")
        self._streamed = 0
        self.events: list[Event] = []

    def run(self) -> Work[None]:
        start = 0 if self._speech else None
        while start is not None:
            self._streamed = 0
            heard, draft = yield from self._transcribe(self._samples[start:])
            self._language = heard.language
            if (draft.silent or self._echoes(draft)) and not self._streamed:
                break
            self._stream(draft.text_tokens)
            yield from self._record(heard, draft, start / RATE)
            start = self._unfinished_from(draft, start)
        self.events += [Transcript(self._language or "en", self._segments, self._logprobs), self._done]

    def _transcribe(self, samples: np.ndarray) -> Work[tuple[_Heard, Draft]]:
        """Tries the cheapest way first."""
        task, duration_s = self._task, len(samples) / RATE
        random = self._tools.checkpoint.random  # Its drafts always look wrong, and retries would distort a load test.
        short_s = max(_MIN_SHORT_CONTEXT_S, math.ceil(duration_s + _MIN_PADDING_S))
        if self._tools.short_context and short_s < WINDOW_S and not (task.stream and duration_s > _MAX_HELD_S):
            heard = yield from self._hear(samples, short_s)
            if random or heard.language_prob >= _MIN_SHORT_LANGUAGE_PROB:
                draft = yield from self._write(heard, task.temperature, tentative=not random)
                if random or (not draft.failed and draft.avg_logprob >= _MIN_SHORT_AVG_LOGPROB):
                    return heard, draft

        heard = yield from self._hear(samples, WINDOW_S)
        drafts = [(yield from self._write(heard, task.temperature))]
        for temperature in () if task.stream or random else _FALLBACK_TEMPERATURES:
            if temperature > task.temperature and drafts[-1].failed and not drafts[-1].silent:
                drafts.append((yield from self._write(heard, temperature)))
                if drafts[-1].tokens == drafts[0].tokens and not drafts[0].cut:
                    break  # The speaker really does repeat, or mumble.
        return heard, max(drafts, key=lambda draft: (not draft.failed, not draft.cut, draft.avg_logprob))

    def _hear(self, samples: np.ndarray, padded_s: int) -> Work[_Heard]:
        vocabulary = self._vocabulary
        audio = yield from self._network.encode(self._tools.spectrogram(samples, padded_s))
        logits = yield self._network.new_row(audio, 1), [vocabulary.start]
        no_speech_prob = float(logits.softmax(0)[vocabulary.no_speech])
        if self._language:
            return _Heard(samples, audio, self._language, 1.0, no_speech_prob)
        probability, index = logits[list(vocabulary.language_tokens.values())].softmax(0).max(0)
        return _Heard(samples, audio, list(vocabulary.language_tokens)[index], float(probability), no_speech_prob)

    def _write(self, heard: _Heard, temperature: float, *, tentative: bool = False) -> Work[Draft]:
        """A tentative draft is not streamed, and is given up as soon as it repeats itself."""
        vocabulary = self._vocabulary
        unread = self._prompt + vocabulary.opening(heard.language, self._task.translate, self._timestamps)
        room = self._network.shape.max_target_positions - len(unread)
        limit = min(room, _SPARE_TOKENS + _MAX_TOKENS_PER_S * len(heard.samples) // RATE)
        row = self._network.new_row(heard.audio, len(unread) + limit)
        draft = Draft(vocabulary, temperature, heard.no_speech_prob)
        while len(draft.tokens) < limit:
            logits = yield row, unread
            token, logprob = self._tools.chooser.choose(
                logits, draft.tokens, self._timestamps, temperature, self._noise
            )
            draft.logprobs.append(logprob)
            if token == vocabulary.end:
                return draft
            draft.tokens.append(token)
            unread = [token]
            text = draft.text_tokens
            if tentative and before_repeats(text) < len(text) - 1:
                break
            if self._task.stream and not tentative and not draft.silent:
                self._stream(text[: before_repeats(text)])
        draft.cut = True
        draft.keep_text(max(self._streamed, before_repeats(draft.text_tokens)))
        return draft

    def _stream(self, text_tokens: list[int]) -> None:
        if self._task.stream:
            for token in text_tokens[self._streamed :]:
                self._streamed += 1
                if text := self._partial_text.decode(self._vocabulary.spell(token)):
                    self.events.append(Partial(text))

    def _record(self, heard: _Heard, draft: Draft, offset_s: float) -> Work[None]:
        vocabulary, text = self._vocabulary, draft.text_tokens
        opening = vocabulary.opening(heard.language, self._task.translate, timestamps=False)
        edges = []
        if self._task.timestamps == "word" and text:
            yield None
            positions = len(heard.samples) * POSITIONS_PER_S // RATE
            heads = self._tools.checkpoint.alignment_heads
            attention = self._network.attention(heard.audio, opening + text, heads, positions)
            # A token is looked for in the audio at the place before its own, where it is predicted.
            edges = token_edges(attention[:, len(opening) - 1 :])
        for span in split_segments(draft.tokens, vocabulary, heard.samples):
            pieces = [vocabulary.spell(token) for token in span.tokens if token < vocabulary.end]
            words = timed_words(pieces, edges, heard.samples, offset_s) if edges else []
            edges = edges[len(pieces) :]
            self._segments.append(
                Segment(
                    text=self._segment_text.decode(b"".join(pieces)),
                    start_s=words[0].start_s if words else round(offset_s + span.start_s, 3),
                    end_s=words[-1].end_s if words else round(offset_s + span.end_s, 3),
                    tokens=span.tokens,
                    temperature=draft.temperature,
                    avg_logprob=draft.avg_logprob,
                    compression_ratio=draft.compression_ratio,
                    no_speech_prob=draft.no_speech_prob,
                    words=words,
                )
            )
        chosen = zip(draft.tokens, draft.logprobs, strict=False)
        self._logprobs += [Logprob(vocabulary.spell(token), value) for token, value in chosen if token < vocabulary.end]
        self._done.reason = "length" if draft.cut else "stop"
        self._done.input_tokens = len(self._prompt) + math.ceil(len(self._samples) * POSITIONS_PER_S / RATE)
        self._done.output_tokens += len(text)

    def _echoes(self, draft: Draft) -> bool:
        """A segment that was closed a little early leaves its last word to be heard again."""
        text = b"".join(map(self._vocabulary.spell, draft.text_tokens)).decode(errors="ignore")
        return bool(self._segments) and self._segments[-1].text.lower().endswith(text.lower())

    def _unfinished_from(self, draft: Draft, start: int) -> int | None:
        """Whisper leaves out a last segment that it takes to be cut off. This finds the sample where it begins."""
        if draft.cut or not draft.text_tokens or draft.tokens[-1] < self._vocabulary.first_timestamp:
            return None
        closed = start + (draft.tokens[-1] - self._vocabulary.first_timestamp) * RATE // POSITIONS_PER_S
        return closed if has_speech(self._samples[closed + int(_MIN_REST_S * RATE) :]) else None
