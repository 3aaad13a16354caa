"""The options of `db.file` and `tpuapps sql`, which settle what a text table leaves open."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    """None means that the file decides. docs/files.md describes each option."""

    sep: str | None = None
    quote: str | None = None
    escape: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    header: int | None = None
    names: Sequence[str] | None = None
    na_values: Sequence[str] | None = None
    text: Sequence[str] | None = None
    totals: str | None = None
    units: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, **given: Any) -> Options:
        """Takes values as Python gives them, or as they are typed on the command line."""
        names, checked = [field.name for field in fields(cls)], {}
        for name, value in given.items():
            if name not in names:
                raise TypeError(f"there is no option {name!r}. The options are {', '.join(names)}.")
            if isinstance(value, str) and name in ("names", "na_values", "text"):
                value = [item.strip() for item in value.split(",")]
            elif isinstance(value, str) and name == "header" and value.isdecimal():
                value = int(value)
            elif isinstance(value, str):
                value = _SPELLINGS.get((name, value), value)
            is_valid, expected = _CHECKS.get(name, _TEXT)
            if value is not None and not is_valid(value):
                raise ValueError(f"{name} must be {expected}, not {value!r}.")
            checked[name] = value
        return cls(**checked)


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 2 and value.isascii() and value not in ("\r", "\n", "\0")


def _is_separator(value: Any) -> bool:
    if not isinstance(value, str) or len(value) < 2:
        return isinstance(value, str) and value not in ("", "\r", "\n", "\0")
    try:
        return not re.fullmatch(value.encode(), b"")
    except re.error:
        return False


_SPELLINGS = {
    ("sep", "\\t"): "\t",
    ("sep", "tab"): "\t",
    ("quote", "none"): "",
    ("escape", "none"): "",
    ("header", "none"): False,
    ("dayfirst", "yes"): True,
    ("dayfirst", "no"): False,
}
_TEXT = (lambda value: isinstance(value, str) and value != "", "text")
_TEXTS = (lambda value: isinstance(value, list | tuple) and set(map(type, value)) <= {str}, "a list of texts")
_ROW = (lambda value: value in ("drop", "keep"), "drop or keep")
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "sep": (_is_separator, "one character, or a regular expression that matches no empty text"),
    "quote": (_is_mark, "one ASCII character, or none"),
    "escape": (_is_mark, "one ASCII character, or none"),
    "decimal": (lambda value: value in (".", ","), "a point or a comma"),
    "dayfirst": (lambda value: isinstance(value, bool), "yes or no"),
    "header": (lambda value: value is False or (type(value) is int and value > 0), "a line from 1, or none"),
    **dict.fromkeys(("names", "na_values", "text"), _TEXTS),
    **dict.fromkeys(("totals", "units"), _ROW),
}
