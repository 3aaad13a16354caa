"""Paths, closures, components, spanning trees and PageRank, on dense, sparse and grid-like graphs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.sweeps import Point
from tpuapps import graph

EVERY = ("matmul", "scatter", "host")
SPARSE = ("scatter", "host")


def dense(nodes: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 100, (nodes, nodes))


def sparse(nodes: int, degree: int) -> scipy.sparse.csr_array:
    rng = np.random.default_rng(0)
    ends = rng.integers(0, nodes, (2, nodes * degree), np.int32)
    return scipy.sparse.csr_array((rng.uniform(1, 100, nodes * degree), tuple(ends)), shape=(nodes, nodes))


def grid(side: int) -> scipy.sparse.csr_array:
    line = scipy.sparse.eye_array(side, k=1) + scipy.sparse.eye_array(side, k=-1)
    streets = scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))
    streets.data = np.random.default_rng(0).uniform(1, 100, streets.nnz)
    return streets


def mesh(side: int) -> scipy.sparse.csr_array:
    """A grid with diagonals: as many edges as a random graph, but long paths."""
    band = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    cells = scipy.sparse.csr_array(scipy.sparse.kron(band, band, format="csr"))
    cells.data = np.random.default_rng(0).uniform(1, 100, cells.nnz)
    return cells


WORK: dict[str, Callable[..., Any]] = {
    "all paths": graph.shortest_path,
    "all paths with predecessors": lambda g, **how: graph.shortest_path(g, return_predecessors=True, **how)[
        0
    ],
    "paths from 16 nodes": functools.partial(graph.shortest_path, indices=range(16)),
    "paths from one node": functools.partial(graph.shortest_path, indices=0),
    "bfs": functools.partial(graph.bfs, start=0),
    "reachability": graph.closure,
    "widest paths": functools.partial(graph.closure, semiring="max-min"),
    "weak components": lambda g, **how: graph.connected_components(g, **how)[1],
    "strong components": lambda g, **how: graph.connected_components(g, connection="strong", **how)[1],
    "spanning tree": lambda g, **how: graph.minimum_spanning_tree(g, **how).data,
    "PageRank": graph.pagerank,
}
CASES: list[tuple[str, Callable[..., Any], tuple[int, ...], tuple[str, ...]]] = [
    ("all paths", dense, (256,), EVERY),
    ("all paths", sparse, (1024, 4), EVERY),
    ("all paths", sparse, (2048, 1), EVERY),
    ("all paths with predecessors", sparse, (512, 8), EVERY),
    ("paths from 16 nodes", sparse, (20_000, 8), SPARSE),
    ("paths from 16 nodes", sparse, (8000, 16), SPARSE),
    ("paths from 16 nodes", mesh, (70,), SPARSE),
    ("paths from one node", dense, (1024,), EVERY),
    ("paths from one node", grid, (200,), SPARSE),
    ("bfs", sparse, (100_000, 8), SPARSE),
    ("bfs", sparse, (200_000, 5), SPARSE),
    ("bfs", mesh, (200,), SPARSE),
    ("reachability", sparse, (1024, 2), EVERY),
    ("widest paths", sparse, (1024, 2), EVERY),
    ("weak components", sparse, (200_000, 4), SPARSE),
    ("weak components", dense, (1024,), SPARSE),
    ("strong components", sparse, (50_000, 4), SPARSE),
    ("spanning tree", sparse, (100_000, 4), SPARSE),
    ("spanning tree", dense, (512,), SPARSE),
    ("PageRank", sparse, (5000, 8), SPARSE),
    ("PageRank", sparse, (200_000, 10), SPARSE),
    ("PageRank", dense, (2048,), EVERY),
]


def prepare(work: str, make: Callable[..., Any], sizes: tuple[int, ...]) -> Callable[..., Any]:
    return functools.partial(WORK[work], make(*sizes))


def points() -> Iterator[Point]:
    check = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-12)
    for work, make, sizes, strategies in CASES:
        name = f"{work}, {make.__name__} {' × '.join(f'{size:,}' for size in sizes)}"
        yield Point(name, functools.partial(prepare, work, make, sizes), strategies, check)
