"""Speaks with Kokoro: plans a whole sentence, surveys it, and then decodes it a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gateway.broker.messages import Speak
from gateway.engine.devices import to_device, to_host
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.kernels import random_like
from gateway.media.pcm import OUTPUT_RATE
from gateway.models.kokoro.planner import STYLE_SIZE, Planner
from gateway.models.kokoro.statistics import EDGE_FRAMES, MIN_FRAMES, SURVEY_FRAMES, Normalizer, survey
from gateway.models.kokoro.vocoder import CONTEXT_FRAMES, FRAME_SAMPLES, SPECTRA_PER_FRAME, SnakeAdaIN, Vocoder
from gateway.models.kokoro.voices import KokoroSpeaker, Voices
from gateway.runners.sentence.runner import Synthesizer, Utterance, sentence_model_info

_FRAME_S = FRAME_SAMPLES / OUTPUT_RATE
# On two cores, each window plays for longer than the next takes to make.
_GROWING_WINDOWS = (14, 20, 32, 48, 60)
# Streams in a batch share one length.
_BATCHED_WINDOWS = (48,)
_FADE = np.linspace(0, 1, FRAME_SAMPLES // 4, dtype=np.float32)
# Frames of less predicted energy are some 60 dB below speech. At either end of a sentence, they are not decoded.
_SILENT_ENERGY = -5.5
# The sound of a phoneme comes this much before the frames that are aligned with it.
_ANTICIPATION_FRAMES = 2
# Each phoneme takes a whole number of frames, so beyond these the pace no longer follows.
_SPEEDS = (0.5, 1.5)


class Plan(NamedTuple):
    """The planner's output for one sentence, or for several joined in time."""

    durations: Tensor
    features: Tensor
    pitch_hz: Tensor
    energy: Tensor


class _Stage(Enum):
    """What a stream does in its next step."""

    PLAN = auto()
    SURVEY = auto()
    DECODE = auto()
    DONE = auto()


@dataclass(eq=False)
class Stream:
    """One utterance on its way through planning, the survey of its statistics, and decoding."""

    utterance: Utterance
    styles: Tensor
    """One for each sentence."""
    stage: _Stage = _Stage.PLAN
    windows: int = 0
    overlap: np.ndarray | None = None
    """The start of the next window, as the last one made it."""

    def begin(self, plan: Plan, spectra: Tensor) -> None:
        """Takes the plan, finds the audible frames and the phonemes' times, and moves on to the survey."""
        self.features, self.spectra = plan.features, spectra
        durations, self.energy = to_host([plan.durations, plan.energy.view(-1, 2).mean(1)])
        self.frames = len(self.energy)
        audible = np.flatnonzero(self.energy > min(_SILENT_ENERGY, self.energy.mean() - 1))
        self.position = int(np.clip(audible[0] - 1, EDGE_FRAMES, self.frames - EDGE_FRAMES - 1))
        self.stop = int(np.clip(audible[-1] + 2, self.position + 1, self.frames - EDGE_FRAMES))
        # The last phoneme's frames run on into the silence.
        ends = np.minimum(
            durations.cumsum() - _ANTICIPATION_FRAMES, np.flatnonzero(self.energy >= self.energy.mean())[-1] + 2
        )
        self.utterance.id_ends_s = (ends - self.position) * _FRAME_S
        self.unseen = 1 - 2 * EDGE_FRAMES / self.frames
        """The share of the sentence that the survey still stands for."""
        self.stage = _Stage.SURVEY

    def surveyed(self, moments: Tensor) -> None:
        """Takes the survey's statistics, and moves on to decoding."""
        self.seen_moments, self.survey_moments = moments
        self.stage = _Stage.DECODE

    def decoded(self, samples: np.ndarray, frames: int, moments: Tensor) -> np.ndarray:
        """Takes a decoded window, and returns its samples to send.

        Neighbouring windows have the same phase and nearly the same statistics, so a short fade joins them.
        """
        length = frames * FRAME_SAMPLES
        if self.overlap is not None:
            samples[: len(_FADE)] = self.overlap + _FADE * (samples[: len(_FADE)] - self.overlap)
        self.overlap = samples[length : length + len(_FADE)]
        self.seen_moments = self.seen_moments + moments
        self.position += frames
        self.windows += 1
        if self.position == self.stop:
            self.stage = _Stage.DONE
        return samples[:length]


class Kokoro(Synthesizer[Stream]):
    """Kokoro's synthesizer, which batches the streams that are at the same stage."""

    def __init__(self, planner: Planner, vocoder: Vocoder, voices: Voices, max_jobs: int, max_batch: int) -> None:
        self.planner, self.vocoder, self.voices = planner, vocoder, voices
        self.info = sentence_model_info(voices.listed, max_jobs)
        self.info.voice_aliases, self.info.speeds = voices.aliases, _SPEEDS
        self.info.blends = self.info.whole_sentences = True
        self.batches = max_batch > 1
        self._max_batch = max_batch
        self._windows = _BATCHED_WINDOWS if self.batches else _GROWING_WINDOWS
        self._device = vocoder.inverse_basis.device
        self.info.is_slow = self._device.type == "cpu"
        self._channels = sum(each.alpha.numel() for each in vocoder.modules() if isinstance(each, SnakeAdaIN))
        self._survey_rows, self._decode_rows = CUDAGraphRunner(self._run_survey), CUDAGraphRunner(self._run_window)

    def capture(self) -> None:
        """Captures the vocoder's two passes. From now on every window has one length. Planning is not captured."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(self._max_batch, *shape, device=self._device)

        def inputs(frames: int) -> list[Tensor]:
            """Zeros shaped as the vocoder's features, spectra and styles for that many frames."""
            signals = (
                (2 * frames, self.vocoder.width),
                (SPECTRA_PER_FRAME * frames + 1, len(self.vocoder.inverse_basis)),
            )
            return [zeros(*signals[0]), zeros(*signals[1]), zeros(2 * STYLE_SIZE)]

        def example(buffers: list[Tensor]) -> list[Tensor]:
            """Inputs to check a graph with. Weights that add up to 1 keep the signal normalised, and so finite."""
            weights = torch.full_like(buffers[3][:1], 1 / buffers[3].shape[-1])
            last = torch.full_like(buffers[4][:1], 0.5 if buffers[4].ndim == 2 else 0)
            return [*(random_like(each, 1, *each.shape[1:]) / 10 for each in buffers[:3]), weights, last]

        self._windows, span = _BATCHED_WINDOWS, _BATCHED_WINDOWS[0] + 2 * CONTEXT_FRAMES
        for graphs, buffers in (
            (self._decode_rows, [*inputs(span), zeros(1, span), zeros(2, self._channels)]),
            (self._survey_rows, [*inputs(SURVEY_FRAMES), zeros(2, SURVEY_FRAMES), zeros(2)]),
        ):
            graphs.capture(*buffers, example=example(buffers))

    def speaker(self, task: Speak) -> KokoroSpeaker:
        return self.voices.speaker(task.voice)

    def start(self, speaker: KokoroSpeaker, utterance: Utterance) -> Stream:
        return Stream(utterance, torch.stack([speaker.style(len(ids)) for ids in utterance.sentences]))

    @torch.inference_mode()
    def step(self, streams: Sequence[Stream]) -> dict[Stream, np.ndarray | None]:
        stage = streams[0].stage
        batch = [stream for stream in streams if stream.stage is stage][: self._max_batch]
        if stage is _Stage.DONE:
            return dict.fromkeys(batch)
        if stage is _Stage.DECODE:
            return dict(zip(batch, self._decode(batch), strict=True))
        (self._plan if stage is _Stage.PLAN else self._survey)(batch)
        return dict.fromkeys(batch, np.zeros(0, np.float32))

    def plan(self, sentences: list[list[int]], styles: Tensor, speeds: list[float]) -> list[Plan]:
        """Predicts the durations, prosody and vocoder features of a batch of sentences."""
        lengths = list(map(len, sentences))
        ids = pad_sequence([to_device(sentence, self._device) for sentence in sentences], batch_first=True)
        unrounded, states = self.planner.durations(ids, lengths, styles)
        durations = []
        for row, length, speed in zip(to_host([unrounded])[0], lengths, speeds, strict=True):
            durations.append(np.maximum(1, (row[:length] / speed).round()).astype(int))
            durations[-1][-1] += max(0, MIN_FRAMES - durations[-1].sum())
        spoken = [to_device(np.arange(len(row)).repeat(row), self._device) for row in durations]
        prosody = self.planner.prosody(ids, lengths, states, spoken, styles)
        parts = self.planner.features(prosody, styles), prosody.pitch_hz[:, 0], prosody.energy[:, 0]
        return [
            Plan(to_device(frames, self._device), *(part[row, ..., : 2 * frames.sum()] for part in parts))
            for row, frames in enumerate(durations)
        ]

    def spectra(self, plan: Plan, seed: int) -> Tensor:
        """The spectra of the harmonic source that excites the vocoder."""
        noise = np.random.default_rng(seed % 2**64).standard_normal(len(plan.pitch_hz) * FRAME_SAMPLES // 2, np.float32)
        return self.vocoder.spectra(self.vocoder.source(plan.pitch_hz, to_device(noise, self._device, np.float32)))

    def _plan(self, streams: list[Stream]) -> None:
        """The planning step: gives each stream the plan of all its sentences."""
        for stream in streams:
            stream.styles = stream.styles.to(self._device)
        sentences = [ids for stream in streams for ids in stream.utterance.sentences]
        speeds = [stream.utterance.speed for stream in streams for _ in stream.styles]
        plans = iter(self.plan(sentences, torch.cat([stream.styles for stream in streams]), speeds))
        for stream in streams:
            joined = Plan(*(torch.cat(parts, -1) for parts in zip(*islice(plans, len(stream.styles)), strict=True)))
            stream.begin(joined, self.spectra(joined, stream.utterance.seed))

    def _survey(self, streams: list[Stream]) -> None:
        """The survey step: estimates each stream's statistics from a few of its frames."""
        frames, weights = zip(*(survey(stream.energy) for stream in streams), strict=True)
        shares = [[1, stream.unseen] for stream in streams]
        measured = self._survey_rows(
            *self._inputs(streams, frames), self._floats(np.stack(weights)), self._floats(shares)
        )
        for stream, moments in zip(streams, measured, strict=True):
            stream.surveyed(moments)

    def _run_survey(self, features: Tensor, spectra: Tensor, styles: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        """Runs the vocoder on the survey's frames, and returns the moments that it measured. Can be captured."""
        self.vocoder(_planar(features), _planar(spectra), normalizer := Normalizer(styles, weights, shares))
        return normalizer.measured()

    def _decode(self, streams: list[Stream]) -> list[np.ndarray]:
        """The decoding step: the samples of each stream's next window."""
        sizes = [
            min(self._windows[min(each.windows, len(self._windows) - 1)], each.stop - each.position) for each in streams
        ]
        longest = self._windows[0] if self._decode_rows.is_captured else max(sizes)
        span = np.arange(-CONTEXT_FRAMES, longest + CONTEXT_FRAMES)
        weights, known = [], []
        for stream, size in zip(streams, sizes, strict=True):
            stream.unseen -= size / stream.frames
            weights.append([((span >= 0) & (span < size)) / stream.frames])
            known.append(stream.seen_moments + stream.unseen * stream.survey_moments)
        inputs = self._inputs(streams, [stream.position + span for stream in streams])
        made = self._decode_rows(*inputs, self._floats(weights), torch.stack(known))
        moments, samples = made.tensor_split([2 * self._channels], 1)
        return list(map(Stream.decoded, streams, to_host([samples])[0], sizes, moments.unflatten(1, (2, -1))))

    def _run_window(self, features: Tensor, spectra: Tensor, styles: Tensor, weights: Tensor, known: Tensor) -> Tensor:
        """Runs the vocoder on one window of each stream. Each row is a window's moments, and then its samples."""
        normalizer = Normalizer(styles, weights, styles.new_ones(len(styles), 1), known)
        samples = self.vocoder(_planar(features), _planar(spectra), normalizer, CONTEXT_FRAMES)
        return torch.cat([normalizer.measured().flatten(1), samples], 1)

    def _inputs(self, streams: list[Stream], frames: Sequence[np.ndarray]) -> list[Tensor]:
        """The features and spectra of those frames, and the styles. A sentence repeats its ends beyond them."""
        features, spectra = [], []
        for stream, wanted in zip(streams, frames, strict=True):
            index = to_device(wanted.clip(0, stream.frames - 1), self._device)
            features.append(stream.features.T.unflatten(0, (-1, 2))[index].flatten(0, 1))
            chosen = stream.spectra.T[:-1].unflatten(0, (-1, SPECTRA_PER_FRAME))[index].flatten(0, 1)
            spectra.append(torch.cat([chosen, chosen[-1:]]))
        return [torch.stack(rows) for rows in (features, spectra, [stream.styles[0] for stream in streams])]

    def _floats(self, values: np.typing.ArrayLike) -> Tensor:
        return to_device(values, self._device, np.float32)


def _planar(signals: Tensor) -> Tensor:
    """From (rows, time, channels) to the vocoder's (rows, channels, 1, time)."""
    return signals[:, None].permute(0, 3, 1, 2)
