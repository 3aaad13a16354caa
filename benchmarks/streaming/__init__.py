"""Work on data ten times the memory limit, beside the same in memory. Each module gives `JOBS`.

It writes up to 15 GB under the system's temporary folder. A case's first call also makes its files, so read
the peak memory from the figures below the table. Those need Linux.
"""

import functools
import importlib
import multiprocessing
import pkgutil
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tpuapps as ta
from benchmarks._files import new_path
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.runtime import format_bytes, settings

LIMIT = 64 << 20


def same_values(ours: Any, theirs: Any) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()


@dataclass(frozen=True)
class Job:
    """`call(*make(size), out)`. At `size` the inputs and the result take ten times the limit or more.

    `save` writes one input to disk, and gives what `call` takes in its place. A job that `is_native`
    warms up without loading a framework.
    """

    name: str
    call: Callable[..., Any]
    make: Callable[[int], tuple[Any, ...]]
    save: Callable[[Any], Any]
    size: int
    check: Callable[[Any, Any], None] = same_values
    limit: int = LIMIT
    is_native: bool = False


@functools.cache
def files(make: Callable[[int], tuple[Any, ...]], save: Callable[[Any], Any], size: int) -> tuple[Any, ...]:
    return tuple(map(save, make(size)))


def in_memory(job: Job) -> Callable[[], Any]:
    inputs = job.make(job.size)

    def call() -> Any:
        with ta.config(progress=False):
            return job.call(*inputs, None)

    return call


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _memory_in_child(
    call: Callable[..., Any], backend: str, limit: int, strict: bool, small: tuple, large: tuple
) -> tuple[int, int]:
    with ta.config(backend=backend, memory_limit=limit, progress=False):
        with ta.config(strict=strict):
            call(*small)
        idle = _resident("VmRSS")
        call(*large)
    return idle, _resident("VmHWM")


def peak_memory(job: Job) -> str:
    """In a fresh process, which counts as idle once it has done the same work on a tiny input."""
    small, large = ((*files(job.make, job.save, size), new_path()) for size in (128, job.size))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        idle, peak = child.submit(
            _memory_in_child, job.call, settings().backend, job.limit, not job.is_native, small, large
        ).result()
    rise = (peak - idle) / job.limit
    return (
        f"{format_bytes(peak - idle)} over the idle {format_bytes(idle)}, {rise:.2f}× the limit of "
        f"{format_bytes(job.limit)} (at most 2×: {'met' if rise <= 2 else 'MISSED'})"
    )


def cases() -> Iterator[Case | Figure]:
    for module in pkgutil.iter_modules(__path__):
        for job in importlib.import_module(f"{__name__}.{module.name}").JOBS:
            yield Case(
                f"{job.name}: from disk",
                lambda job=job: job.call(*files(job.make, job.save, job.size), new_path()),
                [Peer("tpuapps in memory", functools.partial(in_memory, job), goal=0.5)],
                job.check,
                {"memory_limit": job.limit},
            )
            yield Figure(f"{job.name}: peak memory", functools.partial(peak_memory, job))
