"""Triton attention for one new token per row, reading the pool's pages where they lie.

A few rows would leave most of a GPU idle, so each row's keys are split among several programs, whose partial results
a second kernel merges.
"""

# Triton reads the annotations of a kernel's arguments, and takes those without one as run-time values.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gateway.engine.pages import PAGE_TOKENS

_PROGRAMS_WANTED = 256
_MAX_SPLITS = 16
_MIN_DOT_SIDE = 16
_BLOCK_BYTES = 16384


def attend_one_token(queries: Tensor, layer: Tensor, table: Tensor, past: Tensor, scale: float) -> Tensor:
    """Row r of `queries` (rows, heads, head size) attends to the first `past[r]` + 1 places of pages `table[r]`."""
    rows, heads, size = queries.shape
    kv_heads = layer.shape[1] // 2
    splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS_WANTED, rows * kv_heads)))
    padded_size = max(_MIN_DOT_SIDE, triton.next_power_of_2(size))
    partial = queries.new_empty((rows, heads, splits, size), dtype=torch.float32)
    log_weights = queries.new_empty((rows, heads, splits), dtype=torch.float32)
    mixed = queries.new_empty(queries.shape)
    with torch.cuda.device_of(queries):
        _attend_split[rows, kv_heads, splits](
            queries,
            layer,
            table,
            past,
            partial,
            log_weights,
            scale,
            *queries.stride(),
            table.stride(0),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            PADDED_GROUP=max(_MIN_DOT_SIDE, triton.next_power_of_2(heads // kv_heads)),
            SIZE=size,
            PADDED_SIZE=padded_size,
            SPLITS=splits,
            PAGE=PAGE_TOKENS,
            BLOCK=max(_MIN_DOT_SIDE, min(64, _BLOCK_BYTES // (padded_size * layer.element_size()))),
        )
        _merge_splits[(rows * heads,)](partial, log_weights, mixed, SIZE=size, PADDED_SIZE=padded_size, SPLITS=splits)
    return mixed


# The table's width changes from step to step, and must not cause another compilation.
@triton.jit(do_not_specialize=["table_stride"])
def _attend_split(
    queries,
    layer,
    table,
    past,
    partial,
    log_weights,
    scale,
    row_stride,
    head_stride,
    dim_stride,
    table_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE)
    heads = kv_head * GROUP + members
    real = (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    query = tl.load(queries + row * row_stride + heads[:, None] * head_stride + dims[None, :] * dim_stride, real, 0.0)
    length = tl.load(past + row).to(tl.int32) + 1

    # Finite, so that a split with no keys ends with a weight of zero rather than NaN.
    peak = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)
    for start in range(split * BLOCK, length, SPLITS * BLOCK):
        indexes = start + tl.arange(0, BLOCK)
        seen = indexes < length
        places = tl.load(table + row * table_stride + indexes // PAGE, seen, 0) * PAGE + indexes % PAGE
        addresses = layer + (places[:, None] * 2 * KV_HEADS + kv_head) * SIZE + dims[None, :]
        wanted = seen[:, None] & (dims < SIZE)[None, :]
        keys = tl.load(addresses, wanted, 0.0)
        values = tl.load(addresses + KV_HEADS * SIZE, wanted, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    results = (row * KV_HEADS * GROUP + heads) * SPLITS + split
    tl.store(partial + results[:, None] * SIZE + dims[None, :], mixed / total[:, None], real)
    tl.store(log_weights + results, peak + tl.log(total), members < GROUP)


@triton.jit
def _merge_splits(partial, log_weights, mixed, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, SPLITS: tl.constexpr):
    head = tl.program_id(0)
    results, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED_SIZE)
    logs = tl.load(log_weights + results)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(partial + results[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(mixed + head * SIZE + dims, merged.to(mixed.dtype.element_ty), dims < SIZE)
