"""Find where the records of a CSV file end, and have Arrow split them into fields."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpuapps.storage.csv import values
from tpuapps.storage.csv.chunks import BadRow, Malformed, Text, end_of_lines

_MAX_FOOTNOTES = 30
_BLANK = b" \t\r\n\0\x1a"
_TOTALS = re.compile(
    r"\W*((grand|sub|overall)[ -]?)?(totals?|totale|totaal|totalt|sums?|summe|somme|suma|soma|gesamt(summe)?"
    r"|insgesamt|total g[eé]n[eé]ral|итого|всего|合计|合計|总计)( \(.*\))?\W*",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Records(Text):
    allows_short_rows: bool = True

    @property
    def readings(self) -> list[str]:
        return values.readings_for(self.options)

    @cached_property
    def _sep(self) -> bytes:
        """A longer separator is a regular expression, and is replaced by one byte for Arrow."""
        return self.layout.sep.encode() if len(self.layout.sep.encode()) == 1 else b"\x1f"

    @cached_property
    def _quoted(self) -> bytes:
        """The pattern of a field in quotes."""
        quote, escape = (re.escape(mark.encode()) for mark in (self.layout.quote, self.layout.escape))
        escaped = rb"|%s(?s:.)" % escape if escape else b""
        return rb"%s(?:[^%s%s]++|%s%s%s)*+%s" % (quote, quote, escape, quote, quote, escaped, quote)

    @cached_property
    def _field(self) -> bytes:
        """Arrow lets a quoted field go on after its quote, and so takes two stray quotes for a pair."""
        sep, escape = re.escape(self._sep), re.escape(self.layout.escape.encode())
        bare = rb"(?:[^%s%s\r\n]++|%s(?s:.))*+" % (sep, escape, escape) if escape else rb"[^%s\r\n]*+" % sep
        if not self.layout.quote or self._sep != self.layout.sep.encode():
            return bare
        opening = b" *+" if self.layout.is_padded else b""
        closing = b"" if self._sep == b" " else b" *+"
        quote = re.escape(self.layout.quote.encode())
        return rb"(?>%s%s%s|(?!%s%s)%s)" % (opening, self._quoted, closing, opening, quote, bare)

    @cached_property
    def _record(self) -> bytes:
        return rb"%s(?:%s%s)*+" % (self._field, re.escape(self._sep), self._field)

    def end_of(self, text: bytes) -> int:
        end, quote = end_of_lines(text), self.layout.quote.encode()
        if not self.layout.escape:
            if not quote or quote not in text:
                return end
            # The usual case, far faster than a pattern: quotes pair up, at the edges of fields.
            letters = np.frombuffer(text, np.uint8, end)
            quotes = np.flatnonzero(letters == quote[0])
            quotes[::2] -= 1
            quotes[1::2] += 1
            outside = letters.take(quotes).tobytes().translate(None, self._sep + quote + b"\r\n")
            if len(quotes) % 2 == 0 and not outside:
                return end
        return re.match(rb"(?:%s[\r\n])*+" % self._record, text).end()  # type: ignore[union-attr]

    def is_blank(self, text: bytes) -> bool:
        quoted = b'|""(?!")' if self.layout.quotes_all and len(self.names) > 1 else b""
        return re.fullmatch(b"(?:[%s]++%s)*+" % (re.escape(_BLANK + self._sep), quoted), text) is not None

    def is_footnotes(self, text: bytes) -> bool:
        """Whether no row has two values."""
        sep, empty = re.escape(self._sep), b'(?:"")?' if self.layout.quotes_all else b""
        rows = rb"(?:(?:%s%s)*+%s(?:%s%s)*+(?:[\r\n]|\Z))*+" % (empty, sep, self._field, sep, empty)
        return len(self.names) > 1 and re.fullmatch(rows, text) is not None

    def parse(self, text: bytes, is_last: bool) -> tuple[pa.Table, list[str]]:
        notes: list[str] = []
        if self._sep != (sep := self.layout.sep.encode()):
            text = b"\n".join(re.sub(sep, self._sep, line.strip(b" ")) for line in text.splitlines())
        try:
            table = self._split(text)
        except pa.ArrowInvalid:
            table = self._split(b"\n".join(self._filled(text, notes)))
        if self._sep in b"\t|" and self.options.quote is None and self.layout.quote and b'"' in text:
            self._refuse_joined_lines(text, len(table))
        if table.num_columns > 1 and all(column.null_count for column in table.columns):
            table = table.filter(np.any([column.is_valid() for column in table.columns], axis=0))
        if is_last and table.num_columns > 1 and self.options.totals != "keep":
            table = self._without_totals(table, text, notes)
        if given := self.options.na_values:
            nulls = pa.array([*given, *(f"{one}.0" for one in given if one.lstrip("-").isdecimal())])
            columns = [pc.if_else(pc.is_in(column, nulls), None, column) for column in table.columns]
            table = pa.table(columns, self.names)
        return table, notes

    def _without_totals(self, table: pa.Table, text: bytes, notes: list[str]) -> pa.Table:
        """Totals are the last row, or have only footnotes below them."""
        for row in reversed(range(len(table))[-_MAX_FOOTNOTES:]):
            cells = [cell for column in table.columns if (cell := column[row].as_py()) is not None]
            if label := next(filter(_TOTALS.fullmatch, cells), None):
                if self.options.totals == "drop":
                    return pa.concat_tables([table[:row], table[row + 1 :]])
                raise BadRow(
                    f"ends the table, and is labelled {label!r}, so it may hold totals. "
                    'Give totals="drop" or totals="keep" (--totals).',
                    text.rfind(label.encode()),
                )
            if len(cells) > 1 or any(map(values.is_number, cells)):
                break
        if self.options.totals == "drop":
            notes.append('no row is dropped, since the last is not labelled just "Total" or the like.')
        return table

    def _split(self, text: bytes) -> pa.Table:
        layout, sep = self.layout, re.escape(self._sep)
        quoted = self._quoted if layout.quote else b"(?!)"
        if layout.is_padded:
            text = re.sub(rb"(?m)(%s)| *+(%s) *+|^ ++| ++(?=\r?$)" % (quoted, sep), rb"\1\2", text)
        if mark := re.escape(layout.escape.encode()):
            # Arrow drops every escape, but writers leave alone one that stands before an ordinary letter.
            special = mark + re.escape(layout.quote.encode()) + sep + rb"\r\n"
            text = re.sub(rb"(%s[%s])|(%s)" % (mark, special, mark), rb"\1\2\2", text)
        # Arrow would take a first value's U+FEFF for a byte-order mark.
        text = b"\n" + text if text.startswith(b"\xef") else text
        # Without a line end, it would take an empty last field for a quoted one, if the one before was.
        text = text if text.endswith(b"\n") else text + b"\n"
        return csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=self.names),
            csv.ParseOptions(
                delimiter=self._sep.decode(),
                quote_char=layout.quote or False,
                escape_char=layout.escape or False,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self.names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=layout.quotes_all,
            ),
        )

    def _filled(self, text: bytes, notes: list[str]) -> Iterator[bytes]:
        """The records, each with as many fields as there are columns."""
        width, field = len(self.names), re.compile(b"(%s)%s" % (self._field, re.escape(self._sep)))
        for record in re.finditer(rb"(%s)[\r\n]" % self._record, text + b"\n"):
            if self.is_blank(record[1]):
                continue
            fields = field.findall(record[1] + self._sep)
            if any(map(bytes.strip, fields[width:])) or (len(fields) < width and not self.allows_short_rows):
                raise Malformed(
                    f"has {len(fields)} fields where the header has {width}. Quote values that hold the "
                    "separator, or give the separator (sep) or the header's line (header).",
                    record.start(),
                )
            if len(fields) < width - self.layout.ends_in_separator and not notes:
                shown = record[1][:60].decode(errors="ignore")
                notes.append(f"rows such as {shown!r} are short, and end in nulls.")
            yield self._sep.join(fields[:width] + [b""] * (width - len(fields)))

    def _refuse_joined_lines(self, text: bytes, rows: int) -> None:
        """Most writers of TSV quote nothing, so a quote that opens in one row may close in a later one."""
        if (text.count(b"\n") or text.count(b"\r")) + (text[-1] not in b"\r\n") <= rows:
            return
        for record in re.finditer(rb"(%s)[\r\n]" % self._record, text + b"\n"):
            lines = record[1].splitlines()
            if len(lines) > 1 and {one.count(self._sep) + 1 for one in (lines[0], lines[-1])} == {
                len(self.names)
            }:
                raise BadRow(
                    "opens a quote that closes on a later line, though both lines are whole rows. "
                    """Give quote="none" or quote='"' (--quote).""",
                    record.start(),
                )
