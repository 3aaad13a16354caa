"""Decompositions of single matrices and of stacks, and nearest neighbours. k-means has only one strategy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.sweeps import Point
from tpuapps import linalg

STRATEGIES = ("matmul", "host")
# The function, how many matrices, and their side.
STACKS = [
    ("solve", 1, 1024),
    ("solve", 40, 128),
    ("solve", 5000, 4),
    ("inv", 500, 32),
    ("cholesky", 1, 1024),
    ("cholesky", 2000, 16),
    ("lu", 20, 256),
    ("lu", 200, 56),
    ("cholesky", 200, 56),
    ("qr", 1, 512),
    ("qr", 1000, 16),
    ("eigh", 1, 512),
    ("eigh", 200, 32),
    ("svd", 1, 384),
    ("svd", 2000, 6),
]
# Points, dimensions, queries and neighbours.
SEARCHES = [
    (100_000, 3, 4096, 5),
    (100_000, 3, 16, 5),
    (20_000, 8, 2048, 10),
    (20_000, 16, 512, 1),
    (4096, 64, 512, 50),
]


def decompose(name: str, batch: int, side: int) -> Callable[..., Any]:
    values = np.random.default_rng(0).normal(size=(batch, side, side))
    stack = values + values.swapaxes(1, 2) + 6 * side**0.5 * np.eye(side)
    arguments = (stack, values[:, :, :1]) if name == "solve" else (stack,)
    return functools.partial(getattr(linalg, name), *arguments)


def check_factors(ours: Any, theirs: Any) -> None:
    """Up to signs, which are arbitrary in eigenvectors."""
    for mine, other in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert np.abs(np.abs(mine) - np.abs(other)).max() <= 1e-7 * np.abs(other).max()


def search(count: int, dimensions: int, queries: int, k: int) -> Callable[..., Any]:
    both = np.random.default_rng(0).standard_normal((count + queries, dimensions), np.float32)
    return functools.partial(linalg.knn, both[:count], both[count:], k)


def check_distances(ours: linalg.Neighbors, theirs: linalg.Neighbors) -> None:
    np.testing.assert_allclose(ours.distances, theirs.distances, rtol=1e-5)


def points() -> Iterator[Point]:
    for stack in STACKS:
        name = "{}, {:,} of side {:,}".format(*stack)
        yield Point(name, functools.partial(decompose, *stack), STRATEGIES, check_factors)
    for sizes in SEARCHES:
        name = "knn, {:,} points of {} dimensions, {:,} queries, k = {}".format(*sizes)
        yield Point(name, functools.partial(search, *sizes), STRATEGIES, check_distances)
