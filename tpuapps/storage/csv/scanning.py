"""One pass over text files decides their types. It keeps the rows if they fit, or else where they lie."""

from __future__ import annotations

import collections
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from tpuapps.runtime import cores
from tpuapps.storage.arrow import InMemory
from tpuapps.storage.csv import records, values
from tpuapps.storage.csv.layout import find_layout
from tpuapps.storage.csv.records import BadRow, Malformed, Records
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import JsonLines
from tpuapps.storage.options import Options
from tpuapps.storage.parts import Contents, Local, Request, Stretch, runs, spare_bytes, starts, united

SAMPLE_BYTES = 1 << 20


def opening(blocks: Iterator[bytes]) -> bytes:
    """Enough whole blocks of a text to find its layout."""
    sample = b""
    for block in blocks:
        sample += block
        if len(sample) >= SAMPLE_BYTES and records.end_of_lines(sample):
            break
        if len(sample) > records.MAX_RECORD_BYTES:
            raise ValueError(
                f"a line is longer than {records.MAX_RECORD_BYTES >> 20} MB, so this is no table."
            )
    return sample


def unfenced(file: File, encoding: str | None, errors: str = "strict") -> Iterator[bytes]:
    """The text, up to the closing fence if it is a Markdown block. Such a text is small."""
    blocks = file.blocks(encoding, errors)
    first = next(blocks, b"")
    if fence := re.match(rb"\s*```.*\n", first):
        whole = b"".join(file.limited(itertools.chain([first], blocks)))
        first = whole[: closing if (closing := whole.rfind(b"```")) >= fence.end() else None]
    yield first
    yield from blocks


@dataclass(frozen=True, eq=False)
class _Text:
    """A file whose rows begin at byte `start` of its text."""

    file: File
    options: Options
    parser: Records | JsonLines
    start: int

    def chunks(self) -> Iterator[tuple[int, bytes, bool]]:
        """Each after its offset, and with whether it is the last that holds anything."""

        def body(skipped: int) -> Iterator[bytes]:
            for block in unfenced(self.file, self.options.encoding):
                yield block[skipped:]
                skipped = max(skipped - len(block), 0)

        held = None
        for offset, chunk in records.chunks(body(self.start), self.parser.end_of):
            if not self.parser.is_blank(chunk):
                if held:
                    yield *held, False
                held = offset, chunk
        if held:
            yield *held, True

    def line(self, offset: int, value: str = "") -> str:
        """The line of the first `value` from an offset on. Counting on the way would slow every read."""
        feeds, returns, left, after = 1, 1, self.start + offset, b""
        for block in self.file.blocks(self.options.encoding):
            after += block[max(left, 0) :]
            feeds, returns = (
                feeds + block.count(b"\n", 0, max(left, 0)),
                returns + block.count(b"\r", 0, max(left, 0)),
            )
            if (left := left - len(block)) <= 0 and (place := after.find(value.encode())) >= 0:
                feeds, returns = feeds + after.count(b"\n", 0, place), returns + after.count(b"\r", 0, place)
                break
        return f"line {max(feeds, returns)}"


@dataclass(frozen=True)
class _Chunk:
    offset: int
    size: int
    is_last: bool
    rows: int
    kept: Local


@dataclass(eq=False)
class _Scan:
    """`columns` are those of text, and `stored` has the types of JSON's other values."""

    options: Options
    readings: Sequence[str]
    nulls: Collection[str]
    spare: int
    columns: dict[str, values.Column] = field(default_factory=dict)
    stored: pa.Schema = field(default_factory=lambda: pa.schema([]))
    names: dict[str, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, source: _Text) -> list[_Chunk]:
        def work(offset: int, chunk: bytes, is_last: bool) -> tuple[Any, ...]:
            try:
                table, notes = source.parser.parse(chunk, is_last)
            except BadRow as error:
                error.offset += offset
                raise
            arrays = {
                name: _array(column) for name, column in zip(table.column_names, table.columns, strict=True)
            }
            texts = {name: array for name, array in arrays.items() if array.type == pa.string()}
            # Other chunks may rule out more meanwhile, which only means some work in vain.
            found = {
                name: values.read(array, list(self.column(name).types), self.nulls)
                for name, array in texts.items()
            }
            return _Chunk(offset, len(chunk), is_last, len(table), Local()), arrays, found, notes

        chunks = []
        self.names |= dict.fromkeys(source.parser.names)
        workers = max(min(cores(), self.spare // (8 * records.CHUNK_BYTES)), 1)
        for chunk, arrays, found, notes in _in_threads(work, source.chunks(), workers):
            self.names |= dict.fromkeys(arrays)
            self.notes += [f"{source.file.path}: {note}" for note in notes if not chunks or not self.notes]
            if others := {name: array.type for name, array in arrays.items() if name not in found}:
                self.stored = united([self.stored, pa.schema(others)])
            for name, readings in found.items():
                self.column(name).add(arrays[name], readings, partial(self._place, source, chunk.offset))
            kept = {name: found.get(name) or {None: array} for name, array in arrays.items()}
            self.spare -= sum(next(iter(one.values())).get_total_buffer_size() for one in kept.values())
            chunks.append(replace(chunk, kept=Local(kept)) if self.spare >= 0 else chunk)
        return chunks

    def column(self, name: str) -> values.Column:
        readings = () if name in (self.options.text or ()) else self.readings
        return self.columns.get(name) or self.columns.setdefault(
            name, values.Column(dict.fromkeys(readings, pa.null()))
        )

    @staticmethod
    def _place(source: _Text, offset: int, value: str) -> str:
        return f"cannot read {source.file.path}: {source.line(offset, value)}"


def _array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _in_threads(work: Callable[..., Any], tasks: Iterable[tuple[Any, ...]], workers: int) -> Iterator[Any]:
    """In order, and with few tasks under way. The first runs alone, since it spares the others much work."""
    tasks = iter(tasks)
    yield from itertools.starmap(work, itertools.islice(tasks, 1 if workers > 1 else None))
    with ThreadPoolExecutor(workers) as pool:
        waiting: collections.deque[Any] = collections.deque()
        for task in tasks:
            waiting.append(pool.submit(work, *task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _dialects(file: File, options: Options, is_json: bool) -> Iterator[_Text]:
    """The ways to read a file, the usual one first: quotes doubled, then escaped, then ordinary letters."""
    sample = opening(unfenced(file, options.encoding))
    if is_json:
        yield _Text(file, options, JsonLines(), 0)
        return
    usual = find_layout(sample, options)
    yield _Text(file, options, Records(usual, options), usual.start)
    others = [replace(options, sep=usual.sep, escape="\\")] if options.escape is None and usual.quote else []
    if options.quote is None and usual.sep in ("\t", "|") and not usual.quotes_all:
        others.append(replace(options, sep=usual.sep, quote=""))
    for other in others:
        layout = find_layout(sample, other)
        yield _Text(file, options, Records(layout, options, allows_short_rows=False), layout.start)


def scan(files: Sequence[File], options: Options, *, is_json: bool = False) -> list[Contents]:
    """The files' contents, which all have one schema."""
    readings = ["dates", "zoned"] if is_json else values.readings_for(options)
    nulls = () if is_json or options.na_values is not None else values.PLACEHOLDERS
    state, scanned = _Scan(options, readings, nulls, spare_bytes()), []
    for file in files:
        with reading(file.path):
            errors = []
            for source in _dialects(file, options, is_json):
                columns = {name: replace(one, marks=set(one.marks)) for name, one in state.columns.items()}
                trial = replace(state, columns=columns, names=dict(state.names), notes=[])
                try:
                    scanned.append((source, trial.add(source)))
                except BadRow as error:
                    errors.append(ValueError(f"{source.line(error.offset)} {error}"))
                    if isinstance(error, Malformed):
                        continue
                    raise errors[-1] from None
                state = trial
                break
            else:
                raise errors[0]
        for note in [*(f"{file.path}: {note}" for note in source.parser.notes), *state.notes]:
            warnings.warn(note, stacklevel=2)
    schema, chosen = _settle(state, [source for source, _ in scanned])
    contents = [_TextFile(source, chunks, schema, chosen, nulls) for source, chunks in scanned]
    return [one if one.source.file.content is None else one.in_memory() for one in contents]


def _settle(state: _Scan, sources: list[_Text]) -> tuple[pa.Schema, dict[str, str | None]]:
    if unknown := set(state.options.text or ()) - state.names.keys():
        raise ValueError(f"text names {unknown.pop()!r}, but the columns are {', '.join(state.names)}.")
    chosen = values.choose(state.columns, state.options, sources[0].parser.sep)
    types = {name: state.columns[name].types[how] if how else pa.string() for name, how in chosen.items()}
    for name, column in state.columns.items():
        if column.stray is not None:
            note = f"column {name!r} is read as text, because {column.stray!r} stands among its numbers."
            warnings.warn(f"{sources[0].file.path}: {note}", stacklevel=2)
    schema = united([pa.schema(dict.fromkeys(state.names, pa.null())), pa.schema(types), state.stored])
    unnamed = {name for source in sources for name in source.parser.unnamed}
    return pa.schema([one for one in schema if one.type != pa.null() or one.name not in unnamed]), chosen


@dataclass(frozen=True, eq=False)
class _TextFile:
    source: _Text
    chunks: Sequence[_Chunk]
    schema: pa.Schema
    chosen: Mapping[str, str | None]
    nulls: Collection[str]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def in_memory(self) -> InMemory:
        tables = [self._completed(table) for table in self._tables(self.schema.names, None)]
        return InMemory(pa.concat_tables([self.schema.empty_table(), *tables]))

    def _completed(self, table: pa.Table) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), table], promote_options="default")

    def stretches(self, request: Request) -> Iterator[Stretch]:
        names = [name for name in request.schema.names if name in self.schema.names]
        shift, first = self._shift(), starts([chunk.rows for chunk in self.chunks])
        share = max(len(names), 1) / len(self.schema)
        sizes = {at: share * chunk.size + 8 * len(names) * chunk.rows for at, chunk in enumerate(self.chunks)}
        for run in runs(sizes, request.nbytes if shift is not None else 1 << 62):
            part = replace(self, chunks=self.chunks[run[0] : run[-1] + 1])
            yield first[run[0]], part.rows, partial(part._tables, names, shift, request.nbytes)

    def _shift(self) -> int | None:
        """Where the rows begin in the file, if it holds the very bytes of its text."""
        source, last = self.source, self.chunks[-1] if self.chunks else None
        with source.file.open() as stream:
            mark = 3 if stream.peek(3).startswith(b"\xef\xbb\xbf") else 0
            is_plain = stream.seekable() and not re.search(rb"[\0\xfe\xff]", stream.peek(4)[:4])
        # Text in any other encoding would have changed its length.
        is_whole = last is not None and mark + source.start + last.offset + last.size == source.file.size
        return mark + source.start if is_plain and is_whole else None

    def _tables(self, names: list[str], shift: int | None, nbytes: int = 0) -> Iterator[pa.Table]:
        held: list[pa.Table] = []
        for table in self._chunk_tables(names, shift):
            if held and (
                table.schema != held[0].schema or not names or table.nbytes * (len(held) + 1) > nbytes
            ):
                yield pa.concat_tables(held) if len(held) > 1 else held[0]
                held = []
            held.append(table)
        if held:
            yield pa.concat_tables(held) if len(held) > 1 else held[0]

    def _chunk_tables(self, names: list[str], shift: int | None) -> Iterator[pa.Table]:
        again = self.source.chunks()
        for chunk in self.chunks:
            arrays = self._kept(chunk, names) if names else {}
            if arrays is None:
                if shift is None:
                    content = next((content for offset, content, _ in again if offset == chunk.offset), b"")
                else:
                    with pa.OSFile(str(self.source.file.path)) as file:
                        content = file.read_at(chunk.size, shift + chunk.offset)
                arrays = self._parsed(chunk, content, names)
            types = {name: self.schema.field(name).type for name in arrays}
            columns = {
                name: array.cast(types[name], safe=types[name] != pa.float64())
                for name, array in arrays.items()
                if array.type != pa.null()
            }
            yield pa.table(columns) if columns else pa.table({"": pa.nulls(chunk.rows)}).select([])

    def _kept(self, chunk: _Chunk, names: list[str]) -> dict[str, pa.Array] | None:
        """None if the values were not kept, or were read otherwise than the whole file turned out to need."""
        if (kept := chunk.kept.value) is None:
            return None
        arrays = {
            name: kept[name].get(self.chosen.get(name) if None not in kept[name] else None)
            for name in names
            if name in kept
        }
        is_right = all(
            array is not None and not (array.type.num_fields and array.type != self.schema.field(name).type)
            for name, array in arrays.items()
        )
        return arrays if is_right else None

    def _parsed(self, chunk: _Chunk, content: bytes, names: list[str]) -> dict[str, pa.Array]:
        stored = pa.schema(
            [(one.name, pa.string() if one.name in self.chosen else one.type) for one in self.schema]
        )
        table, _ = self.source.parser.parse(content, chunk.is_last, stored)
        arrays = {name: _array(table[name]) for name in names if name in table.schema.names}
        for name in arrays:
            if how := self.chosen.get(name):
                arrays[name] = values.read(arrays[name], [how], self.nulls).get(how)
        if len(table) != chunk.rows or any(array is None for array in arrays.values()):
            raise ValueError("it has changed since it was opened. Run the query again.")
        return arrays
