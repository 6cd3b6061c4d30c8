"""Counts the kernels that a GPU would launch in one step of each large family, at full size. It needs no GPU.

    python -m benchmarks.launches [FAMILY ...]

The steps run on torch's meta device. Each operation that writes memory counts as one kernel, and so does each Triton
launch. A fused function counts as many as torch.compile's Triton scheduler makes of it for the step's shapes.
"""

import importlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import JITFunction

from gateway.broker.messages import Audio, Converse, Speak, Token
from gateway.config.catalogue import CATALOGUE
from gateway.engine.graphs import CUDAGraphRunner
from gateway.runners.base import ModelSpec
from tests.engine.inductor import generated_code
from tests.engine.stand_in import stand_in_gpu
from tests.models.chat_runs import ask
from tests.models.personaplex.runs import noise
from tests.models.qwen3_omni.runs import spoken

SENTENCE = "The harbour was quiet when the first boats came in that morning."
SAMPLED = {"max_tokens": 100, "temperature": 1, "top_p": 0.9}
TASKS = {
    "smollm2": ask(SENTENCE, **SAMPLED),
    "minicpm-v": ask(SENTENCE, **SAMPLED),
    "qwen3-omni": spoken(SENTENCE, **SAMPLED),
    "moss-voicegen": Speak(SENTENCE, "alloy"),
    "vibevoice": Speak(SENTENCE, "john"),
    "personaplex": Converse("Be brief.", "NATF0"),
}
# MOSS's codec runs once in this many steps.
STEPS = 8


class LaunchCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = Counter[str]()
        self.fused_calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        is_view = _storages(result) <= _storages((args, kwargs)) and not operation._schema.is_mutable
        if _storages(result) and not is_view and "empty" not in name:
            self.launches[name] += 1
        return result

    def launch_triton(self, *_: Any, **__: Any) -> None:
        self.launches["triton"] += 1

    def call_fused(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        from gateway.engine.fusion import fusing

        self.fused_calls.append((function, arguments))
        before = self.launches.copy()
        with fusing(False):
            result = function(*arguments)
        self.launches = before
        return result


def _storages(values: Any) -> set[int]:
    return {each.untyped_storage()._cdata for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_meta}


@contextmanager
def fast_paths(counter: LaunchCounter) -> Iterator[None]:
    """The meta device takes a GPU's paths, and nothing is compiled."""
    from gateway.engine.fusion import fusing

    with ExitStack() as stack:
        for module in ("kernels", "attention", "decoder"):
            stack.enter_context(patch(f"gateway.engine.{module}.runs_kernels", lambda tensor: tensor.is_meta))
        stack.enter_context(patch.object(JITFunction, "run", counter.launch_triton))
        stack.enter_context(patch("gateway.engine.fusion.run_compiled", counter.call_fused))
        stack.enter_context(patch.object(CUDAGraphRunner, "_run", fusing(True)(CUDAGraphRunner._run)))
        yield


def count_steps(name: str) -> LaunchCounter:
    """The steps of one job, once it is under way."""
    counter, family = LaunchCounter(), importlib.import_module(f"gateway.models.{CATALOGUE[name].family}")
    with stand_in_gpu(), fast_paths(counter), patch("gateway.engine.memory.free_bytes", lambda _: 85 * 10**9):
        model = family.load(ModelSpec(name, CATALOGUE[name].source, "meta", "full", {"max_jobs": 2}))
        model.warm_up(capture=True)
        job, wanted, made = model.prepare(TASKS[name], ""), Audio if model.info.voices else Token, 0
        model.admit(job)
        if model.info.task == "duplex":
            model.feed(job, noise(1, 2 * STEPS))
        while made < 2:
            made += any(isinstance(event, wanted) for event in model.step([job]).get(job, []))
        counter.launches.clear()
        counter.fused_calls.clear()
        with counter:
            for _ in range(STEPS):
                model.step([job])
    return counter


_kernels: dict[str, int] = {}


def compiled_kernels(function: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    key = repr([function, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in arguments)])
    if key not in _kernels:
        calls = generated_code(function, arguments).partition("def call(")[2]
        _kernels[key] = len(re.findall(r"^ *[^#\n]*(\.run\(|extern_kernels\.|torch\.ops\.aten\.)", calls, re.MULTILINE))
    return _kernels[key]


def main() -> None:
    print("| Family | Kernels in a step | Of which matrix products | The most frequent |\n|---|---|---|---|")
    for name in sys.argv[1:] or TASKS:
        counter = count_steps(name)
        launches = counter.launches
        for function, arguments in counter.fused_calls:
            launches[function.__name__] += compiled_kernels(function, arguments)
        products = sum(launches[each] for each in ("linear", "matmul", "addmm_", "conv2d"))
        frequent = ", ".join(f"{kind} {count / STEPS:.0f}" for kind, count in launches.most_common(12))
        print(f"| {name} | {launches.total() / STEPS:.0f} | {products / STEPS:.0f} | {frequent} |", flush=True)


if __name__ == "__main__":
    main()
