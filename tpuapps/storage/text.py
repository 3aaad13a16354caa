"""Unpack a file, and turn its bytes into text, for every reader.

Errors are `ValueError`s that do not name the file: each reader puts its name in front.
"""

from __future__ import annotations

import codecs
import gzip
import io
import json
import lzma
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

from tpuapps.core.optional import require

Source = str | os.PathLike[str] | IO[Any] | io.RawIOBase

BLOCK_BYTES = 1 << 18
_BGZF_START = re.compile(rb"\x1f\x8b\x08\x04.{8}BC", re.DOTALL)
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_ADVICE = "Give the encoding, such as cp1251, shift_jis or gbk, or save the file as UTF-8."


def source_name(source: Source) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return os.fspath(source) if is_path else str(getattr(source, "name", "input"))  # type: ignore[arg-type]


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._unread = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, since a pipe may give too few bytes at once to tell a format by."""
        filled = 0
        while filled < len(buffer) and (unread := self._unread or memoryview(next(self._blocks, b""))):
            size = min(len(buffer) - filled, len(unread))
            buffer[filled : filled + size], self._unread = unread[:size], unread[size:]
            filled += size
        return filled


def joined(blocks: Iterable[bytes]) -> io.BufferedReader:
    """A binary file that holds the blocks."""
    return io.BufferedReader(_Joined(blocks))


def _blocks(file: Any) -> Iterator[Any]:
    while block := file.read(BLOCK_BYTES):
        yield block


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    """The unpacked bytes of a path, or of a binary file, which stays open. Reading reports any damage.

    The first bytes decide, since downloads are often packed or unpacked without being renamed.
    Only a plain file on disk comes out seekable.
    """
    with ExitStack() as stack:
        file: Any = source
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(open(os.path.expanduser(source), "rb"))
        elif not hasattr(source, "read"):
            raise TypeError(f"Expected a path or an open file, got {type(source).__name__}.")
        if file is source or not file.seekable():
            file = joined(_blocks(file))
        start = file.peek(16)
        unpack = next((one for magic, one in _FORMATS.items() if re.match(magic, start)), None)
        yield file if unpack is None else joined(_reporting_damage(unpack(file)))


def _reporting_damage(blocks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from blocks
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) is not None:  # the system's failure, and not the data's
            raise
        raise ValueError(f"the compressed data is damaged or cut off ({error}). Copy it again.") from error


def _gzip(file: io.BufferedReader) -> Iterator[bytes]:
    is_bgzf = _BGZF_START.match(file.peek(16))
    return _blocks(gzip.open(joined(_ending_as_bgzf(file)) if is_bgzf else file))


def _ending_as_bgzf(file: IO[bytes]) -> Iterator[bytes]:
    """Each block of BGZF is a whole gzip stream, so only the empty last one shows that none is lost."""
    end = b""
    for block in _blocks(file):
        end = (end + block)[-len(_BGZF_END) :]
        yield block
    if end != _BGZF_END:
        raise EOFError("the block that ends a BGZF file is missing")


def _xz(file: IO[bytes]) -> Iterator[bytes]:
    """`lzma.open` takes a damaged or padded second stream for the end of the file."""
    stream, waiting = None, b""
    while waiting := waiting or file.read(BLOCK_BYTES):
        if stream is None or stream.eof:
            if not (waiting := waiting.lstrip(b"\0")):
                continue
            stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        yield stream.decompress(waiting, BLOCK_BYTES)
        while not (stream.eof or stream.needs_input):
            yield stream.decompress(b"", BLOCK_BYTES)
        waiting = stream.unused_data
    if stream is not None and not stream.eof:
        raise EOFError("the last stream has no end")


def _by_arrow(codec: str, file: IO[bytes]) -> Iterator[bytes]:
    yield from _blocks(require("pyarrow").input_stream(file, compression=codec))


def _zip(file: IO[bytes]) -> Iterator[bytes]:
    try:
        archive = zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read()))
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise ValueError("it is a workbook or a document, not a text file. Save it as text.")
        if len(names) != 1:
            raise ValueError(f"the archive holds {len(names)} files. Unpack it and name the one to read.")
        yield from _blocks(archive.open(names[0]))
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ValueError(f"the archive cannot be unpacked here ({error}). Unpack it first.") from error


_FORMATS: dict[bytes, Callable[[Any], Iterator[bytes]]] = {
    rb"\x1f\x8b": _gzip,
    rb"BZh[1-9](1AY|\x17rE)": partial(_by_arrow, "bz2"),  # Python's reader hides a damaged second stream
    rb"\xfd7zXZ\x00": _xz,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(_by_arrow, "zstd"),
    rb"PK\x03\x04": _zip,
}


def _encoding_of(block: bytes, is_first: bool) -> str:
    # Latin-1 fits any bytes, which keeps the library from going on to a statistical detector.
    unicode = json.detect_encoding(block) if is_first and block.count(b"\0") > 1 else "utf-8"
    if is_first and unicode == "utf-8" and block.count(b"\n\0") > block.count(b"\n") / 2:
        unicode = "utf-16-le"  # which begins with a letter that is not Latin
    candidates = [unicode, "windows-1252", "latin-1"]
    found = require("bs4").UnicodeDammit(block, user_encodings=candidates)
    return found.detector.sniffed_encoding or found.original_encoding.replace("latin-1", "utf-8")


def _recoded(decoder: codecs.IncrementalDecoder, block: bytes) -> bytes:
    held = decoder.getstate()[0]
    text = decoder.decode(block)
    if type(decoder) is not codecs.getincrementaldecoder("utf-8") or decoder.errors != "strict":
        return text.encode()
    # Encoding it again would take four times as long as checking it did.
    return (held + block)[: -len(decoder.getstate()[0]) or None]


def utf8_blocks(
    stream: io.BufferedReader, name: str, encoding: str | None = None, errors: str = "strict"
) -> Iterator[bytes]:
    """The text of `open_bytes`' stream as blocks of UTF-8, without a byte-order mark.

    Unless `encoding` is given, the first block that is not plain ASCII decides it for the whole file.
    `name` is for the warning that a file is taken for Windows-1252.
    """
    try:
        decoder = None if encoding is None else codecs.getincrementaldecoder(encoding)(errors)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known encoding.") from None
    is_first = True
    try:
        for block in _blocks(stream):
            if is_first and block[257:263] in (b"ustar\0", b"ustar ") and b"\0" in block[:257]:
                raise ValueError("it is a tar archive. Unpack it first.")
            if decoder is None and (not block.isascii() or (is_first and b"\0" in block)):
                # A letter that is cut in two would not pass for UTF-8.
                block += stream.read(len(re.findall(rb"^[\x80-\xbf]{0,3}", stream.peek(3))[0]))
                encoding = _encoding_of(block, is_first) if errors == "strict" else "utf-8"
                decoder = codecs.getincrementaldecoder(encoding)(errors)
                if encoding == "windows-1252":
                    message = (
                        f"{name} is not UTF-8, so it is read as Windows-1252. If that is wrong: {_ADVICE}"
                    )
                    warnings.warn(message, stacklevel=2)
            block = block if decoder is None else _recoded(decoder, block)
            yield block.removeprefix(codecs.BOM_UTF8) if is_first else block
            is_first = False
        if decoder is not None:
            yield decoder.decode(b"", True).encode()
    except UnicodeError as error:
        place = getattr(error, "start", 0)
        near = getattr(error, "object", b"")[max(place - 20, 0) : place + 10]
        raise ValueError(f"it is not {encoding} text at {near!r}. {_ADVICE}") from error


def line_blocks(source: Source, max_line: int, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, joined by line feeds and without the last, each after its first line's number.

    `source` may also be a file that is open as text. A line may have `max_line` characters.
    """
    number, waiting = 1, 0
    unfinished: list[str] = []
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with ExitStack() as stack:
        if hasattr(source, "read") and isinstance(source.read(0), str):
            texts = _blocks(source)
        else:
            stream = stack.enter_context(open_bytes(source))
            texts = (block.decode() for block in utf8_blocks(stream, source_name(source), encoding))
        for text in texts:
            lines, newline, rest = newlines.decode(text).rpartition("\n")
            if newline:
                yield number, "".join([*unfinished, lines])
                number += lines.count("\n") + 1
                unfinished, waiting = [], 0
            unfinished.append(rest)
            waiting += len(rest)
            if waiting > max_line:
                raise ValueError(f"line {number} is past the limit of {max_line:,} characters.")
    if waiting:
        yield number, "".join(unfinished)
