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

from gateway.engine.fallbacks import FALLBACKS, fall_back
from gateway.engine.kernels import compare

Function = TypeVar("Function", bound=Callable[..., Any])

# One function serves every width of every model in the process.
_MAX_COMPILATIONS = 64

_is_fusing = ContextVar("is_fusing", default=False)
_checked: set[Hashable] = set()


@contextmanager
def fusing(is_on: bool) -> Iterator[None]:
    token = _is_fusing.set(is_on)
    try:
        yield
    finally:
        _is_fusing.reset(token)


def fused(function: Function) -> Function:
    """For a function that changes none of its arguments, and returns a tensor or a tuple of them."""
    name = f"the fusion of {function.__name__.lstrip('_')}"

    @wraps(function)
    def run(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_fusing.get() and name not in FALLBACKS:
            try:
                return run_compiled(function, arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fall_back(name, error)
        return function(*arguments)

    return cast(Function, run)


def run_compiled(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The first result for each set of shapes is compared with the plain one."""
    with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS, specialize_float=True):
        result = _compiled(function)(*arguments)
    variant = function, *((each.shape, each.dtype) for each in arguments if isinstance(each, Tensor))
    if variant not in _checked:
        with fusing(False):
            expected = function(*arguments)
        for pair in [(result, expected)] if isinstance(result, Tensor) else zip(result, expected, strict=True):
            compare(*pair)
        _checked.add(variant)
    return result


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
