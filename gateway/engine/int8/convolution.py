"""Convolutions over time with int8 weights on a CPU. Signals are (steps, channels)."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn.functional import pad

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.product import PANEL_OUTPUTS, Int8Linear, multiply_panel, round_rows
from gateway.engine.int8.vectors import Vectors
from gateway.engine.linear import linear_of

# The transforms of so many tiles stay in the cache.
_BLOCK_TILES = 16


class Int8Conv1d(nn.Module):
    """A convolution that keeps its input's length, as one product with each step's neighbours."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self._taps = conv.kernel_size[0]
        self._product = Int8Linear(linear_of(conv.weight.mT.flatten(1), conv.bias))

    def forward(self, signal: Tensor) -> Tensor:
        padded = pad(signal.mT, (0, 0, self._taps // 2, self._taps // 2))
        return self._product(padded.unfold(1, self._taps, 1).mT.flatten(2)).mT


class Int8Upsampling(nn.Module):
    """A transposed convolution over time. Its kernel must be two strides long, and its padding half of one."""

    def __init__(self, conv: nn.ConvTranspose2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self._stride = conv.stride[1]
        # A run of outputs reads the step before it by the kernel's second half, and its own by the first.
        halves = conv.weight[:, :, 0].unflatten(2, (2, -1)).flip(2).permute(3, 1, 2, 0)
        self._product = Int8Linear(linear_of(halves.flatten(2).flatten(0, 1), conv.bias.repeat(self._stride)))

    def forward(self, signal: Tensor) -> Tensor:
        runs = self._product(pad(signal[:, :, 0].mT, (0, 0, 1, 1)).unfold(1, 2, 1).mT.flatten(2))
        steps = runs.view(len(runs), 1, runs.shape[1] * self._stride, -1)
        return steps[:, :, self._stride // 2 : -self._stride // 2].permute(0, 3, 1, 2)


class TiledProducts(nn.Module):
    """A fast convolution's work: each tile of steps is transformed, multiplied term by term, and transformed back.

    `forward` is (terms, steps in), `weights` (terms, outputs, inputs), and `inverse` (steps out, terms). The first term
    must count equally in every step out, since it carries the bias. The outputs must fill whole panels.
    """

    def __init__(self, forward: Tensor, weights: Tensor, inverse: Tensor, bias: Tensor) -> None:
        super().__init__()
        biases = pad(bias / inverse[0, 0], (0, (len(weights) - 1) * len(bias)))
        self._product = Int8Linear(linear_of(weights.flatten(0, 1), biases))
        self._transforms = forward.numpy(), inverse.numpy()

    def apply_to(self, padded: np.ndarray, tiles: int, dilation: int) -> np.ndarray:
        """Convolves a padded signal.

        Steps that are `dilation` apart make a signal of their own, which has that many tiles.
        """
        return _convolve(padded, tiles, dilation, *self._transforms, *self._product.arrays)


@kernel(parallel=True)
def _convolve(
    padded: np.ndarray,
    tiles: int,
    dilation: int,
    forward: np.ndarray,
    inverse: np.ndarray,
    panels: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    threads: int,
) -> np.ndarray:
    """The kernel of `TiledProducts`: transforms each tile, multiplies it by int8 weights, and transforms it back."""
    (hop, terms), channels, rows = inverse.shape, padded.shape[1], tiles * dilation
    outputs, per_term = np.empty((rows * hop, channels), np.float32), len(panels) // terms
    for thread in prange(threads):
        first, end = np.intp(thread) * rows // threads, (np.intp(thread) + 1) * rows // threads
        work = np.empty((terms * _BLOCK_TILES, channels), np.float32)
        for start in range(first, end, _BLOCK_TILES):
            count = min(_BLOCK_TILES, int(end - start))
            for row in range(count):
                tile, phase = divmod(start + row, dilation)
                _transform(forward, padded, (tile * hop * dilation + phase, dilation), work, (row, _BLOCK_TILES))
            for term in range(terms):
                block, own = work[term * _BLOCK_TILES : term * _BLOCK_TILES + count], term * channels
                rounded, row_scales = round_rows(block, channels)
                arrays = rounded, row_scales, panels[term * per_term :], scales[own:], biases[own:], block
                for panel in range(per_term):
                    multiply_panel(arrays, panel)
            for row in range(count):
                tile, phase = divmod(start + row, dilation)
                _transform(inverse, work, (row, _BLOCK_TILES), outputs, (tile * hop * dilation + phase, dilation))
    return outputs


@kernel()
def _transform(
    matrix: np.ndarray, source: np.ndarray, read: tuple[int, int], target: np.ndarray, written: tuple[int, int]
) -> None:
    """Multiplies rows of `source` by `matrix`. `read` and `written` are each a first row and a step between rows."""
    arrays = matrix, source, target
    for column in range(0, source.shape[1], PANEL_OUTPUTS):
        row = 0
        while row + 5 <= len(matrix):
            _mix(5, arrays, row, column, read[0], read[1], written[0], written[1])
            row += 5
        while row + 2 <= len(matrix):
            _mix(2, arrays, row, column, read[0], read[1], written[0], written[1])
            row += 2
        if row < len(matrix):
            _mix(1, arrays, row, column, read[0], read[1], written[0], written[1])


@intrinsic(prefer_literal=True)
def _mix(
    _: Any, count: Any, arrays: Any, row: Any, column: Any, read: Any, read_step: Any, written: Any, written_step: Any
) -> Any:
    """One panel of columns for `count` rows of the matrix, with the sums in registers."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        """Generates the intrinsic's LLVM code."""
        code, floats = Vectors(builder), ir.VectorType(ir.FloatType(), PANEL_OUTPUTS)
        (matrix, source, target), rows = (
            code.arrays(context, arrays, values[1]),
            code.run_of(values[2], count.literal_value),
        )
        column, read, read_step, written, written_step = values[3:]
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(matrix.shape, 1)) as loop:
            line = builder.add(read, builder.mul(loop.index, read_step))
            inputs = code.load(ir.FloatType(), PANEL_OUTPUTS, source, line, column)
            for row, total in zip(rows, sums, strict=True):
                factor = code.pick(code.load(ir.FloatType(), 1, matrix, row, loop.index), [0] * PANEL_OUTPUTS)
                builder.store(code.multiply_add(factor, inputs, builder.load(total)), total)
        for row, total in zip(rows, sums, strict=True):
            line = builder.add(written, builder.mul(row, written_step))
            builder.store(builder.load(total), code.address(floats, target, line, column), align=1)

    return types.void(count, arrays, *[types.intp] * 6), emit
