"""Some columns of a Parquet file, without the row groups that its statistics rule out."""

from __future__ import annotations

import datetime
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.core.optional import require
from tpuapps.runtime import cores
from tpuapps.storage.files import File
from tpuapps.storage.parts import Bound, Local, Request, Stretch, runs, without_views

_COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}
_TEXTS = (pa.string(), pa.large_string())
# Older releases fail at the end of some buffered columns, so they read a row group's column at once.
_BUFFER_BYTES = 1 << 16 if int(pa.__version__.partition(".")[0]) >= 23 else 0
_NANOSECOND_YEARS = [pa.scalar(datetime.datetime(year, 1, 1)).value for year in (1678, 2262)]


def _open(file: File, unit: str, **options: Any) -> Any:
    checked = {"page_checksum_verification": True, "buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    opener = require("pyarrow.parquet").ParquetFile
    return opener(file.binary, coerce_int96_timestamp_unit=unit, **checked, **options)


def int96_unit(files: Sequence[ParquetFile]) -> str:
    """INT96 has nanoseconds and any year, while 64 bits have room for only one of the two."""
    for file in files:
        if names := [leaf.path for leaf in file.leaves if leaf.physical_type == "INT96"]:
            if not set(names) <= set(file.schema.names):
                return "us"  # inside a list or a struct
            with _open(file.file, "us") as opened:
                for batch in opened.iter_batches(columns=names):
                    for times in batch.columns:
                        low, high = pc.min_max(times.cast(pa.int64())).as_py().values()
                        if low is not None and not _NANOSECOND_YEARS[0] < low <= high < _NANOSECOND_YEARS[1]:
                            return "us"
    return "ns"


class ParquetFile:
    def __init__(self, file: File, unit: str = "ns") -> None:
        try:
            with _open(file, unit) as opened:
                self.metadata, self.schema, self.leaves = opened.metadata, opened.schema_arrow, opened.schema
        except pa.ArrowInvalid as error:
            raise ValueError(f"{file.path.name} is damaged, or is not Parquet ({error})") from error
        if len(set(self.schema.names)) < len(self.schema):
            raise ValueError("two of its columns have the same name. Save it with different names.")
        self.groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
        self.file, self.unit, self.rows = file, unit, sum(group.num_rows for group in self.groups)

    def null_count(self, name: str) -> int | None:
        """None if the writer did not count them."""
        leaves = [number for number, leaf in enumerate(self.leaves) if leaf.path == name]
        found = [group.column(leaf).statistics for group in self.groups for leaf in leaves]
        is_counted = leaves and all(one is not None and one.has_null_count for one in found)
        return sum(one.null_count for one in found) if is_counted else None

    def stretches(self, request: Request) -> Iterator[Stretch]:
        names = [name for name in request.schema.names if name in self.schema.names]
        varying = {name for name in names if not pa.types.is_primitive(self.schema.field(name).type)}
        stored = {name: self._stored_bytes(name) for name in varying}
        row_bytes = 8 * max(len(names), 1) + 8 * len(varying) + sum(stored.values()) / max(self.rows, 1)
        # A power of two needs no padding, so a device on the host can read Arrow's buffers in place.
        rows = 1 << (int(min(max(request.nbytes / row_bytes, 256), 1 << 24)).bit_length() - 1)
        # Text that is not stored as codes takes four bytes for its length.
        texts = (name for name in names if without_views(self.schema.field(name).type) in _TEXTS)
        coded = [name for name in texts if name in request.dictionaries and stored[name] < 4 * self.rows]
        counts = [group.num_rows for group in self.groups]
        sizes = {number: counts[number] * row_bytes for number in self._within(request.bounds)}
        chosen = list(runs(counts, sizes, request.nbytes))
        # Where parts keep the cores busy, Arrow's threads would only hold on to memory.
        options = {"batch_size": rows, "columns": names, "use_threads": len(chosen) < cores()}
        read = functools.partial(_read, self.file, self.unit, Local(self.metadata), coded, options)
        return ((start, count, functools.partial(read, run)) for start, count, run in chosen)

    def _stored_bytes(self, name: str) -> int:
        leaves = [at for at, leaf in enumerate(self.leaves) if name in (leaf.path, leaf.path.split(".")[0])]
        return sum(group.column(at).total_uncompressed_size for group in self.groups for at in leaves)

    def _within(self, bounds: Sequence[Bound]) -> Sequence[int]:
        condition = as_condition(bounds, self.schema)
        if condition is None or self.file.content is not None:
            return range(len(self.groups))
        dataset = require("pyarrow.dataset")
        format = dataset.ParquetFileFormat(coerce_int96_timestamp_unit=self.unit)
        fragment = format.make_fragment(str(self.file.path), require("pyarrow.fs").LocalFileSystem())
        return [group.id for group in fragment.subset(condition).row_groups]


def _read(
    file: File, unit: str, metadata: Local, coded: list[str], options: dict[str, Any], groups: list[int]
) -> Iterator[pa.Table]:
    with _open(file, unit, metadata=metadata.value, read_dictionary=coded) as opened:
        missing = sum(opened.metadata.row_group(number).num_rows for number in groups)
        # Arrow cannot join the dictionaries of two row groups inside a list or a struct.
        is_nested = any(opened.schema_arrow.field(name).type.num_fields for name in options["columns"])
        for run in [[number] for number in groups] if is_nested else [groups]:
            for batch in opened.iter_batches(row_groups=run, **options):
                missing -= len(batch)
                for column in batch.columns:
                    texts = column.dictionary if pa.types.is_dictionary(column.type) else column
                    if texts.type in _TEXTS:  # Arrow takes any bytes for UTF-8, and its own check is slow
                        str(texts.buffers()[2] or b"", "utf-8")
                yield pa.Table.from_batches([batch]).select(options["columns"])
    if missing:
        raise ValueError("it is damaged: its pages hold other rows than its footer counts.")


def as_condition(bounds: Sequence[Bound], schema: pa.Schema) -> pc.Expression | None:
    """Those of the bounds that Arrow is sure to judge as a query does."""
    conditions = []
    for name, comparison, value in bounds:
        type = schema.field(name).type if name in schema.names else pa.null()
        if pa.types.is_dictionary(type) and (comparison == "=" or not type.ordered):
            type = type.value_type
        # Statistics leave out NaN, which SQL puts above every number.
        if pa.types.is_dictionary(type) or (pa.types.is_floating(type) and ">" in comparison):
            continue
        try:
            constant = pa.scalar(value, type)
            if value is not None and constant.as_py() == value:
                conditions.append(_COMPARISONS[comparison](pc.field(name), constant))
        except (pa.ArrowException, OverflowError, TypeError):
            continue  # the column's type cannot hold the constant
    return functools.reduce(operator.and_, conditions) if conditions else None
