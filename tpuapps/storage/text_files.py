"""Open a text file whatever its compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from tpuapps.core.optional import require

MAX_LINE_BYTES = 1 << 24
# A file that is read whole may unpack to this much, or to this many times its size.
MAX_UNPACKED_BYTES = 1 << 28
MAX_EXPANSION = 100
_BLOCK_BYTES = 1 << 16  # each reading thread holds about five copies of one
_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: require("pyarrow").input_stream(file, compression="zstd"),
}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPREADSHEET_ADVICE = "this is a spreadsheet workbook. Save the sheet as CSV or Parquet."
ENCODING_ADVICE = "Give the encoding (encoding), for example cp1252, cp1251, shift_jis or gbk."


@contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Go by the first bytes, since downloads are often unpacked or packed without being renamed."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        start = file.peek(8)
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError(_SPREADSHEET_ADVICE)
        opener = _only_member if start.startswith(b"PK\x03\x04") else None
        opener = next((one for magic, one in _OPENERS.items() if re.match(magic, start)), opener)
        if opener is None:
            yield file
            return
        try:
            yield stack.enter_context(opener(file))
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"the compressed file is damaged or cut off ({error}). Copy it again."
            ) from error


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise ValueError(_SPREADSHEET_ADVICE)
    if len(names) != 1:
        raise ValueError(f"the archive holds {len(names)} files. Unpack it and name the one to read.")
    return archive.open(names[0])


def read_whole(path: Path) -> bytes:
    """A file's unpacked bytes, unless they are absurdly many for its size."""
    most = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size) if path.is_file() else math.inf
    content = io.BytesIO()
    with decompressed(path) as stream:
        for block in _within_line_limit(iter(lambda: stream.read(_BLOCK_BYTES), b"")):
            content.write(block)
            if content.tell() > most:
                raise ValueError(
                    f"it unpacks to over {MAX_EXPANSION} times its size and {MAX_UNPACKED_BYTES >> 20} MB. "
                    "Unpack it first, so that it can be read in parts."
                )
    return content.getvalue()


def _within_line_limit(blocks: Iterator[bytes]) -> Iterator[bytes]:
    unbroken = 0
    for block in blocks:
        unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
        if unbroken > MAX_LINE_BYTES:
            raise ValueError(f"a line is longer than {MAX_LINE_BYTES >> 20} MB, so this is not a table.")
        yield block


def line_blocks(stream: IO[bytes], encoding: str, errors: str, nbytes: int | None) -> Iterator[bytes]:
    """The next `nbytes` of a stream, or the rest, as blocks of whole lines of UTF-8 without NULs."""

    def raw_blocks() -> Iterator[bytes]:
        left = math.inf if nbytes is None else nbytes
        while block := stream.read(int(min(left, _BLOCK_BYTES))):
            left -= len(block)
            yield block

    unfinished: list[bytes] = []
    try:
        for text in codecs.iterdecode(_within_line_limit(raw_blocks()), encoding, errors):
            block = text.encode().replace(b"\0", b"")
            if end := block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1:
                yield b"".join([*unfinished, block[:end]])
                unfinished.clear()
            unfinished.append(block[end:])
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not {encoding} text throughout. {ENCODING_ADVICE}") from error
    yield b"".join(unfinished)


class BlockReader(io.RawIOBase):
    """A file that holds the blocks of a generator."""

    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def close(self) -> None:
        self._blocks.close()
        super().close()


def to_utf8(
    content: bytes, name: str, encoding: str | None, errors: str = "strict", *, is_whole: bool = True
) -> tuple[bytes, str]:
    """The text of a file or of its start as UTF-8, and the encoding that it had."""
    marked = encoding or _marked_encoding(content)
    encoding = marked or "utf-8"
    if encoding == "utf-8" and content.isascii():
        return content, encoding
    try:
        text = codecs.getincrementaldecoder(encoding)(errors).decode(content, is_whole)
    except LookupError as error:
        raise ValueError(f"{encoding!r} is not a known encoding.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        if marked or not _looks_western(content):
            raise ValueError(f"line {line} is not {encoding} text. {ENCODING_ADVICE}") from error
        warnings.warn(
            f"{name}: line {line} is not UTF-8, so the file is read as Windows-1252; "
            "give the encoding if that is wrong.",
            stacklevel=2,
        )
        text, encoding = content.decode("cp1252"), "cp1252"
    return text.removeprefix("\ufeff").encode(), "utf-8-sig" if text.startswith("\ufeff") else encoding


def _marked_encoding(content: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    sample = content[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(sample) / 4 or len(re.findall(rb"[\x01-\x08\x0e-\x1a]", sample)) > len(sample) / 32:
        raise ValueError("this is neither text nor Parquet.")
    return None


def _looks_western(content: bytes) -> bool:
    """Accented Latin letters stand alone among ASCII ones; other scripts make runs of high bytes."""
    if re.search(rb"[\x81\x8d\x8f\x90\x9d]", content):
        return False
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", content)]
    has_utf8 = re.search(rb"[\xc2-\xc5][\x80-\xbf]", content) is not None
    return not has_utf8 and sum(length for length in runs if length > 2) <= sum(runs) / 10
