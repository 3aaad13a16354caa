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
import pyarrow as pa

from tpuapps.runtime import cores, host_memory
from tpuapps.storage import files, parquet, xlsx
from tpuapps.storage.arrow import InMemory, open_arrow
from tpuapps.storage.csv import scanning, values
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import as_lines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import Bound, Contents, Load, Part, Request, require_one_spelling, united

_WHOLE_PART_BYTES = 1 << 24  # small enough that the cores get even shares
_SMALL_TABLE_VALUES = 1 << 23  # Parquet can hold a billion equal values in a small file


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
    """A table's `schema` and `rows`, and its contents as `parts` or as a `table`."""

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
            opened = [files.open_file(path, root) for path in paths]
            if filled := [file for file in opened if file.format != "empty"]:  # Spark writes empty parts
                return filled
            raise ValueError("the file is empty.")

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
                    return scanning.scan(each(partial(as_lines, options=self.options)), self.options)
                case "xlsx":
                    sheets = each(partial(xlsx.sheet_as_csv, options=self.options))
                    texts = [*(self.options.text or ()), *(name for _, names in sheets for name in names)]
                    options = replace(xlsx.dialect(self.options), text=texts or None)
                    return scanning.scan([file for file, _ in sheets], options)
            return scanning.scan(self._files, self.options)

    @cached_property
    def _keys(self) -> dict[str, pa.Array]:
        return self._folder_values()

    def _folder_values(self) -> dict[str, pa.Array]:
        """For each column that folder names give and some file lacks, its value in each file."""
        stored, keys = united([one.schema for one in self._contents]), {}
        for name, texts in files.keys_of(self._files).items():
            if name not in stored.names:
                keys[name] = values.folder_values(texts)
            elif not all(name in one.schema.names for one in self._contents):
                keys[name] = texts.cast(stored.field(name).type)
        return keys

    @cached_property
    def _stored(self) -> pa.Schema:
        with reading(self.origin if self._files else self.name):
            require_one_spelling([one.schema.names for one in self._contents])
            keys = pa.schema({name: array.type for name, array in self._keys.items()})
            return united([*(one.schema for one in self._contents), keys])

    @cached_property
    def schema(self) -> pa.Schema:
        """A named pandas index holds data, and comes first. An unnamed one only numbers the rows."""
        numbered = pa.schema({one["name"]: pa.int64() for one in map(_named_range, self._contents) if one})
        fields = {one.name: one for one in united([self._stored, numbered])}
        names = dict.fromkeys([*numbered.names, *map(str, _indexes(self._contents[0])), *fields])
        return pa.schema(
            fields[name]
            for name in names
            if name in fields and not re.fullmatch(r"__index_level_\d+__", name)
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
        columns: Sequence[str],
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
        return list(self._parts(request))

    def _parts(self, request: Request) -> Iterator[Part]:
        first, keys = [0, *itertools.accumulate(one.rows for one in self._contents)], self._keys
        wanted = pa.table({**keys, "": np.arange(len(self._contents))})
        if (condition := parquet.as_condition(request.bounds, wanted.schema)) is not None:
            wanted = wanted.filter(condition)
        unbounded = replace(request, bounds=())
        for number in wanted[""].to_pylist():
            contents = self._contents[number]
            name = str(self._files[number].path) if self._files else self.name
            constants = {key: array[number] for key, array in keys.items()}
            # A query compares in the united type, which may round otherwise than this file's.
            same = {one.name for one in contents.schema if one.type == self._stored.field(one.name).type}
            own = replace(request, bounds=[bound for bound in request.bounds if bound[0] in same])
            index = _named_range(contents)
            with reading(name):
                for start, rows, load in contents.stretches(own):
                    load = partial(_with_range, load, index, start) if index else load
                    yield Part(name, first[number] + start, rows, load, unbounded, constants)

    def table(self, schema: pa.Schema | None = None) -> pa.Table:
        """All the rows."""
        schema = self.schema if schema is None else schema
        if self.rows * len(schema) > host_memory():  # a small file can declare any number of rows
            raise ValueError(f"cannot read {self.name}: its {self.rows:,} rows do not fit in memory.")
        parts = self._parts(Request(schema, _WHOLE_PART_BYTES if self._files else host_memory()))
        with ThreadPoolExecutor(cores()) as pool:
            tables = pool.map(lambda part: list(part.read()), parts)
            return pa.concat_tables(list(itertools.chain.from_iterable(tables)) or [schema.empty_table()])


def _indexes(contents: Contents) -> list[Any]:
    return (contents.schema.pandas_metadata or {}).get("index_columns", [])


def noted_range(index: dict[str, Any]) -> range:
    return range(index["start"], index["stop"], index["step"])


def _named_range(contents: Contents) -> dict[str, Any] | None:
    """pandas stores an index of evenly spaced integers as a note, and not as a column."""
    for index in _indexes(contents):
        if isinstance(index, dict) and isinstance(name := index.get("name"), str):
            is_whole = len(noted_range(index)) == contents.rows
            return index if is_whole and name not in contents.schema.names else None
    return None


def _with_range(load: Load, index: dict[str, Any], start: int) -> Iterator[pa.Table]:
    for table in load():
        numbers = index["start"] + index["step"] * np.arange(start, start := start + len(table))
        yield table.append_column(index["name"], pa.array(numbers))
