"""Read a grid from a NumPy, text or raw binary file."""

from __future__ import annotations

import codecs
import collections
import contextlib
import csv
import math
import os
import re
import tokenize
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps.outputs import COMPRESSIONS
from tpuapps.storage import text

MAX_BYTES = 1 << 31
MAX_LINE_LENGTH = 1 << 28  # `tofile` writes a whole grid on one line
MAX_EMPTY_LINES = 1 << 20
_HEADING_LINES = 8
# Spreadsheets write errors such as #DIV/0!, which must not pass for a comment or a heading.
_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"
_VALUE = re.compile(rf"[-+]?(\.?\d|(nan?|n/a|null|inf|infinity)$)|{_ERROR}", re.IGNORECASE)
_COMMENT = re.compile(rf"((?!{_ERROR})#|//|^\s*%|^\s*```|^\s*\"?sep=).*")
_SPELLINGS = str.maketrans({"'": None, "\u2212": "-", "\xa0": " ", "\u200b": None, "\x1a": None})
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[-+]?\d)")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_QUOTED = re.compile(r'"[^"]*"')
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TOO_MANY_VALUES = "its values take more than 2 GiB. Save the grid as .npy, and map that."
_PLAIN_NUMBERS = "Save the numbers with a decimal point and no grouping."

Line = tuple[int, str]
Row = tuple[int, list[str]]


def read_grid(
    path: str | os.PathLike[str],
    *,
    shape: Sequence[int] | None = None,
    raw: Any = None,
    encoding: str | None = None,
) -> np.ndarray:
    """Read a grid from a ``.npy`` or text file, compressed or not.

    A text file has a row a line, split by spaces, tabs, commas or semicolons; comments and a heading are
    skipped. With one value a line, as in Rodinia's files, it is a line of points unless ``shape`` says
    otherwise. ``raw`` names the dtype of a binary file that has no header, such as ``"<f4"``, and
    ``encoding`` that of text which is not UTF-8, UTF-16 or Windows-1252.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "grid.csv")
    ...     _ = path.write_text("1,2\\n3,4.5\\n")
    ...     read_grid(path)
    array([[1. , 2. ],
           [3. , 4.5]])
    """
    try:
        raw_dtype = None if raw is None else np.dtype(raw)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"physics.read_grid: raw must name a dtype, such as '<f4', not {raw!r}.") from None
    try:
        grid = _read(os.path.expanduser(path), raw_dtype, encoding)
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
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read a grid from {os.fspath(path)}: {error}") from None


def _read(path: str, raw: np.dtype | None, encoding: str | None) -> np.ndarray:
    if os.path.isfile(path):
        # A few megabytes can unpack to gigabytes, so the size is found first, without keeping anything.
        collections.deque(_content(path, raw), maxlen=0)
    with contextlib.closing(_content(path, raw)) as blocks:
        stream = text.joined(blocks)
        start = stream.peek()
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            grid = _parse_npy(stream)
            collections.deque(blocks, maxlen=0)  # a compressed file's checksum is at its end
            return grid
        if raw is not None:
            return np.frombuffer(stream.read(), raw).copy()
        if b"\0" in start and not (encoding or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))):
            raise ValueError("it is binary but not .npy. For raw values, give their type (raw) and shape.")
        runs = text.line_blocks(
            text.joined(text.utf8_blocks(stream, path, encoding)), MAX_LINE_LENGTH, "utf-8"
        )
        return _parse_text((number, lines.splitlines() or [""]) for number, lines in runs)


def _content(path: str, raw: np.dtype | None) -> Generator[bytes, None, None]:
    """Raw values may start with any bytes, so only their file's name shows that they are compressed."""
    is_plain = raw is not None and not path.lower().endswith(COMPRESSIONS)
    with open(path, "rb") if is_plain else text.open_bytes(path) as stream:
        size = lines = 0
        is_text = raw is None and not stream.peek().startswith(np.lib.format.MAGIC_PREFIX)
        while block := stream.read(text.BLOCK_BYTES):
            size, lines = size + len(block), lines + (is_text and block.count(b"\n"))
            if size > MAX_BYTES:
                raise ValueError(
                    "it holds more than 2 GiB. Open it with numpy.load(path, mmap_mode='r') instead."
                )
            if 8 * lines > MAX_BYTES:
                raise ValueError(_TOO_MANY_VALUES)
            yield block


def _parse_npy(stream: Any) -> np.ndarray:
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except (MemoryError, OverflowError):
        raise ValueError("its header promises more values than it holds.") from None
    except (SyntaxError, TypeError, IndexError, RecursionError, tokenize.TokenError):
        raise ValueError("its .npy header is damaged.") from None


def _parse_text(blocks: Iterator[tuple[int, list[str]]]) -> np.ndarray:
    """Text comes a block at a time, since its cells as strings take many times the room of their values."""
    head: list[Line] = []
    for first_number, lines in blocks:
        _require_values(first_number, len(head))
        head += _with_values(lines, first_number)
        if len(head) >= _HEADING_LINES:
            break
    if not head:
        raise ValueError("it holds no numbers.")
    separator = _find_separator([line for _, line in head[len(head) // 2 :][:50]])
    rows, labels = _drop_heading([(number, _split(line, separator)) for number, line in head])
    first_row = rows[0][0], rows[0][1][labels:]
    marks: set[str] = set()  # the decimal marks seen so far
    parts = [_parse_rows(rows, labels, first_row, separator, marks)]
    height = len(parts[0])
    for first_number, lines in blocks:
        _require_values(first_number, height)
        part = None if labels else _parse_plain(lines, separator)
        if part is None or part.shape[1] != parts[0].shape[1]:
            rows = [(number, _split(line, separator)) for number, line in _with_values(lines, first_number)]
            part = _parse_rows(rows, labels, first_row, separator, marks)
        elif any("." in line for line in lines):
            marks.add(".")
        if len(marks) > 1:
            raise ValueError(f"it has both commas and points in its numbers. {_PLAIN_NUMBERS}")
        parts.append(part)
        height += len(part)
        if height * part.shape[1] * part.itemsize > MAX_BYTES:
            raise ValueError(_TOO_MANY_VALUES)
    grid = np.concatenate(parts)
    return grid.ravel() if 1 in grid.shape else grid


def _require_values(number: int, rows: int) -> None:
    """Lines without values cost time too. A few may stand between any two rows."""
    if number > MAX_EMPTY_LINES + 4 * rows:
        raise ValueError(f"over {MAX_EMPTY_LINES:,} of its lines hold no values. Is it the right file?")


def _with_values(lines: list[str], first_number: int) -> list[Line]:
    """The lines that hold more than a comment, with numbers spelled as Python reads them."""
    plain = _FORTRAN_EXPONENT.sub("e", "\n".join(lines).translate(_SPELLINGS))
    bare = (_COMMENT.sub("", line) for line in plain.split("\n"))
    return [(number, line) for number, line in enumerate(bare, first_number) if line.strip(' \t,;|"')]


def _parse_plain(lines: list[str], separator: str | None) -> np.ndarray | None:
    """The values of lines that hold nothing else, which NumPy reads far faster; otherwise ``None``."""
    try:
        return np.loadtxt(lines, delimiter=separator, comments=None, ndmin=2) if lines[0].strip() else None
    except ValueError:
        return None


def _parse_rows(
    rows: list[Row], labels: int, first_row: Row, separator: str | None, marks: set[str]
) -> np.ndarray:
    """The values of ``rows``, which start with so many ``labels`` and are then as wide as the first."""
    first_line, width = first_row[0], len(first_row[1])
    for number, cells in rows:
        if len(cells) - labels != width:
            raise ValueError(
                f"line {number} has {len(cells) - labels} values, but line {first_line} has {width}."
            )
    if not width:
        raise ValueError("it holds no numbers.")
    values = [cell for _, cells in rows for cell in cells[labels:]]
    letters = "".join(values)
    marks.update(mark for mark in ".," if mark in letters)
    if "," in letters:
        values = _without_decimal_commas(values, separator)
    try:
        return np.array(values, np.float64).reshape(len(rows), width)
    except ValueError:
        row, column = divmod(
            next(place for place, value in enumerate(values) if not _is_number(value)), width
        )
        number, cells = rows[row]
        cell = cells[labels + column][:40]
        raise ValueError(f"line {number}, column {column + 1}: {cell!r} is not a number.") from None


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


def _drop_heading(rows: list[Row]) -> tuple[list[Row], int]:
    """Rows without titles and column names, and whether each starts with a label, as pandas writes."""
    width = len(rows[-1][1])
    labelled = False
    start = 0
    for _, cells in rows:
        numeric = sum(bool(_VALUE.match(cell)) for cell in cells)
        names_positions = (
            len(cells) == width > 2 and cells[0] == "" and cells[1:] == [str(n) for n in range(width - 1)]
        )
        # A whole row of numbers beside a stray word is no title.
        is_row = numeric == width > len(cells) - numeric
        worded = not is_row and any(
            re.search(r"[^\W\d_]{2}", cell) and not _is_number(cell) for cell in cells
        )
        if not (names_positions or (worded and len(cells) != width) or numeric == 0):
            break
        labelled = len(cells) == width and cells[0] == ""
        start += 1
    rows = rows[start:]
    if not rows:
        raise ValueError("it holds no numbers.")
    if labelled:
        return rows, 1
    counts_columns = len(rows) > 1 and width > 2 and rows[0][1] == [str(n) for n in range(width)]
    if counts_columns and all("." in cell for cell in rows[1][1]):
        warnings.warn(f"Line {rows[0][0]} numbers the columns, so it is read as a heading.", stacklevel=5)
        return rows[1:], 0
    return rows, 0


def _without_decimal_commas(values: list[str], separator: str | None) -> list[str]:
    with_commas = [value for value in values if "," in value]
    ambiguous = separator != ";" and all(_THOUSANDS.fullmatch(value) for value in with_commas)
    if ambiguous or any("." in value for value in values):
        raise ValueError(
            f"the comma in {with_commas[0][:40]!r} could mark decimals or thousands. {_PLAIN_NUMBERS}"
        )
    return [value.replace(",", ".") for value in values]
