"""A text file as chunks of whole records, whose ends do not depend on the memory limit."""

from __future__ import annotations

import codecs
import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from tpuapps.storage.csv import values
from tpuapps.storage.csv.columns import Column
from tpuapps.storage.csv.records import BadRow, Malformed, Records, Types, end_of_lines
from tpuapps.storage.files import File
from tpuapps.storage.json_lines import JsonLines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import Local

CHUNK_BYTES = 1 << 20  # the temporaries of larger chunks are paged in anew each time
FIRST_CHUNK_BYTES = 1 << 18  # it is slow to read, since no type is known yet
SAMPLE_BYTES = 1 << 18
MAX_RECORD_BYTES = 1 << 24

Found = dict[str, dict[Any, pa.Array]]
"""For each column, its values under each reading that fits. Under None, they are as Arrow gave them."""


def opening(blocks: Iterator[bytes]) -> bytes:
    """Enough whole blocks of a text to find its layout."""
    sample = b""
    for block in blocks:
        if len(sample := sample + block) >= SAMPLE_BYTES and end_of_lines(sample):
            break
        if len(sample) > MAX_RECORD_BYTES:
            raise ValueError(f"a line is longer than {MAX_RECORD_BYTES >> 20} MB, so this is no table.")
    return sample


def unfenced(file: File, encoding: str | None, errors: str = "strict") -> Iterator[bytes]:
    """The text, up to the closing fence if it is a Markdown block. Such a text is small."""
    blocks = file.blocks(encoding, errors)
    first = next(blocks, b"")
    if fence := re.match(rb"\s*```.*\n", first):
        whole = b"".join(file.limited(itertools.chain([first], blocks)))
        first = whole[: closing if (closing := whole.rfind(b"```")) >= fence.end() else None]
    yield first
    yield from blocks


@dataclass(frozen=True)
class Chunk:
    """`size` bytes from `offset` in the text. No later chunk than the one that `is_last` holds anything."""

    offset: int
    size: int
    is_last: bool
    rows: int = 0
    kept: Local = field(default_factory=Local)


@dataclass(frozen=True, eq=False)
class Text:
    """A file, and one way to split it."""

    file: File
    options: Options
    parser: Records | JsonLines

    @property
    def is_json(self) -> bool:
        return isinstance(self.parser, JsonLines)

    def chunks(self) -> Iterator[tuple[Chunk, bytes]]:
        filled = ((offset, text) for offset, text in self._cut() if not self.parser.is_blank(text))
        for (offset, text), following in itertools.pairwise(itertools.chain(filled, [None])):  # type: ignore[misc]
            yield Chunk(offset, len(text), following is None), text

    def _cut(self) -> Iterator[tuple[int, bytes]]:
        skipped = offset = self.parser.layout.start
        held, size, wanted = [], 0, FIRST_CHUNK_BYTES
        for block in unfenced(self.file, self.options.encoding):
            block, skipped = block[skipped:], max(skipped - len(block), 0)
            held.append(block)
            if (size := size + len(block)) >= wanted:
                text = b"".join(held)
                if end := self.parser.end_of(text):
                    yield offset, text[:end]
                elif size > MAX_RECORD_BYTES:
                    cause = (
                        f"is longer than {MAX_RECORD_BYTES >> 20} MB, or has a quote that is never closed."
                    )
                    raise Malformed(cause, offset)
                offset, held, size = offset + end, [text[end:]], size - end
                wanted = max(CHUNK_BYTES, min(2 * size, MAX_RECORD_BYTES + 1))
        text = b"".join([*held, b"\n"])
        if (end := self.parser.end_of(text)) < len(text):
            raise Malformed(
                "has a quote that is never closed, or is closed inside a field. The file may be cut off; "
                'if not, give quote="none", or the character that escapes quotes (escape).',
                offset + end,
            )
        yield offset, text[:-1]

    def shift(self, last: Chunk) -> int | None:
        """Where the text begins in the file, if that holds its very bytes. Recoding changes the length."""
        with self.file.open() as stream:
            start = stream.peek(4)[:4]
            is_plain = stream.seekable() and not re.search(rb"[\0\xfe]", start)
        shift = 3 if start.startswith(codecs.BOM_UTF8) else 0
        return shift if is_plain and shift + last.offset + last.size == self.file.size else None

    def place(self, offset: int, value: str = "") -> str:
        """Names the line of the first `value` from an offset on. Counting as we read would slow us."""
        ends = collections.Counter[bytes]()
        for block in self.file.blocks(self.options.encoding):
            found = block.find(value.encode(), max(offset, 0))
            ends.update({end: block.count(end, 0, None if found < 0 else found) for end in (b"\n", b"\r")})
            if found >= 0:
                break
            offset -= len(block)
        return f"cannot read {self.file.path}: line {max(ends.values()) + 1}"

    def new_column(self, name: str) -> Column:
        readings = ["dates", "zoned"] if self.is_json else values.readings_for(self.options)
        return Column({} if name in (self.options.text or ()) else dict.fromkeys(readings, pa.null()))

    def read(
        self, chunk: Chunk, text: bytes, columns: Mapping[str, Column], types: Types
    ) -> tuple[Chunk, Found, list[str]]:
        """The chunk with its number of rows, its values, and notes."""
        try:
            table, notes = self.parser.parse(text, chunk.is_last, types)
        except BadRow as error:
            error.offset += chunk.offset
            raise
        found: Found = {}
        nulls = () if self.is_json or self.options.na_values is not None else values.PLACEHOLDERS
        for name, stored in zip(table.column_names, table.columns, strict=True):
            array = stored.chunk(0) if stored.num_chunks == 1 else stored.combine_chunks()
            readings = list((columns.get(name) or self.new_column(name)).types)
            if array.type == pa.string():
                found[name] = {None: array, **values.read(array, readings, nulls)}
            else:
                found[name] = dict.fromkeys([None, *([] if self.is_json else readings)], array)
        return Chunk(chunk.offset, chunk.size, chunk.is_last, len(table)), found, notes
