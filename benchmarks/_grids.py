"""What the benchmarks on grids share."""

import functools

import numpy as np

from tpuapps.bench.jobs.grids import agree

__all__ = ["agree", "random_grid"]


@functools.cache
def random_grid(side: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((side, side), np.float32)
