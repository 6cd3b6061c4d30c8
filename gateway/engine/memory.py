"""How much memory a device has left, so that a model which will not fit fails at its start and not in a request."""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn

from gateway.errors import SetupError

_CGROUP = Path("/sys/fs/cgroup")


def trim_heap() -> None:
    """Converting weights leaves holes in the heap, which glibc would hold on to."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    # A container sees all of its host's memory. Without a limit, the file is missing or says "max".
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return free


def require_memory(device: torch.device, needed_bytes: int, subject: str, advice: str) -> None:
    if needed_bytes > (free := free_bytes(device)):
        raise SetupError(
            f"{subject} needs {needed_bytes / 1e9:,.2f} GB, and {device} has {free / 1e9:,.2f} GB free. {advice}"
        )


def weight_bytes(network: nn.Module, dtype: torch.dtype) -> int:
    """What a network, which may still be empty, takes once it is loaded in `dtype`."""
    return sum(parameter.numel() for parameter in network.parameters()) * dtype.itemsize


@dataclass(frozen=True)
class MemoryNeeds:
    """What a model takes on its device. A family states it from its configuration, before any weight is read."""

    weight_bytes: int
    least_state_bytes: int
    """All else that it needs for one stream of the greatest length: caches, graphs and a step's activations."""
    stream_bytes: int
    """What each further stream adds."""
    most_streams: int
    """The most that the device is fast enough for."""
    fixed_streams: int | None = None
    """The setting `max_jobs`."""
    advice: str = "Use a lower precision or another device."
    """Which settings make the least need smaller."""

    def total_bytes(self, streams: int) -> int:
        return self.weight_bytes + self.least_state_bytes + (streams - 1) * self.stream_bytes


def plan_streams(name: str, needs: MemoryNeeds, device: torch.device, share: float = 0.5) -> int:
    """How many streams the model holds, in `share` of the memory that one would leave free. Fails if it has no room."""
    spare_bytes = free_bytes(device) - needs.total_bytes(1)
    affordable = 1 + int(share * max(0, spare_bytes) / max(1, needs.stream_bytes))
    streams = needs.fixed_streams or min(needs.most_streams, affordable)
    advice = needs.advice if spare_bytes < 0 else f"Each job takes {needs.stream_bytes / 1e9:.2f} GB. Lower max_jobs."
    require_memory(device, needs.total_bytes(streams), f"{name} with max_jobs = {streams}", advice)
    return streams
