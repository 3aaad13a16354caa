"""Cut a CSV file between its records, and have Arrow split them into fields of text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpuapps.storage.csv.layout import Layout
from tpuapps.storage.options import Options
from tpuapps.storage.parts import unique_names

CHUNK_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 24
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


def chunks(blocks: Iterable[bytes], end_of: Callable[[bytes], int]) -> Iterator[tuple[int, bytes]]:
    """Runs of whole records, each after its offset. `end_of` finds where the last whole record ends."""
    offset, held, size, wanted = 0, [], 0, CHUNK_BYTES
    for block in blocks:
        held.append(block)
        if (size := size + len(block)) >= wanted:
            text = b"".join(held)
            if end := end_of(text):
                yield offset, text[:end]
            elif size > MAX_RECORD_BYTES:
                cause = f"is longer than {MAX_RECORD_BYTES >> 20} MB, or has a quote that is never closed."
                raise Malformed(cause, offset)
            offset, held, size = offset + end, [text[end:]], size - end
            wanted = max(CHUNK_BYTES, min(2 * size, MAX_RECORD_BYTES + 1))
    text = b"".join([*held, b"\n"])
    if (end := end_of(text)) < len(text):
        cause = "has a quote that is never closed, or is closed inside a field. The file may be cut off; "
        raise Malformed(
            cause + 'if not, give quote="none", or the character that escapes (escape).', offset + end
        )
    yield offset, text[:-1]


def end_of_lines(text: bytes) -> int:
    return text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1


@dataclass(frozen=True, eq=False)
class Records:
    layout: Layout
    options: Options
    allows_short_rows: bool = True

    @cached_property
    def names(self) -> list[str]:
        return unique_names(self.layout.names)

    @property
    def unnamed(self) -> list[str]:
        return [name for name, given in zip(self.names, self.layout.names, strict=True) if not given]

    @property
    def sep(self) -> str:
        return self.layout.sep

    @property
    def notes(self) -> list[str]:
        return self.layout.notes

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
            if len(quotes) % 2 == 0 and is_edge[letters[quotes + np.resize([-1, 1], len(quotes))]].all():
                return end
        return re.match(rb"(?:%s[\r\n])*+" % self._record, text).end()  # type: ignore[union-attr]

    def is_blank(self, text: bytes) -> bool:
        return re.search(b"[^%s]" % re.escape(_BLANK + self._sep), text) is None

    def parse(
        self, text: bytes, is_last: bool, stored: pa.Schema | None = None
    ) -> tuple[pa.Table, list[str]]:
        """The rows as text, with notes."""
        notes: list[str] = []
        if self._sep != self.layout.sep.encode():
            sep = self.layout.sep.encode()
            text = b"\n".join(re.sub(sep, self._sep, line.strip(b" ")) for line in text.splitlines())
        try:
            table = self._split(text)
        except pa.ArrowInvalid:
            table = self._split(b"\n".join(self._filled(text, notes)))
        if self._sep == b"\t" and self.options.quote is None and self.layout.quote and b'"' in text:
            self._refuse_joined_lines(text, len(table))
        if table.num_columns > 1 and all(column.null_count for column in table.columns):
            table = table.filter(np.any([column.is_valid() for column in table.columns], axis=0))
        if is_last and len(table) and table.num_columns > 1 and self.options.totals != "keep":
            labels = [cell for column in table.columns if _TOTALS.fullmatch(cell := column[-1].as_py() or "")]
            if labels and self.options.totals is None:
                raise BadRow(
                    f"is the last, and is labelled {labels[0]!r}, so it may hold totals. "
                    'Give totals="drop" or totals="keep" (--totals).',
                    text.rfind(labels[0].encode()),
                )
            table = table[:-1] if labels else table
        if self.options.na_values:
            nulls = pa.array(self.options.na_values)
            columns = [pc.if_else(pc.is_in(column, nulls), None, column) for column in table.columns]
            table = pa.table(columns, self.names)
        return table, notes

    def _split(self, text: bytes) -> pa.Table:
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
        # Arrow would take a first value's U+FEFF for a byte-order mark, and refuses an empty text.
        text = b"\n" + text if text[:1] in (b"\xef", b"") else text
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
