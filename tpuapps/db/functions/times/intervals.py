"""Intervals, and the types that the arithmetic operators give to times."""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.types import BIGINT, DATE, DOUBLE, INTERVAL, MONTHS, NULL, TEXT, TIMESTAMP, Type
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions.binding import TICKS_PER_SECOND, call, cast, finest_unit, is_text, literal, unified
from tpuapps.db.functions.evaluation import folded
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.logical.expressions import Call, Expression, Literal

KINDS = {"date", "timestamp", "time", "interval", "months"}
PLAIN = {MONTHS, *(Type("interval", unit=unit) for unit in TICKS_PER_SECOND)}
# Months and ticks together. As a column it has months of 30 days, as in DuckDB's comparisons and frames.
MIXED = Type("interval", precision=1)
MONTHS_IN = {"month": 1, "quarter": 3, "year": 12, "decade": 120, "century": 1200, "millennium": 12_000}
MICROSECONDS_IN = {
    **{"microsecond": 1, "millisecond": 10**3, "second": 10**6, "minute": 60 * 10**6},
    **{"hour": 3600 * 10**6, "day": 86_400 * 10**6, "week": 7 * 86_400 * 10**6},
}
_MONTH = 30 * MICROSECONDS_IN["day"]
_SPELLINGS = {
    **{"y": "year", "yr": "year", "mon": "month", "d": "day", "w": "week", "h": "hour", "hr": "hour"},
    **{"m": "minute", "min": "minute", "s": "second", "sec": "second", "ms": "millisecond"},
    **{"msec": "millisecond", "us": "microsecond", "usec": "microsecond", "centuries": "century"},
    **{"millennia": "millennium", "dayofweek": "dow", "weekday": "dow", "dayofyear": "doy"},
    **{"dayofmonth": "day", "weekofyear": "week"},
}
_AMOUNT = re.compile(r"\s*(?:(-?)(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?|([-+]?\d+(?:\.\d+)?)\s*([a-z]*))\s*")


def unit_named(name: object) -> str:
    text = str(name).lower()
    return _SPELLINGS.get(text) or _SPELLINGS.get(text.removesuffix("s"), text.removesuffix("s"))


def parsed(text: str) -> tuple[int, int] | None:
    """The months and microseconds of text such as "1 year 2 days 03:00"."""
    months, ticks, at = Fraction(0), Fraction(0), 0
    text, ago, rest = text.lower().partition(" ago")
    while match := _AMOUNT.match(text, at):
        sign, hours, minutes, seconds, amount, unit = match.groups()
        at, unit = match.end(), unit_named(unit or "second")
        if hours:
            ticks += (
                (-1 if sign else 1) * (int(hours) * 3600 + int(minutes) * 60 + Fraction(seconds or 0)) * 10**6
            )
        elif unit in MONTHS_IN:
            own = Fraction(amount) * MONTHS_IN[unit]
            if unit not in ("month", "quarter"):
                own = Fraction(int(2 * own) - int(own))  # the nearest month, with halves away from zero
            months += int(own)
            ticks += (own - int(own)) * _MONTH
        elif unit in MICROSECONDS_IN:
            ticks += Fraction(amount) * MICROSECONDS_IN[unit]
        else:
            return None
    fits = abs(months) <= MONTHS.limits[1] and abs(ticks) + abs(months) * _MONTH <= INTERVAL.limits[1]
    way = -1 if ago else 1
    return (way * int(months), way * int(ticks)) if at and at == len(text) and fits and not rest else None


@macro("interval")
def _interval(amount: Expression, option: str | None = None) -> Typed:
    """So many of the unit `option`, or without one a text such as "1 year 2 days"."""
    if isinstance(amount, Literal) and is_text(amount):
        text = f"{amount.value} {option}" if option else amount.value
        if (found := parsed(text)) is None:
            raise ValueError(f"cannot read the text {text!r} as an INTERVAL. Write it like '1 year 2 days'.")
        months, ticks = Literal(found[0], MONTHS), Literal(found[1], INTERVAL)
        return _joined(months if found[0] else None, ticks if found[1] or not found[0] else None)
    if option is None:
        return cast(amount, INTERVAL)
    unit = unit_named(option)
    if unit not in MONTHS_IN and unit not in MICROSECONDS_IN:
        raise UnsupportedQueryError(f"an INTERVAL of {option} is not supported.")
    if amount.type.kind != "integer" and unit not in ("second", "millisecond"):
        amount = cast(call("trunc", cast(amount, DOUBLE)), BIGINT)
    step = Literal(MONTHS_IN[unit], MONTHS) if unit in MONTHS_IN else Literal(MICROSECONDS_IN[unit], INTERVAL)
    return call("mul", step, amount)


@function("months_and_ticks", folds=False)
def _months_and_ticks(call: Call, months: Column, ticks: Column) -> Column:
    return Column(MIXED, months.data * _MONTH + ticks.data).checked("overflow: an INTERVAL is too long.")


def _joined(months: Expression | None, ticks: Expression | None) -> Expression | None:
    if months is None or ticks is None:
        return months or ticks
    return Call("months_and_ticks", (months, cast(ticks, INTERVAL)), MIXED)


def parts(interval: Expression) -> tuple[Expression | None, Expression | None]:
    """Its months and its ticks, if it has any."""
    if isinstance(interval, Call) and interval.function == "months_and_ticks":
        return interval.arguments[0], interval.arguments[1]
    if interval.type.precision:
        raise UnsupportedQueryError(
            "a column of intervals with both months and days can only be compared. Keep the two apart."
        )
    return (interval, None) if interval.type == MONTHS else (None, interval)


def _plain(name: str, left: Expression, right: Expression, type_: Type) -> Expression:
    return folded(Call(name, (left, right), type_))


def _in_ticks(name: str, left: Expression, right: Expression, result: Type) -> Expression:
    unit = finest_unit(left.type, right.type, TIMESTAMP)
    left, right = (cast(one, replace(one.type, unit=unit)) for one in (left, right))
    return _plain(name, left, right, replace(result, unit=unit))


def _scaled(name: str, interval: Expression, factor: Expression) -> Expression | None:
    months, ticks = parts(interval)
    is_exact = name == "mul" and factor.type.kind == "integer"
    if months and not is_exact:
        raise UnsupportedQueryError("an INTERVAL of months can only be multiplied by an integer.")
    if ticks and is_exact:
        ticks = cast(ticks, replace(ticks.type, unit=finest_unit(ticks.type, INTERVAL)))
        ticks = _plain("mul", ticks, factor, ticks.type)
    elif ticks:
        floats = call(name, folded(Call("cast", (cast(ticks, INTERVAL),), DOUBLE)), factor)
        ticks = folded(Call("cast", (floats,), INTERVAL))
    return _joined(months and _plain("mul", months, factor, MONTHS), ticks)


def _summed(name: str, left: Expression, right: Expression) -> Expression | None:
    def part(one: Expression | None, other: Expression | None) -> Expression | None:
        if one is None or other is None:
            return one or (other if other is None or name == "add" else call("neg", other))
        return (
            _plain(name, one, other, MONTHS) if one.type == MONTHS else _in_ticks(name, one, other, INTERVAL)
        )

    return _joined(*map(part, parts(left), parts(right)))


def _shifted(name: str, time: Expression, interval: Expression) -> Expression:
    months, ticks = parts(interval)
    if time.type.kind == "time":
        return cast(_in_ticks(name, time, ticks, TIMESTAMP), time.type) if ticks else time
    time = cast(time, Type("timestamp", unit=finest_unit(time.type, TIMESTAMP), zone=time.type.zone))
    if months:
        time = _plain("add_months", time, months if name == "add" else call("neg", months), time.type)
    return _in_ticks(name, time, ticks, time.type) if ticks else time


def operation(name: str, left: Expression, right: Expression) -> Expression | None:
    """An arithmetic operator with a time or an interval on one side."""
    order = ["date", "timestamp", "time", "text", "months", "interval", "null"]
    ranks = [order.index(one.type.kind) if one.type.kind in order else len(order) for one in (left, right)]
    if name in ("add", "mul") and ranks[0] > ranks[1]:
        left, right = right, left
    spans = ("interval", "months")
    if NULL in (left.type, right.type):
        return Literal(None, right.type if left.type == NULL else left.type)
    if name in ("mul", "truediv"):
        return _scaled(name, left, right) if left.type.kind in spans and right.type.is_number else None
    if name not in ("add", "sub"):
        return None
    if left.type == TEXT:
        left = cast(left, TIMESTAMP if right.type.kind in spans else right.type)
    elif right.type == TEXT:
        is_interval = name == "add" or (isinstance(right, Literal) and parsed(right.value or "") is not None)
        right = cast(right, INTERVAL if is_interval else left.type)
    match left.type.kind, right.type.kind:
        case "interval" | "months", "interval" | "months":
            return _summed(name, left, right)
        case "date" | "timestamp" | "time", "interval" | "months":
            return _shifted(name, left, right)
        case "date", "integer":
            return _plain(name, left, right, DATE)
        case "date" | "timestamp", "integer" | "decimal" | "float":
            return _shifted(name, left, call("mul", call("interval", literal(1), option="day"), right))
        case "date", "time" if name == "add":
            return _in_ticks(name, cast(left, TIMESTAMP), right, TIMESTAMP)
        case "date", "date" if name == "sub":
            return _plain(name, left, right, BIGINT)
        case "date" | "timestamp", "date" | "timestamp" if name == "sub":
            left, right = unified([left, right])
            return _in_ticks(name, left, right, INTERVAL)
    return None
