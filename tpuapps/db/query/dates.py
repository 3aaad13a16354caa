"""SQL's date functions, on pandas Series of times. A time with a zone is read in its own zone."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_ISO = re.compile(
    r"\d{4}([-/])\d{1,2}\1\d{1,2}([ T]\d{1,2}:\d{2}(:\d{2}(\.\d+)?)? ?(Z|[-+]\d{2}(:?\d{2})?)?)?"
)
_PERIODS = {"year": "Y", "quarter": "Q", "month": "M", "week": "W"}
_STEPS = {"day": "D", "hour": "h", "minute": "min", "second": "s"}
_EPOCH = pd.Timestamp("1970-01-01")

PARTS: dict[str, Callable[[pd.Series], pd.Series]] = {
    "year": lambda times: times.dt.year,
    "quarter": lambda times: times.dt.quarter,
    "month": lambda times: times.dt.month,
    "week": lambda times: times.dt.isocalendar().week,
    "day": lambda times: times.dt.day,
    "hour": lambda times: times.dt.hour,
    "minute": lambda times: times.dt.minute,
    "second": lambda times: times.dt.second,
    "dow": lambda times: (times.dt.day_of_week + 1) % 7,
    "isodow": lambda times: times.dt.day_of_week + 1,
    "doy": lambda times: times.dt.day_of_year,
    "isoyear": lambda times: times.dt.isocalendar().year,
    "epoch": lambda times: (in_utc(times) - _EPOCH.as_unit("s")).dt.total_seconds(),
    "monthname": lambda times: times.dt.month_name(),
    "dayname": lambda times: times.dt.day_name(),
}


def part(times: pd.Series, name: str) -> pd.Series:
    values = PARTS[name](times)
    return values if name in ("epoch", "monthname", "dayname") else values.astype("Int64")


def in_utc(times: Any) -> Any:
    """A Series or a Timestamp without its zone. Times that have none count as UTC."""
    fields = times.dt if isinstance(times, pd.Series) else times
    return times if fields.tz is None else fields.tz_convert(None)


def truncate(times: pd.Series, unit: str) -> pd.Series:
    local = times.dt.tz_localize(None)
    if unit in _PERIODS:
        start = local.dt.to_period(_PERIODS[unit]).dt.start_time.astype(local.dtype)
    elif unit in _STEPS:
        start = local.dt.floor(_STEPS[unit])
    else:
        raise ValueError(
            f"times cannot be truncated to {unit}. Choose from {', '.join([*_PERIODS, *_STEPS])}."
        )
    if times.dt.tz is None:
        return start
    if unit in ("hour", "minute", "second"):
        return times - (local - start)
    return start.dt.tz_localize(times.dt.tz, ambiguous=np.ones(len(start), bool), nonexistent="shift_forward")


def difference(start: pd.Series, end: pd.Series, unit: str) -> pd.Series:
    """How many of the unit's boundaries lie between two times."""
    if unit in ("year", "quarter", "month"):
        per_year = {"year": 1, "quarter": 4, "month": 12}[unit]
        counts = [times.dt.year * per_year + (times.dt.month - 1) * per_year // 12 for times in (start, end)]
        return (counts[1] - counts[0]).astype("Int64")
    if unit == "week":
        days = difference(start, end, "day")
        return days.abs() // 7 * np.sign(days)
    first, last = (truncate(in_utc(times), unit) for times in (start, end))
    return ((last - first) // pd.Timedelta(1, _STEPS[unit])).astype("Int64")


def to_time(text: str) -> pd.Timestamp:
    """Only year-first text is read, since 01/02/2024 has two meanings."""
    if not _ISO.fullmatch(text.strip()):
        raise ValueError(
            f"cannot read the text {text!r} as a time. Write YYYY-MM-DD HH:MM:SS, or use STRPTIME."
        )
    return in_utc(pd.Timestamp(text))
