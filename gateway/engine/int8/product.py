"""Multiplies by int8 weights on a CPU, with each row of inputs rounded to 16 bits on a scale of its own.

torch's int8 kernels round a whole batch to 7 bits on one scale, where a language model's outliers drown the rest.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.tile import tile
from gateway.engine.int8.vectors import HAS_AVX512

# This many rows stay in the cache while all the weights pass.
_BLOCK_ROWS = 192
PANEL_OUTPUTS = 32 if HAS_AVX512 else 16


class KernelLinear(nn.Module):
    """A linear layer whose product is a kernel's. Make it, or unpickle it, on the thread that will use it."""

    def __init__(self, linear: nn.Linear, panel_outputs: int) -> None:
        super().__init__()
        self._threads, self._outputs = _use_torchs_threads(), linear.out_features
        biases = np.zeros(self._outputs, np.float32) if linear.bias is None else linear.bias.detach().numpy()
        self._biases = np.pad(biases, (0, -self._outputs % panel_outputs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_threads": _use_torchs_threads()})

    def forward(self, inputs: Tensor) -> Tensor:
        rows = np.ascontiguousarray(inputs.numpy(force=True)).reshape(-1, inputs.shape[-1])
        return torch.from_numpy(self.apply_to(rows).reshape(*inputs.shape[:-1], self._outputs))

    def apply_to(self, rows: np.ndarray) -> np.ndarray:
        """The layer's output for contiguous NumPy rows."""
        outputs = self._multiply(rows)
        return outputs if len(self._biases) == self._outputs else outputs[:, : self._outputs].copy()

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        """The outputs, padded to whole panels."""
        raise NotImplementedError


class Int8Linear(KernelLinear):
    """A linear layer for a CPU that stores a byte for each weight, and a scale for each output."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, PANEL_OUTPUTS)
        weights = linear.weight.detach().numpy()
        scales = np.maximum(np.maximum(weights.max(1), -weights.min(1)), 1e-30) / 127
        spare = (0, -len(weights) % PANEL_OUTPUTS)
        rounded = np.pad(np.rint(weights / scales[:, None]).astype(np.int8), [spare, (0, weights.shape[1] % 2)])
        pairs = rounded.view(np.int16).reshape(len(rounded) // PANEL_OUTPUTS, PANEL_OUTPUTS, -1)
        # In the order in which they are read: (panel, pair of inputs, output, 2).
        self._panels = pairs.swapaxes(1, 2).copy()[..., None].view(np.int8)
        self._scales = np.pad(scales, spare)

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """What a kernel needs of it: the panels, scales and biases, and the number of threads."""
        return self._panels, self._scales, self._biases, self._threads

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        return _multiply(rows, *self.arrays)


def _use_torchs_threads() -> int:
    """Gives numba as many threads as torch has, and returns their number."""
    threads = torch.get_num_threads()
    numba.set_num_threads(shared := min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Starting numba's threads can overwrite it.
    return shared


@kernel(parallel=True)
def _multiply(
    inputs: np.ndarray, panels: np.ndarray, scales: np.ndarray, biases: np.ndarray, shares: int
) -> np.ndarray:
    """The product of float32 rows with int8 weights.

    A task is a block of rows and one of `shares` of the outputs. It rounds its own rows, so no thread waits.
    """
    outputs = np.empty((len(inputs), len(scales)), np.float32)
    blocks = -(-len(inputs) // _BLOCK_ROWS)
    for task in prange(blocks * shares):
        number, share = divmod(np.intp(task), shares)
        start, end = number * len(inputs) // blocks, (number + 1) * len(inputs) // blocks
        rounded, row_scales = round_rows(inputs[start:end], 2 * panels.shape[1])
        arrays = rounded, row_scales, panels, scales, biases, outputs[start:end]
        for panel in range(share * len(panels) // shares, (share + 1) * len(panels) // shares):
            multiply_panel(arrays, panel)
    return outputs


@kernel()
def multiply_panel(arrays: tuple[np.ndarray, ...], panel: int) -> None:
    """One panel's outputs for every row. The arrays are those that `tile` takes."""
    rows, row = len(arrays[0]), 0
    while HAS_AVX512 and row + 8 <= rows:
        tile(8, PANEL_OUTPUTS, arrays, row, panel)
        row += 8
    while row + 4 <= rows:
        tile(4, PANEL_OUTPUTS, arrays, row, panel)
        row += 4
    if row + 2 <= rows:
        tile(2, PANEL_OUTPUTS, arrays, row, panel)
        row += 2
    if row < rows:
        tile(1, PANEL_OUTPUTS, arrays, row, panel)


@kernel()
def round_rows(inputs: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounds each row to 16 bits on a scale of its own, padded to `width`. Returns the rows and their scales."""
    rounded, scales = np.empty((len(inputs), width), np.int16), np.empty(len(inputs), np.float32)
    # No sum can overflow for a row of this length or less, whatever the weights.
    longest = 2e9 / (127 * np.sqrt(width))
    for row in range(len(inputs)):
        values, bits = inputs[row], inputs[row].view(np.int32)
        squares, peak_bits = np.float32(0), np.int32(0)
        for index in range(len(values)):
            squares += values[index] * values[index]
            # Magnitudes are in the same order as their bits, whose maximum can be vectorised.
            peak_bits = max(peak_bits, np.int32(bits[index] & 0x7FFFFFFF))
        scales[row] = max(np.int32(peak_bits).view(np.float32) / 32000, np.sqrt(squares) / longest, 1e-30)
        gain = np.float32(1) / scales[row]
        for index in range(len(values)):
            rounded[row, index] = np.int32(np.rint(values[index] * gain))
    return rounded, scales
