"""Fused functions, traced by torch.compile as on a GPU. The traces then run as they are, since no card is here."""

import re
from pathlib import Path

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


@pytest.fixture(scope="module")
def examples():
    """The arguments of one call of each fused function, which the first test gathers."""
    return {}


@pytest.mark.parametrize("name", TASKS)
def test_each_is_one_whole_graph_and_none_is_compiled_after_the_start(name, monkeypatch, examples):
    def traced(function):
        def call(*arguments):
            compiled.append(function)
            examples.setdefault(function, arguments)
            return torch.compile(function, fullgraph=True, backend="eager")(*arguments)

        return call

    compiled = []
    monkeypatch.setattr(fusion, "_compiled", traced)
    monkeypatch.setattr("gateway.engine.sampler._ranking_on", lambda device: "shortlist")
    model = load(name, "cpu")
    assert swiglu.__wrapped__ in compiled and not FALLBACKS
    compiled.clear()
    assert first_events(model, TASKS[name]()) and not compiled


def test_every_fused_function_compiles_for_each_generation_of_card(examples, tmp_path):
    pytest.importorskip("triton")
    from tests.engine.inductor import compile_for_cards, generated_code

    if not examples:
        pytest.skip("needs the test before it")
    written = "".join(file.read_text() for file in Path(fusion.__file__).parents[1].rglob("*.py"))
    assert sorted(each.__name__ for each in examples) == sorted(re.findall(r"@fused\ndef (\w+)", written))
    for function, arguments in examples.items():
        cubins = list(compile_for_cards(generated_code(function, arguments), (75, 89, 90), tmp_path))
        assert cubins and all(cubins), function


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler.")


def wrong_above_one_row(values):
    return swiglu.__wrapped__(values[:1]).expand(len(values), -1)


@pytest.mark.parametrize(("faulty", "cause"), [(no_compiler, "C compiler"), (wrong_above_one_row, "off by")])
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
