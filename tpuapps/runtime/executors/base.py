"""What every executor provides."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tpuapps.core import activity
from tpuapps.runtime.ranges import RangeCheck
from tpuapps.runtime.strategy import Outputs, Strategy
from tpuapps.runtime.tiling.pieces import Budget, Piece


class Executor(ABC):
    """Runs a strategy's kernel on pieces, and keeps what a profile wants to know of the run.

    `device` and `backend` are set only where they are not those of the budget's device. `failed` tells
    an error in running a piece from one in combining the outputs.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.device: str | None = None
        self.backend: str | None = None
        self.compiled = False
        self.batches = 0
        self.halvings = 0
        self.failed = False

    @abstractmethod
    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        """Yield each piece with its finished output, in order."""

    def range_check(self, budget: Budget) -> RangeCheck:
        return RangeCheck(budget.target, self.strategy.has_tails, self.strategy.may_overflow)

    def notes(self) -> list[str]:
        return []


def in_order(pieces: Sequence[Piece], submit: Callable[[int], Any], depth: int, memory: int) -> Outputs:
    """Start pieces with `submit(index)`, which gives a future: at most `depth` at once, within `memory`."""
    pending: deque[tuple[Piece, Any]] = deque()
    try:
        for index, piece in enumerate(pieces):
            while len(pending) >= depth or (
                pending and piece.nbytes + sum(earlier.nbytes for earlier, _ in pending) > memory
            ):
                yield pending[0][0], activity.result_of(pending.popleft()[1])
            pending.append((piece, submit(index)))
        while pending:
            yield pending[0][0], activity.result_of(pending.popleft()[1])
    finally:
        for _, future in pending:
            future.cancel()
