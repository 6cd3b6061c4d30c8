"""What a CUDA graph needs of each stage, checked without one; and, with a GPU, the graphs themselves."""

import pytest
import torch

from gateway.broker.messages import Speak
from gateway.engine.devices import to_host
from gateway.runners.frame_speech.runner import FrameSpeechRunner
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models.vibevoice.runs import job_of, load_tiny, run


def busy_batch(model):
    tasks = [Speak("word " * (1 + 3 * n), "john", seed=n, guidance_scale=n, steps=3 + 2 * n) for n in range(5)]
    return run(model, *(job_of(model, task, frames=5) for task in tasks), steps_apart=1)


def test_each_stage_does_the_same_work_at_the_same_addresses_whatever_its_rows_hold(monkeypatch):
    model = load_tiny(precision="float32", max_jobs=4)
    expected = busy_batch(model)

    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    assert all(padded.sounds_like(plain) for padded, plain in zip(busy_batch(model), expected, strict=True))
    assert_capturable(traces, stages=5)


def test_a_step_waits_for_the_device_at_most_once(tiny, monkeypatch):
    waits, step = [], FrameSpeechRunner.step

    def counted(tensors):
        waits[-1] += 1
        return to_host(tensors)

    monkeypatch.setattr("gateway.runners.frame_speech.generator.to_host", counted)
    monkeypatch.setattr(FrameSpeechRunner, "step", lambda *arguments: waits.append(0) or step(*arguments))
    busy_batch(tiny)
    assert max(waits) == 1


@pytest.mark.gpu
def test_captured_equals_uncaptured(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    captured = busy_batch(load_tiny("cuda", precision="float32", max_jobs=4))
    monkeypatch.setattr(FrameSpeechRunner, "warm_up", lambda model, capture: None)
    uncaptured = busy_batch(load_tiny("cuda", precision="float32", max_jobs=4))
    assert all(one.sounds_like(other, tolerance=4) for one, other in zip(captured, uncaptured, strict=True))
