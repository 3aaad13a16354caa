"""pandas' operators and row-wise methods as the engine's functions.

A rule takes the kind that pandas gives the result, then the operands: values and constants.
"""

from __future__ import annotations

import datetime
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns.types import BIGINT, BOOLEAN, DATE, DOUBLE, HUGEINT, MOST_DIGITS, TEXT, Type, decimal
from tpuapps.db.functions import call, cast, common_type, literal
from tpuapps.db.functions.binding import TICKS_PER_SECOND, finest_unit
from tpuapps.db.functions.like_pandas import as_type, elementwise, nan_as_null, with_nan, wrapped, wrapping
from tpuapps.db.lazy.kinds import OBJECT, Kind
from tpuapps.db.lazy.state import Value
from tpuapps.db.logical.expressions import Call, Expression, Literal, operands_of

RULES: dict[str, Callable[..., Expression]] = {}
_NUMBERS = ("boolean", "integer", "float")
_TIMES = ("timestamp", "interval")
_ROUNDINGS = {"lt": math.ceil, "le": math.floor, "gt": math.floor, "ge": math.ceil, "eq": None, "ne": None}
_FALSE = Literal(False, BOOLEAN)


class NoRule(Exception):
    """The engine has nothing with pandas' meaning for these operands."""


def require(condition: Any) -> None:
    if not condition:
        raise NoRule


def _rule(*names: str) -> Callable[[Callable[..., Expression]], None]:
    """The rule is also given its name, first."""
    return lambda rule: RULES.update((name, functools.partial(rule, name)) for name in names)


def _is_null(constant: Any) -> bool:
    return pd.api.types.is_scalar(constant) and pd.isna(constant)


def _exact(constant: Any, type_: Type) -> Fraction:
    """A constant in the type's own integers."""
    require(not _is_null(constant))
    if type_.kind in _TIMES:
        is_moment = isinstance(constant, datetime.datetime | np.datetime64)
        require(is_moment or isinstance(constant, datetime.timedelta | np.timedelta64))
        time: Any = pd.Timestamp(constant) if is_moment else pd.Timedelta(constant)
        require(is_moment == (type_.kind == "timestamp"))
        require(not is_moment or (time.tz is None) == (type_.zone is None))
        return Fraction(int(time.asm8.view("i8")) * TICKS_PER_SECOND[type_.unit], TICKS_PER_SECOND[time.unit])
    if type_ == DATE:
        require(type(constant) is datetime.date)
        return Fraction(literal(constant).value)
    constant = constant.item() if isinstance(constant, np.number | np.bool_) else constant
    require(type_.kind in ("boolean", "integer", "decimal") and isinstance(constant, int | float | Decimal))
    # NumPy rounds integers to floats to meet a float, which changes nothing below 2^53.
    require(isinstance(constant, int) or abs(constant) < (math.inf if type_.kind == "decimal" else 2**53))
    return Fraction(constant) * 10**type_.scale


def _whole(number: Fraction | int, type_: Type) -> Literal:
    require(number.denominator == 1 and type_.limits[0] <= number <= type_.limits[1])
    return Literal(bool(number) if type_ == BOOLEAN else int(number), type_)


def converted(operand: Any, type_: Type) -> Expression:
    """A value or a constant in a type that pandas has chosen for it."""
    if isinstance(operand, Value):
        own = operand.expression.type
        are_numbers = own.kind in _NUMBERS and type_.kind in _NUMBERS
        is_time = own.kind == type_.kind in _TIMES and (own.zone is None) == (type_.zone is None)
        require(are_numbers or is_time or own == type_ or own.kind == "null" or own.widens_to(type_))
        return as_type(operand.expression, type_)
    if _is_null(operand):
        return Literal(None, type_)
    if type_ == TEXT:
        require(isinstance(operand, str))
        return Literal(str(operand), TEXT)
    if type_.kind == "float":
        require(isinstance(operand, int | float | np.integer | np.floating | np.bool_))
        with np.errstate(over="ignore"):
            return Literal(type_.float_dtype.type(operand).item(), type_)
    return _whole(_exact(operand, type_), type_)


def _floats(kind: Kind, result: Expression) -> Expression:
    result = as_type(result, kind.type)
    return result if kind.keeps_nan else nan_as_null(result)


def _as_decimal(operand: Any) -> Expression:
    require(isinstance(operand, Value | int | Decimal))
    given = operand.expression if isinstance(operand, Value) else literal(operand)
    require(given.type.is_exact_number)
    return cast(given, decimal(MOST_DIGITS, given.type.scale))


def in_one_type(values: Sequence[Expression]) -> list[Expression]:
    """Unlike SQL, this rounds no decimal to make room, and gives integers beside floats all 64 bits."""
    types = {one.type for one in values}
    if len(types) > 1 and any(one.kind in ("decimal", "float") for one in types):
        is_exact = not any(one.kind == "float" for one in types)
        types = {decimal(MOST_DIGITS, max(one.scale for one in types)) if is_exact else DOUBLE}
    return [cast(one, common_type(*types)) for one in values]


def _ticks(operand: Any, unit: str) -> Expression:
    if isinstance(operand, Value):
        own = operand.expression.type
    else:
        require(isinstance(operand, datetime.datetime | datetime.timedelta | np.datetime64 | np.timedelta64))
        own = literal(operand).type
    require(own.kind in _TIMES)
    return wrapped(converted(operand, replace(own, unit=unit)), BIGINT)


@_rule("add", "sub", "mul", "truediv", "floordiv", "mod")
def _arithmetic(name: str, kind: Kind, *operands: Any) -> Expression:
    type_, is_arrow = kind.type, isinstance(kind.dtype, pd.ArrowDtype)
    if type_.kind == "decimal":
        require(name in ("add", "sub", "mul"))
        exact = call(name, *map(_as_decimal, operands))
        return cast(exact, type_) if is_arrow else exact
    if type_.kind in _TIMES:
        require(name in ("add", "sub"))
        return wrapped(call(name, *(_ticks(one, type_.unit) for one in operands)), type_)
    require(type_.kind in ("integer", "float") and not (is_arrow and name in ("floordiv", "mod")))
    left, right = (converted(one, type_) for one in operands)
    if type_.kind == "float":
        require(name not in ("floordiv", "mod") and not (is_arrow and name == "truediv"))
        # The factors of a product keep their nulls, since its sum may be made from theirs.
        left, right = (left, right) if name == "mul" else map(with_nan, (left, right))
        return _floats(kind, call(name, left, right))
    # Arrow's integers are checked, as SQL's are.
    return call(name, left, right) if is_arrow else wrapping(name, left, right)


@_rule("pow")
def _power(name: str, kind: Kind, base: Any, exponent: Any) -> Expression:
    require(isinstance(exponent, int | float) and math.isfinite(exponent) and exponent != 0)
    if exponent == 2 or (kind.type.kind == "integer" and 0 < exponent < 9):
        require(kind.type.kind != "decimal" or kind.dtype == OBJECT)
        factor = base if kind.type.kind == "decimal" else Value(kind, converted(base, kind.type))
        result = factor.expression
        for _ in range(int(exponent) - 1):
            result = RULES["mul"](kind, Value(kind, result), factor)
        return result
    require(kind.type.kind == "float" and kind.dtype != OBJECT)
    base = converted(base, DOUBLE)
    return _floats(
        kind, call("sqrt", base) if exponent == 0.5 else call(name, base, literal(float(exponent)))
    )


@_rule("neg", "abs", "pos")
def _signed(name: str, kind: Kind, value: Value) -> Expression:
    given, type_ = value.expression, value.expression.type
    require(type_.is_number)
    if name == "pos":
        return given
    if type_.kind != "integer" or isinstance(kind.dtype, pd.ArrowDtype):
        return call(name, given)
    negated = wrapping("sub", Literal(0, type_), given)
    return negated if name == "neg" else call("case", call("lt", given, Literal(0, type_)), negated, given)


_IN_SQL = {"log": "ln", "arcsin": "asin", "arccos": "acos", "arctan": "atan"}
_IN_CORE = ("floor", "ceil", "rint", "trunc", "log1p", "expm1")


@_rule(*_IN_SQL, *_IN_CORE, "sqrt", "exp", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
def _of_floats(name: str, kind: Kind, value: Value) -> Expression:
    require(kind.type.kind == "float")
    given = converted(value, DOUBLE)
    return _floats(
        kind, elementwise(name, given) if name in _IN_CORE else call(_IN_SQL.get(name, name), given)
    )


@_rule("maximum", "minimum")
def _extreme(name: str, kind: Kind, *operands: Any) -> Expression:
    require(kind.type.kind in _NUMBERS and kind.dtype != OBJECT and not kind.keeps_nan)
    left, right = (converted(one, kind.type) for one in operands)
    is_first = call("ge" if name == "maximum" else "le", left, right)
    return call("case", is_first, left, call("not", is_first), right)


@_rule("isnan")
def _isnan(name: str, kind: Kind, value: Value) -> Expression:
    require(value.kind.is_numpy)
    return call("is_null", value.expression)


@_rule("round")
def _round(name: str, kind: Kind, value: Value, decimals: Any = 0) -> Expression:
    given, type_ = value.expression, value.expression.type
    require(isinstance(decimals, int) and kind.dtype != OBJECT and not isinstance(kind.dtype, pd.ArrowDtype))
    if type_.kind == "integer" and decimals >= 0:
        return given
    require(type_.kind == "float" and abs(decimals) < 16)
    there, back = ("mul", "truediv") if decimals >= 0 else ("truediv", "mul")
    scale = converted(10 ** abs(decimals), type_)
    return call(back, elementwise("rint", call(there, given, scale)), scale)


def _compared(name: str, left: Value, right: Any) -> Expression:
    type_ = left.expression.type
    if isinstance(right, Value):
        other = right.expression.type
        require(not right.kind.keeps_nan and not right.kind.is_categorical)
        if "float" in (type_.kind, other.kind):
            require({type_.kind, other.kind} <= {*_NUMBERS})
            type_ = type_ if type_ == other else DOUBLE
        elif type_.kind == other.kind in _TIMES:
            type_ = replace(type_, unit=finest_unit(type_, other))
        elif type_.is_exact_number and other.is_exact_number:
            return call(name, left.expression, right.expression)
        else:
            require(type_ == other)
        return call(name, converted(left, type_), converted(right, type_))
    require(not _is_null(right))
    if type_.kind in ("text", "float"):
        type_ = DOUBLE if type_.kind == "float" and isinstance(right, np.generic) else type_
        return call(name, converted(left, type_), converted(right, type_))
    if isinstance(right, str) and left.kind.dtype.kind == "M" and type_.kind == "timestamp":
        right = pd.to_datetime(right, errors="coerce")
        right = right.tz_localize(type_.zone) if type_.zone and right.tzinfo is None else right
    number, rounding = _exact(right, type_), _ROUNDINGS[name]
    bound = rounding(number) if rounding else number
    return call(name, left.expression, _whole(bound, HUGEINT if type_.kind == "integer" else type_))


@_rule(*_ROUNDINGS)
def _comparison(name: str, kind: Kind, left: Any, right: Any) -> Expression:
    """Without a nullable dtype, a missing value is unequal to all."""
    require(isinstance(left, Value) and not left.kind.keeps_nan)
    require(not left.kind.is_categorical or (name in ("eq", "ne") and left.kind.type == TEXT))
    result = _compared(name, left, right)
    return call("coalesce", result, Literal(name == "ne", BOOLEAN)) if kind.is_numpy else result


def predicates(condition: Expression) -> list[Expression]:
    """The terms of a filter, in which null may stay for false. Each is as plain as a scan needs it."""
    found = []
    for term in operands_of("and", condition):
        if isinstance(term, Call) and term.function == "coalesce" and term.arguments[1:] == (_FALSE,):
            term = term.arguments[0]
        if isinstance(term, Call) and term.function == "or":
            term = call("or", *(call("and", *predicates(one)) for one in term.arguments))
        if isinstance(term, Call) and term.function in _ROUNDINGS and isinstance(term.arguments[1], Literal):
            found.append(call(term.function, with_nan(term.arguments[0]), term.arguments[1]))
        found.append(term)
    return list(dict.fromkeys(found))


@_rule("isin")
def _isin(name: str, kind: Kind, value: Value, options: Any) -> Expression:
    type_ = DOUBLE if value.kind.type.kind == "float" else value.kind.type
    require(type_ != BOOLEAN and not any(map(_is_null, options)) and not value.kind.keeps_nan)
    found = call("in", converted(value, type_), *(converted(one, type_) for one in options))
    return call("coalesce", found, _FALSE)


@_rule("and", "or", "xor", "invert")
def _logic(name: str, kind: Kind, *operands: Any) -> Expression:
    require(
        all(one.kind.dtype.kind == "b" if isinstance(one, Value) else type(one) is bool for one in operands)
    )
    flags = [converted(one, BOOLEAN) for one in operands]
    return call({"xor": "ne", "invert": "not"}.get(name, name), *flags)


def kept_by(name: str, condition: Any) -> Expression:
    """The rows that "where" or "mask" leave as they are."""
    require(isinstance(condition, Value) and condition.kind.dtype.kind == "b")
    flags = condition.expression if name == "where" else call("not", condition.expression)
    return call("coalesce", flags, _FALSE)


@_rule("where", "mask")
def _where(name: str, kind: Kind, value: Value, condition: Any, other: Any = None) -> Expression:
    return call("case", kept_by(name, condition), *_alike(kind, value, other))


@_rule("fillna")
def _fillna(name: str, kind: Kind, value: Value, other: Any) -> Expression:
    return call("coalesce", *_alike(kind, value, other)) if value.kind.holds_nulls else value.expression


def _alike(kind: Kind, *operands: Any) -> list[Expression]:
    if kind.type.kind == "decimal" and kind.dtype == OBJECT:
        return in_one_type([literal(None) if _is_null(one) else _as_decimal(one) for one in operands])
    return [converted(one, kind.type) for one in operands]


@_rule("np.where")
def _choice(name: str, kind: Kind, condition: Any, *branches: Any) -> Expression:
    if kind.type == TEXT:  # NumPy would write out a number beside text, and NaN too
        require(all(one is None or isinstance(one, Value | str) for one in branches))
    return call("case", kept_by("where", condition), *_alike(kind, *branches))


@_rule("astype")
def _astype(name: str, kind: Kind, value: Value, dtype: Any) -> Expression:
    given, source, target = value.expression, value.expression.type, kind.type
    if kind.dtype == value.kind.dtype and not kind.is_categorical and source == target:
        return given
    require(source.kind in (*_NUMBERS, "decimal") and target.kind in _NUMBERS and not value.kind.keeps_nan)
    if target.kind == "float" or kind.holds_nulls or isinstance(value.kind.dtype, pd.ArrowDtype):
        # Nullable dtypes and Arrow refuse what would lose digits, or a null.
        require(
            target.kind == "float" or (kind.holds_nulls and (source == target or source.widens_to(target)))
        )
        return as_type(given, target)
    require(source.kind != "decimal")
    if target == BOOLEAN and value.kind.dtype.kind == "f" and value.kind.is_numpy:
        return call("coalesce", cast(given, BOOLEAN), Literal(True, BOOLEAN))
    require(value.kind.dtype != OBJECT)
    given = Call("required", (given,), source, str(kind.dtype)) if value.kind.holds_nulls else given
    return as_type(given, target)


_WEEKDAYS = ("dt.dayofweek", "dt.day_of_week", "dt.weekday")
_PARTS = {
    **{f"dt.{part}": part for part in ("year", "quarter", "month", "day", "hour", "minute", "second")},
    **{
        "dt.dayofyear": "doy",
        "dt.day_of_year": "doy",
        "dt.month_name": "monthname",
        "dt.day_name": "dayname",
    },
    **dict.fromkeys(_WEEKDAYS, "isodow"),
}


@_rule(*_PARTS, "dt.date")
def _part(name: str, kind: Kind, value: Value, *locale: Any) -> Expression:
    require(value.kind.type.kind in ("timestamp", "date") and not locale)
    if name == "dt.date":
        return cast(value.expression, DATE)
    part = call("part", value.expression, option=_PARTS[name])
    return as_type(call("sub", part, literal(1)) if name in _WEEKDAYS else part, kind.type)


@_rule("dt.floor", "dt.ceil", "dt.normalize", "dt.days", "dt.total_seconds")
def _in_steps(name: str, kind: Kind, value: Value, frequency: Any = "D") -> Expression:
    type_ = value.kind.type
    require(type_.kind in _TIMES and type_.zone is None and value.kind.is_numpy)
    ticks, per_second = wrapped(value.expression, BIGINT), TICKS_PER_SECOND[type_.unit]
    if name == "dt.total_seconds":
        return call("truediv", ticks, literal(float(per_second)))
    step = _whole(Fraction(pd.tseries.frequencies.to_offset(frequency).nanos * per_second, 10**9), BIGINT)
    if name == "dt.days":
        return as_type(wrapping("floordiv", ticks, step), kind.type)
    if name == "dt.ceil":
        ticks = call("add", ticks, Literal(step.value - 1, BIGINT))
    return wrapped(call("sub", ticks, wrapping("mod", ticks, step)), type_)
