"""The inner loop of the int4 product, as LLVM vectors of 256 bits.

A block holds 32 inputs of 8 outputs: four vectors of codes, then a byte of scale and a byte of zero for each output.
In a vector each output has four bytes, with four inputs in their low halves and the next four in their high halves.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gateway.engine.int8.vectors import Vectors

GROUP_INPUTS, PANEL_OUTPUTS = 32, 8
CODE_BYTES = GROUP_INPUTS * PANEL_OUTPUTS // 2
BLOCK_BYTES = CODE_BYTES + 2 * PANEL_OUTPUTS
ZERO_STEPS = 16
"""A zero is stored in sixteenths of a code."""

_PREFETCH_BYTES = 4096
_INT8, _INT32, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()
_BYTES, _FLOATS = ir.VectorType(_INT8, 32), ir.VectorType(_FLOAT, PANEL_OUTPUTS)


@intrinsic(prefer_literal=True)
def tile(_: Any, count: Any, arrays: Any, row: Any, panel: Any) -> Any:
    """Writes one panel's outputs for `count` rows from `row` on. `count` is a constant, to keep sums in registers.

    The arrays are the int8 inputs, their groups' scales and sums, the blocks, each output's scale and bias, and the
    outputs.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        """Generates the intrinsic's LLVM code."""
        code = Vectors(builder)
        _emit(code, code.run_of(values[2], count.literal_value), values[3], *code.arrays(context, arrays, values[1]))

    return types.void(count, arrays, types.intp, types.intp), emit


def _emit(code: Vectors, rows: list[Any], panel: Any, *arrays: Any) -> None:
    """Generates the LLVM code of `tile`: the 4-bit product of some rows with one panel of outputs."""
    inputs, groups, blocks, scales, biases, outputs = arrays
    builder, index = code.builder, cgutils.intp_t
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in rows]

    def repeated(kind: Any, array: Any, *indexes: Any) -> Any:
        """Loads one number into every lane of a vector."""
        return code.pick(code.load(kind, 1, array, *indexes), [0] * PANEL_OUTPUTS)

    with cgutils.for_range(builder, builder.extract_value(blocks.shape, 1)) as loop:
        group, codes = loop.index, []
        for ahead in range(0, BLOCK_BYTES, 64):
            code.prefetch(builder.gep(code.address(_INT8, blocks, panel, group), [_INT32(_PREFETCH_BYTES + ahead)]))
        for start in range(0, CODE_BYTES, 32):
            packed = code.load(_INT8, 32, blocks, panel, group, index(start))
            codes += [builder.and_(packed, _BYTES([15] * 32)), builder.lshr(packed, _BYTES([4] * 32))]
        scale, zero = (
            builder.uitofp(code.load(_INT8, PANEL_OUTPUTS, blocks, panel, group, index(start)), _FLOATS)
            for start in (CODE_BYTES, CODE_BYTES + PANEL_OUTPUTS)
        )
        for row, total in zip(rows, sums, strict=True):
            fours = (repeated(_INT32, inputs, row, group, index(start)) for start in range(0, GROUP_INPUTS, 4))
            # 16 products of a code and an input fit in 16 bits.
            pairs = reduce(builder.add, map(code.dot_byte_pairs, codes, (builder.bitcast(x, _BYTES) for x in fours)))
            dot = builder.sitofp(code.add_pairs(pairs), _FLOATS)
            dot = code.multiply_add(zero, repeated(_FLOAT, groups, row, group, index(1)), dot)
            gain = builder.fmul(scale, repeated(_FLOAT, groups, row, group, index(0)))
            builder.store(code.multiply_add(dot, gain, builder.load(total)), total)
    column = builder.mul(panel, index(PANEL_OUTPUTS))
    scale, bias = (code.load(_FLOAT, PANEL_OUTPUTS, each, column) for each in (scales, biases))
    for row, total in zip(rows, sums, strict=True):
        result = code.multiply_add(builder.load(total), scale, bias)
        builder.store(result, code.address(_FLOATS, outputs, row, column), align=1)
