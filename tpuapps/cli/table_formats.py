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
        yield from zip(*map(_values, columns), strict=True)


def _values(column: pd.Series) -> Any:
    if isinstance(column.dtype, pd.ArrowDtype):  # pandas would make floats of nested integers
        return pa.array(column.array).to_pylist()
    return np.where(column.isna(), None, column.astype(object))


def _as_text(value: Any) -> str:
    """Bytes are written as DuckDB writes them."""
    if isinstance(value, bytes):
        return re.sub(rb"[^ -\[\]-~]", lambda one: b"\\x%02X" % ord(one[0]), value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return _as_json(value) if isinstance(value, dict | list) else str(value)


def _with_texts(table: pd.DataFrame) -> pd.DataFrame:
    """pandas would print decimals as 0E-8, and only the ends of a long list."""
    texts = {
        name: pd.Series([None if one is None else _as_text(one) for one in _values(column)], dtype=object)
        for name, column in table.items()
        if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "OS"
    }
    return pd.DataFrame({**table, **texts}, copy=False)


def _delimited(sep: str, table: pd.DataFrame, file: IO[str]) -> None:
    table = _with_texts(table)
    # Before Python 3.13, the csv module leaves a value unquoted whose only line break is a carriage return.
    texts = (column.dropna() for _, column in table.items() if column.dtype.kind in "OU")
    has_returns = any(column.astype(str).str.contains("\r", regex=False).any() for column in texts)
    quoting = csv.QUOTE_NONNUMERIC if has_returns else csv.QUOTE_MINIMAL
    table.to_csv(file, index=False, sep=sep, lineterminator="\n", quoting=quoting)


def _aligned(table: pd.DataFrame, file: IO[str]) -> None:
    print(_with_texts(table).to_string(index=False) if len(table) else "  ".join(table.columns), file=file)


_encode = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode


def _as_json(value: Any) -> str:
    """pandas would cut floats at 15 digits and times at milliseconds."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float | Decimal):
        return _as_text(value) if math.isfinite(value) else "null"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(str(key))}:{_as_json(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return _encode(value.isoformat() if hasattr(value, "isoformat") else value)


def _json_lines(table: pd.DataFrame, file: IO[str]) -> None:
    file.writelines(_as_json(dict(zip(table.columns, row, strict=True))) + "\n" for row in _rows(table))


def _in_arrow(table: pd.DataFrame) -> pa.Table:
    """pandas cannot read back its own notes on most of Arrow's dtypes."""
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    notes = arrow.schema.pandas_metadata
    for column in notes["columns"]:
        if column["numpy_type"].endswith("[pyarrow]") and not column["numpy_type"].split("[")[0].isalnum():
            column["numpy_type"] = "object"
    return arrow.replace_schema_metadata({"pandas": json.dumps(notes)})


def _parquet(table: pd.DataFrame, file: IO[bytes]) -> None:
    require("pyarrow.parquet").write_table(_in_arrow(table), file, write_page_checksum=True)


def _arrow(table: pd.DataFrame, file: IO[bytes]) -> None:
    arrow = _in_arrow(table)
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
    text = _as_text(value)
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
