"""What every executor provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tpuapps.runtime.pieces import Budget, Piece
from tpuapps.runtime.strategy import Outputs, Strategy


class Executor(ABC):
    """Runs a strategy's kernel on pieces, and keeps what a profile wants to know of the run."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.compiled = False
        self.batches = 0
        self.notes: list[str] = []

    @abstractmethod
    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        """Yield each piece with its finished output, in order."""
