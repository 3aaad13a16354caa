"""Functions of dates and times. A time with a zone is read in its own zone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.integers import Integers, choose
from tpuapps.db.columns.types import BIGINT, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP, Type
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions.binding import TICKS_PER_SECOND, call, cast, literal, takes, unified
from tpuapps.db.functions.evaluation import folded
from tpuapps.db.functions.numeric.arithmetic import exact
from tpuapps.db.functions.numeric.numbers import floored, quotient, remainder, times, truncated
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.functions.times import calendar, intervals
from tpuapps.db.functions.times.intervals import MICROSECONDS_IN, MONTHS_IN, unit_named
from tpuapps.db.logical.expressions import Call, Expression, Literal

_DAY = MICROSECONDS_IN["day"]
MONTH_NAMES = ["January", "February", "March", "April", "May", "June", "July", "August", "September"]
MONTH_NAMES += ["October", "November", "December"]
DAY_NAMES = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
_NAMES = {
    part: (field, first, Dictionary(pa.array(names, pa.large_string()), is_distinct=True))
    for part, field, first, names in (
        ("monthname", "month", 1, MONTH_NAMES),
        ("dayname", "dow", 0, DAY_NAMES),
    )
}


def _in_units(
    ticks: Integers, type_: Type, microseconds: int, divide: Callable[..., Integers] = floored
) -> Integers:
    """Ticks of a type as a number of units of so many microseconds."""
    own, wanted = calendar.ticks_per_day(type_) * microseconds, _DAY
    return divide(ticks, own // wanted) if own >= wanted else times(ticks, wanted // own)


@dataclass(frozen=True)
class _Fields:
    """Times as their clocks show them."""

    ticks: Integers
    type: Type

    @staticmethod
    def of(column: Column) -> _Fields:
        return _Fields(calendar.local(column), column.type)

    @functools.cached_property
    def days(self) -> Integers:
        return floored(self.ticks, calendar.ticks_per_day(self.type))

    @functools.cached_property
    def months(self) -> Integers:
        return calendar.months_of(self.days)

    @property
    def year(self) -> Integers:
        return floored(self.months, 12)

    @property
    def since_monday(self) -> Integers:
        return remainder(self.days + 3, 7)

    @property
    def thursday(self) -> _Fields:
        """The day of the same week that settles its ISO year."""
        return _Fields(self.days - self.since_monday + 3, DATE)

    def days_into(self, months: int) -> Integers:
        """How many days of a month, a quarter or a year have passed."""
        first = calendar.first_days(times(floored(self.months, months), months))
        return (self.days - first).within(0, min(31 * months, 366) - 1)

    def clock(self, unit: str, count: int) -> Integers:
        return remainder(_in_units(self.ticks, self.type, MICROSECONDS_IN[unit]), count)

    def era(self, years: int) -> Integers:
        """The first century starts in the year 1, and there is no century 0."""
        return choose(self.year > 0, floored(self.year - 1, years) + 1, truncated(self.year, years) - 1)


_CLOCK = {"hour": 24, "minute": 60, "second": 60, "millisecond": 60_000, "microsecond": 60_000_000}
_PARTS: dict[str, Callable[[_Fields], Integers]] = {
    "year": lambda time: time.year,
    "quarter": lambda time: floored(remainder(time.months, 12), 3) + 1,
    "month": lambda time: remainder(time.months, 12) + 1,
    "day": lambda time: time.days_into(1) + 1,
    "doy": lambda time: time.days_into(12) + 1,
    "dow": lambda time: remainder(time.days + 4, 7),
    "isodow": lambda time: time.since_monday + 1,
    "week": lambda time: floored(time.thursday.days_into(12), 7) + 1,
    "isoyear": lambda time: time.thursday.year,
    "yearweek": lambda time: (
        time.thursday.year * 100 + _PARTS["week"](time) * choose(time.thursday.year > 0, 1, -1)
    ),
    "era": lambda time: choose(time.year > 0, 1, 0),
    "decade": lambda time: truncated(time.year, 10),
    "century": lambda time: time.era(100),
    "millennium": lambda time: time.era(1000),
    **{unit: functools.partial(_Fields.clock, unit=unit, count=count) for unit, count in _CLOCK.items()},
}
PARTS = (*_PARTS, *_NAMES, "epoch")


def as_time(value: Expression) -> Expression:
    if value.type.kind in ("text", "null"):
        return cast(value, TIMESTAMP)
    if value.type.kind not in intervals.KINDS:
        raise TypeError(f"a date function needs times, but got {value.type}. Use STRPTIME on text.")
    return value


def _part_rule(value: Expression, option: str) -> Typed:
    value, name = as_time(value), unit_named(option)
    if name not in PARTS:
        raise UnsupportedQueryError(f"the date part {option.upper()} is not supported.")
    if value.type.kind in ("interval", "months"):
        return _part_of_interval(name, *intervals.parts(value))
    if value.type.kind == "time" and name not in (*_CLOCK, "epoch"):
        raise TypeError(f"a TIME has no {name}.")
    return Call("part", (value,), DOUBLE if name == "epoch" else TEXT if name in _NAMES else BIGINT, name)


def _part_of_interval(name: str, months: Expression | None, ticks: Expression | None) -> Expression:
    def counted(value: Expression | None, step: int, wrap: int | None = None) -> Expression:
        # A part that the interval lacks is 0, or null.
        function, operands = (
            ("floordiv", (value, literal(step))) if value else ("mul", (months or ticks, literal(0)))
        )
        number = folded(Call(function, operands, BIGINT))  # type: ignore[arg-type]
        return call("mod", number, literal(wrap)) if wrap else number

    if name == "epoch":
        # A month has 30 days here, but a whole year 365¼.
        days = call(
            "add",
            call("mul", counted(months, 1), literal(30)),
            call("mul", counted(months, 12), literal(5.25)),
        )
        seconds = call("mul", days, literal(calendar.SECONDS_PER_DAY))
        return call("add", seconds, folded(Call("part", (ticks,), DOUBLE, name))) if ticks else seconds
    if name == "quarter":
        return call("add", counted(months, 3, 4), literal(1))
    if name in MONTHS_IN:
        return counted(months, MONTHS_IN[name], 12 if name == "month" else None)
    if name != "day" and name not in _CLOCK:
        raise TypeError(f"an INTERVAL has no {name}.")
    return counted(ticks and cast(ticks, INTERVAL), MICROSECONDS_IN[name], _CLOCK.get(name))


@function("part", _part_rule)
def _part(call: Call, value: Column) -> Column:
    name = str(call.option)
    if name == "epoch":
        if value.type == DATE:
            return Column.of_floats(value.data.to_float() * float(calendar.SECONDS_PER_DAY))
        per_second = terms.constant(float(TICKS_PER_SECOND[value.type.unit]), np.float64)
        return Column.of_floats(quotient(value.data.to_float(), per_second))
    if name in _NAMES:
        field, first, names = _NAMES[name]
        return Column.of_codes(TEXT, (_PARTS[field](_Fields.of(value)) - first).words_for(0, 11)[0], names)
    return Column(BIGINT, _PARTS[name](_Fields.of(value)))


def _constant_text(name: str, given: Expression) -> str:
    if not isinstance(given, Literal) or given.type != TEXT:
        raise TypeError(f"the first argument of {name} must be constant text, such as 'month'.")
    return str(given.value)


@macro("date_part datepart")
def _date_part(part: Expression, value: Expression) -> Typed:
    return call("part", value, option=_constant_text("date_part", part))


def unit_of(name: str, given: Expression) -> str:
    if (unit := unit_named(option := _constant_text(name, given))) not in (*MONTHS_IN, *MICROSECONDS_IN):
        raise ValueError(
            f"{name} cannot work in {option}. Choose from {', '.join([*MONTHS_IN, *MICROSECONDS_IN])}."
        )
    return unit


def _trunc_rule(unit: Expression, value: Expression) -> Typed:
    value = as_time(value)
    if value.type.kind not in ("date", "timestamp"):
        return None
    return Call("date_trunc", (value,), replace(TIMESTAMP, zone=value.type.zone), unit_of("date_trunc", unit))


@function("date_trunc datetrunc", _trunc_rule)
def _date_trunc(call: Call, value: Column) -> Column:
    unit, time = str(call.option), _Fields.of(value)
    if unit in _CLOCK:
        # The offset stays, so the hour that a zone repeats remains two hours.
        step = MICROSECONDS_IN[unit]
        start = times(_in_units(time.ticks, value.type, step), step)
        if value.type.zone:
            start = start - _in_units(time.ticks - value.data, value.type, 1)
        return exact(call.type, start)
    if unit in MONTHS_IN:
        days = calendar.first_days(times(floored(time.months, MONTHS_IN[unit]), MONTHS_IN[unit]))
    else:
        days = time.days - time.since_monday if unit == "week" else time.days
    return exact(call.type, calendar.from_local(days * _DAY, call.type))


def _diff_rule(part: Expression, start: Expression, end: Expression) -> Typed:
    ends, unit = unified([as_time(start), as_time(end)]), unit_of("date_diff", part)
    is_timed = ends[0].type.kind in ("date", "timestamp") or (ends[0].type.kind == "time" and unit in _CLOCK)
    return Call("date_diff", tuple(ends), BIGINT, unit) if is_timed else None


@function("date_diff datediff", _diff_rule)
def _date_diff(call: Call, start: Column, end: Column) -> Column:
    """How many of the unit's boundaries lie between two times. Weeks are whole spans of seven days."""
    unit = str(call.option)

    def counted(value: Column) -> Integers:
        if unit in _CLOCK:
            return _in_units(value.data, value.type, MICROSECONDS_IN[unit])
        time = _Fields.of(value)
        return floored(time.months, MONTHS_IN[unit]) if unit in MONTHS_IN else time.days

    return exact(BIGINT, truncated(counted(end) - counted(start), 7 if unit == "week" else 1))


@function("add_months", can_fail=True)
def _add_months(call: Call, value: Column, months: Column) -> Column:
    """A day that the new month lacks becomes its last."""
    time = _Fields.of(value)
    month = time.months + months.data
    day, last = calendar.first_days(month) + time.days_into(1), calendar.first_days(month + 1) - 1
    per_day = calendar.ticks_per_day(value.type)
    ticks = choose(day < last, day, last) * per_day + remainder(time.ticks, per_day)
    return exact(call.type, calendar.from_local(ticks, call.type))


@function("last_day", lambda value: ([cast(as_time(value), DATE)], DATE))
def _last_day(call: Call, value: Column) -> Column:
    return exact(DATE, calendar.first_days(calendar.months_of(value.data) + 1) - 1)


def bounded(*fields: tuple[Column, int, int]) -> tuple[list[Integers], terms.Term]:
    """Each field as a number within its two bounds, and the rows in which one lies outside them."""
    outside = ((one.data < low) | (one.data > high) for one, low, high in fields)
    return [one.data.within(low, high) for one, low, high in fields], functools.reduce(operator.or_, outside)


@function("make_date", takes(BIGINT, BIGINT, BIGINT, gives=DATE), can_fail=True)
def _make_date(call: Call, year: Column, month: Column, day: Column) -> Column:
    (years, months, days), is_outside = bounded((year, -5_000_000, 5_000_000), (month, 1, 12), (day, 1, 31))
    months = years * 12 + months
    result = calendar.first_days(months - 1) + days - 1
    is_wrong = is_outside | (result >= calendar.first_days(months))
    return Column(DATE, result).failing(is_wrong, "make_date got a day that the calendar does not have.")


for _name in (*PARTS, "dayofweek", "weekday", "dayofyear", "dayofmonth", "weekofyear"):
    macro(_name)(functools.partial(lambda name, value: call("part", value, option=name), _name))
