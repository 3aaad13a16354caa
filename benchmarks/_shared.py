"""What several benchmarks need: real data, and the TPU compiler's estimates."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tpuapps as ta
from benchmarks import _tpu_traps
from tpuapps.bench.harness import Figure
from tpuapps.runtime import Strategy, Target, format_bytes
from tpuapps.runtime.planning import compilers, planner

DATA = Path(os.environ.get("TPUAPPS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _seconds_on_target(strategy: Strategy, problem: Any, target: Target, *_: Any) -> float:
    return strategy.cost(problem, target)


def _budget_on_target(nbytes: int, target: Target, device: ta.Device, *args: Any, **kwargs: Any) -> ta.Budget:
    return ta.Budget(nbytes, target, dataclasses.replace(device, kind=target.kind), *args, **kwargs)


@contextlib.contextmanager
def as_on_a_tpu() -> Iterator[_tpu_traps.Findings]:
    """Watch the compiler, with pieces as large as a TPU gets. `plan_for` alone cuts them to suit this CPU."""
    with (
        mock.patch.multiple(planner, running_time=_seconds_on_target, Budget=_budget_on_target),
        _tpu_traps.watching() as findings,
    ):
        yield findings


def tpu_estimate(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Figure:
    """What the TPU compiler makes of a call, for a v5e and for a v6e."""

    def for_target(target: str) -> str:
        with as_on_a_tpu() as findings:
            plan = ta.explain(function, *args, plan_for=target, compile=True, **kwargs)
        remarks = [
            ", ".join(dict.fromkeys(step.strategy for step in plan.steps)),
            f"{'on' if plan.uses_matrix_unit else 'off'} the matrix unit",
            f"temporaries {format_bytes(plan.temp_bytes or 0)}",
            f"{findings.temporaries:.2f}× input plus output",
            *findings.traps,
        ]
        return f"{target} {plan.estimated_cycles:,} cycles ({'; '.join(remarks)})"

    def describe() -> str:
        if compilers.interpreter("tpu") is None:
            return "skipped: TPUAPPS_TPU_PYTHON is not set"
        return f"estimated, not measured: {for_target('tpu-v5e')}; {for_target('tpu-v6e')}"

    return Figure(f"TPU: {name}", describe)
