"""Running a survey's shots: one, several side by side, or as part of a traced function."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import tree
from tpuapps.core.optional import is_available
from tpuapps.physics.grid.edges import Edge
from tpuapps.physics.models.acoustics.adjoint import Adjoint, has_adjoint
from tpuapps.physics.models.acoustics.steps import Scheme, Survey, leapfrog, shot_of
from tpuapps.physics.stepping.blocking import Blocked
from tpuapps.physics.stepping.ensembles import Ensemble, Together
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.evolve import stacked_snapshots
from tpuapps.physics.stepping.fused.strategy import Fused, FusedTogether
from tpuapps.physics.stepping.native.strategy import Native
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.shifts import Shift
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.physics.stepping.traced import fitting_levels, memory_of, traced_run
from tpuapps.runtime import Operation, custom_vjp, settings, vmap

_NAME = "physics.wave"


def _example_shots(count: int) -> list[Evolution]:
    rng = np.random.default_rng(0)
    losses = tuple(np.pad(np.zeros(size), 2, constant_values=(-0.2, 0.2)) for size in (12, 10))
    edges = ((Edge("constant"),) * 2,) * 2
    scheme = Scheme(6, 0.25, 4, (1.0, 1.0), edges, losses, (slice(2, 14), slice(2, 12)), None)
    sources, receivers = (
        Points(rng.integers(6, 9, (count, 1, 2, 2), np.int32), rng.random((count, 1, 2), np.float32))
        for _ in range(2)
    )
    rest, velocity = np.zeros((16, 14), np.float32), 1 + rng.random((16, 14), np.float32)
    survey = Survey(rest, rest, velocity, None, rng.random((6, 1), np.float32), sources, receivers)
    return _shots(scheme, survey, "shift")


WAVE: Operation[Evolution, Solution] = Operation(_NAME, example=lambda: _example_shots(1)[0])
for _strategy in (Shift, Blocked, Fused, Native):
    WAVE.register(_strategy)
SHOTS: Operation[Ensemble, Ensemble] = Operation(
    f"{_NAME}_shots", example=lambda: Ensemble.of(_example_shots(3))
)
SHOTS.register(FusedTogether)


@SHOTS.register
class ShiftShots(Together):
    name, member, kernel = "shift", Shift(), staticmethod(Shift.kernel)


@SHOTS.register
class BlockedShots(Together):
    name, member, kernel = "blocked", Blocked(), staticmethod(Blocked.kernel)


@SHOTS.register
class NativeShots(Together):
    name, member, kernel = "native", Native(), staticmethod(Native.kernel)

    def options(self, at_once: int) -> dict[str, Any]:
        return {"sharers": at_once}


def _shots(scheme: Scheme, survey: Survey, strategy: str) -> list[Evolution]:
    medium = leapfrog(scheme, survey, strategy)
    return [
        shot_of(medium, survey.samples, *survey.shot(index)) for index in range(len(survey.sources.cells))
    ]


def _records(scheme: Scheme, solution: Solution) -> tuple[Any, Any, Any]:
    field = solution.fields[0][scheme.model]
    return field, solution.series[0], stacked_snapshots(solution, field.shape, field.dtype)


def run_survey(scheme: Scheme, survey: Survey, strategy: str) -> tuple[Any, Any, Any]:
    """By shot: the model's last field, the traces after each step, and the snapshots."""
    if core.dispatch.current_trace() is not None:
        is_native = strategy in ("auto", "native") and has_adjoint(scheme, survey) and is_available("numba")
        if is_native and core.is_differentiating() and not settings().strict:
            host = functools.partial(_host_forward, scheme), _host_backward
            return custom_vjp(functools.partial(_traced, scheme), None, host=host)(survey)
        if strategy in ("auto", "shift") or (strategy == "fused" and core.is_differentiating()):
            return _traced(scheme, survey)
    shots = _shots(scheme, survey, strategy)
    solutions = (
        SHOTS.run(Ensemble.of(shots), strategy).solutions
        if len(shots) > 1
        else [WAVE.run(shots[0], strategy)]
    )
    fields, traces, snapshots = map(np.array, zip(*(_records(scheme, x) for x in solutions), strict=True))
    return fields, traces, snapshots


def _traced(scheme: Scheme, survey: Survey) -> tuple[Any, Any, Any]:
    """The shots as one batch or, if the gradient of that would not fit in memory, one after another."""
    medium, count = leapfrog(scheme, survey, "shift"), len(survey.sources.cells)

    def shoot(points: tuple[Points, Points], members: int = 1) -> tuple[Any, Any, Any]:
        return _records(scheme, traced_run(shot_of(medium, survey.samples, *points), _NAME, members))

    if count == 1:
        return tree.map_leaves(lambda x: core.asarray(x)[None], shoot(survey.shot(0)))
    points = tree.map_leaves(core.asarray, (survey.sources, survey.receivers))
    if fitting_levels(scheme.steps, *(count * nbytes for nbytes in memory_of(medium))) == 2:
        return vmap(functools.partial(shoot, members=count))(points)
    return core.scan(lambda _, points: (None, shoot(points)), None, points)[1]


def _host_forward(scheme: Scheme, survey: Survey) -> tuple[Any, Adjoint]:
    adjoint = Adjoint(scheme, survey)
    fields, traces = adjoint.forward()
    return (fields, traces, np.zeros((len(fields), 0, *fields.shape[1:]), fields.dtype)), adjoint


def _host_backward(adjoint: Adjoint, cotangents: Any, wanted: Any) -> tuple[Survey]:
    return (adjoint.backward(*cotangents[:2]),)
