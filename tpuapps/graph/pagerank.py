"""PageRank."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from tpuapps.graph.edge_chunks import cache_misses
from tpuapps.graph.graph import Graph
from tpuapps.graph.power_iteration import OverEdges, OverMatrix, RandomWalk, Ranks
from tpuapps.graph.read import example_graph, named_errors, read_graph
from tpuapps.ops.operands import whole_number
from tpuapps.runtime import (
    HostStrategy,
    Operation,
    Target,
    Work,
    explainable,
)

PAGERANK: Operation[RandomWalk, Ranks] = Operation(
    "graph.pagerank", example=lambda: RandomWalk(example_graph(), 0.85, 5, 0.0)
)
PAGERANK.register(OverEdges)
PAGERANK.register(OverMatrix)


@PAGERANK.register
class BySciPy(HostStrategy[RandomWalk, Ranks]):
    def work(self, problem: RandomWalk, target: Target) -> Work:
        graph = problem.graph
        product = 2 * cache_misses(graph, target) * graph.edge_count
        iteration = Work(host_calls=1, host_steps=product + 10 * graph.node_count)
        return graph.conversion_work() + Work(host_calls=15) + problem.usual_iterations * iteration

    def run(self, problem: RandomWalk) -> Ranks:
        edges, nodes, alpha = problem.graph.edge_list, problem.graph.node_count, problem.alpha
        incoming = scipy.sparse.coo_array(
            (edges.weights, (edges.targets, edges.sources)), shape=(nodes, nodes)
        )
        # For a single node, SciPy's products are scalars.
        out_weights = np.atleast_1d(np.ones(nodes) @ incoming)
        is_dangling = out_weights == 0
        teleport = 1 / nodes if problem.teleport is None else problem.teleport
        dangling = teleport if problem.dangling is None else problem.dangling
        ranks, change = np.full(nodes, 1 / nodes), math.inf
        for _ in range(problem.iterations_left):
            flow = np.atleast_1d(incoming @ (ranks / np.where(is_dangling, 1, out_weights)))
            flow += ranks[is_dangling].sum() * dangling
            ranks, previous = alpha * flow + (1 - alpha) * teleport, ranks
            if (change := float(np.abs(ranks - previous).sum())) < problem.tolerance:
                break
        return Ranks(ranks, change)


def _distribution(graph: Graph, value: Any, argument: str) -> np.ndarray | None:
    """Weights for the nodes, scaled to sum to one. A mapping may leave nodes out."""
    if value is None:
        return None
    if isinstance(value, Mapping | pd.Series):
        pairs = list(value.items())
        positions = graph.positions([node for node, _ in pairs], argument)
        weights = np.bincount(positions, np.array([weight for _, weight in pairs], float), graph.node_count)
    else:
        weights = np.asarray(value, np.float64)
    if weights.shape != (graph.node_count,):
        raise ValueError(
            f"{argument} must hold a weight for each of {graph.node_count} nodes, not shape {weights.shape}."
        )
    if not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError(f"{argument} must be finite, not negative, and not all zero.")
    return weights / weights.sum()


@explainable
def pagerank(
    csgraph: Any,
    alpha: float = 0.85,
    personalization: Any = None,
    max_iter: int = 1000,
    tol: float = 1e-10,
    *,
    dangling: Any = None,
    directed: bool = True,
    unweighted: bool = False,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """Each node's PageRank, as NetworkX defines it. The ranks sum to one; parallel edges add their weights.

    `personalization` weighs the nodes that a walker jumps to, and `dangling` those that it goes to from a
    node with no way out. Each is an array, or a mapping from nodes. The iteration ends when the ranks'
    changes sum to less than `tol`, and raises `RuntimeError` if `max_iter` comes first; `tol=0` asks for
    exactly that many.

    >>> from tpuapps import graph
    >>> graph.pagerank([[0, 1], [0, 0]], alpha=0.5).round(6)
    array([0.4, 0.6])
    """
    name = PAGERANK.name
    if not (0 <= alpha <= 1 and tol >= 0):
        raise ValueError(
            f"{name}: alpha must lie in [0, 1] and tol be zero or more, not {alpha!r} and {tol!r}."
        )
    max_iter = whole_number(name, "max_iter", max_iter)
    graph = read_graph(name, csgraph, source, target, weight, directed=directed, unweighted=unweighted)
    if graph.weight_range and graph.weight_range[0] < 0:
        raise ValueError(f"{name}: weights must not be negative, but one is {graph.weight_range[0]}.")
    ranks = np.empty(0)
    if graph.node_count:
        with named_errors(name):
            teleport = _distribution(graph, personalization, "personalization")
            dangling = _distribution(graph, dangling, "dangling")
        problem = RandomWalk(graph, float(alpha), max_iter, tol, teleport, dangling)
        ranks, change, _ = PAGERANK.run(problem, strategy)
        if tol and not change < tol:
            raise RuntimeError(
                f"{name}: after {max_iter} iterations the ranks still change by {change:.2g}, "
                f"and tol is {tol:.2g}. Raise max_iter or tol, or lower alpha."
            )
    return ranks if graph.labels is None else pd.Series(ranks, graph.labels, name="pagerank")
