"""Attention to keys and values that never change, such as those of a recording. They are stored as int8 weights.

An encoder's own attention then runs on the integer kernel, and a decoder reads a quarter of the bytes for each token.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.rows import exp
from gateway.engine.int8.tile import tile
from gateway.engine.int8.vectors import HAS_AVX512

PANEL_OUTPUTS = 16
# The scores of this many queries stay in the first cache.
_BLOCK_ROWS = 8 if HAS_AVX512 else 4
_PEAK = 32000
# A row of weights that adds up to no more than this cannot overflow 32 bits, whatever the values.
_MAX_TOTAL = 1.6e7


class PackedKV(NamedTuple):
    """Keys and values in int8, laid out for the kernel.

    Each array has a first axis of heads. Keys have a scale for each position, and values for each channel.
    """

    keys: np.ndarray
    key_scales: np.ndarray
    values: np.ndarray
    value_scales: np.ndarray
    length: int


def pack(keys: np.ndarray, values: np.ndarray) -> PackedKV:
    """Rounds keys and values to int8.

    Both are (positions, heads, head size), and the size is a multiple of `PANEL_OUTPUTS`.
    """
    positions, heads, size = keys.shape
    padded = positions + -positions % PANEL_OUTPUTS
    packed = PackedKV(
        np.zeros((heads, padded // PANEL_OUTPUTS, size // 2, PANEL_OUTPUTS, 2), np.int8),
        np.zeros((heads, padded), np.float32),
        np.zeros((heads, size // PANEL_OUTPUTS, padded // 2, PANEL_OUTPUTS, 2), np.int8),
        np.zeros((heads, size), np.float32),
        positions,
    )
    _pack(keys, values, *packed[:4])
    return packed


def attend(queries: np.ndarray, packed: PackedKV) -> np.ndarray:
    """Each of `queries` (rows, heads, head size) attends to every position."""
    return _attend(queries, *packed)


@kernel(parallel=True)
def _pack(
    keys: np.ndarray,
    values: np.ndarray,
    key_panels: np.ndarray,
    key_scales: np.ndarray,
    value_panels: np.ndarray,
    value_scales: np.ndarray,
) -> None:
    """The kernel of `pack`, which fills the panels and scales that it is given."""
    positions, heads, size = keys.shape
    for head in prange(heads):
        # What all keys have in common changes no softmax, and would use up their few bits.
        means, peaks = np.zeros(size, np.float32), np.full(size, 1e-30, np.float32)
        for position in range(positions):
            for channel in range(size):
                means[channel] += keys[position, head, channel] / positions
                peaks[channel] = max(peaks[channel], abs(values[position, head, channel]))
        gains = np.empty(size, np.float32)
        for channel in range(size):
            value_scales[head, channel], gains[channel] = peaks[channel] / 127, 127 / peaks[channel]
        for position in range(positions):
            peak = np.float32(1e-30)
            for channel in range(size):
                peak = max(peak, abs(keys[position, head, channel] - means[channel]))
            key_scales[head, position], gain = peak / 127, np.float32(127) / peak
            for channel in range(size):
                key = np.rint((keys[position, head, channel] - means[channel]) * gain)
                key_panels[head, position // PANEL_OUTPUTS, channel // 2, position % PANEL_OUTPUTS, channel % 2] = key
                value = np.rint(values[position, head, channel] * gains[channel])
                value_panels[head, channel // PANEL_OUTPUTS, position // 2, channel % PANEL_OUTPUTS, position % 2] = (
                    value
                )


@kernel(parallel=True)
def _attend(
    queries: np.ndarray,
    keys: np.ndarray,
    key_scales: np.ndarray,
    values: np.ndarray,
    value_scales: np.ndarray,
    length: int,
) -> np.ndarray:
    """The kernel of `attend`, which runs the heads in parallel."""
    rows, heads, size = queries.shape
    mixed = np.empty((rows, heads, size), np.float32)
    for head in prange(heads):
        packed = keys[head], key_scales[head], values[head], value_scales[head]
        _attend_head(queries[:, head], packed, length, mixed[:, head])
    return mixed


@kernel()
def _attend_head(queries: np.ndarray, packed: tuple[np.ndarray, ...], length: int, mixed: np.ndarray) -> None:
    """One head's attention to its packed keys and values, written to `mixed`."""
    keys, key_scales, values, value_scales = packed
    (rows, size), positions = queries.shape, len(key_scales)
    no_bias, row_scales = np.zeros(max(positions, size), np.float32), np.empty(_BLOCK_ROWS, np.float32)
    rounded, scores = np.empty((_BLOCK_ROWS, size), np.int16), np.empty((_BLOCK_ROWS, positions), np.float32)
    weights, results = np.zeros((_BLOCK_ROWS, positions), np.int16), np.empty((_BLOCK_ROWS, size), np.float32)
    for start in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - start)
        for row in range(count):
            row_scales[row] = _round(queries[start + row], rounded[row]) * size**-0.5
        _multiply(count, (rounded, row_scales, keys, key_scales, no_bias, scores))
        for row in range(count):
            row_scales[row] = _softmax(scores[row, :length], weights[row, :length])
        _multiply(count, (weights, row_scales, values, value_scales, no_bias, results))
        for row in range(count):
            for channel in range(size):
                mixed[start + row, channel] = results[row, channel]


@njit(inline="always")
def _multiply(count: int, arrays: tuple[np.ndarray, ...]) -> None:
    """Runs the int8 `tile` over every panel, for `count` rows."""
    for panel in range(len(arrays[2])):
        if count == _BLOCK_ROWS:
            tile(_BLOCK_ROWS, PANEL_OUTPUTS, arrays, 0, panel)
        else:
            for row in range(count):
                tile(1, PANEL_OUTPUTS, arrays, row, panel)


@kernel()
def _round(values: np.ndarray, rounded: np.ndarray) -> float:
    """Rounds `values` to 16-bit integers in `rounded`, and returns their scale."""
    peak = np.float32(1e-30)
    for index in range(len(values)):
        peak = max(peak, abs(values[index]))
    gain = np.float32(_PEAK) / peak
    for index in range(len(values)):
        rounded[index] = np.int32(np.rint(values[index] * gain))
    return float(peak / _PEAK)


@njit(fastmath=True, error_model="numpy")
def _softmax(scores: np.ndarray, weights: np.ndarray) -> float:
    """Writes the softmax of `scores` as whole numbers, and returns the scale at which they add up to 1."""
    # Floats are in the order of their bits, once those of the negative ones are flipped. That maximum is vectorised.
    bits, peak_bits = scores.view(np.int32), np.int32(-(2**31))
    for index in range(len(bits)):
        peak_bits = max(peak_bits, np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)))
    peak = np.int32(peak_bits ^ ((peak_bits >> 31) & 0x7FFFFFFF)).view(np.float32)
    total = np.float32(0)
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    gain = np.float32(min(_PEAK, _MAX_TOTAL / float(total)))
    for index in range(len(scores)):
        weights[index] = np.int32(scores[index] * gain + np.float32(0.5))
    return float(1 / (total * gain))
