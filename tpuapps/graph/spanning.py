"""Minimum spanning forests. Of two edges with one weight the earlier is taken, so the answer is unique."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse.csgraph

from tpuapps import core
from tpuapps.core import Array
from tpuapps.graph.edge_chunks import find_roots, pass_work
from tpuapps.graph.graph import EdgeList, Graph
from tpuapps.graph.read import example_graph, read_graph
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    Work,
    explainable,
)

_EDGE_BYTES = 48


@dataclass(frozen=True)
class Forest:
    """`chosen` numbers, in order, the edges that span the graph's first `seen` edges."""

    graph: Graph
    chosen: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    seen: int = 0


SPANNING_TREE: Operation[Forest, tuple[np.ndarray, int]] = Operation(
    "graph.minimum_spanning_tree", example=lambda: Forest(example_graph())
)


@SPANNING_TREE.register
class Boruvka(Strategy[Forest, tuple[np.ndarray, int]]):
    """Every tree takes its lightest outgoing edge, which at least halves their number.

    An edge that one forest rejects is in no later one, so each round spans the last forest and a new chunk.
    """

    name = "scatter"

    @staticmethod
    def kernel(sources: Array, targets: Array, weights: Array, *, nodes: int) -> Array:
        own, numbers, none = core.iota(nodes), core.iota(len(sources)), len(sources)

        def grow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            roots, chosen, _ = state
            left, right = core.gather(roots, sources), core.gather(roots, targets)
            sides = [core.where(left != right, side, -1) for side in (left, right)]
            lightest, first = core.full(nodes, np.inf, weights.dtype), core.full(nodes, none, np.int32)
            for side in sides:
                lightest = core.scatter(lightest, side, weights, "min")
            for side in sides:
                first = core.scatter(
                    first, core.where(weights == core.gather(lightest, side), side, -1), numbers, "min"
                )
            parents = core.where(
                first < none, core.gather(left, first) + core.gather(right, first) - own, own
            )
            # Two trees that took the same edge point at each other: the lower one becomes the root.
            parents = core.where((core.gather(parents, parents) == own) & (own < parents), own, parents)
            joined = parents != own
            return (
                core.gather(find_roots(parents), roots),
                core.where(joined, first, chosen),
                core.any(joined),
            )

        start = own, core.full(nodes, -1, np.int32), np.True_
        return core.while_loop(lambda state: state[2], grow, start)[1]

    def loop_steps(self, problem: Forest) -> float:
        return 4 * math.log2(problem.graph.node_count + 1)

    def work(self, problem: Forest, target: Target) -> Work:
        return problem.graph.conversion_work() + 0.5 * self.loop_steps(problem) * pass_work(
            problem.graph, target
        )

    def split(self, problem: Forest, budget: Budget) -> Sequence[Piece]:
        graph, edges = problem.graph, problem.graph.edge_list
        nodes = budget.bucket(graph.node_count)
        size = budget.by_memory_alone().batch(graph.edge_count, _EDGE_BYTES, fixed_bytes=40 * nodes)
        # There must be room for new edges beside the forest.
        if size < min(graph.edge_count, 2 * graph.node_count):
            budget.require(40 * nodes + _EDGE_BYTES * 4 * nodes)
        stop = min(problem.seen + size - len(problem.chosen), graph.edge_count)
        numbers = np.concatenate([problem.chosen, np.arange(problem.seen, stop)])
        taken = numbers if problem.seen else slice(stop)
        inputs = [
            Tile(column[taken], (slice(size),), (size,), -1)
            for column in (edges.sources, edges.targets, edges.weights)
        ]
        return [Piece(inputs, {"nodes": nodes}, 40 * nodes + size * _EDGE_BYTES, (numbers, stop), 8)]

    def combine(self, problem: Forest, outputs: Outputs) -> tuple[np.ndarray, int]:
        piece, output = next(outputs)
        (numbers, stop), chosen = piece.where, np.asarray(output)
        return numbers[np.sort(chosen[chosen >= 0])], stop

    def resume(self, problem: Forest, result: tuple[np.ndarray, int]) -> Forest | None:
        return Forest(problem.graph, *result) if result[1] < problem.graph.edge_count else None


@SPANNING_TREE.register
class BySciPy(HostStrategy[Forest, tuple[np.ndarray, int]]):
    def work(self, problem: Forest, target: Target) -> Work:
        graph = problem.graph
        return graph.conversion_work(is_sorted=True) + Work(host_calls=15, host_sorted=3 * graph.edge_count)

    def run(self, problem: Forest) -> tuple[np.ndarray, int]:
        # With ranks as weights, ties fall as they do on a device, and each weight of the tree names its edge.
        edges = problem.graph.edge_list
        order = np.argsort(edges.weights, kind="stable")
        ranks = np.empty(len(order))
        ranks[order] = np.arange(1, len(order) + 1)
        ranked = replace(problem.graph, edges=replace(edges, weights=ranks))
        tree = scipy.sparse.csgraph.minimum_spanning_tree(ranked.sparse(np.minimum))
        return np.sort(order[tree.data.astype(np.int64) - 1]), len(order)


@explainable
def minimum_spanning_tree(
    csgraph: Any,
    overwrite: bool = False,
    *,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """The lightest set of edges that joins each component, whatever their direction.

    A matrix gives a sparse matrix, as in `scipy.sparse.csgraph`. A table of edges gives some of its rows.

    >>> from tpuapps import graph
    >>> graph.minimum_spanning_tree([[0, 1, 9], [0, 0, 2], [0, 0, 0]]).toarray()
    array([[0., 1., 0.],
           [0., 0., 2.],
           [0., 0., 0.]])
    """
    graph = read_graph(SPANNING_TREE.name, csgraph, source, target, weight)
    chosen = SPANNING_TREE.run(Forest(graph), strategy)[0] if graph.edge_count else np.empty(0, np.int64)
    if graph.labels is not None and isinstance(graph.edges, EdgeList):
        return csgraph.iloc[chosen]
    edges = graph.edge_list
    sources, targets, weights = edges.sources[chosen], edges.targets[chosen], edges.weights[chosen]
    if graph.labels is not None:
        return pd.DataFrame(
            {"source": graph.labels[sources], "target": graph.labels[targets], "weight": weights}
        )
    kind = scipy.sparse.csr_matrix if isinstance(csgraph, scipy.sparse.spmatrix) else scipy.sparse.csr_array
    return kind((weights, (sources, targets)), shape=(graph.node_count,) * 2)
