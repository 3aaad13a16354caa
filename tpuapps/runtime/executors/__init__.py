"""Executors run a decision's pieces. Strategies know nothing of them."""

import dataclasses
from typing import Any

from tpuapps import backends
from tpuapps.backends.hardware import cores
from tpuapps.core.errors import MemoryLimitError
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.executors.batches import BatchExecutor, DirectExecutor
from tpuapps.runtime.executors.queue import QueueExecutor
from tpuapps.runtime.pieces import format_bytes
from tpuapps.runtime.planner import Decision, running_time
from tpuapps.runtime.progress import progress
from tpuapps.runtime.strategy import Outputs

__all__ = ["Executor", "execute", "executor_for"]


def executor_for(decision: Decision) -> Executor:
    strategy, budget = decision.strategy, decision.budget
    if budget.inline:
        return DirectExecutor(strategy)
    if strategy.uses_one_core and budget.device.kind == "cpu" and min(len(decision.pieces), cores()) > 1:
        return QueueExecutor(strategy, [budget.device] * cores())
    return BatchExecutor(strategy) if strategy.is_tensor_program else DirectExecutor(strategy)


def execute(operation: str, problem: Any, decision: Decision, executor: Executor) -> Any:
    """Run every round. If the device runs out of memory, halve the pieces and repeat the round."""
    strategy, budget, pieces = decision.strategy, decision.budget, decision.pieces
    total = 1 if budget.inline else len(pieces) * strategy.rounds(problem, budget)
    with progress(operation, total) as advance:

        def counted(outputs: Outputs) -> Outputs:
            for output in outputs:
                executor.batches += 1
                advance()
                yield output

        while True:
            try:
                result = strategy.combine(problem, counted(executor.run(pieces, budget)))
            except Exception as error:
                ran_out = backends.load(budget.device.backend).is_out_of_memory(error)
                largest = min(max((piece.nbytes for piece in pieces), default=0), budget.nbytes)
                if not ran_out or isinstance(error, MemoryLimitError) or budget.inline or largest < 2:
                    raise
                budget = dataclasses.replace(budget, nbytes=largest // 2)
                executor.notes.append(f"out of memory, so pieces were cut to {format_bytes(budget.nbytes)}")
                try:
                    pieces = strategy.split(problem, budget)
                except MemoryLimitError:
                    pieces = []
                if not pieces or max(piece.nbytes for piece in pieces) >= largest:
                    raise MemoryLimitError(
                        f"{operation}: {budget.device.label} ran out of memory even on the smallest piece "
                        f"({format_bytes(largest)}). Free some of its memory, or choose another device."
                    ) from error
                continue
            remaining = strategy.resume(problem, result)
            if remaining is None:
                return result
            problem = remaining
            if not budget.inline:
                budget = dataclasses.replace(
                    budget, seconds=running_time(strategy, problem, budget.target, budget.device)
                )
            pieces = strategy.split(problem, budget)
