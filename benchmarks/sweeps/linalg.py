"""Decompositions of single matrices and of stacks, and nearest neighbours. k-means has only one strategy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.sweeps import Draw, Point
from tpuapps import linalg

STRATEGIES = ("matmul", "host")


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


def points(draw: Draw) -> Iterator[Point]:
    for function in ["solve", "inv", "cholesky", "lu", "qr", "eigh", "svd"] * 2:
        side = draw.size(3, 400 if function in ("eigh", "svd") else 1000)
        batch = draw.size(max(2000 / side**2, 1), max(min(3e5 / side**2, 5000), 1))
        name = f"{function}, {batch:,} of side {side:,}"
        yield Point(name, functools.partial(decompose, function, batch, side), STRATEGIES, check_factors)
    for _ in range(8):
        sizes = draw.size(2000, 5e4), draw.size(2, 64), draw.size(16, 2000), draw.size(1, 30)
        name = "knn, {:,} points of {} dimensions, {:,} queries, k = {}".format(*sizes)
        yield Point(name, functools.partial(search, *sizes), STRATEGIES, check_distances)
