"""The inner loop of the int8 product, as LLVM vectors. Left to itself, the compiler would use half of each register."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gateway.engine.int8.vectors import Vectors

PANEL_OUTPUTS = 16
_PREFETCH_BYTES = 4096

_INT8, _INT16, _INT32 = map(ir.IntType, (8, 16, 32))
_SUMS = ir.VectorType(_INT32, PANEL_OUTPUTS)
_PRODUCTS = ir.VectorType(_INT32, 2 * PANEL_OUTPUTS)
_FLOATS = ir.VectorType(ir.FloatType(), PANEL_OUTPUTS)


@intrinsic(prefer_literal=True)
def tile(_: Any, count: Any, arrays: Any, row: Any, panel: Any) -> Any:
    """Writes one panel's outputs for `count` rows from `row` on. `count` is a constant, so the sums stay in registers.

    The arrays are the int16 inputs, each row's scale, the packed weights, their scales, the biases, and the outputs.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        members = zip(arrays.types, cgutils.unpack_tuple(builder, values[1]), strict=True)
        structs = [context.make_array(kind)(context, builder, value) for kind, value in members]
        rows = [builder.add(values[2], cgutils.intp_t(more)) for more in range(count.literal_value)]
        _emit(Vectors(builder), rows, values[3], *structs)

    return types.void(count, arrays, types.intp, types.intp), emit


def _emit(code: Vectors, rows: list[Any], panel: Any, *arrays: Any) -> None:
    inputs, row_scales, panels, scales, biases, outputs = arrays
    builder, sums = code.builder, [cgutils.alloca_once_value(code.builder, _SUMS(None)) for _ in rows]
    with cgutils.for_range(builder, builder.extract_value(panels.shape, 1)) as pairs:
        code.prefetch(builder.gep(code.address(_INT8, panels, panel, pairs.index), [_INT32(_PREFETCH_BYTES)]))
        weights = builder.sext(code.load(_INT8, _PRODUCTS.count, panels, panel, pairs.index), _PRODUCTS)
        for row, total in zip(rows, sums, strict=True):
            pair = code.load(_INT16, 2, inputs, row, builder.add(pairs.index, pairs.index))
            products = builder.mul(builder.sext(code.pick(pair, [0, 1] * PANEL_OUTPUTS), _PRODUCTS), weights)
            # On x86, multiplying and then adding neighbours is one instruction.
            even, odd = (code.pick(products, range(first, _PRODUCTS.count, 2)) for first in (0, 1))
            builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)
    column = builder.mul(panel, cgutils.intp_t(PANEL_OUTPUTS))
    scale, bias = (code.load(ir.FloatType(), PANEL_OUTPUTS, each, column) for each in (scales, biases))
    for row, total in zip(rows, sums, strict=True):
        row_scale = code.pick(code.load(ir.FloatType(), 1, row_scales, row), [0] * PANEL_OUTPUTS)
        scaled = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), builder.fmul(scale, row_scale))
        builder.store(builder.fadd(scaled, bias), code.address(_FLOATS, outputs, row, column), align=1)
