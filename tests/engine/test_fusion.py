"""Fused functions, traced by torch.compile as on a GPU. The traces then run as they are, since no card is here."""

import pytest
import torch

from gateway.engine import fusion, graphs
from gateway.engine.fallbacks import FALLBACKS
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.layers import swiglu
from tests.models.test_devices import TASKS, first_events, load


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    def record(runner):
        for rows in reversed(runner._buckets):
            runner._run(rows)

    monkeypatch.setattr(graphs, "runs_kernels", lambda tensor: True)
    monkeypatch.setattr(CUDAGraphRunner, "_record", record)
    monkeypatch.setattr(fusion, "_checked", set())


@pytest.mark.parametrize("name", TASKS)
def test_each_is_one_whole_graph_and_none_is_compiled_after_the_start(name, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        fusion, "_compiled", lambda each: compiled.append(each) or torch.compile(each, fullgraph=True, backend="eager")
    )
    model = load(name, "cpu")
    assert swiglu.__wrapped__ in compiled and not FALLBACKS
    compiled.clear()
    assert first_events(model, TASKS[name]()) and not compiled


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(("faulty", "cause"), [(no_compiler, "C compiler"), (lambda values: values[:, :4], "off by")])
def test_one_that_fails_or_differs_gives_way_and_its_stage_stays_captured(faulty, cause, monkeypatch, caplog):
    monkeypatch.setattr(fusion, "_compiled", lambda _: faulty)
    stage, values = CUDAGraphRunner(swiglu), torch.linspace(-2, 2, 16).view(2, 8)
    stage.capture(torch.zeros(4, 8))
    failed = FALLBACKS.copy()
    FALLBACKS.clear()
    assert failed == {"the fusion of swiglu"} and stage.is_captured
    assert torch.equal(stage(values), torch.nn.functional.silu(values[:, :4]) * values[:, 4:])
    (line,) = caplog.messages
    assert cause in line
