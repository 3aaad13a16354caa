"""Where a query's tables come from: arrays in memory, files, earlier results, and persisted tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa

from tpuapps.db.columns import borrowing, chunks, cursors
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.types import Type
from tpuapps.runtime import TaskGroup, cores, settings, spans

Bound = tuple[str, str, Any]  # a column's name, one of < <= = >= >, and a Python value
Item = TypeVar("Item")
Result = TypeVar("Result")

_BYTES_PER_READ = 1 << 24
_BYTES_PER_VALUE = 16
_SHORTEST_BATCH = 1 << 14
_ROWS_FOR_THREADS = 1 << 19


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows on the host. It may have no columns."""

    rows: int
    columns: Mapping[str, Chunk]

    def take(self, rows: Any, count: int) -> Batch:
        return Batch(count, {name: chunk.take(rows) for name, chunk in self.columns.items()})


def on_threads(function: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """`map`, on all cores if there are enough `rows`. NumPy and Arrow work without Python's lock."""
    if rows < _ROWS_FOR_THREADS or min(len(items), cores()) < 2:
        return list(map(function, items))
    with TaskGroup(cores(), share_cores=True) as tasks:
        return [future.result() for future in [tasks.submit(function, item) for item in items]]


class Source(ABC):
    """A table whose columns have distinct names. For a file, `rows` may be an estimate."""

    name: str
    rows: int
    types: Mapping[str, Type]

    @abstractmethod
    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        """At least one batch, in order. Rows beyond the bounds may be left out."""

    def split(self, names: Sequence[str], bounds: Sequence[Bound], rows: int) -> Sequence[Source]:
        """At least one source of about so many rows, in order. Each pickles."""
        return [
            Batches(
                self.name,
                {name: self.types[name] for name in names},
                [batch.take(span, span.stop - span.start)],
            )
            for batch in self.read(names, bounds)
            for span in spans(batch.rows, rows)
        ]

    def load(
        self,
        names: Sequence[str],
        bounds: Sequence[Bound] = (),
        *,
        borrows: bool = False,
        compared: Collection[str] = (),
    ) -> Table:
        """If it `borrows`, the table may share the source's memory, and so serves only the present call."""
        batches = self.read(names, bounds)
        rows = sum(batch.rows for batch in batches)
        columns = (
            borrowing.columns(batches[0].columns, rows, compared) if borrows and len(batches) == 1 else {}
        )
        rest = [name for name in names if name not in columns]
        # All cores share a column of one batch, which is fairer than a core each for a few of unlike widths.
        copied = on_threads(
            lambda name: chunks.to_column([one.columns[name] for one in batches]),
            rest,
            rows if len(batches) > 1 or len(rest) > cores() else 0,
        )
        columns |= zip(rest, map(borrowing.handed_over, copied) if borrows else copied, strict=True)
        return Table(self.name, rows, {name: columns[name] for name in names})


@dataclass(frozen=True, eq=False)
class Table(Source):
    """Encoded columns, whose arrays stay on a device once a program has read them."""

    name: str
    rows: int
    columns: Mapping[str, Column]
    is_persisted: bool = False

    @cached_property
    def types(self) -> dict[str, Type]:  # type: ignore[override]
        return {name: column.type for name, column in self.columns.items()}

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        def chunk(column: Column) -> Chunk:
            words = tuple(word.value[: self.rows] for word in column.data.words)
            valid = None if column.valid is None else column.valid.value[: self.rows]
            return Chunk(
                column.type, words, valid, None if column.dictionary is None else column.dictionary.values
            )

        return [Batch(self.rows, {name: chunk(self.columns[name]) for name in names})]

    def load(
        self,
        names: Sequence[str],
        bounds: Sequence[Bound] = (),
        *,
        borrows: bool = False,
        compared: Collection[str] = (),
    ) -> Table:
        return self


def persisted(source: Source) -> Table:
    """All the columns, encoded once. They keep their statistics and key indexes from query to query."""
    table = source.load(list(source.types))
    for column in table.columns.values():
        if column.statistics is not None and column.statistics.indexes is None:
            column.statistics.indexes = {}
    return replace(table, is_persisted=True)


@dataclass(frozen=True, eq=False)
class Batches(Source):
    """Rows that are in the host's memory."""

    name: str
    types: Mapping[str, Type]
    batches: Sequence[Batch]

    @cached_property
    def rows(self) -> int:  # type: ignore[override]
        return sum(batch.rows for batch in self.batches)

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        return [Batch(batch.rows, {name: batch.columns[name] for name in names}) for batch in self.batches]


@dataclass(frozen=True, eq=False)
class Arrays(Source):
    """Columns that `fetch(name)` gives as Arrow arrays, which is called only for those that a query reads."""

    name: str
    rows: int
    types: Mapping[str, Type] = field(default_factory=dict)
    fetch: Callable[[str], pa.Array | pa.ChunkedArray] | None = None

    def _chunk(self, name: str) -> Chunk:
        assert self.fetch is not None
        return chunks.from_arrow(self.fetch(name), self.types[name])

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        are_views = all(self.types[name].kind == "integer" for name in names)
        found = on_threads(self._chunk, names, 0 if are_views else self.rows)
        return [Batch(self.rows, dict(zip(names, found, strict=True)))]


@dataclass(frozen=True, eq=False)
class File(Source):
    """What `storage.tables.open_table` gives, or only some of its `parts`."""

    name: str
    rows: int
    types: Mapping[str, Type]
    opened: Any
    parts: Sequence[Any] = ()

    @staticmethod
    def of(name: str, opened: Any) -> File:
        return File(name, opened.rows, {one.name: Type.from_arrow(one.type) for one in opened.schema}, opened)

    def _parts(self, names: Sequence[str], bounds: Sequence[Bound], nbytes: int) -> Sequence[Any]:
        if self.opened is None:
            return self.parts
        texts = [name for name in names if self.types[name].kind == "text"]
        return self.opened.parts(names, bounds, nbytes, dictionaries=texts)

    def _batch(self, rows: pa.RecordBatch, names: Sequence[str]) -> Batch:
        return Batch(
            len(rows), {name: chunks.from_arrow(rows[name], self.types[name]).narrowed() for name in names}
        )

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        def batches(part: Any) -> list[Batch]:
            return [self._batch(rows, names) for table in part.read() for rows in _record_batches(table)]

        found = on_threads(batches, self._parts(names, bounds, _BYTES_PER_READ), self.rows * len(names))
        nothing = pa.record_batch({name: pa.array([], self.types[name].to_arrow()) for name in names})
        return [batch for part in found for batch in part] or [self._batch(nothing, names)]

    def split(self, names: Sequence[str], bounds: Sequence[Bound], rows: int) -> Sequence[Source]:
        runs: list[list[Any]] = [[]]
        held = 0
        nbytes = min(rows * _BYTES_PER_VALUE * max(len(names), 1), _BYTES_PER_READ)
        longest = 2 * rows if names and settings().cluster is None else self.rows  # workers read their own
        parts = self._parts(names, bounds, nbytes)
        for part in (one for p in parts for one in (cursors.cut(p, rows) if p.rows > longest else [p])):
            if runs[-1] and held + part.rows > rows:
                runs, held = [*runs, []], 0
            runs[-1].append(part)
            held += part.rows
        return [File(self.name, sum(part.rows for part in run), self.types, None, run) for run in runs]


def _record_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """Many short ones are joined first."""
    batches = table.to_batches()
    is_long = len(table) >= _SHORTEST_BATCH * (len(batches) - 1)
    return batches if is_long else table.combine_chunks().to_batches()
