"""Reads checkpoints that were published in AWQ's 4-bit GEMM format."""

from typing import Any

import torch
from torch import Tensor

from gateway.engine.hub import UPSTREAM_ADVICE
from gateway.engine.quantization import QuantizedWeight
from gateway.errors import SetupError

# An int32 holds the codes of eight adjacent outputs. These are their places in it, in bits.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def group_size(config: Any) -> int | None:
    """How many inputs share a scale, or None for a checkpoint that is not quantised. Refuses other formats."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    found = settings.get("quant_method"), settings.get("bits", 4), str(settings.get("version", "gemm")).lower()
    size: int = settings.get("group_size", 128)
    if found != ("awq", 4, "gemm") or not settings.get("zero_point", True) or size % 32:
        raise SetupError(
            f"The checkpoint is quantised with {found[0]}, in a form that is not supported. Use one in AWQ's 4-bit "
            'GEMM format, or the original with precision = "int8" or "int4". ' + UPSTREAM_ADVICE
        )
    return size


def stored_parts(layer: str, shape: torch.Size, group: int) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that store a linear layer's weight, in the order that `unpack` takes them."""
    outputs, inputs = shape
    return {
        f"{layer}.qweight": (inputs, outputs // 8),
        f"{layer}.qzeros": (inputs // group, outputs // 8),
        f"{layer}.scales": (inputs // group, outputs),
    }


def unpack(codes: Tensor, zeros: Tensor, scales: Tensor) -> QuantizedWeight:
    """Converts one layer's AWQ tensors to the engine's own 4-bit layout."""

    def by_output(packed: Tensor) -> Tensor:
        """Unpacks the eight 4-bit codes of each integer, into a row for each output."""
        return torch.stack([(packed >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 2).flatten(1).T

    return QuantizedWeight.from_codes(by_output(codes), scales.T, by_output(zeros), bits=4)
