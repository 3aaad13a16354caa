"""`explain`: the plan that a call would follow, found by running its host code up to the kernels."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tpuapps.core.tapes import accepting_foreign
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.planning import compilers
from tpuapps.runtime.planning.targets import TARGETS
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report.tables import format_table
from tpuapps.runtime.tiling.pieces import format_bytes

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class PlanStep:
    """One operation of a plan. `is_estimate` marks sizes that depend on results not yet computed."""

    operation: str
    strategy: str
    device: str
    reason: str
    batches: int = 1
    peak_bytes: int = 0
    is_estimate: bool = False


@dataclass
class Plan:
    """The steps of a call. The other fields come from the device's compiler, given `compile=True`.

    Only a TPU's compiler estimates cycles, and only a GPU has `launches`.
    """

    steps: list[PlanStep] = field(default_factory=list)
    estimated_cycles: int | None = None
    temp_bytes: int | None = None
    uses_matrix_unit: bool | None = None
    launches: int | None = None

    def __str__(self) -> str:
        text = format_table(
            ("operation", "strategy", "device", "batches", "peak", "reason"), map(_row, self.steps)
        )
        if any(step.is_estimate for step in self.steps):
            text += "\n~ marks an estimate: the size depends on an earlier result."
        if self.estimated_cycles is not None:
            text += f"\nThe TPU compiler estimates {self.estimated_cycles:,} cycles"
        elif self.launches is not None:
            text += f"\nThe GPU compiler makes {self.launches:,} kernel launch{'es' * (self.launches != 1)}"
        else:
            return text
        return (
            f"{text} and {format_bytes(self.temp_bytes or 0)} of temporaries, "
            f"{'on' if self.uses_matrix_unit else 'without'} the matrix unit."
        )


def _row(step: PlanStep) -> tuple[str, ...]:
    mark = "~" if step.is_estimate else ""
    peak = mark + format_bytes(step.peak_bytes)
    return step.operation, step.strategy, step.device, f"{mark}{step.batches}", peak, step.reason


class PlanEnds(BaseException):
    """Unwinds a call that is being explained, at the first point where it needs a kernel's result."""


@dataclass
class Explanation:
    """The plan being collected."""

    compile: bool
    plan: Plan = field(default_factory=Plan)
    after_stand_in: bool = False

    def add_programs(self, calls: Iterable[tuple[Call, int]], repeats: int) -> None:
        """Add the compiler's estimates. Each call comes with the trips of its open-ended loops."""
        distinct: dict[Hashable, Call] = {}
        counts: Counter[tuple[Hashable, int]] = Counter()
        for call, iterations in calls:
            distinct.setdefault(call.signature, call)
            counts[call.signature, iterations] += repeats
        device, target = compilers.tracing_device(), devices.current_target()
        shards = compilers.CHIPS if settings().device == "all" else 1
        platform = compilers.PLATFORMS[target.kind]
        reports = {
            key: compilers.analyse(call.stablehlo(device, platform, shards), target.name, shards)
            for key, call in distinct.items()
        }
        plan = self.plan
        for (key, iterations), count in counts.items():
            if (cycles := reports[key].cycles(iterations)) is not None:
                plan.estimated_cycles = (plan.estimated_cycles or 0) + count * cycles
            if (launches := reports[key].launches(iterations)) is not None:
                plan.launches = (plan.launches or 0) + count * launches
            plan.temp_bytes = max(plan.temp_bytes or 0, reports[key].temp_bytes)
            plan.uses_matrix_unit = plan.uses_matrix_unit or reports[key].uses_matrix_unit


_explanation: ContextVar[Explanation | None] = ContextVar("tpuapps.explanation", default=None)


def current_explanation() -> Explanation | None:
    return _explanation.get()


def explainable(function: Function) -> Function:
    """Mark a function or method that does all its device work through operations, for `explain`.

    One that works on arrays also takes the values that the caller's own JAX or TensorFlow is tracing.
    """
    if function.__module__.startswith(("tpuapps.ops.", "tpuapps.linalg.", "tpuapps.physics.")):
        function = accepting_foreign(function)
    function.is_explainable = True  # type: ignore[attr-defined]
    return function


def _empty_compiled_plan() -> Plan:
    planned = settings().plan_for
    kind = TARGETS[planned].kind if planned else devices.expected_kind(settings())
    if kind == "cpu":
        names = ", ".join(f'"{name}"' for name, target in TARGETS.items() if target.kind != "cpu")
        raise ValueError(f"compile=True asks the compiler of a TPU or GPU: give plan_for as one of {names}.")
    return Plan([], 0, 0, False) if kind == "tpu" else Plan([], None, 0, False, 0)


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    plan_for: str | None = None,
    compile: bool = False,
    **kwargs: Any,
) -> Plan:
    """Give the plan that `function(*args, **kwargs)` would follow, without running a kernel.

    `function` is one of the library's operations, a method such as `query.collect`, a `ta.Operation` or a
    `ta.jit` function. `plan_for` names another kind of device to plan for. With `compile=True` that
    device's own compiler builds the programs and reports on them; no TPU or GPU is needed for that.

    >>> import numpy as np, tpuapps as ta
    >>> plan = ta.explain(ta.map_batches, lambda rows: rows + 1, np.ones((100, 4)), plan_for="tpu-v5e")
    >>> plan.steps[0].device
    'tpu-v5e'
    """
    if getattr(function, "is_explainable", None) is not True:
        given = repr(function) if callable(function) else f"a {type(function).__name__}"
        raise TypeError(
            f"explain needs a tpuapps operation or a ta.jit function, but got {given}. "
            "Pass the function and its arguments, as in ta.explain(db.merge, left, right, on='k')."
        )
    explanation = Explanation(compile)
    with config(**({"plan_for": plan_for} if plan_for is not None else {})):
        if compile:
            explanation.plan = _empty_compiled_plan()
        token = _explanation.set(explanation)
        try:
            with contextlib.suppress(PlanEnds):
                function(*args, **kwargs)
        finally:
            _explanation.reset(token)
    return explanation.plan
