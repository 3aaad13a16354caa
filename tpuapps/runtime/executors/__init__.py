"""Executors run a decision's pieces. Strategies know nothing of them."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Any

from tpuapps import backends
from tpuapps.backends.hardware import cores
from tpuapps.core.errors import MemoryLimitError
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.executors.batches import BatchExecutor, DirectExecutor
from tpuapps.runtime.executors.dask import DaskExecutor
from tpuapps.runtime.executors.queue import QueueExecutor
from tpuapps.runtime.planning.planner import Decision, running_time
from tpuapps.runtime.report.progress import progress
from tpuapps.runtime.strategy import Pipelined, Strategy
from tpuapps.runtime.tiling import resident
from tpuapps.runtime.tiling.pieces import Budget, Piece, format_bytes

__all__ = ["Executor", "execute", "executor_for"]

# `combine` holds the whole result, which no halving shrinks, so its failures get only a few tries.
_HALVINGS_FOR_COMBINE = 3


def executor_for(decision: Decision) -> Executor:
    strategy, budget, config = decision.strategy, decision.budget, settings()
    if budget.inline:
        return DirectExecutor(strategy)
    if decision.on_cluster:
        return DaskExecutor(strategy, config.cluster)
    if budget.workers > 1:
        workers = devices.chosen_devices(config)
        cpus = [device for device in workers if device.kind == "cpu" and config.device != "all"]
        return QueueExecutor(strategy, workers, exact=cpus[-1] if cpus else None)
    # Kernels on the NumPy backend hold the interpreter's lock, and threads that fight for it lose to one.
    holds_lock = strategy.is_tensor_program and budget.device.backend == "numpy"
    if budget.device.kind == "cpu" and not holds_lock and min(len(decision.pieces), cores()) > 1:
        if strategy.uses_one_core:
            return QueueExecutor(strategy, [budget.device] * cores())
        if isinstance(strategy, Pipelined) and _has_room_for_two(decision):
            return QueueExecutor(strategy, [budget.device] * 2)
    return BatchExecutor(strategy) if strategy.is_tensor_program else DirectExecutor(strategy)


def _has_room_for_two(decision: Decision) -> bool:
    """Sharded programs that overlap could wait on each other for ever."""
    return decision.budget.device.count == 1 and 2 * decision.pieces[0].nbytes <= decision.budget.nbytes


def execute(operation: str, problem: Any, decision: Decision, executor: Executor) -> Any:
    """Run every round. One that runs out of memory is repeated without resident values, then in halves."""
    strategy, budget, pieces = decision.strategy, decision.budget, decision.pieces
    total = 1 if budget.inline else len(pieces) * strategy.rounds(problem, budget)
    has_released = False
    with progress(operation, total) as advance:
        while True:
            executor.failed = False
            try:
                with contextlib.closing(_counted(executor, pieces, budget, advance)) as outputs:
                    result = strategy.combine(problem, outputs)
            except Exception as error:
                ran_out = backends.load(budget.device.backend).is_out_of_memory(error)
                if not ran_out or isinstance(error, MemoryLimitError):  # that refusal was planned
                    raise
                if resident.release_all() and not has_released:
                    has_released = True
                    continue
                if not any(piece.nbytes for piece in pieces):  # pieces that state no size cannot be halved
                    raise
                is_hopeless = isinstance(error, MemoryError) or executor.halvings >= _HALVINGS_FOR_COMBINE
                if is_hopeless and not executor.failed:
                    raise
                budget, pieces = _halved(operation, strategy, problem, budget, pieces)
                executor.halvings += 1
                continue
            if (remaining := strategy.resume(problem, result)) is None:
                return result
            problem = remaining
            if not budget.inline:
                seconds = running_time(strategy, problem, budget.target, budget.device, decision.on_cluster)
                budget = dataclasses.replace(budget, seconds=seconds)
            pieces = strategy.split(problem, budget)


def _counted(
    executor: Executor, pieces: Sequence[Piece], budget: Budget, advance: Callable[[], None]
) -> Generator[tuple[Piece, Any], None, None]:
    try:
        for output in executor.run(pieces, budget):
            executor.batches += 1
            advance()
            yield output
    except Exception:
        executor.failed = True
        raise


def _halved(
    operation: str, strategy: Strategy, problem: Any, budget: Budget, pieces: Sequence[Piece]
) -> tuple[Budget, Sequence[Piece]]:
    largest = max(piece.nbytes for piece in pieces)
    smaller = dataclasses.replace(budget, nbytes=min(largest, budget.nbytes) // 2)
    with contextlib.suppress(MemoryLimitError):
        finer = strategy.split(problem, smaller)
        if max(piece.nbytes for piece in finer) < largest:
            return smaller, finer
    raise MemoryLimitError(
        f"{operation}: {budget.device.label} ran out of memory even on the smallest piece "
        f"({format_bytes(largest)}). Free some of its memory, or choose another device."
    )
