"""Runs a Triton kernel on a GPU once it has given the plain path's result, and the plain path everywhere else."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gateway.engine.fallbacks import FALLBACKS, fall_back

# As a share of the largest value. It allows for 16-bit sums taken in another order; a real fault is far larger.
_TOLERANCE = 0.04


class MismatchError(Exception):
    pass


def compare(actual: Tensor, expected: Tensor) -> None:
    if expected.is_meta:
        return
    error = (actual.float() - expected.float()).abs().max().item()
    allowed = _TOLERANCE * expected.abs().max().item() if expected.is_floating_point() else 0
    if not error <= allowed:
        raise MismatchError(f"its result is off by {error:.3g}, where rounding explains {allowed:.3g}")


def random_like(like: Tensor, *shape: int) -> Tensor:
    """Seeded, and standard normal."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(len(shape))).to(like.device, like.dtype)


def runs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


class CheckedKernel:
    def __init__(
        self, name: str, module: str, plain: Callable[..., Tensor], example: Callable[..., Sequence[Any]]
    ) -> None:
        """`module` has a function with the name and arguments of `plain`. It is imported late, since it needs Triton.

        `example` turns a call's arguments, which at start-up may be zeros, into others that would show a fault.
        """
        self.name = name
        self._module, self._plain, self._example = module, plain, example
        self._checked: set[Hashable] = set()

    @property
    def has_failed(self) -> bool:
        return self.name in FALLBACKS

    def __call__(self, variant: Hashable, *arguments: Any) -> Tensor:
        """`variant` is what the kernel is compiled for, such as sizes and types. Each is checked at its first call."""
        if runs_kernels(arguments[0]) and not self.has_failed:
            try:
                return self._kernel(variant, arguments)(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fall_back(self.name, error)
        return self._plain(*arguments)

    def _kernel(self, variant: Hashable, arguments: Sequence[Any]) -> Callable[..., Tensor]:
        kernel: Callable[..., Tensor] = getattr(importlib.import_module(self._module), self._plain.__name__)
        if variant not in self._checked:
            example = self._example(*arguments)
            compare(kernel(*example), self._plain(*example))
            self._checked.add(variant)
        return kernel
