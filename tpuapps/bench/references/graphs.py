"""Graph algorithms, by SciPy and by dense matrices."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csgraph

from tpuapps.bench.references.known import Known, noise


def _matrix(problem: Any, merge: np.ufunc = np.minimum, absent: float = np.inf) -> np.ndarray:
    edges, matrix = problem.graph.edge_list, np.full((problem.graph.node_count,) * 2, absent)
    merge.at(matrix, (edges.sources, edges.targets), edges.weights)
    return matrix


def _paths(problem: Any) -> Any:
    options = {"indices": problem.starts, "return_predecessors": problem.wants_predecessors}
    return csgraph.dijkstra(_matrix(problem), **options)


def _components(problem: Any) -> np.ndarray:
    """Each node's label is the least node of its component."""
    _, labels = csgraph.connected_components(np.isfinite(_matrix(problem)), connection="weak")
    return (labels[:, None] == labels).argmax(axis=1)


def _spanning_tree(problem: Any) -> tuple[np.ndarray, int]:
    """The numbers of the chosen edges, which their distinct weights tell, and the count of all edges."""
    weights = problem.graph.edge_list.weights
    tree = csgraph.minimum_spanning_tree(_matrix(problem))
    return np.flatnonzero(np.isin(weights, tree.data)), len(weights)


def _pagerank(problem: Any) -> tuple[np.ndarray, float]:
    """The ranks, and how much the last step changed them, from powers of the Google matrix."""
    links = _matrix(problem, np.add, 0.0)
    links[links.sum(axis=1) == 0] = 1
    google = problem.alpha * links / links.sum(axis=1, keepdims=True) + (1 - problem.alpha) / len(links)
    before = np.linalg.matrix_power(google, problem.iterations_left - 1).mean(axis=0)
    return before @ google, np.abs(before @ google - before).sum()


def _close_weights(problem: Any) -> Any:
    """In 32 bits, these would all be equal."""
    edges = problem.graph.edge_list
    edges = replace(edges, weights=1 + 1e-9 * noise("f8", len(edges.weights)))
    return replace(problem, graph=replace(problem.graph, edges=edges))


REFERENCES = {
    "graph.bfs": Known(_paths),
    "graph.closure": Known(lambda problem: np.isfinite(_paths(problem)).astype(float)),
    "graph.connected_components": Known(_components),
    "graph.minimum_spanning_tree": Known(_spanning_tree, _close_weights),
    "graph.pagerank": Known(_pagerank),
    "graph.shortest_path": Known(_paths, _close_weights),
}
