"""Find the table in a CSV file: its separator, its header and what stands above it."""

from __future__ import annotations

import csv
import itertools
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from tpuapps.storage.csv.values import PLACEHOLDERS, is_number
from tpuapps.storage.options import Options

MAX_COLUMNS = 100_000
_SAMPLE_BYTES = 1 << 18
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 50
_SEPARATORS = (",", ";", "\t", "|")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. \xa0\u202f]*,\d+([eE][-+]?\d+)?")
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


@dataclass
class Layout:
    """The header begins at byte `top` of the text, and the rows at byte `start`.

    A column without a name has "" among the `names`. Where a file `is_padded`, the spaces around its
    separators are no part of the values. Where it `quotes_all`, `""` is an empty field and not an empty text.
    """

    sep: str
    quote: str
    escape: str
    top: int = 0
    start: int = 0
    names: list[str] = field(default_factory=list)
    is_padded: bool = False
    quotes_all: bool = False
    ends_in_separator: bool = False
    has_decimal_comma: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Row:
    offset: int
    line: int
    cells: list[str]
    text: bytes

    @property
    def is_quoted(self) -> bool:
        return self.text.startswith(b'"') and self.text.rstrip().endswith(b'"')

    @cached_property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_text(self) -> bool:
        return not any(_is_value(cell) for cell in self.filled)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()) or _DATE.fullmatch(cell.strip()))


def _column(rows: list[_Row], position: int) -> list[str]:
    cells = (row.cells[position].strip() for row in rows if position < len(row.cells))
    return [cell for cell in cells if cell not in PLACEHOLDERS]


def _has_values(rows: list[_Row]) -> bool:
    """Whether a column holds only numbers or dates. One row shows that only if most of it does."""
    if len(rows) < 2:
        return any(sum(map(_is_value, row.filled)) >= len(row.filled) / 2 for row in rows)
    columns = (_column(rows, position) for position in range(len(rows[0].cells)))
    return any(column and all(map(_is_value, column)) for column in columns)


def find_layout(text: bytes, options: Options, *, like_pandas: bool = False) -> Layout:
    """Decide from the start of a file what `options` leave open. `like_pandas` stops at the header."""
    if len(re.findall(rb"[\x01-\x08\x0e-\x1a]", text[:4096])) > max(min(len(text), 4096) / 32, 8):
        raise ValueError("this is neither text nor Parquet.")
    layout = Layout(options.sep or "", '"' if options.quote is None else options.quote, options.escape or "")
    # A Markdown fence, and the line in which Excel names the separator.
    wrapping = re.match(rb'(\s*```.*\n)?(?:"?sep=([\t -~])"?\r?\n)?', text)
    assert wrapping is not None
    skipped = (
        b"".join(text.splitlines(keepends=True)[: options.header - 1]) if options.header else wrapping[0]
    )
    sample = text[len(skipped) :]
    first_line = re.split(rb"[\r\n]", sample, maxsplit=1)[0]
    if max(first_line.count(one.encode()) for one in [layout.sep or ",", *_SEPARATORS]) >= MAX_COLUMNS:
        raise ValueError(f"the first line has over {MAX_COLUMNS:,} fields. Save so wide a table as an array.")
    layout.sep = layout.sep or (wrapping[2] or b"").decode() or _find_separator(sample, layout)
    if not (rows := _rows(sample, layout, len(skipped.splitlines()))):
        if like_pandas and sample.strip():
            return layout
        raise ValueError(f"it has no line {options.header}." if options.header else "the file is empty.")
    if options.header is None and options.names is None:
        position = _header_position(rows)
        above, rows = rows[position - 1] if position else None, rows[position:]
        if above and above.line + 1 == rows[0].line and len(above.cells) == len(rows[0].cells):
            layout.notes.append(
                f"line {above.line} is taken for a title. If it is the header, say so (header)."
            )
    header, body = rows[0], rows[1:]
    layout.top = len(skipped) + header.offset
    width = len(options.names or header.cells)
    layout.ends_in_separator = bool(body) and all(row.cells[width:] == [""] for row in body)
    layout.has_decimal_comma = layout.sep != "," and _has_decimal_comma(body, layout.sep)
    if not like_pandas:
        last = _name_columns(layout, rows, options)
        layout.start = len(skipped) + last.offset + len(last.text) if last else layout.top
    return layout


def _name_columns(layout: Layout, rows: list[_Row], options: Options) -> _Row | None:
    """Gives the last row that is not data."""
    header, body, sep = rows[0], rows[1:], layout.sep.encode()
    layout.quotes_all = header.is_quoted or len(header.cells) == 1
    bare = [re.sub(rb'"[^"]*"', b'"', row.text) for row in rows[:2]]
    spaced = [sep + b" " in one and not re.search(re.escape(sep) + rb'[^ "\r\n]', one) for one in bare]
    layout.is_padded = all(spaced) or (spaced[-1] and sep + b' "' in bare[-1])
    layout.is_padded |= len(rows) > 1 and all(row.text.rstrip(b"\r\n").endswith(b" ") for row in rows)
    names = [unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip() for cell in header.cells]
    has_header = bool(options.header) or (options.header is None and options.names is None)
    if has_header and not options.header and _is_data(header, body):
        has_header = False
        layout.notes.append(
            f"line {header.line} holds values, not names, so the columns are called column0, column1, ...; "
            "give their names (names), or the header's line (header), if that is wrong."
        )
    elif has_header and not options.header and body and names[0]:
        is_short = 2 * len(header.filled) <= len(body[0].filled) == len(names) and body[0].is_text
        if is_short or names == list(map(str, range(len(names)))):
            layout.notes.append(f"line {header.line} is taken for the header. If it is not, say so (header).")
    if not has_header:
        names = [f"column{position}" if cell else "" for position, cell in enumerate(names)]
        layout.quotes_all = layout.quotes_all or not any(b'""' in row.text for row in rows)
    layout.names = list(options.names or names)
    labels = {row.cells[0] for row in body if len(row.cells) == len(names) + 1}
    may_be_short = has_header and not options.names and (len(names) > 1 or header.is_quoted)
    if layout.ends_in_separator:
        layout.names.append("")
    elif may_be_short and len(labels) == len(body) > 0:
        layout.names.insert(0, "column0")
        layout.notes.append("the header is one name short, so column0 holds row names, as R writes them.")
    if has_header and body and options.units == "drop":
        return body[0]
    if has_header and len(body) > 2 and options.units is None and options.text is None:
        _refuse_units(layout.names, body, {*PLACEHOLDERS, *(options.na_values or ())})
    return header if has_header else None


def _refuse_units(names: list[str], body: list[_Row], nulls: set[str]) -> None:
    """A second header row would turn every column of numbers into text."""
    if any(_is_value(cell) or is_number(cell) for cell in body[0].filled):
        return
    for position, (name, label) in enumerate(zip(names, body[0].cells, strict=False)):
        below = set(_column(body[1:], position)) - nulls
        if label.strip() not in nulls and below and all(map(is_number, below)):
            raise ValueError(
                f"line {body[0].line} has {label!r} above the numbers of column {name!r}, so it may be a row "
                'of units or a second header. Give units="drop" or units="keep" (--units).'
            )


def _rows(sample: bytes, dialect: Layout, lines_above: int = 0) -> list[_Row]:
    """The first rows that hold anything, each with its place in `sample`."""
    end = sample.find(b"\n", _SAMPLE_BYTES)
    lines = sample[: None if end < 0 else end + 1].splitlines(keepends=True)
    # The csv module splits only at one character. A field past its limit of length ends the sample.
    sep = dialect.sep if len(dialect.sep) == 1 else "\x1f"
    texts = (line.decode(errors="replace") for line in lines)
    reader = csv.reader(
        texts if sep == dialect.sep else (re.sub(dialect.sep, sep, text.strip(" \r\n")) for text in texts),
        delimiter=sep,
        quotechar=dialect.quote or None,
        escapechar=dialect.escape or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=sep != " ",
    )
    rows: list[_Row] = []
    offset = line = 0
    with suppress(csv.Error):
        for cells in reader:
            row = _Row(offset, lines_above + line + 1, cells, b"".join(lines[line : reader.line_num]))
            offset, line = offset + len(row.text), reader.line_num
            if row.filled:
                rows.append(row)
            if len(rows) == _SAMPLE_ROWS or (offset > _SAMPLE_BYTES // 2 and len(rows) > 2):
                break
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it. Titles are narrow, so ties go wide."""
    counts = Counter(len(row.cells) for row in rows if not row.cells[0].startswith("#"))
    if len(rows[-1].cells) > 1 and len(counts) > 1:
        counts.pop(1, None)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(len(rows[0].cells), 0))


def _find_separator(sample: bytes, dialect: Layout) -> str:
    if re.match(rb'"[^"\n]*"( "[^"\n]*")+\r?\n', sample):
        return " "  # R's write.table
    splits = {one: _rows(sample, replace(dialect, sep=one)) for one in _SEPARATORS if one.encode() in sample}
    scores, even = {}, []
    for separator, rows in splits.items():
        if not rows:
            continue
        if all(1 < len(row.cells) == len(rows[0].cells) and ',"' not in "\n".join(row.cells) for row in rows):
            even.append(separator)
        width, count = _usual_width(rows)
        header = rows[_header_position(rows)]
        below = [row for row in rows if row.line >= header.line]
        whole = sum(len(row.cells) > 1 for row in below) >= 0.8 * len(below)
        # Under a header that has no such separator, `a|b` is one value and not two.
        splits_values = len(rows[0].cells) == 1 and header is not rows[0] and separator != ","
        if width < 2 or (len(header.cells) < 2 and not header.is_quoted) or not whole:
            continue
        if splits_values and header.line == 2 and not _has_values(below[1:]):
            continue
        scores[separator] = (round(count / len(rows), 1), header.is_text, width)
    # Commas stand inside values far more often than the others do: `1,5;2,5`, but also `1,a|b`.
    if len(even) > 1 and (even != [",", "|"] or not re.search(rb",\S", sample)):
        scores = {one: scores[one] for one in even if one != "," and one in scores}
    elif even in (["\t"], [",", "|"]):
        scores = dict.fromkeys(even, (1, True, 0))
    best = max(scores.values(), default=(0, True, 0))
    winners = [separator for separator, score in scores.items() if score == best] or [","]
    if len(winners) > 1 and (winners == even or "," not in winners):
        raise ValueError(f"the separator is ambiguous: {winners} split every line evenly. Give it (sep).")
    return winners[0 if best[1] else -1]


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
        # Order numbers and colours begin so too. Comments have a space, or the wrong number of fields.
        marked = list(itertools.takewhile(lambda later: later.cells[0].startswith("#"), below))
        is_comment = row.cells[0].startswith(("# ", "##")) and 0 < len(marked) < len(below)
        if is_comment or any(len(one.cells) != width for one in [row, *marked]):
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
        is_indexed = not row.cells[0] and row.cells[-1]  # as pandas writes an index
        typed_body = not is_indexed and _has_values(below[position + 1 :])
        lone_title = len(row.filled) == 1 and bool(row.cells[0].strip()) and len(later.filled) > 1
        is_set_apart = lone_title and later.line > row.line + position + 1
        return names_columns and (is_set_apart or (typed_body and len(row.filled) <= width / 2))
    return False


def _has_decimal_comma(body: list[_Row], separator: str) -> bool:
    cells = [cell for row in body for cell in row.filled]
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    points = [cell for cell in cells if re.fullmatch(r"[-+]?\d*\.(\d{1,2}|\d{4,})", cell)]
    if not commas or points:
        return False
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    return separator == ";" or not all(_GROUPED_BY_COMMAS.fullmatch(cell) for cell in commas)


def _is_data(first: _Row, body: list[_Row]) -> bool:
    """Whether every column of values starts with one of its own kind. Years and positions may be names."""

    def is_year(cell: str) -> bool:
        return len(cell) == 4 and cell.isdecimal() and 1800 <= int(cell) <= 2200

    values = [cell for cell in first.filled if _is_value(cell)]
    is_numbered = values == list(map(str, range(len(values)))) and len(values) + (not first.cells[0]) > 2
    if not values or is_numbered:
        return False
    has_years = len(set(values)) == len(values) > 1 and all(map(is_year, values))
    for position, name in enumerate(map(str.strip, first.cells)):
        column = [] if name in PLACEHOLDERS else _column(body, position)
        if column and is_year(name) and not any(map(_is_value, column)):
            return False
        if column and all(map(_is_value, column)):
            is_heading = (
                _DATE.fullmatch(name) and not any(map(_DATE.fullmatch, column)) and not is_number(name)
            )
            if not _is_value(name) or is_heading or (has_years and not all(map(is_year, column))):
                return False
    return not has_years or _has_values(body)
