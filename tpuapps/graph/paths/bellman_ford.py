"""Best paths over a list of edges, by Bellman-Ford relaxation with many starts side by side as lanes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.graph.edge_chunks import EdgeChunks, estimated_diameter, pass_work
from tpuapps.graph.graph import Graph
from tpuapps.graph.paths.problem import NO_PREDECESSOR, Paths, PathSearch
from tpuapps.graph.paths.semirings import PathSemiring
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, Work, cores, spans
from tpuapps.runtime.planning.targets import target_of
from tpuapps.runtime.tiling.pieces import SECONDS_PER_PIECE

_CACHED_LANES = 16
_MOST_PASSES_PER_ROUND = 1024
_MESH_BRANCHING = 2
# This start stands for all nodes at once. It finds the cycles that the caller's starts do not reach.
_SUPER_SOURCE = -1


@dataclass(frozen=True)
class _Progress:
    """A row for each start. `settled` counts the edges just before `position` that cannot improve it."""

    values: np.ndarray
    predecessors: np.ndarray | None
    settled: np.ndarray
    position: int = 0
    passes: float = 0


def _starts(problem: PathSearch) -> np.ndarray:
    if problem.starts is None:
        return np.arange(problem.graph.node_count)
    return np.append(problem.starts, _SUPER_SOURCE) if problem.can_diverge else problem.starts


def _most_lanes(target: Target) -> int:
    return _CACHED_LANES if target.prefers_cached_blocks else target.lanes


def _passes(graph: Graph) -> float:
    """A guess at the passes of one search. Too low a guess costs far more than too high a one."""
    nodes = graph.node_count
    if graph.branching_factor is None:
        return min(2 * estimated_diameter(graph), nodes)
    if graph.branching_factor <= _MESH_BRANCHING:
        return min(1.5 * math.log2(nodes) + 2 * math.sqrt(nodes), nodes)
    levels = 4 + math.log(nodes, graph.branching_factor)
    return levels if graph.has_equal_weights else max(2 * levels, 1.5 * math.log2(nodes))


def _load_lanes(
    problem: PathSearch, rows: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Values and predecessors so far, shaped (nodes, lanes)."""
    nodes, semiring, progress = problem.graph.node_count, problem.semiring, problem.progress
    values = np.full(shape, semiring.zero, problem.dtype)
    predecessors = np.full(shape, NO_PREDECESSOR, np.int32) if problem.wants_predecessors else None
    if progress is None:
        for lane, start in enumerate(_starts(problem)[rows]):
            values[slice(nodes) if start == _SUPER_SOURCE else start, lane] = semiring.one
    else:
        values[:nodes, : len(rows)] = progress.values[rows].T
        if predecessors is not None:
            predecessors[:nodes, : len(rows)] = progress.predecessors[rows].T
    return values, predecessors


class BellmanFord(Strategy[PathSearch, Paths]):
    """Each round relaxes one chunk of the edges, for the starts that may still improve."""

    name = "scatter"
    uses_one_core = True

    @staticmethod
    def kernel(
        sources: Array,
        targets: Array,
        weights: Array,
        lanes: tuple[Array, Array | None],
        most: Array,
        *,
        semiring: PathSemiring,
    ) -> tuple[Array, Array | None, Array, Array]:
        def relax(state: tuple[Any, ...]) -> tuple[Any, ...]:
            values, predecessors, _, passes = state
            candidates = semiring.extend(core.gather(values, sources), weights[:, None])
            better = core.scatter(values, targets, candidates, semiring.best)
            improved = semiring.is_better(better, values)
            if predecessors is not None:
                # Only a strict improvement moves a predecessor, so no cycle of zero length enters the tree.
                winners = core.where(
                    candidates == core.gather(better, targets), sources[:, None], NO_PREDECESSOR
                )
                chosen = core.scatter(core.full_like(predecessors, NO_PREDECESSOR), targets, winners, "max")
                predecessors = core.where(improved, chosen, predecessors)
            return better, predecessors, core.any(improved, axis=0), passes + 1

        start = (*lanes, core.ones(lanes[0].shape[1], bool), np.int32(0))
        values, predecessors, improving, _ = core.while_loop(
            lambda state: core.any(state[2]) & (state[3] < most), relax, start
        )
        changed = core.any(values != lanes[0], axis=0)
        return values.T, None if predecessors is None else predecessors.T, changed, improving

    def _pass(self, problem: PathSearch, target: Target, lanes: int) -> Work:
        return pass_work(problem.graph, target, lanes) * (3 if problem.wants_predecessors else 1)

    def work(self, problem: PathSearch, target: Target) -> Work:
        lanes = min(problem.start_count, _most_lanes(target))
        passes = ceil_divide(problem.start_count, lanes) * _passes(problem.graph)
        sharing = min(cores(), problem.start_count) if target.has_serial_kernels else 1
        moving = Work(launches=4, transferred=16 * problem.start_count * problem.graph.node_count)
        return (
            problem.graph.conversion_work() + moving + passes / sharing * self._pass(problem, target, lanes)
        )

    def loop_steps(self, problem: PathSearch) -> float:
        return ceil_divide(problem.start_count, _CACHED_LANES) * _passes(problem.graph)

    def split(self, problem: PathSearch, budget: Budget) -> Sequence[Piece]:
        graph, progress = problem.graph, problem.progress
        nodes, edges = budget.bucket(graph.node_count), budget.bucket(graph.edge_count)
        value_bytes = problem.dtype.itemsize * (3 if problem.wants_predecessors else 1)
        threads = cores() if budget.target.has_serial_kernels and budget.device.backend != "numpy" else 1
        share = ceil_divide(len(_starts(problem)), threads)
        lanes = min(budget.bucket(share, 1), _most_lanes(budget.target))
        while lanes > 1 and 16 * edges + lanes * value_bytes * (edges + 4 * nodes) > budget.nbytes:
            lanes //= 2
        chunks = EdgeChunks.fitting(
            graph,
            problem.residents,
            budget,
            edge_bytes=16 + lanes * value_bytes,
            node_bytes=4 * lanes * value_bytes,
        )
        position = progress.position if progress else 0
        active = (
            np.flatnonzero(progress.settled < graph.edge_count)
            if progress
            else np.arange(len(_starts(problem)))
        )
        running_on = target_of(budget.device)
        timely = SECONDS_PER_PIECE / running_on.seconds(self._pass(problem, running_on, lanes))
        most = max(int(min(timely, _MOST_PASSES_PER_ROUND, graph.node_count)), 2)
        edge_inputs = [*chunks.ends(position), chunks.weights(position, problem.dtype)]
        return [
            Piece(
                [
                    *edge_inputs,
                    functools.partial(_load_lanes, problem, active[batch], (nodes, lanes)),
                    np.int32(most),
                ],
                {"semiring": problem.semiring},
                chunks.nbytes,
                (active[batch], chunks.span(position), most),
                min(most, math.ceil(_passes(graph))),
            )
            for batch in spans(len(active), lanes)
        ]

    def combine(self, problem: PathSearch, outputs: Outputs) -> Paths:
        nodes, edges = problem.graph.node_count, problem.graph.edge_count
        shape = len(_starts(problem)), nodes
        progress = problem.progress or _Progress(
            np.empty(shape),
            np.empty(shape, np.int32) if problem.wants_predecessors else None,
            np.zeros(shape[0], np.int64),
        )
        # The rows are improved in place. If the round is repeated, they must not count as settled.
        settled = progress.settled.copy()
        for piece, (values, predecessors, changed, improving) in outputs:
            rows, chunk, most = piece.where
            progress.values[rows] = np.asarray(values)[: len(rows), :nodes]
            if progress.predecessors is not None:
                progress.predecessors[rows] = np.asarray(predecessors)[: len(rows), :nodes]
            changed, improving = np.asarray(changed)[: len(rows)], np.asarray(improving)[: len(rows)]
            progress.settled[rows[changed]] = 0
            settled[rows] = np.where(improving, 0, progress.settled[rows] + chunk.stop - chunk.start)
        if np.all(settled >= edges):
            kept = slice(problem.start_count)
            return Paths(
                progress.values[kept], None if progress.predecessors is None else progress.predecessors[kept]
            )
        passes = progress.passes + (
            most if chunk.stop - chunk.start == edges else (chunk.stop - chunk.start) / edges
        )
        # A best path has fewer edges than there are nodes, and each pass finds at least one more of them.
        if problem.can_diverge and (
            passes > nodes + 1 or self._beats_every_simple_path(problem, progress.values)
        ):
            raise problem.semiring.cycle_error()
        return Paths(
            None, progress=replace(progress, settled=settled, position=chunk.stop % edges, passes=passes)
        )

    def _beats_every_simple_path(self, problem: PathSearch, values: np.ndarray) -> bool:
        """No path without a cycle is better than all the improving edges together, taken twice."""
        semiring, weights = problem.semiring, problem.graph.edge_list.weights
        with np.errstate(over="ignore", under="ignore"):
            together = semiring.times.reduce(weights[semiring.is_better(weights, semiring.one)])
            best = semiring.plus.reduce(values, axis=None)
            return bool(semiring.is_better(best, semiring.times(together, together)))

    def resume(self, problem: PathSearch, result: Paths) -> PathSearch | None:
        return result.progress and replace(problem, progress=result.progress)
