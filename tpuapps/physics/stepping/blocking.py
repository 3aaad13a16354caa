"""Stepping on a CPU in windows that stay in its cache, with one window on each core."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.stepping.stepper import March, Marching, Problem
from tpuapps.runtime import Budget, Target, UnsupportedError, Work, cores, settings
from tpuapps.runtime.tiling.windows import Tiling, Window, held_bytes, window_side

State = TypeVar("State")

# A window's arrays take this much together. A step touches about half, a core's share of the last cache.
_WINDOW_BYTES = 32 << 20
# Halos of this share of a window's side balance repeated work against copying the windows.
_SIDE_PER_HALO = 16
_LEAST_POINTS_PER_CORE = 1 << 15


class Blocking(Marching[Problem]):
    """Each window takes several steps before the next is read, which a halo as deep makes possible."""

    name = "blocked"
    uses_one_core = True

    @abstractmethod
    def point_operations(self, problem: Problem) -> float:
        """The operations, reads and writes of one step of one point."""

    def _tiling(self, problem: Problem, nbytes: float) -> tuple[Tiling, int]:
        """The windows, and the steps that each takes in a pass over the grid."""
        most_points = nbytes / cores() / self.point_bytes(problem)
        points = min(_WINDOW_BYTES / self.point_bytes(problem), most_points)
        deepest = max(1, int(window_side(problem.shape, points) / _SIDE_PER_HALO / max(*problem.reach, 1)))
        # The depth follows from the whole run, so that all passes share a program.
        steps = max(min(problem.steps + problem.past.done, problem.snapshot_every or math.inf), 1)
        depth = int(-(-steps // -(-steps // min(deepest, self.most_steps))))
        halo = tuple(depth * width for width in problem.reach)
        tiling = Tiling.fitting(problem.shape, halo, problem.periodic, most_points, points)
        if len(tiling) < 4 * cores() and problem.points >= _LEAST_POINTS_PER_CORE * cores():
            # Among few windows, one more than a multiple of the cores would leave the others idle.
            tiling = tiling.shared_among(cores())
        return tiling, depth

    def schedule(self, problem: Problem, budget: Budget) -> tuple[list[Window], int]:
        tiling, depth = self._tiling(problem, budget.nbytes)
        if len(tiling) == 1:
            return super().schedule(problem, budget)
        budget.require(held_bytes(tiling.shape, tiling.halo, self.point_bytes(problem)))
        return tiling.windows(), min(depth, problem.steps_to_next_stop)

    def work(self, problem: Problem, target: Target) -> Work:
        _require_host_grid(problem, target)
        tiling, depth = self._tiling(problem, settings().memory_limit or math.inf)
        points = math.prod(tiling.shape)
        passes = 1 if len(tiling) == 1 else -(-problem.steps // depth)
        copying = Work(launches=1, transferred=points * self.point_bytes(problem))
        stepping = Work.slices(points * self.point_operations(problem), problem.dtype) + Work(loop_trips=1)
        # Each core has a window, so a turn takes as long as that work would for all of them.
        return -(-len(tiling) // cores()) * cores() * (passes * copying + problem.steps * stepping)


def _require_host_grid(problem: March, target: Target) -> None:
    if not target.prefers_cached_blocks:
        raise UnsupportedError("it is for a CPU's cache")
    config = settings()
    if config.cluster is not None or config.device == "all" or isinstance(config.device, tuple):
        raise UnsupportedError("it is for one device")
    arrays = (*problem.fields, *(problem.out or ()))
    if problem.on_device or any(getattr(array, "is_stored", False) for array in arrays):
        raise UnsupportedError("it makes many passes, over a grid in the host's memory")


def in_pairs(count: Array, step: Callable[[Array, State], State], state: State) -> State:
    """``count`` steps that each swap two buffers. After two, both are back, so the loop copies neither."""
    pairs = count // 2
    state = core.fori_loop(0, pairs, lambda pair, state: step(2 * pair + 1, step(2 * pair, state)), state)
    return core.fori_loop(2 * pairs, count, step, state)
