"""Finds the GPUs that torch can use, or why there is none. torch is imported only where there is an NVIDIA driver."""

import ctypes
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Gpu(NamedTuple):
    name: str
    total_bytes: int


@dataclass(frozen=True)
class GpuSurvey:
    """The GPUs that torch can use on this machine."""

    gpus: list[Gpu] = field(default_factory=list)
    problem: str | None = None
    """Why a GPU that is present cannot be used, and what to do about it."""


def has_nvidia_card() -> bool:
    with suppress(OSError):
        for device in _PCI_DEVICES.iterdir():
            if (device / "vendor").read_text().strip() == _NVIDIA and _DISPLAY_CLASS in (device / "class").read_text()[
                :4
            ]:
                return True
    return False


def driver_cuda_version() -> str | None:
    """The newest CUDA release that the driver supports, or None without a driver."""
    try:
        driver, version = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def survey_gpus(index: int = 0) -> GpuSurvey:
    """Lists the usable GPUs, or says why there is none.

    Runs a kernel on GPU `index`, since a card that is too old for this build of torch fails only then.
    """
    if (driver := driver_cuda_version()) is None:
        problem = "An NVIDIA card is present, but its driver is not. Install it, or give `docker run` --gpus all."
        return GpuSurvey(problem=problem if has_nvidia_card() else None)
    import torch

    if torch.version.cuda is None:
        return GpuSurvey(problem=f"torch {torch.__version__} is built for CPUs only. Install a CUDA build of it.")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
            cards = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
            if index < len(cards):
                torch.ones(1, device=f"cuda:{index}").sum().item()
    except (RuntimeError, AssertionError) as error:
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
            return GpuSurvey(problem=f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides every GPU. Unset it.")
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        return GpuSurvey(
            problem=f"{cause}. torch is built for CUDA {torch.version.cuda}, and the driver supports up to {driver}. "
            "Update the driver, or install a build of torch that suits it and the card."
        )
    return GpuSurvey([Gpu(card.name, card.total_memory) for card in cards])


def survey_gpus_in_subprocess() -> GpuSurvey:
    """`survey_gpus`, for a process that should neither load torch nor hold any of a GPU's memory."""
    if driver_cuda_version() is None:
        return survey_gpus()
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        return other.submit(survey_gpus).result()
