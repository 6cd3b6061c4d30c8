"""Takes a batch of speeches through the talker, the predictor and the vocoder, for one frame each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gateway.broker.messages import Audio, Event, Voice
from gateway.engine.batcher import Batcher
from gateway.engine.devices import download, upload
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.noise import as_int64
from gateway.media.pcm import to_pcm16
from gateway.models.qwen3_omni.predictor import Predictor
from gateway.models.qwen3_omni.speech import Speech
from gateway.models.qwen3_omni.talker import Talker
from gateway.models.qwen3_omni.vocoder import Vocoder
from gateway.runners.chat.options import ChatLimits

# The first is the maker's default.
_KNOWN_VOICES = [Voice("ethan", gender="male"), Voice("chelsie", gender="female"), Voice("aiden", gender="male")]


class Speaker:
    def __init__(self, stock: Any, limits: ChatLimits, prompt_tokens: int, temperature: float, may_stop: bool) -> None:
        self.config = stock.config
        self.ids: dict[str, int] = stock.config.talker_config.speaker_id
        known = {voice.name: voice for voice in _KNOWN_VOICES if voice.name in self.ids}
        self.voices = [*known.values(), *(Voice(name) for name in self.ids if name not in known)]
        words = stock.thinker.model.language_model.embed_tokens.weight
        self.talker = Talker(stock.talker, words, prompt_tokens, limits.max_jobs)
        self.vocoder = Vocoder(stock.code2wav, limits.max_jobs)
        self._draw: Callable[..., Tensor] = Predictor(stock.talker, limits.max_jobs, temperature, may_stop)
        self._sound: Callable[..., Tensor] = self.vocoder
        self._limits = limits
        self._batcher = Batcher(self.talker.pool, limits.prefill_tokens)
        self._free_slots = list(range(limits.max_jobs, 0, -1))

    def capture(self) -> None:
        rows, pool, config = self._limits.max_jobs, self.talker.pool, self.config.talker_config
        self.talker.capture(self._limits.context_tokens)
        hidden = torch.zeros(rows, config.text_config.hidden_size, dtype=pool.dtype, device=pool.device)
        codes = hidden.new_zeros(rows, config.num_code_groups, dtype=torch.int64)
        self._draw = CUDAGraphRunner(self._draw, [hidden, *codes.new_zeros(3, rows)])
        self._sound = CUDAGraphRunner(self._sound, [codes, *codes.new_zeros(2, rows)])

    def admit(self, speech: Speech) -> bool:
        """A speech has no inputs yet, and gets its pages when it begins."""
        if not self._free_slots or not self._batcher.admit(speech):
            return False
        speech.slot = self._free_slots.pop()
        return True

    def release(self, speech: Speech) -> None:
        self._batcher.release(speech)
        if speech.slot:
            self._free_slots.append(speech.slot)
        speech.slot, speech.media = 0, None

    def begin_step(self, ready: list[Speech]) -> Callable[[], dict[Speech, list[Event]]]:
        """Queues the work without waiting for the device. The function that it returns collects the results."""
        counts = self._batcher.schedule(ready) if ready else {}
        sounding = [speech for speech, count in counts.items() if count == speech.pending]
        if counts:
            hidden = self.talker.read(counts)
        for speech, count in counts.items():
            self._batcher.advance(speech, count)
        if not sounding:
            return lambda: {speech: [] for speech in counts}
        numbers = [(speech.slot, speech.frames, as_int64(speech.seed)) for speech in sounding]
        slots, frames, seeds = upload(list(zip(*numbers, strict=True)), hidden.device)
        codes = self._draw(hidden, slots, frames, seeds)
        samples = self._sound(codes, slots, frames)
        return lambda: {speech: [] for speech in counts} | self._collect(sounding, codes, samples)

    def _collect(self, speeches: list[Speech], codes: Tensor, samples: Tensor) -> dict[Speech, list[Event]]:
        events: dict[Speech, list[Event]] = {}
        for speech, frame, sound in zip(speeches, *download([codes, samples]), strict=True):
            speech.record(frame.tolist())
            if not speech.has_stopped:
                events[speech] = [Audio(to_pcm16(sound[self.vocoder.lag_samples if speech.frames == 1 else 0 :]))]
        return events
