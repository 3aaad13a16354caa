"""A text file as chunks of whole records, whose ends do not depend on the memory limit."""

from __future__ import annotations

import codecs
import collections
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from tpuapps.storage.csv.layout import Layout
from tpuapps.storage.files import File
from tpuapps.storage.options import Options
from tpuapps.storage.parts import unique_names

CHUNK_BYTES = 1 << 22  # with a quarter of this, reading takes a third longer
SAMPLE_BYTES = 1 << 18
MAX_RECORD_BYTES = 1 << 24


class BadRow(ValueError):
    """Says what is wrong with the line at byte `offset`, in words that follow "line 7"."""

    def __init__(self, cause: str, offset: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset


class Malformed(BadRow):
    """The text does not fit its dialect. Another way of quoting may."""


def end_of_lines(text: bytes) -> int:
    return text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1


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


@dataclass(frozen=True, eq=False)
class Text(ABC):
    """A file, and one way to split it."""

    file: File
    options: Options
    layout: Layout

    @cached_property
    def names(self) -> list[str]:
        return unique_names(self.layout.names)

    @abstractmethod
    def parse(self, text: bytes, is_last: bool) -> tuple[pa.Table, list[str]]:
        """The rows of a chunk, and notes."""

    @property
    @abstractmethod
    def readings(self) -> Sequence[str]:
        """Those of `values` that a column of texts may have."""

    def end_of(self, text: bytes) -> int:
        """Where the last whole record ends."""
        return end_of_lines(text)

    def is_blank(self, text: bytes) -> bool:
        return not text or text.isspace()

    def is_footnotes(self, text: bytes) -> bool:
        return False

    def chunks(self) -> Iterator[tuple[int, bytes, bool]]:
        """Each with its offset, and whether it is the last. The last row stays with what is below it."""
        start, held = self.layout.start, b""
        for offset, text in self._cut():
            has_room = len(held) < CHUNK_BYTES + SAMPLE_BYTES
            if self.is_blank(held):
                start, held = offset, text
            elif (has_room and self.is_footnotes(text)) or (
                len(held) < MAX_RECORD_BYTES and self.is_blank(text)
            ):
                held += text
            else:
                yield start, held, False
                start, held = offset, text
        if not self.is_blank(held):
            yield start, held, True

    def _cut(self) -> Iterator[tuple[int, bytes]]:
        skipped = offset = self.layout.start
        held, size, wanted = [], 0, CHUNK_BYTES
        for block in unfenced(self.file, self.options.encoding):
            block, skipped = block[skipped:], max(skipped - len(block), 0)
            held.append(block)
            if (size := size + len(block)) >= wanted:
                # A text that ends with a line is mostly taken whole, which saves copying it again.
                cut = block.rfind(b"\n") + 1 or len(block)
                text = b"".join([*held[:-1], block[:cut]])
                if end := self.end_of(text):
                    yield offset, text[:end]
                elif size > MAX_RECORD_BYTES:
                    limit = MAX_RECORD_BYTES >> 20
                    raise Malformed(
                        f"is longer than {limit} MB, or has a quote that is never closed.", offset
                    )
                offset, held, size = offset + end, [text[end:], block[cut:]], size - end
                wanted = max(CHUNK_BYTES, min(2 * size, MAX_RECORD_BYTES + 1))
        text = b"".join([*held, b"\n"])
        if (end := self.end_of(text)) < len(text):
            raise Malformed(
                "has a quote that is never closed, or is closed inside a field. The file may be cut off; "
                'if not, give quote="none", or the character that escapes quotes (escape).',
                offset + end,
            )
        yield offset, text[:-1]

    def shift(self, end: int) -> int | None:
        """Where the text begins in the file, if that holds its very bytes. Recoding changes the length."""
        with self.file.open() as stream:
            start = stream.peek(4)[:4]
            is_plain = stream.seekable() and not re.search(rb"[\0\xfe]", start)
        shift = 3 if start.startswith(codecs.BOM_UTF8) else 0
        return shift if is_plain and shift + end == self.file.size else None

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
