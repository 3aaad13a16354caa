"""Stepping on a CPU in windows that stay in its cache, with one window on each core."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.correlation import refuse_int8
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.ghosts import ghost_tables
from tpuapps.physics.stepping.buffers import Pass, buffered_steps, passes_of, split_edges
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.hoisting import Derived, derived_widths, hoisted
from tpuapps.physics.stepping.rules import Program
from tpuapps.physics.stepping.shifts import (
    SIGNAL_ROWS,
    Shift,
    invariant_arrays,
    point_operations,
    rule_ghosts,
)
from tpuapps.runtime import Budget, Piece, Target, UnsupportedError, Work, cores, settings
from tpuapps.runtime.tiling.windows import Tiling, Window, held_bytes

# A step touches this much of a window at most: a core's share of the last cache.
_WINDOW_BYTES = 16 << 20
# Beyond the cache a step is so much slower.
_UNCACHED = 1.6
# Copying a window in and out takes as long as so many steps.
_STEPS_PER_COPY = 12
# Starting a window takes as long as a step of so many cells.
_POINTS_PER_LAUNCH = 1 << 20
_LEAST_POINTS_PER_CORE = 1 << 15


class _Layout(NamedTuple):
    slowdown: float  # of a step, against one of the whole grid in one core's cache
    tiling: Tiling
    depth: int  # the steps that each window takes in a pass over the grid


@functools.lru_cache(32)
def _best_layout(
    shape: tuple[int, ...],
    radius: tuple[int, ...],
    periodic: tuple[bool, ...],
    steps: int,
    fitting_points: float,
    cached_points: float,
    workers: int,
) -> _Layout:
    """Deep halos repeat work, and shallow ones copy the windows often."""
    points = math.prod(shape)

    def cost(window_points: float) -> float:
        return min(max(window_points / cached_points, 1), _UNCACHED) * window_points / points

    whole = _Layout(cost(points / workers) * workers, Tiling(shape, radius, periodic, shape), steps)
    layouts = [whole] if held_bytes(shape, radius, 1) <= fitting_points else []
    for most in {min(round(1.5**power), steps) for power in range(15)}:
        depth = -(-steps // -(-steps // most))
        halo = tuple(depth * width for width in radius)
        for preferred in (cached_points, math.inf):
            tiling = Tiling.fitting(shape, halo, periodic, fitting_points / workers, preferred)
            if len(tiling) < 4 * workers and points >= _LEAST_POINTS_PER_CORE * workers:
                # Among few windows, one more than a multiple of the cores would leave the others idle.
                tiling = tiling.shared_among(workers)
            size = math.prod(tiling.shape)
            if len(tiling) > 1 and (depth == 1 or held_bytes(tiling.shape, halo, workers) <= fitting_points):
                copying = (_STEPS_PER_COPY * size + _POINTS_PER_LAUNCH) / points / depth
                layouts.append(_Layout(-(-len(tiling) // workers) * (cost(size) + copying), tiling, depth))
    return min(layouts, key=lambda layout: layout.slowdown, default=whole)


@functools.lru_cache(8)
def _ghosts(
    stages: tuple[Program, ...],
    derived: tuple[Derived, ...],
    edges: tuple[Edges, ...],
    shape: tuple[int, ...],
    dtypes: tuple[np.dtype, ...],
) -> list[list[Any]]:
    """The coefficients' tables, as `buffered_steps` takes them."""
    return rule_ghosts(stages, edges, shape, dtypes, len(stages[0].results)) + [
        [
            ghost_tables(edges[array], shape, widths, dtypes[array])
            for array, widths in derived_widths(one).items()
        ]
        for one in derived
    ]


def _invariants_read(problem: Evolution) -> float:
    """`invariant_arrays`, where all the shifts of a derived array count as one."""
    stages, derived = hoisted(problem, only_shifted=True)
    taps = {tap for stage in stages for tap in stage.taps if tap[0] >= len(problem.arrays)}
    return max(invariant_arrays(problem) - len(taps), 0) + len(derived)


class Blocked(Shift):
    """Temporal blocking: a window takes several steps before the next is read, within a halo as deep.

    The arithmetic is that of ``shift``, in padded buffers that are overwritten.
    """

    name = "blocked"
    uses_one_core = True
    kernel = staticmethod(buffered_steps)  # type: ignore[assignment]

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        fields, (stages, derived) = len(problem.fields), hoisted(problem, only_shifted=True)
        ghosts = _ghosts(stages, derived, problem.edges, window.shape, problem.dtypes)
        edges, values = split_edges(problem.edges[:fields], problem.dtype)
        inputs = [np.int32(count), problem.signals(SIGNAL_ROWS, window), ghosts, problem.rule.numbers, values]
        options = {
            "step": dataclasses.replace(problem.step, stages=stages),
            "edges": edges,
            "derived": derived,
        }
        return Piece([*inputs, *self.tiles(problem, window)], options, iterations=count)

    def _passes(self, problem: Evolution) -> list[Sequence[Pass]]:
        edges, _ = split_edges(problem.edges[: len(problem.fields)], problem.dtype)
        return [passes_of(program, edges) for program in problem.rule.stages]

    def _buffers(self, problem: Evolution) -> int:
        return len(problem.fields) + max(
            sum(p.over is None for p in passes) for passes in self._passes(problem)
        )

    def point_bytes(self, problem: Evolution) -> float:
        """The inputs, the buffers and the results."""
        spared = (self.working_arrays - 2) * len(problem.fields) - self._buffers(problem)
        return super().point_bytes(problem) - spared * problem.dtype.itemsize

    def _layout(self, problem: Evolution, nbytes: float) -> _Layout:
        # The depth follows from the whole run, so that all passes share a program.
        stops = (
            problem.snapshot_every,
            problem.tolerance is not None and problem.check_every,
            self.longest_round(problem),
        )
        steps = max(min(problem.steps + problem.past.done, *filter(None, stops)), 1)
        touched = (self._buffers(problem) + _invariants_read(problem)) * problem.dtype.itemsize
        sizes = nbytes / self.point_bytes(problem), _WINDOW_BYTES / touched
        if problem.on_device:  # cutting it would take it through the host
            whole = Tiling(problem.shape, problem.radius, problem.periodic, problem.shape)
            return _Layout(1 if problem.points <= sizes[1] * cores() else _UNCACHED, whole, steps)
        return _best_layout(problem.shape, problem.radius, problem.periodic, steps, *sizes, cores())

    def schedule(self, problem: Evolution, budget: Budget) -> tuple[list[Window], int]:
        _, tiling, depth = self._layout(problem, budget.nbytes)
        if len(tiling) == 1:
            return super().schedule(problem, budget)
        budget.require(held_bytes(tiling.shape, tiling.halo, self.point_bytes(problem)))
        return tiling.windows(), min(depth, problem.steps_to_next_stop)

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        _require_host_grid(problem, target)
        slowdown, tiling, depth = self._layout(problem, settings().memory_limit or math.inf)
        operations = point_operations(problem.rule.stages) / 2 + 3 * _invariants_read(problem) + 1
        # The rates are those of all cores.
        stepping = Work.slices(problem.points * operations * slowdown * cores(), problem.dtype)
        launches = Work(
            launches=len(tiling) * -(-problem.steps // depth),
            transferred=problem.points * self.point_bytes(problem),
        )
        return launches + problem.steps * (stepping + Work(loop_trips=1))


def _require_host_grid(problem: Evolution, target: Target) -> None:
    if not target.prefers_cached_blocks:
        raise UnsupportedError("it is for a CPU's cache")
    config = settings()
    if config.cluster is not None or config.device == "all" or isinstance(config.device, tuple):
        raise UnsupportedError("it is for one device")
    arrays = (*problem.fields, *(problem.out or ()))
    is_traced = core.dispatch.current_trace() is not None
    if is_traced or any(getattr(array, "is_stored", False) for array in arrays):
        raise UnsupportedError("it makes many passes, over a grid in the host's memory")
