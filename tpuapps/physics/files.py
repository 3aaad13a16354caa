"""Read a grid from a NumPy, text or raw binary file."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import math
import os
import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 1 << 31
# Spreadsheets write errors such as #DIV/0!, which must not pass for a comment or a heading.
_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"
_VALUE = re.compile(rf"[-+]?(\.?\d|(nan?|n/a|null|inf|infinity)$)|{_ERROR}", re.IGNORECASE)
_COMMENT = re.compile(rf"((?!{_ERROR})#|//|^\s*%|^\s*```|^\s*\"?sep=).*")
_SPELLINGS = str.maketrans({"'": None, "\u2212": "-", "\xa0": " ", "\u200b": None, "\x1a": None})
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[-+]?\d)")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_QUOTED = re.compile(r'"[^"]*"')
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]


def read_grid(
    path: str | os.PathLike[str], *, shape: Sequence[int] | None = None, raw: Any = None
) -> np.ndarray:
    """Read a grid from a ``.npy`` or text file, gzipped or not.

    A text file has a row a line, split by spaces, tabs, commas or semicolons; comments and a heading are
    skipped. With one value a line, as in Rodinia's files, it is a line of points unless ``shape`` says
    otherwise. ``raw`` names the dtype of a binary file that has no header, such as ``"<f4"``.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "grid.csv")
    ...     _ = path.write_text("1,2\\n3,4.5\\n")
    ...     read_grid(path)
    array([[1. , 2. ],
           [3. , 4.5]])
    """
    try:
        content = _read_bytes(Path(path), unzip=raw is None or os.fspath(path).endswith(".gz"))
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            grid = _parse_npy(content)
        elif raw is not None:
            grid = np.frombuffer(content, raw).copy()
        else:
            grid = _parse_text(_decode(content))
        if grid.dtype.kind not in "biufc":
            raise ValueError(f"it holds {grid.dtype} values, not numbers.")
        if shape is None:
            return grid
        if grid.size != math.prod(shape):
            raise ValueError(
                f"it holds {grid.size} values, but shape {tuple(shape)} needs {math.prod(shape)}."
            )
        if grid.ndim == len(shape) > 1 and grid.shape != tuple(shape):
            raise ValueError(f"it has shape {grid.shape}, not {tuple(shape)}.")
        return grid.reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise ValueError(f"Cannot read a grid from {os.fspath(path)}: {error}") from None


def _read_bytes(path: Path, unzip: bool) -> bytes:
    with path.open("rb") as file:
        zipped = unzip and file.peek(2)[:2] == b"\x1f\x8b"
        stream = gzip.GzipFile(fileobj=file) if zipped else file
        blocks = []
        size = os.fstat(file.fileno()).st_size
        read = 0
        while max(size, read) <= MAX_BYTES and (block := stream.read(1 << 24)):
            blocks.append(block)
            read += len(block)
    if max(size, read) > MAX_BYTES:
        raise ValueError("it holds more than 2 GiB. Open it with numpy.load(path, mmap_mode='r') instead.")
    return b"".join(blocks)


def _parse_npy(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except MemoryError:
        raise ValueError("its header promises more values than it holds.") from None


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if content.startswith(b"PK\x03\x04"):
        raise ValueError("it is a zip archive (.npz or .xlsx). Save the grid as .npy or as text.")
    if b"\0" in content:
        raise ValueError("it is binary but not .npy. For raw values, give their type (raw) and shape.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("latin-1")


def _parse_text(text: str) -> np.ndarray:
    text = _FORTRAN_EXPONENT.sub("e", text.translate(_SPELLINGS))
    numbered = ((number, _COMMENT.sub("", line)) for number, line in enumerate(text.splitlines(), 1))
    lines = [(number, line) for number, line in numbered if line.strip(' \t,;|"')]
    if not lines:
        raise ValueError("it holds no numbers.")
    separator = _find_separator([line for _, line in lines[len(lines) // 2 :][:50]])
    rows = _drop_heading([(number, _split(line, separator)) for number, line in lines])
    first_line, width = rows[0][0], len(rows[0][1])
    for number, cells in rows:
        if len(cells) != width:
            raise ValueError(f"line {number} has {len(cells)} values, but line {first_line} has {width}.")
    values = [cell for _, cells in rows for cell in cells]
    if any("," in value for value in values):
        values = _without_decimal_commas(values, separator)
    try:
        grid = np.array(values, np.float64).reshape(len(rows), width)
    except ValueError:
        position = next(position for position, value in enumerate(values) if not _is_number(value))
        number, cells = rows[position // width]
        column = position % width
        raise ValueError(f"line {number}, column {column + 1}: {cells[column]!r} is not a number.") from None
    return grid.ravel() if 1 in grid.shape else grid


def _find_separator(sample: list[str]) -> str | None:
    """The separator of some lines of values; ``None`` for runs of spaces."""
    for separator in ";|":
        if any(separator in line for line in sample):
            return separator
    if any('"' in line for line in sample):
        return "," if any("," in _QUOTED.sub("", line) for line in sample) else None
    words = [word for line in sample for word in line.split()]
    if not any("," in word for word in words):
        return "\t" if any("\t\t" in line.strip() for line in sample) else None
    # Commas that are in only some of the words, or between spaces, mark decimals.
    is_table = len(words) == len(sample) and all("," in word for word in words)
    return None if not is_table and all(_DECIMAL_COMMA.fullmatch(word) for word in words) else ","


def _split(line: str, separator: str | None) -> list[str]:
    line = line.rstrip(" \t,;|")
    if separator == "," and '"' in line:
        return [cell.strip() for cell in next(csv.reader([line], skipinitialspace=True))]
    return [cell.strip() for cell in line.replace('"', "").split(separator)]


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _drop_heading(rows: list[Row]) -> list[Row]:
    """Rows without titles, column names and the row labels that pandas writes."""
    width = len(rows[-1][1])
    labelled = False
    start = 0
    for _, cells in rows:
        numeric = sum(bool(_VALUE.match(cell)) for cell in cells)
        names_positions = width > 2 and cells[0] == "" and cells[1:] == [str(n) for n in range(width - 1)]
        worded = any(re.search(r"[^\W\d_]{2}", cell) and not _is_number(cell) for cell in cells)
        if not (names_positions or (worded and len(cells) != width) or numeric == 0):
            break
        labelled = len(cells) == width and cells[0] == ""
        start += 1
    rows = rows[start:]
    if not rows:
        raise ValueError("it holds no numbers.")
    if labelled:
        return [(number, cells[1:]) for number, cells in rows]
    counts_columns = len(rows) > 1 and width > 2 and rows[0][1] == [str(n) for n in range(width)]
    if counts_columns and all("." in cell for cell in rows[1][1]):
        warnings.warn(f"Line {rows[0][0]} numbers the columns, so it is read as a heading.", stacklevel=4)
        return rows[1:]
    return rows


def _without_decimal_commas(values: list[str], separator: str | None) -> list[str]:
    with_commas = [value for value in values if "," in value]
    ambiguous = separator != ";" and all(_THOUSANDS.fullmatch(value) for value in with_commas)
    if ambiguous or any("." in value for value in values):
        raise ValueError(
            f"the comma in {with_commas[0]!r} could mark decimals or thousands. "
            "Save the numbers with a decimal point and no grouping."
        )
    return [value.replace(",", ".") for value in values]
