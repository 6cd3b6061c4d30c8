"""The inner loop of the int8 product, as LLVM vectors. Left to itself, the compiler would use half of each register."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gateway.engine.int8.vectors import Vectors

_PREFETCH_BYTES = 4096

_INT8, _INT16, _INT32 = map(ir.IntType, (8, 16, 32))


@intrinsic(prefer_literal=True)
def tile(_: Any, count: Any, width: Any, arrays: Any, row: Any, panel: Any) -> Any:
    """Writes one panel's `width` outputs for `count` rows from `row` on. Both are constants, to keep sums in registers.

    The arrays are the int16 inputs, each row's scale, the packed weights, their scales, the biases, and the outputs.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        """Generates the intrinsic's LLVM code."""
        code = Vectors(builder)
        rows = code.run_of(values[3], count.literal_value)
        _emit(code, rows, width.literal_value, values[4], *code.arrays(context, arrays, values[2]))

    return types.void(count, width, arrays, types.intp, types.intp), emit


def _emit(code: Vectors, rows: list[Any], width: int, panel: Any, *arrays: Any) -> None:
    """Generates the LLVM code of `tile`: the int8 product of some rows with one panel of outputs."""
    inputs, row_scales, panels, scales, biases, outputs = arrays
    builder, wide, floats = code.builder, ir.VectorType(_INT32, 2 * width), ir.VectorType(ir.FloatType(), width)
    sums = [cgutils.alloca_once_value(builder, ir.VectorType(_INT32, width)(None)) for _ in rows]
    with cgutils.for_range(builder, builder.extract_value(panels.shape, 1)) as pairs:
        code.prefetch(builder.gep(code.address(_INT8, panels, panel, pairs.index), [_INT32(_PREFETCH_BYTES)]))
        weights = builder.sext(code.load(_INT8, 2 * width, panels, panel, pairs.index), wide)
        for row, total in zip(rows, sums, strict=True):
            pair = code.load(_INT16, 2, inputs, row, builder.add(pairs.index, pairs.index))
            products = builder.mul(builder.sext(code.pick(pair, [0, 1] * width), wide), weights)
            # On x86, multiplying and then adding neighbours is one instruction.
            even, odd = (code.pick(products, range(first, 2 * width, 2)) for first in (0, 1))
            builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)
    column = builder.mul(panel, cgutils.intp_t(width))
    scale, bias = (code.load(ir.FloatType(), width, each, column) for each in (scales, biases))
    for row, total in zip(rows, sums, strict=True):
        row_scale = code.pick(code.load(ir.FloatType(), 1, row_scales, row), [0] * width)
        scaled = builder.fmul(builder.sitofp(builder.load(total), floats), builder.fmul(scale, row_scale))
        builder.store(builder.fadd(scaled, bias), code.address(floats, outputs, row, column), align=1)
