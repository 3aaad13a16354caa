"""Write a query's result to an open file, in a way that keeps every value."""

from __future__ import annotations

import csv
import datetime
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.core.optional import require

_ROWS_AT_ONCE = 10_000
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LETTERS, _CELL_DIGITS = 1_048_575, 16_384, 32_767, 15


def _rows(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """As Python's values, with None for null."""
    for start in range(0, len(table), _ROWS_AT_ONCE):
        columns = (column.iloc[start : start + _ROWS_AT_ONCE] for _, column in table.items())
        yield from zip(*(np.where(one.isna(), None, one.astype(object)) for one in columns), strict=True)


def _delimited(sep: str, table: pd.DataFrame, file: IO[str]) -> None:
    # Before Python 3.13, the csv module leaves a value unquoted whose only line break is a carriage return.
    texts = (column.dropna() for _, column in table.items() if column.dtype.kind in "OU")
    has_returns = any(column.astype(str).str.contains("\r", regex=False).any() for column in texts)
    quoting = csv.QUOTE_NONNUMERIC if has_returns else csv.QUOTE_MINIMAL
    table.to_csv(file, index=False, sep=sep, lineterminator="\n", quoting=quoting)


def _aligned(table: pd.DataFrame, file: IO[str]) -> None:
    print(table.to_string(index=False) if len(table) else "  ".join(table.columns), file=file)


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def _as_json(value: Any) -> str:
    """pandas would cut floats at 15 digits and times at milliseconds."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(str(key))}:{_as_json(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return _encode(value.isoformat() if hasattr(value, "isoformat") else value)


def _json_lines(table: pd.DataFrame, file: IO[str]) -> None:
    file.writelines(_as_json(dict(zip(table.columns, row, strict=True))) + "\n" for row in _rows(table))


def _parquet(table: pd.DataFrame, file: IO[bytes]) -> None:
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    require("pyarrow.parquet").write_table(arrow, file, write_page_checksum=True)


def _arrow(table: pd.DataFrame, file: IO[bytes]) -> None:
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    with pa.ipc.new_file(file, arrow.schema) as writer:
        writer.write_table(arrow, 1 << 16)


def _as_cell(value: Any) -> tuple[Any, str | None]:
    """A value and its type in a sheet. What a sheet would round, shift or compute is written as text."""
    if value is None or isinstance(value, bool | np.bool_ | datetime.timedelta):
        return value, None
    if isinstance(value, datetime.date) and value.year >= 1900 and getattr(value, "tzinfo", None) is None:
        if not getattr(value, "microsecond", 0) % 1000 and not getattr(value, "nanosecond", 0):
            return value, None
    elif isinstance(value, float | np.floating) and math.isfinite(value):
        return str(value), "n"  # openpyxl would keep only 16 digits
    elif isinstance(value, int | np.integer | Decimal) and len(str(value).strip("-0.")) <= _CELL_DIGITS:
        return str(value), "n"
    text = _as_json(value) if isinstance(value, dict | list | np.ndarray) else str(value)
    text = re.sub(
        r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)", lambda one: f"_x{ord(one[0]):04X}_", text
    )
    if len(text) > _CELL_LETTERS:
        raise ValueError(f"a cell holds at most {_CELL_LETTERS:,} characters. Write CSV or Parquet instead.")
    return text, "s"


def _workbook(table: pd.DataFrame, file: IO[bytes]) -> None:
    if len(table) > _SHEET_ROWS or table.shape[1] > _SHEET_COLUMNS:
        raise ValueError(
            f"a sheet holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS:,} columns. Write CSV instead."
        )
    openpyxl = require("openpyxl", "Writing a workbook")
    rows = [list(map(_as_cell, row)) for row in [table.columns, *_rows(table)]]
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Result")
    for row in rows:
        cells = [openpyxl.cell.WriteOnlyCell(sheet, value) for value, _ in row]
        for cell, (_, kind) in zip(cells, row, strict=True):
            cell.data_type = kind or cell.data_type
        sheet.append(cells)
    book.save(content := io.BytesIO())  # a compressed stream cannot go back to finish an archive
    file.write(content.getbuffer())


WRITERS: dict[str, Callable[[pd.DataFrame, Any], None]] = {
    "csv": partial(_delimited, ","),
    "tsv": partial(_delimited, "\t"),
    "json": _json_lines,
    "table": _aligned,
    "parquet": _parquet,
    "arrow": _arrow,
    "xlsx": _workbook,
}
BINARY_FORMATS = ("parquet", "arrow", "xlsx")
