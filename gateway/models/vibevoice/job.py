"""Checks a task, and turns it into the record of a job."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np
import torch

from gateway.broker.messages import Sample, Speak
from gateway.engine import batcher
from gateway.engine.features import Encode, FeatureCache
from gateway.engine.noise import as_int64
from gateway.engine.pages import BlockTable
from gateway.errors import quoted
from gateway.media.pcm import from_pcm16
from gateway.models.vibevoice.network import Network, Stream
from gateway.models.vibevoice.prompt import Clip, Control, Part, Vocabulary, most_frames, read_script
from gateway.models.vibevoice.solver import MAX_STEPS
from gateway.models.vibevoice.voices import Recording, check_sample, level
from gateway.runners.base import TaskError

MAX_SPEAKERS = 4

_DEFAULT_GUIDANCE, _MAX_GUIDANCE = 1.3, 10
_DEFAULT_STEPS = 10
_VOICE_CACHE_BYTES = 128 * 2**20
# How much of a voice sample one step encodes.
_GPU_STRETCH_FRAMES, _CPU_STRETCH_FRAMES = 75, 8


@dataclass(eq=False)
class Job:
    parts: list[Part]
    tenant: str
    stream: Stream
    most_frames: int
    """Each START and END counts as a frame too."""
    forced: Iterator[Control] | None = None
    """Replaces the model's choices, where its weights are random."""
    choice: Control | None = None
    """The model's latest choice, on which the next step acts. None until the prompt has been read."""
    prompted: batcher.Sequence = field(init=False)
    """The branch that has read the prompt. Its `tokens` are the prompt's alone."""
    unprompted: BlockTable = field(default_factory=BlockTable)
    """The guidance branch, which hears only the frames since the latest START."""

    def __post_init__(self) -> None:
        tokens = [token for part in self.parts for token in (part if isinstance(part, list) else part.layout)]
        self.prompted = batcher.Sequence(tokens, self.tenant)

    @property
    def most_positions(self) -> int:
        return len(self.prompted.tokens) + self.most_frames

    def unencoded_clip(self) -> Clip | None:
        return next((part for part in self.parts if not isinstance(part, list) and part.value is None), None)

    def force(self, frames: int) -> None:
        self.forced = chain(repeat(Control.FRAME, frames), [Control.EOS])


class JobMaker:
    def __init__(self, network: Network, vocabulary: Vocabulary, recordings: Sequence[Recording]) -> None:
        self.clips: FeatureCache[list[int]] = FeatureCache(_VOICE_CACHE_BYTES)
        self._network = network
        self._vocabulary = vocabulary
        self._named = {recording.voice.name: self._encoded(recording.samples) for recording in recordings}

    def make(self, task: Speak, tenant: str) -> Job:
        guidance = _DEFAULT_GUIDANCE if task.guidance_scale is None else task.guidance_scale
        steps = _DEFAULT_STEPS if task.steps is None else task.steps
        cast = task.cast or [task.voice]
        if not 0 <= guidance <= _MAX_GUIDANCE:
            raise TaskError(f"The guidance scale must be from 0 to {_MAX_GUIDANCE}.", "invalid_value", "guidance_scale")
        if not 1 <= steps <= MAX_STEPS:
            raise TaskError(f"The number of steps must be from 1 to {MAX_STEPS}.", "invalid_value", "steps")
        if len(cast) > MAX_SPEAKERS:
            raise TaskError(f"This model takes up to {MAX_SPEAKERS} voices, not {len(cast)}.", "invalid_value", "voice")
        clips = [self._clip(member, tenant) for member in cast]
        lines = read_script(task.text, len(cast))
        # A piece of a long script may lack some speakers. The model is told only of those it has, as they come.
        speakers = list(dict.fromkeys(speaker for speaker, _ in lines))
        lines = [(speakers.index(speaker), text) for speaker, text in lines]
        parts = self._vocabulary.prompt([clips[speaker] for speaker in speakers], lines)
        return Job(parts, tenant, Stream(as_int64(task.seed), guidance, steps), most_frames(lines))

    def _clip(self, member: str | Sample, tenant: str) -> Clip:
        if isinstance(member, Sample):
            return self.clips.get(tenant, member.digest, None, lambda: self._decode(from_pcm16(member.pcm)))
        if member not in self._named:
            message = f"There is no voice {quoted(member)}. Use one of: {', '.join(self._named)}."
            raise TaskError(message, "voice_not_found", "voice")
        return self._named[member]

    @torch.inference_mode()
    def _encoded(self, samples: np.ndarray) -> Clip:
        # In a cache of its own, since it is no tenant's and is never evicted.
        cache: FeatureCache[list[int]] = FeatureCache(0)
        clip = cache.get("", "", None, lambda: self._decode(samples))
        while clip.value is None:
            cache.advance(clip)
        return clip

    def _decode(self, samples: np.ndarray) -> tuple[list[int], Encode]:
        check_sample(samples)
        network = self._network
        padded = np.pad(level(samples), (0, -len(samples) % network.frame_samples))
        # Negative, unlike any token of text.
        stand_in = ~int.from_bytes(hashlib.sha256(padded.tobytes()).digest()[:8]) >> 1
        stretch_frames = _CPU_STRETCH_FRAMES if network.device.type == "cpu" else _GPU_STRETCH_FRAMES
        return [stand_in] * (len(padded) // network.frame_samples), lambda: network.encode_voice(padded, stretch_frames)
