"""Random numbers as a pure function, so that a job's draws depend on neither its batch nor any generator's state."""

import torch
from torch import Tensor

from gateway.engine.fusion import fused


def as_int64(number: int) -> int:
    """Wraps any integer, such as a client's seed, into the range of a tensor."""
    return (number + 2**63) % 2**64 - 2**63


_GOLDEN = as_int64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, as_int64(0xBF58476D1CE4E5B9)), (27, as_int64(0x94D049BB133111EB)))
# With more, the largest value would round to 1 in float32.
_BITS = 23


@fused
def uniform(seeds: Tensor, stage: int, positions: Tensor, count: int) -> Tensor:
    """Seeded noise: a pure function of each row's seed and position, and of `stage`.

    (rows, count) float32 values strictly between 0 and 1, the same on every device. The tensors are int64.
    """
    streams = _scramble(_scramble(_scramble(seeds + _GOLDEN) + stage) + positions)
    # Without the shift, Inductor would fold the product into a 32-bit index, which Triton refuses.
    bits = _scramble(streams[:, None] + (torch.arange(1, count + 1, device=seeds.device) >> 0) * _GOLDEN)
    return (_shift_right(bits, 64 - _BITS).float() + 0.5) / 2**_BITS


def _scramble(bits: Tensor) -> Tensor:
    """The multiplying rounds of SplitMix64. Products wrap around."""
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return bits


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift, which fills with zeros where torch's keeps the sign."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
