"""The lines of a sequence, motif or matrix file, within limits that are set above real input."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from tpuapps.storage import text
from tpuapps.storage.text import Source, source_name

Blocks = Iterator[tuple[int, str]]
"""The number of a line, from 1, and a run of whole lines that starts with it."""

MAX_LINE = 1 << 30
MAX_TITLE = 1 << 25
# Lines cost time and records cost memory, however short they are. Real ones take room even when compressed.
MAX_SHORT_LINES = 1 << 21
_SHORT_LINES_PER_PACKED_BYTE = 4
_SHORT_LINE = 48
# Files joined with `cat` carry byte-order marks in the middle, too.
WHITE_SPACE = " \t\r\n\ufeff\xa0\x1a"


def text_blocks(source: Source, most: int | None = None, encoding: str | None = None) -> Blocks:
    """The text in blocks of whole lines, without the last line's end. `most` limits its characters in all."""
    name, total = source_name(source), 0
    try:
        with ExitStack() as stack:
            file: Any = source
            if isinstance(source, str | os.PathLike):
                file = stack.enter_context(open(os.path.expanduser(source), "rb"))
            elif not hasattr(source, "read"):
                raise TypeError(f"Expected a path or an open file, got {type(source).__name__}.")
            if not isinstance(file.read(0), str):
                packed = Borrowed(file)
                stream = stack.enter_context(text.open_bytes(packed))
                file = text.joined(_within_limits(text.utf8_blocks(stream, name, encoding), packed))
            for number, lines in text.line_blocks(file, most or MAX_LINE, "utf-8"):
                total += len(lines)
                if number == 1 and "\0" in lines[:32]:
                    raise ValueError("it is not a text file. Unpack it, or save it as plain text.")
                if most is not None and total > most:
                    raise ValueError(f"it is past the limit of {most:,} characters. Is it the right file?")
                yield number, lines
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _within_limits(blocks: Iterable[bytes], packed: Borrowed) -> Iterator[bytes]:
    """Refuse what only a compression bomb holds, long before all of it is unpacked."""
    short_lines = length = previous_length = 0
    mark = b""
    for block in blocks:
        line_end = b"\n" if b"\n" in block else b"\r"
        short_lines += max(block.count(line_end) - len(block) // _SHORT_LINE, 0)
        if short_lines > MAX_SHORT_LINES + _SHORT_LINES_PER_PACKED_BYTE * packed.count:
            raise ValueError(
                f"its first {packed.count:,} bytes unpack to over {short_lines:,} short lines, which is past "
                "the limit for a compressed file. If the file is right, unpack it first."
            )
        if start := block.rfind(line_end) + 1:
            mark, length, previous_length = b"", 0, max(length + start, previous_length)
        mark, length = mark or block[start : start + 1], length + len(block) - start
        # A line of qualities may start with either mark, but is no longer than the letters above it.
        if mark in (b">", b"@") and length > MAX_TITLE + previous_length:
            raise ValueError(
                f"a title is past the limit of {MAX_TITLE:,} characters. Is a line break missing?"
            )
        yield block


def numbered_lines(blocks: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each line's number, and its text without the white space around it."""
    for first, lines in blocks:
        for number, line in enumerate(lines.split("\n"), first):
            yield number, line.strip(WHITE_SPACE)


def spaced(line: str) -> str:
    """A row of a small table with spaces between its cells, also if a spreadsheet or a web page wrote it."""
    if line.startswith("```"):
        return ""
    line = line.replace('"', "").replace("\u2212", "-")
    if ";" in line:
        line = line.replace(",", ".").replace(";", ",")
    elif len(line.replace(", ", ",").split()) > 1:
        return line  # between tabs or spaces, a comma might mark decimals or thousands
    # An empty cell in the middle must not move its neighbours.
    return " ".join(cell.strip() or "?" for cell in line.split(",")).strip("? ")


class Borrowed(io.RawIOBase):
    """The next `most` bytes of a caller's binary file, which needs only `read`, and stays open."""

    def __init__(self, file: Any, most: int = 1 << 62) -> None:
        self._file, self._most, self.count = file, most, 0

    def read(self, size: int = -1) -> bytes:
        left = self._most - self.count
        data = self._file.read(left if size < 0 else min(size, left))
        self.count += len(data)
        return data
