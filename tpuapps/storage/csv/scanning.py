"""One pass over text files decides their types. It keeps the rows if they fit, or else where they lie."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from tpuapps.runtime import cores, settings
from tpuapps.runtime.tiling.blocks import keep_freed_pages
from tpuapps.storage.csv import values
from tpuapps.storage.csv.chunks import CHUNK_BYTES, BadRow, Malformed, Text, opening, unfenced
from tpuapps.storage.csv.columns import Column, choose
from tpuapps.storage.csv.layout import Layout, find_layout
from tpuapps.storage.csv.records import Records
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import JsonLines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import (
    Contents,
    Local,
    Request,
    Stretch,
    require_one_spelling,
    runs,
    spare_bytes,
    united,
)

Found = dict[str, dict[str | None, pa.Array]]
"""For each column, its values under each reading that fits. Under None, they are as Arrow gave them."""


@dataclass(frozen=True)
class _Chunk:
    offset: int
    size: int
    is_last: bool
    rows: int
    found: Local


def _read(
    source: Text, readings: Callable[[str], Any], offset: int, text: bytes, is_last: bool
) -> tuple[_Chunk, list[str]]:
    try:
        table, notes = source.parse(text, is_last)
    except BadRow as error:
        error.offset += offset
        raise
    nulls = values.PLACEHOLDERS if source.options.na_values is None else ()
    found: Found = {}
    for name, stored in zip(table.column_names, table.columns, strict=True):
        array = stored.chunk(0) if stored.num_chunks == 1 else stored.combine_chunks()
        converted = values.read(array, readings(name), nulls) if array.type == pa.string() else {}
        found[name] = dict([(None, array), *converted.items()])
    return _Chunk(offset, len(text), is_last, len(table), Local(found)), notes


@dataclass(eq=False)
class _Scan:
    """`columns` are those of text. `stored` has all the names, with the types of JSON's other values."""

    spare: int
    columns: dict[str, Column]
    stored: pa.Schema = field(default_factory=lambda: pa.schema([]))

    def add(self, source: Text) -> list[_Chunk]:
        def column(name: str) -> Column:
            return self.columns.get(name) or Column(dict.fromkeys(source.readings, pa.null()))

        chunks, notes = list[_Chunk](), source.layout.notes
        self.stored = united([self.stored, pa.schema(dict.fromkeys(source.names, pa.null()))])
        # Chunks that are under way may rule out more readings, which only means some work in vain.
        read = partial(_read, source, lambda name: list(column(name).types))
        workers = max(min(cores(), self.spare // (8 * CHUNK_BYTES)), 1)
        if workers > 1:
            keep_freed_pages()
        for chunk, noted in _in_threads(read, source.chunks(), workers):
            notes += [note for note in noted if not any(old[:12] == note[:12] for old in notes)]
            if isinstance(source, JsonLines):
                types = {name: found[None].type for name, found in chunk.found.value.items()}
                types |= {name: pa.null() for name, type in types.items() if type == pa.string()}
                self.stored = united([self.stored, pa.schema(types)])
            for name, found in chunk.found.value.items():
                if (array := found[None]).type == pa.string():
                    self.columns[name] = column(name)
                    self.columns[name].add(array, found, partial(source.place, chunk.offset))
                    if not chunks and source.names and source.options.na_values is None:
                        self.columns[name].note_nulls(array)
                if len(found) > 1:
                    del found[None]
                self.spare -= next(iter(found.values())).get_total_buffer_size()
            chunks.append(chunk if self.spare >= 0 else replace(chunk, found=Local()))
        return chunks


def _in_threads(work: Callable[..., Any], tasks: Iterator[tuple[Any, ...]], workers: int) -> Iterator[Any]:
    """In order, and with few tasks under way."""
    with ThreadPoolExecutor(workers) as pool:
        waiting: collections.deque[Any] = collections.deque()
        for task in tasks:
            waiting.append(pool.submit(work, *task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _dialects(file: File, options: Options) -> Iterator[Text]:
    """The ways to split a file, the usual one first: quotes doubled, then escaped, then ordinary letters."""
    if file.format == "JSON":
        yield JsonLines(file, options, Layout("", "", ""))
        return
    sample = opening(unfenced(file, options.encoding))
    yield Records(file, options, usual := find_layout(sample, options))
    others = [replace(options, sep=usual.sep, escape="\\")] if options.escape is None and usual.quote else []
    if options.quote is None and usual.sep in ("\t", "|") and not usual.quotes_all:
        others.append(replace(options, sep=usual.sep, quote=""))
    yield from (Records(file, options, find_layout(sample, one), allows_short_rows=False) for one in others)


def _scan_file(file: File, options: Options, before: _Scan) -> tuple[_Scan, Text, list[_Chunk]]:
    errors = []
    for source in _dialects(file, options):
        state = replace(before, columns={name: replace(one) for name, one in before.columns.items()})
        try:
            return state, source, state.add(source)
        except BadRow as error:
            errors.append(ValueError(f"{source.place(error.offset)} {error}"))
            if not isinstance(error, Malformed):
                raise errors[-1] from None
    raise errors[0]


def scan(files: Sequence[File], options: Options) -> list[Contents]:
    """The files' contents. A column has one type in them all."""
    state = _Scan(spare_bytes(), {name: Column({}) for name in options.text or ()})
    scanned, unnamed, notes = {}, set[str](), []
    for file in files:
        with reading(file.path):
            state, source, scanned[source] = _scan_file(file, options, state)
        unnamed.update(
            name for name, given in zip(source.names, source.layout.names, strict=True) if not given
        )
        notes += [f"{file.path}: {note}" for note in source.layout.notes]
    if not (known := state.stored.names):
        raise ValueError("it holds no values, and so has no columns.")
    if unknown := set(options.text or ()).difference(known):
        raise ValueError(f"text names {unknown.pop()!r}, but the columns are {', '.join(known)}.")
    require_one_spelling([source.names for source in scanned])
    chosen = choose(state.columns, options.decimal, {source.layout.sep for source in scanned})
    notes += [f"{file.path}: column {name!r} {one.note}" for name, one in state.columns.items() if one.note]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    types = {name: state.columns[name].types[how] if how else pa.string() for name, how in chosen.items()}
    schema = united([state.stored, pa.schema(types)])
    schema = pa.schema([one for one in schema if one.type != pa.null() or one.name not in unnamed])
    typed = tuple(one for one in state.stored if one.type != pa.null())
    return [
        _TextFile(replace(one, known=typed) if isinstance(one, JsonLines) else one, chunks, schema, chosen)
        for one, chunks in scanned.items()
    ]


@dataclass(frozen=True, eq=False)
class _TextFile:
    source: Text
    chunks: Sequence[_Chunk]
    schema: pa.Schema
    readings: Mapping[str, str | None]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def stretches(self, request: Request) -> Iterator[Stretch]:
        names = [name for name in request.schema.names if self.schema.get_field_index(name) >= 0]
        shift = self.source.shift(self.chunks[-1].offset + self.chunks[-1].size) if self.chunks else None
        share = max(len(names), 1) / max(len(self.schema), 1)
        sizes = {at: share * chunk.size + 8 * len(names) * chunk.rows for at, chunk in enumerate(self.chunks)}
        is_at_hand = settings().cluster is None and all(one.found.value for one in self.chunks)
        nbytes = request.nbytes if is_at_hand or shift is not None else math.inf
        for start, rows, run in runs([chunk.rows for chunk in self.chunks], sizes, nbytes):
            part = replace(self, chunks=self.chunks[run[0] : run[-1] + 1])
            yield start, rows, partial(part._tables, names, shift)

    def _tables(self, names: list[str], shift: int | None) -> Iterator[pa.Table]:
        again = self.source.chunks()
        readings = {name: [how] for name in names if (how := self.readings.get(name))}
        for chunk in self.chunks:
            if (arrays := self._chosen(chunk.found.value, names) if names else {}) is None:
                if shift is None:
                    text = next((text for offset, text, _ in again if offset == chunk.offset), b"")
                else:
                    with pa.OSFile(str(self.source.file.path)) as file:
                        text = file.read_at(chunk.size, shift + chunk.offset)
                new, _ = _read(
                    self.source, lambda one: readings.get(one, ()), chunk.offset, text, chunk.is_last
                )
                if (arrays := self._chosen(new.found.value, names)) is None or new.rows != chunk.rows:
                    raise ValueError("it has changed since it was opened. Run the query again.")
            yield pa.table({"": pa.nulls(chunk.rows), **arrays})

    def _chosen(self, found: Found | None, names: list[str]) -> dict[str, pa.Array] | None:
        """None if the values were not kept, or were read otherwise than the whole file turned out to need."""
        if found is None:
            return None
        arrays = {}
        for name in filter(found.__contains__, names):
            array = found[name].get(self.readings.get(name), found[name].get(None))
            type = self.schema.field(name).type
            if array is None or (
                array.type not in (type, pa.null()) and (type.num_fields or pa.string() in (type, array.type))
            ):
                return None
            if array.type == values.WHOLE != type:  # only by way of text does Arrow find the nearest float
                array = array.cast(pa.string())
            if array.type != pa.null():
                arrays[name] = array if array.type == type else array.cast(type, safe=type != pa.float64())
        return arrays
