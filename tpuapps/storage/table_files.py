"""A table in a file, which a query reads whole if it is small and a part at a time if it is not."""

from __future__ import annotations

import io
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tpuapps.storage import csv_values
from tpuapps.storage.csv_layout import SAMPLE_BYTES, Layout
from tpuapps.storage.parquet_parts import Bound, ParquetParts
from tpuapps.storage.tables import (
    examine_csv,
    is_parquet,
    parsing,
    read_table,
    reading,
    warn,
    with_index_as_columns,
)
from tpuapps.storage.text_files import ENCODING_ADVICE, decompressed

SMALL_FILE_BYTES = 1 << 21
_FEWEST_ROWS = 256
_USUAL_COMPRESSION = 5
_BYTES_PER_PARSED_FIELD = 32
_WHOLE_FILE_OPTIONS = {"skipfooter", "engine", "converters", "parse_dates", "nrows"}


class ColumnTypeChanged(Exception):
    """A later part of a CSV file showed a column's real type. Reading the file again will get it right."""


@dataclass(frozen=True, eq=False)
class TableFile:
    """`options` and `tidy` are those of `read_table`."""

    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    tidy: bool = False
    # What earlier parts of a CSV file have shown of its columns.
    _text_columns: set[Hashable] = field(default_factory=set)
    _blank: set[Hashable] = field(default_factory=set)
    _dtypes: dict[Hashable, Any] = field(default_factory=dict)
    _kinds: dict[Hashable, str] = field(default_factory=dict)

    @cached_property
    def whole(self) -> pd.DataFrame:
        return read_table(self.path, tidy=self.tidy, **self.options)

    @cached_property
    def is_deferred(self) -> bool:
        """Whether the file is large enough, and plain enough, to be read only when a query runs."""
        if self.nbytes < SMALL_FILE_BYTES:
            return False
        if is_parquet(self.path):
            return self.tidy or not self.options
        return not self.options.keys() & _WHOLE_FILE_OPTIONS

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)

    @cached_property
    def _files(self) -> list[Path]:
        """Nothing for a pipe, or for a folder whose subfolders hold columns in their names."""
        files = [self.path]
        if self.path.is_dir():
            files = sorted(file for file in self.path.iterdir() if not file.name.startswith(("_", ".")))
        return files if all(file.is_file() for file in files) else []

    @cached_property
    def _parquet(self) -> ParquetParts | None:
        return ParquetParts(self._files, nullable=self.tidy) if is_parquet(self.path) else None

    @cached_property
    def _start(self) -> tuple[bytes, Layout, str]:
        with decompressed(self.path) as stream:
            start = stream.read(4 * SAMPLE_BYTES)
        return examine_csv(start, self.path, dict(self.options), tidy=self.tidy, is_whole=False)

    @cached_property
    def head(self) -> pd.DataFrame:
        """A few rows or none, for the names of the columns and of the index."""
        with reading(self.path):
            if self._parquet is not None:
                return (
                    with_index_as_columns(self._parquet.no_rows()) if self.tidy else self._parquet.no_rows()
                )
            with self._chunks(_FEWEST_ROWS, {}) as chunks:
                first = next(chunks)
            return csv_values.tidy_names(first) if self.tidy else first

    def parts(
        self, names: Sequence[Hashable], bounds: Sequence[Bound], nbytes: int
    ) -> Iterator[pd.DataFrame]:
        """At least one frame, each with the named columns and of about `nbytes` at most.

        Rows outside the `bounds` may be left out.
        """
        if self._parquet is None and self._csv_rows(nbytes) is None:
            yield self.whole
            return
        with reading(self.path):
            if self._parquet is None:
                yield from self._csv_parts(names, self._csv_rows(nbytes) or _FEWEST_ROWS)
                return
            rows = max(int(nbytes / self._parquet.row_bytes(names)), _FEWEST_ROWS)
            is_empty = True
            for part in self._parquet.read(names, bounds, rows):
                is_empty = False
                yield with_index_as_columns(part) if self.tidy else part
            if is_empty:
                yield self.head

    def _csv_rows(self, nbytes: int) -> int | None:
        """How many rows fit in so many bytes while they are parsed; None if all of them do."""
        content = self._start[0]
        with self.path.open("rb") as file, decompressed(self.path) as stream:
            is_compressed = file.read(8) != stream.read(8)
        line_bytes = len(content) / (content.count(b"\n") + 1)
        lines = self.path.stat().st_size * (_USUAL_COMPRESSION if is_compressed else 1) / line_bytes
        rows = max(
            int(nbytes / (2 * line_bytes + _BYTES_PER_PARSED_FIELD * self.head.shape[1])), _FEWEST_ROWS
        )
        return rows if lines > 4 * rows else None

    @contextmanager
    def _chunks(self, rows: int, options: dict[str, Any]) -> Iterator[Iterator[pd.DataFrame]]:
        content, layout, encoding = self._start
        errors = self.options.get("encoding_errors", "strict")
        with decompressed(self.path) as stream, parsing(content.count(b"\n", 0, layout.start)):
            text = io.TextIOWrapper(stream, encoding, errors, newline="")
            text.read(len(content[: layout.start].decode()))
            try:
                with pd.read_csv(text, **{**layout.options, **options}, chunksize=rows) as chunks:
                    yield chunks
            except UnicodeDecodeError as error:
                raise ValueError(f"it is not {encoding} text throughout. {ENCODING_ADVICE}") from error

    def _csv_parts(self, names: Sequence[Hashable], rows: int) -> Iterator[pd.DataFrame]:
        known = self._start[1].options
        options: dict[str, Any] = {}
        if (
            not self.tidy
            and isinstance(self.head.index, pd.RangeIndex)
            and not known.keys() & {"usecols", "index_col"}
        ):
            options["usecols"] = [self.head.columns.get_loc(name) for name in names] or [0]
        if self._text_columns and isinstance(known.get("dtype", {}), dict):
            # Tidied names may differ from those in the file, so columns go by position there.
            labels = (self.head.columns.get_loc(name) if self.tidy else name for name in self._text_columns)
            options["dtype"] = {
                **dict.fromkeys(labels, "string" if self.tidy else str),
                **known.get("dtype", {}),
            }
        with self._chunks(rows, options) as chunks:
            for chunk in chunks:
                if self.tidy:
                    chunk, notes = csv_values.tidy_part(chunk, names, self._text_columns, known)
                    warn(self.path, notes)
                yield self._agreeing(chunk, names)

    def _agreeing(self, chunk: pd.DataFrame, names: Sequence[Hashable]) -> pd.DataFrame:
        """pandas types each part by its own values. Integers may become floats, but no more may change."""
        for name in names:
            column = chunk[name]
            if name in self._text_columns:
                continue
            if column.isna().all():
                dtype = self._dtypes.get(name, column.dtype)
                if dtype.kind not in "iufb":
                    chunk[name] = pd.Series(None, chunk.index, dtype)
                self._blank.add(name)
                continue
            is_new = name not in self._dtypes
            if is_new:
                self._dtypes[name], self._kinds[name] = column.dtype, _kind(column)
            if self._kinds[name] != _kind(column):
                self._text_columns.add(name)
                raise ColumnTypeChanged
            if is_new and name in self._blank and column.dtype.kind not in "iufb":
                raise ColumnTypeChanged
        return chunk


def _kind(column: pd.Series) -> str:
    if column.dtype.kind in "iuf":
        return "number"
    is_flags = column.dtype == object and pd.api.types.infer_dtype(column) == "boolean"
    return "b" if is_flags else column.dtype.kind
