"""Shortest paths and PageRank, against SciPy."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from tpuapps import graph
from tpuapps.bench.harness import Case, Figure, Peer

DAMPING = 0.85
TOLERANCE = 1e-10


@functools.cache
def complete_graph() -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 100, (1024, 1024))


@functools.cache
def web() -> scipy.sparse.csr_array:
    """A million nodes and ten million links. One node in twenty has no link out."""
    rng, nodes, links = np.random.default_rng(0), 1_000_000, 10_000_000
    linking = rng.permutation(nodes)[: nodes * 19 // 20].astype(np.int32)
    ends = rng.choice(linking, links), rng.integers(0, nodes, links, np.int32)
    return scipy.sparse.csr_array((np.ones(links), ends), shape=(nodes, nodes))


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
        lambda: graph.shortest_path(complete_graph()),
        [Peer("SciPy Floyd-Warshall", lambda: lambda: csgraph.floyd_warshall(complete_graph()), goal=5)],
        check_close,
    )
    yield Case(
        "PageRank, 1M nodes and 10M edges",
        lambda: graph.pagerank(web(), DAMPING, tol=TOLERANCE),
        [Peer("SciPy sparse loop", lambda: sparse_loop, goal=0.8)],
        check_close,
    )
