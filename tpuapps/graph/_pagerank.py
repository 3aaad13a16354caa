"""PageRank by power iteration."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from tpuapps import core
from tpuapps.core import Array
from tpuapps.graph._edge_chunks import EdgeChunks, pass_seconds
from tpuapps.graph._graph import DenseMatrix, Graph
from tpuapps.graph._reading import example_graph, named_errors, read_graph
from tpuapps.linalg._inputs import as_count
from tpuapps.linalg.resident import Residents, by_memory_alone
from tpuapps.numpy.linalg._stacks import matmul
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    bucket,
    cores,
    explainable,
    spans,
)

_USUAL_ITERATIONS = 30
_NODE_BYTES = 56


class Ranks(NamedTuple):
    """`change` is the sum of the last iteration's changes."""

    ranks: np.ndarray
    change: float
    remaining: Any = None


@dataclass(frozen=True)
class Walk:
    """A walker follows an edge with probability `alpha`, and else jumps by `teleport`; from a dead end, by
    `dangling`.
    """

    graph: Graph
    alpha: float
    teleport: np.ndarray
    dangling: np.ndarray
    iterations_left: int
    tolerance: float
    ranks: np.ndarray | None = None
    out_weights: np.ndarray | None = None
    residents: Residents = field(default_factory=Residents)

    @property
    def usual_iterations(self) -> int:
        return min(self.iterations_left, _USUAL_ITERATIONS) if self.tolerance else self.iterations_left


def _example() -> Walk:
    graph = example_graph()
    uniform = np.full(graph.node_count, 1 / graph.node_count)
    return Walk(graph, 0.85, uniform, uniform, 5, 0.0)


PAGERANK: Operation[Walk, Ranks] = Operation("graph.pagerank", example=_example)


class PowerIteration(Strategy[Walk, Ranks]):
    """The first round sums each node's outgoing weights, and each later one is an iteration."""

    @staticmethod
    @abstractmethod
    def flow(edges: Sequence[Array], shares: Array | None, nodes: int) -> Array:
        """What these edges carry into each node, given each node's rank per weight; without, the weight out
        of it.
        """

    @abstractmethod
    def chunks(self, problem: Walk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int, Any]:
        """Each piece's edges, a piece's bytes, and the keeper of resident inputs."""

    @classmethod
    def kernel(cls, *inputs: Any, nodes: int, is_first: bool) -> Array:
        if is_first:
            return cls.flow(inputs, None, nodes)
        *edges, ranks, out_weights, teleport, dangling, alpha, adds_jumps = inputs
        is_dead_end = out_weights == 0
        # Without the barrier the division would be repeated for every edge.
        (shares,) = core.barrier(core.where(is_dead_end, 0, alpha * ranks / out_weights))
        stranded = core.sum(core.where(is_dead_end, ranks, 0))
        return cls.flow(edges, shares, nodes) + adds_jumps * (
            alpha * stranded * dangling + (1 - alpha) * teleport
        )

    def loop_steps(self, problem: Walk) -> float:
        return 2 * problem.usual_iterations

    def rounds(self, problem: Walk, budget: Budget) -> int:
        return 1 + problem.usual_iterations

    def split(self, problem: Walk, budget: Budget) -> Sequence[Piece]:
        nodes = budget.bucket(problem.graph.node_count)
        chunks, nbytes, keep = self.chunks(problem, budget, nodes)
        options = {"nodes": nodes, "is_first": problem.out_weights is None}
        if problem.out_weights is None:
            return [Piece(edges, options, nbytes) for edges in chunks]
        ranks, *fixed = (
            Tile(x, (slice(nodes),), (nodes,))
            for x in (problem.ranks, problem.out_weights, problem.teleport, problem.dangling)
        )
        shared = [
            ranks,
            *(keep(number, tile) for number, tile in enumerate(fixed)),
            np.float64(problem.alpha),
        ]
        return [
            Piece([*edges, *shared, np.float64(number == 0)], options, nbytes)
            for number, edges in enumerate(chunks)
        ]

    def combine(self, problem: Walk, outputs: Outputs) -> Ranks:
        nodes = problem.graph.node_count
        total = core.to_host(next(outputs)[1])[:nodes]
        for _, part in outputs:
            total += np.asarray(part)[:nodes]
        if problem.ranks is None:
            return Ranks(
                total, math.inf, replace(problem, out_weights=total, ranks=np.full(nodes, 1 / nodes))
            )
        difference = total - problem.ranks
        change = float(np.abs(difference, out=difference).sum())
        if problem.iterations_left == 1 or change < problem.tolerance:
            return Ranks(total, change)
        return Ranks(
            total, change, replace(problem, ranks=total, iterations_left=problem.iterations_left - 1)
        )

    def resume(self, problem: Walk, result: Ranks) -> Walk | None:
        return result.remaining


@PAGERANK.register
class OverEdges(PowerIteration):
    name = "scatter"
    uses_one_core = True

    @staticmethod
    def flow(edges: Sequence[Array], shares: Array | None, nodes: int) -> Array:
        sources, targets, weights = edges
        if shares is None:
            return core.scatter(core.zeros(nodes), sources, weights, "add")
        return core.scatter(core.zeros(nodes), targets, core.gather(shares, sources) * weights, "add")

    def cost(self, problem: Walk, target: Target) -> float:
        one_pass = pass_seconds(problem.graph, target) / (min(cores(), 4) if target.kind == "cpu" else 1)
        return problem.usual_iterations * (
            1e-3 + one_pass + target.seconds(transferred=16 * problem.graph.node_count)
        )

    def chunks(self, problem: Walk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int, Any]:
        graph = problem.graph
        # Each piece passes over all the nodes too, so a core's share has at least as many edges.
        is_shared = budget.target.kind == "cpu" and graph.edge_count > 1 << 16
        share = budget.bucket(max(graph.edge_count // cores() + 1, nodes)) if is_shared else None
        chunks = EdgeChunks.fitting(
            graph, problem.residents, budget, edge_bytes=24, node_bytes=_NODE_BYTES, at_most=share
        )
        firsts = range(0, chunks.count * chunks.size, chunks.size)
        return (
            [[*chunks.ends(first), chunks.weights(first, np.float64)] for first in firsts],
            chunks.nbytes,
            chunks.keep,
        )


@PAGERANK.register
class OverMatrix(PowerIteration):
    name = "matmul"

    @staticmethod
    def flow(edges: Sequence[Array], shares: Array | None, nodes: int) -> Array:
        rows, first = edges
        if shares is None:
            return core.dynamic_update_slice(core.zeros(nodes), core.sum(rows, axis=1), (first,))
        return matmul(core.dynamic_slice(shares, (first,), (len(rows),))[None], rows)[0]

    def cost(self, problem: Walk, target: Target) -> float:
        cells = bucket(problem.graph.node_count) ** 2
        one_pass = target.seconds(bytes_moved=8 * cells * (1 if target.has_native_64_bit else 8))
        return (
            1e-8 * cells
            + target.seconds(transferred=8 * cells)
            + problem.usual_iterations * (1e-3 + one_pass)
        )

    def chunks(self, problem: Walk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int, Any]:
        height = by_memory_alone(budget).batch(nodes, 32 * nodes, fixed_bytes=_NODE_BYTES * nodes)
        height = nodes if height >= nodes else math.gcd(height, nodes)  # the last slab must not stick out
        nbytes = (32 * height + _NODE_BYTES) * nodes
        keep = problem.residents.keeper(budget, height, nbytes + (8 * nodes**2 if height < nodes else 0))
        matrix = DenseMatrix(problem.graph, 0.0, np.add, 0.0, nodes, np.dtype(float))
        return (
            [
                [keep(("rows", rows.start), Tile(matrix, (rows,))), np.int32(rows.start)]
                for rows in spans(nodes, height)
            ],
            nbytes,
            keep,
        )


@PAGERANK.register
class BySciPy(HostStrategy[Walk, Ranks]):
    def cost(self, problem: Walk, target: Target) -> float:
        return 3e-4 + problem.usual_iterations * (2e-5 + 0.7 * pass_seconds(problem.graph, target))

    def run(self, problem: Walk) -> Ranks:
        edges, nodes, alpha = problem.graph.edge_list, problem.graph.node_count, problem.alpha
        incoming = scipy.sparse.coo_array(
            (edges.weights, (edges.targets, edges.sources)), shape=(nodes, nodes)
        )
        out_weights = np.bincount(edges.sources, edges.weights, nodes)
        is_dead_end = out_weights == 0
        ranks, change = np.full(nodes, 1 / nodes), math.inf
        for _ in range(problem.iterations_left):
            flow = (
                incoming @ (ranks / np.where(is_dead_end, 1, out_weights))
                + ranks[is_dead_end].sum() * problem.dangling
            )
            ranks, previous = alpha * flow + (1 - alpha) * problem.teleport, ranks
            if (change := float(np.abs(ranks - previous).sum())) < problem.tolerance:
                break
        return Ranks(ranks, change)


def _distribution(graph: Graph, value: Any, argument: str) -> np.ndarray:
    """Weights for the nodes, scaled to sum to one. A mapping may leave nodes out."""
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
    """Each node's PageRank, as NetworkX defines it. The ranks sum to one, and parallel edges add their
    weights.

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
    max_iter = as_count(name, "max_iter", max_iter)
    graph = read_graph(name, csgraph, source, target, weight, directed=directed, unweighted=unweighted)
    if graph.weight_range and graph.weight_range[0] < 0:
        raise ValueError(f"{name}: weights must not be negative, but one is {graph.weight_range[0]}.")
    ranks = np.empty(0)
    if graph.node_count:
        with named_errors(name):
            teleport = _distribution(
                graph,
                np.ones(graph.node_count) if personalization is None else personalization,
                "personalization",
            )
            dangling = teleport if dangling is None else _distribution(graph, dangling, "dangling")
        ranks, change, _ = PAGERANK.run(
            Walk(graph, float(alpha), teleport, dangling, max_iter, tol), strategy
        )
        if tol and not change < tol:
            raise RuntimeError(
                f"{name}: after {max_iter} iterations the ranks still change by {change:.2g}, "
                f"and tol is {tol:.2g}. Raise max_iter or tol, or lower alpha."
            )
    return ranks if graph.labels is None else pd.Series(ranks, graph.labels, name="pagerank")
