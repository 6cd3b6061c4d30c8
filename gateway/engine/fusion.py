"""Has torch.compile turn a run of small operations into one or two kernels, inside captured stages.

Anywhere else the operations run as they are written. Calling compiled code costs the host about as much as it saves,
and a new shape would stall every listener while it compiles.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gateway.engine.fallbacks import FALLBACKS, fall_back, is_enabled
from gateway.engine.kernels import compare

Function = TypeVar("Function", bound=Callable[..., Any])

# One function serves every width of every model in the process.
_MAX_COMPILATIONS = 64

_is_fusing = ContextVar("is_fusing", default=False)
_checked: set[Hashable] = set()


@contextmanager
def fusing(is_on: bool) -> Iterator[None]:
    """Sets whether `fused` functions run compiled meanwhile."""
    token = _is_fusing.set(is_on)
    try:
        yield
    finally:
        _is_fusing.reset(token)


def is_capturing() -> bool:
    """Whether a stage is being run for a GPU's graph."""
    return _is_fusing.get()


def fused(function: Function) -> Function:
    """Decorates a function to run through torch.compile in captured stages.

    It must change none of its arguments, and return a tensor or a tuple of them.
    """
    name = f"the fusion of {function.__name__.lstrip('_')}"

    @wraps(function)
    def run(*arguments: Any) -> Any:
        """Calls the compiled form while fusing, and the plain one otherwise or once that has failed."""
        if not torch.compiler.is_compiling() and _is_fusing.get() and name not in FALLBACKS and is_enabled("fusion"):
            try:
                return run_compiled(function, arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fall_back("fusion", name, error)
        return function(*arguments)

    return cast(Function, run)


def run_compiled(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls the compiled form of `function`.

    Each set of shapes is first compared with the plain function, on random values, since a capture's are zeros.
    """
    variant = function, *((each.shape, each.dtype) for each in arguments if isinstance(each, Tensor))
    with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS, specialize_float=True):
        if variant not in _checked:
            example = [_randomized(each, seed) for seed, each in enumerate(arguments)]
            result = _compiled(function)(*example)
            with fusing(False):
                expected = function(*example)
            for pair in [(result, expected)] if isinstance(result, Tensor) else zip(result, expected, strict=True):
                compare(*pair)
            _checked.add(variant)
        return _compiled(function)(*arguments)


def _randomized(argument: Any, seed: int) -> Any:
    """A random tensor like `argument`, with the same strides, to check compiled code on.

    Parameters are left as they are.
    """
    if type(argument) is not Tensor or argument.is_meta or not argument.numel():
        return argument
    span = 1 + sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    values = torch.randn(span, device=argument.device, generator=torch.Generator(argument.device).manual_seed(seed))
    if argument.is_floating_point():
        values = values.abs_().add_(0.1)  # Some are weights or temperatures.
    elif argument.dtype == torch.int64 and not argument.any():
        values = values > 0  # Some are indexes.
    else:
        return argument
    return values.to(argument.dtype).as_strided(argument.shape, argument.stride())


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
