"""Rounds weights to 4 bits, with the least error where a layer's inputs are largest.

A few inputs of a language model's layers are far larger than the rest. As in AWQ, their weights are scaled up before
rounding, and the inputs down. Each group's scale and zero are then fitted by weighted least squares.
"""

import numpy as np
from numba import prange

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.int4_tile import BLOCK_BYTES, CODE_BYTES, GROUP_INPUTS, PANEL_OUTPUTS, ZERO_STEPS

_TOP_CODE = np.float32(15)
# How many steps a group's range is tried in. More than 15 clips its extremes.
_TRIED_STEPS = tuple(map(np.float32, (14.4, 15, 15.5, 16, 16.6)))
# A weight that is scaled up further leaves the others of its group too few codes.
_MAX_GAIN = 6


def input_gains(power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to scale each input's weights by, and how much an error in a scaled weight matters."""
    # An input that was quiet in a short passage may not be so in another.
    relative = power / max(np.median(power), 1e-30) + 0.5
    gains = np.minimum(relative**0.25, _MAX_GAIN)
    return gains.astype(np.float32), np.minimum(relative / gains**2, 1e3).astype(np.float32)


@kernel(parallel=True)
def round_weights(weights: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blocks (panels, groups, bytes) that `int4_tile` reads, and each output's scale."""
    count = weights.shape[1] // GROUP_INPUTS
    blocks = np.zeros((len(weights) // PANEL_OUTPUTS, count, BLOCK_BYTES), np.uint8)
    scales = np.empty(len(weights), np.float32)
    for panel in prange(len(blocks)):
        fits = np.empty((2, count), np.float32)
        for lane in range(PANEL_OUTPUTS):
            row = weights[panel * PANEL_OUTPUTS + lane]
            for group in range(count):
                start, end = group * GROUP_INPUTS, (group + 1) * GROUP_INPUTS
                fits[0, group], fits[1, group] = _fit(row[start:end], importance[start:end])
            scales[panel * PANEL_OUTPUTS + lane] = _pack(row, fits, blocks[panel], lane)
    return blocks, scales


@kernel()
def _fit(values: np.ndarray, importance: np.ndarray) -> tuple[np.float32, np.float32]:
    """Fits a group of weights by weighted least squares.

    Returns the step between codes, and the value of the middle code.
    """
    low = high = total = mean = np.float32(0)
    for index in range(len(values)):
        low, high = min(low, values[index]), max(high, values[index])
        total += importance[index]
        mean += importance[index] * values[index]
    mean, middle, half = mean / total, (low + high) / np.float32(2), _TOP_CODE / np.float32(2)
    best, best_step, best_middle = np.float32(0), (high - low) / _TOP_CODE, middle
    for steps in _TRIED_STEPS:
        gain = steps / max(high - low, np.float32(1e-30))
        codes = squares = products = np.float32(0)
        for index in range(len(values)):
            code = min(max(np.rint((values[index] - middle) * gain + half), np.float32(0)), _TOP_CODE) - half
            codes += importance[index] * code
            squares += importance[index] * code * code
            products += importance[index] * code * (values[index] - mean)
        spread = squares - codes * codes / total
        # The more of the weights' variance a fit explains, the less is its error.
        if spread > 1e-3 and products * products > best * spread:
            best, best_step = products * products / spread, products / spread
            best_middle = mean - best_step * codes / total
    return best_step, best_middle


@kernel()
def _pack(row: np.ndarray, fits: np.ndarray, blocks: np.ndarray, lane: int) -> np.float32:
    """Writes one output's part of a panel. Returns the unit of its groups' scales."""
    unit, codes = max(fits[0].max() / np.float32(255), np.float32(1e-30)), np.empty(GROUP_INPUTS, np.uint8)
    for group in range(len(blocks)):
        scale = max(np.rint(fits[0, group] / unit), np.float32(1))
        gain = np.float32(1) / (scale * unit)
        zero = min(max(np.rint((_TOP_CODE / 2 - fits[1, group] * gain) * ZERO_STEPS), 0), 255)
        blocks[group, CODE_BYTES + lane], blocks[group, CODE_BYTES + PANEL_OUTPUTS + lane] = scale, zero
        values, offset = row[group * GROUP_INPUTS :], np.float32(zero / ZERO_STEPS)
        for index in range(len(codes)):
            codes[index] = np.int32(min(max(np.rint(values[index] * gain + offset), np.float32(0)), _TOP_CODE))
        for vector in range(4):
            for byte in range(4):
                first = 8 * vector + byte
                blocks[group, 32 * vector + 4 * lane + byte] = codes[first] | codes[first + 4] << 4
    return unit
