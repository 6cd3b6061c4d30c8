"""Runs a model as a worker would, and Whisper as stock transformers does, for tests and benchmarks to compare."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from gateway.broker.messages import Done, Event, Task, Transcribe
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.models import whisper
from gateway.runners.base import ModelSpec


@cache
def whisper_of(size: str, **options):
    return whisper.load(ModelSpec("whisper", f"openai/whisper-{size}", options=options))


def task(samples: np.ndarray, **settings) -> Transcribe:
    return Transcribe(to_pcm16(samples), **settings)


def run_together(model, tasks: Sequence[Task], *, steps_apart: int = 0, all_prepared=False) -> list[list[Event]]:
    """Each task's events. The jobs take turns at being the most urgent.

    With `all_prepared`, all of them have made their features before the first is encoded.
    """
    waiting = [model.prepare(each, "") for each in tasks]
    events, running, steps = {slot: [] for slot in waiting}, [], 0
    while waiting and all_prepared:
        assert model.admit(waiting[0]) and model.step(waiting[:1])
        running.append(waiting.pop(0))
    while waiting or running:
        if waiting and steps % (steps_apart + 1) == 0:
            assert model.admit(waiting[0])
            running.insert(0, waiting.pop(0))
        for slot, more in (model.step(running) if running else {}).items():
            events[slot] += more
            if more and isinstance(more[-1], Done):
                running.remove(slot)
                model.release(slot)
        running, steps = running[1:] + running[:1], steps + 1
    return list(events.values())


def run(model, samples: np.ndarray, **settings) -> list[Event]:
    return run_together(model, [task(samples, **settings)])[0]


def text_of(events: Sequence[Event]) -> str:
    return "".join(segment.text for segment in events[-2].segments)


def tokens_of(events: Sequence[Event]) -> list[int]:
    return [token for segment in events[-2].segments for token in segment.tokens]


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def stock_tokens(model, extractor, samples: np.ndarray, **settings) -> list[int]:
    features = extractor(from_pcm16(to_pcm16(samples)), sampling_rate=16000, return_tensors="pt").input_features
    return model.generate(features, **settings)[0].tolist()
