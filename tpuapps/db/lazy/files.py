"""Files as tables with pandas' dtypes. Parquet and Arrow reach the engine without passing through pandas."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns import frames, sources
from tpuapps.db.columns.cursors import cut
from tpuapps.db.columns.sources import Arrays, File
from tpuapps.db.columns.types import Type
from tpuapps.db.functions.like_pandas import as_type, nan_as_null
from tpuapps.db.lazy import kinds
from tpuapps.db.lazy.kinds import Kind
from tpuapps.db.lazy.state import Binder, Rebind, State, Value
from tpuapps.db.lazy.tables import ROW, FrameTable, Persisted, Table, arrays_of, names_of, scanned
from tpuapps.db.logical.expressions import Ref
from tpuapps.storage.like_pandas import Columnar, PandasSource, Pieces
from tpuapps.storage.parts import Bound, Load, Part, Request
from tpuapps.storage.tables import Source

_ROW_FIELD = pa.field(ROW, pa.int64())
_BYTES_PER_VALUE = 16
_BYTES_PER_LOOK = 1 << 24


def table_of(file: Source) -> tuple[Table, pd.DataFrame]:
    """The table, and a frame with its names."""
    if not isinstance(file, PandasSource):
        header = file.schema.empty_table().to_pandas()
        return _SqlFile(Columnar(file, header, file.schema.names, file.schema.names, None)), header
    if file.pieces is not None:
        return _TextFile(file, file.pieces), file.pieces.header
    if file.columnar is not None:
        header = file.columnar.header
        # The categories of an index, and what Arrow has no type of its own for, are left to pandas.
        is_plain = not any(isinstance(one, pd.CategoricalDtype) for one in header.index.to_frame().dtypes)
        if is_plain and not any(kinds.kind_of(x).is_opaque for x in arrays_of(header).values()):
            return _ArrowFile(file.columnar), header
    return FrameTable(file.frame()), file.frame()


@dataclass(frozen=True, eq=False)
class _Numbered:
    """An opened file with one more column, its row numbers."""

    opened: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "opened"), name)

    @property
    def schema(self) -> pa.Schema:
        return self.opened.schema.append(_ROW_FIELD)

    def parts(self, names: Sequence[str], bounds: Sequence[Bound], nbytes: int, **options: Any) -> list[Part]:
        own = [name for name in names if name != ROW]
        parts = self.opened.parts(own, [one for one in bounds if one[0] != ROW], nbytes, **options)
        return [
            replace(
                part,
                load=functools.partial(_with_rows, part.load, part.start),
                request=replace(part.request, schema=part.request.schema.append(_ROW_FIELD)),
            )
            if ROW in names
            else part
            for part in parts
        ]


def _with_rows(load: Load, start: int) -> Iterator[pa.Table]:
    for table in load():
        yield table.append_column(_ROW_FIELD, pa.array(np.arange(start, start := start + len(table))))


class _ArrowFile(Table):
    def __init__(self, file: Columnar) -> None:
        self._file = file
        opened = file.source
        self._source: sources.Source = File.of(opened.name, _Numbered(opened))
        if opened.is_small:  # read now, as pandas would, so that the file may be replaced
            table = opened.table().append_column(_ROW_FIELD, pa.array(np.arange(opened.rows)))
            self._source = Arrays(opened.name, opened.rows, self._source.types, table.column)

    @cached_property
    def _dtypes(self) -> list[Any]:
        return [array.dtype for array in arrays_of(self._file.header).values()]

    def _value(self, ref: Ref, dtype: Any) -> Value:
        if dtype.kind == "f" and isinstance(dtype, np.dtype):  # integers too, if any of them is null
            kind = kinds.kind_of(np.zeros(0, dtype))
        else:
            kind = Kind(dtype, ref.type, None)
        skips_nan = ref.type.kind == "float" and not kind.keeps_nan and not isinstance(dtype, pd.ArrowDtype)
        return Value(kind, nan_as_null(ref) if skips_nan else as_type(ref, kind.type))

    def scan(self, binder: Binder, source: sources.Source | None = None) -> State:
        file, source = self._file, source or self._source
        is_stored = len(file.names) > file.header.shape[1]
        index = None if is_stored else pd.RangeIndex(source.rows) if file.range is None else file.range

        def values(refs: Mapping[str, Ref]) -> list[Value]:
            return list(map(self._value, map(refs.__getitem__, file.names), self._dtypes))

        return scanned(source, {name: name for name in file.names}, values, file.header.shape[1], index)

    def for_sql(self) -> sources.Source:
        types = {name: self._source.types[name] for name in self._file.visible}
        return replace(self._source, types=types)  # type: ignore[type-var]

    def persisted(self, binder: Binder) -> Persisted:
        table = sources.persisted(self._source)
        visible = {name: table.columns[name] for name in self._file.visible}
        return Persisted(self.scan(binder, table), replace(table, columns=visible))


class _SqlFile(_ArrowFile):
    """What `db.file` reads. As in a result of SQL, integers and booleans are nullable only if one is null."""

    @cached_property
    def _dtypes(self) -> list[Any]:
        opened = self._file.source
        names = [name for name, dtype in self._file.header.dtypes.items() if dtype.kind in "biu"]
        tables = (table for part in opened.parts(names, (), _BYTES_PER_LOOK) for table in part.read())
        nullable = {name for table in tables for name in names if table[name].null_count}
        empty = pa.schema(
            (one.name, Type.from_arrow(one.type).to_arrow()) for one in opened.schema
        ).empty_table()
        return [
            pd.array(column.to_numpy()).dtype if name in nullable else column.to_pandas().dtype
            for name, column in zip(empty.column_names, empty.columns, strict=True)
        ]


class _TextFile(Table):
    """A text file that pandas parses piece by piece. What it guessed is corrected as it is read."""

    files = ()  # a cluster's workers cannot start in the middle of it

    def __init__(self, file: PandasSource, pieces: Pieces) -> None:
        self._file, self._pieces, self.rows = file, pieces, pieces.rows
        # pandas 3 also makes a RangeIndex of a stored column whose numbers are evenly spaced.
        self._is_numbered = (
            isinstance(pieces.header.index, pd.RangeIndex) and pieces.header.index.name is None
        )
        self._kinds = {
            name: kinds.kind_of(np.array([""], object) if array.dtype == object else array)
            for name, array in arrays_of(pieces.header).items()
        }

    @property
    def schema(self) -> pa.Schema:
        return pa.schema((name, kind.type.to_arrow()) for name, kind in self._kinds.items())

    def scan(self, binder: Binder) -> State:
        header, known = self._pieces.header, dict(self._kinds)
        if any(kind.is_opaque for kind in known.values()):
            return binder.once(self, lambda: FrameTable(self._file.frame())).scan(binder)
        names = list(known)[: header.shape[1] if self._is_numbered else None]
        return scanned(
            File.of(self._file.name, _Numbered(self)),
            names_of(header),
            lambda refs: [Value(known[name], refs[name]) for name in names],
            header.shape[1],
            pd.RangeIndex(self.rows) if self._is_numbered else None,
        )

    def for_sql(self) -> sources.Source:
        return frames.source_of(self._file.frame(), self._file.name)

    def _tables(self, names: Sequence[str], nbytes: int) -> Iterator[pa.Table]:
        start = 0
        for frame in self._pieces.frames(nbytes):
            if self._is_numbered and not frame.index.equals(
                pd.RangeIndex(start, start := start + len(frame))
            ):
                self._is_numbered = False
                raise Rebind
            arrays, table = arrays_of(frame), pa.table({"": pa.nulls(len(frame))})
            for name in names:
                kind, array = kinds.encoded(arrays[name])
                if kind.is_opaque or (kind.type != self._kinds[name].type and kind.type.kind != "null"):
                    self._kinds[name] = replace(kind, is_opaque=kind.type.kind != "boolean")
                    raise Rebind
                table = table.append_column(name, array)
            yield table

    def parts(self, names: Sequence[str], bounds: Sequence[Bound], nbytes: int, **options: Any) -> list[Part]:
        rows = max(nbytes // (_BYTES_PER_VALUE * (len(names) + 1)), 1)
        request = Request(pa.schema(map(self.schema.field, names)), nbytes)
        load = functools.partial(self._tables, names, nbytes)
        return cut(Part(self._file.name, 0, self.rows, load, request), rows)
