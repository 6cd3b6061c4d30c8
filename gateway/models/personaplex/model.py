"""Steps any number of calls together. A step is either a tick, or one piece of the work on new calls' prompts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from gateway.broker.messages import FRAME_BYTES, Audio, Converse, Done, Event, ModelInfo, Sample, Task, Token
from gateway.engine.batcher import Batcher
from gateway.engine.features import FeatureCache, Features
from gateway.errors import quoted
from gateway.media.audio import decode_audio
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from gateway.models.personaplex.call import Call
from gateway.models.personaplex.capacity import Capacity
from gateway.models.personaplex.checkpoint import Checkpoint
from gateway.models.personaplex.network import Network
from gateway.models.personaplex.prompt import VoicePrompt, tagged
from gateway.models.personaplex.sizes import PAD
from gateway.models.personaplex.voices import as_frames, describe, plan_encoding
from gateway.models.personaplex.window import slide
from gateway.runners.base import Runner, RunnerStats, TaskError

# Few enough to be read between two ticks.
_GPU_PREFILL_FRAMES, _CPU_PREFILL_FRAMES = 256, 64
_MAX_RECORDING_S = 600
# Far more than any role that fits has, so that a huge one is refused without being tokenised.
_MAX_ROLE_CHARS = 50_000
_VOICE_CACHE_BYTES = 8_000_000


class PersonaPlex(Runner[Call]):
    def __init__(self, checkpoint: Checkpoint, capacity: Capacity) -> None:
        self._sizes, self._vocabulary, self._voices = checkpoint.sizes, checkpoint.vocabulary, checkpoint.voices
        self.window_frames = capacity.window_frames
        self.network = Network(checkpoint, capacity)
        self._pool = self.network.pool
        on_cpu = self._pool.device.type == "cpu"
        self._batcher = Batcher(self._pool, _CPU_PREFILL_FRAMES if on_cpu else _GPU_PREFILL_FRAMES)
        self._custom_voices = FeatureCache[int](_VOICE_CACHE_BYTES)
        self._free_seats = list(range(capacity.calls, 0, -1))
        self._reused_frames = self._read_frames = 0
        voices = [describe(name) for name in self._voices]
        self.info = ModelInfo(
            "duplex", capacity.calls, media=["audio"], voices=voices, random_weights=checkpoint.is_random, clones=True
        )

    def warm_up(self, capture: bool) -> None:
        """With `capture`, each stage is replayed from now on: as a graph on CUDA, elsewhere only padded."""
        if capture:
            self.network.capture()
        # The first use of a kernel takes longer than a tick, so a short call uses them all.
        tone = to_pcm16(np.sin(np.arange(3 * OUTPUT_RATE) / 10) / 10)
        call = self.prepare(Converse("", Sample("warm-up", tone)), "")
        self.admit(call)
        self.feed(call, bytes(2 * FRAME_BYTES))
        while self.can_step(call):
            self.step([call])
        self.release(call)

    def prepare(self, task: Task, tenant: str) -> Call:
        if not isinstance(task, Converse):
            raise TaskError("This model only holds spoken conversations.", "unsupported_task", "model")
        role = self._vocabulary.encode(tagged(task.role[:_MAX_ROLE_CHARS]))
        call = Call(task, tenant, self._voice(task.voice, tenant), role, self._sizes)
        # The other half of the window is for the conversation.
        room = self.window_frames // 2 - (len(call.row.tokens) - len(role))
        if len(role) > room or len(task.role) > _MAX_ROLE_CHARS:
            message = f"The instructions are too long: beside this voice, the model has room for {max(0, room)} tokens."
            raise TaskError(message, "context_length_exceeded", "instructions")
        if task.recording:
            blocks = decode_audio(task.recording.data, max_seconds=_MAX_RECORDING_S, rate=OUTPUT_RATE)
            call.unheard.extend(as_frames(np.concatenate([np.zeros(0, np.float32), *blocks])))
            call.recorded_frames = len(call.unheard)
        return call

    def admit(self, slot: Call) -> bool:
        if not self._free_seats or not self._batcher.admit(slot.row):
            return False
        slot.seat = self._free_seats.pop()
        return True

    def feed(self, slot: Call, pcm: bytes) -> None:
        slot.unheard.extend(as_frames(from_pcm16(pcm)))

    def can_step(self, slot: Call) -> bool:
        return not slot.is_prompted or bool(slot.unheard) or slot.recorded_frames is not None

    @torch.inference_mode()
    def step(self, slots: Sequence[Call]) -> dict[Call, list[Event]]:
        if slots[0].is_prompted:
            return self._tick([call for call in slots if call.is_prompted])
        if self._lacks_voice(slots[0]):
            assert isinstance(slots[0].voice, Features)
            self._custom_voices.advance(slots[0].voice)
            return {slots[0]: []}
        return self._read_prompts([call for call in slots if not call.is_prompted and not self._lacks_voice(call)])

    def release(self, slot: Call) -> None:
        self._batcher.release(slot.row)
        self._free_seats.append(slot.seat)

    def stats(self) -> RunnerStats:
        hits = {"prefix": self._reused_frames, "feature": self._custom_voices.hits}
        misses = {"prefix": self._read_frames, "feature": self._custom_voices.misses}
        return RunnerStats(self._pool.used_bytes, self._pool.total_bytes, hits, misses)

    def _voice(self, voice: str | Sample, tenant: str) -> VoicePrompt | Features[int]:
        if isinstance(voice, Sample):
            return self._custom_voices.get(tenant, voice.digest, None, partial(plan_encoding, voice, self.network.mimi))
        if voice not in self._voices:
            raise TaskError(f"This model has no voice {quoted(voice)}.", "voice_not_found", "voice")
        return self._voices[voice]

    def _lacks_voice(self, call: Call) -> bool:
        """Takes up a custom voice's codes, if they are ready."""
        if isinstance(call.voice, Features) and call.voice.value is not None:
            call.voice = VoicePrompt.from_codes(call.voice.value.numpy(), self._sizes)
        return isinstance(call.voice, Features)

    def _read_prompts(self, calls: Sequence[Call]) -> dict[Call, list[Event]]:
        by_row = {call.row: call for call in calls}
        counts = {by_row[row]: count for row, count in self._batcher.schedule(list(by_row)).items()}
        self.network.read_prompts(counts)
        for call, count in counts.items():
            self._batcher.advance(call.row, count)
            self._read_frames += count
            self._reused_frames += call.row.cached_tokens if call.is_prompted else 0
        return {call: [] for call in counts}

    def _tick(self, calls: Sequence[Call]) -> dict[Call, list[Event]]:
        if full := [call for call in calls if call.row.length == self.window_frames]:
            slide(full, self._pool, self.network.temporal)
        for call in calls:
            self._pool.reserve(call.row, call.row.length + 1)
        drawn, heard, samples = self.network.tick(calls)
        pcm = to_pcm16(samples)
        made: dict[Call, list[Event]] = {}
        for index, call in enumerate(calls):
            text = int(call.column[0])
            call.advance(drawn[index], heard[index])
            events = made[call] = [Token(text, call.say(self._vocabulary.pieces[text]))] if text > PAD else []
            events.append(Audio(pcm[index * FRAME_BYTES : (index + 1) * FRAME_BYTES]))
            if call.has_replied or call.is_out_of_time:
                usage = len(call.row.tokens), call.row.cached_tokens, call.frames
                events.append(Done("stop" if call.has_replied else "length", *usage))
        return made
