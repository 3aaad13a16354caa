"""Shortest paths, closures and breadth-first search."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.graph.graph import Graph
from tpuapps.graph.paths.bellman_ford import BellmanFord
from tpuapps.graph.paths.floyd_warshall import FloydWarshall
from tpuapps.graph.paths.problem import BySciPy, Paths, PathSearch
from tpuapps.graph.paths.semirings import PATH_SEMIRINGS
from tpuapps.graph.read import example_graph, named_errors, read_graph
from tpuapps.runtime import Operation, explainable, format_bytes, host_memory

_SHORTEST = PATH_SEMIRINGS["min-plus"]

SHORTEST_PATH: Operation[PathSearch, Paths] = Operation(
    "graph.shortest_path", example=lambda: PathSearch(example_graph(), _SHORTEST, wants_predecessors=True)
)
CLOSURE: Operation[PathSearch, Paths] = Operation(
    "graph.closure", example=lambda: PathSearch(example_graph().unweighted(), PATH_SEMIRINGS["or-and"])
)
BFS: Operation[PathSearch, Paths] = Operation(
    "graph.bfs", example=lambda: PathSearch(example_graph().unweighted(), _SHORTEST, np.array([1]))
)
for _operation in (SHORTEST_PATH, CLOSURE, BFS):
    for _strategy in (FloydWarshall, BellmanFord, BySciPy):
        _operation.register(_strategy)


def _search(operation: Operation[PathSearch, Paths], problem: PathSearch, strategy: str) -> Paths:
    shape = problem.start_count, problem.graph.node_count
    nbytes = shape[0] * shape[1] * (12 if problem.wants_predecessors else 8)
    if nbytes > host_memory():
        raise MemoryError(
            f"{operation.name}: the paths from {shape[0]:,} nodes need {format_bytes(nbytes)}, but this "
            f"machine has {format_bytes(host_memory())}. Start from fewer nodes, with indices=."
        )
    if 0 in shape:
        return Paths(np.empty(shape), np.empty(shape, np.int32))
    return operation.run(problem, strategy)


def _starts(function: str, graph: Graph, nodes: Any, argument: str) -> np.ndarray | None:
    with named_errors(function):
        return None if nodes is None else graph.positions(nodes, argument)


def _flat(starts: np.ndarray | None) -> np.ndarray | None:
    return None if starts is None else starts.ravel()


def _by_start(graph: Graph, starts: np.ndarray | None, rows: np.ndarray) -> Any:
    """A row for each start as the caller named them: one start gives a vector, and labels give pandas."""
    if starts is not None:
        rows = rows.reshape(*starts.shape, graph.node_count)
    if graph.labels is None:
        return rows
    if rows.ndim == 1:
        return pd.Series(rows, graph.labels, rows.dtype, name=graph.labels[starts.item()])  # type: ignore[union-attr]
    return pd.DataFrame(
        rows, graph.labels if starts is None else graph.labels[starts], graph.labels, rows.dtype, copy=False
    )


def _predecessors(graph: Graph, starts: np.ndarray | None, numbers: np.ndarray) -> Any:
    """SciPy's numbers for a matrix; else labels as they are, with None where there is no predecessor."""
    if graph.labels is not None:
        numbers = np.append(graph.labels.to_numpy(object), np.array([None]))[np.maximum(numbers, -1)]
    return _by_start(graph, starts, numbers)


@explainable
def shortest_path(
    csgraph: Any,
    method: str = "auto",
    directed: bool = True,
    return_predecessors: bool = False,
    unweighted: bool = False,
    overwrite: bool = False,
    indices: Any = None,
    *,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """The lengths of the shortest paths from every node, or from `indices`, as in `scipy.sparse.csgraph`.

    The graph is a dense or sparse matrix, or a DataFrame of edges with the columns that `source`, `target`
    and `weight` name, which gives labelled results. Weights may be negative; a negative cycle raises
    `NegativeCycleError`. `method` changes nothing: choose with `strategy`.

    >>> from tpuapps import graph
    >>> edges = pd.DataFrame({"source": ["a", "b", "a"], "target": ["b", "c", "c"], "weight": [1, 2, 9]})
    >>> graph.shortest_path(edges, indices="a").to_dict()
    {'a': 0.0, 'b': 1.0, 'c': 3.0}
    """
    name = SHORTEST_PATH.name
    if method not in ("auto", "FW", "D", "BF", "J"):
        raise ValueError(f'{name}: method must be "auto", "FW", "D", "BF" or "J", not {method!r}.')
    graph = read_graph(name, csgraph, source, target, weight, directed=directed, unweighted=unweighted)
    starts = _starts(name, graph, indices, "indices")
    paths = _search(
        SHORTEST_PATH, PathSearch(graph, _SHORTEST, _flat(starts), bool(return_predecessors)), strategy
    )
    distances = _by_start(graph, starts, paths.values)
    return (distances, _predecessors(graph, starts, paths.predecessors)) if return_predecessors else distances


@explainable
def closure(
    a: Any,
    semiring: str = "or-and",
    *,
    directed: bool = True,
    indices: Any = None,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """The value of the best path from every node, or from `indices`, to every node. The empty path counts.

    `semiring` is "or-and" (reachability), "min-plus" (shortest), "max-plus" (longest), "max-min" (widest),
    "min-max" (least bottleneck), "max-mul" (most reliable) or "min-mul" (least reliable). In a dense matrix
    an infinity means no edge, and so does zero if there is no infinity.

    >>> from tpuapps import graph
    >>> graph.closure([[0, 5, 2], [0, 0, 3], [0, 0, 0]], "max-min", indices=0)
    array([inf,  5.,  3.])
    """
    name = CLOSURE.name
    if not isinstance(semiring, str) or semiring not in PATH_SEMIRINGS:
        raise ValueError(f"{name}: semiring must be one of {list(PATH_SEMIRINGS)}, not {semiring!r}.")
    algebra, is_boolean = PATH_SEMIRINGS[semiring], semiring == "or-and"
    graph = read_graph(
        name,
        a,
        source,
        target,
        weight,
        directed=directed,
        unweighted=is_boolean,
        infinity_marks_absence=not is_boolean,
    )
    if algebra.times is np.multiply and graph.weight_range:
        least = graph.weight_range[0]
        if least < 0 or (least == 0 and algebra.best == "min"):
            raise ValueError(
                f'{name}: "{semiring}" needs positive weights, such as probabilities, but one is {least}.'
            )
    starts = _starts(name, graph, indices, "indices")
    values = _search(CLOSURE, PathSearch(graph, algebra, _flat(starts)), strategy).values
    return _by_start(graph, starts, values != 0 if is_boolean else values)


@explainable
def bfs(
    csgraph: Any,
    start: Any,
    directed: bool = True,
    return_predecessors: bool = False,
    *,
    source: Hashable | None = None,
    target: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """How many edges each node lies from `start`, or -1 if it cannot be reached.

    Several starts give a row each.

    >>> from tpuapps import graph
    >>> graph.bfs([[0, 1, 0], [0, 0, 1], [0, 0, 0]], 1)
    array([-1,  0,  1], dtype=int32)
    """
    if start is None:
        raise TypeError(f"{BFS.name}: start must be a node or a list of nodes, not None.")
    graph = read_graph(BFS.name, csgraph, source, target, directed=directed, unweighted=True)
    starts = _starts(BFS.name, graph, start, "start")
    paths = _search(BFS, PathSearch(graph, _SHORTEST, _flat(starts), bool(return_predecessors)), strategy)
    levels = _by_start(graph, starts, np.where(paths.values < np.inf, paths.values, -1).astype(np.int32))
    return (levels, _predecessors(graph, starts, paths.predecessors)) if return_predecessors else levels
