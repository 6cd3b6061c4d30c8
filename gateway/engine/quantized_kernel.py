"""The products with quantised weights on a GPU: torch's own, cuBLAS after expanding them, and Triton's."""

# Triton reads the annotations of a kernel's arguments, and takes those without one as run-time values.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from gateway.engine.kernels import Kernel, has_tensor_cores
from gateway.engine.quantization import FEW_ROWS, SOME_ROWS, QuantizedWeight

_PROGRAMS_WANTED, _MAX_SPLITS = 512, 8
# Bounds the memory that an expanded matrix takes.
_EXPANDED_WEIGHTS = 2**26
_TORCH_GROUPS = (32, 64, 128, 256)


def candidates(inputs: Tensor, weight: QuantizedWeight) -> dict[str, Kernel]:
    """The kernels that apply to this product, by name. Each equals `quantization.multiply`, and the fastest serves."""
    kernels: dict[str, Kernel] = {}
    suits_torch = weight.bits == 4 and weight.group in _TORCH_GROUPS and inputs.dtype == torch.bfloat16
    if suits_torch and has_tensor_cores(inputs):
        kernels["torch's int4 product"] = multiply_by_torch
    if len(inputs) == 1 or has_tensor_cores(inputs):
        kernels["Triton"] = multiply
    return kernels | {"cuBLAS": multiply_expanded}


def multiply_by_torch(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    (outputs, width), block = weight.shape, weight.block_inputs
    tiles = weight.codes.view(torch.int32).view(outputs // 8, width // block, 32, block // 32)
    return torch._weight_int4pack_mm(inputs, tiles, weight.group, weight.affine)


def multiply_expanded(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    """Dequantises the matrix a part at a time, and multiplies with cuBLAS. With many rows, that costs little."""
    (count, width), products = weight.shape, []
    step = max(1, _EXPANDED_WEIGHTS // width)
    for first in range(0, count, step):
        matrix = inputs.new_empty(min(step, count - first), width)
        with torch.cuda.device_of(inputs):
            _expand[triton.cdiv(len(matrix), 32), width // weight.block_inputs](
                *weight.tensors, matrix, first, first + len(matrix), BLOCK_OUTPUTS=32, **_sizes(weight)
            )
        products.append(linear(inputs, matrix))
    return products[0] if len(products) == 1 else torch.cat(products, 1)


def multiply(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    """The quantised product in Triton.

    Expands the weights only in registers. A few rows would leave most of a GPU idle, so their inputs are split.
    """
    (rows, width), count = inputs.shape, len(weight.codes)
    block_rows = 1 if rows == 1 else FEW_ROWS if rows <= FEW_ROWS else SOME_ROWS
    block_outputs = 32 if rows <= FEW_ROWS else 64
    programs, splits = triton.cdiv(count, block_outputs), 1
    if rows <= SOME_ROWS:
        splits = max(1, min(_MAX_SPLITS, _PROGRAMS_WANTED // programs, width // weight.block_inputs // 4))
    outputs = inputs.new_empty(rows, count)
    parts = outputs if splits == 1 else inputs.new_empty((splits, rows, count), dtype=torch.float32)
    blocks = {"BLOCK_ROWS": block_rows, "BLOCK_OUTPUTS": block_outputs, "SPLITS": splits}
    with torch.cuda.device_of(inputs):
        _multiply[triton.cdiv(rows, block_rows), programs, splits](
            inputs, *weight.tensors, parts, rows, **blocks, **_sizes(weight), num_stages=2
        )
        if splits > 1:
            _add_splits[(triton.cdiv(rows * count, 512),)](parts, outputs, rows * count, splits, 512)
    return outputs


def _sizes(weight: QuantizedWeight) -> dict[str, Any]:
    """The weight's dimensions, as the kernels' compile-time arguments."""
    (count, width), block = weight.shape, weight.block_inputs
    return {"INPUTS": width, "OUTPUTS": count, "BITS": weight.bits, "GROUP": weight.group, "BLOCK_INPUTS": block}


@triton.jit
def expand_block(
    codes,
    affine,
    lines,
    wanted,
    offset,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """(lines, inputs) in float32: the weights of one block of inputs from `offset`, in the `wanted` of `lines`."""
    if BITS == 4:
        starts = (lines // 8 * INPUTS + offset + lines % 8 * (BLOCK_INPUTS // 8))[:, None, None]
        j, t = tl.arange(0, BLOCK_INPUTS // 32)[None, :, None], tl.arange(0, 4)[None, None, :]
        words = tl.load(
            codes.to(tl.pointer_type(tl.int32)) + starts + t * (BLOCK_INPUTS // 32) + j, wanted[:, None, None], 0
        )
        shifts = 4 * tl.arange(0, 4)[:, None, None] + 16 * tl.arange(0, 2)[None, None, :]
        values = (words[:, :, None, :, None] >> shifts[None, None, :, :, :]) & 15
    else:
        addresses = codes + lines[:, None] * INPUTS + offset + tl.arange(0, BLOCK_INPUTS)[None, :]
        values = tl.load(addresses, wanted[:, None], 0).to(tl.int32)
    # A run of inputs lies within one group. The weights' layout has no group of fewer than 32.
    RUN: tl.constexpr = BLOCK_INPUTS if GROUP % BLOCK_INPUTS == 0 else 32
    groups = (offset + RUN * tl.arange(0, BLOCK_INPUTS // RUN)) // GROUP
    pairs = affine + 2 * (groups[None, :] * OUTPUTS + lines[:, None])
    scale, shift = tl.load(pairs, wanted[:, None], 0.0), tl.load(pairs + 1, wanted[:, None], 0.0)
    runs = (tl.reshape(values, [lines.shape[0], BLOCK_INPUTS // RUN, RUN]) - (1 << BITS - 1)).to(tl.float32)
    weights = runs * scale.to(tl.float32)[:, :, None] + shift.to(tl.float32)[:, :, None]
    return tl.reshape(weights, [lines.shape[0], BLOCK_INPUTS])


@triton.jit(do_not_specialize=["first", "end"])
def _expand(
    codes,
    affine,
    matrix,
    first,
    end,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Dequantises the outputs from `first` to `end` into `matrix`."""
    lines, offset = (
        first + tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS),
        tl.program_id(1) * BLOCK_INPUTS,
    )
    weights = expand_block(codes, affine, lines, lines < end, offset, INPUTS, OUTPUTS, BITS, GROUP, BLOCK_INPUTS)
    offsets = matrix + (lines - first)[:, None] * INPUTS + offset + tl.arange(0, BLOCK_INPUTS)[None, :]
    tl.store(offsets, weights.to(matrix.dtype.element_ty), (lines < end)[:, None])


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs,
    codes,
    affine,
    outputs,
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """One block of the quantised product. One row needs no matrix product, and so no tensor cores."""
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    lines, split = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), tl.program_id(2)
    product = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for offset in range(split * BLOCK_INPUTS, INPUTS, SPLITS * BLOCK_INPUTS):
        values = tl.load(inputs + rows * INPUTS + offset + tl.arange(0, BLOCK_INPUTS)[None, :], rows < row_count, 0.0)
        weights = expand_block(
            codes, affine, lines, lines < OUTPUTS, offset, INPUTS, OUTPUTS, BITS, GROUP, BLOCK_INPUTS
        )
        if BLOCK_ROWS == 1:
            product += tl.sum(weights * values.to(tl.float32), 1)[None, :]
        else:
            product = tl.dot(values, tl.trans(weights.to(values.dtype)), product, input_precision="ieee")
    offsets = outputs + (split * row_count + rows) * OUTPUTS + lines[None, :]
    tl.store(offsets, product.to(outputs.dtype.element_ty), (rows < row_count) & (lines < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["count"])
def _add_splits(parts, outputs, count, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Sums the partial products of a product whose inputs were split."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * count + offsets, offsets < count, 0.0)
    tl.store(outputs + offsets, total.to(outputs.dtype.element_ty), offsets < count)
