"""Work that is not one operation, and how `explain` and `profile` are told of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tpuapps.runtime import profile
from tpuapps.runtime.planning.plans import PlanEnds, PlanStep, current_explanation
from tpuapps.runtime.report import profiling

T = TypeVar("T")


def or_stand_in(work: Callable[[], T], stand_in: Callable[[], T]) -> T:
    """The result of `work`, or under `explain` a made-up one with which to plan the later steps."""
    try:
        return work()
    except PlanEnds:
        explanation = current_explanation()
        assert explanation is not None
        explanation.after_stand_in = True
        return stand_in()


def on_host(reason: str, rows: int, work: Callable[[], T]) -> T:
    """Do `work` on values that no device can hold, also under `strict`, and list it if there are rows."""
    with profiling.step() as measured:
        result = work()
        if rows and measured and current_explanation() is None:
            measured.describe("db.evaluate", "host", reason)
    if rows and (explanation := current_explanation()) is not None:
        step = PlanStep("db.evaluate", "host", "cpu", reason, 1, 0, explanation.after_stand_in)
        explanation.plan.steps.append(step)
    return result


def summarised(operation: str, strategy: str, reason: str, work: Callable[[], T]) -> T:
    """Do `work`, and list the choice that led to it after the operations that it ran."""
    explanation = current_explanation()
    if explanation is not None:
        steps = explanation.plan.steps
        first, is_estimate = len(steps), explanation.after_stand_in
        result = work()
        peak = max((step.peak_bytes for step in steps[first:]), default=0)
        device = steps[-1].device if len(steps) > first else "cpu"
        steps.append(PlanStep(operation, strategy, device, reason, 1, peak, is_estimate))
        return result
    with profiling.step() as measured:
        if measured is None:
            return work()
        with profile() as inner:
            result = work()
        if inner.steps:
            slowest = max(inner.steps, key=lambda step: (step.backend != "numpy", step.seconds))
            compiled = any(step.compiled for step in inner.steps)
            measured.describe(operation, strategy, reason, slowest.device, slowest.backend, compiled)
    return result
