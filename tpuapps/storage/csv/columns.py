"""Decide a column's type from what all the chunks of a file have shown, or say what is ambiguous."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.storage.csv import values
from tpuapps.storage.csv.values import CURRENCIES, PLACEHOLDERS, is_number

_POINTS = frozenset(".,")
_WIDENING = (pa.null(), pa.bool_(), *values.NUMBERS, *values.TIMES, *values.ZONED, pa.string())


@dataclass
class Column:
    """`types` has the readings that are left, with the type that each needs.

    `marks` are the signs among the values, and words for what else was seen. `doubt` is the first value
    with two meanings, and a function that finds its line. Arrow alone can read a column that `is_plain`.
    """

    types: dict[str, pa.DataType]
    marks: frozenset[str] = frozenset()
    doubt: tuple[str, Callable[[str], str]] | None = None
    is_plain: bool = False
    note: str = ""

    @property
    def plain_type(self) -> pa.DataType | None:
        """The type as which Arrow may read further chunks, since that cannot hide a second reading."""
        types = self.types
        is_sure = list(types) in (["."], ["dates"], ["zoned"]) or types == dict.fromkeys(".,", pa.int64())
        type = next(iter(types.values())) if self.is_plain and is_sure else None
        return None if type == values.WHOLE else type

    def add(self, texts: pa.Array, found: Mapping[str, pa.Array], place: Callable[[str], str]) -> None:
        """Take in a chunk, which Arrow may have converted already, and what `values.read` found in it."""
        before, left = self.types, [name for name in self.types if name in found]
        self.types = {name: max(before[name], found[name].type, key=_WIDENING.index) for name in left}
        if not left:
            if points := "".join(before.keys() & _POINTS):
                self._note_stray_text(texts, points, was_numbers=set(before.values()) != {pa.null()})
            return
        read = found[left[0]]
        marks = {"placeholder"} if read.null_count > texts.null_count else set()
        if read.null_count < len(read) and texts.type == pa.string():
            texts = texts.filter(read.is_valid()) if read.null_count else texts
            marks |= values.marks(texts, f"+.,eEfF{CURRENCIES}")
            self.is_plain = left[0] != "either order" and values.cast(texts[:16], [read.type]) is not None
            if self.doubt is None and len(doubtful := self._doubtful(texts, found, marks)):
                self.doubt = doubtful[0].as_py(), place
        if read.null_count < len(read) and read.type in values.NUMBERS:
            if read.type != pa.float64() and "negative" not in self.marks and pc.min(read).as_py() < 0:
                marks.add("negative")
            if "," not in marks or not pc.all(pc.match_substring(texts, ",")).as_py():
                marks.add("no comma")
        self.marks |= marks

    def _doubtful(self, texts: pa.Array, found: Mapping[str, pa.Array], marks: set[str]) -> pa.Array:
        if self.types.keys() >= _POINTS and marks & _POINTS:
            return texts.filter(pc.match_substring_regex(texts, "[.,]"))
        if self.types.keys() >= {"day first", "month first"}:
            return texts.filter(pc.not_equal(found["day first"], found["month first"]).drop_null())
        return texts if list(self.types) == ["either order"] else texts[:0]

    def _note_stray_text(self, texts: pa.Array, points: str, was_numbers: bool) -> None:
        head = [text for text in texts[:64].to_pylist() if text and text.strip() not in PLACEHOLDERS]
        if was_numbers or (head and sum(map(is_number, head)) >= 0.75 * len(head)):
            strays = (
                text.strip() for text in texts.unique().to_pylist() if text and not is_number(text, points)
            )
            stray = next((text for text in strays if text not in PLACEHOLDERS), "0")
            if not stray.startswith(("0", "+")):  # codes are text, as is to be expected
                self.note = f"is read as text, because {stray!r} stands among its numbers."

    def note_nulls(self, texts: pa.Array, spellings: list[str]) -> None:
        """Say so if a column of text holds what the file's writer seems to have meant as null."""
        if not (self.types or self.note) and texts.type == pa.string():
            held = texts.filter(pc.is_in(texts, pa.array(spellings)))
            if len(held):
                self.note = f"keeps {held[0]} as text. If that means null, say so (na_values)."

    def reading(self, name: str, sure: set[str], sep: str) -> str | None:
        """None for text. `sure` are the decimal marks that were given, or that other columns show."""
        reading, marks = next(iter(self.types), None), self.marks
        if reading is None or (self.types[reading] == pa.null() and "placeholder" in marks):
            return None
        if reading in _POINTS:
            is_float = self.types[reading] == pa.float64()
            if (
                ("+" in marks and "negative" not in marks and not is_float)  # +4930123
                or (is_float and marks.isdisjoint(".,eEfF"))  # forty digits
                or (reading == "," and "." in marks and "," not in sure)  # 192.168.100.200
                or len(marks.intersection(CURRENCIES)) > 1
            ):
                return None
            if len(self.types) == 1 or self.doubt is None:
                return reading
            if point := self._decimal_mark(sure, sep):
                return point
            cause = (
                "is ambiguous: its mark may be for thousands or decimals. Give the decimal mark (decimal)."
            )
        elif reading == "either order" and self.doubt:
            cause = (
                "is out of step: the column mixes day-first and month-first dates, has one that does not "
                "exist, or goes against dayfirst. Mend the dates, or keep them as they are written (text)."
            )
        elif self.doubt and "." not in self.doubt[0][:6] and {"day first", "month first"} <= {*self.types}:
            cause = "is ambiguous: the day or the month may come first. Say which (dayfirst)."
        else:
            return reading
        value, place = self.doubt
        raise ValueError(f"{place(value)}: {value} in column {name!r} {cause}")

    def _decimal_mark(self, sure: set[str], sep: str) -> str | None:
        """For a column whose every mark stands before three digits."""
        written = self.marks & _POINTS
        if written == {"."} and sure != {","}:
            if sep == ";" and not sure:
                self.note = "is read with a decimal point. If its points mark thousands, say so (decimal)."
            return "."
        if len(sure) == 1 and (sep != "," or written == {","}):
            return next(iter(sure))
        if sure or written != {","}:
            return None
        # Semicolons are what spreadsheets write where the comma marks decimals. Elsewhere, thousands commas
        # would be absent from small values, while decimals show on all.
        return "," if sep == ";" else "." if "no comma" in self.marks else None


def choose(
    columns: Mapping[str, Column], decimal: str | None, sep: str, is_sheet: bool
) -> dict[str, str | None]:
    """Each column's reading. What one column leaves open, the others may show."""
    shown = {point for one in columns.values() for point in one.marks & _POINTS if list(one.types) == [point]}
    if is_sheet and shown:  # its numbers have points, whatever was typed into its cells of text
        shown.add(".")
    return {name: one.reading(name, {decimal} if decimal else shown, sep) for name, one in columns.items()}
