"""What pandas means otherwise than SQL: integers wrap, division rounds down, and NaN is missing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.integers import LIMB_BITS, Integers, choose
from tpuapps.db.columns.terms import or_true
from tpuapps.db.columns.types import BIGINT, DOUBLE, FLOAT, HUGEINT, Type
from tpuapps.db.functions.binding import cast
from tpuapps.db.functions.casts import to_floats
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.functions.registry import function, host_function
from tpuapps.db.logical.expressions import Call, Expression, Literal

_LARGEST_FACTORED = 100


@function("wrapped")
def _wrapped(call: Call, value: Column) -> Column:
    """The integers under another type, which takes as many of their low bits as it has."""
    type_, data = call.type, value.data
    if type_.limits[0] <= data.low and data.high <= type_.limits[1]:
        return replace(value, type=type_)
    word = Integers.from_limbs(data.limbs() if data.is_wide else [data.term.astype("i8")], *BIGINT.limits)
    if type_.is_signed or type_.bits < 64:
        spare = 64 - type_.bits
        cut = (word.term << spare) >> spare if type_.is_signed else word.term & type_.limits[1]
        return Column(type_, Integers((cut,), *type_.limits))
    *lower, top = word.limbs()
    return Column(type_, Integers((*lower, top & (1 << 64 - LIMB_BITS * len(lower)) - 1), *type_.limits))


def wrapped(value: Expression, type_: Type) -> Expression:
    return value if value.type == type_ else Call("wrapped", (value,), type_)


def wrapping(name: str, left: Expression, right: Expression) -> Expression:
    """ "add", "sub", "mul", "floordiv" or "mod" of two integers of one type, as NumPy has them."""
    if name == "mul":
        return wrapped(Call("product", (left, right), HUGEINT, 2), left.type)
    exact = Call(name, (left, right), HUGEINT) if name in ("add", "sub") else None
    return wrapped(exact or Call("floored", (left, right), HUGEINT, name), left.type)


@function("floored")
def _floored(call: Call, left: Column, right: Column) -> Column:
    """Python's `//` or `%`. The caller has ruled out a divisor of zero."""
    whole, rest = numbers.divided(left.data, right.data)
    if left.data.low < 0 or right.data.low < 0:
        is_above = ~rest.equals(0) & ((rest < 0) ^ (right.data < 0))
        whole, rest = choose(is_above, whole - 1, whole), choose(is_above, rest + right.data, rest)
    return Column(call.type, rest if call.option == "mod" else whole)


def _magnitude(value: Column) -> terms.Term:
    """Of floats, as bits, which ascend with it."""
    return value.data.term & value.type.limits[1]


def _bits(number: float, type_: Type) -> int:
    return int(np.array(number, type_.float_dtype).view(f"i{type_.bits // 8}"))


@function("nan_as_null")
def _nan_as_null(call: Call, value: Column) -> Column:
    return value.only_where(_magnitude(value) <= _bits(np.inf, value.type))


def nan_as_null(value: Expression) -> Expression:
    return Call("nan_as_null", (value,), value.type)


def with_nan(value: Expression) -> Expression:
    """For an operation that passes NaN on as it does null."""
    return value.arguments[0] if isinstance(value, Call) and value.function == "nan_as_null" else value


@function("elementwise")
def _elementwise(call: Call, value: Column) -> Column:
    """ "trunc", "astype" or a function of `core`, on floats."""
    floats = to_floats(value, call.type)
    if call.option == "trunc":
        return Column.of_floats(numbers.toward_zero(floats))
    return Column.of_floats(
        floats if call.option == "astype" else terms.apply(getattr(core, str(call.option)), floats)
    )


def elementwise(name: str, value: Expression) -> Expression:
    return Call("elementwise", (value,), value.type, name)


def as_type(value: Expression, type_: Type) -> Expression:
    """NumPy's `astype`, except that nulls stay."""
    if (value.type, type_) == (DOUBLE, FLOAT):
        return Call("elementwise", (value,), FLOAT, "astype")
    if type_.kind == "integer" and value.type.kind == "float":
        value = cast(elementwise("trunc", value), BIGINT if type_.is_signed else HUGEINT)
    is_narrowed = type_.kind == value.type.kind == "integer" and not value.type.widens_to(type_)
    return wrapped(value, type_) if is_narrowed else cast(value, type_)


@function("required", is_strict=False, can_fail=True)
def _required(call: Call, value: Column) -> Column:
    message = f"a missing value cannot become {call.option}. Use fillna first, or a nullable dtype."
    return replace(value, valid=None, faults=(*value.faults, Fault(~or_true(value.valid), message)))


@dataclass(frozen=True, eq=False)
class Numbers:
    """An option that compares by identity. −1 stands for null."""

    values: np.ndarray


@function("look_up")
def _look_up(call: Call, places: Column) -> Column:
    assert isinstance(call.option, Numbers)
    table = call.option.values
    found = terms.array(table).take(places.data.term)
    return Column(call.type, Integers((found,), 0, int(table.max(initial=0))), found >= 0)


@host_function("pandas", arrays=None)
def _pandas(call: Call, *arrays: pa.Array) -> pa.Array:
    """A method of pandas that no device has. The option calls it."""
    method: Any = call.option
    return method(*arrays)


class BeyondFactors(ArithmeticError):
    """A value is too large for `factored`, so the query must be made again without it."""


@function("factor")
def _factor(call: Call, value: Column) -> Column:
    """A value that is below 2^option. It says that it cannot fail, so that rules may move it anywhere."""
    assert isinstance(call.option, int)
    bound = 2**call.option - 1
    if value.type.kind == "float":
        return value.failing(_magnitude(value) > _bits(bound, value.type), "", BeyondFactors)
    beyond = value.data.is_outside(-bound, bound)
    return replace(value, data=value.data.within(-bound, bound)).failing(beyond, "", BeyondFactors)


def factored(value: Expression) -> Expression:
    """Plain sums and products of factors so small that none wraps, overflows or gives NaN.

    The planner can take those apart, and so aggregate them without the pairs of a join.
    """
    type_ = value.type
    outer, inner = ("nan_as_null", {"mul"}) if type_ == DOUBLE else ("wrapped", {"product", "add", "sub"})
    if type_.bits < 32 or type_ == FLOAT or not isinstance(value, Call) or value.size > _LARGEST_FACTORED:
        return value

    def step(part: Expression) -> Call | None:
        if isinstance(part, Call) and part.function == outer and part.type == type_:
            part = part.arguments[0]
        return part if isinstance(part, Call) and part.function in inner else None

    def size(part: Expression, bits: int) -> float:
        if (own := step(part)) is None:
            return abs(part.value or 0) if isinstance(part, Literal) else 2.0**bits
        merge: Callable[..., float] = sum if own.function in ("add", "sub") else math.prod
        return merge(size(one, bits) for one in own.arguments)

    most = 1e280 if type_ == DOUBLE else type_.limits[1]
    bits = next((n for n in range(256 if type_ == DOUBLE else 62, 0, -1) if size(value, n) <= most), 0)
    if step(value) is None or not bits or not type_.is_signed:
        return value

    def plain(part: Expression) -> Expression:
        if (own := step(part)) is not None:
            return Call(own.function, tuple(map(plain, own.arguments)), own.type, own.option)
        return part if isinstance(part, Literal) else Call("factor", (part,), part.type, bits)

    return plain(value)
