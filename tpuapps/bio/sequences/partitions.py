"""A file of sequences in parts, so that only one part at a time takes memory."""

from __future__ import annotations

import os
import pickle
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from tpuapps.bio.sequences.reading import read_chunks
from tpuapps.bio.sequences.records import Chunk
from tpuapps.bio.sequences.textfile import Borrowed
from tpuapps.runtime import cores, settings

Part = Callable[[], Iterable[Chunk]]
"""Reads some whole records."""

_LEAST_BYTES, _MOST_BYTES, _MOST_PART_BYTES = 1 << 12, 1 << 26, 1 << 23
_STARTS_AS_PLAIN_FASTA = re.compile(rb"(\xef\xbb\xbf)?>[^\r\n\0]*\r?\n")
_SCAN_BYTES = 1 << 16


def part_bytes() -> int:
    return min(whole_bytes(), _MOST_PART_BYTES)


def whole_bytes() -> int:
    """The most to read at once. A thread holds that four times over, and the allocator as much again."""
    limit, threads = settings().memory_limit, min(max(cores(), 2), 8)
    return _MOST_BYTES if limit is None else min(max(limit // (8 * threads), _LEAST_BYTES), _MOST_BYTES)


def plain_fasta_size(path: str | os.PathLike[str]) -> int | None:
    """The size of a file that can be read from any record on, which a pipe or a compressed file cannot."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return os.path.getsize(path) if _STARTS_AS_PLAIN_FASTA.match(file.read(_SCAN_BYTES)) else None


@dataclass(frozen=True)
class ByteRange:
    """The records of a plain FASTA file in UTF-8 whose titles start in a range of bytes."""

    path: str
    size: int
    start: int
    stop: int

    def __call__(self) -> Iterator[Chunk]:
        with open(self.path, "rb") as file:
            if (size := os.path.getsize(self.path)) != self.size:
                raise ValueError(
                    f"{self.path} had {self.size:,} bytes and now has {size:,}. It must not change during a "
                    "call, and must be the same on every machine."
                )
            first = _next_title(file, self.start, self.stop) if self.start else 0
            if first >= self.stop:
                return
            last = _next_title(file, self.stop, self.size)
            file.seek(first)
            yield from read_chunks(Borrowed(file, last - first), encoding="utf-8")


def _next_title(file: IO[bytes], start: int, stop: int) -> int:
    """The first offset from `start` on at which a title starts, or `stop` if there is none before that."""
    for offset in range(start, stop, _SCAN_BYTES):
        file.seek(offset - 1)
        if (found := file.read(min(_SCAN_BYTES, stop - offset) + 1).find(b"\n>")) >= 0:
            return offset + found
    return stop


def byte_ranges(path: str | os.PathLike[str], size: int, step: int) -> list[ByteRange]:
    """Ranges of equal length, and of `step` bytes at most."""
    path = os.path.abspath(os.path.expanduser(path))
    step = -(-size // -(-size // step))
    return [ByteRange(path, size, start, min(start + step, size)) for start in range(0, size, step)]


def groups(chunks: Iterable[Chunk], nbytes: int) -> Iterator[list[Chunk]]:
    """Runs of whole records that each take about `nbytes`. There is at least one."""
    group: list[Chunk] = []
    held = 0
    for chunk in chunks:
        if chunk.ids and held >= nbytes:
            yield group
            group, held = [], 0
        group.append(chunk)
        held += chunk.name_bytes + len(chunk.letters) + len(chunk.qualities or b"")
    yield group


class SpillFile:
    """Keeps parts in a temporary file that has no name, and lasts as long as any of them."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self.file.close)

    def put(self, chunks: list[Chunk]) -> Part:
        start = self.file.tell()
        pickle.dump(chunks, self.file)
        self.file.flush()
        return _SpilledPart(self, start, self.file.tell() - start)


@dataclass(frozen=True)
class _SpilledPart:
    spill: SpillFile
    start: int
    size: int

    def __call__(self) -> list[Chunk]:
        # A mapping needs no file position, which threads and forked processes would share.
        return pickle.loads(np.memmap(self.spill.file, np.uint8, "r", self.start, self.size).data)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot open the file, so it gets the records."""
        return partial, (list, self())
