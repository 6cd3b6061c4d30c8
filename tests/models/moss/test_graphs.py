"""What a CUDA graph needs of each stage, checked without one; and, with a GPU, the graphs themselves."""

import pytest

from gateway.runners.frame_speech.runner import FrameSpeechRunner
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models.moss.runs import assert_same_audio, load_tiny, prepare, run, samples


def busy_batch(model):
    jobs = [prepare(model, "Hello there. " * (1 + 3 * seed), seed=seed) for seed in range(3)]
    return list(map(samples, run(model, jobs, steps_apart=3)))


def test_each_stage_does_the_same_work_at_the_same_addresses_whatever_its_rows_hold(monkeypatch):
    model = load_tiny(precision="float32")
    expected = busy_batch(model)
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    for padded, plain in zip(busy_batch(model), expected, strict=True):
        assert_same_audio(padded, plain)
    # The layers, the draw, and the codec for short and for long chunks.
    assert_capturable(traces, stages=4)


@pytest.mark.gpu
def test_captured_equals_uncaptured(monkeypatch):
    captured = busy_batch(load_tiny("cuda", precision="float32"))
    monkeypatch.setattr(FrameSpeechRunner, "warm_up", lambda model, capture: None)
    for actual, expected in zip(captured, busy_batch(load_tiny("cuda", precision="float32")), strict=True):
        assert_same_audio(actual, expected, tolerance=4)
