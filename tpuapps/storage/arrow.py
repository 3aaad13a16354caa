"""Tables that are Arrow already: in memory, or in IPC (Feather) files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tpuapps.runtime import settings
from tpuapps.storage.files import File
from tpuapps.storage.parts import Contents, Request, Stretch, runs, unique_names, without_views


class InMemory:
    def __init__(self, table: pa.Table) -> None:
        self.table = table.rename_columns(unique_names(table.column_names))
        self.schema, self.rows = self.table.schema.with_metadata(table.schema.metadata or {}), len(table)

    def stretches(self, request: Request) -> Iterator[Stretch]:
        table = self.table.select([name for name in request.schema.names if name in self.schema.names])
        table = _copied_from_views(table)
        step = max(self.rows * request.nbytes // max(table.nbytes, 1), 1)
        for start in range(0, self.rows, step):
            rows = min(step, self.rows - start)
            piece = table.slice(start, rows)
            if settings().cluster is not None and piece.num_columns:
                piece = piece.take(np.arange(rows))  # a slice would pickle all that it was cut from
            yield start, rows, partial(iter, [piece])


def open_arrow(file: File) -> Contents:
    with file.open() as stream:
        is_stream = not stream.peek(6).startswith(b"ARROW1")
    if not is_stream and file.content is None:
        return _IpcFile(str(file.path))
    source = pa.memory_map(str(file.path)) if file.content is None else pa.BufferReader(file.content)
    tables = [] if is_stream else [pa.ipc.open_file(source).read_all()]
    while is_stream and source.tell() < source.size():  # streams may follow one another
        tables.append(pa.ipc.open_stream(source).read_all())
        if source.read_at(8, source.tell() - 8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise ValueError("the stream has no end mark, so it may be cut off. Copy it again.")
    table = pa.concat_tables(tables) if len(tables) > 1 else tables[0]
    table.validate(full=True)  # Arrow trusts the offsets in a file, and would crash on wrong ones
    return InMemory(table)


class _IpcFile:
    def __init__(self, path: str) -> None:
        with pa.memory_map(path) as source:
            schema = pa.ipc.open_file(source).schema
            reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(included_fields=[0]))
            self.counts = [len(reader.get_batch(number)) for number in range(reader.num_record_batches)]
        self.path, self.rows = path, sum(self.counts)
        self.schema = pa.schema(zip(unique_names(schema.names), schema.types, strict=True), schema.metadata)

    def stretches(self, request: Request) -> Iterator[Stretch]:
        wanted = {at: name for at, name in enumerate(self.schema.names) if name in request.schema.names}
        wanted = wanted or {0: self.schema.names[0]}
        sizes = {at: 16 * len(wanted) * rows for at, rows in enumerate(self.counts)}
        for start, rows, run in runs(self.counts, sizes, request.nbytes):
            yield start, rows, partial(_batches, self.path, run, wanted)


def _batches(path: str, numbers: list[int], columns: dict[int, str]) -> Iterator[pa.Table]:
    with pa.OSFile(path) as source:
        reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(included_fields=list(columns)))
        table = pa.Table.from_batches([reader.get_batch(number) for number in numbers])
    table.validate(full=True)
    yield _copied_from_views(table.rename_columns(list(columns.values())))


def _copied_from_views(table: pa.Table) -> pa.Table:
    for position, column in enumerate(table.columns):
        if (type := without_views(column.type)) != column.type:
            try:
                copy = column.cast(type)
            except pa.ArrowNotImplementedError:  # before pyarrow 18
                copy = pa.chunked_array([_through_python(one, type) for one in column.chunks], type)
            table = table.set_column(position, table.column_names[position], copy)
    return table


def _through_python(array: pa.Array, type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(type):
        values = _through_python(array.dictionary, type.value_type)
        return pa.DictionaryArray.from_arrays(array.indices, values, ordered=type.ordered)
    return pa.array(array.to_pylist(), type)
