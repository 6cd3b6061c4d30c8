"""Steps any number of clips together. A step encodes some of them, or decodes a token for each."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Event, ModelInfo, Task, Transcribe
from gateway.engine.slots import SlotAllocator
from gateway.media.levelling import AutomaticGain
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector
from gateway.runners.base import Runner, TaskError
from gateway.runners.transcription.transcriber import WINDOW_S, Clip, Decode, Encode, Transcriber, Work

# Long prompts that arrive together take turns.
_MAX_STEP_TOKENS = 256
_SPEECH_PROBABILITY = 0.35
_SPEECH_FRAMES = 3
_DETECTION_SAMPLES = 16 * FRAME_SAMPLES


def has_speech(samples: np.ndarray) -> bool:
    """A model's own opinion is not enough: some are sure that they hear words in silence."""
    gain, detector, frames = AutomaticGain(), VoiceDetector(), 0
    padded = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
    for start in range(0, len(padded), _DETECTION_SAMPLES):
        probabilities = detector.push(gain.push(padded[start : start + _DETECTION_SAMPLES]))
        frames += int((probabilities >= _SPEECH_PROBABILITY).sum())
        if frames >= _SPEECH_FRAMES:
            return True
    return False


@dataclass(eq=False)
class _RunningClip:
    clip: Clip
    work: Work[None]
    request: "Encode | Decode | _EncoderBatch | None" = None

    def resume(self, result: Any) -> list[Event]:
        self.request = None
        with suppress(StopIteration):
            self.request = self.work.send(result)
        events, self.clip.events = self.clip.events, []
        return events


class _EncoderBatch:
    """Clips that go through the encoder together, over several steps. Any of them may advance it."""

    def __init__(self, transcriber: Transcriber, features: dict[_RunningClip, Tensor]) -> None:
        self.outputs: dict[_RunningClip, Tensor] = {}
        self._members = list(features)
        self._work = transcriber.encode(list(features.values()))
        for member in features:
            member.request = self

    def advance(self) -> None:
        try:
            next(self._work)
        except StopIteration as end:
            self.outputs = self.outputs or dict(zip(self._members, end.value, strict=True))


class TranscriptionRunner(Runner[_RunningClip]):
    def __init__(self, transcriber: Transcriber, max_jobs: int, random_weights: bool) -> None:
        self.info = ModelInfo("transcription", max_jobs, languages=transcriber.languages, random_weights=random_weights)
        self.transcriber = transcriber
        self._slots = SlotAllocator(max_jobs)

    def prepare(self, task: Task, tenant: str) -> _RunningClip:
        if not isinstance(task, Transcribe):
            raise TaskError("This model only transcribes and translates audio.", "unsupported_task", "model")
        clip = Clip(task)
        if len(clip.samples) > WINDOW_S * RATE:
            raise TaskError(f"The model takes at most {WINDOW_S} s of audio at a time.", "audio_too_long", "file")
        if not 0 <= task.temperature < math.inf:
            raise TaskError("The temperature must be a number from 0 up.", "invalid_value", "temperature")
        return _RunningClip(clip, self.transcriber.transcribe(clip, has_speech(clip.samples)))

    def admit(self, slot: _RunningClip) -> bool:
        if has_room := self._slots.free > 0:
            slot.clip.slot = self._slots.acquire(slot)
        return has_room

    @torch.inference_mode()
    def step(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        if slots[0].request is None:
            return {slots[0]: slots[0].resume(None)}
        return self._decode(slots) if isinstance(slots[0].request, Decode) else self._encode(slots)

    def release(self, slot: _RunningClip) -> None:
        self._slots.release(slot)
        slot.work.close()
        slot.request = None

    def capture(self) -> None:
        self.transcriber.capture()

    def warm_up_jobs(self) -> Iterable[_RunningClip]:
        clip = Clip(Transcribe(bytes(RATE // 2), language="en", stream=True))
        has_speech(clip.samples)  # Loads the detector.
        return [_RunningClip(clip, self.transcriber.transcribe(clip, has_speech=True))]

    def _encode(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        batch = slots[0].request
        if not isinstance(batch, _EncoderBatch):
            waiting = [(each, each.request.features) for each in slots if isinstance(each.request, Encode)]
            batch = _EncoderBatch(self.transcriber, dict(waiting[: self.transcriber.encoder_batch]))
        batch.advance()
        members = [each for each in slots if each.request is batch]
        return {each: each.resume(batch.outputs[each]) if batch.outputs else [] for each in members}

    def _decode(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        states: dict[_RunningClip, Any] = {}
        room = _MAX_STEP_TOKENS
        for each in slots:
            if isinstance(each.request, Decode) and (not states or each.request.tokens <= room):
                states[each] = each.request.state
                room -= each.request.tokens
        results = self.transcriber.decode(list(states.values()))
        return {each: each.resume(result) for each, result in zip(states, results, strict=True)}
