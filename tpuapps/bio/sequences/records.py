"""The container for sequences: all letters in one array, with names beside them."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, overload

import numpy as np

from tpuapps.runtime import format_bytes, host_memory, settings

_LEAST_SPILL_BYTES, _MOST_SPILL_BYTES = 1 << 20, 1 << 28
# What a record takes in memory besides its letters and the characters of its title.
_RECORD_BYTES = 160
_ENTRIES_PER_CHUNK = 256

Entry = tuple[str, str, bytes, bytes | None]
"""Identifier, description, letters, and one Phred value a letter where there are any."""


class Chunk(NamedTuple):
    """Some records, with their letters end to end. Without `ids`, more letters of the record before."""

    ids: Sequence[str]
    descriptions: Sequence[str]
    lengths: Sequence[int]
    letters: bytes
    qualities: bytes | None = None

    @property
    def name_bytes(self) -> int:
        return _RECORD_BYTES * len(self.ids) + sum(map(len, self.descriptions))


class Record(NamedTuple):
    """One sequence. `description` is the whole title line, and `quality` holds Phred integers or is None.

    >>> Record("r1", "r1 first read", "ACGT", None).sequence
    'ACGT'
    """

    id: str
    description: str
    sequence: str
    quality: list[int] | None


class Spool:
    """Collects bytes in memory, and in a temporary file once they pass a quarter of `memory_limit`."""

    def __init__(self) -> None:
        limit = settings().memory_limit or host_memory()
        self._most = min(max(limit // 4, _LEAST_SPILL_BYTES), _MOST_SPILL_BYTES)
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > self._most:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `finish`)
            self._file.write(self._buffer)
            self._buffer.clear()

    def finish(self) -> np.ndarray:
        """Everything written, as an array that the system pages in from the file if there is one."""
        if self._file is None:
            return np.frombuffer(self._buffer, np.uint8)
        with self._file as file:
            file.write(self._buffer)
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, mode="r"))


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """Sequences as `bio.read` gives them: a read-only list of `Record`.

    A position gives a `Record`; a slice, a list of positions or a mask gives `Sequences`.

    >>> from tpuapps import bio
    >>> sequences = bio.Database({"a": "ACGT", "b": "GG"}).sequences
    >>> len(sequences), sequences.ids, sequences[1].sequence
    (2, ['a', 'b'], 'GG')
    """

    ids: list[str]
    descriptions: list[str]
    lengths: np.ndarray
    _starts: np.ndarray
    _letters: np.ndarray
    _qualities: np.ndarray | None

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Record]:
        return (self[position] for position in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Record: ...
    @overload
    def __getitem__(self, key: slice | list[int] | np.ndarray) -> Sequences: ...
    def __getitem__(self, key: int | slice | list[int] | np.ndarray) -> Record | Sequences:
        if isinstance(key, str):
            raise TypeError(f"Sequences are indexed by position. Use seqs[seqs.ids.index({key!r})].")
        if not isinstance(key, int | np.integer):
            return collect(self._entry(position) for position in np.arange(len(self))[key])
        name, description, letters, quality = self._entry(int(key))
        return Record(
            name, description, letters.decode("latin-1"), None if quality is None else list(quality)
        )

    def __repr__(self) -> str:
        return f"<Sequences: {len(self):,} records, {len(self._letters):,} letters>"

    def _entry(self, position: int) -> Entry:
        span = slice(self._starts[position], self._starts[position] + self.lengths[position])
        quality = None if self._qualities is None else self._qualities[span].tobytes()
        return self.ids[position], self.descriptions[position], self._letters[span].tobytes(), quality


def collect(entries: Iterable[Entry]) -> Sequences:
    """Pack a stream of entries. Qualities are kept only if every entry has them."""
    return join_chunks(as_chunks(entries))


def as_chunks(entries: Iterable[Entry]) -> Iterator[Chunk]:
    entries = iter(entries)
    while some := list(itertools.islice(entries, _ENTRIES_PER_CHUNK)):
        ids, descriptions, letters, qualities = zip(*some, strict=True)
        phred = None if None in qualities else b"".join(qualities)
        yield Chunk(ids, descriptions, list(map(len, letters)), b"".join(letters), phred)


def join_chunks(chunks: Iterable[Chunk]) -> Sequences:
    ids: list[str] = []
    descriptions: list[str] = []
    sizes: list[int] = []
    letters, qualities = Spool(), Spool()
    all_have_quality, name_bytes, room = True, 0, host_memory() // 2
    for chunk in chunks:
        name_bytes += chunk.name_bytes
        if name_bytes > room:
            raise MemoryError(
                f"The names of more than {len(ids):,} sequences take over {format_bytes(room)}, half of this "
                "machine's memory. Split the file, or pass its path as the database of bio.search."
            )
        if not chunk.ids:
            sizes[-1] += len(chunk.letters)
        ids += chunk.ids
        descriptions += chunk.descriptions
        sizes += chunk.lengths
        letters.write(chunk.letters)
        if chunk.qualities is None:
            all_have_quality = False
        else:
            qualities.write(chunk.qualities)
    lengths = np.array(sizes, np.int64)
    phred = qualities.finish()
    starts = np.cumsum(lengths) - lengths
    return Sequences(
        ids, descriptions, lengths, starts, letters.finish(), phred if all_have_quality else None
    )
