"""Read a CSV or Parquet file into a DataFrame, whatever its compression, encoding and layout."""

from __future__ import annotations

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from tpuapps.core.optional import require
from tpuapps.runtime import host_memory
from tpuapps.storage.csv_layout import SAMPLE_BYTES, Layout, find_layout
from tpuapps.storage.csv_values import tidy_table
from tpuapps.storage.parquet_schemas import schema_options
from tpuapps.storage.text_files import read_whole, to_utf8

_DECODING_OPTIONS = ("compression", "encoding", "encoding_errors")


def read_table(path: str | os.PathLike[str], *, tidy: bool = False, **options: Any) -> pd.DataFrame:
    """Read a CSV file, a Parquet file or a folder of Parquet files.

    `options` are those of `pandas.read_csv` or `pandas.read_parquet`, and a clean file gets pandas'
    dtypes and nulls. The encoding, the separator and the header's line are detected unless given.
    `tidy=True` also reads values as a spreadsheet shows them: see `csv_values.tidy_table`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "prices.csv")
    ...     _ = path.write_text("Price list\\n\\nitem;price\\ntea;2,5\\n")
    ...     read_table(path).to_dict("list")
    {'item': ['tea'], 'price': [2.5]}
    """
    file = Path(path).expanduser()
    with reading(file):
        if is_parquet(file):
            return _read_parquet(file, tidy, options)
        content, layout, _ = examine_csv(read_whole(file), file, options, tidy=tidy)
        body = io.BytesIO(content[: layout.end])
        body.seek(layout.start)
        with parsing(content.count(b"\n", 0, layout.start)):
            table = pd.read_csv(body, **layout.options)
        if tidy:
            table, notes = tidy_table(table, layout.options.get("decimal"), options.get("dayfirst"))
            warn(file, notes)
        return table


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Name the file in errors."""
    if not file.exists():
        raise FileNotFoundError(f"cannot read {file}: there is no such file.")
    try:
        yield
    except (ValueError, OSError) as error:
        # Arrow reports a damaged page as an OSError that has no error number.
        if isinstance(error, OSError) and (error.errno is not None or type(error) is not OSError):
            raise
        raise ValueError(f"cannot read {file}: {str(error).strip()}") from error


def warn(file: Path, notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(f"{file}: {note}", stacklevel=2)


def is_parquet(file: Path) -> bool:
    if file.is_dir() or file.suffix.lower() in (".parquet", ".pq"):
        return True
    if not file.is_file():
        return False  # a pipe can be read only once
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def _read_parquet(file: Path, tidy: bool, options: dict[str, Any]) -> pd.DataFrame:
    arrow = require("pyarrow")
    if file.is_file() and "filters" not in options:
        _refuse_oversized(require("pyarrow.parquet").read_metadata(file), options.get("columns"))
    if tidy:
        # Integers beside nulls would otherwise pass through float64 and lose their last digits.
        options = {"dtype_backend": "numpy_nullable"}
    if file.is_dir() and "schema" not in options:
        options = {**options, **schema_options(file.resolve(), options)}
    try:
        table = pd.read_parquet(file.resolve(), **options)
    except arrow.ArrowNotImplementedError as error:
        raise ValueError(f"{error}. Save all its parts with one schema.") from error
    if table.columns.empty and file.is_dir():
        raise ValueError("the folder holds no Parquet files.")
    return with_index_as_columns(table) if tidy else table


def _refuse_oversized(metadata: Any, columns: Any) -> None:
    """A small file can declare any number of rows. Each value takes at least a byte."""
    values = metadata.num_rows * (metadata.num_columns if columns is None else len(columns))
    if values > host_memory():
        raise ValueError(
            f"its {metadata.num_rows:,} rows do not fit in memory. Give no options, to read it in parts."
        )


def with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """A named index holds data; an unnamed one only numbers the rows."""
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(levels) if levels else table


def examine_csv(
    content: bytes, file: Path, options: dict[str, Any], *, tidy: bool, is_whole: bool = True
) -> tuple[bytes, Layout, str]:
    """A file's text as UTF-8, its layout with all the options for pandas, and the encoding that it had."""
    if options.get("chunksize") or options.get("iterator"):
        raise ValueError("chunksize and iterator are not supported; large files are read in parts anyway.")
    errors = options.get("encoding_errors", "strict")
    content, encoding = to_utf8(content, str(file), options.get("encoding"), errors, is_whole=is_whole)
    if not content or content.isspace():
        raise ValueError("the file is empty.")
    if b"\0" in content:
        # pandas would cut a value at its first NUL; fixed-width exports pad with them.
        content = content.replace(b"\0", b"")
    if b"\n" not in content[:SAMPLE_BYTES] and "lineterminator" not in options:
        content = content.replace(b"\r", b"\n")
    given = {name: value for name, value in options.items() if name not in _DECODING_OPTIONS}
    layout = find_layout(content, given, tidy=tidy)
    warn(file, layout.notes)
    if tidy:
        layout.options.update(dtype_backend="numpy_nullable")
        if len(given.get("sep") or "") < 2:
            layout.options.update(low_memory=False)
    layout.options.update(given)
    return content, layout, encoding


@contextmanager
def parsing(lines_skipped: int) -> Iterator[None]:
    """Say what pandas' parser stumbled on, with the line's number in the file."""
    try:
        yield
    except pd.errors.ParserError as error:
        if ragged := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            expected, line, found = map(int, ragged.groups())
            raise ValueError(
                f"line {line + lines_skipped} has {found} fields where the header has {expected}. "
                "Quote values that hold the separator, or give the separator (sep)."
            ) from error
        if "EOF inside string" in str(error):
            raise ValueError(
                f"a quote is opened and never closed, so the file may be cut off ({error})."
            ) from error
        raise
