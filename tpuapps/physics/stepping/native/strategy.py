"""When a rule runs as machine code, and what that costs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpuapps.physics.grid.correlation import refuse_int8
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.evolution import Evolution, Signals, Step
from tpuapps.physics.stepping.native.loops import Code, code_of, in_3d, row_padding
from tpuapps.physics.stepping.native.tiles import thread_count
from tpuapps.physics.stepping.shifts import RuleStepper
from tpuapps.runtime import Budget, Piece, Target, Work, cores
from tpuapps.runtime.strategy import native_start
from tpuapps.runtime.tiling.windows import Window

# Filling and emptying the buffers takes as long as some tens of steps, so a round has many more.
_LEAST_ROUND = 512
# The most samples and readings that a round holds.
_MOST_RECORDS = 1 << 22


class Native(RuleStepper):
    """The rule as vector instructions, on tiles that take many steps for each trip to memory."""

    name = "native"

    @staticmethod
    def kernel(
        signals: Signals,
        numbers: dict[str, np.ndarray],
        *arrays: Any,
        count: int,
        step: Step,
        code: Code,
        edges: tuple[Edges, ...],
        sharers: int = 1,
    ) -> Any:
        from tpuapps.physics.stepping.native.runs import Run

        run = Run(code, edges, list(map(np.asarray, arrays)), max(cores() // sharers, 1))
        fields, readings = run.advance(count, step, signals, numbers)
        return tuple(field.reshape(arrays[0].shape) for field in fields), readings

    def point_bytes(self, problem: Evolution) -> float:
        """The inputs, the buffers with their padded rows, and the results."""
        buffers = row_padding(problem.shape) * len(code_of(problem).like)
        return (len(problem.arrays) + buffers + len(problem.fields)) * problem.dtype.itemsize

    def longest_round(self, problem: Evolution) -> int:
        groups = [points for _, points, _ in problem.sources] + [points for _, points in problem.probes]
        records = len(problem.rule.series) + sum(points.weights.size for points in groups)
        return max(_MOST_RECORDS // records, 1) if records else self.most_steps

    def steps_in_round(self, problem: Evolution, budget: Budget) -> int:
        return min(max(budget.timely(problem.steps), _LEAST_ROUND), self.longest_round(problem))

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        inputs = [problem.signals(count, window), problem.rule.numbers, *self.tiles(problem, window)]
        options = {"count": count, "step": problem.step, "code": code_of(problem), "edges": problem.edges}
        return Piece(inputs, options)

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        start, code = native_start(), code_of(problem)
        idle = cores() / thread_count(in_3d(problem.shape, 1), code.margins, cores())
        step = Work.slices(code.step_cost(problem.shape) * idle / 2.5, problem.dtype)
        stops = problem.snapshot_every, problem.tolerance is not None and problem.check_every / 2, math.inf
        rounds = max(problem.steps / min(filter(None, stops)), 1)
        copies = Work(host_bytes=problem.points * self.point_bytes(problem), host_calls=60)
        # Compiling takes some tens of milliseconds once, so a share of that keeps small runs off it.
        return start + Work(host_calls=300) + rounds * copies + problem.steps * step
