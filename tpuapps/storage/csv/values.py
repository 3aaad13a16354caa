"""Give a column of text the type that all its values show.

A *reading* is one way to understand the text: numbers with a decimal comma, say, or dates with the day first.
Each chunk of a file rules some readings out. What is left at the end does not depend on where it was cut.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.storage.options import Options

# Null only among numbers, dates or booleans, where they cannot be meant as text.
_WORDS = ("na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "(null)", "nil", "none", "missing")
PLACEHOLDERS = (
    *("", "-", "--", "\u2013", "\u2014", "?", ".", "..", "\\N", "NaN", "-NaN", "NaT", "<NA>", "#NA"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#N/A", "1.#IND", "-1.#IND", "1.#QNAN"),
    *(spell(word) for word in _WORDS for spell in (str.lower, str.upper, str.title)),
)
_SPACES = " \t\r\n\0\xa0\u202f"
_CURRENCIES = "$€£¥₹"
_PROBE = 16
_WHOLE = pa.decimal128(38, 0)
_TIMES = (pa.date32(), pa.timestamp("us"), pa.timestamp("ns"))
_ZONED = (pa.timestamp("us", "UTC"), pa.timestamp("ns", "UTC"))
_WIDENING = (pa.null(), pa.bool_(), pa.int64(), _WHOLE, pa.float64(), *_TIMES, *_ZONED)


def _number_pattern(point: str, grouping: str) -> str:
    groups = "|".join(rf"(?:[{mark}][0-9]{{3}})+" for mark in (grouping, " ", "'"))
    digits = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{groups}))(?:[{point}][0-9]*)?|[{point}][0-9]+"
    amount = rf"(?:[{_CURRENCIES}] ?)?(?:{digits})(?:[eE][-+]?[0-9]+)?(?: ?[{_CURRENCIES}])?"
    return (
        rf"^(?:[-+]?{amount}|\({amount}\)|{amount}-|[{_CURRENCIES}] ?-(?:{digits})|[-+]?(?i:inf|infinity))$"
    )


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR, _DAY = r"(?P<year>\d{4})", r"(?P<day>\d\d?)"
_MONTH, _NAMED = r"(?P<month>\d\d?)", rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_TIME = r"(?:,?[ T](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[ap]m)?)?"
_YEAR_FIRST = rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_TIME}"
_DATES = {
    "dates": [_YEAR_FIRST, rf"{_DAY}[ -]{_NAMED}[ -]{_YEAR}{_TIME}", rf"{_NAMED} {_DAY},? {_YEAR}{_TIME}"],
    "zoned": [rf"{_YEAR_FIRST}(?P<zone>Z|UTC|[-+]\d\d(:?\d\d)?)"],
    "day first": [rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}{_TIME}"],
    "month first": [rf"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}{_TIME}"],
}
_EITHER_ORDER = r"^(?:(0?[1-9]|[12]\d|3[01])[-/.](0?[1-9]|1[0-2])|(0?[1-9]|1[0-2])[-/.](1[3-9]|2\d|3[01]))"
_EITHER_ORDER += r"[-/.]\d{4}(?:,?[ T]\d\d?:[\d:.]+ ?(?i:[ap]m)?)?$"


def is_number(text: str, points: str = ".,") -> bool:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip(_SPACES)
    return any(re.match(_NUMBERS[point], text) for point in points)


def _bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The letters of all the texts, and where each text begins and the last one ends."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8, offsets[-1]), offsets


def _cast(texts: pa.Array, types: Iterable[pa.DataType]) -> pa.Array | None:
    for type in types:
        try:
            texts[:_PROBE].cast(type)  # a cast goes on after a failure, and slowly
            return texts.cast(type)
        except pa.ArrowInvalid:
            continue
    return None


def _plain_numbers(texts: pa.Array) -> pa.Array | None:
    """Numbers as programs write them. Arrow alone would also take +49, 007 and 0x1F."""
    letters, offsets = _bytes(texts)
    if not len(letters) or (texts.null_count == 0 and offsets[-1] == offsets[-2]):
        return None
    starts = offsets[:-1]
    first = letters.take(starts, mode="clip")
    if first.max() > ord("9") or first.min() < ord("-"):
        return None
    zeros = np.flatnonzero(first == ord("0"))
    second = starts[zeros] + 1
    if (letters[second[second < offsets[zeros + 1]]] != ord(".")).any():
        return None
    if letters.max() > ord("9") or (letters.min() < ord("0") and (letters == ord(".")).any()):
        numbers = _cast(texts, [pa.float64()])
        return None if numbers is None or (letters | 32 == ord("n")).any() else numbers
    return _cast(texts, [pa.int64()])


def _numbers(point: str, texts: pa.Array) -> pa.Array | None:
    if point == "," and not (_bytes(texts)[0] == ord(".")).any():
        if (plain := _plain_numbers(pc.replace_substring(texts, ",", "."))) is not None:
            return plain
    elif point == "." and (plain := _plain_numbers(texts)) is not None:
        return plain
    if _bytes(texts)[0].max(initial=0) > 127:
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\u2212", "-")
    if not pc.all(pc.match_substring_regex(texts, _NUMBERS[point])).as_py():
        return None
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    texts = pc.replace_substring_regex(texts, rf"^\+|[{_CURRENCIES} '{',' if point == '.' else '.'}]", "")
    texts = pc.replace_substring(texts, ",", ".")
    if pc.any(pc.match_substring_regex(texts, "[^-0-9]")).as_py():
        return _cast(texts, [pa.float64()])
    return _cast(texts, [pa.int64(), _WHOLE]) if pc.max(pc.binary_length(texts)).as_py() <= 38 else None


def _as_iso(reading: str, text: str) -> str | None:
    matches = (re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII) for pattern in _DATES[reading])
    if (match := next(filter(None, matches), None)) is None:
        return None
    month = _MONTHS.index(match["month"].lower()) + 1 if match["month"].isalpha() else int(match["month"])
    date = f"{match['year']}-{month:02}-{int(match['day']):02}"
    if match["hour"] is None:
        return date
    hour = int(match["hour"]) % 12 + 12 * (match["half"].lower() == "pm") if match["half"] else match["hour"]
    return f"{date} {int(hour):02}{match['rest']}{match.groupdict().get('zone', '').replace('UTC', 'Z')}"


def _dates(reading: str, texts: pa.Array) -> pa.Array | None:
    types = _ZONED if reading == "zoned" else _TIMES
    if reading in ("dates", "zoned") and (plain := _cast(texts, types)) is not None:
        return plain
    coded = texts.dictionary_encode()
    spelled = [_as_iso(reading, text) or "?" for text in coded.dictionary.to_pylist()]
    dates = _cast(pa.array(spelled, pa.string()), types)
    return None if dates is None else dates.take(coded.indices)


def _booleans(texts: pa.Array) -> pa.Array | None:
    lower = pc.ascii_lower(texts)
    is_true = pc.equal(lower, "true")
    return is_true if pc.all(pc.or_(is_true, pc.equal(lower, "false"))).as_py() else None


def _either_order(texts: pa.Array) -> pa.Array | None:
    return pa.nulls(len(texts)) if pc.all(pc.match_substring_regex(texts, _EITHER_ORDER)).as_py() else None


# For each reading, a quick test of one value, and the conversion of them all.
_READINGS: dict[str, tuple[Callable[[str], object], Callable[[pa.Array], pa.Array | None]]] = {
    **{point: (partial(is_number, points=point), partial(_numbers, point)) for point in ".,"},
    "booleans": (lambda text: text.lower() in ("true", "false"), _booleans),
    **{name: (partial(_as_iso, name), partial(_dates, name)) for name in _DATES},
    "either order": (re.compile(_EITHER_ORDER).match, _either_order),
}


def readings_for(options: Options) -> list[str]:
    contrary = {".": ",", ",": ".", True: "month first", False: "day first", None: None}
    return [name for name in _READINGS if name not in (contrary[options.decimal], contrary[options.dayfirst])]


def read(texts: pa.Array, readings: Collection[str], nulls: Collection[str]) -> dict[str, pa.Array]:
    """The values under each of the readings that fits all the texts."""
    if not readings or texts.null_count == len(texts):
        return dict.fromkeys(readings, pa.nulls(len(texts)))
    found = {}
    if "." in readings and (plain := _plain_numbers(texts)) is not None:
        if plain.type == pa.int64():
            return {point: plain for point in ".," if point in readings}
        found["."], readings = plain, [name for name in readings if name == ","]
    elif list(readings) == ["dates"] and (plain := _cast(texts, _TIMES)) is not None:
        return {"dates": plain}
    if readings := _fitting(texts, readings, nulls):
        texts = pc.utf8_trim(texts, _SPACES)
        texts = pc.if_else(pc.is_in(texts, pa.array(["", *nulls])), None, texts)
        if texts.null_count == len(texts):
            return dict.fromkeys(readings, pa.nulls(len(texts)))
        for name in _fitting(texts.drop_null(), readings, nulls):
            is_same = name == "," and "." in found and not _marks(texts, ".,")
            if (values := found["."] if is_same else _READINGS[name][1](texts)) is not None:
                found[name] = values
    return found


def _fitting(texts: pa.Array, readings: Collection[str], nulls: Collection[str]) -> list[str]:
    """The readings that the first few texts allow."""
    probe = {text.strip(_SPACES) for text in texts[:_PROBE].to_pylist() if text} - {"", *nulls}
    return [name for name in readings if all(map(_READINGS[name][0], probe))]


def _marks(texts: pa.Array, marks: str) -> set[str]:
    letters = _bytes(texts)[0].tobytes()
    return {mark for mark in marks if mark.encode() in letters}


@dataclass
class Column:
    """What the chunks so far have shown. `types` has the readings that are left, with the type of each.

    `marks` are the signs among the values. `doubt` is the first value that could be read in two ways, with a
    function that finds its line. `stray` is a text among what would otherwise be numbers.
    """

    types: dict[str, pa.DataType]
    marks: set[str] = field(default_factory=set)
    has_text: bool = False
    doubt: tuple[str, Callable[[str], str]] | None = None
    stray: str | None = None

    def add(self, texts: pa.Array, found: Mapping[str, pa.Array], place: Callable[[str], str]) -> None:
        """Take in a chunk, and what `read` found in it."""
        before, self.has_text = self.types, self.has_text or texts.null_count < len(texts)
        self.types = {
            name: max(type, found[name].type, key=_WIDENING.index)
            for name, type in before.items()
            if name in found
        }
        if not self.types and before.keys() & {".", ","}:
            self._find_stray(texts, was_numbers=set(before.values()) != {pa.null()})
        if not self.types or self.is_blank:
            return
        if (first := found[next(iter(self.types))]).null_count > texts.null_count and first.type != pa.null():
            texts = pc.if_else(first.is_valid(), texts, None)  # placeholders have marks of their own
        elif first.type == pa.null() and len(self.types) > 1:
            return
        marks = _marks(texts, f"+-(.,{_CURRENCIES}")
        self.marks |= marks
        if "," in self.types and "bare" not in self.marks:
            self.marks |= (
                set() if "," in marks and pc.all(pc.match_substring(texts, ",")).as_py() else {"bare"}
            )
        if self.doubt is None and len(doubtful := self._doubtful(texts, found, marks)):
            self.doubt = doubtful[0].as_py(), place

    def _doubtful(self, texts: pa.Array, found: Mapping[str, pa.Array], marks: set[str]) -> pa.Array:
        if {".", ","} <= self.types.keys() and marks & {".", ","}:
            return texts.filter(pc.match_substring_regex(texts, "[.,]"))
        if {"day first", "month first"} <= self.types.keys():
            return texts.filter(pc.not_equal(found["day first"], found["month first"]))
        return texts.drop_null() if list(self.types) == ["either order"] else texts[:0]

    @property
    def is_blank(self) -> bool:
        """Whether there has been nothing but nulls and placeholders."""
        return set(self.types.values()) == {pa.null()} and list(self.types) != ["either order"]

    def _find_stray(self, texts: pa.Array, was_numbers: bool) -> None:
        head = [text for text in texts[:200].to_pylist() if text and text.strip() not in PLACEHOLDERS]
        if was_numbers or (head and sum(map(is_number, head)) >= 0.75 * len(head)):
            strays = (text for text in texts.unique().drop_null().to_pylist() if not is_number(text))
            stray = next((text for text in strays if text.strip() not in PLACEHOLDERS), "0")
            self.stray = None if stray.strip()[0] in "0+" else stray  # codes are text, as is to be expected


def choose(columns: Mapping[str, Column], options: Options, sep: str) -> dict[str, str | None]:
    """Each column's reading, or None for text. What one column leaves open, the others may show."""
    sure = {
        point
        for column in columns.values()
        for point in ".,"
        if column.types.keys() & {".", ","} == {point} and point in column.marks
    }
    return {name: _reading(name, column, options.decimal, sure, sep) for name, column in columns.items()}


def _reading(name: str, column: Column, decimal: str | None, sure: set[str], sep: str) -> str | None:
    def ambiguous(cause: str) -> ValueError:
        assert column.doubt is not None
        value, place = column.doubt
        return ValueError(f"{place(value)}: {value} in column {name!r} {cause}")

    reading, marks = next(iter(column.types), None), column.marks
    if reading is None or (column.is_blank and column.has_text):
        return None
    if reading == "either order" and column.doubt:
        raise ambiguous(
            "is out of step: the column mixes day-first and month-first dates, has one that does not exist, "
            "or goes against dayfirst. Mend the dates, or keep them as they are written (text)."
        )
    if reading == "day first" and "month first" in column.types and column.doubt and "." not in marks:
        raise ambiguous("is ambiguous: the day or the month may come first. Say which (dayfirst).")
    if reading not in (".", ","):
        return reading
    is_code = "+" in marks and not marks & {"-", "("} and column.types[reading] != pa.float64()
    is_address = reading == "," and "." in marks and "," not in sure and not decimal  # 192.168.100.200
    if is_code or is_address or len(marks.intersection(_CURRENCIES)) > 1:
        return None
    if len(column.types) == 1 or column.doubt is None:
        return reading
    if marks & {".", ","} == {"."} and ("," not in sure or "." in sure):
        return "."
    if len(sure) == 1 and (sep != "," or "." not in marks):
        return sure.copy().pop()
    # Semicolons are what spreadsheets write where the comma marks decimals. Elsewhere, thousands commas
    # would be absent from small values, while decimals show on all.
    if not sure and "." not in marks and (sep == ";" or "bare" in marks):
        return "," if sep == ";" else "."
    raise ambiguous(
        "is ambiguous: its mark may be for thousands or decimals. Give the decimal mark (decimal)."
    )


def folder_values(texts: list[str | None]) -> pa.Array:
    """The values of `name=value` folders, which programs write plainly. DuckDB has written null as NULL."""
    array, column = (
        pa.array(texts, pa.string()),
        Column(dict.fromkeys([".", "booleans", "dates", "zoned"], pa.null())),
    )
    found = read(array, list(column.types), ["NULL"])
    column.add(array, found, str)
    is_plain = not column.marks & {"+", "(", ",", *_CURRENCIES} or "zoned" in found
    return next(iter(found.values())) if found and is_plain and not column.is_blank else array
