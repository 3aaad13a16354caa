"""Shortest paths against SciPy, and closures against their definition."""

import inspect

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

import tpuapps as ta
from tests.graph.graphs import as_dense, assert_shortest_path_trees, graphs, random_graph
from tpuapps import graph
from tpuapps.graph.paths.problem import PathSearch
from tpuapps.graph.paths.searches import BFS
from tpuapps.graph.paths.semirings import PATH_SEMIRINGS
from tpuapps.graph.read import read_graph
from tpuapps.runtime.planning.targets import TARGETS

TENSOR_STRATEGIES = ["matmul", "scatter"]
STRATEGIES = [*TENSOR_STRATEGIES, "host"]
# Semiring: the better of two paths, a path extended by an edge, no path, the path of no edge.
SEMIRINGS = {
    "min-plus": (np.fmin, np.add, np.inf, 0),
    "max-plus": (np.fmax, np.add, -np.inf, 0),
    "max-min": (np.fmax, np.minimum, -np.inf, np.inf),
    "min-max": (np.fmin, np.maximum, np.inf, -np.inf),
    "max-mul": (np.fmax, np.multiply, 0, 1),
    "min-mul": (np.fmin, np.multiply, np.inf, 1),
}


def eager(**options):
    return ta.config(backend="numpy", **options)


def closure_by_definition(matrix, semiring):
    better, extend, absent, empty = SEMIRINGS[semiring]
    edges = as_dense(matrix, absent)
    paths = np.where(np.eye(len(edges)), empty, absent)
    for _ in edges:
        paths = better(paths, better.reduce(extend(paths[:, :, None], edges), axis=1))
    return paths


def check_shortest_paths(matrix, strategy, directed=True, indices=None):
    method = "BF" if matrix.nnz and matrix.data.min() < 0 else "D"
    distances, predecessors = graph.shortest_path(
        matrix, "auto", directed, True, indices=indices, strategy=strategy
    )
    assert distances.dtype == np.float64
    np.testing.assert_allclose(
        distances, csgraph.shortest_path(matrix, method, directed, indices=indices), atol=1e-12
    )
    weights = as_dense(matrix)
    starts = np.arange(len(weights))[slice(None) if indices is None else indices]
    assert_shortest_path_trees(
        weights if directed else np.minimum(weights, weights.T), starts, distances, predecessors
    )


@pytest.mark.parametrize("name", ["shortest_path", "minimum_spanning_tree", "connected_components"])
def test_signatures_extend_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (graph, csgraph))
    assert [(p.name, p.default) for p in theirs.values()] == [(p.name, p.default) for p in ours.values()][
        : len(theirs)
    ]


@pytest.mark.parametrize("strategy", TENSOR_STRATEGIES)
def test_compiled(backend, target, strategy):
    check_shortest_paths(random_graph(40, 120, "with zeros"), strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=40)
@given(graphs, st.booleans(), st.sampled_from([None, [0], [-1, 0, 0]]))
def test_any_graph(strategy, matrix, directed, indices):
    with eager():
        check_shortest_paths(matrix, strategy, directed, indices)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("indices", [None, [3, 1]])
def test_negative_weights(strategy, indices):
    matrix = random_graph(30, 300, acyclic=True)
    matrix.data -= 5
    with eager():
        check_shortest_paths(matrix, strategy, indices=indices)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("edges", "options"),
    [
        ({(0, 1): 1, (1, 2): -3, (2, 0): 1}, {}),
        ({(1, 2): -3, (2, 1): 2.999}, {"indices": 0}),
        ({(1, 1): -1, (0, 1): 1, (0, 2): 1}, {}),
        ({(0, 1): -1}, {"directed": False}),
    ],
)
def test_a_negative_cycle_is_an_error(strategy, edges, options):
    matrix = np.zeros((3, 3))
    for edge, weight in edges.items():
        matrix[edge] = weight
    with eager(), pytest.raises(csgraph.NegativeCycleError, match="negative cycle"):
        graph.shortest_path(matrix, strategy=strategy, **options)


@pytest.mark.parametrize("strategy", TENSOR_STRATEGIES)
def test_whole_weights_too_large_for_float32_stay_exact(strategy):
    with eager():
        distances = graph.shortest_path([[0, 2**24, 0], [0, 0, 1], [0, 0, 0]], indices=0, strategy=strategy)
    assert distances.tolist() == [0, 2**24, 2**24 + 1]


@pytest.mark.parametrize(("strategy", "limit"), [("matmul", "45kB"), ("scatter", "12kB")])
def test_batches_under_a_memory_limit(strategy, limit):
    matrix = random_graph(50, 600, "with zeros")
    with eager(memory_limit=limit), ta.profile() as profile:
        check_shortest_paths(matrix, strategy, indices=[4, 9])
        matrix = matrix.tolil()
        matrix[3, 4], matrix[4, 3] = -1, 0.5
        with pytest.raises(graph.NegativeCycleError):
            graph.shortest_path(matrix, indices=0, strategy=strategy)
    assert profile.steps[0].batches > 8


def test_a_path_longer_than_one_round():
    chain = scipy.sparse.eye_array(1100, k=1, format="csr")
    with eager():
        np.testing.assert_array_equal(graph.bfs(chain, 0, strategy="scatter"), np.arange(1100))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_closure(target, strategy, semiring):
    matrix = random_graph(20, 70, acyclic=semiring in ("max-plus", "min-mul"))
    matrix.data /= 10
    expected = closure_by_definition(matrix, semiring)
    with eager():
        if strategy == "host" and "plus" not in semiring:
            with pytest.raises(ta.UnsupportedError, match="SciPy has no"):
                graph.closure(matrix, semiring, strategy=strategy)
            return
        for form in (matrix, matrix.toarray(), as_dense(matrix, SEMIRINGS[semiring][2])):
            np.testing.assert_allclose(graph.closure(form, semiring, strategy=strategy), expected, rtol=1e-13)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_reachability(backend, target, strategy):
    matrix = random_graph(150, 200)
    reachable = graph.closure(matrix.toarray() > 0, "or-and", strategy=strategy)
    assert reachable.dtype == bool
    np.testing.assert_array_equal(reachable, np.isfinite(csgraph.shortest_path(matrix)))


def test_closure_keeps_zeros_as_edges_beside_infinities():
    assert graph.closure([[0, 0], [-np.inf, 0]], "max-plus").tolist() == [[0, 0], [-np.inf, 0]]
    assert graph.closure([[0, 0], [0, 0]], "max-plus").tolist() == [[0, -np.inf], [-np.inf, 0]]


@pytest.mark.parametrize("strategy", TENSOR_STRATEGIES)
@pytest.mark.parametrize(("semiring", "weight"), [("max-plus", 1), ("max-mul", 1.5), ("min-mul", 0.5)])
def test_a_cycle_that_improves_paths_is_an_error(strategy, semiring, weight):
    with eager(), pytest.raises(ValueError, match="a cycle improves"):
        graph.closure(weight * np.roll(np.eye(4), 1, axis=1), semiring, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(graphs, st.booleans())
def test_bfs(strategy, matrix, directed):
    with eager():
        levels, parents = graph.bfs(matrix, 0, directed, True, strategy=strategy)
    expected = csgraph.shortest_path(matrix, "D", directed, unweighted=True, indices=0)
    np.testing.assert_array_equal(levels, np.where(np.isinf(expected), -1, expected))
    steps = np.where(np.isfinite(as_dense(matrix)), 1, np.inf)
    assert_shortest_path_trees(
        steps if directed else np.minimum(steps, steps.T), [0], [expected], parents[None]
    )


@pytest.mark.parametrize("plan_for", ["cpu", "gpu", "tpu-v5e"])
def test_a_large_sparse_graph_is_never_made_dense(plan_for):
    matrix = random_graph(50_000, 200_000)
    calls = [(graph.bfs, 0), (graph.pagerank,), (graph.connected_components,), (graph.minimum_spanning_tree,)]
    with eager():
        steps = [ta.explain(call, matrix, *args, plan_for=plan_for).steps[0] for call, *args in calls]
    assert {step.strategy for step in steps} <= ({"scatter", "host"} if plan_for == "cpu" else {"scatter"})
    assert max(step.peak_bytes for step in steps) < 30e6


def test_all_pairs_of_a_huge_graph_are_refused_at_once():
    with pytest.raises(MemoryError, match="indices="):
        graph.shortest_path(scipy.sparse.eye_array(3_000_000, k=1))


@pytest.mark.parametrize("shape", ["mesh", "shuffled mesh", "random"])
def test_the_planner_tells_a_mesh_from_a_random_graph(shape):
    """Both have nine edges to a node, but relaxation needs 300 passes in one and 10 in the other."""
    rng, nodes = np.random.default_rng(0), 300 * 300
    band = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(300, 300))
    ends = np.array(scipy.sparse.kron(band, band).nonzero())
    if shape != "mesh":
        ends = rng.integers(0, nodes, ends.shape) if shape == "random" else rng.permutation(nodes)[ends]
    matrix = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(nodes, nodes))
    problem = PathSearch(
        read_graph("bfs", matrix, None, None, unweighted=True), PATH_SEMIRINGS["min-plus"], np.array([0])
    )
    relaxing, on_host = (BFS.strategies[name].cost(problem, TARGETS["cpu"]) for name in ("scatter", "host"))
    assert relaxing < 2 * on_host if shape == "random" else relaxing > 10 * on_host
