"""Greedy decoding of a token-and-duration transducer: each step gives a token or a blank, and how far to move on."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gateway.broker.messages import Transcribe
from gateway.engine.devices import to_device, to_host
from gateway.errors import quoted
from gateway.media.vad import RATE
from gateway.models.parakeet.config import LANGUAGES
from gateway.models.parakeet.keywords import Keywords
from gateway.models.parakeet.network import CANDIDATES, Decoder, Encoder
from gateway.runners.base import TaskError
from gateway.runners.transcription.transcriber import (
    WINDOW_S,
    Clip,
    Decode,
    Encode,
    Hypothesis,
    TimedToken,
    Transcriber,
    Work,
)

# After a short command the model often expects the sentence to go on, and guesses at a word. Such a word is one that it
# is unsure of, and that has less loud sound left for it than a syllable takes.
_UNSURE_LOGPROB, _SYLLABLE_S, _LOUD_POWER = -0.7, 0.1, 10**-1.5
_LEVEL_SAMPLES = RATE // 50
# It may find nothing in a clip that starts abruptly, and all of it after this much silence.
_LEAD_S = 0.24


class _Choices(NamedTuple):
    """One decoding step's result: how many frames to move on, and the likeliest tokens."""

    duration: int
    tokens: list[int]
    """The most likely first."""
    logprobs: list[float]


class Parakeet(Transcriber):
    """Transcribes with Parakeet. It takes neither a prompt nor a language, and does not say which language it heard."""

    languages = LANGUAGES

    def __init__(
        self, encoder: Encoder, decoder: Decoder, extractor: Any, pieces: dict[int, bytes], *, fallback: bool
    ) -> None:
        self._fallback = fallback
        self._encoder, self._decoder, self._extractor, self._pieces = encoder, decoder, extractor, pieces
        self.device = encoder.device
        # Padding costs a CPU as much as sound does.
        self.least_fill = 0.8 if self.device.type == "cpu" else 0.0

    def check(self, task: Transcribe) -> None:
        if task.language and task.language not in LANGUAGES:
            message = f"The model does not know the language {quoted(task.language)}."
            raise TaskError(message, "unsupported_language", "language")

    def transcribe(self, clip: Clip) -> Work[Hypothesis]:
        tokens = yield from self._tokens(clip, clip.samples)
        if self._fallback and not (tokens or clip.task.tentative) and clip.duration_s + _LEAD_S < WINDOW_S:
            late = yield from self._tokens(clip, np.pad(clip.samples, (round(_LEAD_S * RATE), 0)))
            tokens = [
                replace(token, start_s=max(0, token.start_s - _LEAD_S), end_s=max(0, token.end_s - _LEAD_S))
                for token in late
            ]
        if self._fallback:
            tokens = self._without_guess(tokens, clip.samples)
        return Hypothesis(clip.task.language or "", tokens=tokens)

    def _tokens(self, clip: Clip, samples: np.ndarray) -> Work[list[TimedToken]]:
        """Encodes and decodes the samples. With keywords, decodes again with a bias and merges the two."""
        features = self._extractor(samples, sampling_rate=RATE, return_tensors="pt")
        encoded = yield Encode(features.input_features[features.attention_mask].T)
        tokens = yield from self._greedy(clip.slot, encoded, None)
        if not clip.task.keywords:
            return tokens
        keywords = Keywords(clip.task.keywords)
        return keywords.carried_over(tokens, (yield from self._greedy(clip.slot, encoded, keywords)))

    def _greedy(self, slot: int, encoded: Tensor, keywords: Keywords | None) -> Work[list[TimedToken]]:
        """Decodes an encoded clip greedily, favouring `keywords` if there are any."""
        self._decoder.start(slot, encoded)
        config, frame_s = self._decoder.config, self._encoder.frame_s
        tokens: list[TimedToken] = []
        frame, last_token, stalled, begun = 0, config.blank_token_id, 0, ""
        while frame < len(encoded):
            choices = yield Decode((slot, frame, last_token))
            duration, token, logprob = choices.duration, choices.tokens[0], choices.logprobs[0]
            if token != config.blank_token_id:
                if keywords and token in self._pieces:
                    token, logprob, begun = self._biased(choices, keywords, begun)
                last_token, stalled = token, stalled + 1
                if piece := self._pieces.get(token):
                    if tokens:
                        tokens[-1].end_s = min(tokens[-1].end_s, frame * frame_s)
                    end_s = (frame + max(1, duration)) * frame_s
                    tokens.append(TimedToken(token, piece, logprob, frame * frame_s, end_s))
            if duration or token == config.blank_token_id or stalled == config.max_symbols_per_step:
                frame, stalled = frame + max(1, duration), 0
        return tokens

    def _biased(self, choices: _Choices, keywords: Keywords, begun: str) -> tuple[int, float, str]:
        """The best token once keywords have their bonus, its log-probability, and the keyword text begun after it."""
        options = []
        for token, logprob in zip(choices.tokens, choices.logprobs, strict=True):
            if piece := self._pieces.get(token):
                bonus, then_begun = keywords.bonus(begun, piece.decode())
                options.append((logprob + bonus, token, logprob, then_begun))
        return max(options)[1:]

    def _without_guess(self, tokens: list[TimedToken], samples: np.ndarray) -> list[TimedToken]:
        """Drops a last word that the model was unsure of and that falls in near silence."""
        start = max((index for index, token in enumerate(tokens) if token.piece.startswith(b" ")), default=0)
        if not start or tokens[start].logprob > _UNSURE_LOGPROB:
            return tokens
        powers = samples[: len(samples) // _LEVEL_SAMPLES * _LEVEL_SAMPLES].reshape(-1, _LEVEL_SAMPLES).var(1)
        first = round(tokens[start].start_s * RATE / _LEVEL_SAMPLES)
        nearby = powers[max(0, first - RATE // _LEVEL_SAMPLES) :]
        if (powers[first:] > _LOUD_POWER * nearby.max(initial=0)).sum() * _LEVEL_SAMPLES >= _SYLLABLE_S * RATE:
            return tokens
        *kept, last = tokens[:start]
        return [*kept, replace(last, piece=b".") if last.piece == b"," else last]

    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        return self._encoder(features)

    def decode(self, states: list[tuple[int, int, int]]) -> list[_Choices]:
        rows, durations = (
            to_host([self._decoder.step(to_device(states, self.device))])[0],
            self._decoder.config.durations,
        )
        return [
            _Choices(durations[int(row[0])], row[1:-CANDIDATES].astype(int).tolist(), row[-CANDIDATES:].tolist())
            for row in rows
        ]

    def capture(self) -> None:
        self._encoder.capture()
        self._decoder.capture()
