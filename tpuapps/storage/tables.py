"""Open a table in files or in Arrow's memory. It is the same whole, in parts, or on a cluster."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.runtime import cores, host_memory
from tpuapps.storage import files, parquet
from tpuapps.storage.arrow import InMemory, open_arrow
from tpuapps.storage.csv import chunks, scanning, values
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import as_lines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import Bound, Contents, Load, Part, Request, starts, united
from tpuapps.storage.xlsx import sheet_as_csv

_WHOLE_PART_BYTES = 1 << 26
_SMALL_TABLE_VALUES = 1 << 23  # Parquet can hold a billion equal values in a small file
_NULLABLE = {
    pa.from_numpy_dtype(dtype.numpy_dtype): dtype
    for name in ("boolean", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)))
    for dtype in [pd.api.types.pandas_dtype(name)]
}


def open_table(source: Any, *, like_pandas: bool = False, **options: Any) -> Source:
    """Open a path, a glob, a folder, a pipe, a `Source`, or an object with `__arrow_c_stream__`.

    Nothing is read until it is needed. `options` are those of `db.file`; or, for a path that is read
    `like_pandas`, those of pandas' reader.
    """
    from tpuapps.storage.like_pandas import PandasSource

    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser().absolute()
        return PandasSource(path, options) if like_pandas else Source(path, Options.of(**options))
    if options:
        raise TypeError(f"the options {sorted(options)} apply only to a path.")
    if isinstance(source, Source):
        return Source(source.origin, source.options) if source.is_stale else source
    if not hasattr(source, "__arrow_c_stream__"):
        raise TypeError(
            f"a table must be a DataFrame, a path or an Arrow table, not {type(source).__name__}."
        )
    return PandasSource(source, {}) if like_pandas else Source(source, Options())


class Source:
    """A table's `schema` and `rows`, and its contents as `parts`, as a `table` or as a `frame`."""

    def __init__(self, origin: Any, options: Options) -> None:
        self.origin, self.options = origin, options
        self.name = origin.name if isinstance(origin, Path) else type(origin).__name__
        self._stamps: list[Any] | None = None

    def __repr__(self) -> str:
        return f"db.file({str(self.origin)!r})" if isinstance(self.origin, Path) else f"<{self.name}>"

    @property
    def files(self) -> list[Path]:
        with reading(self.origin):
            return files.find_paths(self.origin)[1] if isinstance(self.origin, Path) else []

    def _stamp(self) -> list[Any]:
        return [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in self.files if path.is_file()]

    @property
    def is_stale(self) -> bool:
        """Whether the files have changed since they were read."""
        return bool(self._stamps) and self._stamps != self._stamp()

    @cached_property
    def _files(self) -> list[File]:
        if not isinstance(self.origin, Path):
            return []
        with reading(self.origin):
            (root, paths), self._stamps = files.find_paths(self.origin), self._stamp()
            return [files.open_file(path, root) for path in paths]

    @cached_property
    def format(self) -> str:
        found = {file.format: file.path.name for file in self._files} or {"Arrow": ""}
        if len(found) > 1:
            listed = " and ".join(f"{format} ({name})" for format, name in found.items())
            raise ValueError(
                f"cannot read {self.origin}: it mixes {listed}. Choose files by a glob, as *.csv."
            )
        return next(iter(found))

    @cached_property
    def _contents(self) -> Sequence[Contents]:
        def each(function: Any) -> list[Any]:
            results = []
            for file in self._files:
                with reading(file.path):
                    results.append(function(file))
            return results

        if not self._files:
            return [InMemory(pa.RecordBatchReader.from_stream(self.origin).read_all())]
        with reading(self.origin):
            match self.format:
                case "Parquet":
                    opened = each(lambda file: parquet.ParquetFile(file.unpacked()))
                    unit = parquet.int96_unit(opened)
                    return opened if unit == "ns" else [parquet.ParquetFile(one.file, unit) for one in opened]
                case "Arrow":
                    return each(lambda file: open_arrow(file.unpacked()))
                case "JSON":
                    return scanning.scan(each(self._as_json_lines), self.options)
                case "xlsx":
                    options = replace(self.options, sep=",", quote='"', escape="", encoding="utf-8")
                    return scanning.scan(each(partial(sheet_as_csv, options=options)), options, is_sheet=True)
            return scanning.scan(self._files, self.options)

    def _as_json_lines(self, file: File) -> File:
        blocks = chunks.unfenced(file, self.options.encoding)
        first = next(blocks)
        if not (start := re.match(rb"\s*(```.*\n)?\s*(?=(\[|\{\s*\n)|)", first)) or not any(start.groups()):
            return file
        text = b"".join(file.limited(itertools.chain([first[start.end() :]], blocks)))
        return as_lines(file, text) if start[2] else File(file.path, file.keys, text)

    @cached_property
    def _keys(self) -> dict[str, pa.Array]:
        return self._folder_values()

    def _folder_values(self) -> dict[str, pa.Array]:
        """For each column that only folder names give, its value in each file."""
        stored = {name for one in self._contents for name in one.schema.names}
        names = dict.fromkeys(name for file in self._files for name in file.keys if name not in stored)
        return {name: values.folder_values([file.keys.get(name) for file in self._files]) for name in names}

    @cached_property
    def _stored(self) -> pa.Schema:
        with reading(self.origin if self._files else self.name):
            keys = pa.schema({name: array.type for name, array in self._keys.items()})
            return united([*(one.schema for one in self._contents), keys])

    @cached_property
    def schema(self) -> pa.Schema:
        """A named pandas index holds data, and comes first. An unnamed one only numbers the rows."""
        ranges = [_named_range(one) for one in self._contents]
        numbered = pa.schema({index["name"]: pa.int64() for index in ranges if index})
        schema, first = (
            united([self._stored, numbered]),
            [*numbered.names, *map(str, _indexes(self._contents[0]))],
        )
        names = [name for name in dict.fromkeys([*first, *schema.names]) if schema.get_field_index(name) >= 0]
        return pa.schema(
            schema.field(name) for name in names if not re.fullmatch(r"__index_level_\d+__", name)
        )

    @property
    def rows(self) -> int:
        return sum(one.rows for one in self._contents)

    @property
    def is_small(self) -> bool:
        """Whether it is best taken whole."""
        is_short = sum(file.size for file in self._files) < files.SMALL_FILE_BYTES
        return is_short and self.rows * len(self._stored) < _SMALL_TABLE_VALUES

    def parts(
        self,
        columns: Sequence[Any],
        bounds: Sequence[Bound],
        nbytes: int,
        *,
        dictionaries: Sequence[str] = (),
    ) -> Sequence[Part]:
        """The `columns`, in file order and in tables of about `nbytes` at most. There may be no parts.

        Rows outside the `bounds`, each a column, a comparison and a value, may be left out. Columns of
        text that are among the `dictionaries` may come as dictionary arrays.
        """
        request = Request(pa.schema(map(self.schema.field, columns)), nbytes, bounds, dictionaries)
        return [replace(part, to_frame=_as_frame) for part in self._parts(request)]

    def _parts(self, request: Request) -> Iterator[Part]:
        first, keys = starts([one.rows for one in self._contents]), self._keys
        wanted = pa.table({**keys, "": np.arange(len(self._contents))})
        if (condition := parquet.as_condition(request.bounds, wanted.schema)) is not None:
            wanted = wanted.filter(condition)
        for number in wanted[""].to_pylist():
            contents, name = (
                self._contents[number],
                str(self._files[number].path) if self._files else self.name,
            )
            constants = {key: array[number] for key, array in keys.items()}
            # A query compares in the united type, which may round otherwise than this file's.
            same = {one.name for one in contents.schema if one.type == self._stored.field(one.name).type}
            own = replace(request, bounds=[bound for bound in request.bounds if bound[0] in same])
            index = _named_range(contents)
            with reading(name):
                for start, rows, load in contents.stretches(own):
                    load = partial(_with_range, load, index, start) if index else load
                    yield Part(
                        name, first[number] + start, rows, load, replace(request, bounds=()), constants
                    )

    def table(self, schema: pa.Schema | None = None) -> pa.Table:
        """All the rows."""
        schema = self.schema if schema is None else schema
        if self.rows * len(schema) > host_memory():  # a small file can declare any number of rows
            raise ValueError(f"cannot read {self.name}: its {self.rows:,} rows do not fit in memory.")
        with ThreadPoolExecutor(cores()) as pool:
            tables = pool.map(lambda part: list(part.read()), self._parts(Request(schema, _WHOLE_PART_BYTES)))
            return pa.concat_tables(list(itertools.chain.from_iterable(tables)) or [schema.empty_table()])

    def frame(self) -> pd.DataFrame:
        return _as_frame(self.table(), 0)

    @cached_property
    def header(self) -> pd.DataFrame:
        """A frame without rows."""
        return _as_frame(self.schema.empty_table(), 0)


def _as_frame(table: pa.Table, start: int) -> pd.DataFrame:
    """Integers beside nulls would pass through float64, and lose their last digits."""
    index = pd.RangeIndex(start, start + len(table))
    columns = {
        name: column.to_pandas(types_mapper=_NULLABLE.get if column.null_count else None).set_axis(index)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pd.DataFrame(columns, index, copy=False)


def _indexes(contents: Contents) -> list[Any]:
    return (contents.schema.pandas_metadata or {}).get("index_columns", [])


def _named_range(contents: Contents) -> dict[str, Any] | None:
    """pandas stores an index of evenly spaced integers as a note, and not as a column."""
    for index in _indexes(contents):
        if isinstance(index, dict) and isinstance(name := index.get("name"), str):
            is_whole = len(range(index["start"], index["stop"], index["step"])) == contents.rows
            return index if is_whole and name not in contents.schema.names else None
    return None


def _with_range(load: Load, index: dict[str, Any], start: int) -> Iterator[pa.Table]:
    for table in load():
        numbers = index["start"] + index["step"] * np.arange(start, start := start + len(table))
        yield table.append_column(index["name"], pa.array(numbers))
