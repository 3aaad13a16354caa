"""Independent runs as one piece of work, so that cores, devices or a cluster's workers take one each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpuapps.physics.stepping.stepper import Solution, TimeStepper
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, Work, cores


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Runs of one size: those that have steps to go, each with its place, and the others' solutions."""

    waiting: tuple[tuple[int, Any], ...]
    solved: tuple[tuple[int, Solution], ...] = ()

    @classmethod
    def of(cls, problems: Sequence[Any]) -> Ensemble:
        return cls(tuple(enumerate(problems)))

    @property
    def solutions(self) -> list[Solution]:
        return [solution for _, solution in sorted(self.solved, key=lambda pair: pair[0])]


class Together(Strategy[Ensemble, Ensemble]):
    """A round takes the next steps of as many runs as there are workers, each by the strategy ``member``."""

    member: TimeStepper[Any]
    uses_one_core = has_tails = may_overflow = True

    def work(self, problem: Ensemble, target: Target) -> Work:
        return len(problem.waiting) * self.member.work(problem.waiting[-1][1], target)

    def loop_steps(self, problem: Ensemble) -> float:
        return len(problem.waiting) * self.member.loop_steps(problem.waiting[-1][1])

    def _share(self, problem: Ensemble, budget: Budget) -> tuple[int, Budget]:
        """How many runs go at once, and the budget of each."""
        first = problem.waiting[0][1]
        at_once = budget.workers
        if at_once == 1 and budget.target.shares_host_memory:
            at_once = max(
                min(cores(), int(budget.nbytes / 2 / first.points / self.member.point_bytes(first))), 1
            )
        seconds = budget.seconds / len(problem.waiting) * first.steps / max(problem.waiting[-1][1].steps, 1)
        return min(at_once, len(problem.waiting)), dataclasses.replace(budget, seconds=seconds, workers=1)

    def options(self, at_once: int) -> dict[str, Any]:
        """What the member's kernel is told of the others."""
        return {}

    def split(self, problem: Ensemble, budget: Budget) -> Sequence[Piece]:
        at_once, share = self._share(problem, budget)
        return [
            dataclasses.replace(
                piece, options={**piece.options, **self.options(at_once)}, where=(index, piece)
            )
            for index, (_, run) in enumerate(problem.waiting[:at_once])
            for piece in self.member.split(run, share)
        ]

    def rounds(self, problem: Ensemble, budget: Budget) -> int:
        at_once, share = self._share(problem, budget)
        return -(-len(problem.waiting) // at_once) * self.member.rounds(problem.waiting[0][1], share)

    def combine(self, problem: Ensemble, outputs: Outputs) -> Ensemble:
        waiting, solved = list(problem.waiting), list(problem.solved)
        for index, own in itertools.groupby(outputs, lambda pair: pair[0].where[0]):
            place, run = waiting[index]
            solution = self.member.combine(run, ((piece.where[1], output) for piece, output in own))
            waiting[index] = place, self.member.resume(run, solution)
            solved += [(place, solution)] if waiting[index][1] is None else []
        return Ensemble(tuple(pair for pair in waiting if pair[1] is not None), tuple(solved))

    def resume(self, problem: Ensemble, result: Ensemble) -> Ensemble | None:
        return result if result.waiting else None
