"""Open a text file however it was saved: compressed or not, in any usual encoding and line ending."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

Source = str | os.PathLike[str] | IO[Any]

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


def numbered_lines(source: Source) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the white space around it."""
    number = 0
    with ExitStack() as stack:
        try:
            for number, line in enumerate(_open_text(source, stack), 1):
                # Files joined with `cat` carry byte-order marks in the middle, too.
                yield number, line.strip(" \t\r\n\ufeff\xa0\x1a")
        except (EOFError, zlib.error, OSError, lzma.LZMAError) as error:
            # bz2 has no exception of its own: it raises a bare OSError, without the system's error number.
            is_bad_bz2 = type(error) is OSError and error.errno is None
            if isinstance(error, OSError) and not (is_bad_bz2 or isinstance(error, gzip.BadGzipFile)):
                raise
            raise ValueError(
                f"{source_name(source)}: the compressed data is cut off or damaged after line {number} "
                f"({error}). Copy or download the file again."
            ) from error


def _open_text(source: Source, stack: ExitStack) -> Iterator[str]:
    stream: Any
    if isinstance(source, str | os.PathLike):
        stream = stack.enter_context(open(os.path.expanduser(source), "rb"))  # noqa: SIM115
    elif isinstance(source, io.TextIOBase):
        return iter(source)
    elif hasattr(source, "read"):
        stream = source if hasattr(source, "peek") else io.BufferedReader(io.BytesIO(source.read()))
    else:
        raise TypeError(f"Expected a path or an open file, got {type(source).__name__}.")
    for magic, decompressor in _DECOMPRESSORS.items():
        if stream.peek(8).startswith(magic):
            stream = stack.enter_context(decompressor(stream))
    head = stream.peek(256)[:256]
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and (b"\0" in head[:32] or head.startswith(b"PK\x03\x04")):
        raise ValueError(f"{source_name(source)} is not a text file. Unpack it, or save it as plain text.")
    text = io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8", errors="tpuapps.cp1252")
    stack.callback(text.detach)  # a file that the caller opened stays open
    return text
