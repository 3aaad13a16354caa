"""Tensor fields, nearest neighbours, k-means and decompositions, against NumPy, scikit-learn and SciPy."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.linalg

from benchmarks._lowered import planned
from benchmarks._shared import as_on_a_tpu, tpu_estimate
from tpuapps import linalg
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.limits import MinimumWork
from tpuapps.runtime import explainable

SIDE = 2048
CLUSTERS = 64


@functools.cache
def stresses() -> np.ndarray:
    field = np.random.default_rng(0).normal(size=(4_000_000, 3, 3))
    return field + field.swapaxes(1, 2)


def analyse_field() -> tuple[Any, Any]:
    return linalg.invariants(stresses()), linalg.principal_values(stresses())


def check_field(ours: tuple[Any, Any], values: np.ndarray) -> None:
    invariants, principal_values = ours
    assert np.abs(principal_values - values).max() < 1e-13
    assert np.abs(invariants.principal[:, 2] - values.prod(axis=1)).max() < 1e-11
    assert np.abs(invariants.primary[:, 1] - (values * values).sum(axis=1)).max() < 1e-11


@functools.cache
def points() -> tuple[np.ndarray, np.ndarray]:
    both = np.random.default_rng(0).standard_normal((102_000, 128), np.float32)
    return both[:100_000], both[100_000:]


@explainable
def find_neighbors() -> linalg.Neighbors:
    return linalg.knn(*points(), 10)


@explainable
def find_clusters() -> linalg.Clusters:
    return linalg.kmeans(points()[0], CLUSTERS, init=points()[0][:CLUSTERS], max_iter=10, tol=0)


def brute_force() -> Callable[[], Any]:
    from sklearn.neighbors import NearestNeighbors

    return lambda: (
        NearestNeighbors(n_neighbors=10, algorithm="brute").fit(points()[0]).kneighbors(points()[1])
    )


def check_neighbors(ours: linalg.Neighbors, theirs: tuple[np.ndarray, np.ndarray]) -> None:
    np.testing.assert_allclose(ours.distances, theirs[0], rtol=1e-6)
    # Neighbours whose distances agree to float32's rounding may change places.
    assert np.mean(ours.indices != theirs[1]) < 1e-3


def lloyd() -> Callable[[], Any]:
    from sklearn.cluster import KMeans

    return lambda: KMeans(CLUSTERS, init=points()[0][:CLUSTERS], n_init=1, max_iter=10, tol=0).fit(
        points()[0]
    )


@functools.cache
def matrix(is_definite: bool) -> np.ndarray:
    values = np.random.default_rng(0).normal(size=(SIDE, SIDE))
    return values + values.T + 4 * SIDE**0.5 * np.eye(SIDE) if is_definite else values


def check_factors(ours: Any, theirs: Any) -> None:
    """Up to signs, which are arbitrary in eigenvectors."""
    for mine, expected in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert np.abs(np.abs(mine) - np.abs(expected)).max() <= 1e-8 * np.abs(expected).max()


def decomposition(name: str) -> Case:
    def call(module: Any) -> Any:
        a = matrix(name in ("cholesky", "eigh"))
        return module.solve(a, a[0]) if name == "solve" else getattr(module, name)(a)

    peer = Peer("SciPy", lambda: functools.partial(call, scipy.linalg), goal=1 / 1.2)
    return Case(
        f"decomposition: {name}, n = {SIDE:,}", functools.partial(call, linalg), [peer], check_factors
    )


def tpu_counts(name: str, function: Callable[[], Any]) -> Figure:
    """What a TPU does slowly, in the program as it is written, with all its branches."""

    def describe() -> str:
        with as_on_a_tpu():
            text = "".join(planned("tpu-v5e", function))
        found = re.findall(r"hlo\.(sort|top_k|gather|scatter|reduce)\b(?!<)", text)
        kinds = "sort", "top_k", "gather", "scatter", "reduce"
        return "counted, not measured: " + ", ".join(f"{found.count(kind)} {kind}" for kind in kinds)

    return Figure(f"TPU operations: {name}", describe)


def cases() -> Iterator[Case | Figure]:
    yield Case(
        "invariants and principal values, 4M 3 × 3 tensors",
        analyse_field,
        [Peer("NumPy eigvalsh", lambda: lambda: np.linalg.eigvalsh(stresses()), goal=5)],
        check_field,
        # Each call reads the tensors; they write nine values between them.
        work=MinimumWork(nbytes=4_000_000 * (2 * 9 + 9) * 8),
    )
    yield Case(
        "knn: 10 of 100k points, 128 dimensions, 2,000 queries",
        find_neighbors,
        [Peer("scikit-learn", brute_force, ("sklearn",), goal=1)],
        check_neighbors,
        work=MinimumWork(products=100_000 * 2000 * 128),  # every point with every query
    )
    yield Case(
        f"kmeans: 100k points, 128 dimensions, {CLUSTERS} clusters, 10 iterations",
        find_clusters,
        [Peer("scikit-learn", lloyd, ("sklearn",), goal=1.5)],
        lambda ours, theirs: np.testing.assert_allclose(ours.inertia, theirs.inertia_, rtol=1e-4),
        # Every point with every centre, in ten iterations and for the final labels.
        work=MinimumWork(products=11 * 100_000 * CLUSTERS * 128),
    )
    yield from map(decomposition, ("solve", "inv", "lu", "cholesky", "qr", "eigh", "svd"))
    yield tpu_estimate("invariants, 4M 3 × 3 tensors", explainable(lambda: linalg.invariants(stresses())))
    yield tpu_estimate("principal values, the same", explainable(lambda: linalg.principal_values(stresses())))
    yield tpu_counts("knn", find_neighbors)
    yield tpu_counts("kmeans", find_clusters)
    yield tpu_estimate("knn, as above", find_neighbors)
    yield tpu_estimate("kmeans, as above", find_clusters)
