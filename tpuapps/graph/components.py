"""Connected components. Each node's label converges to the least node of its component."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse.csgraph

from tpuapps import core
from tpuapps.core import Array
from tpuapps.graph.edge_chunks import EdgeChunks, estimated_diameter, find_roots, pass_work
from tpuapps.graph.graph import Graph
from tpuapps.graph.read import example_graph, read_graph
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Work,
    explainable,
)

_PASSES_PER_ROUND = 16
_USUAL_WEAK_PASSES = 7


@dataclass(frozen=True)
class Labelling:
    """`labels` and `classes` hold a vector, or for strong components two: see `_propagate`.

    `settled` counts the edges just before `position` that can change no label.
    """

    graph: Graph
    is_strong: bool
    labels: Any = None
    classes: Any = None
    position: int = 0
    settled: int = 0
    residents: Residents = field(default_factory=Residents)


class Labels(NamedTuple):
    least_nodes: Any
    remaining: Labelling | None = None


def _hook_and_jump(sources: Array, targets: Array, roots: Array) -> Array:
    """Hook each tree onto the least tree that an edge joins it to. Their number falls geometrically."""

    def hook(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = core.gather(state[0], sources), core.gather(state[0], targets)
        hooked = core.scatter(state[0], core.maximum(left, right), core.minimum(left, right), "min")
        return find_roots(hooked), core.any(left != right)

    return core.while_loop(lambda state: state[1], hook, (roots, np.True_))[0]


def _propagate(
    sources: Array, targets: Array, labels: Sequence[Array], classes: Sequence[Array]
) -> tuple[Any, Array, Array]:
    """Give each node the least node that reaches it, and the least that it reaches, within its class.

    The nodes of a strong component agree in both, so the pairs are the next, finer classes. Where the two are
    one node, the component is complete. Also tells whether any label changed, and whether some still are
    changing.
    """
    inside = sources >= 0
    for part in classes:
        inside = inside & (core.gather(part, sources) == core.gather(part, targets))
    sources, targets = core.where(inside, sources, -1), core.where(inside, targets, -1)

    def follow(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        (ancestors, descendants), _, passes = state
        earlier = core.scatter(ancestors, targets, core.gather(ancestors, sources), "min")
        later = core.scatter(descendants, sources, core.gather(descendants, targets), "min")
        moved = core.any((earlier != ancestors) | (later != descendants))
        jumped = (core.where(moved, core.gather(part, part), part) for part in (earlier, later))
        return tuple(jumped), moved, passes + 1

    start = tuple(labels), np.True_, np.int32(0)
    labels, moving, passes = core.while_loop(
        lambda state: state[1] & (state[2] < _PASSES_PER_ROUND), follow, start
    )
    return labels, passes > 1, moving


COMPONENTS: Operation[Labelling, Labels] = Operation(
    "graph.connected_components", example=lambda: Labelling(example_graph(), False)
)


@COMPONENTS.register
class LabelPropagation(Strategy[Labelling, Labels]):
    """Each round takes one chunk of the edges. Weak components need each chunk once."""

    name = "scatter"

    @staticmethod
    def kernel(
        sources: Array, targets: Array, labels: Any, classes: Any, *, nodes: int, is_strong: bool
    ) -> Any:
        own = core.iota(nodes)
        if is_strong:
            return _propagate(sources, targets, labels or (own, own), classes or (own * 0, own * 0))
        return (_hook_and_jump(sources, targets, labels[0] if labels else own),), np.False_, np.False_

    def loop_steps(self, problem: Labelling) -> float:
        return (
            3 * estimated_diameter(problem.graph)
            if problem.is_strong
            else 2 * math.log2(problem.graph.node_count + 1)
        )

    def work(self, problem: Labelling, target: Target) -> Work:
        passes = self.loop_steps(problem) if problem.is_strong else _USUAL_WEAK_PASSES
        return problem.graph.conversion_work() + passes * pass_work(problem.graph, target)

    def split(self, problem: Labelling, budget: Budget) -> Sequence[Piece]:
        chunks = EdgeChunks.fitting(problem.graph, problem.residents, budget, edge_bytes=32, node_bytes=40)
        inputs = [*chunks.ends(problem.position), problem.labels, problem.classes]
        options = {"nodes": budget.bucket(problem.graph.node_count), "is_strong": problem.is_strong}
        return [Piece(inputs, options, chunks.nbytes, chunks.span(problem.position), 8)]

    def combine(self, problem: Labelling, outputs: Outputs) -> Labels:
        piece, (labels, changed, moving) = next(outputs)
        chunk, edges = piece.where, problem.graph.edge_count
        settled = 0 if moving else chunk.stop - chunk.start + (0 if changed else problem.settled)
        if settled < edges:
            return Labels(None, replace(problem, labels=labels, position=chunk.stop % edges, settled=settled))
        if not np.array_equal(np.asarray(labels[0]), np.asarray(labels[-1])):
            return Labels(None, replace(problem, labels=None, classes=labels, position=0, settled=0))
        return Labels(np.asarray(labels[0])[: problem.graph.node_count])

    def resume(self, problem: Labelling, result: Labels) -> Labelling | None:
        return result.remaining


@COMPONENTS.register
class BySciPy(HostStrategy[Labelling, Labels]):
    def work(self, problem: Labelling, target: Target) -> Work:
        graph = problem.graph
        # Each step waits for memory, the longer the more nodes there are.
        steps = (20 + 80 * min(graph.node_count / 200_000, 1)) * (graph.edge_count + graph.node_count)
        return graph.conversion_work(is_sorted=True) + Work(host_calls=10, host_steps=steps)

    def run(self, problem: Labelling) -> Labels:
        matrix = problem.graph.sparse(np.maximum)
        count, labels = scipy.sparse.csgraph.connected_components(
            matrix, connection="strong" if problem.is_strong else "weak"
        )
        least_nodes = np.full(count, len(labels), np.int32)
        np.minimum.at(least_nodes, labels, np.arange(len(labels), dtype=np.int32))
        return Labels(least_nodes[labels])


@explainable
def connected_components(
    csgraph: Any,
    directed: bool = True,
    connection: str = "weak",
    return_labels: bool = True,
    *,
    source: Hashable | None = None,
    target: Hashable | None = None,
    strategy: str = "auto",
) -> Any:
    """The number of components and each node's component, as `scipy.sparse.csgraph` gives them.

    `connection` is "weak" or "strong". Components are numbered in the order of their first nodes.

    >>> from tpuapps import graph
    >>> graph.connected_components([[0, 0, 1], [0, 0, 0], [0, 0, 0]])
    (2, array([0, 1, 0], dtype=int32))
    """
    if str(connection).lower() not in ("weak", "strong"):
        raise ValueError(f'{COMPONENTS.name}: connection must be "weak" or "strong", not {connection!r}.')
    graph = read_graph(COMPONENTS.name, csgraph, source, target, unweighted=True)
    problem = Labelling(graph, bool(directed) and connection.lower() == "strong")
    least_nodes = COMPONENTS.run(problem, strategy).least_nodes if graph.node_count else np.empty(0, np.int32)
    is_first = least_nodes == np.arange(graph.node_count)
    count = int(is_first.sum())
    if not return_labels:
        return count
    labels = (np.cumsum(is_first, dtype=np.int32) - 1)[least_nodes]
    return count, labels if graph.labels is None else pd.Series(labels, graph.labels, name="component")
