"""Work on data ten times the memory limit beside the same in memory, and cold reads of tiles beside .npy.

It writes up to 15 GB under the system's temporary folder. A case's first call also makes its files, so read
the peak memory from the figures below the table. Those, and the cold reads, need Linux.
"""

import functools
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
from tpuapps import db, linalg, ops, physics, storage
from tpuapps.bench.harness import Case, Figure, Peer, format_seconds
from tpuapps.runtime import format_bytes, settings

LIMIT = 64 << 20
SIDE = 16384
_serial = itertools.count()


class Measured(Figure):
    """A figure that is worked out only if it is shown."""

    def __init__(self, name: str, measure: Callable[[], str]) -> None:
        vars(self).update(name=name, measure=measure)

    @functools.cached_property
    def text(self) -> str:
        return self.measure() if sys.platform == "linux" else "skipped: this needs Linux"


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tpuapps-benchmark-")


def new_path(suffix: str = ".zarr") -> Path:
    return Path(_temporary().name, f"{next(_serial)}{suffix}")


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def grid(side: int) -> tuple[np.ndarray]:
    return (uniform(side, side),)


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    return pd.DataFrame({"k": random.integers(0, 1024, rows), "v": random.random(rows)})


def product(a: Any, b: Any, out: Any) -> Any:
    return ops.matmul(a, b, out=out, strategy="matmul")


def stencil(steps: int, u: Any, out: Any) -> Any:
    return physics.heat(u, diffusivity=1, dx=1, boundary="neumann", steps=steps, out=out, strategy="shift")


def neighbours(points: Any, out: Any) -> Any:
    return linalg.knn(points, uniform(1024, 64, seed=1), k=10).distances


def group_by(rows: Any, out: Any) -> Any:
    return db.lazy(rows).groupby("k").agg(total=("v", "sum")).collect().total


@dataclass(frozen=True)
class Work:
    """`call(*make(size), out)`. At `size` the inputs and the result take ten times the limit or more."""

    name: str
    call: Callable[..., Any]
    make: Callable[[int], tuple[Any, ...]]
    size: int


WORKS = [
    Work("product, 8192² float32", product, lambda n: (uniform(n, n), uniform(n, n, seed=1)), 8192),
    Work("stencil, 13312² float32, 32 steps", functools.partial(stencil, 32), grid, 13312),
    Work("stencil, 13312² float32, 1 step", functools.partial(stencil, 1), grid, 13312),
    Work("10 nearest of 2.6M × 64 points, 1,024 queries", neighbours, lambda n: (uniform(n, 64),), 10 << 18),
    Work("group-by sum, 42M rows of Parquet", group_by, lambda n: (table(n),), 10 << 22),
]


def on_disk(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value.to_parquet(path := new_path(".parquet"))
        return path
    return storage.save(new_path(), value)


@functools.cache
def files(make: Callable[[int], tuple[Any, ...]], size: int) -> tuple[Any, ...]:
    return tuple(map(on_disk, make(size)))


def in_memory(work: Work) -> Callable[[], Any]:
    inputs = work.make(work.size)

    def call() -> Any:
        with ta.config(progress=False):
            return work.call(*inputs, None)

    return call


def same(ours: Any, theirs: Any) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _memory_in_child(call: Callable[..., Any], backend: str, small: tuple, large: tuple) -> tuple[int, int]:
    with ta.config(backend=backend, memory_limit=LIMIT, progress=False):
        with ta.config(strict=True):
            call(*small)
        idle = _resident("VmRSS")
        call(*large)
    return idle, _resident("VmHWM")


def peak_memory(work: Work) -> str:
    """In a fresh process, which counts as idle once it has done the same work on a tiny input."""
    small, large = ((*files(work.make, size), new_path()) for size in (128, work.size))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        idle, peak = child.submit(_memory_in_child, work.call, settings().backend, small, large).result()
    rise = (peak - idle) / LIMIT
    return (
        f"{format_bytes(peak - idle)} over the idle {format_bytes(idle)}, {rise:.2f}× the limit of "
        f"{format_bytes(LIMIT)} (at most 2×: {'met' if rise <= 2 else 'MISSED'})"
    )


@functools.cache
def square() -> tuple[storage.StoredArray, Path]:
    values = uniform(SIDE, SIDE)
    with (path := new_path(".npy")).open("wb") as file:
        np.save(file, values)
        os.fsync(file.fileno())
    return storage.save(new_path(), values), path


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


def cases() -> Iterator[Case | Figure]:
    for work in WORKS:
        yield Case(
            f"{work.name}: from disk",
            lambda work=work: work.call(*files(work.make, work.size), new_path()),
            [Peer("tpuapps in memory", functools.partial(in_memory, work), goal=0.5)],
            same,
            {"memory_limit": LIMIT},
        )
        yield Measured(f"{work.name}: peak memory", functools.partial(peak_memory, work))
    for name, height, width in [("tile", 1024, 1024), ("tile", 4096, 4096), ("column block", SIDE, 1024)]:
        yield Measured(
            f"cold read of a {height} × {width} {name} of {SIDE}² float32",
            functools.partial(cold_reads, height, width),
        )
