"""Times a loaded model's step, for comparison with its memory floor."""

import time
from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np

from gateway.broker.messages import (
    FRAME_BYTES,
    Audio,
    Chat,
    Converse,
    Done,
    Event,
    Failed,
    Message,
    ModelInfo,
    Sampling,
    Speak,
    Task,
    Token,
    Transcribe,
)
from gateway.media.pcm import to_pcm16
from gateway.runners.base import Runner

# A speech model's codec may run only once in this many.
_STEPS = 8
_MAX_FLOOR_S = 8
_TEXT = (
    "Write a long story about a harbour that was quiet when the first boats came in that morning and the people who "
    "had waited all night on the wall walked slowly down to meet them."
)


def usual_task(info: ModelInfo, seed: int = 0) -> Task:
    """A typical task for the model, to time it with."""
    voice = info.voices[0].name if info.voices else None
    if info.task == "speech":
        return Speak(_TEXT, voice or "", seed=seed)
    if info.task == "duplex":
        return Converse("Be brief.", voice or "")
    if info.task == "transcription":
        return Transcribe(_noise(5 * 16_000), "en", tentative=True, speech=b"\xff" * 156)
    return Chat([Message("user", [_TEXT])], Sampling(100, temperature=1, top_p=0.9, top_k=20, seed=seed), voice=voice)


class RunningJobs:
    """Steps prepared jobs together, as a worker would. Each starts under way, unless it is a transcription."""

    def __init__(self, runner: Runner[Any], jobs: Sequence[Any]) -> None:
        self._runner, self.jobs = runner, [job for job in jobs if runner.admit(job)]
        self.rows, info = len(self.jobs), runner.info
        for job in self.jobs if info.task == "duplex" else ():
            runner.feed(job, _noise(FRAME_BYTES // 2))
        silent = set() if info.task == "transcription" else set(self.jobs)
        while waiting := [job for job in self.jobs if job in silent]:
            self.jobs.sort(key=lambda job: job not in waiting)
            for job, events in self.step().items():
                if any(isinstance(event, Audio if info.voices else Token) for event in events):
                    silent.discard(job)

    def step(self) -> dict[Any, list[Event]]:
        """Steps the jobs once, releasing those that end and feeding those that wait for input."""
        made = self._runner.step(self.jobs if self._runner.batches else self.jobs[:1]) if self.jobs else {}
        for job, events in made.items():
            if any(isinstance(event, Done | Failed) for event in events):
                self.jobs.remove(job)
                self._runner.release(job)
            elif not self._runner.can_step(job):
                self._runner.feed(job, _noise(FRAME_BYTES // 2))
        return made

    def step_s(self) -> float:
        """The mean time of the next few steps."""
        started, steps = time.perf_counter(), 0
        while self.jobs and steps < _STEPS:
            self.step()
            steps += 1
        return (time.perf_counter() - started) / max(1, steps)

    def step_bytes(self) -> float:
        """The mean number of bytes that the next few steps read."""
        from gateway.engine.floor import bytes_read

        sizes: list[int] = []
        end = time.monotonic() + _MAX_FLOOR_S
        while self.jobs and len(sizes) < _STEPS and time.monotonic() < end:
            sizes.append(bytes_read(self.step))
        return mean(sizes or [0])

    def __enter__(self) -> "RunningJobs":
        return self

    def __exit__(self, *_: object) -> None:
        for job in self.jobs:
            self._runner.release(job)


def _noise(samples: int) -> bytes:
    return to_pcm16(np.random.default_rng(0).normal(0, 0.1, samples))
