"""NumPy indices as positions on each axis, and the reading and writing of those in tiles of format 1.

A tile's file holds plain values and then their CRC-32C. zarr would read a missing one as zeros, and takes
several times as long either way.
"""

import bisect
import collections
import contextlib
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from typing import Any

import numpy as np

from tpuapps.core import ALIGNMENT, ceil_divide, round_up
from tpuapps.core.optional import require
from tpuapps.runtime import cores, fork_join, settings
from tpuapps.storage.arrays.layout import CorruptArrayError

Positions = range | np.ndarray

# Enough to keep a disk busy while other tiles are checked and copied.
_THREADS = 4
_BYTES_PER_THREAD = 1 << 21
_PAGE, _HUGE_PAGE, _DIRECT_FROM_BYTES = 1 << 12, 1 << 21, 1 << 18
_MOST_REUSED_BYTES = 1 << 26  # as much as glibc keeps of a thread's freed memory

_spare_pages: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def resolve(key: Any, shape: tuple[int, ...]) -> tuple[list[Positions], tuple[Any, ...]]:
    """The rising positions that `key` takes on each axis, and the index into their block that NumPy means."""
    entries = key if isinstance(key, tuple) else (key,)
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > len(shape) or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"too many indices for a stored array of shape {shape}")
    positions: list[Positions] = []
    finish: list[Any] = []
    for entry in entries:
        rest = shape[len(positions) :]
        if entry is None or entry is ...:
            positions += map(range, rest[: len(shape) - used] if entry is ... else ())
            finish.append(entry)
        elif isinstance(entry, slice):
            finish.append(order := np.s_[:: -1 if range(rest[0])[entry].step < 0 else 1])
            positions.append(range(rest[0])[entry][order])
        else:
            np.broadcast_to(False, rest[0])[entry]  # NumPy refuses what is no index of this axis
            if (chosen := np.asarray(entry)).dtype == bool and not chosen.ndim:
                raise IndexError(f"A stored array takes a mask as long as its axis, not {entry}.")
            chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.intp) % rest[0]
            distinct, places = np.unique(chosen, return_inverse=True)
            positions.append(distinct if chosen.ndim else range(int(chosen), int(chosen) + 1))
            finish.append(places.reshape(chosen.shape) if chosen.ndim else 0)
    if sum(isinstance(along, np.ndarray) for along in positions) > 1:
        raise IndexError("A stored array takes an array of indices on one axis only. Index it in two steps.")
    return positions + list(map(range, shape[len(positions) :])), tuple(finish)


def as_index(along: Positions, origin: int = 0) -> Any:
    if isinstance(along, range):
        return slice(along[0] - origin, along[-1] - origin + 1, along.step)
    return along - origin


def overlaps(positions: Sequence[Positions], sides: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """For each tile that holds some positions: its numbers, their index in it, and that in their block."""

    def on_axis(along: Positions, side: int) -> Iterator[tuple[int, Any, slice]]:
        stop = 0
        while (start := stop) < len(along):
            number = int(along[start]) // side
            stop = bisect.bisect_left(along, (number + 1) * side, start)
            yield number, as_index(along[start:stop], number * side), slice(start, stop)

    for parts in itertools.product(*map(on_axis, positions, sides)):
        yield tuple(zip(*parts, strict=True)) or ((), (), ())


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that starts on a page, so that a disk writes straight to it and XLA reads it in place."""
    nbytes = math.prod(shape) * dtype.itemsize
    most = min(settings().memory_limit or math.inf, _MOST_REUSED_BYTES)
    if 2 * _HUGE_PAGE <= nbytes <= most and hasattr(mmap, "MADV_HUGEPAGE"):
        return np.ndarray(shape, dtype, _huge_pages(round_up(nbytes, _HUGE_PAGE)))
    page = _PAGE if nbytes >= _PAGE else ALIGNMENT
    memory = np.empty(nbytes + page, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % page)


def _huge_pages(nbytes: int) -> np.ndarray:
    """Those of an earlier read that is over, if they fit, since clearing new ones is a third of a read.

    malloc would return the largest blocks at once, and keep the others for each thread, past the limit.
    """
    try:
        while len(pages := _spare_pages.pop()) != nbytes:
            pass
    except IndexError:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # the system may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    weakref.finalize(memory := np.frombuffer(pages, np.uint8), _spare_pages.append, pages).atexit = False
    return memory


class TileFiles:
    """The tiles of a zarr array of format 1."""

    def __init__(self, array: Any) -> None:
        self.folder, self.key = f"{array.store.root}/", array.metadata.encode_chunk_key
        self.shape, self.sides, self.dtype = array.shape, array.chunks, array.dtype.newbyteorder("<")
        self.nbytes = math.prod(self.sides) * self.dtype.itemsize
        self.crc32c = require("google_crc32c", "Storage").value

    def read(self, positions: Sequence[Positions], block: np.ndarray) -> None:
        def copy(buffer: np.ndarray, tile: tuple[int, ...], in_tile: Any, in_block: Any) -> None:
            self._load(tile, buffer, is_cached)
            block[in_block] = buffer[in_tile]

        wanted = list(overlaps(positions, self.sides))
        if len(wanted) == 1 and (block.shape, block.dtype) == (self.sides, self.dtype):
            return self._load(wanted[0][0], block)
        is_cached = False  # judged by the last tile, which an earlier read is least likely to have touched
        if len(wanted) > 1:
            with contextlib.suppress(OSError), open(self.folder + self.key(wanted[-1][0]), "rb", 0) as stream:
                is_cached = not _must_wait(stream, self.nbytes)
        # Threads that never wait for a disk would only take turns with the cores and the interpreter's lock.
        self._in_threads(copy, wanted, min(cores(), _THREADS) if is_cached else _THREADS)

    def write(self, positions: Sequence[Positions], block: Any, written: Callable[[str, bool], None]) -> None:
        """`written` is told of each file, and whether this call gave all of its values."""

        def store(buffer: np.ndarray, tile: tuple[int, ...], in_tile: Any, in_block: Any) -> None:
            file, values = self.folder + self.key(tile), block[in_block]
            is_all = values.shape == tuple(map(len, self._region(tile)))
            if is_begun := not is_all and os.path.exists(file):
                self._load(tile, buffer)
            elif values.shape != self.sides:
                buffer[...] = 0
            buffer[in_tile] = values
            content = buffer.reshape(-1).view(np.uint8)
            with open(file, "r+b" if is_begun else "wb") as stream:  # ext4 flushes a file that was emptied
                stream.writelines([content.data, self.crc32c(content).to_bytes(4, "little")])
            written(file, is_all)

        wanted = list(overlaps(positions, self.sides))
        for folder in {os.path.dirname(self.folder + self.key(tile)) for tile, _, _ in wanted}:
            os.makedirs(folder, exist_ok=True)
        self._in_threads(store, wanted, min(cores(), _THREADS))

    def _region(self, tile: tuple[int, ...]) -> list[range]:
        axes = zip(tile, self.sides, self.shape, strict=True)
        return [range(n * side, min((n + 1) * side, size)) for n, side, size in axes]

    def _in_threads(self, work: Callable[..., None], wanted: list[Any], most: int) -> None:
        """Call `work(buffer, *overlap)` for each overlap. A thread has one buffer for all of its tiles."""

        def drain(memory: np.ndarray) -> None:
            buffer = np.ndarray(self.sides, self.dtype, memory)
            try:
                for overlap in pending:
                    work(buffer, *overlap)
            finally:
                collections.deque(pending, maxlen=0)  # an error or Ctrl-C leaves nothing for the others

        if limit := settings().memory_limit:
            most = min(most, limit // (4 * self.nbytes))
        threads = max(min(most, len(wanted), len(wanted) * self.nbytes // _BYTES_PER_THREAD), 1)
        share = ceil_divide(len(wanted), threads)  # they work far apart, or both would clear a new page
        pending = iter([overlap for first in range(share) for overlap in wanted[first::share]])
        fork_join(drain, list(empty((threads, round_up(self.nbytes, _PAGE)), np.dtype(np.uint8))))

    def _load(self, tile: tuple[int, ...], buffer: np.ndarray, is_cached: bool = False) -> None:
        file, content = self.folder + self.key(tile), buffer.reshape(-1).view(np.uint8)
        try:
            with open(file, "rb", 0) as stream:
                done = 0 if is_cached else _read_directly(stream, content)
                while done < self.nbytes and (count := stream.readinto(content[done:].data)):
                    done += count
                checksum = stream.read(5)
            if checksum == self.crc32c(content).to_bytes(4, "little"):
                return
            fault = "does not match its checksum"
            if (size := os.path.getsize(file)) != self.nbytes + 4:
                fault = f"has {size:,} bytes instead of {self.nbytes + 4:,}"
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            fault = "is missing"
        region = ", ".join(f"{along.start}:{along.stop}" for along in self._region(tile))
        raise CorruptArrayError(
            f"The tile {file}, which holds [{region}], {fault}. "
            "Restore that file from a copy, or save the array again."
        )


def _must_wait(stream: FileIO, offset: int) -> bool:
    """Whether this byte of a file is known not to be in the system's cache."""
    try:
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(stream.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:  # not every file system can tell; a true failure comes again in the read
        return isinstance(error, BlockingIOError)
    return False


def _read_directly(stream: FileIO, content: np.ndarray) -> int:
    """Read the whole pages of a file that is not cached, since filling the cache is slower than a fast disk.

    Its end is left to the caller and so stays cached: a tile that is wanted a second time is then kept whole.
    """
    if (body := len(content) // _PAGE * _PAGE) >= _DIRECT_FROM_BYTES and _must_wait(stream, len(content)):
        with contextlib.suppress(OSError), open(os.open(stream.name, os.O_DIRECT), "rb", 0) as direct:
            return stream.seek(os.preadv(direct.fileno(), [content[:body].data], 0))
    return 0
