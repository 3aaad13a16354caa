"""The arithmetic operators, exact on integers and decimals, and the functions of floats."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, choose
from tpuapps.db.columns.terms import Term, apply, where
from tpuapps.db.columns.types import BIGINT, BOOLEAN, DOUBLE, INTEGER, MOST_DIGITS, NULL, Type, decimal
from tpuapps.db.errors import NotFactorable
from tpuapps.db.functions.binding import (
    Untyped,
    as_decimal,
    call,
    cast,
    common_type,
    decimal_digits,
    literal,
    takes,
    types_of,
)
from tpuapps.db.functions.casts import to_floats
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.functions.times import intervals
from tpuapps.db.logical.expressions import Call, Expression, Literal

TINYINT = Type("integer", 8)
_DIGITS_IN_64_BITS = 18
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def as_number(value: Expression, otherwise: Type = BIGINT) -> Expression:
    """A boolean counts as an integer, and NULL as the type beside it."""
    return (
        cast(value, {BOOLEAN: INTEGER, NULL: otherwise}[value.type])
        if value.type in (BOOLEAN, NULL)
        else value
    )


def _decimal_result(name: str, left: Type, right: Type) -> Type:
    whole, scale = decimal_digits(left, right)
    if name == "mod":
        return decimal(whole + scale, scale) if whole + scale <= MOST_DIGITS else DOUBLE
    if name != "mul":
        return decimal(min(whole + scale + 1, MOST_DIGITS), scale)
    precisions, scale = [as_decimal(one).precision for one in (left, right)], left.scale + right.scale
    if scale > MOST_DIGITS:
        raise TypeError(f"the product of {left} and {right} needs {scale} decimal places. CAST one to fewer.")
    stays_narrow = max(precisions) <= _DIGITS_IN_64_BITS and scale < _DIGITS_IN_64_BITS
    return decimal(min(sum(precisions), _DIGITS_IN_64_BITS if stays_narrow else MOST_DIGITS), scale)


def _operator_rule(name: str, left: Expression, right: Expression) -> Typed:
    if {left.type.kind, right.type.kind} & intervals.KINDS:
        return intervals.operation(name, left, right)
    operands = [
        as_number(one, other.type if other.type.is_number else BIGINT)
        for one, other in ((left, right), (right, left))
    ]
    types = types_of(operands)
    if not all(one.is_number for one in types):
        return None
    type_ = common_type(*types)
    if type_.kind != "float" and (name == "truediv" or (name, type_.kind) == ("floordiv", "decimal")):
        type_ = DOUBLE
    elif type_.kind == "decimal":
        type_ = _decimal_result(name, *types)
    elif type_.kind == "integer" and type_ not in types:
        type_ = common_type(type_, BIGINT)
    # Exact operands stay as they are, since their integers do not depend on a width.
    return [
        cast(one, type_ if type_.kind == "float" else own) for one, own in zip(operands, types, strict=True)
    ], type_


def exact(type_: Type, data: Integers) -> Column:
    """A result, with a fault wherever it overflows its type."""
    step = "Cast an operand to a wider type, or to DOUBLE."
    message = (
        f"overflow: a result does not fit in {type_}. {step if type_.is_number else 'Filter out such rows.'}"
    )
    return Column(type_, data).checked(message)


def _aligned(call: Call, operands: Sequence[Column]) -> list[Integers]:
    return [numbers.times(one.data, 10 ** (call.type.scale - one.type.scale)) for one in operands]


def _can_overflow(call: Call) -> bool:
    if call.type.kind == "float":
        return False
    left, right = (
        [
            limit * (1 if call.function == "mul" else 10 ** (call.type.scale - one.type.scale))
            for limit in ([one.value or 0] if isinstance(one, Literal) else one.type.limits)
        ]
        for one in call.arguments
    )
    low, high = call.type.limits
    return not all(low <= _RING[call.function](one, other) <= high for one in left for other in right)


def _ring(call: Call, left: Column, right: Column) -> Column:
    name = call.function
    if call.type.kind == "float":
        return Column.of_floats(
            (numbers.product if name == "mul" else _RING[name])(left.floats, right.floats)
        )
    operands = (left.data, right.data) if name == "mul" else _aligned(call, (left, right))
    return exact(call.type, _RING[name](*operands))


for _name in _RING:
    function(_name, functools.partial(_operator_rule, _name), can_fail=_can_overflow)(_ring)


@function("truediv", functools.partial(_operator_rule, "truediv"))
def _truediv(call: Call, left: Column, right: Column) -> Column:
    return Column.of_floats(numbers.quotient(left.floats, right.floats))


def _division_can_fail(call: Call) -> bool:
    divisor = call.arguments[1]
    return not isinstance(divisor, Literal) or divisor.value in (0, -1)


@function("floordiv", functools.partial(_operator_rule, "floordiv"), can_fail=_division_can_fail)
@function("mod", functools.partial(_operator_rule, "mod"), can_fail=_division_can_fail)
def _division(call: Call, left: Column, right: Column) -> Column:
    """Integers round towards zero, unlike NumPy's. On floats `//` is `/`."""
    if call.type.kind != "float":
        result = exact(call.type, numbers.divided(*_aligned(call, (left, right)))[call.function == "mod"])
    elif call.function == "floordiv":
        result = _truediv(call, left, right)
    else:
        size = abs(left.floats) % abs(right.floats)
        return Column.of_floats(where(left.data < 0, -size, size))
    divisor = right.key()
    by_zero = divisor.equals(0) if divisor.low <= 0 <= divisor.high else None
    return result.failing(by_zero, "division by zero. Guard the divisor with NULLIF(x, 0).")


def _signed_rule(value: Expression) -> Typed:
    value = as_number(value)
    return ([value], value.type) if value.type.is_number or value.type in intervals.PLAIN else None


def _neg_rule(value: Expression) -> Typed:
    if isinstance(value, Untyped):
        return literal(-value.value)
    return call("mul", value, literal(-1)) if value.type.kind == "interval" else _signed_rule(value)


def _is_not_symmetric(call: Call) -> bool:
    return call.type.kind not in ("float", "decimal")


@function("neg", _neg_rule, can_fail=_is_not_symmetric)
@function("abs", _signed_rule, can_fail=_is_not_symmetric)
def _signed(call: Call, value: Column) -> Column:
    change = operator.neg if call.function == "neg" else operator.abs
    if call.type.kind == "float":
        return Column.of_floats(change(value.floats))
    return exact(call.type, change(value.data))


@function("sign", lambda value: ([value], TINYINT) if (value := as_number(value)).type.is_number else None)
def _sign(call: Call, value: Column) -> Column:
    key = value.key()
    is_positive = value.floats > 0 if value.type.kind == "float" else key > 0
    return Column(TINYINT, choose(is_positive, 1, choose(key < 0, -1, 0)))


@function("product")
def _product(call: Call, *operands: Column) -> Column:
    """Of the first `option` operands, unchecked. The others only lend their nulls."""
    assert isinstance(call.option, int)
    factors = operands[: call.option]
    if call.type.kind == "float":
        return Column.of_floats(functools.reduce(operator.mul, map(to_floats, factors)))
    return Column(call.type, functools.reduce(operator.mul, [factor.data for factor in factors]))


@function("factored", can_fail=True)
def _factored(call: Call, left: Column, right: Column) -> Column:
    """The product of two sums of floats, in place of the sum over all pairs of their terms."""
    one, other = to_floats(left), to_floats(right)
    is_infinite = apply(core.isinf, one, dtype=bool) | apply(core.isinf, other, dtype=bool)
    return Column.of_floats(one * other).failing(is_infinite, "a sum is infinite", NotFactorable)


@function("early", is_strict=False)
def _early(call: Call, value: Column) -> Column:
    """A value that is worked out before a join, which may yet drop the rows in which it fails."""
    faults = [
        one._replace(error=NotFactorable) if issubclass(one.error, Exception) else one for one in value.faults
    ]
    return replace(value, faults=tuple(faults))


@function("total", can_fail=lambda call: call.type.kind != "float")
def _total(call: Call, *operands: Column) -> Column:
    """Partial sums added up, and only then checked against the type."""
    if call.type.kind == "float":
        return Column.of_floats(functools.reduce(operator.add, map(to_floats, operands)))
    return exact(call.type, functools.reduce(operator.add, [operand.data for operand in operands]))


def _of_floats(name: str, formula: Callable[..., Term], operands: int = 1, gives: Type = DOUBLE) -> None:
    wrap = Column.of_flags if gives == BOOLEAN else Column.of_floats
    function(name, takes(*[DOUBLE] * operands, gives=gives))(
        lambda call, *columns: wrap(formula(*(column.floats for column in columns)))
    )


def _logarithm(base: Term, value: Term) -> Term:
    """Powers of the base give whole numbers, though ln(1000) / ln(10) falls just short of 3."""
    ratio = numbers.quotient(apply(core.log, value), apply(core.log, base))
    nearest = apply(core.rint, ratio)
    return where(apply(core.power, base, nearest).equals(value), nearest, ratio)


def _cube_root(value: Term) -> Term:
    """One of Newton's steps mends the rounding of ⅓, so that cubes have whole roots."""
    root = apply(core.power, abs(value), 1 / 3)
    better = root - numbers.quotient(
        root - numbers.quotient(abs(value), root * root), terms.constant(3.0, np.float64)
    )
    return where(numbers.is_nan(better), value, apply(core.sign, value) * better)


def _even(value: Term) -> Term:
    size = apply(core.ceil, abs(value) * 0.5) * 2.0
    return where(value < 0, -size, size)


for _name in (
    "sqrt",
    "exp",
    *(f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")),
):
    _of_floats(_name, functools.partial(apply, getattr(core, _name)))
for _name in ("isnan", "isinf", "isfinite"):
    _of_floats(_name, functools.partial(apply, getattr(core, _name), dtype=bool), gives=BOOLEAN)
_of_floats("ln", functools.partial(apply, core.log))
_of_floats("cbrt", _cube_root)
_of_floats("even", _even)
_of_floats("pow power", functools.partial(apply, core.power), 2)
_of_floats("atan2", functools.partial(apply, core.atan2), 2)
_of_floats("log2", functools.partial(_logarithm, terms.constant(2.0, np.float64)))
_of_floats("log10", functools.partial(_logarithm, terms.constant(10.0, np.float64)))
_of_floats("_logarithm", _logarithm, 2)
_of_floats("fmod", operator.mod, 2)
macro("log")(lambda *arguments: call("log10" if len(arguments) == 1 else "_logarithm", *arguments))
macro("pi")(lambda: literal(math.pi))
macro("cot")(lambda angle: call("truediv", literal(1.0), call("tan", angle)))
macro("degrees")(lambda angle: call("mul", cast(angle, DOUBLE), literal(180 / math.pi)))
macro("radians")(lambda angle: call("mul", cast(angle, DOUBLE), literal(math.pi / 180)))
macro("fdiv")(lambda left, right: call("floor", call("truediv", left, right)))
for _name, _operator in {"subtract": "sub", "multiply": "mul", "divide": "floordiv"}.items():
    macro(_name)(functools.partial(lambda name, left, right: call(name, left, right), _operator))
