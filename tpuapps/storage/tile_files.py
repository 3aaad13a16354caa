"""The file of one tile: its values, little-endian in row order, and then their CRC-32C.

These are Zarr's `bytes` and `crc32c` codecs. Reading them here costs one copy, and tells a missing file from
a tile of zeros, which the zarr package does not.
"""

import contextlib
import errno
import math
import mmap
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tpuapps.core.optional import require
from tpuapps.runtime import fork_join
from tpuapps.storage.layout import CorruptArrayError, Layout

Item = TypeVar("Item")

_CHECKSUM_BYTES = 4
# Enough to keep a disk busy while other tiles are checked and copied.
_THREADS = 4
_BYTES_PER_THREAD = 1 << 21
# A direct read needs its memory and its length in whole blocks. A small one gains nothing.
_BLOCK_BYTES = 4096
_DIRECT_FROM_BYTES = 1 << 18
_HUGE_PAGE_BYTES = 1 << 21
_CAN_READ_DIRECTLY = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that starts on a block, so that a disk can write straight to it.

    A large array gets pages of its own: malloc would keep freed ones, for each thread that reads.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if _taken_bytes(nbytes) < _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.empty(nbytes + _BLOCK_BYTES, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _BLOCK_BYTES)
    try:
        pages = mmap.mmap(-1, _taken_bytes(nbytes), mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"No memory for {shape} values of {dtype}. Read a smaller region.") from error
    with contextlib.suppress(OSError):  # the system may have no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def _taken_bytes(nbytes: int) -> int:
    """One huge page is far cheaper to map than its 512 small ones, even if half of it goes unused."""
    is_huge = 2 * nbytes >= _HUGE_PAGE_BYTES
    return -(-nbytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES if is_huge else nbytes + _BLOCK_BYTES


class TileBuffer:
    """Memory for one tile, used again for each: its own, or the start of some `memory`."""

    def __init__(self, layout: Layout, memory: np.ndarray | None = None) -> None:
        self._crc32c = require("google_crc32c", "Storage").value
        nbytes = tile_bytes(layout) + _CHECKSUM_BYTES
        self._bytes = empty((nbytes,), np.dtype(np.uint8)) if memory is None else memory[:nbytes]
        self._payload = self._bytes[:-_CHECKSUM_BYTES]
        self._checksum = self._bytes[-_CHECKSUM_BYTES:].view("<u4")
        self.values = self._payload.view(layout.dtype.newbyteorder("<")).reshape(layout.tile_shape)

    def read(self, file: str) -> None:
        """Fill `values`, or raise CorruptArrayError with what is wrong with the file."""
        try:
            with open(file, "rb", buffering=0) as stream:
                size = os.fstat(stream.fileno()).st_size
                count = stream.seek(self._read_past_cache(stream.fileno()))
                while count < self._bytes.size and (more := stream.readinto(self._bytes[count:].data)):
                    count += more
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise CorruptArrayError("is missing") from None
        if not size == count == self._bytes.size:
            raise CorruptArrayError(f"has {size:,} bytes instead of {self._bytes.size:,}")
        if self._crc32c(self._payload) != self._checksum[0]:
            raise CorruptArrayError("does not match its checksum")

    def _read_past_cache(self, descriptor: int) -> int:
        """If the file is not in the system's cache, read its whole blocks directly. Gives the bytes read.

        Filling the cache takes longer than a fast disk does. The rest of the file, with the checksum, is read
        as usual and so stays in the cache: a tile that is wanted a second time is then kept whole.
        """
        body = self._payload.size // _BLOCK_BYTES * _BLOCK_BYTES
        if not _CAN_READ_DIRECTLY or body < _DIRECT_FROM_BYTES:
            return 0
        try:
            os.preadv(descriptor, [self._bytes[body:].data], body, os.RWF_NOWAIT)
            return 0
        except OSError as error:
            if error.errno != errno.EAGAIN:  # the file system cannot say what is cached
                return 0
        fcntl = require("fcntl", "Storage")
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            return os.preadv(descriptor, [self._bytes[:body].data], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # how a file system refuses direct reads
                raise
            return 0
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)

    def write(self, file: str) -> None:
        """Write `values` with their checksum."""
        self._checksum[0] = self._crc32c(self._payload)
        self._write_bytes(file, 0, self._bytes.size)

    def read_rows(self, file: str, rows: slice) -> None:
        """Fill `values[rows]` from a tile that is still being written, unchecked."""
        start, stop = self._offsets(rows)
        with open(file, "rb") as stream:
            stream.seek(start)
            count = stream.readinto(self._bytes[start:stop].data)
        self._bytes[start + count : stop] = 0

    def write_rows(self, file: str, rows: slice) -> None:
        """Write `values[rows]` alone. The file is not a valid tile until `write` completes it."""
        self._write_bytes(file, *self._offsets(rows))

    def _offsets(self, rows: slice) -> tuple[int, int]:
        chosen = range(len(self.values))[rows]
        row_bytes = self._payload.size // len(self.values)
        return chosen.start * row_bytes, chosen.stop * row_bytes

    def _write_bytes(self, file: str, start: int, stop: int) -> None:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            while start < stop:
                start += os.pwrite(descriptor, self._bytes[start:stop].data, start)
        finally:
            os.close(descriptor)


def tile_bytes(layout: Layout) -> int:
    return math.prod(layout.tile_shape) * layout.dtype.itemsize


def buffer_bytes(layout: Layout) -> int:
    """The memory that a `TileBuffer` takes."""
    return _taken_bytes(tile_bytes(layout) + _CHECKSUM_BYTES)


def spread(items: Sequence[Item]) -> list[Item]:
    """An order in which threads work far apart. Two that touch one fresh huge page each clear one."""
    share = -(-len(items) // _THREADS)
    return [item for first in range(share) for item in items[first::share]]


def for_each_tile(work: Callable[[Item, TileBuffer], None], items: Sequence[Item], layout: Layout) -> None:
    """Call `work` on each item, on a few threads if there is enough to do. Each thread has one buffer."""
    threads = max(min(_THREADS, len(items), len(items) * tile_bytes(layout) // _BYTES_PER_THREAD), 1)
    pending = list(reversed(items))
    # Together the buffers are worth a huge page, which a disk fills faster than scattered small ones.
    blocks = -(-(tile_bytes(layout) + _CHECKSUM_BYTES) // _BLOCK_BYTES)
    buffers = list(empty((threads, blocks * _BLOCK_BYTES), np.dtype(np.uint8)))

    def drain(memory: np.ndarray) -> None:
        buffer = TileBuffer(layout, memory)
        try:
            while True:
                try:
                    item = pending.pop()
                except IndexError:
                    return
                work(item, buffer)
        finally:
            pending.clear()  # an error or Ctrl-C stops the other threads too

    fork_join(drain, buffers)


def sync(path: str) -> None:
    """Return once a file, or the names in a folder, would survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
