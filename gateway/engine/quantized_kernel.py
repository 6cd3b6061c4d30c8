"""A Triton product with quantised weights, which are expanded only in registers."""

# Triton reads the annotations of a kernel's arguments, and takes those without one as run-time values.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gateway.engine.quantization import BLOCK_INPUTS, QuantizedWeight

_FEW_ROWS, _MANY_ROWS = 16, 64
# A few rows take narrow blocks of outputs, so that there are enough programs to fill a GPU.
_NARROW_OUTPUTS, _WIDE_OUTPUTS = 32, 128


def multiply(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    """Equals `quantization.multiply`. `inputs` is a contiguous matrix."""
    (rows, width), count = inputs.shape, len(weight.codes)
    block_rows, block_outputs = (_FEW_ROWS, _NARROW_OUTPUTS) if rows <= _MANY_ROWS else (_MANY_ROWS, _WIDE_OUTPUTS)
    outputs = inputs.new_empty(rows, count)
    with torch.cuda.device_of(inputs):
        _multiply[triton.cdiv(rows, block_rows), triton.cdiv(count, block_outputs)](
            inputs,
            *weight.tensors,
            outputs,
            rows,
            INPUTS=width,
            OUTPUTS=count,
            BITS=weight.bits,
            GROUP=weight.group,
            BLOCK_ROWS=block_rows,
            BLOCK_OUTPUTS=block_outputs,
            BLOCK_INPUTS=BLOCK_INPUTS,
        )
    return outputs


@triton.jit
def expand_block(
    codes,
    scales,
    zeros,
    lines,
    wanted,
    offset,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """(inputs, lines) in float32: the weights of one block of inputs from `offset`, in the `wanted` of `lines`."""
    block = offset // BLOCK_INPUTS
    start = block // (8 // BITS) * BLOCK_INPUTS
    addresses = codes + lines[None, :] * (INPUTS * BITS // 8) + (start + tl.arange(0, BLOCK_INPUTS))[:, None]
    values = tl.load(addresses, wanted[None, :], 0).to(tl.int32)
    if BITS == 4:
        values = (values >> (block % 2 * 4)) & 15
    groups = lines * (INPUTS // GROUP) + offset // GROUP
    scale, zero = tl.load(scales + groups, wanted, 0.0), tl.load(zeros + groups, wanted, 0.0)
    return (values.to(tl.float32) - zero.to(tl.float32)[None, :]) * scale.to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs,
    codes,
    scales,
    zeros,
    outputs,
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    lines = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    product = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for offset in range(0, INPUTS, BLOCK_INPUTS):
        values = tl.load(inputs + rows * INPUTS + offset + tl.arange(0, BLOCK_INPUTS)[None, :], rows < row_count, 0.0)
        weights = expand_block(codes, scales, zeros, lines, lines < OUTPUTS, offset, INPUTS, BITS, GROUP, BLOCK_INPUTS)
        product = tl.dot(values, weights.to(values.dtype), product, input_precision="ieee")
    kept = (rows < row_count) & (lines < OUTPUTS)[None, :]
    tl.store(outputs + rows * OUTPUTS + lines[None, :], product.to(outputs.dtype.element_ty), kept)
