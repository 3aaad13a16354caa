"""Read a CSV file a part at a time, and cut it into partitions that can be read side by side.

pandas types each part by its own values, and a cut may fall inside a quoted value. Neither shows until the
rows are read. So readers report their `Findings`, and a query whose earlier parts were wrong starts again.
"""

from __future__ import annotations

import codecs
import copy
import io
import itertools
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tpuapps.storage import csv_values
from tpuapps.storage.csv_layout import FENCE, SAMPLE_BYTES, Layout, padded_columns
from tpuapps.storage.tables import examine_csv, parsing, reading
from tpuapps.storage.text_files import MAX_LINE_BYTES, BlockReader, decompressed, line_blocks

Blocks = Generator[bytes, None, None]

_HEAD_ROWS = 256
_USUAL_COMPRESSION = 5
_BYTES_PER_PARSED_FIELD = 32
_LARGEST_PARTITION_BYTES = 1 << 25
# In these, a line feed's byte is always a line feed.
_CUTTABLE_ENCODINGS = {"ascii", "utf-8", "utf-8-sig", "cp1252", "iso8859-1"}


class ReadAgain(Exception):
    """A later part of a file showed that earlier ones were misread. The next reading will get it right."""


@dataclass
class Findings:
    """What reading some parts has shown of a file.

    `text` columns mix kinds of values, and `padded` ones, by position, hold codes with leading zeros.
    `blank` columns were passed on empty, and so as numbers, before their type was known.
    In some part, the `placeholders` columns held only texts such as `-`, which were read as nulls.
    """

    text: set[Hashable] = field(default_factory=set)
    padded: set[int] = field(default_factory=set)
    blank: set[Hashable] = field(default_factory=set)
    placeholders: set[Hashable] = field(default_factory=set)
    types: dict[Hashable, tuple[str, Any]] = field(default_factory=dict)
    has_bad_cut: bool = False
    notes: list[str] = field(default_factory=list)

    def absorb(self, other: Findings) -> bool:
        """Take in other findings. Gives whether the parts read so far are still right."""
        before = len(self.text), len(self.padded), self.has_bad_cut
        self.text |= other.text
        self.padded |= other.padded
        self.blank |= other.blank
        self.placeholders |= other.placeholders
        self.has_bad_cut |= other.has_bad_cut
        for name, (kind, dtype) in other.types.items():
            # Integers may become floats, but no more may change.
            if self.types.setdefault(name, (kind, dtype))[0] != kind:
                self.text.add(name)
        mistyped = {name for name in self.blank if name in self.types and not self.is_numeric(name)}
        self.blank -= mistyped
        return not mistyped and before == (len(self.text), len(self.padded), self.has_bad_cut)

    def is_numeric(self, name: Hashable) -> bool:
        dtype = self.types[name][1]
        return dtype.kind in "iufb" and not isinstance(dtype, pd.BooleanDtype)


@dataclass(frozen=True, eq=False)
class CsvParts:
    """A file as its start shows it. `opening` is the text of the header and the first row, if known."""

    path: Path
    tidy: bool
    encoding: str
    errors: str
    layout: Layout
    opening: bytes
    lines_before: int
    line_bytes: float
    is_compressed: bool
    is_cuttable: bool

    @classmethod
    def of(cls, path: Path, options: Mapping[str, Any], *, tidy: bool) -> CsvParts:
        with reading(path), path.open("rb") as file, decompressed(path) as stream:
            raw = stream.read(4 * SAMPLE_BYTES)
            content, layout, encoding = examine_csv(raw, path, dict(options), tidy=tidy, is_whole=False)
            is_compressed = file.read(8) != raw[:8]
        opening = content[layout.start : layout.start + layout.opening_bytes]
        is_plain = codecs.lookup(encoding).name in _CUTTABLE_ENCODINGS and b"\0" not in raw and b"\n" in raw
        return cls(
            path.absolute(),
            tidy,
            encoding,
            options.get("encoding_errors", "strict"),
            layout,
            opening,
            lines_before=content.count(b"\n", 0, layout.start),
            line_bytes=len(content) / (content.count(b"\n") + 1),
            is_compressed=is_compressed,
            is_cuttable=is_plain and opening.endswith(b"\n") and not (is_compressed or layout.is_fenced),
        )

    @cached_property
    def head(self) -> pd.DataFrame:
        """The first rows, under the names that the file gives."""
        with reading(self.path), self.chunks(self.blocks(0, None), _HEAD_ROWS, {}) as chunks:
            return next(chunks)

    def rows_within(self, nbytes: int) -> int:
        """How many rows fit in so many bytes while they are parsed."""
        return max(int(nbytes / (2 * self.line_bytes + _BYTES_PER_PARSED_FIELD * self.head.shape[1])), 256)

    @property
    def estimated_rows(self) -> float:
        return self.path.stat().st_size * (_USUAL_COMPRESSION if self.is_compressed else 1) / self.line_bytes

    def partitions(
        self, names: Sequence[Hashable], nbytes: int, count: int, findings: Findings
    ) -> list[CsvPartition]:
        """About `count` of them or more, unless that is 1 or the file cannot be cut."""
        starts = [0]
        if count > 1 and self.is_cuttable and not findings.has_bad_cut and self.is_numbered:
            size = self.path.stat().st_size
            step = min(size // count + 1, _LARGEST_PARTITION_BYTES)
            starts += range(self.layout.start + len(self.opening) + len(codecs.BOM_UTF8) + step, size, step)
        known = replace(copy.deepcopy(findings), blank=set())
        return [
            CsvPartition(self, names, self.rows_within(nbytes), known, start, stop)
            for start, stop in itertools.zip_longest(starts, starts[1:])
        ]

    @property
    def is_numbered(self) -> bool:
        """Whether all the fields are columns, and none the index."""
        index = self.layout.options.get("index_col")
        return isinstance(self.head.index, pd.RangeIndex) and (index is None or index is False)

    def blocks(self, start: int, stop: int | None) -> Blocks:
        """The opening, then the text of the later lines that begin between two places in the file."""
        yield self.opening
        with decompressed(self.path) as stream:
            nbytes = None
            if start or stop is not None:
                last = None if stop is None else _next_line(stream, stop)
                first = _next_line(stream, start)
                nbytes = None if last is None else last - first
            skipped = 0 if start else self.layout.start + len(self.opening)
            lines = _after(skipped, line_blocks(stream, self.encoding, self.errors, nbytes))
            yield from _before_last_fence(lines) if self.layout.is_fenced else lines

    @contextmanager
    def chunks(self, blocks: Blocks, rows: int, options: dict[str, Any]) -> Iterator[Any]:
        with (
            parsing(self.lines_before),
            io.BufferedReader(BlockReader(blocks)) as text,
            pd.read_csv(text, **{**self.layout.options, **options}, chunksize=rows) as chunks,
        ):
            yield chunks


def _after(skipped: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        yield block[skipped:]
        skipped = max(skipped - len(block), 0)


def _before_last_fence(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The text from a fence on is held back, until another fence shows that it belongs to the table."""
    held: list[bytes] = []
    for block in blocks:
        before, fence, after = block.rpartition(FENCE)
        if fence:
            yield b"".join([*held, before])
            held = [fence + after]
        elif held:
            held.append(block)
        else:
            yield block


def _next_line(stream: Any, place: int) -> int:
    """Go to the first line that begins at `place` or after it."""
    stream.seek(max(place - 1, 0))
    if place:
        stream.readline(MAX_LINE_BYTES)
    return stream.tell()


@dataclass(frozen=True, eq=False)
class CsvPartition:
    """Some columns of the lines that begin in `file[start:stop]`. `known` is what earlier readings found."""

    file: CsvParts
    names: Sequence[Hashable]
    rows: int
    known: Findings
    start: int
    stop: int | None

    def frames(self, findings: Findings) -> Iterator[pd.DataFrame]:
        """At least one. What they show goes into `findings`, and `ReadAgain` is raised if it matters."""
        findings.absorb(self.known)
        with reading(self.file.path):
            try:
                yield from self._frames(findings)
            except ValueError:
                if not self.start and self.stop is None:
                    raise
                # Read in one piece, the file is either right or gives an error with the right line number.
                findings.has_bad_cut = True
                raise ReadAgain from None

    def _frames(self, findings: Findings) -> Iterator[pd.DataFrame]:
        file, options = self.file, self._options()
        padded: set[int] = set()
        repeated = 0
        if self.start:
            # After a cut, the opening serves only to give the columns their names and types.
            with file.chunks((block for block in [file.opening]), self.rows, options) as chunks:
                repeated = len(self._tidied(next(chunks), findings))
        with file.chunks(self._watched(padded), self.rows, options) as chunks:
            for chunk in chunks:
                chunk = self._tidied(chunk, findings)
                if not findings.absorb(self._examine(chunk, findings, padded)):
                    raise ReadAgain
                yield chunk.iloc[repeated:] if repeated else chunk
                repeated = 0

    def _tidied(self, chunk: pd.DataFrame, findings: Findings) -> pd.DataFrame:
        if self.file.tidy:
            text = {name for name, (kind, _) in findings.types.items() if kind == "O"} | findings.text
            written = {
                csv_values.tidy_name(name) for name, dtype in chunk.dtypes.items() if dtype.kind == "O"
            }
            chunk, notes = csv_values.tidy_part(chunk, self.names, text, self.file.layout.options)
            findings.placeholders |= {
                name for name in self.names if name in written and chunk[name].isna().all()
            }
            findings.notes += [note for note in notes if note not in findings.notes]
        return chunk

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        labels = self.file.head.columns
        labels = map(csv_values.tidy_name, labels) if self.file.tidy else labels
        return {label: position for position, label in enumerate(labels)}

    def _options(self) -> dict[str, Any]:
        known, tidy = self.file.layout.options, self.file.tidy
        options: dict[str, Any] = {}
        if not tidy and self.file.is_numbered and not known.keys() & {"usecols", "index_col"}:
            options["usecols"] = [self._positions[name] for name in self.names] or [0]
        # Tidied names may differ from those in the file, so columns go by position there.
        labels = [*(self._positions[name] if tidy else name for name in self.known.text), *self.known.padded]
        if labels and isinstance(known.get("dtype", {}), dict):
            options["dtype"] = {**dict.fromkeys(labels, "string" if tidy else str), **known.get("dtype", {})}
        return options

    def _watched(self, padded: set[int]) -> Blocks:
        """The text, while noting in `padded` the wanted columns that turn out to have leading zeros."""
        layout, blocks = self.file.layout, self.file.blocks(self.start, self.stop)
        if layout.fields is None:
            yield from blocks
            return
        wanted = {self._positions[name] for name in self.names}
        wanted -= {*layout.options.get("dtype", ()), *self.known.padded}
        yield next(blocks)
        # Without an opening, the header is among the lines, and a name such as 01 is not a code.
        has_header = not self.file.opening
        for block in blocks:
            rows = block.lstrip().partition(b"\n")[2] if has_header else block
            has_header = has_header and not block.strip()
            if wanted:
                padded |= wanted & padded_columns(rows, layout.fields)
            yield block

    def _examine(self, chunk: pd.DataFrame, findings: Findings, padded: set[int]) -> Findings:
        """What a part shows. Its empty columns are given the type that they have elsewhere."""
        shown = Findings(padded=padded)
        for name in self.names:
            column = chunk[name]
            if name in findings.text:
                continue
            if not column.isna().all():
                shown.types[name] = _kind(column), column.dtype
            elif name in findings.types and not findings.is_numeric(name):
                chunk[name] = pd.Series(None, chunk.index, findings.types[name][1])
            else:
                shown.blank.add(name)
        return shown


def _kind(column: pd.Series) -> str:
    if column.dtype.kind in "iuf":
        return "number"
    is_flags = column.dtype == object and pd.api.types.infer_dtype(column) == "boolean"
    return "b" if is_flags else column.dtype.kind
