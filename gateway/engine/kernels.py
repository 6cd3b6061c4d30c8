"""Runs the fastest kernel that has given the plain path's result on this GPU, and the plain path everywhere else."""

import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from gateway.engine.cache import cached
from gateway.engine.fallbacks import FALLBACKS, fall_back, is_enabled

Kernel = Callable[..., Tensor]

# As a share of the largest value. It allows for 16-bit sums taken in another order; a real fault is far larger.
_TOLERANCE = 0.04


class MismatchError(Exception):
    """A fast path's result differs from the plain path's."""


def compare(actual: Tensor, expected: Tensor) -> None:
    """Raises `MismatchError` if the two differ by more than rounding explains."""
    if expected.is_meta:
        return
    error = (actual.float() - expected.float()).abs().max().item()
    allowed = _TOLERANCE * expected.abs().max().item() if expected.is_floating_point() else 0
    if not error <= allowed:
        raise MismatchError(f"its result is off by {error:.3g}, where rounding explains {allowed:.3g}")


def random_like(like: Tensor, *shape: int) -> Tensor:
    """A seeded, standard normal tensor of that shape, with the device and type of `like`."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(len(shape))).to(like.device, like.dtype)


def runs_kernels(tensor: Tensor) -> bool:
    """Whether the tensor is on a device that runs the Triton kernels."""
    return tensor.is_cuda


def has_tensor_cores(tensor: Tensor) -> bool:
    """Whether Triton can use tensor cores on this device. On a T4 it cannot, and its products spill their registers."""
    return not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def time_ms(kernel: Kernel, examples: list[Sequence[Any]]) -> float:
    """The device's time for all of `examples`, each with a cold cache, as a layer's weights are in a step."""
    from triton.testing import do_bench

    return sum(do_bench(partial(kernel, *each), warmup=1, rep=5, return_mode="median") for each in examples)


class CheckedKernel:
    """One operation, run by the fastest GPU kernel that matches its plain path.

    Calls fall into size classes, such as few rows or many, and each class has its own best kernel.
    """

    def __init__(
        self, name: str, module: str, plain: Kernel, examples: Callable[..., Iterable[tuple[str, Sequence[Any]]]]
    ) -> None:
        """`module` is imported late, since it needs Triton. Its `candidates(*arguments)` names the kernels that apply.

        `examples` turns a call's arguments, which at start-up may be zeros, into others that would show a fault, each
        with its size class. They cover every form in which a kernel is compiled, so that none compiles while serving.
        """
        self.name = name
        self._module, self._plain, self._examples = module, plain, examples
        self._chosen: dict[Hashable, dict[str, Kernel]] = {}

    @property
    def is_usable(self) -> bool:
        return self.name not in FALLBACKS and is_enabled("kernels")

    def __call__(self, variant: Hashable, size_class: str, *arguments: Any) -> Tensor:
        """Runs the chosen kernel, or the plain path if there is none or it fails.

        `variant` is the sizes and types that do not change from step to step. Each is checked at its first call.
        """
        if runs_kernels(arguments[0]) and self.is_usable:
            try:
                if variant not in self._chosen:
                    self._chosen[variant] = self._choose(variant, arguments)
                return self._chosen[variant][size_class](*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fall_back("kernels", self.name, error)
        return self._plain(*arguments)

    def _choose(self, variant: Hashable, arguments: Sequence[Any]) -> dict[str, Kernel]:
        """The best kernel for each size class."""
        by_class: dict[str, list[Sequence[Any]]] = {}
        for size_class, example in self._examples(*arguments):
            by_class.setdefault(size_class, []).append(example)
        return {name: self._fastest((variant, name), examples) for name, examples in by_class.items()}

    def _fastest(self, case: Hashable, examples: list[Sequence[Any]]) -> Kernel:
        """The fastest of the kernels that are right on `examples`. Timings are kept on disk."""
        right, first = self._right_candidates(examples), examples[0][0]
        if first.is_meta or len(right) == 1:
            return next(iter(right.values()))
        card = torch.cuda.get_device_name(first.device) if first.is_cuda else ""
        times = cached(
            (self.name, case, card),
            (list(right), version("triton")),
            lambda: {name: time_ms(kernel, examples) for name, kernel in right.items()},
        )
        return right[min(times, key=times.__getitem__)]

    def _right_candidates(self, examples: list[Sequence[Any]]) -> dict[str, Kernel]:
        """The kernels that give the plain path's results. If there is none, raises the first one's error."""
        candidates: Mapping[str, Kernel] = importlib.import_module(self._module).candidates(*examples[0])
        right, errors, expected = {}, {}, [self._plain(*each) for each in examples]
        for name, kernel in candidates.items():
            try:
                for example, result in zip(examples, expected, strict=True):
                    compare(kernel(*example), result)
                right[name] = kernel
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                errors[name] = error
        for name, failure in errors.items():
            if not right:
                raise failure
            fall_back("kernels", f"{name} in {self.name}", failure)
        return right
