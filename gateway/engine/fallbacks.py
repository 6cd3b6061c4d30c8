"""Which of a GPU's fast paths are in use: those that are not turned off, and have not failed in this process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from gateway.errors import SetupError

FastPath = Literal["kernels", "fusion", "graphs"]
SETTING = "GATEWAY_DISABLE"

FALLBACKS: set[str] = set()
"""The names of those that have failed, for the log and the worker's metrics."""

logger = logging.getLogger(__name__)

_are_all_off = ContextVar("are_all_off", default=False)


class DeviceFaultError(SetupError):
    """A fast path has left the GPU unusable for this process, so that no plain path can take over."""


def disabled_paths() -> set[str]:
    """The fast paths that the environment turns off."""
    names = set(os.environ.get(SETTING, "").lower().replace(",", " ").split())
    if unknown := names - set(get_args(FastPath)):
        raise SetupError(f"{SETTING} names {min(unknown)!r}. It may list: {', '.join(get_args(FastPath))}.")
    return names


def is_enabled(kind: FastPath) -> bool:
    return not _are_all_off.get() and (SETTING not in os.environ or kind not in disabled_paths())


@contextmanager
def plain_paths() -> Iterator[None]:
    """Turns every fast path off meanwhile."""
    token = _are_all_off.set(True)
    try:
        yield
    finally:
        _are_all_off.reset(token)


def fall_back(kind: FastPath, name: str, error: Exception) -> None:
    """Records that a fast path failed. Raises if it took the GPU with it."""
    if isinstance(error, DeviceFaultError):
        raise error
    # A compiler's message begins with the source, and ends with the fault.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    reason = f"{type(error).__name__}: {lines[-1 if type(error).__name__ == 'CompilationError' else 0][:300]}"
    if _is_device_lost():
        value = ",".join(sorted({*disabled_paths(), kind}))
        raise DeviceFaultError(f"The GPU faulted in {name} ({reason}). To do without it, set {SETTING}={value}.")
    FALLBACKS.add(name)
    logger.warning("Using the plain, slower path for %s. %s", name, reason)


def _is_device_lost() -> bool:
    """Whether a CUDA error has left the GPU unusable for this process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
