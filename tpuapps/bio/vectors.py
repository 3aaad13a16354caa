"""Short vectors of integers as Numba values, so that `native` keeps its lanes in registers.

Numba widens every scalar sum to 64 bits and leaves vectorising to chance. These are LLVM's own portable
vector operations, which it lowers to AVX2, AVX-512, NEON or plain code, as the processor allows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tpuapps.runtime.native import cgutils, cpu_features, data_pointer, ir

# isort: split
# The import above says what to install if Numba is absent or too old.
from numba import types
from numba.extending import intrinsic, models, register_model

REGISTER_BYTES = 32


class Vector(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        self.element = element
        self.count = count
        super().__init__(name=f"Vector({element}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.IntType(vector.element.bitwidth), vector.count))


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Any) -> Any:
    data = data_pointer(context, builder, array_type, array)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _loader(array: Any, result: Vector) -> Callable[..., Any]:
    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = context.get_value_type(result)
        return builder.load(_address(context, builder, array, values[0], values[1], vector), align=1)

    return build


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """`REGISTER_BYTES` of a contiguous array, from an element on. Bounds are not checked."""
    result = Vector(array.dtype, 8 * REGISTER_BYTES // array.dtype.bitwidth)
    return result(array, types.intp), _loader(array, result)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector, sign-extended if the array's type is wider."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        wide = context.get_value_type(Vector(array.dtype, vector.count))
        value = values[2] if values[2].type == wide else builder.sext(values[2], wide)
        builder.store(value, _address(context, builder, array, values[0], values[1], wide), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, vector), build


@intrinsic
def filled(_: Any, like: Any, value: Any) -> Any:
    """A vector of the same type as `like`, with `value` in every lane."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(
            values[0], context.cast(builder, values[1], value, like.element), index(0)
        )
        return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, like.count), None))

    return like(like, value), build


@intrinsic(prefer_literal=True)
def shifted(_: Any, vector: Any, count: Any) -> Any:
    """Moved up by `count` lanes, a literal, with zeros in the first."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lanes = [lane if lane >= 0 else vector.count for lane in range(-count.literal_value, vector.count)]
        order = ir.Constant(ir.VectorType(ir.IntType(32), vector.count), lanes[: vector.count])
        return builder.shuffle_vector(values[0], ir.Constant(values[0].type, None), order)

    return vector(vector, count), build


def _shuffle_bytes(builder: Any, table: Any, indices: Any) -> Any:
    """LLVM has no portable form of this. AVX2 looks up in 16 bytes, so the halves take turns."""
    vector, half = indices.type, ir.VectorType(ir.IntType(8), 16)
    signature = ir.FunctionType(vector, [vector, vector])
    shuffle = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx2.pshuf.b")
    twice = ir.Constant(ir.VectorType(ir.IntType(32), 32), [*range(16)] * 2)
    halves = []
    for number in map(ir.IntType(32), range(2)):
        entries = builder.load(builder.gep(builder.bitcast(table, half.as_pointer()), [number]), align=1)
        halves.append(builder.call(shuffle, [builder.shuffle_vector(entries, entries, twice), indices]))
    return builder.select(builder.icmp_signed("<", indices, ir.Constant(vector, [16] * 32)), *halves)


@intrinsic
def lookup(_: Any, table: Any, offset: Any, indices: Any) -> Any:
    """`table[offset + indices]` for an array of bytes, and a register of indices below 32."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        entries, found = builder.gep(data_pointer(context, builder, table, values[0]), [values[1]]), values[2]
        if "+avx2" in cpu_features(context):
            return _shuffle_bytes(builder, entries, found)
        for lane in map(ir.IntType(32), range(indices.count)):
            entry = builder.load(builder.gep(entries, [builder.extract_element(values[2], lane)]))
            found = builder.insert_element(found, entry, lane)
        return found

    return Vector(table.dtype, indices.count)(table, types.intp, indices), build


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, values: builder.add(*values)


def _call(builder: Any, name: str, result: Any, values: Any) -> Any:
    vector = values[0].type
    signature = ir.FunctionType(result, [value.type for value in values])
    full_name = f"llvm.{name}.v{vector.count}i{vector.element.width}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), values)


def _binary(name: str) -> Callable[..., Any]:
    def operation(_: Any, left: Any, right: Any) -> Any:
        return left(left, left), lambda _, builder, __, values: _call(builder, name, values[0].type, values)

    return intrinsic(operation)


maximum = _binary("smax")
minimum = _binary("smin")
add_up_to_limit = _binary("sadd.sat")
subtract_down_to_zero = _binary("usub.sat")


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _call(builder, "vector.reduce.smax", values[0].type.element, values)

    return vector.element(vector), build


@intrinsic
def reaching(_: Any, left: Any, right: Any) -> Any:
    """A number with a bit set for each lane in which `left >= right`."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.icmp_signed(">=", *values), ir.IntType(left.count))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(left, left), build


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, values: builder.cttz(values[0], ir.IntType(1)(0))
