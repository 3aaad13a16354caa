"""Read some columns of Parquet files a part at a time, skipping the row groups that a filter rules out."""

from __future__ import annotations

import datetime
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tpuapps.core.optional import require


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
class ParquetParts:
    """One file, or a folder of files that have the same columns. With `nullable`, integers stay exact."""

    files: Sequence[Path]
    nullable: bool

    def _open(self, file: Path) -> Any:
        require("pyarrow")
        return require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)

    @cached_property
    def schema(self) -> Any:
        with self._open(self.files[0]) as file:
            return file.schema_arrow

    @cached_property
    def _row_groups(self) -> list[list[Any]]:
        """For each file, the metadata of its row groups."""
        groups = []
        for path in self.files:
            with self._open(path) as file:
                if not file.schema_arrow.equals(self.schema):
                    raise ValueError(f"{path.name} has other columns or types than {self.files[0].name}.")
                groups.append([file.metadata.row_group(number) for number in range(file.num_row_groups)])
        return groups

    @property
    def rows(self) -> int:
        return sum(group.num_rows for groups in self._row_groups for group in groups)

    def _chunks(self, name: str) -> list[Any]:
        chunks = (_chunk(group, name) for groups in self._row_groups for group in groups)
        return [chunk for chunk in chunks if chunk is not None]

    def row_bytes(self, names: Sequence[Hashable]) -> float:
        """About how much memory a row of these columns takes."""
        stored = sum(chunk.total_uncompressed_size for name in names for chunk in self._chunks(str(name)))
        is_text = (
            "string" in str(self.schema.field(str(name)).type)
            for name in names
            if str(name) in self.schema.names
        )
        return 8 * (len(names) + 1) + 32 * sum(is_text) + stored / max(self.rows, 1)

    def _to_pandas(self, table: Any) -> pd.DataFrame:
        """Each part gets the dtypes that the whole file would."""
        arrow = require("pyarrow")
        masked = {arrow.from_numpy_dtype(dtype.numpy_dtype): dtype for dtype in _MASKED_DTYPES}
        frame = table.to_pandas(types_mapper=masked.get if self.nullable else None)
        for name, dtype in frame.dtypes.items():
            if (
                not self.nullable
                and dtype.kind in "iub"
                and not isinstance(dtype, pd.api.extensions.ExtensionDtype)
            ):
                statistics = (chunk.statistics for chunk in self._chunks(str(name)))
                if any(one is not None and one.null_count for one in statistics):
                    frame[name] = frame[name].astype(object if dtype.kind == "b" else "float64")
        return frame

    def no_rows(self) -> pd.DataFrame:
        return self._to_pandas(self.schema.empty_table())

    def read(self, names: Sequence[Hashable], bounds: Sequence[Bound], rows: int) -> Iterator[pd.DataFrame]:
        """Frames of at most `rows` rows, with the stored index, or else numbered as in the whole table."""
        indexes = (self.schema.pandas_metadata or {}).get("index_columns", [])
        stored = [index for index in indexes if isinstance(index, str)]
        numbering = next((one for one in indexes if isinstance(one, dict) and len(self.files) == 1), {})
        columns = list(
            dict.fromkeys([*(str(name) for name in names if str(name) in self.schema.names), *stored])
        )
        for start, table in self._tables(columns, bounds, rows):
            frame = self._to_pandas(table)
            if not stored:
                first, step = numbering.get("start", 0), numbering.get("step", 1)
                places = pd.RangeIndex(first + start * step, first + (start + table.num_rows) * step, step)
                frame = frame.set_axis(places) if columns else pd.DataFrame(index=places)
                frame.index.name = numbering.get("name")
            yield frame

    def _tables(self, columns: list[str], bounds: Sequence[Bound], rows: int) -> Iterator[tuple[int, Any]]:
        start = 0
        for path, groups in zip(self.files, self._row_groups, strict=True):
            # Neighbouring row groups are read together, so that parts are not smaller than they may be.
            runs: list[tuple[int, list[int]]] = []
            for number, group in enumerate(groups):
                if not any(_excludes(bound, group) for bound in bounds):
                    if not runs or runs[-1][1][-1] != number - 1:
                        runs.append((start, []))
                    runs[-1][1].append(number)
                start += group.num_rows
            with self._open(path) as file:
                for offset, numbers in runs:
                    for batch in file.iter_batches(rows, row_groups=numbers, columns=columns):
                        yield offset, batch.replace_schema_metadata(self.schema.metadata)
                        offset += batch.num_rows


_MASKED_DTYPES = [
    pd.api.types.pandas_dtype(name)
    for name in ("boolean", *(f"{u}Int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))
]


def _chunk(group: Any, name: str) -> Any:
    chunks = (group.column(number) for number in range(group.num_columns))
    return next((chunk for chunk in chunks if chunk.path_in_schema == name), None)


def _excludes(bound: Bound, group: Any) -> bool:
    chunk = _chunk(group, str(bound.column))
    # A constant is rounded to float32 before it is compared with such a column.
    if chunk is None or chunk.physical_type == "FLOAT" or chunk.statistics is None:
        return False
    return chunk.statistics.has_min_max and bound.rules_out(chunk.statistics.min, chunk.statistics.max)
