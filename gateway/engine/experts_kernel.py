"""Triton products of each expert's weights with the tokens that chose it. An expert that none chose is never read."""

# Triton reads the annotations of a kernel's arguments, and takes those without one as run-time values.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gateway.engine.experts import FEW_PAIRS, Weights
from gateway.engine.kernels import Kernel
from gateway.engine.quantized_kernel import expand_block

_MANY_PAIRS = 64
_BLOCK_OUTPUTS = 64
_BLOCK_INPUT_BYTES = 128


def candidates(*_: object) -> dict[str, Kernel]:
    """The kernels that `CheckedKernel` may choose among, by name."""
    return {"Triton": apply_experts}


def apply_experts(
    hidden: Tensor, gate_up: Weights, down: Weights, order: Tensor, ends: Tensor, shares: Tensor
) -> Tensor:
    """Equals `experts.apply_experts`. Every tensor is contiguous."""
    (experts, width, inner), pairs = down.shape, len(order)

    def multiply(inputs: Tensor, weights: Weights, count: int, gated: bool) -> Tensor:
        """Launches one product of the inputs with their experts' weights, which has `count` outputs."""
        if isinstance(weights, Tensor):
            tensors, bits, group, block_inputs = (weights,) * 2, 0, 0, _BLOCK_INPUT_BYTES // hidden.element_size()
        else:
            tensors, bits, group, block_inputs = weights.tensors, weights.bits, weights.group, weights.block_inputs
        outputs = hidden.new_empty(pairs, count)
        _multiply[triton.cdiv(count, _BLOCK_OUTPUTS), experts](
            inputs,
            *tensors,
            outputs,
            order,
            ends,
            shares,
            PAIRS_PER_INPUT=pairs // len(inputs),
            INPUTS=inputs.shape[1],
            OUTPUTS=count,
            GATED=gated,
            BITS=bits,
            GROUP=group,
            BLOCK_PAIRS=FEW_PAIRS if pairs <= FEW_PAIRS * experts else _MANY_PAIRS,
            BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
            BLOCK_INPUTS=block_inputs,
        )
        return outputs

    with torch.cuda.device_of(hidden):
        return multiply(multiply(hidden, gate_up, inner, gated=True), down, width, gated=False)


@triton.jit
def _load_block(
    weights,
    affine,
    lines,
    wanted,
    offset,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Loads one block of an expert's weights. `BITS` is 0 for weights that are not quantised."""
    if BITS:
        block = tl.trans(expand_block(weights, affine, lines, wanted, offset, INPUTS, LINES, BITS, GROUP, BLOCK_INPUTS))
    else:
        dims = (offset + tl.arange(0, BLOCK_INPUTS))[:, None]
        block = tl.load(weights + lines[None, :] * INPUTS + dims, (dims < INPUTS) & wanted[None, :], 0.0)
    return block


@triton.jit
def _multiply(
    inputs,
    weights,
    affine,
    outputs,
    order,
    ends,
    shares,
    PAIRS_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """One expert's matrix product, for one block of outputs.

    The first product is `GATED`, and has twice `OUTPUTS` rows of weights. The second is scaled by the shares.
    """
    expert = tl.program_id(1)
    columns = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    lines, wanted = columns, columns < OUTPUTS
    LINES: tl.constexpr = (1 + GATED) * OUTPUTS
    weights += expert.to(tl.int64) * (LINES * INPUTS // (2 if BITS == 4 else 1))
    if BITS:
        affine += expert.to(tl.int64) * (LINES * INPUTS // GROUP * 2)
    first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    for start in range(first, end, BLOCK_PAIRS):
        ranks = start + tl.arange(0, BLOCK_PAIRS)
        real = ranks < end
        pairs = tl.load(order + ranks, real, 0)
        own_inputs = inputs + (pairs // PAIRS_PER_INPUT)[:, None] * INPUTS
        product = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)
        up = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)
        for offset in range(0, INPUTS, BLOCK_INPUTS):
            dims = offset + tl.arange(0, BLOCK_INPUTS)
            values = tl.load(own_inputs + dims[None, :], real[:, None] & (dims < INPUTS)[None, :], 0.0)
            block = _load_block(weights, affine, lines, wanted, offset, INPUTS, LINES, BITS, GROUP, BLOCK_INPUTS)
            product = tl.dot(values, block.to(values.dtype), product, input_precision="ieee")
            if GATED:
                later = lines + OUTPUTS
                block = _load_block(weights, affine, later, wanted, offset, INPUTS, LINES, BITS, GROUP, BLOCK_INPUTS)
                up = tl.dot(values, block.to(values.dtype), up, input_precision="ieee")
        if GATED:
            product *= tl.sigmoid(product) * up
        else:
            product *= tl.load(shares + pairs, real, 0.0)[:, None]
        offsets, kept = pairs[:, None] * OUTPUTS + columns[None, :], real[:, None] & wanted[None, :]
        tl.store(outputs + offsets, product.to(outputs.dtype.element_ty), kept)
