"""`round`, `floor`, `ceil` and `trunc`. Decimals stay exact, and halves round away from zero."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tpuapps import core
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.terms import Term, apply, where
from tpuapps.db.columns.types import BIGINT, DOUBLE, MOST_DIGITS, decimal
from tpuapps.db.functions.binding import call, cast, common_type, literal
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.functions.numeric.arithmetic import as_number, exact
from tpuapps.db.functions.registry import Typed, function
from tpuapps.db.logical.expressions import Call, Expression, Literal

_ON_FLOATS: dict[str, Callable[[Term], Term]] = {
    "floor": functools.partial(apply, core.floor),
    "ceil": functools.partial(apply, core.ceil),
    "trunc": numbers.toward_zero,
    "round": numbers.half_away,
    "round_even": functools.partial(apply, core.rint),
}
_ON_DECIMALS: dict[str, Callable[[Integers, int], Integers]] = {
    "floor": numbers.floored,
    "ceil": lambda values, divisor: numbers.floored(values + (divisor - 1), divisor),
    "trunc": numbers.truncated,
    "round": numbers.rounded,
    "round_even": numbers.rounded_to_even,
}


def _whole_rule(name: str, value: Expression) -> Typed:
    value = as_number(value)
    if value.type.kind == "integer":
        return value if name == "trunc" else cast(value, DOUBLE)
    if value.type.kind == "decimal":
        return [value], decimal(value.type.precision, 0)
    return ([value], value.type) if value.type.kind == "float" else None


def _whole(call: Call, value: Column) -> Column:
    if call.type.kind == "float":
        return Column.of_floats(_ON_FLOATS[call.function](value.floats))
    return Column(call.type, _ON_DECIMALS[call.function](value.data, 10**value.type.scale))


function("floor", functools.partial(_whole_rule, "floor"))(_whole)
function("ceil ceiling", functools.partial(_whole_rule, "ceil"))(_whole)


@function(
    "trunc",
    lambda value, *digits: _round_rule("trunc", value, *digits) if digits else _whole_rule("trunc", value),
)
def _trunc(call: Call, value: Column, *scales: Column) -> Column:
    return _round(call, value, *scales) if scales or call.option is not None else _whole(call, value)


def _round_rule(name: str, value: Expression, digits: Expression = literal(0)) -> Typed:  # noqa: B008
    value, digits = as_number(value), as_number(digits)
    type_ = value.type
    if not type_.is_number or digits.type.kind != "integer":
        return None
    if type_.kind == "float":
        digits = cast(digits, DOUBLE)
        places = [
            call("case", call("lt", one, literal(0)), literal(0), one)
            for one in (digits, call("neg", digits))
        ]
        return [value, *(call("pow", literal(10), one) for one in places)], type_
    if not isinstance(digits, Literal):
        raise TypeError(f"{name} of an exact number needs a constant whole number of digits.")
    if not type_.is_signed:
        type_ = common_type(type_, BIGINT)
    if digits.value is None:
        return Literal(None, type_)
    if digits.value >= type_.scale:
        return cast(value, type_)
    if type_.kind == "decimal":
        type_ = decimal(type_.precision, max(digits.value, 0))
    return Call(name, (value,), type_, max(digits.value, -MOST_DIGITS - 2))


def _can_grow(call: Call) -> bool:
    return isinstance(call.option, int) and call.option < 0


@function("round", functools.partial(_round_rule, "round"), can_fail=_can_grow)
@function("round_even roundbankers", functools.partial(_round_rule, "round_even"), can_fail=_can_grow)
def _round(call: Call, value: Column, *scales: Column) -> Column:
    """A float comes with the powers of ten to multiply and to divide it by, one of which is 1."""
    if isinstance(call.option, int):
        steps = _ON_DECIMALS[call.function](value.data, 10 ** (value.type.scale - call.option))
        return exact(call.type, numbers.times(steps, 10 ** max(-call.option, 0)))
    floats, (up, down) = value.floats.astype(np.float64), (scale.floats for scale in scales)
    scaled = numbers.quotient(numbers.product(floats, up), down)
    whole = _ON_FLOATS[call.function](scaled)
    if call.function != "trunc":
        # 2.675 is a little less than it looks, though its product with 100 rounds to 267.5.
        error = numbers.product_error(floats, up)
        is_false_tie = abs(scaled - whole).equals(0.5) & (abs(error) > 0)
        whole = where(is_false_tie, scaled + apply(core.sign, error) * 0.5, whole)
    result = numbers.product(numbers.quotient(whole, up), down)
    is_zero = (down > 1) & (call.function != "trunc" or apply(core.isfinite, floats, dtype=bool))
    result = where(apply(core.isfinite, result, dtype=bool), result, where(is_zero, 0.0, floats))
    return Column.of_floats(result.astype(call.type.float_dtype))
