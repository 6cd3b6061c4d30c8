"""The small operations between a transformer's products, each of which is one kernel in a captured stage."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from gateway.engine.fusion import fused


def rms_norm(hidden: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(hidden, gain.shape, gain, epsilon)


@fused
def add_and_norm(hidden: Tensor, branch: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The residual stream after a branch, and what the next branch reads of it."""
    hidden = hidden + branch
    return hidden, rms_norm(hidden, gain, epsilon)


@fused
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate).mul_(up)


@fused
def norm_and_rotate(
    qkv: Tensor, gains: Tensor | None, epsilon: float, cos: Tensor, signed_sin: Tensor, is_value: Tensor
) -> Tensor:
    """Applies the per-head norm and rotary embedding to queries and keys.

    `qkv` is (tokens, heads, head size). `gains` and `is_value` have a row for each head. Values stay as they are.
    """
    heads = qkv if gains is None else torch.rms_norm(qkv, qkv.shape[2:], None, epsilon).mul_(gains)
    return torch.where(is_value, qkv, (heads * cos).addcmul_(heads.roll(qkv.shape[2] // 2, 2), signed_sin))
