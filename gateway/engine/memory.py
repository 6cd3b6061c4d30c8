"""What models need of a device's memory, what it has, and how that is shared out. Imports torch only for a GPU."""

import ctypes
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from gateway.errors import SetupError

if TYPE_CHECKING:
    import torch

    from gateway.engine.quantization import Rules

MB = 10**6

# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 128 << 20, -2: 64 << 20, -3: 32 << 20}
_CGROUP = Path("/sys/fs/cgroup")
# Of what the least needs leave free. The rest covers errors in the estimates and, on a CPU, other programs.
_GPU_SHARE, _CPU_SHARE = 0.9, 0.5


class KVCacheNeeds(NamedTuple):
    """A cache that all of a model's streams share, and whose size is the setting `kv_cache_mb`."""

    least_bytes: int
    most_bytes: int
    overhead: float = 0
    """What else grows with it, for each of its bytes."""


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
    kv_cache: KVCacheNeeds | None = None
    """Counted apart from `least_state_bytes`."""
    least_streams: int = 1

    def allocation(self, share: float) -> "Allocation":
        """The model's allocation, from the least that works, at a `share` of 0, to the most that it can use, at 1."""
        streams = self.fixed_streams or self.least_streams + int(share * (self.most_streams - self.least_streams))
        least, most, overhead = self.kv_cache or KVCacheNeeds(0, 0)
        kv_bytes = least + int(share * (most - least))
        state_bytes = self.least_state_bytes + (streams - 1) * self.stream_bytes + int(kv_bytes * (1 + overhead))
        return Allocation(streams, kv_bytes, self.weight_bytes, state_bytes)


class Allocation(NamedTuple):
    """What a model is granted: how many streams it may run, and the memory for them."""

    streams: int
    kv_cache_bytes: int
    weight_bytes: int
    state_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes


def least_bytes(needs: Mapping[str, MemoryNeeds]) -> int:
    return sum(each.allocation(0).total_bytes for each in needs.values())


def share_memory(needs: Mapping[str, MemoryNeeds], free: int, device: "str | torch.device") -> dict[str, Allocation]:
    """Divides a device's free memory among models.

    Each model gets its least. The rest goes to them in equal parts, and what one cannot use goes to the others.
    """
    spare = max(0, free - least_bytes(needs)) * (_CPU_SHARE if str(device) == "cpu" else _GPU_SHARE)
    wanted = {name: each.allocation(1).total_bytes - each.allocation(0).total_bytes for name, each in needs.items()}
    shares: dict[str, float] = {}
    for name in sorted(needs, key=wanted.__getitem__):
        granted = min(wanted[name], spare / (len(needs) - len(shares)))
        shares[name] = granted / wanted[name] if wanted[name] else 1
        spare -= granted
    return {name: each.allocation(shares[name]) for name, each in needs.items()}


def allocate(name: str, needs: MemoryNeeds, device: "str | torch.device") -> Allocation:
    """The allocation for one model that is about to load.

    Raises if it does not fit. In a worker, its settings already hold its part of the device's plan.
    """
    free, least = free_bytes(device), needs.allocation(0)
    if least.total_bytes > free:
        raise SetupError(
            f"{name} with max_jobs = {least.streams} needs {least.total_bytes / 1e9:,.2f} GB, and {device} has "
            f"{free / 1e9:,.2f} GB free."
        )
    return share_memory({name: needs}, free, device)[name]


def plan_streams(name: str, needs: MemoryNeeds, device: "str | torch.device") -> int:
    """How many streams of the model fit in the device's memory."""
    return allocate(name, needs, device).streams


def weight_bytes(network: "torch.nn.Module", dtype: "torch.dtype", rules: "Rules | None" = None) -> int:
    """What a network, which may still be empty, takes once it is loaded in `dtype` and quantised by `rules`."""
    from gateway.engine.quantization import choose_schemes

    sizes = {name: scheme.bytes_per_weight for name, scheme in choose_schemes(network, rules or {}).items()}
    return int(sum(weight.numel() * sizes.get(name, dtype.itemsize) for name, weight in network.named_parameters()))


def free_bytes(device: "str | torch.device") -> int:
    """The free memory of a GPU, or of the host within its cgroup's limit."""
    if str(device).startswith("cuda"):
        import torch

        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    # A container sees all of its host's memory. Without a limit, the file is missing or says "max".
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return free


def keep_freed_memory() -> None:
    """Has malloc keep freed memory for reuse.

    glibc would give each large activation back to the kernel. Faulting it in again slows an encoder by a tenth.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):
            for parameter, size_bytes in _MALLOC_SETTINGS.items():
                ctypes.CDLL(None).mallopt(parameter, size_bytes)


def trim_heap() -> None:
    """Gives the heap's free memory back to the system.

    Converting weights leaves holes in the heap, which glibc would hold on to.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
