"""Fused strategies: where their kernels may run, and the trial that one must pass before `auto` trusts it.

A kernel may meet its hardware first on a user's machine. The outcome of its trial there is kept in the cache
folder, for that kind of device and those versions.
"""

import functools
import hashlib
import importlib.metadata
import json
import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.backends.base import KernelError
from tpuapps.backends.caches import cache_folder
from tpuapps.core import Array, bind
from tpuapps.core.errors import MemoryLimitError, UnsupportedError
from tpuapps.outputs import open_output
from tpuapps.runtime import devices
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.strategy import FUSED, Problem, Result, Strategy
from tpuapps.runtime.tiling.pieces import Budget

_VERSION = 1
_MOST_REHEARSED_SECONDS = 0.05  # as a compiled program on the CPU. Interpreting takes far longer.
_PASSED = ""
_outcomes: dict[str, str | None] = {}


class FusedStrategy(Strategy[Problem, Result]):
    """Its kernel calls `launch`. `plain` names the tensor program that it must equal."""

    name = FUSED
    plain: str
    uses_one_core = True  # so several devices are dealt its pieces, as a kernel cannot be sharded

    @abstractmethod
    def variant(self, problem: Problem) -> str:
        """Names what the problem builds into the kernel, apart from sizes. Each variant has its own trial."""

    @abstractmethod
    def sample(self, problem: Problem, target: Target) -> Problem:
        """A small problem of the same variant, with many tiles and ragged ends."""

    def language(self, target: Target) -> str:
        """That of its kernel for a target. Raises `UnsupportedError` if it has none."""
        return language_of(target)

    def is_worthwhile(self, problem: Problem) -> bool:
        """Whether the problem is large enough to repay a trial, and the compiling of a kernel."""
        return True

    def agrees(self, found: Result, expected: Result) -> bool:
        return np.array_equal(found, expected)  # type: ignore[arg-type]


def language_of(target: Target) -> str:
    """Pallas' "mosaic" or "triton". A CPU interprets the GPU's kernels."""
    if not target.kernel_language:
        raise UnsupportedError(f"there are no fused kernels for a {target.name}")
    return target.kernel_language


def launch(kernel: str, *operands: Array | np.ndarray, language: str = "", **options: Hashable) -> Any:
    """Call a kernel of `backends/jax/fused/`, inside a strategy's kernel."""
    language = language or language_of(devices.current_target())
    return bind(FUSED, *operands, kernel=kernel, language=language, **options)


def refusal(strategy: FusedStrategy, problem: Any, budget: Budget, is_forced: bool) -> str | None:
    """Why the strategy cannot have this budget, if it cannot."""
    device, explanation = budget.device, current_explanation()
    is_absent = explanation is not None and explanation.compile and device.kind != budget.target.kind
    # A CPU's own plan is only interpreted, which needs no Triton.
    language = "mosaic" if budget.target.kind == "cpu" else strategy.language(budget.target)
    if lacking := backends.load(device.backend).lacks_kernels(language, is_absent):
        return lacking
    if device.count > 1:
        return "its kernel cannot be sharded"
    if is_forced:
        return None
    if budget.inline:
        return "a traced function may be differentiated, mapped or sharded, so it gets the plain program"
    if explanation is None and device.kind == "cpu" and budget.seconds > _MOST_REHEARSED_SECONDS:
        return "a CPU rehearses it on small input only"
    return _outcome(_key(strategy, problem, budget)) or None


def run_if_trusted(
    strategy: FusedStrategy,
    problem: Any,
    budget: Budget,
    solve: Callable[[Any, str], Any],
    run: Callable[[], Result],
) -> list[Result]:
    """The result of `run`, or nothing if the kernel has failed. `refusal` then gives the reason."""
    key = _key(strategy, problem, budget)
    try:
        if _outcome(key) is None:
            _try(strategy, problem, budget, solve)
        return [run()] if _outcome(key) == _PASSED else []
    except KernelError as error:
        distrust(strategy, problem, budget, error)
        return []


def _try(strategy: FusedStrategy, problem: Any, budget: Budget, solve: Callable[[Any, str], Any]) -> None:
    key = _key(strategy, problem, budget)
    try:
        sample = strategy.sample(problem, budget.target)
        found, expected = solve(sample, FUSED), solve(sample, strategy.plain)
    except (UnsupportedError, MemoryLimitError) as error:
        # That says nothing of the kernel, so the next process tries again.
        _outcomes[key] = f"its trial could not run: {error}"
        return
    if not strategy.agrees(found, expected):
        raise KernelError("its kernel gave other results than the plain program on a sample")
    _keep(key, _PASSED)


def distrust(strategy: FusedStrategy, problem: Any, budget: Budget, error: KernelError) -> None:
    _keep(_key(strategy, problem, budget), str(error))
    warnings.warn(f'The strategy "fused" is not used on {budget.device.name}: {error}.', stacklevel=3)


def _key(strategy: FusedStrategy, problem: Any, budget: Budget) -> str:
    device: Device = budget.device
    kernel = f"{type(strategy).__module__} {strategy.variant(problem)}"
    return f"{kernel}, for {budget.target.name} on {device.name}, {_versions()}"


@functools.cache
def _versions() -> str:
    """Reading a package's version searches the disk, and every fused call asks."""
    return f"JAX {importlib.metadata.version('jax')}, tpuapps {sys.modules['tpuapps'].__version__}"


def _path(key: str) -> Path | None:
    root = cache_folder()
    return root and root / "trials" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _outcome(key: str) -> str | None:
    """The reason for a failure, `_PASSED`, or None if the kernel has had no trial."""
    if key not in _outcomes:
        try:
            stored = json.loads(path.read_bytes()) if (path := _path(key)) else None
        except (OSError, ValueError):
            stored = None
        is_known = isinstance(stored, dict) and (stored.get("version"), stored.get("kernel")) == (
            _VERSION,
            key,
        )
        _outcomes[key] = stored.get("failure") if is_known else None  # type: ignore[union-attr]
    return _outcomes[key]


def _keep(key: str, outcome: str) -> None:
    _outcomes[key] = outcome
    try:
        if (path := _path(key)) is not None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open_output(path) as stream:
                json.dump({"version": _VERSION, "kernel": key, "failure": outcome}, stream, indent=1)
    except OSError:
        pass  # Without a cache folder, each process has its own trial.
