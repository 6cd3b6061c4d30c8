"""Decodes a clip as Whisper's makers do: greedily, and again at higher temperatures if the result looks wrong."""

import codecs
import math
from collections.abc import Generator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperTimeStampLogitsProcessor

from gateway.broker.messages import Done, Logprob, Sampling, Segment, Transcript
from gateway.engine.sampler import SampledToken, Sampler, SamplingState
from gateway.media.vad import RATE
from gateway.models.whisper.alignment import split_segments, token_edges_s
from gateway.models.whisper.config import Options
from gateway.models.whisper.hypothesis import Hypothesis, before_repeats
from gateway.models.whisper.network import POSITIONS_PER_S, DecoderSequence, Network
from gateway.models.whisper.vocabulary import Vocabulary
from gateway.runners.transcription.runner import has_speech
from gateway.runners.transcription.transcriber import WINDOW_S, Clip, Decode, Encode, Transcriber, Work
from gateway.runners.transcription.words import audible_part, timed_words

_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# English takes about four tokens a second, but scripts that are spelt in single bytes take five times as many.
_MAX_TOKENS_PER_S, _SPARE_TOKENS = 20, 16
# Less than this after the last segment is the end of its last word.
_MIN_REST_S = 0.5
# Whisper was not trained to ignore the level, so a clip that is quieter than this is raised.
_QUIET_PEAK = 0.1

_MIN_SHORT_CONTEXT_S = 8
_MIN_PADDING_S = 2
_MIN_SHORT_AVG_LOGPROB = -0.6
_MIN_SHORT_LANGUAGE_PROB = 0.7
# A short context's text is held back until it has passed, which a stream can afford only for a short clip.
_MAX_HELD_S = 8


class _Pass(NamedTuple):
    sequence: DecoderSequence
    sampling: SamplingState
    written: list[int]
    timestamps: bool


class Whisper(Transcriber):
    encoder_batch = 1

    def __init__(self, network: Network, vocabulary: Vocabulary, options: Options) -> None:
        self.network, self.vocabulary, self.options = network, vocabulary, options
        self.languages = vocabulary.languages
        self.extractor = WhisperFeatureExtractor(network.config.num_mel_bins)
        self._sampler = Sampler(network.config.vocab_size, network.device)
        self._suppressed = vocabulary.suppressed(network.config.vocab_size).to(network.device)
        ids = {"no_timestamps_token_id": vocabulary.no_timestamps, "eos_token_id": vocabulary.end}
        rules = SimpleNamespace(**ids, max_initial_timestamp_index=vocabulary.generation.max_initial_timestamp_index)
        self._timestamp_rules = WhisperTimeStampLogitsProcessor(rules, begin_index=0)

    def transcribe(self, clip: Clip, has_speech: bool) -> Work[None]:
        return _Transcription(self, clip).run(has_speech)

    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        return list((yield from self.network.encode(torch.stack(features))))

    def decode(self, states: list[_Pass]) -> list[tuple[SampledToken, Tensor, Tensor]]:
        """For each: the token drawn, the logits before any rule, and the alignment heads' queries."""
        logits, queries = self.network.decode([each.sequence for each in states])
        scores = logits + self._suppressed[[int(not each.written) for each in states]]
        for row, each in zip(scores.split(1), states, strict=True):
            if each.timestamps:
                row.copy_(self._timestamp_rules(torch.tensor([each.written], dtype=torch.int64), row))
            else:
                row[:, self.vocabulary.first_timestamp :] = -math.inf
        drawn = self._sampler.sample(scores, [each.sampling for each in states], [None] * len(states))
        return list(zip(drawn, logits, queries, strict=True))

    def capture(self) -> None:
        self.network.capture()


class _Transcription:
    def __init__(self, whisper: Whisper, clip: Clip) -> None:
        self._whisper, self._network, self._vocabulary = whisper, whisper.network, whisper.vocabulary
        self._clip, self._task = clip, clip.task
        self._language = self._vocabulary.language_code(clip.task.language)
        self._prompt = self._vocabulary.prompt(clip.task.prompt, self._network.config.max_target_positions // 2)
        self._timestamps = clip.task.timestamps != "none"
        self._transcript, self._done = Transcript(self._language or "en", []), Done()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
        self._streamed = 0

    def run(self, has_speech: bool) -> Work[None]:
        start = 0 if has_speech else None
        while start is not None:
            self._streamed, samples = 0, self._clip.samples[start:]
            best = yield from self._best_hypothesis(samples)
            self._language = self._transcript.language = best.language
            if (best.silent or self._echoes(best)) and not self._streamed:
                break
            self._stream(best.text_tokens)
            self._record(best, samples, start / RATE)
            start = self._unfinished_from(best, start)
        self._clip.events += [self._transcript, self._done]

    def _best_hypothesis(self, samples: np.ndarray) -> Work[Hypothesis]:
        """Tries the cheapest way first."""
        task, options, duration_s = self._task, self._whisper.options, len(samples) / RATE
        short_s = max(_MIN_SHORT_CONTEXT_S, math.ceil(duration_s + _MIN_PADDING_S))
        if options.short_context and short_s < WINDOW_S and not (task.stream and duration_s > _MAX_HELD_S):
            blank, language_prob = yield from self._encode(samples, short_s)
            if not options.fallback:
                return (yield from self._write(blank, duration_s, task.temperature))
            if language_prob >= _MIN_SHORT_LANGUAGE_PROB:
                short = yield from self._write(blank, duration_s, task.temperature, tentative=True)
                if not short.failed and short.avg_logprob >= _MIN_SHORT_AVG_LOGPROB:
                    return short

        blank, _ = yield from self._encode(samples, WINDOW_S)
        tried = [(yield from self._write(blank, duration_s, task.temperature))]
        for temperature in _FALLBACK_TEMPERATURES if options.fallback and not task.stream else ():
            if temperature > task.temperature and tried[-1].failed and not tried[-1].silent:
                tried.append((yield from self._write(blank, duration_s, temperature)))
                if tried[-1].tokens == tried[0].tokens and not tried[0].cut:
                    break  # The speaker really does repeat, or mumble.
        return max(tried, key=lambda each: (not each.failed, not each.cut, each.avg_logprob))

    def _encode(self, samples: np.ndarray, padded_s: int) -> Work[tuple[Hypothesis, float]]:
        """Returns a hypothesis with no tokens yet, and how probable its language is."""
        vocabulary, gain = self._vocabulary, max(1.0, _QUIET_PEAK / max(float(np.abs(samples).max()), 1e-5))
        mel = self._whisper.extractor(gain * samples, sampling_rate=RATE, max_length=padded_s * RATE).input_features
        self._network.store_audio(self._clip.slot, (yield Encode(torch.from_numpy(mel[0]))))
        _, logits, _ = yield Decode(self._begin([vocabulary.start], [], 0))
        no_speech_prob = float(logits.softmax(0)[vocabulary.no_speech])
        if self._language:
            return Hypothesis(vocabulary, self._language, no_speech_prob), 1.0
        probability, index = logits[list(vocabulary.language_tokens.values())].softmax(0).max(0)
        return Hypothesis(vocabulary, list(vocabulary.language_tokens)[index], no_speech_prob), float(probability)

    def _begin(self, tokens: list[int], written: list[int], temperature: float) -> _Pass:
        sampling = SamplingState(Sampling(temperature=temperature, seed=hash(temperature), top_logprobs=0))
        return _Pass(
            DecoderSequence(tokens, self._clip.slot, self._network.text_pages), sampling, written, self._timestamps
        )

    def _write(
        self, blank: Hypothesis, duration_s: float, temperature: float, tentative: bool = False
    ) -> Work[Hypothesis]:
        """A tentative hypothesis is not streamed, and is given up as soon as it repeats itself."""
        vocabulary = self._vocabulary
        opening = self._prompt + vocabulary.opening(blank.language, self._task.translate, self._timestamps)
        room = self._network.config.max_target_positions - len(opening)
        hypothesis = Hypothesis(vocabulary, blank.language, blank.no_speech_prob, temperature)
        state = self._begin(opening, hypothesis.tokens, temperature)
        for _ in range(min(room, _SPARE_TOKENS + int(_MAX_TOKENS_PER_S * duration_s))):
            drawn, _, queries = yield Decode(state, state.sequence.pending)
            hypothesis.logprobs.append(drawn.logprob)
            hypothesis.queries.append(queries)
            if drawn.token == vocabulary.end:
                return hypothesis
            hypothesis.tokens.append(drawn.token)
            state.sequence.tokens.append(drawn.token)
            state.sampling.record(drawn.token)
            text = hypothesis.text_tokens
            if tentative and before_repeats(text) < len(text) - 1:
                break
            if self._task.stream and not tentative and not hypothesis.silent:
                self._stream(text[: before_repeats(text)])
        hypothesis.cut = True
        hypothesis.keep_text(max(self._streamed, before_repeats(hypothesis.text_tokens)))
        return hypothesis

    def _stream(self, text_tokens: list[int]) -> None:
        for token in text_tokens[self._streamed :] if self._task.stream else ():
            self._streamed += 1
            self._clip.stream(self._vocabulary.spell(token))

    def _record(self, best: Hypothesis, samples: np.ndarray, offset_s: float) -> None:
        vocabulary, edges_s = self._vocabulary, []
        places = [place for place, token in enumerate(best.tokens) if token < vocabulary.end]
        if self._task.timestamps == "word" and places:
            queries = torch.stack([best.queries[place] for place in [*places, -1]])
            positions = len(samples) * POSITIONS_PER_S // RATE
            edges_s = token_edges_s(self._network.attention(self._clip.slot, queries, positions))
        figures = best.temperature, best.avg_logprob, best.compression_ratio, best.no_speech_prob
        for tokens, *span_s in split_segments(best.tokens, vocabulary, len(samples) / RATE):
            pieces = [vocabulary.spell(token) for token in tokens if token < vocabulary.end]
            words = timed_words(pieces, edges_s, samples, offset_s) if edges_s else []
            edges_s = edges_s[len(pieces) :]
            start_s, end_s = (words[0].start_s, words[-1].end_s) if words else audible_part(samples, offset_s, *span_s)
            text = self._utf8.decode(b"".join(pieces))
            self._transcript.segments.append(Segment(text, start_s, end_s, tokens, *figures, words))
        self._transcript.logprobs += [Logprob(vocabulary.spell(best.tokens[at]), best.logprobs[at]) for at in places]
        self._done.reason = "length" if best.cut else "stop"
        self._done.input_tokens = len(self._prompt) + math.ceil(len(self._clip.samples) * POSITIONS_PER_S / RATE)
        self._done.output_tokens += len(places)

    def _echoes(self, best: Hypothesis) -> bool:
        """A segment that was closed a little early leaves its last word to be heard again."""
        text, segments = self._vocabulary.spell(*best.tokens).decode(errors="ignore"), self._transcript.segments
        return bool(segments) and segments[-1].text.lower().endswith(text.lower())

    def _unfinished_from(self, best: Hypothesis, start: int) -> int | None:
        """Whisper leaves out a last segment that it takes to be cut off. This finds the sample where it begins."""
        if best.cut or not best.text_tokens or best.tokens[-1] < self._vocabulary.first_timestamp:
            return None
        closed = start + (best.tokens[-1] - self._vocabulary.first_timestamp) * RATE // POSITIONS_PER_S
        return closed if has_speech(self._clip.samples[closed + int(_MIN_REST_S * RATE) :]) else None
