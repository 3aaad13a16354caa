"""Running the papers' applications through the harness."""

import dataclasses
import functools
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import tpuapps as ta
from tpuapps.bench import harness, metrics
from tpuapps.bench.suites import PAPERS, applications
from tpuapps.bench.workloads import Inputs, Workload
from tpuapps.core.optional import is_available
from tpuapps.runtime import explainable, format_bytes, host_memory
from tpuapps.runtime.devices import is_out_of_memory
from tpuapps.runtime.planning.targets import TARGETS

# Four matrix units of 128 × 128 at this clock give the v5e's published 197 TFLOP/s.
_V5E_HERTZ = 1.5e9


@dataclasses.dataclass(frozen=True)
class Options:
    size: str = "default"
    data: Path | None = None
    target: str | None = None
    only: str = ""
    repeats: int = 3
    watts: float | None = None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What the TPU compiler expects. `roofline` is the least time that the chip allows, over that."""

    cycles: int | None = None
    roofline: float | None = None
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Result:
    """A row of the report. `status` is "ok", "skipped", "wrong" or "failed"; `note` says why, if not "ok".

    `files` tells, for each of the authors' files that was sought under the data folder, whether it was there.
    """

    suite: str
    application: str
    status: str
    note: str = ""
    ours: harness.Row | None = None
    baseline: harness.Row | None = None
    error: Mapping[str, float] = dataclasses.field(default_factory=dict)
    int8_error: Mapping[str, float] = dataclasses.field(default_factory=dict)
    estimate: Estimate | None = None
    files: Mapping[str, bool] = dataclasses.field(default_factory=dict)


def run_suite(suite: str, options: Options) -> Iterator[Result]:
    for application in applications(suite):
        if options.only.lower() in _name(application):
            yield from _run_application(suite, application, options)


def _name(application: ModuleType) -> str:
    return application.__name__.rpartition(".")[2]


def _run_application(suite: str, application: ModuleType, options: Options) -> Iterator[Result]:
    n = getattr(application.SIZES, options.size)
    if (needed := application.SIZES.nbytes(n)) > host_memory():
        reason = f"needs {format_bytes(needed)} of memory, and there is {format_bytes(host_memory())}"
        yield Result(suite, _name(application), "skipped", reason)
        return
    with tempfile.TemporaryDirectory(prefix="tpuapps-bench-") as scratch:
        inputs = Inputs(np.random.default_rng(0), Path(scratch), options.data)
        try:
            for workload in application.workloads(n, inputs):
                yield dataclasses.replace(_run_workload(suite, workload, options), files=dict(inputs.sought))
        except Exception as error:  # noqa: BLE001 (not a fallback: the row fails the run, and others are kept)
            if isinstance(error, ModuleNotFoundError) or is_out_of_memory(error):
                yield Result(
                    suite, _name(application), "skipped", harness.one_line(error) or "ran out of memory"
                )
            else:
                traceback.print_exc()
                yield Result(
                    suite, _name(application), "failed", f"{type(error).__name__}: {harness.one_line(error)}"
                )


def _run_workload(suite: str, workload: Workload, options: Options) -> Result:
    baseline = workload.baseline
    if missing := [package for package in baseline.needs if not is_available(package)]:
        return Result(suite, workload.name, "skipped", f"{' and '.join(missing)} is not installed")
    answers: list[Any] = []

    def check(ours: Any, theirs: Any) -> None:
        answers.extend(map(workload.answer, (ours, theirs)))
        metrics.check(answers[0], answers[1], workload.tolerance)

    def errors(answer: Any) -> dict[str, float]:
        return {name: metrics.measure(name, answer, answers[1]) for name in PAPERS[suite].metrics}

    peer = harness.Peer(baseline.name, lambda: functools.partial(baseline.run, *workload.arguments))
    case = harness.Case(workload.name, functools.partial(workload.run, *workload.arguments), [peer], check)
    try:
        ours, theirs = harness.run_case(case, options.repeats, options.watts)
    except AssertionError as difference:
        return Result(suite, workload.name, "wrong", harness.one_line(difference))
    quantised = errors(workload.answer(workload.int8(*workload.arguments))) if workload.int8 else {}
    estimate = _estimate(workload, answers[0], ours.steps, options.target) if options.target else None
    return Result(suite, workload.name, "ok", "", ours, theirs, errors(answers[0]), quantised, estimate)


def _estimate(workload: Workload, answer: Any, steps: int, target: str) -> Estimate:
    try:
        plan = ta.explain(
            explainable(functools.partial(workload.run, *workload.arguments)), plan_for=target, compile=True
        )
    except ta.UnsupportedError as refusal:
        return Estimate(note=str(refusal))
    if len(plan.steps) < steps:
        return Estimate(plan.estimated_cycles, note=f"the first {len(plan.steps)} of {steps} steps")
    if {"sort", "scatter"} & {step.strategy for step in plan.steps}:
        return Estimate(plan.estimated_cycles, note="sorts and scatters have no usable estimate")
    if not plan.estimated_cycles or not all(
        hasattr(x, "nbytes") or np.isscalar(x) for x in workload.arguments
    ):
        return Estimate(plan.estimated_cycles, note="the input is not dense arrays, so it has no roofline")
    moved = sum(getattr(array, "nbytes", 0) for array in (*workload.arguments, *metrics.parts(answer)))
    least = TARGETS[target].seconds(products=workload.products, dtype="bfloat16", bytes_moved=moved)
    return Estimate(plan.estimated_cycles, least * _V5E_HERTZ / plan.estimated_cycles)
