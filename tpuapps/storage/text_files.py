"""Open a text file whatever its compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from tpuapps.core.optional import require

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
