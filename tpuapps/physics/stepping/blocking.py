"""Stepping on a CPU in windows that stay in its cache, with one window on each core."""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.correlation import refuse_int8
from tpuapps.physics.stepping.buffers import buffered_steps, split_edges
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.shifts import (
    SIGNAL_ROWS,
    Shift,
    invariant_arrays,
    point_operations,
    rule_ghosts,
)
from tpuapps.runtime import Budget, Piece, Target, UnsupportedError, Work, cores, settings
from tpuapps.runtime.tiling.windows import Tiling, Window, held_bytes, window_side

# A window's arrays take this much together. A step touches about half, a core's share of the last cache.
_WINDOW_BYTES = 32 << 20
# Halos of this share of a window's side balance repeated work against copying the windows.
_SIDE_PER_HALO = 16
_LEAST_POINTS_PER_CORE = 1 << 15


class Blocked(Shift):
    """Temporal blocking: a window takes several steps before the next is read, within a halo as deep.

    The arithmetic is that of ``shift``, in padded buffers that are overwritten.
    """

    name = "blocked"
    uses_one_core = True
    kernel = staticmethod(buffered_steps)  # type: ignore[assignment]

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        fields = len(problem.fields)
        ghosts = rule_ghosts(problem.rule.stages, problem.edges, window.shape, problem.dtypes, fields)
        edges, values = split_edges(problem.edges[:fields], problem.dtype)
        inputs = [np.int32(count), problem.signals(SIGNAL_ROWS, window), ghosts, problem.rule.numbers, values]
        options = {"step": problem.step, "edges": edges}
        return Piece([*inputs, *self.tiles(problem, window)], options, iterations=count)

    def _tiling(self, problem: Evolution, nbytes: float) -> tuple[Tiling, int]:
        """The windows, and the steps that each takes in a pass over the grid."""
        most_points = nbytes / cores() / self.point_bytes(problem)
        points = min(_WINDOW_BYTES / self.point_bytes(problem), most_points)
        deepest = max(1, int(window_side(problem.shape, points) / _SIDE_PER_HALO / max(*problem.radius, 1)))
        # The depth follows from the whole run, so that all passes share a program.
        steps = max(min(problem.steps + problem.past.done, problem.snapshot_every or math.inf), 1)
        depth = int(-(-steps // -(-steps // min(deepest, self.longest_round(problem)))))
        halo = tuple(depth * width for width in problem.radius)
        tiling = Tiling.fitting(problem.shape, halo, problem.periodic, most_points, points)
        if len(tiling) < 4 * cores() and problem.points >= _LEAST_POINTS_PER_CORE * cores():
            # Among few windows, one more than a multiple of the cores would leave the others idle.
            tiling = tiling.shared_among(cores())
        return tiling, depth

    def schedule(self, problem: Evolution, budget: Budget) -> tuple[list[Window], int]:
        tiling, depth = self._tiling(problem, budget.nbytes)
        if len(tiling) == 1:
            return super().schedule(problem, budget)
        budget.require(held_bytes(tiling.shape, tiling.halo, self.point_bytes(problem)))
        return tiling.windows(), min(depth, problem.steps_to_next_stop)

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        _require_host_grid(problem, target)
        tiling, depth = self._tiling(problem, settings().memory_limit or math.inf)
        points = math.prod(tiling.shape)
        passes = 1 if len(tiling) == 1 else -(-problem.steps // depth)
        copying = Work(launches=1, transferred=points * self.point_bytes(problem))
        operations = point_operations(problem.rule.stages) / 2 + 3 * invariant_arrays(problem.rule.stages) + 1
        stepping = Work.slices(points * operations, problem.dtype) + Work(loop_trips=1)
        # Each core has a window, so a turn takes as long as that work would for all of them.
        return -(-len(tiling) // cores()) * cores() * (passes * copying + problem.steps * stepping)


def _require_host_grid(problem: Evolution, target: Target) -> None:
    if not target.prefers_cached_blocks:
        raise UnsupportedError("it is for a CPU's cache")
    config = settings()
    if config.cluster is not None or config.device == "all" or isinstance(config.device, tuple):
        raise UnsupportedError("it is for one device")
    arrays = (*problem.fields, *(problem.out or ()))
    is_traced = core.dispatch.current_trace() is not None
    if is_traced or problem.on_device or any(getattr(array, "is_stored", False) for array in arrays):
        raise UnsupportedError("it makes many passes, over a grid in the host's memory")
