"""Random graphs, and checks that hold for any valid answer."""

import numpy as np
import scipy.sparse
from hypothesis import strategies as st

WEIGHTS = {
    "real": lambda rng, count: rng.uniform(0.1, 10, count),
    "whole": lambda rng, count: rng.integers(1, 4, count).astype(float),
    "with zeros": lambda rng, count: rng.integers(0, 3, count) * 0.1,
}


def random_graph(nodes, edges, weights="real", seed=0, acyclic=False):
    """A CSR matrix in which stored zeros are edges. It may have loops, unless it is acyclic."""
    rng = np.random.default_rng(seed)
    sources, targets = np.divmod(rng.choice(nodes**2, min(edges, nodes**2), replace=False), nodes)
    if acyclic:
        names = rng.permutation(nodes)
        sources, targets = names[sources[sources < targets]], names[targets[sources < targets]]
    ends = sources.astype(np.int32), targets.astype(np.int32)
    return scipy.sparse.csr_array((WEIGHTS[weights](rng, len(sources)), ends), shape=(nodes, nodes))


graphs = st.builds(
    random_graph, st.integers(1, 24), st.integers(0, 70), st.sampled_from(list(WEIGHTS)), st.integers(0, 99)
)


def as_dense(matrix, absent=np.inf):
    entries = matrix.tocoo()
    dense = np.full(matrix.shape, absent, float)
    dense[entries.row, entries.col] = entries.data
    return dense


def assert_shortest_path_trees(weights, starts, distances, predecessors):
    """Following the predecessors leads back to the start, over edges that add up to the distance."""
    assert predecessors.dtype == np.int32
    nodes = np.arange(len(weights))
    for start, row, parents in zip(starts, distances, predecessors, strict=True):
        np.testing.assert_array_equal(parents == -9999, np.isinf(row) | (nodes == start))
        here, lengths = nodes[np.isfinite(row)], np.zeros(np.isfinite(row).sum())
        for _ in nodes:
            moving = here != start
            lengths[moving] += weights[parents[here[moving]], here[moving]]
            here[moving] = parents[here[moving]]
            if not moving.any():
                break
        assert np.all(here == start)
        np.testing.assert_allclose(lengths, row[np.isfinite(row)], atol=1e-11)


def assert_same_partition(labels, expected):
    assert len({*zip(labels, expected, strict=True)}) == len({*labels}) == len({*expected})
