"""Read some columns of Parquet files a part at a time, skipping the row groups that a filter rules out."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from tpuapps.core.optional import require
from tpuapps.storage.parquet_schemas import completed, fits, open_parquet, schema_of, untyped_columns
from tpuapps.storage.tables import reading, with_index_as_columns

_FEWEST_ROWS = 256
_LARGEST_PARTITION_BYTES = 1 << 28


@dataclass(frozen=True)
class Bound:
    """Only rows where `column <comparison> value` holds are wanted. `comparison` is eq, lt, le, gt or ge."""

    column: Hashable
    comparison: str
    value: Any

    def rules_out(self, low: Any, high: Any) -> bool:
        if not _is_comparable(self.value, low):
            return False
        too_low = high < self.value or (self.comparison == "gt" and high == self.value)
        too_high = low > self.value or (self.comparison == "lt" and low == self.value)
        return (too_low and self.comparison in ("eq", "gt", "ge")) or (
            too_high and self.comparison in ("eq", "lt", "le")
        )


def _is_comparable(value: Any, statistic: Any) -> bool:
    """Whether Python orders the two as a query does, which compares integers with floats as floats."""
    if isinstance(value, datetime.datetime) and isinstance(statistic, datetime.datetime):
        return value.tzinfo is None and statistic.tzinfo is None
    if {type(value), type(statistic)} == {int, float}:
        return max(abs(value), abs(statistic)) < 2**53
    return type(value) is type(statistic) and isinstance(value, int | float | str)


@dataclass(frozen=True)
class _RowGroup:
    """`leaves` tell where the columns that are not nested stand. An untyped column shifts those after it."""

    path: Path
    number: int
    metadata: Any
    leaves: Mapping[str, int]
    untyped: set[str]

    def chunk(self, name: str) -> Any:
        return self.metadata.column(self.leaves[name])

    def is_outside(self, bound: Bound) -> bool:
        if str(bound.column) not in self.leaves:
            return False
        chunk = self.chunk(str(bound.column))
        # A constant is rounded to float32 before it is compared with such a column.
        if chunk.physical_type == "FLOAT" or chunk.statistics is None:
            return False
        try:
            low, high = chunk.statistics.min, chunk.statistics.max
        except (NotImplementedError, OverflowError, UnicodeDecodeError):
            return (
                False  # a decimal in an older pyarrow, a time past the year 9999, or text cut inside a letter
            )
        return chunk.statistics.has_min_max and bound.rules_out(low, high)

    def has_nulls(self, name: str) -> bool:
        statistics = self.chunk(name).statistics
        if statistics is not None and statistics.has_null_count:
            return statistics.null_count > 0
        with reading(self.path), open_parquet(self.path) as file:  # a writer need not count them
            batches = file.iter_batches(row_groups=[self.number], columns=[name], use_threads=False)
            return any(batch.column(0).null_count for batch in batches)


@dataclass(frozen=True)
class _Run:
    """Neighbouring row groups of one file, the first of which begins at row `start` of the table."""

    path: Path
    start: int
    groups: list[int]


@dataclass(frozen=True, eq=False)
class PlainFrame:
    """Columns of numbers. Putting them into a DataFrame and taking them out would cost as much as a sum."""

    arrays: Mapping[Hashable, np.ndarray]
    rows: int
    make_index: Callable[[], pd.Index]

    def __len__(self) -> int:
        return self.rows

    @property
    def index(self) -> pd.Index:
        return self.make_index()

    def __getitem__(self, label: Hashable) -> np.ndarray:
        return self.arrays[label]


Frame: TypeAlias = pd.DataFrame | PlainFrame


@dataclass(frozen=True, eq=False)
class ParquetPartition:
    """Some `columns` of some row groups, in frames of at most `rows` rows.

    With `tidy`, integers stay exact beside nulls and a named index is a column. Otherwise the columns
    `with_nulls` anywhere in the table are widened in every frame, as pandas widens them in the whole.
    `numbering` describes the index of a table that stores none. With `plain_labels`, frames may be plain.
    `categories` are for the files in which a categorical column is untyped.
    """

    schema: Any
    tidy: bool
    columns: list[str]
    with_nulls: frozenset[str] = frozenset()
    numbering: dict[str, Any] | None = None
    rows: int = _FEWEST_ROWS
    runs: Sequence[_Run] = ()
    plain_labels: Sequence[Hashable] | None = None
    categories: Mapping[str, Any] = field(default_factory=dict)

    def no_rows(self) -> pd.DataFrame:
        return self._data_frame(self.schema.empty_table().select(self.columns), self._index(0, 0))

    def frames(self, findings: object = None) -> Iterator[Frame]:
        if not self.runs:
            yield self.no_rows()
        for path, runs in itertools.groupby(self.runs, lambda run: run.path):
            with reading(path), open_parquet(path) as file:
                for run in runs:
                    yield from self._run_frames(file, run)

    def _run_frames(self, file: Any, run: _Run) -> Iterator[Frame]:
        start = run.start
        # Partitions already keep the cores busy, and Arrow's threads each hold on to memory.
        for batch in file.iter_batches(
            self.rows, row_groups=run.groups, columns=self.columns, use_threads=False
        ):
            yield self._frame(batch, start)
            start += batch.num_rows

    def _index(self, start: int, rows: int) -> pd.Index | None:
        if self.numbering is None:
            return None
        step, name = self.numbering.get("step", 1), self.numbering.get("name")
        first = self.numbering.get("start", 0) + start * step
        return pd.RangeIndex(first, first + rows * step, step, name=name)

    def _frame(self, batch: Any, start: int) -> Frame:
        for name in untyped_columns(batch.schema):
            batch = batch.set_column(batch.schema.names.index(name), name, self._nulls(name, batch.num_rows))
        index, columns = partial(self._index, start, batch.num_rows), batch.columns
        if self.plain_labels is None or any(column.null_count for column in columns):
            return self._data_frame(batch.replace_schema_metadata(self.schema.metadata), index())
        arrays = (column.to_numpy() for column in columns)
        return PlainFrame(dict(zip(self.plain_labels, arrays, strict=True)), batch.num_rows, index)

    def _nulls(self, name: str, rows: int) -> Any:
        arrow = require("pyarrow")
        nulls = arrow.nulls(rows, self.schema.field(name).type)
        if name not in self.categories:
            return nulls
        return type(nulls).from_arrays(nulls.indices, self.categories[name], ordered=nulls.type.ordered)

    def _data_frame(self, batch: Any, index: pd.Index | None) -> pd.DataFrame:
        frame = self._converted(batch)
        if index is not None:
            frame = frame if self.columns else pd.DataFrame(index=index)
            frame.index = index
        return with_index_as_columns(frame) if self.tidy else frame

    def _converted(self, batch: Any) -> pd.DataFrame:
        arrow = require("pyarrow")
        masked = {
            arrow.from_numpy_dtype(dtype.numpy_dtype): dtype
            for dtype in (
                _MASKED_DTYPES if self.tidy and any(one.null_count for one in batch.columns) else []
            )
        }
        # Columns in blocks of their own are not copied.
        frame = batch.to_pandas(types_mapper=masked.get, split_blocks=True, use_threads=False)
        for name in frame.columns if self.with_nulls else []:
            dtype = frame[name].dtype
            if str(name) in self.with_nulls and isinstance(dtype, np.dtype) and dtype.kind in "iub":
                frame[name] = frame[name].astype(object if dtype.kind == "b" else "float64")
        return frame


@dataclass(frozen=True)
class ParquetParts:
    """One file, or a folder of files that have the same columns. `tidy` is `ParquetPartition`'s."""

    files: Sequence[Path]
    tidy: bool

    @cached_property
    def schema(self) -> Any:
        return completed(schema_of(self.files[0]), self.files[1:])

    @cached_property
    def _row_groups(self) -> list[_RowGroup]:
        groups = []
        for path in self.files:
            with open_parquet(path) as file:
                schema = file.schema_arrow  # converted anew at each use
                if not fits(schema, self.schema):
                    raise ValueError(f"{path.name} has other columns or types than {self.files[0].name}.")
                leaves = {file.schema.column(number).path: number for number in range(len(file.schema))}
                untyped = untyped_columns(schema)
                groups += [
                    _RowGroup(path.absolute(), number, file.metadata.row_group(number), leaves, untyped)
                    for number in range(file.num_row_groups)
                ]
        return groups

    @property
    def rows(self) -> int:
        return sum(group.metadata.num_rows for group in self._row_groups)

    def _chunks(self, name: str) -> Iterator[Any]:
        return (group.chunk(name) for group in self._row_groups if name in group.leaves)

    def _is_widened(self, name: str) -> bool:
        """Whether this is a column of integers or booleans with a null somewhere."""
        types, stored = require("pyarrow").types, self.schema.field(name)
        is_narrow = stored.nullable and (types.is_integer(stored.type) or types.is_boolean(stored.type))
        return is_narrow and any(group.has_nulls(name) for group in self._row_groups if name in group.leaves)

    def _categories(self, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Those of each categorical column that some file holds untyped, from the first rows with a type."""
        is_categorical = require("pyarrow").types.is_dictionary
        for name in set().union(*(group.untyped for group in self._row_groups)).intersection(columns):
            typed = [one for one in self._row_groups if one.metadata.num_rows and name not in one.untyped]
            if typed and is_categorical(self.schema.field(name).type):
                with open_parquet(typed[0].path) as file:
                    first = next(file.iter_batches(1, row_groups=[typed[0].number], columns=[name]))
                yield name, first.column(0).dictionary

    def row_bytes(self, columns: Sequence[str]) -> float:
        """About how much memory a row of these columns takes, with its number."""
        is_number = require("pyarrow").types.is_primitive
        others = {one.name for one in self.schema if not is_number(one.type)}.intersection(columns)
        stored = sum(chunk.total_uncompressed_size for name in others for chunk in self._chunks(name))
        return 8 * (len(columns) + 1) + 32 * len(others) + stored / max(self.rows, 1)

    def _without_rows(self, names: Sequence[Hashable], with_index: bool) -> ParquetPartition:
        indexes = (self.schema.pandas_metadata or {}).get("index_columns", [])
        stored = [index for index in indexes if isinstance(index, str)]
        numbering = next((one for one in indexes if isinstance(one, dict) and len(self.files) == 1), {})
        known = set(self.schema.names)
        columns = [str(name) for name in names if str(name) in known]
        is_numbered = not stored or not (with_index or self.tidy)
        columns = list(dict.fromkeys(columns + ([] if is_numbered else stored)))
        with_nulls = frozenset(filter(self._is_widened, [] if self.tidy else columns))
        return ParquetPartition(
            self.schema, self.tidy, columns, with_nulls, numbering if is_numbered else None
        )

    def no_rows(self) -> pd.DataFrame:
        whole = replace(self._without_rows([], with_index=True), columns=self.schema.names)
        return whole.no_rows()

    def partitions(
        self, names: Sequence[Hashable], bounds: Sequence[Bound], nbytes: int, count: int, *, with_index: bool
    ) -> list[ParquetPartition]:
        """About `count` of them or more, unless that is 1. Row groups outside the `bounds` are left out."""
        empty = self._without_rows(names, with_index)
        row_bytes = self.row_bytes(empty.columns)
        # A power of two needs no padding, so a device on the host reads Arrow's buffers in place.
        rows = 1 << (max(int(nbytes / row_bytes), _FEWEST_ROWS).bit_length() - 1)
        wanted = list(self._wanted(bounds))
        total = sum(size for _, size in wanted)
        share = min(total / count, _LARGEST_PARTITION_BYTES / row_bytes) if count > 1 else total
        shares: list[list[_Run]] = [[]]
        filled = 0
        for run, size in wanted:
            if filled >= share:
                shares.append([])
                filled = 0
            last = shares[-1][-1] if shares[-1] else None
            # Neighbouring row groups are read together, so that parts are not smaller than they may be.
            # A reader holds its last part while it decodes the next, so a run ends with a part if it can.
            follows = last and last.path == run.path and last.groups[-1] + 1 == run.groups[0]
            if last and follows and (run.start - last.start) % rows:
                last.groups.extend(run.groups)
            else:
                shares[-1].append(run)
            filled += size
        labels, categories = _plain_labels(empty), dict(self._categories(empty.columns))
        common = replace(empty, rows=rows, plain_labels=labels, categories=categories)
        return [replace(common, runs=runs) for runs in shares]

    def _wanted(self, bounds: Sequence[Bound]) -> Iterator[tuple[_Run, int]]:
        """Each row group that may have rows within the bounds, with its size."""
        # Statistics follow the order of the text, and an ordered categorical has its own.
        ordered = {one.name for one in self.schema if getattr(one.type, "ordered", False)}
        bounds = [bound for bound in bounds if bound.comparison == "eq" or str(bound.column) not in ordered]
        start = 0
        for group in self._row_groups:
            rows = group.metadata.num_rows
            if rows and not any(map(group.is_outside, bounds)):
                yield _Run(group.path, start, [group.number]), rows
            start += rows


def _plain_labels(partition: ParquetPartition) -> list[Hashable] | None:
    """The columns' labels, if they are all numbers that pandas takes as they are."""
    if partition.numbering is None or partition.with_nulls:
        return None
    frame = partition.no_rows()
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes)
    return list(frame.columns) if is_plain and frame.shape[1] == len(partition.columns) else None


def release_memory() -> None:
    """Arrow keeps freed memory for each thread, and the next query's threads are other ones."""
    require("pyarrow").default_memory_pool().release_unused()


_MASKED_DTYPES = [
    pd.api.types.pandas_dtype(name)
    for name in ("boolean", *(f"{u}Int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))
]
