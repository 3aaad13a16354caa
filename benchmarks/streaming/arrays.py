"""A product, a stencil and a search for neighbours, on stored arrays."""

import functools
from typing import Any

import numpy as np

from benchmarks._files import new_path, uniform
from benchmarks.streaming import Job
from tpuapps import linalg, ops, physics, storage


def grid(side: int) -> tuple[np.ndarray]:
    return (uniform(side, side),)


def product(a: Any, b: Any, out: Any) -> Any:
    return ops.matmul(a, b, out=out, strategy="matmul")


def stencil(steps: int, u: Any, out: Any) -> Any:
    return physics.heat(u, diffusivity=1, dx=1, boundary="neumann", steps=steps, out=out, strategy="shift")


def neighbours(points: Any, out: Any) -> Any:
    return linalg.knn(points, uniform(1024, 64, seed=1), k=10).distances


def saved(array: np.ndarray) -> storage.StoredArray:
    return storage.save(new_path(), array)


JOBS = [
    Job("product, 8192² float32", product, lambda n: (uniform(n, n), uniform(n, n, seed=1)), saved, 8192),
    Job("stencil, 13312² float32, 32 steps", functools.partial(stencil, 32), grid, saved, 13312),
    Job("stencil, 13312² float32, 1 step", functools.partial(stencil, 1), grid, saved, 13312),
    Job("10 nearest of 2.6M × 64 points", neighbours, lambda n: (uniform(n, 64),), saved, 10 << 18),
]
