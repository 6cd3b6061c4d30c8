"""Triton attention that reads the pool's pages where they lie.

A few rows of one token each would leave most of a GPU idle, so their keys are split among several programs, whose
partial results a second kernel merges.
"""

# Triton reads the annotations of a kernel's arguments, and takes those without one as run-time values.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gateway.engine.kernels import Kernel
from gateway.engine.pages import PAGE_TOKENS

_PROGRAMS_WANTED = 256
_MAX_SPLITS = 16
_MAX_UNSPLIT_PLACES = 128
_MIN_DOT_SIDE = 16
_BLOCK_BYTES = 16384
# Blocks of keys and values that are in flight at once. More would not fit the shared memory of smaller cards.
_STAGES = 2


def candidates(*_: object) -> dict[str, Kernel]:
    """The kernels that `CheckedKernel` may choose among, by name."""
    return {"Triton": attend_to_pages}


def attend_to_pages(queries: Tensor, layer: Tensor, table: Tensor, past: Tensor, scale: float) -> Tensor:
    """Paged attention in Triton.

    `queries` (tokens, heads, head size) has the same number of tokens for each row, one row after another. Row r's
    first token attends to the first `past[r]` + 1 slots of pages `table[r]`, and each later one to one more.
    """
    (tokens, heads, size), rows, kv_heads = queries.shape, len(table), layer.shape[1] // 2
    count, group = tokens // rows, heads // kv_heads
    padded_size = max(_MIN_DOT_SIDE, triton.next_power_of_2(size))
    block = max(_MIN_DOT_SIDE, min(64, _BLOCK_BYTES // (padded_size * layer.element_size())))
    lines, splits = block, 1
    if count == 1:
        lines = max(_MIN_DOT_SIDE, triton.next_power_of_2(group))
        if table.shape[1] * PAGE_TOKENS > _MAX_UNSPLIT_PLACES:
            splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS_WANTED, rows * kv_heads)))
    mixed = queries.new_empty(queries.shape)
    partial = mixed if splits == 1 else queries.new_empty((tokens, heads, splits, size), dtype=torch.float32)
    log_weights = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
    with torch.cuda.device_of(queries):
        _attend_split[rows * triton.cdiv(count * group, lines), kv_heads, splits](
            queries,
            layer,
            table,
            past,
            partial,
            log_weights,
            scale,
            count,
            *queries.stride(),
            table.stride(0),
            KV_HEADS=kv_heads,
            GROUP=group,
            LINES=lines,
            SIZE=size,
            PADDED_SIZE=padded_size,
            SPLITS=splits,
            PAGE=PAGE_TOKENS,
            BLOCK=block,
            num_stages=_STAGES,
        )
        if splits > 1:
            _merge_splits[(tokens * heads,)](partial, log_weights, mixed, size, padded_size, splits)
    return mixed


# These change from step to step, and must not cause another compilation.
@triton.jit(do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["table", "past"])
def _attend_split(
    queries,
    layer,
    table,
    past,
    partial,
    log_weights,
    scale,
    count,
    token_stride,
    head_stride,
    dim_stride,
    table_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attention to one split of a row's keys.

    A row has a line for each of its tokens and each query head that shares the key head. A program takes `LINES`.
    """
    parts, kv_head, split = tl.cdiv(count * GROUP, LINES), tl.program_id(1), tl.program_id(2)
    row, first_line = tl.program_id(0) // parts, tl.program_id(0) % parts * LINES
    lines, dims = first_line + tl.arange(0, LINES), tl.arange(0, PADDED_SIZE)
    tokens, heads = row * count + lines // GROUP, kv_head * GROUP + lines % GROUP
    real = (lines < count * GROUP)[:, None] & (dims < SIZE)[None, :]
    starts = tokens * token_stride + heads * head_stride
    query = tl.load(queries + starts[:, None] + dims[None, :] * dim_stride, real, 0.0)
    before = tl.load(past + row).to(tl.int32)
    last_seen, length = before + lines // GROUP, before + tl.minimum(count, (first_line + LINES - 1) // GROUP + 1)

    # Finite, so that a split with no keys ends with a weight of zero rather than NaN.
    peak = tl.full([LINES], -1e30, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, PADDED_SIZE], tl.float32)
    for start in range(split * BLOCK, length, SPLITS * BLOCK):
        indexes = start + tl.arange(0, BLOCK)
        seen = indexes < length
        slots = tl.load(table + row * table_stride + indexes // PAGE, seen, 0) * PAGE + indexes % PAGE
        addresses = layer + (slots[:, None] * 2 * KV_HEADS + kv_head) * SIZE + dims[None, :]
        wanted = seen[:, None] & (dims < SIZE)[None, :]
        keys = tl.load(addresses, wanted, 0.0)
        values = tl.load(addresses + KV_HEADS * SIZE, wanted, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(indexes[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    results = (tokens * KV_HEADS * GROUP + heads) * SPLITS + split
    tl.store(
        partial + results[:, None] * SIZE + dims[None, :], (mixed / total[:, None]).to(partial.dtype.element_ty), real
    )
    if SPLITS > 1:
        tl.store(log_weights + results, peak + tl.log(total), lines < count * GROUP)


@triton.jit
def _merge_splits(partial, log_weights, mixed, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, SPLITS: tl.constexpr):
    """Combines one head's partial results, each weighted by its share of the softmax."""
    head = tl.program_id(0)
    results, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED_SIZE)
    logs = tl.load(log_weights + results)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(partial + results[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(mixed + head * SIZE + dims, merged.to(mixed.dtype.element_ty), dims < SIZE)
