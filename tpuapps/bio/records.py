"""The container for sequences: all letters in one array, with names beside them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, overload

import numpy as np

SPILL_BYTES = 1 << 28

Entry = tuple[str, str, bytes, bytes | None]
"""Identifier, description, letters, and one Phred value a letter where there are any."""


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
    """Collects bytes in memory, and in a temporary file once they pass `SPILL_BYTES`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > SPILL_BYTES:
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
    ids, descriptions, sizes = [], [], []
    letters, qualities = Spool(), Spool()
    all_have_quality = True
    for name, description, sequence, quality in entries:
        ids.append(name)
        descriptions.append(description)
        sizes.append(len(sequence))
        letters.write(sequence)
        if quality is None:
            all_have_quality = False
        else:
            qualities.write(quality)
    lengths = np.array(sizes, np.int64)
    phred = qualities.finish()
    starts = np.cumsum(lengths) - lengths
    return Sequences(
        ids, descriptions, lengths, starts, letters.finish(), phred if all_have_quality else None
    )
