"""Find where the records of a CSV file end, and have Arrow split them into fields."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpuapps.storage.csv.layout import Layout
from tpuapps.storage.csv.values import PLACEHOLDERS
from tpuapps.storage.options import Options
from tpuapps.storage.parts import unique_names

Types = Mapping[str, pa.DataType]

_BLANK = b" \t\r\n\0\x1a"
_TOTALS = re.compile(
    r"\W*((grand|sub|overall)[ -]?)?(totals?|totale|totaal|totalt|sums?|summe|somme|suma|soma|gesamt(summe)?"
    r"|insgesamt|total g[eé]n[eé]ral|итого|всего|合计|合計|总计)( \(.*\))?\W*",
    re.IGNORECASE,
)


class BadRow(ValueError):
    """Says what is wrong with the line at byte `offset`, in words that follow "line 7"."""

    def __init__(self, cause: str, offset: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset


class Malformed(BadRow):
    """The text does not fit its dialect. Another way of quoting may."""


def end_of_lines(text: bytes) -> int:
    return text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1


def _filled_rows(table: pa.Table) -> np.ndarray | None:
    """Which rows hold anything, unless they all do."""
    if not all(column.null_count for column in table.columns):
        return None
    is_filled = np.any([column.is_valid() for column in table.columns], axis=0)
    return None if is_filled.all() else is_filled


def _nulled(table: pa.Table, spellings: Sequence[str]) -> pa.Table:
    for position, column in enumerate(table.columns):
        if column.type == pa.string():
            is_null = pc.equal(column, "") if spellings == [""] else pc.is_in(column, pa.array(spellings))
            if pc.any(is_null).as_py():
                table = table.set_column(position, table.field(position), pc.if_else(is_null, None, column))
    return table


@dataclass(frozen=True, eq=False)
class Records:
    layout: Layout
    options: Options
    allows_short_rows: bool = True

    @cached_property
    def names(self) -> list[str]:
        return unique_names(self.layout.names)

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
            letters, is_edge = np.frombuffer(text, np.uint8, end), np.zeros(256, bool)
            is_edge[[*self._sep, *quote, *b"\r\n"]] = True
            quotes = np.flatnonzero(letters == quote[0])
            quotes[::2] -= 1
            quotes[1::2] += 1
            if len(quotes) % 2 == 0 and is_edge.take(letters.take(quotes)).all():
                return end
        return re.match(rb"(?:%s[\r\n])*+" % self._record, text).end()  # type: ignore[union-attr]

    def is_blank(self, text: bytes) -> bool:
        quoted = b'|""(?!")' if self.layout.quotes_all and len(self.names) > 1 else b""
        return re.fullmatch(b"(?:[%s]++%s)*+" % (re.escape(_BLANK + self._sep), quoted), text) is not None

    def parse(self, text: bytes, is_last: bool, types: Types) -> tuple[pa.Table, list[str]]:
        """The rows as text, with notes. Columns may come as their `types`, which is faster."""
        notes: list[str] = []
        if self._sep != self.layout.sep.encode():
            sep = self.layout.sep.encode()
            text = b"\n".join(re.sub(sep, self._sep, line.strip(b" ")) for line in text.splitlines())
        table = self._typed(text, types) if types else None
        if table is None:
            try:
                table = self._split(text, {}, [""])
            except pa.ArrowInvalid:
                table = self._split(b"\n".join(self._filled(text, notes)), {}, [""])
        if self._sep == b"\t" and self.options.quote is None and self.layout.quote and b'"' in text:
            self._refuse_joined_lines(text, len(table))
        if table.num_columns > 1 and (is_filled := _filled_rows(table)) is not None:
            table = table.filter(is_filled)
        if is_last and len(table) and table.num_columns > 1 and self.options.totals != "keep":
            cells = (column[-1].as_py() or "" for column in table.columns if column.type == pa.string())
            labels = list(filter(_TOTALS.fullmatch, cells))
            if labels and self.options.totals is None:
                raise BadRow(
                    f"is the last, and is labelled {labels[0]!r}, so it may hold totals. "
                    'Give totals="drop" or totals="keep" (--totals).',
                    text.rfind(labels[0].encode()),
                )
            table = table[:-1] if labels else table
        return (_nulled(table, self.options.na_values) if self.options.na_values else table), notes

    def _typed(self, text: bytes, types: Types) -> pa.Table | None:
        """None wherever Arrow's own conversion might differ from that of `values`."""
        if self._may_hold_codes(text):
            return None
        nulls = PLACEHOLDERS if self.options.na_values is None else ["", *self.options.na_values]
        try:
            table = self._split(text, types, nulls)
        except pa.ArrowInvalid:
            return None
        if any(math.isnan(pc.sum(one).as_py() or 0) for one in table.columns if one.type == pa.float64()):
            return None
        nulled, quotes = _nulled(table, [""]), 2 * self.layout.quote.encode()
        has_empty_texts = nulled is not table and not self.layout.quotes_all and quotes and quotes in text
        return None if has_empty_texts or _filled_rows(nulled) is not None else nulled

    def _may_hold_codes(self, text: bytes) -> bool:
        """Whether a field may begin as +49, 007 and 0x1F do."""
        letters = np.frombuffer(text, np.uint8)
        is_edge = letters <= ord(",")
        if self._sep > b",":
            is_edge |= letters == self._sep[0]
        is_code = letters[1:-1] == ord("0")
        is_code &= letters[2:] >= ord("0")
        if self._sep > b",":
            is_code &= ~is_edge[2:]
        if b"+" in text:
            is_code |= letters[1:-1] == ord("+")
        is_code &= is_edge[:-2]
        before = np.flatnonzero(is_code)
        # After a word and a space, as in a time of day, no field begins.
        is_start = (letters[before] != ord(" ")) | is_edge[before - 1] | (self._sep == b" ")
        return bool(re.match(rb"\+|0\w", text) or is_start.any())

    def _split(self, text: bytes, types: Types, nulls: Sequence[str]) -> pa.Table:
        layout, sep = self.layout, re.escape(self._sep)
        quoted = self._quoted if layout.quote else b"(?!)"
        if layout.is_padded:
            text = re.sub(rb"(?m)(%s)| *+(%s) *+|^ ++| ++(?=\r?$)" % (quoted, sep), rb"\1\2", text)
        if escape := layout.escape.encode():
            # Arrow drops every escape, but writers leave alone one that stands before an ordinary letter.
            special = re.escape(escape + layout.quote.encode() + self._sep) + rb"\r\n"
            text = re.sub(
                rb"(%s[%s])|(%s)" % (re.escape(escape), special, re.escape(escape)), rb"\1\2\2", text
            )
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
                column_types={**dict.fromkeys(self.names, pa.string()), **types},
                null_values=nulls,
                strings_can_be_null=not types,
                quoted_strings_can_be_null=layout.quotes_all or bool(types),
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
                notes.append(
                    f"rows such as {record[1][:60].decode(errors='ignore')!r} are short, and end in nulls."
                )
            yield self._sep.join(fields[:width] + [b""] * (width - len(fields)))

    def _refuse_joined_lines(self, text: bytes, rows: int) -> None:
        """Most writers of TSV quote nothing, so a quote that opens in one row may close in a later one."""
        lines = (
            list(filter(None, text.splitlines())) if text.count(b"\n") > rows - text.endswith(b'"') else []
        )
        if len(lines) > rows and {line.count(b"\t") for line in lines} == {len(self.names) - 1}:
            raise BadRow(
                "opens a quote that closes on a later line, though each line is a whole row. "
                """Give quote="none" or quote='"' (--quote).""",
                next((text.find(line) for line in lines if line.count(b'"') % 2), 0),
            )
