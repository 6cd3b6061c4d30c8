"""Serves speech requests from a frame network."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import msgspec
import torch

from gateway.broker.messages import Done, Event, Failed, ModelInfo, Speak, Task
from gateway.engine.features import FeatureCache
from gateway.engine.linear import Precision
from gateway.runners.base import Runner, RunnerStats, TaskError
from gateway.runners.frame_speech.base import FrameBounds, FrameNetwork, Stream
from gateway.runners.frame_speech.generator import FrameGenerator

_GPU_PREFILL_TOKENS, _CPU_PREFILL_TOKENS = 2048, 256


class SpeechOptions(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision = "auto"
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """By default, what the device's memory suggests."""


class FrameSpeechRunner(Runner[Stream]):
    """Serves speech tasks from a model that makes audio frame by frame."""

    def __init__(
        self,
        info: ModelInfo,
        network: FrameNetwork[Stream],
        start: Callable[[Speak, str], Stream],
        voices: FeatureCache | None = None,
    ) -> None:
        """`start` checks a tenant's task and writes its prompt. `voices` holds the recordings that prompts contain."""
        self.info = info
        self.network = network
        on_cpu = network.pool.device.type == "cpu"
        self.generator = FrameGenerator(network, _CPU_PREFILL_TOKENS if on_cpu else _GPU_PREFILL_TOKENS)
        self._start = start
        self._voices = voices or FeatureCache(0)
        self._runs_ahead = False
        self._queued: Callable[[], dict[Stream, list[Event]]] = dict
        self._unsent: dict[Stream, list[Event]] = {}

    def capture(self) -> None:
        """From now on, a step ends by queueing the next, which runs while the host sends out its audio."""
        self.network.capture()
        self._runs_ahead = True

    def warm_up_jobs(self) -> Iterator[Stream]:
        stream = self.prepare(Speak("Ready.", self.info.voices[0].name), "")
        stream.bounds = FrameBounds(1, 1)
        yield stream

    def prepare(self, task: Task, tenant: str) -> Stream:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        stream = self._start(task, tenant)
        if (needed := stream.most_positions) > (limit := self.network.context_tokens):
            message = f"The voice, the text and its speech may need {needed:,} tokens, and the limit is {limit:,}."
            blames_voice = self.info.designs and len(task.instructions or "") > (self.info.piece_chars or 0)
            raise TaskError(message, "context_length_exceeded", "instructions" if blames_voice else "input")
        return stream

    def admit(self, slot: Stream) -> bool:
        return self.generator.admit(slot)

    @torch.inference_mode()
    def step(self, slots: Sequence[Stream]) -> dict[Stream, list[Event]]:
        events: dict[Stream, list[Event]] = {}
        for stream in slots:
            if recording := stream.unencoded():
                self._voices.advance(recording)
                events[stream] = []
                break
        self._collect()
        if not any(stream in self._unsent for stream in slots):
            self._queued = self.generator.begin_step([stream for stream in slots if not stream.unencoded()])
            self._collect()
        events |= {stream: self._unsent.pop(stream) for stream in slots if stream in self._unsent}
        events = {stream: made + self._ending(stream) for stream, made in events.items()}
        if self._runs_ahead:
            going_on = [stream for stream in slots if not stream.is_finished and not stream.unencoded()]
            self._queued = self.generator.begin_step(going_on)
        return events

    def release(self, slot: Stream) -> None:
        self.generator.release(slot)
        if not slot.is_finished:  # It may be in the queued step.
            self._collect()
        self._unsent.pop(slot, None)

    def stats(self) -> RunnerStats:
        pool, batcher = self.network.pool, self.generator.batcher
        hits = {"prefix": batcher.reused_prompt_tokens, "feature": self._voices.hits}
        misses = {"prefix": batcher.computed_prompt_tokens, "feature": self._voices.misses}
        return RunnerStats(pool.used_bytes, pool.total_bytes, hits, misses)

    def _collect(self) -> None:
        """Waits for the queued step. A stream's events are kept until it is next offered."""
        queued, self._queued = self._queued, dict
        self._unsent |= queued()

    def _ending(self, stream: Stream) -> list[Event]:
        """The last event of a stream that has finished. One that made no sound is tried again, or fails."""
        if not stream.is_finished:
            return []
        if stream.is_audible:
            usage = stream.prompt_tokens, stream.cached_tokens, stream.frames
            return [Done("length" if stream.was_cut else "stop", *usage, speech=stream.to_continue_from())]
        self.release(stream)
        if stream.restart() and self.admit(stream):
            return []
        return [Failed("The model made no sound. Try another seed, voice or text.", "no_audio", "request", "input")]
