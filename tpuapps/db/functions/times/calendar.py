"""The Gregorian calendar and time zones, as integer arithmetic."""

from __future__ import annotations

import functools
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, choose, dtype_for
from tpuapps.db.columns.terms import Term, where
from tpuapps.db.columns.types import Type
from tpuapps.db.functions.binding import TICKS_PER_SECOND
from tpuapps.db.functions.numeric import numbers

SECONDS_PER_DAY = 86_400
_DAYS_PER_ERA = 146_097  # 400 years, after which dates and weekdays repeat
_DAYS_BEFORE_1970 = 719_468  # from 1 March of the year 0
# No zone changed before 1800, and after 2100 all follow rules that repeat with the calendar.
_FIRST_ZONED_DAY, _FIRST_REPEATING_DAY = -62_091, 47_482
_DAYS_PER_TABLE = 1 << 12
# Marks a zone that a query names. A column's own zone has pandas' rules, which in pandas 2 span 1901 to 2037.
_NAMED = "zoneinfo/"


def ticks_per_day(type_: Type) -> int:
    return 1 if type_.kind == "date" else SECONDS_PER_DAY * TICKS_PER_SECOND[type_.unit]


def _ascending(formula: Callable[[Any], Any], values: Integers, room: int) -> Integers:
    """The formula never falls, so it gives the bounds too. Its steps stay within `room` times the values."""
    dtype = dtype_for(min(values.low, -(10**6)) * room, max(values.high, 10**6) * room)
    return Integers((formula(values.words[0].astype(dtype)),), formula(values.low), formula(values.high))


def _month(days: Any) -> Any:
    # The formulas are Neri and Schneider's. Their years start in March, so a leap day comes last.
    quarters = (days + _DAYS_BEFORE_1970) * 4 + 3
    century = quarters // _DAYS_PER_ERA
    quarters = (quarters - century * _DAYS_PER_ERA) | 3
    year = quarters // 1461
    return (century * 100 + year) * 12 + ((((quarters - year * 1461) >> 2) * 2141 + 197_913) >> 16) - 1


def _first_day(months: Any) -> Any:
    year = (months - 2) // 12
    century = year // 100
    before = ((months - year * 12) * 979 - 1940) >> 5
    return year * 365 + (year >> 2) - century + (century >> 2) + before - _DAYS_BEFORE_1970


def months_of(days: Integers) -> Integers:
    """The month of each day, counted from January of the year 0."""
    return _ascending(_month, days, 8)


def first_days(months: Integers) -> Integers:
    return _ascending(_first_day, months, 64)


def offsets_at(seconds: np.ndarray, zone: str) -> np.ndarray:
    start, era = _FIRST_REPEATING_DAY * SECONDS_PER_DAY, _DAYS_PER_ERA * SECONDS_PER_DAY
    # pandas knows zones only in the years 1 to 9999.
    seconds = np.maximum(seconds, (_FIRST_ZONED_DAY - _DAYS_PER_TABLE) * SECONDS_PER_DAY)
    seconds = np.where(seconds < start, seconds, (seconds - start) % era + start)
    rules = zoneinfo.ZoneInfo(zone.removeprefix(_NAMED)) if zone.startswith(_NAMED) else zone
    times = pd.DatetimeIndex(seconds.view("M8[s]"), tz="UTC").tz_convert(rules).tz_localize(None)
    return (times.to_numpy("M8[s]").view(np.int64) - seconds).astype(np.int32)


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): _NAMED + name for name in zoneinfo.available_timezones()} | {"utc": "UTC"}


def zone_named(name: str) -> str | None:
    """The zone for a `Type`, if there is one of that name."""
    return _zones().get(name.lower())


def from_clocks(seconds: np.ndarray, name: str) -> np.ndarray:
    """`from_local` on the host."""
    zone = _zones()[name.lower()]
    before, after = (offsets_at(seconds + sign * SECONDS_PER_DAY, zone) for sign in (-1, 1))
    return seconds - np.where(offsets_at(seconds - after, zone) == after, after, before)


@functools.lru_cache(maxsize=32)
def _changes(zone: str, first: int, stop: int) -> tuple[Term, Term] | int:
    """The offset as each day starts and the second at which it changes, or else the only offset."""
    starts = np.arange(first, stop + 1) * SECONDS_PER_DAY
    offsets = offsets_at(starts, zone)
    days = np.flatnonzero(np.diff(offsets))
    if not len(days):
        return int(offsets[0])
    unchanged = np.zeros(len(days), np.int32)
    for bit in reversed(range(SECONDS_PER_DAY.bit_length())):
        later = np.minimum(unchanged + (1 << bit), SECONDS_PER_DAY)
        unchanged = np.where(offsets_at(starts[days] + later, zone) == offsets[days], later, unchanged)
    changes = np.full(len(offsets), SECONDS_PER_DAY, np.int32)
    changes[days] = unchanged + 1
    return terms.array(offsets), terms.array(changes)


def _offsets(ticks: Integers, type_: Type) -> Integers:
    """How far the zone's clocks are ahead at some times in UTC."""
    assert type_.zone is not None
    per_second = TICKS_PER_SECOND[type_.unit]
    seconds = numbers.floored(ticks, per_second)
    days = numbers.floored(seconds, SECONDS_PER_DAY)
    if days.high >= _FIRST_REPEATING_DAY + _DAYS_PER_ERA:
        repeated = numbers.remainder(days - _FIRST_REPEATING_DAY, _DAYS_PER_ERA) + _FIRST_REPEATING_DAY
        days = choose(days < _FIRST_REPEATING_DAY, days, repeated).within(min(days.low, 0), repeated.high)
    first, last = (
        max(day, _FIRST_ZONED_DAY) // _DAYS_PER_TABLE * _DAYS_PER_TABLE for day in (days.low, days.high)
    )
    changes = _changes(type_.zone, first, last + _DAYS_PER_TABLE)
    if isinstance(changes, int):
        return Integers.of(changes * per_second)
    day = choose(days < first, 0, days - first).words_for(0, last + _DAYS_PER_TABLE - first)[0]
    has_changed = numbers.remainder(seconds, SECONDS_PER_DAY).term >= changes[1].take(day)
    offsets = changes[0].take(where(has_changed, day + 1, day))
    return Integers((offsets,), -SECONDS_PER_DAY, SECONDS_PER_DAY) * per_second


def _is_plain(type_: Type) -> bool:
    return type_.zone in (None, "UTC")


def local(times: Column) -> Integers:
    """The ticks that the clocks of the column's zone show."""
    return times.data if _is_plain(times.type) else times.data + _offsets(times.data, times.type)


def from_local(ticks: Integers, type_: Type) -> Integers:
    """The inverse of `local`. As in DuckDB, a repeated time is the later one, and a skipped one moves on."""
    if _is_plain(type_):
        return ticks
    before, after = (_offsets(ticks + sign * ticks_per_day(type_), type_) for sign in (-1, 1))
    return ticks - choose(_offsets(ticks - after, type_).equals(after), after, before)
