"""NumPy indices, resolved into the parts of tiles that they select, and the reading of those."""

import itertools
import math
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps.core.optional import require
from tpuapps.runtime import fork_join
from tpuapps.storage.arrays.layout import CorruptArrayError

Positions = range | np.ndarray

# Enough to keep a disk busy while other tiles are checked and copied.
_THREADS = 4
_BYTES_PER_THREAD = 1 << 21


class Overlap(NamedTuple):
    """What a selection takes from one tile: `block[in_block]` is `tile[in_tile]`."""

    tile: tuple[int, ...]
    in_tile: tuple[Any, ...]
    in_block: tuple[Any, ...]


def resolve(key: Any, shape: tuple[int, ...]) -> tuple[list[Positions], tuple[Any, ...]]:
    """The positions that `key` selects on each axis, and the index that gives their block NumPy's shape."""
    entries = key if isinstance(key, tuple) else (key,)
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > len(shape) or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"too many indices for a stored array of shape {shape}")
    positions: list[Positions] = []
    finish: list[Any] = []
    for entry in entries:
        axis = len(positions)
        if entry is None:
            finish.append(None)
        elif entry is ...:
            positions += map(range, shape[axis : axis + len(shape) - used])
            finish.append(...)
        elif isinstance(entry, slice):
            positions.append(range(shape[axis])[entry])
            finish.append(slice(None))
        else:
            chosen = _checked(entry, axis, shape[axis])
            is_number = chosen.ndim == 0
            positions.append(range(int(chosen), int(chosen) + 1) if is_number else chosen.ravel())
            finish.append(0 if is_number else np.arange(chosen.size).reshape(chosen.shape))
    if sum(isinstance(along, np.ndarray) for along in positions) > 1:
        raise IndexError("A stored array takes an array of indices on one axis only. Index it in two steps.")
    return positions + list(map(range, shape[len(positions) :])), tuple(finish)


def _checked(entry: Any, axis: int, size: int) -> np.ndarray:
    chosen = np.asarray(entry)
    if chosen.dtype == bool and chosen.shape == (size,):
        return np.flatnonzero(chosen)
    if chosen.dtype.kind not in "iu" and (chosen.size or chosen.dtype == bool):
        raise IndexError(
            f"Axis {axis} of a stored array takes an integer, a slice, an array of integers or a mask of "
            f"length {size}, not {chosen.dtype} of shape {chosen.shape}."
        )
    outside = chosen[(chosen < -size) | (chosen >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    return chosen.astype(np.intp) % max(size, 1)


def overlaps(positions: Sequence[Positions], tile_shape: tuple[int, ...]) -> list[Overlap]:
    """Each tile that holds some of the positions, once."""
    axes = [list(_along_axis(along, side)) for along, side in zip(positions, tile_shape, strict=True)]
    return [
        Overlap(*(tuple(map(operator.itemgetter(field), parts)) for field in range(3)))
        for parts in itertools.product(*axes)
    ]


def _along_axis(positions: Positions, side: int) -> Iterator[tuple[int, Any, Any]]:
    if isinstance(positions, np.ndarray):
        order = np.argsort(positions, kind="stable")
        numbers, starts = np.unique(positions[order] // side, return_index=True)
        for number, places in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            yield number, positions[places] - number * side, places
        return
    done, step = 0, positions.step
    while done < len(positions):
        number, first = divmod(positions[done], side)
        count = min(len(range(first, side if step > 0 else -1, step)), len(positions) - done)
        stop = first + count * step
        yield number, slice(first, stop if stop >= 0 else None, step), slice(done, done + count)
        done += count


def read_tiles(array: Any, positions: Sequence[Positions], block: np.ndarray) -> None:
    """Fill `block` from a zarr array of format 1, whose tiles hold plain values and then their CRC-32C.

    zarr would read a missing tile as zeros, and takes two to five times as long.
    """
    crc32c, sides = require("google_crc32c", "Storage").value, array.chunks
    dtype = block.dtype.newbyteorder("<")
    nbytes = math.prod(sides) * dtype.itemsize

    def copy_tile(overlap: Overlap) -> None:
        file = os.path.join(array.store.root, array.metadata.encode_chunk_key(overlap.tile))
        try:
            with open(file, "rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                if size != nbytes + 4:
                    fault = f"has {size:,} bytes instead of {nbytes + 4:,}"
                elif crc32c(values := stream.read(nbytes)).to_bytes(4, "little") != stream.read():
                    fault = "does not match its checksum"
                else:
                    block[overlap.in_block] = np.frombuffer(values, dtype).reshape(sides)[overlap.in_tile]
                    return
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            fault = "is missing"
        axes = zip(overlap.tile, sides, array.shape, strict=True)
        region = ", ".join(f"{n * side}:{min((n + 1) * side, size)}" for n, side, size in axes)
        raise CorruptArrayError(
            f"The tile {file}, which holds [{region}], {fault}. "
            "Restore that file from a copy, or save the array again."
        )

    def copy_share(thread: int) -> None:
        try:
            for number in range(len(wanted) * thread // threads, len(wanted) * (thread + 1) // threads):
                if not stopped.is_set():
                    copy_tile(wanted[number])
        except BaseException:  # an error or Ctrl-C stops the other threads too
            stopped.set()
            raise

    wanted, stopped = overlaps(positions, sides), threading.Event()
    threads = max(min(_THREADS, len(wanted), len(wanted) * nbytes // _BYTES_PER_THREAD), 1)
    fork_join(copy_share, range(threads))
