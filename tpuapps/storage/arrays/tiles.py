"""NumPy indices as positions on each axis, and the reading of those from tiles of format 1."""

import bisect
import collections
import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from io import BufferedReader
from typing import Any

import numpy as np

from tpuapps.core.optional import require
from tpuapps.runtime import fork_join
from tpuapps.storage.arrays.layout import CorruptArrayError

Positions = range | np.ndarray

# Enough to keep a disk busy while other tiles are checked and copied.
_THREADS = 4
_BYTES_PER_THREAD = 1 << 21
_PAGE, _HUGE_PAGE, _DIRECT_FROM_BYTES = 1 << 12, 1 << 21, 1 << 18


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


def read_tiles(array: Any, positions: Sequence[Positions], block: np.ndarray) -> None:
    """Fill `block` from a zarr array of format 1, whose tiles hold plain values and then their CRC-32C.

    zarr would read a missing tile as zeros, and takes up to six times as long.
    """
    crc32c, sides = require("google_crc32c", "Storage").value, array.chunks
    dtype = block.dtype.newbyteorder("<")
    nbytes = math.prod(sides) * dtype.itemsize

    def copy_tile(values: np.ndarray, tile: tuple[int, ...], in_tile: Any, in_block: Any) -> None:
        file = os.path.join(array.store.root, array.metadata.encode_chunk_key(tile))
        try:
            with open(file, "rb") as stream:
                if (size := os.fstat(stream.fileno()).st_size) != nbytes + 4:
                    fault = f"has {size:,} bytes instead of {nbytes + 4:,}"
                elif crc32c(_filled(values, stream)).to_bytes(4, "little") != stream.read():
                    fault = "does not match its checksum"
                else:
                    block[in_block] = values.view(dtype).reshape(sides)[in_tile]
                    return
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            fault = "is missing"
        axes = zip(tile, sides, array.shape, strict=True)
        region = ", ".join(f"{n * side}:{min((n + 1) * side, size)}" for n, side, size in axes)
        raise CorruptArrayError(
            f"The tile {file}, which holds [{region}], {fault}. "
            "Restore that file from a copy, or save the array again."
        )

    def copy_pending(buffer: np.ndarray) -> None:
        try:
            for overlap in pending:
                copy_tile(buffer, *overlap)
        finally:
            collections.deque(pending, maxlen=0)  # an error or Ctrl-C leaves nothing for the other threads

    wanted = list(overlaps(positions, sides))
    threads = max(min(_THREADS, len(wanted), len(wanted) * nbytes // _BYTES_PER_THREAD), 1)
    share = -(-len(wanted) // threads)  # threads work far apart: two that meet on a new page both clear it
    pending = iter([overlap for first in range(share) for overlap in wanted[first::share]])
    # NumPy gives a large array huge pages, which a disk fills faster than scattered small ones.
    page, step = _HUGE_PAGE if threads > 1 else _PAGE, -(-nbytes // _PAGE) * _PAGE
    memory = np.empty(threads * step + 2 * page, np.uint8)
    memory = memory[-memory.ctypes.data % page :]
    fork_join(copy_pending, [memory[n * step :][:nbytes] for n in range(threads)])


def _filled(buffer: np.ndarray, stream: BufferedReader) -> np.ndarray:
    """A file that is not cached is read directly, since filling the cache takes longer than a fast disk.

    Its end is read as usual and stays cached, so a tile that is wanted a second time is then kept whole.
    """
    body = len(buffer) // _PAGE * _PAGE
    if body >= _DIRECT_FROM_BYTES and hasattr(os, "RWF_NOWAIT"):
        with contextlib.suppress(OSError):  # not every file system can; a true failure comes again below
            try:
                os.preadv(stream.fileno(), [bytearray(1)], body, os.RWF_NOWAIT)
            except BlockingIOError:
                with open(os.open(stream.name, os.O_RDONLY | os.O_DIRECT), "rb", 0) as direct:
                    stream.seek(os.preadv(direct.fileno(), [buffer[:body].data], 0))
    stream.readinto(buffer[stream.tell() :].data)
    return buffer
