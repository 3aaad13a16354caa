"""PageRank's power iteration, over a list of edges or over a dense matrix."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.graph.edge_chunks import EdgeChunks, pass_work
from tpuapps.graph.graph import DenseMatrix, Graph
from tpuapps.ops.factor.stacks import matmul
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Tile,
    Work,
    bucket,
    cores,
    current_target,
    spans,
)

_USUAL_ITERATIONS = 30
_NODE_BYTES = 68
_EDGES_IN_CACHE, _NODES_PER_SUM = 1 << 15, 1 << 16
# From so many nodes on, scatters wait for memory, and a float32 total halves what they touch.
NODES_WORTH_FLOAT32 = 1 << 17
# Changes that have shrunk by this factor are near the rounding errors of the float32 steps before them.
_FLOAT32_RANGE = 1e-6
# A change over a node's weight out stays in float32's range, if that weight is within this factor of one.
_FLOAT32_WEIGHTS = 2.0**40


class Ranks(NamedTuple):
    """`change` is the sum of the last iteration's changes."""

    ranks: np.ndarray
    change: float
    remaining: Any = None


@dataclass(frozen=True)
class _Progress:
    """Vectors padded to the program's length. A `step` is the change that the next round carries on.

    `drift` is the sum of the float32 steps that `ranks` does not hold yet.
    """

    out_weights: np.ndarray
    dead_ends: np.ndarray
    allows_float32: bool
    ranks: np.ndarray
    step: np.ndarray | None = None
    drift: np.ndarray | None = None
    change: float = math.inf
    last_full_change: float = math.inf

    @property
    def is_full_iteration(self) -> bool:
        """Whether the next round maps the ranks themselves. The first may do that in float32."""
        return self.step is None or self.change == math.inf


@dataclass(frozen=True)
class RandomWalk:
    """A walker follows an edge with probability `alpha`, or else jumps by `teleport`.

    From a node with no edge out it jumps by `dangling`. None stands for a uniform `teleport`, and for a
    `dangling` that equals it.
    """

    graph: Graph
    alpha: float
    iterations_left: int
    tolerance: float
    teleport: np.ndarray | None = None
    dangling: np.ndarray | None = None
    progress: _Progress | None = None
    residents: Residents = field(default_factory=Residents)

    @property
    def dtype(self) -> np.dtype:
        """That of the next round."""
        return np.dtype(np.float64 if self.progress is None or self.progress.step is None else np.float32)

    @property
    def usual_iterations(self) -> int:
        return min(self.iterations_left, _USUAL_ITERATIONS) if self.tolerance else self.iterations_left


class PowerIteration(Strategy[RandomWalk, Ranks]):
    """The first round sums each node's outgoing weights, and each later one is an iteration.

    An iteration is affine, so its change is a linear map of the change before. On a large graph most
    iterations compute only that, in float32. One in float64 now and then, and always the last, removes their
    rounding.
    """

    @staticmethod
    @abstractmethod
    def flow(edges: Sequence[Array], shares: Array | None, start: Array) -> Array:
        """`start` plus what the edges carry into each node, given each source's share.

        Without shares, it adds the weight out of each node.
        """

    @abstractmethod
    def chunks(self, problem: RandomWalk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int]:
        """Each piece's edges, and a piece's bytes."""

    @classmethod
    def kernel(cls, *inputs: Any, nodes: int, is_first: bool) -> Array:
        if is_first:
            return cls.flow(inputs, None, core.zeros(nodes))
        *edges, ranks, out_weights, teleport, dangling, (alpha, uniform, dangling_mass, jump_mass) = inputs
        teleport = uniform if teleport is None else teleport
        jumps = dangling_mass * (teleport if dangling is None else dangling) + jump_mass * teleport
        start = core.broadcast_to(jumps, nodes)
        return cls.flow(edges, core.where(out_weights == 0, 0, alpha * ranks / out_weights), start)

    def loop_steps(self, problem: RandomWalk) -> float:
        return 2 * problem.usual_iterations

    def rounds(self, problem: RandomWalk, budget: Budget) -> int:
        return 1 + problem.usual_iterations

    def split(self, problem: RandomWalk, budget: Budget) -> Sequence[Piece]:
        nodes, progress, alpha = budget.bucket(problem.graph.node_count), problem.progress, problem.alpha
        chunks, nbytes = self.chunks(problem, budget, nodes)
        options = {"nodes": nodes, "is_first": progress is None}
        if progress is None:
            return [Piece(edges, options, nbytes) for edges in chunks]
        dtype = problem.dtype
        fixed = {"out": progress.out_weights, "teleport": problem.teleport, "dangling": problem.dangling}
        moving = progress.ranks if progress.step is None else progress.step
        vectors = [
            x if x is None else problem.residents.keep(name, Tile(x, (slice(nodes),), (nodes,), 0, dtype))
            for name, x in fixed.items()
        ]
        # The pieces' outputs are added, so only the first holds the jumps.
        factors = np.zeros((len(chunks), 4), dtype)
        factors[:, :2] = alpha, 1 / problem.graph.node_count
        factors[0, 2] = alpha * moving[progress.dead_ends].sum(dtype=np.float64)
        factors[0, 3] = 1 - alpha if progress.is_full_iteration else 0
        # A view of its own is read in place, where one that pieces share would be put on the device first.
        is_in_place = budget.target.shares_host_memory
        return [
            Piece([*edges, moving.view() if is_in_place else moving, *vectors, row], options, nbytes)
            for edges, row in zip(chunks, factors, strict=True)
        ]

    def _allows_float32(self, problem: RandomWalk, out_weights: np.ndarray) -> bool:
        is_large = problem.graph.node_count >= NODES_WORTH_FLOAT32
        if not (is_large and problem.tolerance and problem.iterations_left > 2):
            return False
        is_small = (out_weights > 0) & (out_weights < 1 / _FLOAT32_WEIGHTS)
        return not is_small.any() and out_weights.max() < _FLOAT32_WEIGHTS

    def combine(self, problem: RandomWalk, outputs: Outputs) -> Ranks:
        nodes, progress = problem.graph.node_count, problem.progress
        total = core.to_host(next(outputs)[1])
        for _, part in outputs:
            total += np.asarray(part)
        total[nodes:] = 0
        if progress is None:
            uniform = core.aligned_empty(total.shape, np.float64)
            uniform[:nodes], uniform[nodes:] = 1 / nodes, 0
            allows_float32 = self._allows_float32(problem, total)
            step = uniform.astype(np.float32) if allows_float32 else None
            first = _Progress(total, np.flatnonzero(total[:nodes] == 0), allows_float32, uniform, step)
            return Ranks(uniform, math.inf, replace(problem, progress=first))

        is_exact = progress.step is None
        if progress.is_full_iteration:
            ranks, step, drift = total.astype(np.float64, copy=False), total - progress.ranks, None
        else:
            ranks, step = progress.ranks, total
            drift = total if progress.drift is None else np.add(progress.drift, total, out=progress.drift)
        change = sum(float(np.abs(step[part]).sum()) for part in spans(len(step), _NODES_PER_SUM))
        if problem.iterations_left == 1 or (is_exact and change < problem.tolerance):
            return Ranks(ranks[:nodes], change)
        last_full_change = change if progress.is_full_iteration else progress.last_full_change
        expected = change * (change / progress.change if 0 < progress.change < math.inf else 1)
        is_worth_it = progress.allows_float32 and problem.iterations_left > 2
        uses_float32 = (
            is_worth_it and expected > problem.tolerance and change > _FLOAT32_RANGE * last_full_change
        )
        if not is_exact and not uses_float32:
            ranks, drift = ranks if drift is None else ranks + drift, None
            np.maximum(ranks, 0, out=ranks)  # rounding can take a rank of zero below it
            ranks /= ranks.sum()  # an error in the total would fade only as the powers of alpha
        progress = replace(
            progress,
            ranks=ranks,
            step=step.astype(np.float32, copy=False) if uses_float32 else None,
            drift=drift,
            change=change,
            last_full_change=last_full_change,
        )
        return Ranks(
            ranks, change, replace(problem, progress=progress, iterations_left=problem.iterations_left - 1)
        )

    def resume(self, problem: RandomWalk, result: Ranks) -> RandomWalk | None:
        return result.remaining


class OverEdges(PowerIteration):
    name = "scatter"
    uses_one_core = True

    @staticmethod
    def flow(edges: Sequence[Array], shares: Array | None, start: Array) -> Array:
        count, *columns = edges
        size = len(columns[0])
        size = math.gcd(size, _EDGES_IN_CACHE) if current_target().prefers_cached_blocks else size

        def add_edges(number: Array, total: Array) -> Array:
            sources, targets, *weights = (core.dynamic_slice_axis(x, number * size, size) for x in columns)
            if shares is None:
                return core.scatter(total, sources, weights[0] if weights else 1, "add")
            return core.scatter(total, targets, math.prod(weights, start=core.gather(shares, sources)), "add")

        return core.fori_loop(0, (count + size - 1) // size, add_edges, start)

    def work(self, problem: RandomWalk, target: Target) -> Work:
        graph = problem.graph
        one_pass = pass_work(graph, target) * (1 / min(cores(), 4) if target.has_serial_kernels else 1)
        iteration = one_pass + Work(launches=3, transferred=16 * graph.node_count)
        return graph.conversion_work() + problem.usual_iterations * iteration

    def chunks(self, problem: RandomWalk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int]:
        graph = problem.graph
        # Each piece passes over all the nodes too, so a core's share has at least as many edges.
        is_shared = budget.target.has_serial_kernels and graph.edge_count > 1 << 16
        share = budget.bucket(max(graph.edge_count // cores() + 1, nodes)) if is_shared else None
        chunks = EdgeChunks.fitting(
            graph, problem.residents, budget, edge_bytes=28, node_bytes=_NODE_BYTES, at_most=share
        )
        least, greatest = graph.weight_range or (1, 1)
        is_weighted = not least == greatest > 0  # equal weights cancel, so they need not be read

        def edges(first: int) -> list[Any]:
            weights = [chunks.weights(first, problem.dtype)] if is_weighted else []
            return [np.int32(chunks.span(first).stop - first), *chunks.ends(first), *weights]

        return [edges(part.start) for part in spans(graph.edge_count, chunks.length)], chunks.nbytes


class OverMatrix(PowerIteration):
    name = "matmul"

    @staticmethod
    def flow(edges: Sequence[Array], shares: Array | None, start: Array) -> Array:
        rows, first = edges
        if shares is None:
            return core.dynamic_update_axis(start, core.sum(rows, axis=1), first)
        inflow = matmul(core.dynamic_slice_axis(shares, first, len(rows))[None], rows)[0]
        return start + core.astype(inflow, start.dtype)

    def work(self, problem: RandomWalk, target: Target) -> Work:
        cells = bucket(problem.graph.node_count) ** 2
        # Emulated float64 is multiplied as eight digits.
        iteration = Work(launches=3, bytes_moved=8 * cells * (1 if target.has_native_64_bit else 8))
        return cells * Work(host_steps=10, transferred=8) + problem.usual_iterations * iteration

    def chunks(self, problem: RandomWalk, budget: Budget, nodes: int) -> tuple[list[list[Any]], int]:
        height = budget.by_memory_alone().batch(nodes, 32 * nodes, fixed_bytes=_NODE_BYTES * nodes)
        height = nodes if height >= nodes else math.gcd(height, nodes)  # the last slab must not stick out
        nbytes = (32 * height + _NODE_BYTES) * nodes
        matrix = DenseMatrix(problem.graph, 0.0, np.add, 0.0, nodes, np.dtype(float))
        slabs = [
            [problem.residents.keep("slab", Tile(matrix, (rows,))), np.int32(rows.start)]
            for rows in spans(nodes, height)
        ]
        return slabs, nbytes
