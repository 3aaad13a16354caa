"""Paths, closures, components, spanning trees and PageRank, on dense, sparse and grid-like graphs."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.sweeps import Draw, Point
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
ALL_PAIRS = ("all paths", "all paths with predecessors", "reachability", "widest paths")


def prepare(work: str, make: Callable[..., Any], sizes: tuple[int, ...]) -> Callable[..., Any]:
    return functools.partial(WORK[work], make(*sizes))


def points(draw: Draw) -> Iterator[Point]:
    check = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-12)
    for work in [*WORK] * 3:
        make = draw.choice([sparse, sparse, sparse, dense, grid, mesh])
        most = 800 if work in ALL_PAIRS else 1e4 if "16" in work else 4e4 if make in (grid, mesh) else 2e5
        nodes = draw.size(64, min(most / 3, 1500)) if make is dense else draw.size(min(most / 8, 2000), most)
        sizes = {dense: (nodes,), sparse: (nodes, draw.size(1, 12))}.get(make, (math.isqrt(nodes),))
        has_matrix = nodes <= 1500 and not work.endswith(("components", "tree"))
        name = f"{work}, {make.__name__} {' × '.join(f'{size:,}' for size in sizes)}"
        yield Point(
            name, functools.partial(prepare, work, make, sizes), EVERY if has_matrix else SPARSE, check
        )
