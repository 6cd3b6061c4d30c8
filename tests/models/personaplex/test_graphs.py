"""What a CUDA graph needs of each stage of a tick, checked without one; and, with a GPU, the graphs themselves."""

import pytest

from gateway.broker.messages import Converse
from gateway.runners.duplex import DuplexRunner
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models.personaplex.runs import assert_same, load_tiny, noise, run


def busy_batch(model):
    scripts = [(Converse("word " * 9 * n, f"VARF{n}", n, temperature=n / 3), noise(n, 6)) for n in range(4)]
    return run(model, *scripts)


def test_each_stage_does_the_same_work_at_the_same_addresses_whatever_its_rows_hold(monkeypatch):
    model = load_tiny(max_jobs=4, context_s=20)
    expected = busy_batch(model)

    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    for padded, plain in zip(busy_batch(model), expected, strict=True):
        assert_same(padded, plain)
    assert_capturable(traces, stages=4)


@pytest.mark.gpu
def test_captured_equals_uncaptured(monkeypatch):
    captured = load_tiny("cuda", precision="float32", max_jobs=4)
    monkeypatch.setattr(DuplexRunner, "warm_up", lambda model, capture: None)
    uncaptured = load_tiny("cuda", precision="float32", max_jobs=4)
    for actual, expected in zip(busy_batch(captured), busy_batch(uncaptured), strict=True):
        assert_same(actual, expected, tolerance=4)
