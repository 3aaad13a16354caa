"""One pass over text files decides their types. It keeps the rows if they fit, or else where they lie."""

from __future__ import annotations

import collections
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from tpuapps.runtime import cores, settings
from tpuapps.storage.csv.chunks import CHUNK_BYTES, Chunk, Found, Text, opening, unfenced
from tpuapps.storage.csv.columns import Column, choose
from tpuapps.storage.csv.layout import find_layout
from tpuapps.storage.csv.records import BadRow, Malformed, Records, Types
from tpuapps.storage.csv.values import WHOLE
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import JsonLines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import Contents, Local, Request, Stretch, runs, spare_bytes, starts, united


@dataclass(eq=False)
class _Scan:
    """`columns` are those of text. `stored` has all the names, with the types of JSON's other values."""

    spare: int
    columns: dict[str, Column] = field(default_factory=dict)
    stored: pa.Schema = field(default_factory=lambda: pa.schema([]))

    def plain_types(self, source: Text) -> Types:
        types = {name: self.columns[name].plain_type for name in source.parser.names if name in self.columns}
        return {name: type for name, type in types.items() if type is not None}

    def add(self, source: Text) -> list[Chunk]:
        chunks, notes = [], source.parser.layout.notes
        self.stored = united([self.stored, pa.schema(dict.fromkeys(source.parser.names, pa.null()))])
        # Chunks that are under way may rule out more readings, which only means some work in vain.
        tasks = ((chunk, text, self.columns, self.plain_types(source)) for chunk, text in source.chunks())
        workers = max(min(cores(), self.spare // (8 * CHUNK_BYTES)), 1)
        for chunk, found, noted in _in_threads(source.read, tasks, workers):
            notes += noted if not any(note.startswith("rows such as") for note in notes) else []
            self._take_in(source, chunk, found)
            chunks.append(replace(chunk, kept=Local(found)) if self.spare >= 0 else chunk)
        return chunks

    def _take_in(self, source: Text, chunk: Chunk, found: Found) -> None:
        arrays = {name: readings[None] for name, readings in found.items()}
        if source.is_json:
            types = {name: pa.null() if one.type == pa.string() else one.type for name, one in arrays.items()}
            self.stored = united([self.stored, pa.schema(types)])
        for name, array in arrays.items():
            if array.type == pa.string() or not source.is_json:
                self.columns[name] = self.columns.get(name) or source.new_column(name)
                self.columns[name].add(array, found[name], partial(source.place, chunk.offset))
            if len(found[name]) > 1:
                del found[name][None]
            self.spare -= next(iter(found[name].values())).get_total_buffer_size()
        if not source.is_json and source.options.na_values is None:
            is_spelled = any("placeholder" in one.marks and one.is_plain for one in self.columns.values())
            for name, array in arrays.items() if is_spelled or not chunk.offset >> 20 else ():
                self.columns[name].note_nulls(array, ["\\N", "NA", "NULL"] if is_spelled else ["\\N"])


def _in_threads(work: Callable[..., Any], tasks: Iterator[tuple[Any, ...]], workers: int) -> Iterator[Any]:
    """In order, and with few tasks under way. The first runs alone, since it spares the others much work."""
    yield from itertools.starmap(work, itertools.islice(tasks, 1 if workers > 1 else None))
    with ThreadPoolExecutor(workers) as pool:
        waiting: collections.deque[Any] = collections.deque()
        for task in tasks:
            waiting.append(pool.submit(work, *task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _dialects(file: File, options: Options) -> Iterator[Records | JsonLines]:
    """The ways to split a file, the usual one first: quotes doubled, then escaped, then ordinary letters."""
    if file.format == "JSON":
        yield JsonLines()
        return
    sample = opening(unfenced(file, options.encoding))
    yield Records(usual := find_layout(sample, options), options)
    others = [replace(options, sep=usual.sep, escape="\\")] if options.escape is None and usual.quote else []
    if options.quote is None and usual.sep in ("\t", "|") and not usual.quotes_all:
        others.append(replace(options, sep=usual.sep, quote=""))
    yield from (Records(find_layout(sample, other), options, allows_short_rows=False) for other in others)


def _scan_file(file: File, options: Options, before: _Scan) -> tuple[_Scan, Text, list[Chunk]]:
    errors = []
    for parser in _dialects(file, options):
        source = Text(file, options, parser)
        state = replace(before, columns={name: replace(one) for name, one in before.columns.items()})
        try:
            return state, source, state.add(source)
        except BadRow as error:
            errors.append(ValueError(f"{source.place(error.offset)} {error}"))
            if not isinstance(error, Malformed):
                raise errors[-1] from None
    raise errors[0]


def scan(files: Sequence[File], options: Options, *, is_sheet: bool = False) -> list[Contents]:
    """The files' contents, which all have one schema."""
    state, scanned, unnamed, notes = _Scan(spare_bytes()), [], set[str](), []
    for file in files:
        with reading(file.path):
            state, source, chunks = _scan_file(file, options, state)
        scanned.append((source, chunks))
        names, layout = source.parser.names, source.parser.layout
        unnamed.update(name for name, given in zip(names, layout.names, strict=True) if not given)
        notes += [f"{file.path}: {note}" for note in layout.notes]
    if unknown := set(options.text or ()).difference(known := state.stored.names):
        raise ValueError(f"text names {unknown.pop()!r}, but the columns are {', '.join(known)}.")
    chosen = choose(state.columns, options.decimal, layout.sep, is_sheet)
    notes += [f"{file.path}: column {name!r} {one.note}" for name, one in state.columns.items() if one.note]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    types = {name: state.columns[name].types[how] if how else pa.string() for name, how in chosen.items()}
    schema = united([state.stored, pa.schema(types)])
    schema = pa.schema([one for one in schema if one.type != pa.null() or one.name not in unnamed])
    for name, how in chosen.items():
        state.columns[name] = Column({how: types[name]} if how else {}, is_plain=state.columns[name].is_plain)
    typed = {one.name: one.type for one in state.stored if one.type != pa.null()}
    return [_TextFile(*one, schema, state.columns, {**typed, **state.plain_types(one[0])}) for one in scanned]


@dataclass(frozen=True, eq=False)
class _TextFile:
    """Each of the `columns` has only its chosen reading left. `types` are those that Arrow may be given."""

    source: Text
    chunks: Sequence[Chunk]
    schema: pa.Schema
    columns: Mapping[str, Column]
    types: Types

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def stretches(self, request: Request) -> Iterator[Stretch]:
        names = [name for name in request.schema.names if self.schema.get_field_index(name) >= 0]
        shift = self.source.shift(self.chunks[-1]) if self.chunks else None
        share, first = (
            max(len(names), 1) / max(len(self.schema), 1),
            starts([one.rows for one in self.chunks]),
        )
        sizes = {at: share * chunk.size + 8 * len(names) * chunk.rows for at, chunk in enumerate(self.chunks)}
        is_at_hand = settings().cluster is None and all(one.kept.value for one in self.chunks)
        for run in runs(sizes, request.nbytes if is_at_hand or shift is not None else math.inf):
            part = replace(self, chunks=self.chunks[run[0] : run[-1] + 1])
            yield first[run[0]], part.rows, partial(part._tables, names, shift)

    def _tables(self, names: list[str], shift: int | None) -> Iterator[pa.Table]:
        again = self.source.chunks()
        columns = dict.fromkeys(self.columns, Column({})) | {name: self.columns.get(name) for name in names}
        for chunk in self.chunks:
            if (arrays := self._chosen(chunk.kept.value, names) if names else {}) is None:
                if shift is None:
                    text = next((text for one, text in again if one.offset == chunk.offset), b"")
                else:
                    with pa.OSFile(str(self.source.file.path)) as file:
                        text = file.read_at(chunk.size, shift + chunk.offset)
                parsed, found, _ = self.source.read(chunk, text, columns, self.types)  # type: ignore[arg-type]
                if (arrays := self._chosen(found, names)) is None or parsed.rows != chunk.rows:
                    raise ValueError("it has changed since it was opened. Run the query again.")
            yield pa.table({"": pa.nulls(chunk.rows), **arrays})

    def _chosen(self, found: Found | None, names: list[str]) -> dict[str, pa.Array] | None:
        """None if the values were not kept, or were read otherwise than the whole file turned out to need."""
        if found is None:
            return None
        arrays = {}
        for name in filter(found.__contains__, names):
            reading = next(iter(self.columns[name].types), None) if name in self.columns else None
            array, type = found[name].get(reading, found[name].get(None)), self.schema.field(name).type
            if array is None or (
                array.type not in (type, pa.null()) and (type.num_fields or pa.string() in (type, array.type))
            ):
                return None
            if array.type == WHOLE != type:  # only by way of text does Arrow find the nearest float
                array = array.cast(pa.string())
            if array.type != pa.null():
                arrays[name] = array if array.type == type else array.cast(type, safe=type != pa.float64())
        return arrays
