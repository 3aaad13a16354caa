"""Open a text file however it was saved: compressed or not, in any usual encoding and line ending."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

Source = str | os.PathLike[str] | IO[Any] | io.RawIOBase
Blocks = Iterator[tuple[int, str]]
"""The number of a line, from 1, and a run of whole lines that starts with it."""

MAX_LINE = 1 << 30
# Files joined with `cat` carry byte-order marks in the middle, too.
WHITE_SPACE = " \t\r\n\ufeff\xa0\x1a"
_BLOCK = 1 << 16
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Titles that are not UTF-8 were nearly always saved in Windows' Western code page.
codecs.register_error("tpuapps.cp1252", _as_windows_text)


def source_name(source: Source) -> str:
    return (
        os.fspath(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "name", "input"))
    )


def text_blocks(source: Source, most: int | None = None) -> Blocks:
    """The text in blocks of whole lines, without the last line's end. `most` limits its characters in all."""
    name = source_name(source)
    number, total, waiting = 1, 0, 0
    unfinished: list[str] = []
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with ExitStack() as stack:
        try:
            stream = _open_text(source, stack)
            while text := stream.read(_BLOCK):
                total += len(text)
                if most is not None and total > most:
                    raise ValueError(
                        f"{name} is past the limit of {most:,} characters. Is it the right file?"
                    )
                lines, newline, rest = newlines.decode(text).rpartition("\n")
                if newline:
                    yield number, "".join([*unfinished, lines])
                    number += lines.count("\n") + 1
                    unfinished, waiting = [], 0
                unfinished.append(rest)
                waiting += len(rest)
                if waiting > MAX_LINE:
                    raise ValueError(
                        f"{name}, line {number} is past the limit of {MAX_LINE:,} characters. Wrap it."
                    )
        except (EOFError, zlib.error, OSError, lzma.LZMAError) as error:
            # bz2 has no exception of its own: it raises a bare OSError, without the system's error number.
            is_bad_bz2 = type(error) is OSError and error.errno is None
            if isinstance(error, OSError) and not (is_bad_bz2 or isinstance(error, gzip.BadGzipFile)):
                raise
            raise ValueError(
                f"{name}: the compressed data is cut off or damaged after line {number - 1} "
                f"({error}). Copy or download the file again."
            ) from error
    if waiting:
        yield number, "".join(unfinished)


def numbered_lines(blocks: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each line's number, and its text without the white space around it."""
    for first, text in blocks:
        for number, line in enumerate(text.split("\n"), first):
            yield number, line.strip(WHITE_SPACE)


class Borrowed(io.RawIOBase):
    """The next `most` bytes of a caller's binary file, which needs only `read`, and stays open."""

    def __init__(self, file: Any, most: int = sys.maxsize) -> None:
        self._file, self._left = file, most

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer. An unbuffered pipe may give too few bytes at once to tell the file's format."""
        filled = 0
        while wanted := min(len(buffer) - filled, self._left):
            data = self._file.read(wanted)
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self._left = self._left - len(data) if data else 0
        return filled


def _open_text(source: Source, stack: ExitStack) -> Any:
    stream: Any
    if isinstance(source, str | os.PathLike):
        stream = stack.enter_context(open(os.path.expanduser(source), "rb"))  # noqa: SIM115
    elif not hasattr(source, "read"):
        raise TypeError(f"Expected a path or an open file, got {type(source).__name__}.")
    elif isinstance(source.read(0), str):
        return source
    else:
        stream = io.BufferedReader(Borrowed(source))
    for magic, decompressor in _DECOMPRESSORS.items():
        if stream.peek(8).startswith(magic):
            stream = stack.enter_context(decompressor(stream))
    head = stream.peek(256)[:256]
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and (b"\0" in head[:32] or head.startswith(b"PK\x03\x04")):
        raise ValueError(f"{source_name(source)} is not a text file. Unpack it, or save it as plain text.")
    return stack.enter_context(
        io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8", errors="tpuapps.cp1252", newline="")
    )
