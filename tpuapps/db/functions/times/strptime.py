"""Reading a time by a format. Arrow's parser takes 30 February, and Python's takes 202411 for 1 January."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable

from tpuapps.db.functions.times.dates import DAY_NAMES, MONTH_NAMES

_SHORTHANDS = {"%c": "%Y-%m-%d %H:%M:%S", "%x": "%Y-%m-%d", "%X": "%H:%M:%S", "%T": "%H:%M:%S", "%h": "%b"}
_DIGITS = {**dict.fromkeys("dHImMSy", 2), "Y": 4, "j": 3, "g": 3, "f": 6}
_MONTHS = [name[:3].lower() for name in MONTH_NAMES]
_FIELDS = {
    # A number takes all the digits that it can, and gives none back to the next.
    **{code: f"[0-9]{{1,{digits}}}+" for code, digits in _DIGITS.items()},
    **{
        code: f"(?i:{'|'.join(name[:letters] for name in names)})"
        for codes, names in (("aA", DAY_NAMES), ("bB", MONTH_NAMES))
        for code, letters in zip(codes, (3, None), strict=True)
    },
    "p": "(?i:[ap]m)",
    "z": r"Z|[-+]\d\d(?::?\d\d)?",
}


def _time(fields: dict[str, str]) -> datetime.datetime | None:
    numbers = {code: int(text) for code, text in fields.items() if code in _DIGITS}
    year = 1969 + (numbers["y"] - 69) % 100 if "y" in numbers else numbers.get("Y", 1900)
    name = fields.get("b") or fields.get("B")
    month = _MONTHS.index(name[:3].lower()) + 1 if name else numbers.get("m", 1)
    hour = numbers.get("I", numbers.get("H", 0))
    if not 1 <= numbers.get("I", 1) <= 12:
        return None
    if "p" in fields:
        hour = hour % 12 + 12 * (fields["p"].lower() == "pm")
    fraction = int((fields.get("f") or fields.get("g", "")).ljust(6, "0"))
    clock = hour, numbers.get("M", 0), numbers.get("S", 0), fraction
    time = datetime.datetime(year, month, numbers.get("d", 1), *clock)
    if "j" in numbers and not fields.keys() & set("dmbB"):
        time += datetime.timedelta(numbers["j"] - 1)
    if time.year != year:
        return None
    if (zone := fields.get("z", "Z").replace(":", "")) != "Z":
        time -= datetime.timedelta(hours=int(zone[:3]), minutes=int(zone[0] + (zone[3:] or "0")))
    return time


def reader(form: str) -> Callable[[str], datetime.datetime | None]:
    """It gives None for a text that does not match, and a time with an offset in UTC."""
    codes: list[str] = []

    def translated(part: re.Match[str]) -> str:
        if part[0][0] != "%" or part[0] == "%%":
            return r"\s+" if part[0].isspace() else re.escape(part[0][0])
        if (code := part[0][1:].lstrip("-")) not in _FIELDS:
            raise ValueError(f"strptime does not know {part[0]}. Write %% for a percent sign.")
        codes.append(code)
        return f"({_FIELDS[code]})"

    form = re.sub("%.", lambda code: _SHORTHANDS.get(code[0], code[0]), form.strip())
    pattern = re.compile(re.sub(r"(?s)%-?.?|\s+|.", translated, form))
    if "p" in codes and "H" in codes:
        raise ValueError("in strptime, %p goes with the hours of %I, and not with those of %H.")

    def read(text: str) -> datetime.datetime | None:
        found = pattern.fullmatch(text.strip())
        try:
            return _time(dict(zip(codes, found.groups(), strict=True))) if found else None
        except (ValueError, OverflowError):
            return None  # The calendar or the clock has no such time.

    return read
