"""Keeps on disk what is slow to make at a start, such as quantised weights, and maps it at the next.

A file is the bytes of each array in turn, a pickle that refers to them, and a footer. It is used only if the same code
made it from the same inputs. Anything here can be deleted at any time. torch is imported only for arrays.
"""

import hashlib
import io
import logging
import mmap
import os
import pickle
import platform
import shutil
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

from gateway.engine.hub import cache_folder

Made = TypeVar("Made")

# The fingerprint, and where the pickle starts.
_FOOTER = struct.Struct("<32sQ")
_ALIGNMENT_BYTES = 64
_SPARE_DISK_BYTES = 2 * 10**9
_UNUSED_S = 30 * 24 * 3600

logger = logging.getLogger(__name__)


def cached(name: object, inputs: object, make: Callable[[], Made]) -> Made:
    """What `make` returns, or returned in an earlier process. Both `name` and `inputs` count by their `repr`.

    Each name has one file, which is made again when `inputs` or the code change.
    """
    if (folder := cache_folder()) is None:
        return make()
    path = folder / f"{_digest(name).hex()[:32]}.converted"
    fingerprint = _digest((inputs, _code_version()))
    try:
        return _read(path, fingerprint)
    except Exception as error:  # A damaged pickle may raise anything.
        logger.debug("%s is not in the cache: %r", name, error)
    made = make()
    try:
        _write(path, fingerprint, made)
    except OSError as error:
        logger.warning("The next start will be as slow as this one, since %s cannot be written: %s", folder, error)
    return made


def file_versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Each file's name, size and times, as `inputs` to `cached`: they change when any of the files does."""
    return [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


@cache
def _code_version() -> bytes:
    """A hash of the code and libraries that make cached files, so that an upgrade makes them again."""
    package = Path(__file__).parents[1]
    files = sorted(file for part in ("engine", "models", "runners") for file in (package / part).rglob("*.py"))
    libraries = [version(name) for name in ("torch", "transformers", "numpy")]
    return _digest(([file.read_bytes() for file in files], libraries, platform.python_version(), __cpu_features__))


def _read(path: Path, fingerprint: bytes) -> Any:
    """Maps a cache file and unpickles it. Raises if it is out of date, or another user's."""
    with path.open("rb") as file:
        # A pickle can run code, so another user's is never opened.
        if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid not in (0, os.getuid()):
            raise PermissionError("another user owns it")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    found, start = _FOOTER.unpack(mapped[-_FOOTER.size :])
    if found != fingerprint:
        raise LookupError("it is out of date")
    with suppress(OSError):
        path.touch()
    return _Unpickler(mapped, start).load()


def _write(path: Path, fingerprint: bytes, made: object) -> None:
    """Writes a cache file atomically, and deletes those that have long been unused."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in path.parent.glob("*.converted"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _UNUSED_S:
                other.unlink()
    descriptor, partial = tempfile.mkstemp(".converted", "partial-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            pickled = io.BytesIO()
            _Pickler(pickled, file, shutil.disk_usage(path.parent).free - _SPARE_DISK_BYTES).dump(made)
            file.write(pickled.getvalue() + _FOOTER.pack(fingerprint, file.tell()))
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


class _Pickler(pickle.Pickler):
    """Writes the bytes of arrays and tensors to a file of their own, one at a time."""

    def __init__(self, pickled: IO[bytes], arrays: IO[bytes], room_bytes: int) -> None:
        super().__init__(pickled, pickle.HIGHEST_PROTOCOL)
        self._arrays, self._room_bytes = arrays, room_bytes
        self._written: dict[int, tuple[object, tuple[Any, ...]]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor) and not value.is_meta
        if not (is_tensor or isinstance(value, np.ndarray)) or not value.nbytes:
            return None
        if id(value) not in self._written:
            self._written[id(value)] = value, self._write(value)
        return self._written[id(value)][1]

    def _write(self, value: Any) -> tuple[Any, ...]:
        """Appends an array's bytes to the file, and returns what is needed to map it back."""
        import torch

        # A copy has no gaps, and keeps the order of the axes in memory.
        tensor = torch.as_tensor(value).detach().to("cpu", copy=True)
        self._arrays.write(bytes(-self._arrays.tell() % _ALIGNMENT_BYTES))
        if (start := self._arrays.tell()) + tensor.nbytes > self._room_bytes:
            raise OSError("the disk is nearly full")
        self._arrays.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
        return start, type(value), tensor.dtype, tensor.shape, tensor.stride(), str(value.device)


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` wrote, with the arrays as views of the mapped file."""

    def __init__(self, mapped: mmap.mmap, start: int) -> None:
        super().__init__(io.BytesIO(mapped[start:]))
        self._mapped = mapped
        self._read: dict[int, Any] = {}

    def persistent_load(self, location: tuple[Any, ...]) -> Any:
        import torch

        start, kind, dtype, shape, strides, device = location
        if start not in self._read:
            flat = torch.frombuffer(self._mapped, dtype=dtype, count=shape.numel(), offset=start)
            tensor = flat.as_strided(shape, strides).to(device)
            if kind is torch.nn.Parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            self._read[start] = tensor.numpy() if kind is np.ndarray else tensor
        return self._read[start]
