"""`Operation`: a named piece of work with the strategies that can do it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from tpuapps.core.dispatch import current_trace
from tpuapps.core.errors import UnsupportedError
from tpuapps.core.tapes import accepting_foreign
from tpuapps.runtime import executors, fused, ranges
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.planning import planner
from tpuapps.runtime.planning.plans import Explanation, PlanEnds, PlanStep, current_explanation
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report import profiling
from tpuapps.runtime.report.profiling import OpenStep
from tpuapps.runtime.strategy import HOST, Problem, Result, Strategy

StrategyClass = TypeVar("StrategyClass", bound=type[Strategy])
Value = TypeVar("Value")

_registry: dict[str, "Operation"] = {}


class Operation(Generic[Problem, Result]):
    """Work that the planner can place, split and explain.

    Calling it runs `encode(*args, **kwargs)`, which validates the arguments and gives a *problem* (any
    value, usually a frozen dataclass), then the cheapest strategy, then `decode(problem, result)`.
    `example` gives a small problem, on which every strategy can be checked against the others.

    >>> import numpy as np, tpuapps as ta, tpuapps.numpy as tnp
    >>> total = ta.Operation("example.total", encode=np.asarray)
    >>> @total.register
    ... class Sum(ta.Strategy):
    ...     name = "sum"
    ...     kernel = staticmethod(lambda rows: tnp.sum(rows))
    ...     def cost(self, x, target):
    ...         return target.seconds(bytes_moved=x.nbytes)
    ...     def split(self, x, budget):
    ...         size = budget.batch(len(x), x.itemsize)
    ...         tiles = [ta.Tile(x, (rows,), (size,)) for rows in ta.spans(len(x), size)]
    ...         return [ta.Piece([tile], nbytes=size * x.itemsize) for tile in tiles]
    ...     def combine(self, x, outputs):
    ...         return sum(int(output) for piece, output in outputs)
    >>> total(range(101))
    5050
    """

    is_explainable = True

    def __init__(
        self,
        name: str,
        *,
        encode: Callable[..., Problem] | None = None,
        decode: Callable[[Problem, Result], Any] | None = None,
        example: Callable[[], Problem] | None = None,
    ) -> None:
        self.name = name
        self.example = example
        self._encode = encode
        self._decode = decode
        self._strategies: dict[str, Strategy[Problem, Result]] = {}
        _registry[name] = self

    def __repr__(self) -> str:
        return f"Operation({self.name!r}, strategies={list(self._strategies)})"

    @property
    def strategies(self) -> Mapping[str, Strategy[Problem, Result]]:
        return MappingProxyType(self._strategies)

    def register(self, strategy: StrategyClass) -> StrategyClass:
        """Add a strategy, as a class decorator. It replaces one of the same name."""
        if not isinstance(getattr(strategy, "name", None), str):
            raise TypeError(
                f'{self.name}: {strategy.__name__} needs a name. Add a line such as name = "sum".'
            )
        self._strategies[strategy.name] = strategy()
        return strategy

    @accepting_foreign
    def __call__(self, *args: Any, strategy: str = "auto", **kwargs: Any) -> Any:
        with profiling.step() as step:
            problem = self._encode(*args, **kwargs) if self._encode else _only(*args, **kwargs)
            result = self._solve(problem, strategy, None, step)
            return self._decode(problem, result) if self._decode else result

    def run(
        self, problem: Problem, strategy: str = "auto", *, stand_in: Callable[[], Result] | None = None
    ) -> Result:
        """Plan and solve a problem that is already encoded.

        Under `explain` nothing is solved, so the plan ends here, unless `stand_in` makes up a result of a
        likely size for the caller to plan its later steps with.
        """
        with profiling.step() as step:
            return self._solve(problem, strategy, stand_in, step)

    def _solve(
        self, problem: Problem, strategy: str, stand_in: Callable[[], Result] | None, step: OpenStep | None
    ) -> Result:
        def attempt(beyond_range: str) -> Result:
            while True:  # calling itself would make a cycle, which keeps the problem until a collection
                decision = planner.decide(self.name, self._strategies, problem, strategy, bool(beyond_range))
                if beyond_range:
                    decision = dataclasses.replace(decision, reason=f"{beyond_range}; {decision.reason}")
                explanation = current_explanation()
                if explanation is not None and not decision.budget.inline:
                    self._describe(problem, decision, explanation)
                    return _continue_plan(explanation, stand_in)
                run = functools.partial(self._execute, problem, decision, step)
                if strategy != "auto" or not isinstance(decision.strategy, fused.FusedStrategy):
                    return run()
                if results := fused.run_if_trusted(
                    decision.strategy, problem, decision.budget, self.run, run
                ):
                    return results[0]

        return ranges.in_range(attempt)

    def _execute(self, problem: Problem, decision: planner.Decision, step: OpenStep | None) -> Result:
        executor = executors.executor_for(decision)
        result = executors.execute(self.name, problem, decision, executor)
        if step and not decision.budget.inline:
            self._record(decision, executor, step)
        return result

    def _record(self, decision: planner.Decision, executor: executors.Executor, step: OpenStep) -> None:
        device = decision.budget.device
        notes = [decision.reason, *executor.notes()]
        if executor.halvings:
            notes.append(f"out of memory, so pieces were cut {2**executor.halvings} times smaller")
        where = executor.device or device.label, executor.backend or device.backend
        how = executor.compiled, executor.batches
        step.describe(self.name, decision.strategy.name, "; ".join(notes), *where, *how)

    def _describe(self, problem: Problem, decision: planner.Decision, explanation: Explanation) -> None:
        strategy, budget, pieces = decision.strategy, decision.budget, decision.pieces
        executor = executors.executor_for(decision)
        executor.range_check(budget).foresee(pieces)
        rounds = strategy.rounds(problem, budget)
        planned = settings().plan_for if strategy.is_tensor_program else None
        device = planned or executor.device or budget.device.label
        sizes = len(pieces) * rounds, int(max((piece.nbytes for piece in pieces), default=0))
        step = PlanStep(self.name, strategy.name, device, decision.reason, *sizes, explanation.after_stand_in)
        explanation.plan.steps.append(step)
        if explanation.compile and strategy.is_tensor_program and settings().plan_for != "cpu":
            calls = (
                (Call(strategy.kernel, piece.load(), piece.options), piece.iterations) for piece in pieces
            )
            explanation.add_programs(calls, rounds)


def _only(problem: Any) -> Any:
    return problem


def _continue_plan(explanation: Explanation, stand_in: Callable[[], Value] | None) -> Value:
    if stand_in is None:
        raise PlanEnds
    explanation.after_stand_in = True
    return stand_in()


def operations() -> Mapping[str, Operation]:
    """Every operation that has been defined so far, by name."""
    return MappingProxyType(_registry)


def fall_back(operation: str, reason: str, call: Callable[[], Value]) -> Value:
    """Hand a call that no strategy models to pandas, SciPy or NumPy, and say why in plans and profiles."""
    if settings().strict or current_trace() is not None:
        raise UnsupportedError(
            f"{operation} has no tensor program for this call: {reason}. "
            "Turn off strict to run it on the host."
        )
    if (explanation := current_explanation()) is not None:
        explanation.plan.steps.append(PlanStep(operation, HOST, "cpu", reason))
        raise PlanEnds
    with profiling.step() as step:
        result = call()
        if step:
            step.describe(operation, HOST, reason)
    return result
