"""Making typed expressions: literals, casts and calls, with DuckDB's rules for types that meet."""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns.types import (
    BIGINT,
    BOOLEAN,
    DOUBLE,
    FLOAT,
    HUGEINT,
    INTEGER,
    INTERVAL,
    MOST_DIGITS,
    NULL,
    TEXT,
    Type,
    decimal,
)
from tpuapps.db.functions.evaluation import folded
from tpuapps.db.functions.registry import FUNCTIONS, Rule, Typed
from tpuapps.db.logical.expressions import Call, Expression, Literal

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NUMBERS = ("boolean", "integer", "decimal", "float")
_CASTS = {
    **dict.fromkeys(_NUMBERS, _NUMBERS),
    "date": ("timestamp",),
    "timestamp": ("timestamp", "date", "time"),
    "time": ("time",),
    "interval": ("interval",),
    "months": ("interval",),
}


class Untyped(Literal):
    """An integer as it was written, which takes the type of an integer beside it if it fits."""


def literal(value: Any) -> Literal:
    """A Python, NumPy or pandas value, with the type that DuckDB gives it."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else pd.Timedelta(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or value is pd.NA or value is pd.NaT:
        return Literal(None, NULL)
    if isinstance(value, bool | str):
        return Literal(value, BOOLEAN if isinstance(value, bool) else TEXT)
    if isinstance(value, int):
        for type_ in (INTEGER, BIGINT, HUGEINT):
            if type_.limits[0] <= value <= type_.limits[1]:
                return Untyped(int(value), type_)
    if isinstance(value, Decimal) and value.is_finite():
        sign, digits, exponent = value.as_tuple()
        assert isinstance(exponent, int)
        scale = max(-exponent, 0)
        whole = max(len(digits) + exponent, 0)
        if whole + scale <= MOST_DIGITS:
            number = (-1) ** sign * int("".join(map(str, digits))) * 10 ** max(exponent, 0)
            return Literal(number, decimal(min(max(whole, 1) + scale, MOST_DIGITS), scale))
    if isinstance(value, int | float | Decimal):
        return Literal(float(value), DOUBLE)
    if isinstance(value, bytes):
        return Literal(value, Type.from_arrow(pa.binary()))
    if not isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise TypeError(f"a value of the type {type(value).__name__} cannot be a constant in a query.")
    type_ = Type.from_arrow(pa.scalar(value).type)
    if isinstance(value, pd.Timestamp | pd.Timedelta) and value.unit == "ns" and value.value % 1000:
        return Literal(value.value, replace(type_, unit="ns"))
    return Literal(pa.array([value], type_.to_arrow()).view(f"int{type_.bits}")[0].as_py(), type_)


def call(name: str, *arguments: Expression, option: Hashable = None) -> Expression:
    """The function on these arguments, cast as it needs them."""
    entry = FUNCTIONS[name]
    assert entry.rule is not None, name
    keywords = {} if option is None else {"option": option}
    try:
        entry.signature.bind(*arguments, **keywords)
    except TypeError:
        raise TypeError(f"{name} cannot take {len(arguments)} arguments.") from None
    typed = entry.rule(*arguments, **keywords)
    if typed is None:
        types = ", ".join(str(argument.type) for argument in arguments)
        raise TypeError(f"{name} cannot take ({types}). Check its arguments, or CAST them.")
    return folded(Call(name, tuple(typed[0]), typed[1], option) if isinstance(typed, tuple) else typed)


def cast(expression: Expression, type_: Type, *, is_try: bool = False) -> Expression:
    """With `is_try`, a value that cannot be converted is null and not an error.

    A text literal that is cast to INTERVAL keeps its months, and then has the type for those.
    """
    source, option = expression.type, "try" if is_try else None
    if source == type_:
        return Literal(expression.value, type_) if isinstance(expression, Untyped) else expression
    if source == NULL:
        return Literal(None, type_)
    if is_text(expression) and type_ == INTERVAL:
        with contextlib.suppress(*[ValueError] * is_try):
            return call("interval", expression)
    if source == TEXT and type_.kind == "timestamp" and type_.unit in ("s", "ms"):
        return cast(cast(expression, replace(type_, unit="us"), is_try=is_try), type_)  # which rounds
    if source == TEXT and type_.kind in _CASTS:
        read = folded(Call("from_text", (expression,), type_, option))
        return _refusing_special_times(expression, read) if is_try else read
    if type_ == TEXT and source.kind in _CASTS:
        return call("to_text", expression)
    if type_.kind not in _CASTS.get(source.kind, ()):
        raise TypeError(f"cannot cast {source} to {type_}.")
    return folded(Call("cast", (expression,), type_, option))


def _refusing_special_times(text: Expression, read: Expression) -> Expression:
    """DuckDB reads these as times, so the null of a TRY_CAST would be a wrong answer."""
    if read.type.kind not in ("date", "timestamp"):
        return read
    pattern = literal(r"(?i)^\s*(-?inf(inity)?|epoch)\s*$|^\s*-\d+-\d+-\d|\d \(BC\)")
    message = "TRY_CAST cannot read 'infinity', 'epoch' or a year BC as a time. Replace them with NULLIF."
    return call("case", call("regexp_matches", text, pattern), Call("error", (), read.type, message), read)


def is_text(expression: Expression) -> bool:
    """Whether it is a text literal, which can be read as any type."""
    return isinstance(expression, Literal) and expression.type == TEXT and expression.value is not None


def as_decimal(type_: Type) -> Type:
    """The narrowest DECIMAL for an exact number."""
    return type_ if type_.kind == "decimal" else decimal(min(len(str(type_.limits[1])), MOST_DIGITS), 0)


def decimal_digits(*types: Type) -> tuple[int, int]:
    """The digits before and after the point that all of some exact numbers fit in."""
    decimals = [as_decimal(type_) for type_ in types]
    return max(one.precision - one.scale for one in decimals), max(one.scale for one in decimals)


def _common_number(one: Type, other: Type) -> Type:
    kinds = {one.kind, other.kind}
    if "float" in kinds:
        return DOUBLE if DOUBLE in (one, other) else FLOAT
    if "decimal" in kinds:
        whole, scale = decimal_digits(one, other)
        if "integer" not in kinds:
            scale = min(scale, MOST_DIGITS - whole)
        return decimal(min(whole + scale, MOST_DIGITS), scale)
    if "boolean" in kinds:
        return other if one == BOOLEAN else one
    if one.is_signed == other.is_signed:
        return one if one.bits > other.bits else other
    return Type("integer", max(type_.bits * (1 if type_.is_signed else 2) for type_ in (one, other)))


def finest_unit(*types: Type) -> str:
    return max((one.unit for one in types if one.kind != "date"), key=TICKS_PER_SECOND.__getitem__)


def _common(one: Type, other: Type) -> Type:
    kinds = {one.kind, other.kind}
    if one == other or NULL in (one, other):
        return other if one == NULL else one
    if kinds.issubset(_NUMBERS):
        return _common_number(one, other)
    if kinds <= {"date", "timestamp"}:
        return Type("timestamp", unit=finest_unit(one, other), zone=one.zone or other.zone)
    if kinds in ({"time"}, {"interval"}):
        return Type(one.kind, unit=finest_unit(one, other), precision=max(one.precision, other.precision))
    raise TypeError(f"cannot combine {one} with {other}. Use CAST so that they match.")


def common_type(*types: Type) -> Type:
    """The type for a column with values of all these."""
    return functools.reduce(_common, dict.fromkeys(types), NULL)


def types_of(expressions: Sequence[Expression]) -> list[Type]:
    """Their types, once each literal has given way to the others as far as it can."""
    firm = [one.type for one in expressions if not isinstance(one, Untyped) and not is_text(one)]
    integer = common_type(*(type_ for type_ in firm if type_.kind == "integer"))
    low, high = integer.limits if integer != NULL else (0, -1)
    types = [
        integer if isinstance(one, Untyped) and low <= one.value <= high else one.type for one in expressions
    ]
    known = next((type_ for type_ in types if type_ not in (TEXT, NULL)), TEXT)
    return [known if is_text(one) else type_ for one, type_ in zip(expressions, types, strict=True)]


def unified(expressions: Sequence[Expression]) -> list[Expression]:
    """All of them in their common type."""
    type_ = common_type(*types_of(expressions))
    results = [cast(expression, type_) for expression in expressions]
    # Text that is read as an interval may give months.
    return results if all(one.type == type_ for one in results) else unified(results)


def _passes_for(argument: Expression, wanted: Type) -> bool:
    own = argument.type
    if own.kind in (wanted.kind, "null") or is_text(argument) or wanted == BOOLEAN:
        return True
    if wanted.kind == "float":
        return own.kind in _NUMBERS
    return wanted == TEXT and own.kind in ("date", "timestamp", "time")


def takes(*types: Type, gives: Type, defaults: Sequence[Any] = ()) -> Rule:
    """The rule of a function with fixed types. `defaults` are the values of its last arguments."""

    def rule(*arguments: Expression, option: Hashable = None) -> Typed:
        missing = len(types) - len(arguments)
        if not 0 <= missing <= len(defaults) or not all(map(_passes_for, arguments, types)):
            return None
        arguments += tuple(map(literal, defaults[len(defaults) - missing :]))
        return list(map(cast, arguments, types)), gives

    return rule
