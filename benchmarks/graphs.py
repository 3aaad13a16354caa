"""Shortest paths and PageRank, against SciPy."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from benchmarks._shared import tpu_estimate
from tpuapps import graph
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.limits import MinimumWork
from tpuapps.runtime import explainable

DAMPING = 0.85
TOLERANCE = 1e-10


@functools.cache
def complete_graph() -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 100, (1024, 1024))


@functools.cache
def web() -> scipy.sparse.csr_array:
    """A million nodes and ten million links. One node in twenty has no link out; a repeated link weighs 2."""
    rng, nodes, links = np.random.default_rng(0), 1_000_000, 10_000_000
    linking = rng.permutation(nodes)[: nodes * 19 // 20].astype(np.int32)
    ends = rng.choice(linking, links), rng.integers(0, nodes, links, np.int32)
    return scipy.sparse.csr_array((np.ones(links), ends), shape=(nodes, nodes))


@explainable
def all_paths() -> np.ndarray:
    return graph.shortest_path(complete_graph())


@explainable
def rank_pages() -> np.ndarray:
    return graph.pagerank(web(), DAMPING, tol=TOLERANCE)


def sparse_loop() -> np.ndarray:
    links = web()
    nodes = links.shape[0]
    out_weights = links.sum(axis=1)
    dead_ends = np.flatnonzero(out_weights == 0)
    shares = DAMPING / np.maximum(out_weights, 1)
    ranks, incoming = np.full(nodes, 1 / nodes), links.T
    while True:
        previous = ranks
        ranks = incoming @ (ranks * shares) + (DAMPING * ranks[dead_ends].sum() + 1 - DAMPING) / nodes
        if np.abs(ranks - previous).sum() < TOLERANCE:
            return ranks


def check_close(ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def cases() -> Iterator[Case | Figure]:
    yield Case(
        "all shortest paths, dense, n = 1,024",
        all_paths,
        [Peer("SciPy Floyd-Warshall", lambda: lambda: csgraph.floyd_warshall(complete_graph()), goal=5)],
        check_close,
        work=MinimumWork(products=1024**3, itemsize=8),  # a sum and a minimum for each triple of nodes
    )
    yield Case(
        "PageRank, 1M nodes and 10M edges",
        rank_pages,
        [Peer("SciPy sparse loop", lambda: sparse_loop, goal=1.2)],
        check_close,
        # Each of the 18 iterations reads at least a float32 weight and an int32 target for each edge.
        work=MinimumWork(nbytes=18 * 10_000_000 * 8),
    )
    yield tpu_estimate("all shortest paths, as above", all_paths)
