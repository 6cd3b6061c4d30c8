"""The inner loop of attention, as LLVM vectors: float32 rows times panels of bfloat16 keys or values."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gateway.engine.int8.vectors import HAS_AVX512, Vectors

LANES = 16
PANELS = 4 if HAS_AVX512 else 1
"""How many panels a tile takes at once: as many as the registers hold sums for."""

_INT8, _INT32, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()
_WORDS, _FLOATS = ir.VectorType(_INT32, LANES), ir.VectorType(_FLOAT, LANES)


@intrinsic(prefer_literal=True)
def page_tile(_: Any, count: Any, arrays: Any, row: Any, pairs: Any) -> Any:
    """Adds to `count` rows of sums, from `row` on, the product of their first 2 * `pairs` inputs with `PANELS` panels.

    The arrays are the inputs, the sums, the pool's layer as 32-bit words, where each panel starts in it, and where the
    panels start that are worth fetching meanwhile. A panel is (pair of inputs, lane, 2).
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        """Generates the intrinsic's LLVM code."""
        code = Vectors(builder)
        _emit(code, code.run_of(values[2], count.literal_value), values[3], *code.arrays(context, arrays, values[1]))

    return types.void(count, arrays, types.intp, types.intp), emit


def _emit(code: Vectors, rows: list[Any], pairs: Any, *arrays: Any) -> None:
    """Generates the LLVM code of `page_tile`: float32 rows times panels of bfloat16 keys or values."""
    inputs, outputs, words, *both_starts = arrays
    builder, number = code.builder, cgutils.intp_t
    starts, later = (
        [builder.load(code.address(number, each, number(panel))) for panel in range(PANELS)] for each in both_starts
    )
    addresses = {
        (line, panel): code.address(_FLOATS, outputs, rows[line], number(panel * LANES))
        for line, panel in product(range(len(rows)), range(PANELS))
    }
    sums = {
        key: cgutils.alloca_once_value(builder, builder.load(address, align=1)) for key, address in addresses.items()
    }
    with cgutils.for_range(builder, pairs) as pair:
        offset = builder.mul(pair.index, number(LANES))
        both = [code.load(_INT32, LANES, words, builder.add(start, offset)) for start in starts]
        for start in later:
            code.prefetch(code.address(_INT8, words, builder.add(start, offset)))
        # A bfloat16 is the upper half of a float32.
        for half, (widen, operand) in enumerate([(builder.shl, 16), (builder.and_, -(2**16))]):
            stored = [builder.bitcast(widen(each, _WORDS([operand] * LANES)), _FLOATS) for each in both]
            index = builder.add(builder.add(pair.index, pair.index), number(half))
            for line, row in enumerate(rows):
                factor = code.pick(code.load(_FLOAT, 1, inputs, row, index), [0] * LANES)
                for panel, vector in enumerate(stored):
                    total = sums[line, panel]
                    builder.store(code.multiply_add(factor, vector, builder.load(total)), total)
    for key, address in addresses.items():
        builder.store(builder.load(sums[key]), address, align=1)
