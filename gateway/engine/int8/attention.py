"""Attention that reads the KV pool's pages in place, as bfloat16.

Within a page, each head's numbers lie in the order in which they are multiplied. Keys are one panel whose lanes are
the tokens, and values are a panel for each `LANES` channels. So only `store` may write such a pool.
"""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.page_tile import LANES, PANELS, page_tile
from gateway.engine.int8.rows import exp
from gateway.engine.pages import PAGE_TOKENS

# About this many queries read each segment of pages while it is in the first cache.
_BLOCK_LINES = 48
_SEGMENT_PAGES = 8

assert PAGE_TOKENS == LANES


@kernel()
def store(keys_values: ndarray, layer: ndarray, slot_mapping: ndarray) -> None:
    """Writes new keys and values to their slots of the pool.

    `keys_values` is (tokens, key heads then value heads, head size), and `layer` is the pool's, as 16-bit words.
    """
    _, both_heads, size = layer.shape
    keys = layer.reshape(-1, both_heads, size // 2, PAGE_TOKENS, 2)
    values = layer.reshape(-1, both_heads, size // LANES, PAGE_TOKENS // 2, LANES, 2)
    for token in range(len(slot_mapping)):
        page, at = divmod(slot_mapping[token], PAGE_TOKENS)
        for head in range(both_heads // 2):
            for channel in range(size):
                keys[page, head, channel >> 1, at, channel & 1] = _bfloat16(keys_values[token, head, channel])
        for head in range(both_heads // 2, both_heads):
            for channel in range(size):
                value = _bfloat16(keys_values[token, head, channel])
                values[page, head, channel // LANES, at >> 1, channel % LANES, at & 1] = value


@njit(inline="always")
def _bfloat16(value: np.float32) -> np.uint16:
    return np.uint16((np.float32(value).view(np.uint32) + 0x8000) >> 16)


@kernel(parallel=True)
def attend(
    queries: ndarray, scale: float, layer: ndarray, tokens: ndarray, table: ndarray, past: ndarray, out: ndarray
) -> None:
    """Causal attention over the pool's pages, written to `out`.

    `tokens` is (rows, count): where each row's new tokens are in `queries` and `out`.
    """
    kv_heads, (rows, count) = layer.shape[1] // 2, tokens.shape
    block_tokens = max(1, _BLOCK_LINES * kv_heads // out.shape[1])
    blocks = -(-count // block_tokens)
    for task in prange(kv_heads * rows * blocks):
        kv_head, rest = divmod(np.intp(task), rows * blocks)
        row, number = divmod(rest, blocks)
        first, end = number * count // blocks, (number + 1) * count // blocks
        _attend_block(queries, scale, layer, kv_head, tokens[row, first:end], table[row], past[row] + first, out)


@kernel()
def _attend_block(
    queries: ndarray,
    scale: float,
    layer: ndarray,
    kv_head: int,
    block: ndarray,
    pages: ndarray,
    past: int,
    out: ndarray,
) -> None:
    """Attention for a block of one row's tokens and one key head.

    It has one line for each token of the block, and each query head that shares the key head.
    """
    _, both_heads, size = layer.shape
    sharing, head_words = 2 * out.shape[1] // both_heads, PAGE_TOKENS * size // 2
    lines = np.empty((len(block) * sharing, size), np.float32)
    for n in range(len(lines)):
        for i in range(size):
            lines[n, i] = queries[block[n // sharing], kv_head * sharing + n % sharing, i] * np.float32(scale)
    used = (past + len(block) - 1) // PAGE_TOKENS + 1
    # Past the last page, and past a head's last channel, the last is read again and its results are not used.
    key_starts = np.empty(used + 2 * _SEGMENT_PAGES, np.intp)
    for number in range(len(key_starts)):
        key_starts[number] = (pages[min(number, used - 1)] * both_heads + kv_head) * head_words
    value_starts = key_starts + both_heads // 2 * head_words
    words, starts, later = layer.reshape(-1).view(np.int32), np.empty(PANELS, np.intp), np.empty(PANELS, np.intp)
    scores = np.empty((len(lines), _SEGMENT_PAGES * PAGE_TOKENS), np.float32)
    mixed = np.zeros((len(lines), size + -size % (PANELS * LANES)), np.float32)
    peaks, totals = np.full(len(lines), -1e30, np.float32), np.zeros(len(lines), np.float32)
    for first in range(0, used, _SEGMENT_PAGES):
        end = min(used, first + _SEGMENT_PAGES)
        scores.fill(0)
        for number in range(first, end, PANELS):
            sums = scores[:, (number - first) * PAGE_TOKENS :]
            _multiply((lines, sums, words, key_starts[number:], value_starts[number:]), size // 2)
        for n in range(len(lines)):
            seen = min(max(0, past + n // sharing + 1 - first * PAGE_TOKENS), scores.shape[1])
            peaks[n], totals[n] = _online_softmax(scores[n], seen, peaks[n], totals[n], mixed[n])
        for number in range(first, end):
            for channel in range(0, size, PANELS * LANES):
                for panel in range(PANELS):
                    within = min(channel + panel * LANES, size - LANES) * (PAGE_TOKENS // 2)
                    starts[panel] = value_starts[number] + within
                    later[panel] = key_starts[number + _SEGMENT_PAGES] + within
                weights = scores[:, (number - first) * PAGE_TOKENS :]
                _multiply((weights, mixed[:, channel:], words, starts, later), PAGE_TOKENS // 2)
    for n in range(len(lines)):
        for i in range(size):
            out[block[n // sharing], kv_head * sharing + n % sharing, i] = mixed[n, i] / totals[n]


@njit(inline="always")
def _multiply(arrays: tuple[ndarray, ...], pairs: int) -> None:
    """Runs `page_tile` over every row, four at a time."""
    row, rows = 0, len(arrays[0])
    while row + 4 <= rows:
        page_tile(4, arrays, row, pairs)
        row += 4
    if rows - row == 3:
        page_tile(3, arrays, row, pairs)
    elif rows - row == 2:
        page_tile(2, arrays, row, pairs)
    elif rows - row == 1:
        page_tile(1, arrays, row, pairs)


@njit(fastmath=True, error_model="numpy")
def _online_softmax(scores: ndarray, seen: int, peak: float, total: float, mixed: ndarray) -> tuple[float, float]:
    """One segment of a running softmax. Turns the first `seen` scores into weights, and the rest into zeros."""
    earlier = peak
    for at in range(seen):
        peak = scores[at] if scores[at] > peak else peak
    if peak > earlier:
        decay = exp(earlier - peak)
        total *= decay
        for channel in range(len(mixed)):
            mixed[channel] *= decay
    for at in range(seen):
        scores[at] = exp(scores[at] - peak)
        total += scores[at]
    for at in range(seen, len(scores)):
        scores[at] = 0
    return peak, total
