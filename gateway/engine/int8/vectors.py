"""Writes LLVM's vector instructions over numba's arrays."""

from collections.abc import Iterable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
"""Its registers hold four times as much as AVX2's or ARM's, so a tile can be larger."""
_HAS_AVX2 = bool(binding.get_host_cpu_features().get("avx2"))

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)


class Vectors:
    """Helpers for an LLVM IR builder: loads, shuffles and products of vectors."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def arrays(self, context: Any, kinds: Any, values: Any) -> list[Any]:
        """The members of a tuple of arrays."""
        members = zip(kinds.types, cgutils.unpack_tuple(self.builder, values), strict=True)
        return [context.make_array(kind)(context, self.builder, value) for kind, value in members]

    def run_of(self, first: Any, count: int) -> list[Any]:
        """The LLVM values of `count` consecutive integers from `first`."""
        return [self.builder.add(first, cgutils.intp_t(more)) for more in range(count)]

    def address(self, kind: Any, array: Any, *indexes: Any) -> Any:
        """The address of `array[indexes]`, as a pointer to `kind`."""
        builder, address = self.builder, self.builder.ptrtoint(array.data, cgutils.intp_t)
        for index, stride in zip(indexes, cgutils.unpack_tuple(builder, array.strides), strict=False):
            address = builder.add(address, builder.mul(index, stride))
        return builder.inttoptr(address, kind.as_pointer())

    def load(self, kind: Any, count: int, array: Any, *indexes: Any) -> Any:
        """Loads a vector of `count` numbers that starts at `array[indexes]`."""
        return self.builder.load(self.address(ir.VectorType(kind, count), array, *indexes), align=1)

    def pick(self, vector: Any, lanes: Iterable[int]) -> Any:
        """A vector of the given lanes of `vector`."""
        chosen = list(lanes)
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(chosen))(chosen))

    def prefetch(self, address: Any) -> None:
        """Has memory fetch later bytes while these are multiplied. An address past the end does no harm."""
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        for_reading, into_every_cache, as_data = map(_INT32, (0, 3, 1))
        self.builder.call(function, [address, for_reading, into_every_cache, as_data])

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{total.type.count}f32", total.type, left, right, total)

    def dot_byte_pairs(self, unsigned: Any, signed: Any) -> Any:
        """Multiplies two vectors of 32 bytes, and adds neighbouring products in 16 bits."""
        if _HAS_AVX2:
            return self._call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(_INT16, 16), unsigned, signed)
        builder, wide = self.builder, ir.VectorType(_INT16, 32)
        return self._add_neighbours(builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide)))

    def add_pairs(self, shorts: Any) -> Any:
        """Adds the neighbours in a vector of 16 int16, in 32 bits."""
        if _HAS_AVX2:
            return self._call("llvm.x86.avx2.pmadd.wd", ir.VectorType(_INT32, 8), shorts, shorts.type([1] * 16))
        return self._add_neighbours(self.builder.sext(shorts, ir.VectorType(_INT32, 16)))

    def _add_neighbours(self, vector: Any) -> Any:
        return self.builder.add(*(self.pick(vector, range(first, vector.type.count, 2)) for first in (0, 1)))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls the LLVM intrinsic of that name."""
        signature = ir.FunctionType(result, [each.type for each in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)
