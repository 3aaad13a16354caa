"""What every executor provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tpuapps.runtime.pieces import Budget, Piece
from tpuapps.runtime.strategy import Outputs


class Executor(ABC):
    """Runs one kernel on pieces, and keeps what a profile wants to know of the run."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel
        self.compiled = False
        self.batches = 0
        self.notes: list[str] = []

    @abstractmethod
    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        """Yield each piece with its finished output, in order."""
