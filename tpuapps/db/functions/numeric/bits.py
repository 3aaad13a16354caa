"""The bit operators, and the functions of whole numbers."""

from __future__ import annotations

import functools
import math
import operator

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, choose
from tpuapps.db.columns.terms import INT64, Term, where
from tpuapps.db.columns.types import BIGINT, HUGEINT
from tpuapps.db.functions.binding import call, cast, literal, unified
from tpuapps.db.functions.numeric.arithmetic import TINYINT, exact
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.logical.expressions import Call, Expression

_MOST_FACTORIAL = 33  # that a HUGEINT holds
_EUCLID_STEPS = 92  # The 93rd Fibonacci number is past 2⁶³.


def _integers(*values: Expression) -> Typed:
    if any(one.type.kind not in ("integer", "null") for one in values):
        return None
    return (same := unified(values)), same[0].type


def _one_word(*values: Expression) -> Typed:
    typed = _integers(*values)
    return typed if isinstance(typed, tuple) and typed[1].limits[1] <= BIGINT.limits[1] else None


def _word(value: Column) -> Term:
    return value.data.words_for(*BIGINT.limits)[0]


def _bitwise(call: Call, left: Column, right: Column) -> Column:
    change = {"&": operator.and_, "|": operator.or_, "xor": operator.xor}[call.function]
    words = map(change, *(one.data.words_for(*call.type.limits) for one in (left, right)))
    return Column(call.type, Integers(tuple(words), *call.type.limits))


for _name in ("&", "|", "xor"):
    function(_name, lambda left, right: _integers(left, right))(_bitwise)


@function("~", lambda value: _integers(value))
def _inverted(call: Call, value: Column) -> Column:
    return Column(call.type, Integers.of(sum(call.type.limits)) - value.data)


@function("<<", lambda value, places: _one_word(value, places), can_fail=True)
def _shifted_left(call: Call, value: Column, places: Column) -> Column:
    count = _word(places)
    factor = terms.constant(1, INT64) << where((count < 0) | (count > 62), 62, count)
    result = exact(call.type, value.data * Integers((factor,), 1, 1 << 62))
    is_wrong = (value.data < 0) | (count < 0) | ((count > 62) & (value.data > 0))
    return result.failing(
        is_wrong, "overflow: << needs numbers that are not negative, and a result that fits."
    )


@function(">>", lambda value, places: _one_word(value, places))
def _shifted_right(call: Call, value: Column, places: Column) -> Column:
    count = _word(places)
    shifted = Integers((_word(value) >> (count & 63),), *BIGINT.limits).within(*call.type.limits)
    return Column(call.type, choose((count < 0) | (count >= call.type.bits), 0, shifted))


@function("bit_count", lambda value: _one_word(value) and ([value], TINYINT))
def _bit_count(call: Call, value: Column) -> Column:
    word = _word(value)
    count = functools.reduce(operator.add, [(word >> place) & 1 for place in range(value.type.bits)])
    return Column(TINYINT, Integers((count,), *BIGINT.limits).within(0, 64))


def _euclid(one: Array, other: Array) -> list[Array]:
    """On numbers that are not positive, since −2⁶³ has no opposite."""

    def step(_: Array, pair: list[Array]) -> list[Array]:
        is_done = pair[1] == 0
        return [core.where(is_done, *pair), pair[0] % core.where(is_done, -1, pair[1])]

    zeros = (one ^ one) | (other ^ other)
    return core.fori_loop(0, _EUCLID_STEPS, step, [zeros - abs(one), zeros - abs(other)])[:1]


def _pair_rule(one: Expression, other: Expression) -> Typed:
    return _one_word(one, other) and ([cast(one, BIGINT), cast(other, BIGINT)], BIGINT)


@function("gcd greatest_common_divisor", _pair_rule, can_fail=True)
def _gcd(call: Call, one: Column, other: Column) -> Column:
    (opposite,) = terms.several(_euclid, [_word(one), _word(other)], [INT64])
    return exact(BIGINT, -Integers((opposite,), BIGINT.limits[0], 0))


@macro("lcm least_common_multiple")
def _lcm(one: Expression, other: Expression) -> Typed:
    divisor = call("greatest", call("gcd", one, other), literal(1))
    return call("abs", call("mul", call("floordiv", one, divisor), other))


@macro("factorial")
def _factorial(value: Expression) -> Typed:
    if value.type.kind not in ("integer", "null"):
        return None
    cases = [(call("eq", value, literal(n)), literal(math.factorial(n))) for n in range(_MOST_FACTORIAL + 1)]
    known = call("case", *(one for pair in cases for one in pair))
    beyond = Call("error", (), HUGEINT, f"overflow: factorial needs a number from 0 to {_MOST_FACTORIAL}.")
    return call(
        "case", call("not", call("between", value, literal(0), literal(_MOST_FACTORIAL))), beyond, known
    )
