"""What a CUDA graph needs of each stage, checked without one; and, with a GPU, the graphs themselves."""

import pytest
import torch

from gateway.models.qwen3_omni.runner import Qwen3OmniRunner
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models.chat_runs import run
from tests.models.qwen3_omni.runs import assert_same, load_tiny, sound, spoken
from tests.models.test_smolvlm import image


def busy_batch(model, tenant=""):
    tasks = [spoken(sound(0.5 + n / 2, n), max_tokens=2 + n, seed=n) for n in range(2)]
    return run(model, [*tasks, spoken(image(0), max_tokens=2)], tenant=tenant)


def test_each_stage_does_the_same_work_at_the_same_addresses_whatever_its_rows_hold(monkeypatch):
    model = load_tiny(max_jobs=4, context_tokens=128)
    expected = busy_batch(model, "uncaptured")
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    for padded, plain in zip(busy_batch(model), expected, strict=True):
        assert_same(padded, plain)
    # The audio encoder, the thinker, the talker, the predictor and the vocoder.
    assert_capturable(traces, stages=5)


@pytest.mark.gpu
def test_captured_equals_uncaptured(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    captured = busy_batch(load_tiny("cuda", precision="float32", max_jobs=4))
    monkeypatch.setattr(Qwen3OmniRunner, "warm_up", lambda model, capture: None)
    for actual, expected in zip(captured, busy_batch(load_tiny("cuda", precision="float32", max_jobs=4)), strict=True):
        assert_same(actual, expected, tolerance=4)
