"""Decodes a clip as Whisper's makers do: greedily, and again at higher temperatures if the result looks wrong.

It never asks for timestamp tokens. They change the words, and the times come from its attention anyway.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor

from gateway.broker.messages import Sampling, Transcribe
from gateway.engine.devices import to_device, to_host
from gateway.engine.sampler import SampledToken, Sampler, SamplingState
from gateway.media.vad import RATE
from gateway.models.whisper.alignment import align
from gateway.models.whisper.config import Options
from gateway.models.whisper.language import language_changes_s, likeliest_language, passages
from gateway.models.whisper.network import POSITIONS_PER_S, DecoderSequence, Network
from gateway.models.whisper.vocabulary import Vocabulary
from gateway.runners.transcription import transcriber
from gateway.runners.transcription.transcriber import WINDOW_S, Clip, Decode, Encode, Hypothesis, TimedToken, Work

# The thresholds published with Whisper.
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# English takes about four tokens a second, but scripts that are spelt in single bytes take five times as many.
_MAX_TOKENS_PER_S, _SPARE_TOKENS = 20, 16
# Whisper was not trained to ignore the level, so a clip that is quieter than this is raised.
_QUIET_PEAK = 0.1

_MIN_SHORT_CONTEXT_S, _MAX_SHORT_CONTEXT_S = 8, 20
_MIN_PADDING_S = 2
_MIN_SHORT_AVG_LOGPROB = -0.6
_MIN_SHORT_LANGUAGE_PROB = 0.7
# A passage's language can be told from one of every few positions, at that share of the cost.
_LANGUAGE_STRIDE = 3


class _Pass(NamedTuple):
    """The state of one decoding pass over a clip."""

    sequence: DecoderSequence
    sampling: SamplingState


@dataclass
class _Encoded:
    """A clip after the encoder, with what is known of its language."""

    clip: Clip
    states: Tensor
    keys: Tensor
    """Those of the alignment heads."""
    language: str = ""
    language_prob: float = 1.0
    no_speech_prob: float = 0.0


class Whisper(transcriber.Transcriber):
    """Transcribes and translates with Whisper."""

    def __init__(self, network: Network, vocabulary: Vocabulary, options: Options) -> None:
        self._network, self._vocabulary, self._options = network, vocabulary, options
        config, self.device, self.languages = network.config, network.device, vocabulary.languages
        # Turbo's decoder was cut down, and then tuned on transcription alone.
        self.translates = (config.encoder_layers, config.decoder_layers) != (32, 4)
        self._extractor = WhisperFeatureExtractor(config.num_mel_bins)
        self._sampler = Sampler(config.vocab_size, self.device)
        self._suppressed = vocabulary.suppressed(config.vocab_size).to(self.device)

    def check(self, task: Transcribe) -> None:
        self._vocabulary.language_code(task.language)

    def transcribe(self, clip: Clip) -> Work[Hypothesis]:
        """Transcribes a clip the cheapest way first, and again with a whole window or more heat if the result looks
        wrong.
        """
        task, may_retry = clip.task, self._options.fallback and not clip.task.tentative
        short_s = max(_MIN_SHORT_CONTEXT_S, math.ceil(clip.duration_s + _MIN_PADDING_S))
        is_short = self._options.short_context and short_s <= _MAX_SHORT_CONTEXT_S
        encoded = yield from self._encode(clip, short_s if is_short else WINDOW_S)
        if not may_retry:
            return (yield from self._decode_text(encoded, task.temperature, stops_at_repeat=task.tentative))
        if changes_s := (yield from self._language_changes_s(encoded)):
            return Hypothesis(encoded.language, language_changes_s=changes_s)
        if is_short:
            if encoded.language_prob >= _MIN_SHORT_LANGUAGE_PROB:
                short = yield from self._decode_text(encoded, task.temperature, stops_at_repeat=True)
                if not _has_failed(short) and short.avg_logprob >= _MIN_SHORT_AVG_LOGPROB:
                    return short
            encoded = yield from self._encode(clip, WINDOW_S)

        tried = [(yield from self._decode_text(encoded, task.temperature))]
        for temperature in _FALLBACK_TEMPERATURES:
            if temperature > task.temperature and _has_failed(tried[-1]) and not _is_silent(tried[-1]):
                tried.append((yield from self._decode_text(encoded, temperature)))
                if _ids(tried[-1]) == _ids(tried[0]) and not tried[0].is_cut:
                    break  # The speaker really does repeat, or mumble.
        best = max(tried, key=lambda each: (not _has_failed(each), not each.is_cut, each.avg_logprob))
        return Hypothesis(best.language) if _is_silent(best) else best

    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        return list((yield from self._network.encode(torch.stack(features))))

    def decode(self, states: list[_Pass]) -> list[tuple[SampledToken, Tensor, Tensor]]:
        """Runs one decoder step.

        For each pass: the token, the logits before any was suppressed, and the alignment heads' queries.
        """
        logits, queries = self._network.decode([each.sequence for each in states])
        scores = logits + self._suppressed[to_device([each.sampling.position == 0 for each in states], self.device)]
        drawn = self._sampler.sample(scores, [each.sampling for each in states], [None] * len(states))
        return list(zip(drawn, logits, queries, strict=True))

    def capture(self) -> None:
        self._network.capture()

    def _encode(self, clip: Clip, padded_s: int) -> Work[_Encoded]:
        """Encodes the clip, padded to `padded_s`, into its slot, and finds its language."""
        gain = max(1.0, _QUIET_PEAK / max(float(np.abs(clip.samples).max()), 1e-5))
        mel = self._extractor(gain * clip.samples, sampling_rate=RATE, max_length=padded_s * RATE).input_features[0]
        states = yield Encode(torch.from_numpy(mel))
        encoded = _Encoded(clip, states, self._network.store_audio(clip.slot, states))
        languages, encoded.no_speech_prob = yield from self._detect_language(clip)
        if given := self._vocabulary.language_code(clip.task.language):
            encoded.language = given
        else:
            encoded.language = likeliest_language(languages, clip)
            encoded.language_prob = languages[encoded.language]
        return encoded

    def _detect_language(self, clip: Clip) -> Work[tuple[dict[str, float], float]]:
        """The probability of each language in the slot's audio, and that of no speech."""
        vocabulary = self._vocabulary
        _, logits, _ = yield Decode(self._begin([vocabulary.start], clip))
        logits = torch.from_numpy(to_host([logits])[0])
        codes = [code for code in clip.task.languages if code in vocabulary.language_tokens]
        codes = codes or list(vocabulary.language_tokens)
        probabilities = logits[[vocabulary.language_tokens[code] for code in codes]].softmax(0).tolist()
        no_speech_prob = float(logits.softmax(0)[vocabulary.no_speech])
        return dict(zip(codes, probabilities, strict=True)), no_speech_prob

    def _language_changes_s(self, encoded: _Encoded) -> Work[list[float]]:
        """The times at which the clip's language changes.

        Whisper writes a clip in one language, and translates or skips what is said in another.

        So it is asked the language of each passage, with the others hidden. It needs the pauses left in to be sure.
        """
        clip, heard = encoded.clip, {}
        if self._vocabulary.language_code(clip.task.language) or len(spans := passages(clip.speech)) < 2:
            return []
        states = encoded.states[::_LANGUAGE_STRIDE]
        times_s = torch.arange(len(states)) * _LANGUAGE_STRIDE / POSITIONS_PER_S
        inside = {span: (times_s >= span[0]) & (times_s < span[1]) for span in spans}
        is_pause = ~torch.stack(list(inside.values())).any(0)
        for span in spans:
            self._network.store_audio(
                clip.slot, states[to_device((is_pause | inside[span]).nonzero()[:, 0], self.device)]
            )
            heard[span], _ = yield from self._detect_language(clip)
        self._network.store_audio(clip.slot, encoded.states)
        return language_changes_s(heard)

    def _begin(self, tokens: list[int], clip: Clip, temperature: float = 0) -> _Pass:
        """Starts a decoding pass from those tokens."""
        sampling = Sampling(temperature=temperature, seed=hash(temperature), top_logprobs=0)
        return _Pass(self._network.sequence(tokens, clip.slot), SamplingState(sampling))

    def _decode_text(self, encoded: _Encoded, temperature: float, *, stops_at_repeat: bool = False) -> Work[Hypothesis]:
        """Decodes the clip's text at one temperature, and times its tokens."""
        clip, vocabulary, most_tokens = encoded.clip, self._vocabulary, self._network.config.max_target_positions
        prompt = vocabulary.prompt(clip.task.prompt, most_tokens // 2)
        opening = prompt + vocabulary.opening(encoded.language, clip.task.translate)
        limit = min(most_tokens - len(opening), _SPARE_TOKENS + int(_MAX_TOKENS_PER_S * clip.duration_s))
        hypothesis = Hypothesis(encoded.language, encoded.no_speech_prob, temperature, prompt_tokens=len(prompt))
        tokens, queries, state = hypothesis.tokens, [], self._begin(opening, clip, temperature)
        while len(tokens) < limit and not (stops_at_repeat and before_repeats(_ids(hypothesis)) < len(tokens) - 1):
            drawn, _, query = yield Decode(state, state.sequence.pending)
            queries.append(query)
            if drawn.token == vocabulary.end:
                hypothesis.end_logprob = drawn.logprob
                break
            tokens.append(TimedToken(drawn.token, vocabulary.token_bytes(drawn.token), drawn.logprob))
            state.sequence.tokens.append(drawn.token)
            state.sampling.record(drawn.token)
        else:
            hypothesis.is_cut = True
            del tokens[before_repeats(_ids(hypothesis)) :]
        rows = torch.stack([*queries, queries[-1]][: len(tokens) + 1])
        align(tokens, rows, encoded.keys[:, : math.ceil(clip.duration_s * POSITIONS_PER_S)])
        return hypothesis


def before_repeats(tokens: list[int]) -> int:
    """How many tokens are left when a phrase that repeats up to the end is said only once."""
    keep = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= period:
            keep = min(keep, start)
    return keep


def _ids(hypothesis: Hypothesis) -> list[int]:
    return [token.id for token in hypothesis.tokens]


def _has_failed(hypothesis: Hypothesis) -> bool:
    """Whether the text is so repetitive or unlikely that Whisper's rules call for another try."""
    is_repetitive = hypothesis.is_cut or hypothesis.compression_ratio > _MAX_COMPRESSION_RATIO
    return is_repetitive or hypothesis.avg_logprob < _MIN_AVG_LOGPROB


def _is_silent(hypothesis: Hypothesis) -> bool:
    return hypothesis.no_speech_prob > _MAX_NO_SPEECH_PROB and hypothesis.avg_logprob < _MIN_AVG_LOGPROB
