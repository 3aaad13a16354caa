"""A strategy: one way of doing an operation's work."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tpuapps.core.errors import UnsupportedError
from tpuapps.core.optional import is_available
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.planning.work import Work
from tpuapps.runtime.tiling.pieces import Budget, Piece

Problem = TypeVar("Problem")
Result = TypeVar("Result")
Outputs = Iterator[tuple[Piece, Any]]

HOST = "host"
NATIVE = "native"
FUSED = "fused"


class Strategy(ABC, Generic[Problem, Result]):
    """Says what the work costs, how to split it, the kernel for one piece, and how the pieces combine.

    The kernel is traced and compiled, unless `name` is "native" or "host": then it is simply called, on the
    CPU, with the piece's inputs as they are.
    """

    name: str
    uses_one_core = False
    """Whether the kernel is serial on a CPU, as loops and scatters are. Pieces then run on all cores."""
    has_tails = False
    """Whether the input may fade to nothing, as a field does, so that a device may flush its faint end."""
    may_overflow = False
    """Whether results can be of any size, as a user's formula's can. Their range is then checked too."""
    kernel: Callable[..., Any]
    """`kernel(*piece.inputs, **piece.options)`: a pure function of arrays. Define it as a static method."""

    def work(self, problem: Problem, target: Target) -> Work:
        """Count the work on `target`, or step aside by raising `UnsupportedError` with the reason."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `work`, or `cost`.")

    def cost(self, problem: Problem, target: Target) -> float:
        """Estimate the seconds on `target`. A strategy may define this in place of `work`."""
        return target.seconds(self.work(problem, target))

    @abstractmethod
    def split(self, problem: Problem, budget: Budget) -> Sequence[Piece]:
        """Cut the work into independent pieces that each fit `budget`. This runs no kernel."""

    @abstractmethod
    def combine(self, problem: Problem, outputs: Outputs) -> Result:
        """Make the result from each piece and its kernel's output, which come in order.

        If the device runs out of memory, the work is split finer and this is called afresh.
        """

    def resume(self, problem: Problem, result: Result) -> Problem | None:
        """For work in rounds, such as time steps: what is left after this round, or None when it is done."""
        return None

    def rounds(self, problem: Problem, budget: Budget) -> int:
        """How many rounds to expect, for plans and progress bars."""
        return 1

    def loop_steps(self, problem: Problem) -> float:
        """How many trips the kernels' loops make in all. NumPy pays Python's overhead for each."""
        return 0

    @property
    def is_tensor_program(self) -> bool:
        return self.name not in (HOST, NATIVE)


class Pipelined:
    """Marks a strategy whose kernel uses all of a CPU's cores, but for only part of its time.

    Two pieces run at once, and fill each other's gaps. Unlike a serial kernel, it can still be sharded.
    """

    def blank_inputs(self, piece: Piece) -> Sequence[Any] | None:
        """Stand-ins for the piece's inputs, if the kernel must be traced on the caller's thread."""
        return None


class HostStrategy(Strategy[Problem, Result]):
    """Hands the whole problem to pandas, SciPy or NumPy. Subclasses give `run`, and `work` or `cost`."""

    name = HOST

    @abstractmethod
    def run(self, problem: Problem) -> Result:
        """Solve the whole problem on the host."""

    def kernel(self, problem: Problem) -> Result:  # type: ignore[override]
        """The one piece is the whole problem."""
        return self.run(problem)

    def split(self, problem: Problem, budget: Budget) -> Sequence[Piece]:
        return [Piece([lambda: problem])]

    def combine(self, problem: Problem, outputs: Outputs) -> Result:
        return next(outputs)[1]


def native_start() -> Work:
    """What a "native" strategy adds to its work. It steps aside without Numba.

    Numba loads only once, so a small share of that is counted: enough to keep the smallest inputs off it.
    """
    if not is_available("numba"):
        raise UnsupportedError("it needs Numba, which is not installed")
    return Work(host_imports=0 if "numba" in sys.modules else 1 / 20)
