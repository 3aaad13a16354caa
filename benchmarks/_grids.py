"""What the benchmarks on grids share."""

import atexit
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import _devito
from tpuapps.bench.harness import Peer

_running = contextlib.ExitStack()
atexit.register(_running.close)


@functools.cache
def random_grid(side: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((side, side), np.float32)


def agree(tolerance: float) -> Callable[[np.ndarray, np.ndarray], None]:
    """A check that two grids differ by at most this share of the largest value."""

    def check(ours: np.ndarray, theirs: np.ndarray) -> None:
        assert ours.shape == theirs.shape
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        assert error <= tolerance, f"the answers differ by {error:.2g} of the largest value"

    return check


def devito(problem: str, shape: tuple[int, ...], inputs: Callable[[], dict[str, Any]], goal: float) -> Peer:
    def prepare() -> Callable[[], np.ndarray]:
        _running.close()
        solve = _running.enter_context(_devito.peer(problem, shape, **inputs()))
        solve()  # builds and compiles the operator
        return solve

    return Peer("Devito", prepare, needs=() if _devito.interpreter() else ("devito",), goal=goal)
