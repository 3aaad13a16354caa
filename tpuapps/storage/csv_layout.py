"""Find the table in a CSV file: its separator, its header and what stands around it."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

MAX_COLUMNS = 100_000
SAMPLE_BYTES = 1 << 18
FENCE = b"```"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 50
_BLOCK_BYTES = 1 << 20
_SEPARATORS = (",", ";", "\t", "|")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. \xa0\u202f]*,\d+([eE][-+]?\d+)?")
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_LEADING_ZERO = re.compile(r"0\d+")
_PLACING_OPTIONS = {"header", "skiprows", "comment"}
_ESCAPING_OPTIONS = {"escapechar", "quoting", "skip_blank_lines", "on_bad_lines"}


@dataclass(frozen=True)
class Fields:
    """How a line is made up."""

    separator: str
    quote: str
    count: int


@dataclass
class Layout:
    """The table is `content[start:end]`, to be read by pandas with `options`.

    Its header and first row take `opening_bytes`; that is 0 where later lines cannot be read after just
    these. `fields` is given where columns with leading zeros are to be text. A table that `is_fenced` ends at
    the file's last Markdown fence.
    """

    start: int = 0
    end: int | None = None
    is_fenced: bool = False
    opening_bytes: int = 0
    fields: Fields | None = None
    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Row:
    offset: int
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_text(self) -> bool:
        return not any(_is_value(cell) for cell in self.filled)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()) or _DATE.fullmatch(cell.strip()))


def find_layout(content: bytes, given: dict[str, Any], *, tidy: bool) -> Layout:
    """Detect what the caller's `given` options of `pandas.read_csv` leave open.

    With `tidy`, a number of `skiprows` is taken out of them, and moves the table's start instead.
    """
    layout = Layout()
    separator = given.get("sep", given.get("delimiter"))
    if tidy and type(given.get("skiprows")) is int:
        for _ in range(min(given.pop("skiprows"), len(content))):
            layout.start = content.find(b"\n", layout.start) + 1 or len(content)
    elif "skiprows" not in given:
        separator = _strip_wrapping(content, layout) or separator
    line_end = given.get("lineterminator") or "\n"
    _refuse_many_columns(content, layout.start, [separator] if separator else _SEPARATORS, line_end)
    if given.keys() & {"dialect", "delim_whitespace", "lineterminator"} or len(separator or "") > 1:
        return layout
    sample_start = layout.start
    sample = content[: layout.end][layout.start : layout.start + SAMPLE_BYTES]
    quote = given.get("quotechar", '"')
    separator = separator or _find_separator(sample, quote)
    if not given.keys() & {"sep", "delimiter"}:
        layout.options["sep"] = separator
    rows = _rows(sample, separator, quote)
    if not rows:
        return layout

    placed = given.keys() & _PLACING_OPTIONS or "names" in given
    if not placed:
        rows = rows[_header_position(rows) :]
        if _starts_with_preamble(sample, rows[0]):
            layout.start += rows[0].offset
    header, body = rows[0], rows[1:]
    if len(body) > 1 and not given.keys() & {*_PLACING_OPTIONS, *_ESCAPING_OPTIONS}:
        layout.opening_bytes = sample_start + body[1].offset - layout.start
    width = len(given["names"]) if given.get("names") is not None else len(header.cells)
    ends_in_separator = body and all(len(row.cells) == width + 1 and not row.cells[-1] for row in body)
    if ends_in_separator and not given.keys() & {"index_col", "usecols"}:
        layout.options.update(index_col=False, usecols=range(width))
    elif tidy and not given.keys() & _PLACING_OPTIONS:
        _refuse_wide_first_row(rows if "names" in given else body, width)
    if separator != "," and "decimal" not in given and _has_decimal_comma(body, separator):
        layout.options["decimal"] = ","
    if tidy:
        _add_tidy_options(layout, header, body, given, placed=bool(placed))
        if body and not given.keys() & {"dtype", "usecols", "skiprows"}:
            layout.fields = Fields(separator, quote, width)
            _keep_leading_zeros(layout, layout.fields, body, content, sample_start + body[-1].offset)
    return layout


def _refuse_many_columns(content: bytes, start: int, separators: Sequence[str], line_end: str) -> None:
    """pandas takes kilobytes for each column, however few bytes it has in the file."""
    end = content.find(line_end.encode(), start) + 1 or len(content)
    if max(content.count(separator.encode(), start, end) for separator in separators) >= MAX_COLUMNS:
        raise ValueError(f"the first line has over {MAX_COLUMNS:,} fields. Save so wide a table as an array.")


def _starts_with_preamble(sample: bytes, header: _Row) -> bool:
    return bool(sample[: header.offset].strip())


def _strip_wrapping(content: bytes, layout: Layout) -> str | None:
    """Step over a Markdown code fence and Excel's `sep=;` line; give the separator that it names."""
    fence = re.match(rb"\s*```[^\n]*\n", content)
    if fence:
        layout.start, layout.is_fenced = fence.end(), True
        closing = content.rfind(FENCE)
        layout.end = closing if closing >= fence.end() else None
    hint = re.compile(rb'"?sep=([\x09\x20-\x7e])"?\r?\n').match(content, layout.start)
    if hint is None:
        return None
    layout.start = hint.end()
    return hint.group(1).decode()


def _rows(sample: bytes, separator: str, quote: str) -> list[_Row]:
    """The first rows that hold anything, each with its place in `sample`."""
    lines = sample.splitlines(keepends=True)
    if len(sample) == SAMPLE_BYTES and len(lines) > 1:
        lines.pop()
    text = (line.decode(errors="replace") for line in lines)
    reader = csv.reader(text, delimiter=separator, quotechar=quote, skipinitialspace=separator != " ")
    rows = []
    offset = line = 0
    try:
        for cells in islice(reader, _SAMPLE_ROWS):
            row = _Row(offset, line + 1, cells)
            if row.filled:
                rows.append(row)
            offset += sum(map(len, lines[line : reader.line_num]))
            line = reader.line_num
    except csv.Error:
        # A field longer than the csv module's limit ends the sample; pandas has no such limit.
        return rows
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it. Titles are narrow, so ties go wide."""
    counts = Counter(len(row.cells) for row in rows if not row.cells[0].startswith("#"))
    if len(rows[-1].cells) > 1 and len(counts) > 1:
        counts.pop(1, None)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(len(rows[0].cells), 0))


def _find_separator(sample: bytes, quote: str) -> str:
    scores = {}
    for separator in _SEPARATORS:
        rows = _rows(sample, separator, quote)
        if not rows:
            continue
        width, count = _usual_width(rows)
        header = rows[_header_position(rows)]
        below = [row for row in rows if row.line >= header.line]
        whole = sum(len(row.cells) > 1 for row in below) >= 0.8 * len(below)
        # Under a header that has no such separator, `a|b` is one value and not two.
        splits_values = len(rows[0].cells) == 1 and header is not rows[0] and separator != ","
        if width < 2 or len(header.cells) < 2 or not whole:
            continue
        if splits_values and header.line == 2 and all(row.is_text for row in below):
            continue
        scores[separator] = (round(count / len(rows), 1), header.is_text, width)
    if not scores:
        return ","
    best = max(scores.values())
    winners = [separator for separator, score in scores.items() if score == best]
    if len(winners) > 1 and "," not in winners:
        raise ValueError(f"the separator is ambiguous: {winners} split every line evenly. Give it (sep).")
    # `1,5;2,5` splits as evenly at its commas, but commas stand inside values far more often.
    return winners[-1] if not best[1] else winners[0]


def _header_position(rows: list[_Row]) -> int:
    """The first row that is not a title, a comment or a row of group names."""
    width, _ = _usual_width(rows)
    for position, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not _is_title(row, rows[position + 1 :], width):
            return position
    return 0


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    if not below:
        return False
    if row.cells[0].startswith("#"):
        # Where every row starts with #, as order numbers may, they are the table.
        is_marked = [later.cells[0].startswith("#") for later in below]
        if len(row.cells) != width or (is_marked[0] and not all(is_marked)):
            return True
    if len(row.filled) >= width:
        return False
    for position, later in enumerate(below[:_MAX_TITLE_ROWS]):
        if len(later.filled) <= len(row.filled) or len(later.cells) < width - 1:
            continue
        if len(later.filled) < width - 1 and not later.is_text:
            return False
        if len(later.filled) <= width / 2:
            continue
        names_columns = later.is_text and len(set(later.filled)) == len(later.filled)
        if len(row.cells) < width - 1 or (len(row.cells) == 1 and later.line > row.line + 1):
            return names_columns or len(row.filled) == 1
        # A full-width row with gaps may be a header with unnamed columns above a row of text.
        typed_body = any(not data.is_text for data in below[position + 1 :])
        lone_title = len(row.filled) == 1 and bool(row.cells[0].strip()) and len(later.filled) > 1
        return names_columns and (lone_title or (typed_body and len(row.filled) <= width / 2))
    return False


def _refuse_wide_first_row(body: list[_Row], width: int) -> None:
    """pandas would take the surplus fields as an index and shift every column."""
    if body and len(body[0].cells) > width:
        raise ValueError(
            f"line {body[0].line} has {len(body[0].cells)} fields but {width} columns are named. "
            "Name every column (names), or give the separator (sep)."
        )


def _has_decimal_comma(body: list[_Row], separator: str) -> bool:
    cells = [cell for row in body for cell in row.filled]
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    points = [cell for cell in cells if re.fullmatch(r"[-+]?\d*\.(\d{1,2}|\d{4,})", cell)]
    if not commas or points:
        return False
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    return separator == ";" or not all(_GROUPED_BY_COMMAS.fullmatch(cell) for cell in commas)


def _add_tidy_options(
    layout: Layout, header: _Row, body: list[_Row], given: dict[str, Any], *, placed: bool
) -> None:
    layout.options["skipinitialspace"] = True
    if not placed and _is_data(header, body):
        layout.options.update(header=None, names=[f"column{index}" for index in range(len(header.cells))])
        layout.notes.append(
            f"line {header.line} holds values, not names, so the columns are called column0, column1, ...; "
            "give their names, or the header's line, if that is wrong."
        )


def _keep_leading_zeros(layout: Layout, fields: Fields, rows: list[_Row], content: bytes, start: int) -> None:
    """Codes such as 00420 are text: as numbers they would lose their zeros."""
    padded = {
        position for row in rows for position, cell in enumerate(row.cells) if _LEADING_ZERO.fullmatch(cell)
    }
    while start < len(content):
        stop = content.find(b"\n", start + _BLOCK_BYTES) + 1 or len(content)
        padded |= padded_columns(content[start:stop], fields)
        start = stop
    if padded:
        layout.options["dtype"] = dict.fromkeys(padded, "string")


def padded_columns(lines: bytes, fields: Fields) -> set[int]:
    """The positions of the fields that are digits with a leading zero, in lines that hold a whole row."""
    text = np.frombuffer(b"\n" + lines + b"\n", np.uint8)
    separator, quote = fields.separator.encode()[-1], fields.quote.encode()[-1]
    is_digit = text - np.uint8(ord("0")) < 10
    is_edge = np.zeros(256, bool)
    is_edge[[separator, quote, *b"\r\n"]] = True
    zeros = np.flatnonzero((text[1:-1] == ord("0")) & is_digit[2:] & ~is_digit[:-2]) + 1
    zeros = zeros[is_edge[text[zeros - 1]]]
    if len(zeros) == 0:
        return set()
    others = np.flatnonzero(~is_digit)
    zeros = zeros[is_edge[text[others[np.searchsorted(others, zeros)]]]]
    marks = text[others]
    is_break = (marks == ord("\n")) | (marks == ord("\r"))
    line = np.cumsum(is_break) - 1
    quotes = np.cumsum(marks == quote)
    is_quoted = (quotes - quotes[is_break][line]) % 2 == 1
    separators = np.cumsum((marks == separator) & ~is_quoted)
    before_line = separators[is_break]
    opener = np.searchsorted(others, zeros - 1)
    # Some programs end every line with a separator.
    surplus = np.diff(before_line)[line[opener]] - (fields.count - 1)
    is_whole = (surplus == 0) | (surplus == 1)
    opener = opener[is_whole & (is_quoted[opener] == (marks[opener] == quote))]
    positions = np.unique(separators[opener] - before_line[line[opener]])
    return set(positions[positions < fields.count].tolist())


def _is_data(first: _Row, body: list[_Row]) -> bool:
    """Whether every column of numbers starts with a number, other than years or positions as names."""
    values = [cell for cell in first.filled if _is_value(cell)]
    if not values or not body:
        return False
    if all(cell.isdecimal() for cell in values) and len(values) > 1:
        numbers = [int(cell) for cell in values]
        years = all(1800 <= number <= 2200 for number in numbers) and len(set(numbers)) == len(numbers)
        if years or (len(numbers) > 2 and numbers == list(range(len(numbers)))):
            return False
    for position, name in enumerate(first.cells):
        column = [row.cells[position] for row in body if position < len(row.cells) and row.cells[position]]
        is_label = name.strip() not in ("", "NA", "\\N") and not _is_value(name)
        if is_label and column and all(map(_is_value, column)):
            return False
    return True
