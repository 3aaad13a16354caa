"""Components and spanning trees against SciPy, and PageRank against NetworkX."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

import tpuapps as ta
from tests.graph.graphs import assert_same_partition, graphs, random_graph
from tpuapps import graph


def check_components(matrix, connection, strategy):
    count, labels = graph.connected_components(matrix, connection=connection, strategy=strategy)
    expected_count, expected = csgraph.connected_components(matrix, connection=connection)
    assert (count, labels.dtype) == (expected_count, np.int32)
    assert_same_partition(labels, expected)
    assert np.all(np.diff(np.unique(labels, return_index=True)[1]) > 0)


def check_spanning_tree(matrix, strategy):
    tree = graph.minimum_spanning_tree(matrix, strategy=strategy)
    np.testing.assert_array_equal(tree.toarray(), csgraph.minimum_spanning_tree(matrix).toarray())
    assert tree.nnz == matrix.shape[0] - csgraph.connected_components(matrix)[0]


def check_pagerank(matrix, strategy, directed=True, **options):
    networkx = pytest.importorskip("networkx")
    network = networkx.MultiDiGraph() if directed else networkx.MultiGraph()
    network.add_nodes_from(range(matrix.shape[0]))
    entries = matrix.tocoo()
    network.add_weighted_edges_from(
        zip(entries.row.tolist(), entries.col.tolist(), entries.data, strict=True)
    )
    expected = networkx.pagerank(network, 0.6, tol=1e-14, max_iter=500, **options)
    ranks = graph.pagerank(matrix, 0.6, directed=directed, strategy=strategy, **options)
    assert ranks.shape == (len(expected),)
    np.testing.assert_allclose(ranks, list(expected.values()), atol=1e-9)


def test_compiled(backend):
    matrix = random_graph(60, 100, "whole")
    check_components(matrix, "weak", "scatter")
    check_components(matrix, "strong", "scatter")
    check_spanning_tree(matrix, "scatter")
    check_pagerank(matrix, "scatter")
    check_pagerank(matrix, "matmul")


@pytest.mark.parametrize("strategy", ["scatter", "host"])
@settings(max_examples=40)
@given(graphs)
def test_components_and_trees_of_any_graph(strategy, matrix):
    with ta.config(backend="numpy"):
        check_components(matrix, "weak", strategy)
        check_components(matrix, "strong", strategy)
        check_spanning_tree(matrix, strategy)


@pytest.mark.parametrize("strategy", ["scatter", "matmul", "host"])
@given(graphs, st.booleans(), st.sampled_from([{}, {"personalization": {0: 2}}, {"dangling": {0: 1}}]))
def test_pagerank_of_any_graph(strategy, matrix, directed, options):
    with ta.config(backend="numpy"):
        check_pagerank(matrix, strategy, directed, **options)


@pytest.mark.parametrize("weight", [0, 2])
def test_pagerank_of_one_node(weight):
    check_pagerank(scipy.sparse.csr_array([[weight]]), "host")


def test_pagerank_by_products_on_a_tpu_plan():
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        check_pagerank(random_graph(12, 60), "matmul")


def test_float32_steps_leave_no_rank_below_zero(monkeypatch):
    monkeypatch.setattr("tpuapps.graph.power_iteration.NODES_WORTH_FLOAT32", 1)
    matrix = scipy.sparse.random(200, 200, 0.01, "csr", random_state=0)
    with ta.config(backend="numpy"):
        ranks = graph.pagerank(matrix, 0.95, {3: 1, 9: 2}, tol=1e-3, strategy="scatter")
    assert ranks.min() >= 0
    assert ranks.sum() == pytest.approx(1, abs=1e-14)


@pytest.mark.parametrize("scale", [1, 1e-60, 1e60])
def test_pagerank_keeps_float64_accuracy_through_float32_steps(monkeypatch, scale):
    monkeypatch.setattr("tpuapps.graph.power_iteration.NODES_WORTH_FLOAT32", 1)
    matrix = random_graph(300, 600).tolil()
    matrix[:200, 0] = 1
    matrix *= scale
    with ta.config(backend="numpy"):
        ours, plain = (graph.pagerank(matrix, tol=1e-14, strategy=name) for name in ("scatter", "host"))
    assert np.abs(ours - plain).sum() < 1e-13


def test_long_cycles_in_a_chain():
    names = np.random.default_rng(0).permutation(120)
    ring = np.roll(np.eye(40), 1, axis=1)
    matrix = scipy.linalg.block_diag(ring, ring, ring) + np.eye(120, k=40)
    with ta.config(backend="numpy"):
        check_components(matrix[names][:, names], "strong", "scatter")


def test_batches_under_a_memory_limit():
    matrix = random_graph(60, 900, "whole")
    with ta.config(backend="numpy", memory_limit="18kB"), ta.profile() as profile:
        check_components(random_graph(60, 1800, acyclic=True), "strong", "scatter")
        check_components(matrix, "strong", "scatter")
        check_components(matrix, "weak", "scatter")
        check_spanning_tree(matrix, "scatter")
        check_pagerank(matrix, "scatter")
        check_pagerank(matrix, "matmul")
    assert min(step.batches for step in profile.steps) > 1


def test_pagerank_says_when_it_has_not_converged():
    swing = [[0, 1, 0], [1, 0, 0], [1, 0, 0]]
    with pytest.raises(RuntimeError, match="after 50 iterations"):
        graph.pagerank(swing, 1.0, max_iter=50)
    for strategy in ("scatter", "host"):
        with ta.config(backend="numpy"):
            np.testing.assert_allclose(
                graph.pagerank(swing, 1.0, max_iter=3, tol=0, strategy=strategy), [2 / 3, 1 / 3, 0]
            )
