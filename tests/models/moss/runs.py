"""Loads small MOSS models and drives them as a worker does."""

import numpy as np

from gateway.broker.messages import Audio, Speak
from gateway.models import moss
from gateway.runners.base import ModelSpec


def load_tiny(device="cpu", **options):
    return moss.load(ModelSpec("moss", "", device, "tiny", {"max_jobs": 4, **options}))


def prepare(model, text="Hello.", voice="alloy", **fields):
    return model.prepare(Speak(text, voice, **fields), "")


def run(model, jobs, *, steps_apart=0):
    """Each job's events. They arrive in order, and wait while there is no room."""
    events = {job: [] for job in jobs}
    waiting, running = list(jobs), []
    for step in range(2000):
        while waiting and step >= steps_apart * jobs.index(waiting[0]) and model.admit(waiting[0]):
            running.append(waiting.pop(0))
        for job, made in model.step(running).items() if running else ():
            events[job] += made
            if made and not isinstance(made[-1], Audio):
                running.remove(job)
                model.release(job)
        if not waiting and not running:
            return list(events.values())
    raise AssertionError("The jobs never ended.")


def samples(events):
    return np.frombuffer(b"".join(event.pcm for event in events if isinstance(event, Audio)), "<i2").astype(int)


def assert_same_audio(actual, expected, tolerance=1):
    """The shape of a batch changes rounding, by at most the last bit of a sample."""
    assert np.std(expected) > 300
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
