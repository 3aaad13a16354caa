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
from tpuapps.graph.edge_chunks import EdgeChunks, pass_work, usual_hops
from tpuapps.graph.graph import Graph
from tpuapps.graph.paths.problem import NO_PREDECESSOR, Paths, PathSearch
from tpuapps.graph.paths.semirings import PathRule
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, Work, cores, spans
from tpuapps.runtime.planning.targets import target_of
from tpuapps.runtime.tiling.pieces import SECONDS_PER_PIECE

_CACHED_LANES = 16
_MOST_PASSES_PER_ROUND = 1024
_MESH_GROWTH = 2
# This start stands for all nodes at once. It finds the cycles that the caller's starts do not reach.
_EVERYWHERE = -1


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
    return np.append(problem.starts, _EVERYWHERE) if problem.can_diverge else problem.starts


def _most_lanes(target: Target) -> int:
    return _CACHED_LANES if target.prefers_cached_blocks else target.lanes


def _passes(graph: Graph) -> float:
    """A guess at the passes of one search. Too low a guess costs far more than too high a one."""
    nodes = graph.node_count
    if graph.growth is None:
        return min(2 * usual_hops(graph), nodes)
    if graph.growth <= _MESH_GROWTH:
        return min(1.5 * math.log2(nodes) + 2 * math.sqrt(nodes), nodes)
    levels = 4 + math.log(nodes, graph.growth)
    return levels if graph.has_equal_weights else max(2 * levels, 1.5 * math.log2(nodes))


def _load_lanes(
    problem: PathSearch, rows: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Values and predecessors so far, shaped (nodes, lanes)."""
    nodes, rule, progress = problem.graph.node_count, problem.rule, problem.progress
    values = np.full(shape, rule.absent, problem.dtype)
    predecessors = np.full(shape, NO_PREDECESSOR, np.int32) if problem.wants_predecessors else None
    if progress is None:
        for lane, start in enumerate(_starts(problem)[rows]):
            values[slice(nodes) if start == _EVERYWHERE else start, lane] = rule.empty
    else:
        values[:nodes, : len(rows)] = progress.values[rows].T
        if predecessors is not None:
            predecessors[:nodes, : len(rows)] = progress.predecessors[rows].T
    return values, predecessors


class Relaxation(Strategy[PathSearch, Paths]):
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
        rule: PathRule,
    ) -> tuple[Array, Array | None, Array, Array]:
        def relax(state: tuple[Any, ...]) -> tuple[Any, ...]:
            values, predecessors, _, passes = state
            offers = rule.extend(core.gather(values, sources), weights[:, None])
            better = core.scatter(values, targets, offers, rule.best)
            improved = rule.is_better(better, values)
            if predecessors is not None:
                # Only a strict improvement moves a predecessor, so no cycle of zero length enters the tree.
                winners = core.where(offers == core.gather(better, targets), sources[:, None], NO_PREDECESSOR)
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
        moving = Work(launches=4, transferred=16 * problem.start_count * problem.graph.node_count)
        return problem.graph.listing_work() + moving + passes * self._pass(problem, target, lanes)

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
                {"rule": problem.rule},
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
            raise problem.rule.cycle_error()
        return Paths(
            None, progress=replace(progress, settled=settled, position=chunk.stop % edges, passes=passes)
        )

    def _beats_every_simple_path(self, problem: PathSearch, values: np.ndarray) -> bool:
        """No path without a cycle is better than all the improving edges together, taken twice."""
        rule, weights = problem.rule, problem.graph.edge_list.weights
        with np.errstate(over="ignore", under="ignore"):
            together = rule.along.reduce(weights[rule.is_better(weights, rule.empty)])
            return bool(rule.is_better(rule.merge.reduce(values, axis=None), rule.along(together, together)))

    def resume(self, problem: PathSearch, result: Paths) -> PathSearch | None:
        return result.progress and replace(problem, progress=result.progress)
