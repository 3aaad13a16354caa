"""A table in a file, which a query reads whole if it is small and a part at a time if it is not."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from tpuapps.storage import csv_values
from tpuapps.storage.csv_parts import CsvParts, Findings
from tpuapps.storage.parquet_parts import Bound, Frame, ParquetParts, release_memory
from tpuapps.storage.tables import is_parquet, read_table, reading, warn

SMALL_FILE_BYTES = 1 << 21
# Parquet can hold a billion equal values in a small file.
_SMALL_TABLE_BYTES = 1 << 26
_WHOLE_FILE_OPTIONS = {"skipfooter", "engine", "converters", "parse_dates", "nrows"}


class Partition(Protocol):
    """Some columns of a stretch of a file. It pickles as a reference, so another process can read it."""

    def frames(self, findings: Findings) -> Iterator[Frame]:
        """At least one frame. Pass the `findings` to the file's `learn` afterwards."""


@dataclass(frozen=True, eq=False)
class _Whole:
    file: TableFile

    def frames(self, findings: Findings) -> Iterator[pd.DataFrame]:
        yield self.file.whole


@dataclass(frozen=True, eq=False)
class TableFile:
    """`options` and `tidy` are those of `read_table`."""

    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    tidy: bool = False
    _findings: Findings = field(default_factory=Findings)

    @cached_property
    def whole(self) -> pd.DataFrame:
        return read_table(self.path, tidy=self.tidy, **self.options)

    @cached_property
    def is_deferred(self) -> bool:
        """Whether the file is large enough, and plain enough, to be read only when a query runs."""
        if not self.path.exists() or not self._files:
            return False
        if not is_parquet(self.path):
            return self.nbytes >= SMALL_FILE_BYTES and not self.options.keys() & _WHOLE_FILE_OPTIONS
        if self.options and not self.tidy:
            return False
        return self.nbytes >= SMALL_FILE_BYTES or (
            self.path.is_file() and self._parquet_bytes > _SMALL_TABLE_BYTES
        )

    @property
    def _parquet_bytes(self) -> float:
        with reading(self.path):
            return self._parquet.rows * self._parquet.row_bytes(self._parquet.schema.names)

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
    def _parquet(self) -> ParquetParts:
        return ParquetParts(self._files, self.tidy)

    @cached_property
    def _csv(self) -> CsvParts:
        return CsvParts.of(self.path, self.options, tidy=self.tidy)

    @cached_property
    def head(self) -> pd.DataFrame:
        """A few rows or none, for the names of the columns and of the index."""
        if not is_parquet(self.path):
            return csv_values.tidy_names(self._csv.head) if self.tidy else self._csv.head
        with reading(self.path):
            return self._parquet.no_rows()

    def partitions(
        self,
        names: Sequence[Hashable],
        bounds: Sequence[Bound],
        nbytes: int,
        *,
        count: int = 1,
        with_index: bool = False,
        is_remote: bool = False,
    ) -> Sequence[Partition]:
        """The named columns in about `count` partitions, whose frames take about `nbytes` at most.

        Rows outside the `bounds` may be left out. Only `with_index` do the frames have the table's index.
        A text file that fits in a few frames is read whole, once for all queries, unless its reader
        `is_remote`.
        """
        if is_parquet(self.path):
            with reading(self.path):
                return self._parquet.partitions(names, bounds, nbytes, count, with_index=with_index)
        if not is_remote and self._csv.estimated_rows <= 4 * self._csv.rows_within(nbytes):
            return [_Whole(self)]
        # The number of a line is not known to a reader that starts after it.
        return self._csv.partitions(names, nbytes, 1 if with_index else count, self._findings)

    def release_memory(self) -> None:
        """Give back what the readers of the partitions kept for each other."""
        if is_parquet(self.path):
            release_memory()

    def learn(self, findings: Findings) -> bool:
        """Take in what a partition's reader found. Gives whether the frames so far were right."""
        notes = [note for note in findings.notes if note not in self._findings.notes]
        self._findings.notes.extend(notes)
        warn(self.path, notes)
        return self._findings.absorb(findings)

    def settle(self, names: Iterable[Hashable]) -> bool:
        """`learn`, after the last part, that those of the `names` that hold only placeholders are text."""
        text = self._findings.placeholders.intersection(names).difference(self._findings.types)
        return self._findings.absorb(Findings(text=text))
