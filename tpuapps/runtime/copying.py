"""Copying a large host array on several cores."""

import numpy as np

from tpuapps.backends.hardware import HUGE_ARRAY_BYTES, cores
from tpuapps.core import ceil_divide
from tpuapps.core.dispatch import ambient
from tpuapps.runtime.executors.pool import fork_join
from tpuapps.runtime.tiling.pieces import spans

# More threads than this only wait for memory.
_MOST_THREADS = 8


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, for arrays of one shape."""
    threads = min(cores(), _MOST_THREADS, 2 * source.nbytes // HUGE_ARRAY_BYTES)
    if threads < 2:
        target[...] = source
        return
    axis = next((axis for axis, size in enumerate(source.shape) if size >= threads), 0)
    target, source = target.swapaxes(0, axis), source.swapaxes(0, axis)
    parts = spans(len(source), ceil_divide(len(source), threads))
    fork_join(lambda rows: np.copyto(target[rows], source[rows], "unsafe"), parts)


ambient.copy_into = copy_into
