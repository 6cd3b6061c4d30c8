"""How the kernels are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from gateway.engine.pages import PAGE_TOKENS

# numba notices a change only in a kernel's own file, so what else the kernels are made of goes into their names.
_VERSION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))), PAGE_TOKENS)


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that has numba compile a function at its first call, and keep the result on disk."""
    options = {"parallel": parallel, "nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles the function, under a name that changes with the kernels' version so that no stale cache is used."""
        function.__qualname__ += f"_{_VERSION:x}"
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # There is no folder that it may write to.
            return njit(**options)(function)

    return compiled
