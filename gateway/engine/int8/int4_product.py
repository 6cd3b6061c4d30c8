"""Multiplies by 4-bit weights on a CPU, with each group of 32 inputs rounded to 8 bits on a scale of its own."""

import numpy as np
from numba import prange
from torch import Tensor, nn

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.int4_rounding import input_gains, round_weights
from gateway.engine.int8.int4_tile import GROUP_INPUTS, PANEL_OUTPUTS, ZERO_STEPS, tile
from gateway.engine.int8.product import KernelLinear

# This many rows stay in the cache while all the weights pass.
_BLOCK_ROWS = 32


class Int4Linear(KernelLinear):
    """A linear layer with 4-bit weights, for a CPU.

    Stores 4.5 bits for each weight. `input_power` is the usual mean square of each input.
    """

    def __init__(self, linear: nn.Linear, input_power: Tensor) -> None:
        super().__init__(linear, PANEL_OUTPUTS)
        spare_inputs, spare_outputs = (0, -linear.in_features % GROUP_INPUTS), (0, -self._outputs % PANEL_OUTPUTS)
        gains, importance = input_gains(input_power.numpy())
        weights = np.pad(linear.weight.detach().numpy() * gains, [spare_outputs, spare_inputs])
        self._blocks, self._scales = round_weights(weights, np.pad(importance, spare_inputs, constant_values=1))
        self._input_scales = 1 / gains

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        return _multiply(rows, self._input_scales, self._blocks, self._scales, self._biases, self._threads)


@kernel(parallel=True)
def _multiply(
    inputs: np.ndarray,
    input_scales: np.ndarray,
    blocks: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    shares: int,
) -> np.ndarray:
    """The product of float32 rows with 4-bit weights.

    A task is one of `shares` of the outputs. It rounds the rows itself, so no thread waits.
    """
    outputs = np.empty((len(inputs), len(scales)), np.float32)
    for task in prange(shares):
        share = np.intp(task)
        for start in range(0, len(inputs), _BLOCK_ROWS):
            rounded, groups = _round(inputs[start : start + _BLOCK_ROWS], input_scales, blocks.shape[1])
            arrays = rounded, groups, blocks, scales, biases, outputs[start : start + _BLOCK_ROWS]
            for panel in range(share * len(blocks) // shares, (share + 1) * len(blocks) // shares):
                row = 0
                while row + 4 <= len(rounded):
                    tile(4, arrays, row, panel)
                    row += 4
                if row + 2 <= len(rounded):
                    tile(2, arrays, row, panel)
                    row += 2
                if row < len(rounded):
                    tile(1, arrays, row, panel)
    return outputs


@kernel()
def _round(inputs: np.ndarray, input_scales: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs in 8 bits, and for each of `count` groups its scale and what a step of zero adds to its product."""
    rounded = np.empty((len(inputs), count, GROUP_INPUTS), np.int8)
    groups, scaled = np.empty((len(inputs), count, 2), np.float32), np.zeros(count * GROUP_INPUTS, np.float32)
    values, bits = scaled.reshape(count, GROUP_INPUTS), scaled.view(np.int32).reshape(count, GROUP_INPUTS)
    for row in range(len(inputs)):
        for index in range(len(input_scales)):
            scaled[index] = inputs[row, index] * input_scales[index]
        for group in range(count):
            peak_bits, total = np.int32(0), np.int32(0)
            for index in range(values.shape[1]):
                peak_bits = max(peak_bits, np.int32(bits[group, index] & 0x7FFFFFFF))
            scale = max(np.int32(peak_bits).view(np.float32) / np.float32(127), np.float32(1e-30))
            gain = np.float32(1) / scale
            for index in range(values.shape[1]):
                code = np.int32(np.rint(values[group, index] * gain))
                rounded[row, group, index] = code
                total = np.int32(total + code)
            groups[row, group, 0], groups[row, group, 1] = scale, -total / ZERO_STEPS
    return rounded, groups
