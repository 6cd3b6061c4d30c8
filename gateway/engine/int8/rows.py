"""The small operations of a layer. In torch, calling them would take longer than the products between them."""

import numpy as np
from numba import njit

from gateway.engine.int8.compiling import kernel

# 2 ** x between -0.5 and 0.5 by its Taylor series, highest power first: right to float32's last bit or two.
_POWERS = tuple(np.float32(np.log(2) ** n / np.prod(np.arange(1, n + 1))) for n in range(7, -1, -1))


@njit(fastmath={"contract"})
def exp(value: np.float32) -> np.float32:
    """An approximate exponential that, unlike the C library's, can be vectorised.

    It stops short of zero and of infinity.
    """
    power = min(max(value * np.float32(np.log2(np.e)), np.float32(-60)), np.float32(60))
    whole, result = np.rint(power), np.float32(0)
    for coefficient in _POWERS:
        result = result * (power - whole) + coefficient
    return result * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@kernel()
def rms_norm_rows(rows: np.ndarray, gains: np.ndarray, epsilon: float) -> np.ndarray:
    result = np.empty_like(rows)
    for row in range(len(rows)):
        squares = np.float32(0)
        for index in range(len(gains)):
            squares += rows[row, index] * rows[row, index]
        scale = np.float32((squares / len(gains) + epsilon) ** -0.5)
        for index in range(len(gains)):
            result[row, index] = rows[row, index] * scale * gains[index]
    return result


@kernel()
def rotate(heads: np.ndarray, count: int, cos: np.ndarray, sin: np.ndarray) -> None:
    """Applies rotary embedding to the first `count` heads of each token, in place."""
    half = heads.shape[2] // 2
    for token in range(len(heads)):
        for head in range(count):
            front, back = heads[token, head, :half], heads[token, head, half:]
            for index in range(half):
                x, y, c, s = front[index], back[index], cos[token, index], sin[token, index]
                front[index], back[index] = x * c - y * s, y * c + x * s


@kernel()
def gated(gate_up: np.ndarray) -> np.ndarray:
    """SiLU of each row's first half, times its second."""
    width = gate_up.shape[1] // 2
    result = np.empty((len(gate_up), width), np.float32)
    for row in range(len(gate_up)):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for index in range(width):
            result[row, index] = gate[index] * up[index] / (np.float32(1) + exp(-gate[index]))
    return result
