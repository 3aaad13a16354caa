"""Decide a column's type from what all the chunks of a file have shown, or say what is ambiguous."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.storage.csv import values
from tpuapps.storage.csv.values import CURRENCIES, PLACEHOLDERS, is_number

_POINTS = frozenset(".,")
_MINUS = "-(\u2212"
_WIDENING = (pa.null(), pa.bool_(), *values.NUMBERS, *values.TIMES, *values.ZONED, pa.string())


@dataclass
class Column:
    """`types` has the readings that are left, with the type that each needs.

    `marks` are the signs among the values, and words for what else was seen. `doubt` is the first value
    with two meanings, and a function that finds its line.
    """

    types: dict[str, pa.DataType]
    marks: frozenset[str] = frozenset()
    doubt: tuple[str, Callable[[str], str]] | None = None
    note: str = ""

    def add(self, texts: pa.Array, found: Mapping[str, pa.Array], place: Callable[[str], str]) -> None:
        """Take in a chunk, and what `values.read` found in it."""
        before, left = self.types, [name for name in self.types if name in found]
        self.types = {name: max(before[name], found[name].type, key=_WIDENING.index) for name in left}
        if not left:
            if points := "".join(before.keys() & _POINTS):
                self._note_stray_text(texts, points, was_numbers=set(before.values()) != {pa.null()})
            return
        read = found[left[0]]
        marks = {"placeholder"} if read.null_count > texts.null_count else set()
        if read.null_count < len(read):
            texts = pc.if_else(read.is_valid(), texts, None) if marks else texts
            if read.type in values.NUMBERS:
                marks |= values.marks(texts, f"+{_MINUS}.,eEfF{CURRENCIES}")
                if "," not in marks or not pc.all(pc.match_substring(texts, ",")).as_py():
                    marks.add("no comma")
            if self.doubt is None and len(doubtful := self._doubtful(texts, found, marks)):
                self.doubt = doubtful[0].as_py(), place
        self.marks |= marks

    def _doubtful(self, texts: pa.Array, found: Mapping[str, pa.Array], marks: set[str]) -> pa.Array:
        if self.types.keys() >= _POINTS and marks & _POINTS:
            return texts.filter(pc.match_substring_regex(texts, "[.,]"))
        if self.types.keys() >= {"day first", "month first"}:
            return texts.filter(pc.not_equal(found["day first"], found["month first"]))
        return texts.drop_null() if list(self.types) == ["either order"] else texts[:0]

    def _note_stray_text(self, texts: pa.Array, points: str, was_numbers: bool) -> None:
        head = [text for text in texts[:64].to_pylist() if text and text.strip() not in PLACEHOLDERS]
        if was_numbers or (head and sum(map(is_number, head)) > len(head) / 2):
            strays = (one.strip() for one in texts.unique().to_pylist() if one and not is_number(one, points))
            stray = next((text for text in strays if text not in PLACEHOLDERS), "0")
            if not stray.startswith(("0", "+")):  # codes are text, as is to be expected
                self.note = f"is read as text, because {stray[:60]!r} stands among its numbers."

    def note_nulls(self, texts: pa.Array) -> None:
        if not (self.types or self.note) and pc.index(texts, "\\N").as_py() >= 0:
            self.note = "keeps \\N as text. If that means null, say so (na_values)."

    def reading(self, name: str, sure: set[str], sep: str) -> str | None:
        """None for text. `sure` are the decimal marks that were given, or that other columns show.

        `sep` is empty if files differ in it, and no decimal mark is given.
        """
        reading, marks = next(iter(self.types), None), self.marks
        if reading is None or (self.types[reading] == pa.null() and "placeholder" in marks):
            return None
        if reading in _POINTS:
            if not sep and "," in marks and (list(self.types) != [","] or "." in marks):
                raise ValueError(
                    f"column {name!r} has commas, which may mean thousands in one file and decimals in "
                    "another, as their separators differ. Give the decimal mark (decimal)."
                )
            is_float = self.types[reading] == pa.float64()
            if (
                ("+" in marks and marks.isdisjoint(_MINUS) and not is_float)  # +4930123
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


def choose(columns: Mapping[str, Column], decimal: str | None, seps: set[str]) -> dict[str, str | None]:
    """Each column's reading. What one column leaves open, the others may show."""
    shown = {point for one in columns.values() for point in one.marks & _POINTS if list(one.types) == [point]}
    sep = min(seps) if len(seps) == 1 or decimal else ""
    sure = {decimal} if decimal else shown if sep else set()
    chosen = {name: one.reading(name, sure, sep) for name, one in columns.items()}
    for name, one in columns.items():
        if chosen[name] == sep == "," and "," in one.marks and not decimal:
            one.note = "is read with decimal commas. If it holds lists, keep it as it is written (text)."
    return chosen
