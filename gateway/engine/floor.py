"""The memory floor of a step: the time that a device takes just to read the weights and state that the step needs."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gateway.engine.fallbacks import plain_paths

# These read, or write, only a part of their first argument.
_GATHERS = ("index", "index_select", "embedding", "embedding_bag", "_embedding_bag", "gather")
_SCATTERS = ("index_copy_", "index_put_", "copy_", "scatter_")


def bytes_read(step: Callable[[], object]) -> int:
    """How many bytes of weights and state a step reads.

    Takes one step on the plain paths. What it reads twice, such as a diffusion head's weights, counts once.
    """
    with plain_paths(), _Reads() as reads:
        step()
    return sum(reads.sizes.values())


def bytes_per_s(device: str | torch.device) -> float:
    """The device's memory bandwidth, from a copy far larger than any cache. Bytes read and bytes written both count."""
    (source, target), times = torch.ones(2, 2**25, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(rounds := 2 if source.is_cpu else 50):
            target.copy_(source)
        target[0].item()
        times.append(time.perf_counter() - started)
    return rounds * 2 * source.nbytes / min(times)


class _Reads(TorchDispatchMode):
    """Adds up the tensors that operations read and that were not made meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        given, made = _tensors((args, kwargs)), _tensors(result)
        new = {_storage(each) for each in made} - {_storage(each) for each in given}
        if new or operation._schema.is_mutable:
            for number, tensor in enumerate(given):
                size = tensor.nbytes
                if number == 0 and name in _GATHERS + _SCATTERS:
                    size = min(size, made[0].nbytes) if name in _GATHERS else 0
                elif number == 1 and name == "_grouped_mm":  # Only the experts that were chosen.
                    size = tensor[0].nbytes * int(given[2].diff(prepend=given[2][:1] * 0).count_nonzero())
                if _storage(tensor) not in self._made:
                    self.sizes[tensor.data_ptr()] = max(size, self.sizes.get(tensor.data_ptr(), 0))
        self._made |= new
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
