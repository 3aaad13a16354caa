"""Making times from numbers, and measuring and dividing the time between them."""

from __future__ import annotations

import functools
from dataclasses import replace

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.types import BIGINT, DATE, DOUBLE, INTERVAL, TIME, TIMESTAMP, Type
from tpuapps.db.functions.binding import call, cast, is_text, literal, takes, unified
from tpuapps.db.functions.evaluation import folded
from tpuapps.db.functions.numeric.arithmetic import exact
from tpuapps.db.functions.numeric.numbers import floored, rounded, times
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.functions.times import calendar, intervals
from tpuapps.db.functions.times.dates import as_time, bounded, unit_of
from tpuapps.db.functions.times.intervals import MICROSECONDS_IN, MONTHS_IN
from tpuapps.db.logical.expressions import Call, Expression, Literal

_UTC = replace(TIMESTAMP, zone="UTC")
_NANOSECONDS_IN = {"ms": 10**6, "us": 10**3, "ns": 1}
_MONDAY_IN_2000 = 10_959 * MICROSECONDS_IN["day"]  # where DuckDB's buckets of days start


@function("_rescaled", can_fail=True)
def _rescaled(call: Call, value: Column) -> Column:
    """The same integers as another type, times the first number of `option` over the second."""
    assert isinstance(call.option, tuple)
    above, below = call.option
    return exact(
        call.type, rounded(value.data, below // above) if below > above else times(value.data, above // below)
    )


def _as(type_: Type, value: Expression, above: int = 1, below: int = 1) -> Expression:
    return folded(Call("_rescaled", (value,), type_, (above, below)))


def _epoch_in(unit: str, value: Expression) -> Typed:
    if unit == "ms" and value.type.kind == "integer":
        return _as(TIMESTAMP, value, 1000)
    value = as_time(value)
    if value.type.kind == "months" or value.type == intervals.MIXED:
        return None
    per_tick = calendar.SECONDS_PER_DAY * 10**9 // calendar.ticks_per_day(value.type)
    return _as(BIGINT, value, per_tick, _NANOSECONDS_IN[unit])


for _unit in _NANOSECONDS_IN:
    macro(f"epoch_{_unit}")(functools.partial(_epoch_in, _unit))
for _name, _unit in {
    **{f"{one}s": one for one in (*MONTHS_IN, *MICROSECONDS_IN)},
    "centuries": "century",
    "millennia": "millennium",
}.items():
    macro(f"to_{_name}")(functools.partial(lambda unit, count: call("interval", count, option=unit), _unit))


def _microseconds(seconds: Expression) -> Expression:
    return cast(call("mul", cast(seconds, DOUBLE), literal(1e6)), BIGINT)


@macro("to_timestamp")
def _to_timestamp(seconds: Expression) -> Typed:
    return (
        _as(_UTC, _microseconds(seconds)) if seconds.type.is_number or seconds.type.kind == "null" else None
    )


def _clock_rule(hour: Expression, minute: Expression, second: Expression) -> Typed:
    if takes(BIGINT, BIGINT, DOUBLE, gives=TIME)(hour, minute, second) is None:
        return None
    return [cast(hour, BIGINT), cast(minute, BIGINT), _microseconds(second)], TIME


@function("make_time", _clock_rule, can_fail=True)
def _make_time(call: Call, hour: Column, minute: Column, microsecond: Column) -> Column:
    (hours, minutes, rest), is_outside = bounded((hour, 0, 24), (minute, 0, 59), (microsecond, 0, 60 * 10**6))
    ticks = (hours * 60 + minutes) * MICROSECONDS_IN["minute"] + rest
    is_wrong = is_outside | (ticks > MICROSECONDS_IN["day"])
    return Column(TIME, ticks).failing(is_wrong, "make_time got a time that the clock does not have.")


@macro("make_timestamp")
def _make_timestamp(*fields: Expression) -> Typed:
    if len(fields) == 6:
        return call("add", call("make_date", *fields[:3]), call("make_time", *fields[3:]))
    return _as(TIMESTAMP, fields[0]) if [one.type.kind for one in fields] == ["integer"] else None


def _in_zone_rule(zone: Expression, value: Expression) -> Typed:
    if not isinstance(zone, Literal) or not is_text(zone):
        raise TypeError("a time zone must be constant text, such as 'Europe/Paris'.")
    if (name := calendar.zone_named(zone.value)) is None:
        raise ValueError(f"there is no time zone {zone.value!r}. Write it like 'Europe/Paris' or 'UTC'.")
    value = as_time(value)
    if value.type.kind not in ("date", "timestamp"):
        return None
    value = cast(value, replace(TIMESTAMP, zone=value.type.zone))
    return Call("timezone", (value,), TIMESTAMP if value.type.zone else _UTC, name)


@function("timezone", _in_zone_rule)
def _in_zone(call: Call, value: Column) -> Column:
    """What a zone's clocks show at a moment, or the moment at which they show a time."""
    zoned = replace(TIMESTAMP, zone=str(call.option))
    ticks = (
        calendar.local(Column(zoned, value.data))
        if value.type.zone
        else calendar.from_local(value.data, zoned)
    )
    return exact(call.type, ticks)


def _in_order(start: Expression, end: Expression) -> tuple[Expression, Expression, Expression] | None:
    """The earlier and the later time, and −1 if that swaps them, else 1."""
    start, end = unified([as_time(start), as_time(end)])
    if start.type.kind not in ("date", "timestamp"):
        return None
    start, end = (cast(one, replace(TIMESTAMP, zone=one.type.zone)) for one in (start, end))
    sign = call("case", call("le", start, end), literal(1), call("gt", start, end), literal(-1))
    return call("least", start, end), call("greatest", start, end), sign


def _months(count: Expression) -> Expression:
    return call("interval", count, option="month")


@macro("date_sub datesub")
def _date_sub(unit: Expression, start: Expression, end: Expression) -> Typed:
    """The whole units between two times."""
    name = unit_of("date_sub", unit)
    if (ends := _in_order(start, end)) is None:
        return None
    early, late, sign = ends
    if name in MONTHS_IN:
        months = call("date_diff", literal("month"), early, late)
        count = call("sub", months, cast(call("gt", call("add", early, _months(months)), late), BIGINT))
    else:
        count = call("date_diff", literal("microsecond"), early, late)
    return call("mul", call("floordiv", count, literal({**MONTHS_IN, **MICROSECONDS_IN}[name])), sign)


@macro("age")
def _age(end: Expression, start: Expression) -> Typed:
    """Field by field. A month that is borrowed has the days of the earlier time's month."""
    if (ends := _in_order(start, end)) is None:
        return None
    early, late = (cast(one, TIMESTAMP) for one in ends[:2])
    into = [call("sub", one, call("date_trunc", literal("month"), one)) for one in (early, late)]
    borrowed = cast(call("lt", into[1], into[0]), BIGINT)
    days = call("interval", call("mul", borrowed, call("days_in_month", early)), option="day")
    months = _months(call("sub", call("date_diff", literal("month"), early, late), borrowed))
    return call("mul", call("add", months, call("add", call("sub", into[1], into[0]), days)), ends[2])


def _bucket_rule(width: Expression, value: Expression, origin: Expression | None = None) -> Typed:
    width, value = (cast(width, INTERVAL) if is_text(width) else width), as_time(value)
    if value.type.kind not in ("date", "timestamp") or width.type.kind not in ("interval", "months"):
        return None
    if not isinstance(width, Literal) or (width.value or 0) <= 0:
        raise ValueError("time_bucket needs a constant width above zero, either of months or of a duration.")
    moments = _UTC if value.type.zone else TIMESTAMP
    result: Expression
    if origin is not None and origin.type.kind in ("interval", "months"):
        result = call("add", call("time_bucket", width, call("sub", value, origin)), origin)
    else:
        start = Literal(_MONDAY_IN_2000, moments) if origin is None else cast(as_time(origin), moments)
        step = width if width.type.kind == "months" else cast(width, INTERVAL)
        result = folded(Call("time_bucket", (cast(value, moments), start), moments, step))
    return cast(result, DATE if value.type == DATE else replace(TIMESTAMP, zone=value.type.zone))


@function("time_bucket", _bucket_rule)
def _time_bucket(call: Call, value: Column, origin: Column) -> Column:
    width, day = call.option, MICROSECONDS_IN["day"]
    assert isinstance(width, Literal)

    def down(counts: Integers, first: Integers) -> Integers:
        return times(floored(counts - first, width.value), width.value) + first

    if width.type.kind != "months":
        return exact(call.type, down(value.data, origin.data))
    months = (calendar.months_of(floored(one.data, day)) for one in (value, origin))
    return exact(call.type, calendar.first_days(down(*months)) * day)


macro("date_add")(lambda time, span: call("add", time, span))
macro("days_in_month")(lambda value: call("day", call("last_day", value)))
