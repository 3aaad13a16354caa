"""Saving an array, and reading parts of it from a cold file cache, beside a .npy file. It needs Linux."""

import functools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks._files import new_path, random_grid, uniform
from tpuapps import storage
from tpuapps.bench.harness import Case, Figure, Peer, format_seconds

SIDE = 16384


def synced_npy(values: np.ndarray) -> Path:
    with (path := new_path(".npy")).open("wb") as file:
        np.save(file, values)
        file.flush()
        os.fsync(file.fileno())
    return path


@functools.cache
def square() -> tuple[storage.StoredArray, Path]:
    values = uniform(SIDE, SIDE)
    return storage.save(new_path(), values), synced_npy(values)


def evict(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def mapped(path: Path, region: tuple[slice, slice]) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[region])


def row_by_row(path: Path, region: tuple[slice, slice]) -> np.ndarray:
    """Reads only the bytes that are wanted."""
    (rows, columns), header = region, np.load(path, mmap_mode="r").offset
    block = np.empty((rows.stop - rows.start, columns.stop - columns.start), np.float32)
    with path.open("rb", buffering=0) as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for row, line in enumerate(block, rows.start):
            os.preadv(stream.fileno(), [line], header + 4 * (row * SIDE + columns.start))
    return block


def cold_reads(height: int, width: int) -> str:
    stored, npy = square()
    readers = {
        "tiles": (stored.path, lambda path, region: storage.open(path)[region]),
        "a memory map of .npy": (npy, mapped),
        "exact reads of each row of .npy": (npy, row_by_row),
    }
    times: dict[str, list[float]] = {name: [] for name in readers}
    for turn in range(3):
        top, left = turn * height % SIDE, (turn + 1) * width % SIDE
        region, blocks = (slice(top, top + height), slice(left, left + width)), []
        for name, (path, read) in readers.items():
            evict(path)
            started = time.perf_counter()
            blocks.append(read(path, region))
            times[name].append(time.perf_counter() - started)
        assert all(np.array_equal(block, blocks[0]) for block in blocks)
    ours, *theirs = map(statistics.median, times.values())
    ratios = (f"{seconds / ours:.1f}× {name}" for name, seconds in zip(list(times)[1:], theirs, strict=True))
    return f"{format_seconds(ours)}, {', '.join(ratios)} (goal 3×)"


def same_values(stored: storage.StoredArray, npy: Path) -> None:
    assert np.array_equal(stored, np.load(npy))


def cases() -> Iterator[Case | Figure]:
    yield Case(
        "save 4096² float32, until it is on disk",
        lambda: storage.save(new_path(), random_grid(4096)),
        [Peer("np.save and fsync", lambda: functools.partial(synced_npy, random_grid(4096)))],
        same_values,
    )
    for name, height, width in [("tile", 1024, 1024), ("tile", 4096, 4096), ("column block", SIDE, 1024)]:
        yield Figure(
            f"cold read of a {height} × {width} {name} of {SIDE}² float32",
            functools.partial(cold_reads, height, width),
        )
