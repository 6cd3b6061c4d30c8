"""Each way in which a fast path can fail, injected. A CPU poses as a GPU, with plain functions for its kernels."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from gateway.engine import attention, experts, graphs, kernels, quantization
from gateway.engine.fallbacks import FALLBACKS
from gateway.engine.graphs import CUDAGraphRunner
from gateway.errors import SetupError
from tests.models.chat_runs import answer, ask
from tests.models.qwen3_omni.runs import load_tiny as load_omni
from tests.models.test_causal_lm import ENDLESS, STORY, load

KERNELS = [attention.PAGED_ATTENTION, experts.EXPERTS, quantization.PRODUCT]
TASK = ask(STORY, max_tokens=5, logit_bias=ENDLESS, top_logprobs=0)


@pytest.fixture(autouse=True)
def fallbacks_are_expected(no_fast_path_gives_way):
    yield
    FALLBACKS.clear()


def pose_as_gpu(monkeypatch, broken=None, fault=None):
    for module in (kernels, attention):
        monkeypatch.setattr(module, "runs_kernels", lambda tensor: True)
    for kernel in KERNELS:
        function = fault(kernel._plain) if kernel is broken else kernel._plain
        module = function and SimpleNamespace(candidates=lambda *_, only=function: {"Triton": only})
        monkeypatch.setitem(sys.modules, kernel._module, module)
        monkeypatch.setattr(kernel, "_chosen", {})


def fails_to_compile(plain):
    def kernel(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")

    return kernel


FAULTS = {
    "ModuleNotFoundError": lambda plain: None,
    "RuntimeError: Failed to find C compiler": fails_to_compile,
    "MismatchError: its result is off by": lambda plain: lambda *arguments: 1.2 * plain(*arguments),
    "off by nan": lambda plain: lambda *arguments: plain(*arguments) * torch.nan,
}


def model_with(kernel):
    if kernel is experts.EXPERTS:
        return load_omni(max_jobs=2, context_tokens=256)
    with patch("gateway.runners.chat.options._INT8_TYPES", ()):  # As for a GPU, and not for the CPU's own kernels.
        return load(random_weights="tiny", precision="int4", max_jobs=2, context_tokens=256)


@pytest.fixture(scope="module", params=KERNELS, ids=lambda kernel: kernel.name)
def case(request):
    model = model_with(request.param)
    return request.param, model, answer(model, TASK)


@pytest.mark.parametrize("cause", FAULTS)
def test_a_kernel_that_fails_gives_way_with_one_line_and_the_same_reply(case, cause, monkeypatch, caplog):
    kernel, model, expected = case
    pose_as_gpu(monkeypatch, kernel, FAULTS[cause])
    assert answer(model, TASK, tenant=cause).logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    (line,) = caplog.messages
    assert kernel.name in line and cause in line and "\n" not in line
    assert {kernel.name} == FALLBACKS


def test_a_sound_kernel_is_kept_and_checked_once_for_each_variant(case, monkeypatch):
    kernel, model, _ = case
    pose_as_gpu(monkeypatch)
    checks, compare = [], kernels.compare
    monkeypatch.setattr(kernels, "compare", lambda *results: checks.append(results) or compare(*results))
    answer(model, TASK, "first")
    count = len(checks)
    answer(model, ask(STORY * 2, max_tokens=2), "second")
    assert not FALLBACKS and kernel._chosen and len(checks) == count
    assert all(expected.std() > 0.01 for _, expected in checks)


def test_without_the_attention_kernel_the_layers_are_not_captured(monkeypatch):
    model = model_with(attention.PAGED_ATTENTION)
    pose_as_gpu(monkeypatch, attention.PAGED_ATTENTION, fails_to_compile)
    model.warm_up(capture=True)
    assert {"the attention kernel", "the graph of PagedDecoder._decode"} == FALLBACKS


def test_without_the_experts_kernel_nothing_that_waits_for_the_host_is_captured(monkeypatch):
    model = model_with(experts.EXPERTS)
    pose_as_gpu(monkeypatch, experts.EXPERTS, fails_to_compile)
    monkeypatch.setattr(graphs, "runs_kernels", lambda tensor: True)
    monkeypatch.setenv("GATEWAY_DISABLE", "fusion")
    model.network.capture(model._example())
    assert {"the experts' kernel", "the graph of PagedDecoder._decode"} == FALLBACKS


def test_the_fastest_right_kernel_serves_each_size_and_the_choice_is_remembered(monkeypatch, tmp_path):
    def candidate(name, gain=1):
        return lambda *given: served.append(name) or gain * quantization.multiply(*given)

    def time_ms(kernel, examples):
        return 2 if kernel is offered["steady"] else len(examples[0][0]) / 10

    served, offered = [], {"wrong": candidate("wrong", 2), "steady": candidate("steady"), "narrow": candidate("narrow")}
    weight = quantization.quantize(torch.randn(8, 64), quantization.INT4)
    monkeypatch.setenv("GATEWAY_CACHE_DIR", str(tmp_path))
    for timer in (time_ms, None):
        pose_as_gpu(monkeypatch)
        monkeypatch.setattr(sys.modules[quantization.PRODUCT._module], "candidates", lambda *_: offered)
        monkeypatch.setattr(kernels, "time_ms", timer)
        for rows in (1, 1, 200):
            weight.multiply(torch.ones(rows, 64))
        assert served[-2:] == ["narrow", "steady"]
    assert {"wrong in the quantised product's kernel"} == FALLBACKS


def test_a_fault_that_takes_the_gpu_with_it_names_the_path_and_the_setting_that_avoids_it(monkeypatch):
    def faulted():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    model = model_with(quantization.PRODUCT)
    pose_as_gpu(monkeypatch, quantization.PRODUCT, lambda plain: lambda *_: faulted())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", faulted)
    with pytest.raises(SetupError, match=r"faulted in the quantised product's kernel.*GATEWAY_DISABLE=kernels\.$"):
        model.warm_up(capture=True)
    monkeypatch.setenv("GATEWAY_DISABLE", "Kernels, graphs")
    model.warm_up(capture=True)
    assert answer(model, TASK).end and not FALLBACKS
    monkeypatch.setenv("GATEWAY_DISABLE", "graph")
    with pytest.raises(SetupError, match="names 'graph'"):
        model.warm_up(capture=True)


def test_a_graph_that_is_wrong_only_for_a_large_batch_is_given_up(monkeypatch):
    def wrong_when_large(runner):
        runner._run = lambda rows: runner.function(runner._buffers[0][:rows]) + (rows > 1)

    monkeypatch.setattr(graphs, "runs_kernels", lambda tensor: True)
    monkeypatch.setattr(CUDAGraphRunner, "_record", wrong_when_large)
    (stage := CUDAGraphRunner(torch.sin)).capture(torch.zeros(8, 4))
    assert not stage.is_captured


def old_driver(runner):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nFor debugging consider...")


def stale_graph(runner):
    """As if the graph had frozen its inputs' values."""
    frozen = SimpleNamespace(replay=lambda: None), runner._run(1)
    runner._graphs = dict.fromkeys(runner._buckets, frozen)


@pytest.mark.parametrize(("fault", "cause"), [(old_driver, "not permitted"), (stale_graph, "off by")])
def test_a_stage_whose_capture_fails_or_differs_runs_uncaptured(fault, cause, monkeypatch, caplog):
    model = load(random_weights="tiny", precision="float32", max_jobs=2, context_tokens=256)
    task = ask(STORY, max_tokens=5, temperature=1, logit_bias=ENDLESS)
    expected = answer(model, task)
    monkeypatch.setattr(CUDAGraphRunner, "_record", fault)
    model.warm_up(capture=True)
    assert answer(model, task, "again").ids == expected.ids
    assert {"the graph of PagedDecoder._decode", "the graph of choose"} == FALLBACKS
    assert all(cause in line and "\n" not in line for line in caplog.messages)
