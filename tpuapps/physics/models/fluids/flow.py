"""Incompressible flow on a periodic plane, by the pseudo-spectral method."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core.errors import MemoryLimitError
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.correlation import fft_work
from tpuapps.physics.models.fluids.flow_steps import (
    USUAL_CFL,
    require_cfl,
    steps_by_lines,
    traced_steps,
    wavenumbers_of,
    whole_steps,
)
from tpuapps.physics.stepping.traced import loop_levels
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    Work,
    explainable,
    like_inputs,
)
from tpuapps.runtime.programs import as_traced
from tpuapps.runtime.tiling.pieces import SECONDS_PER_PIECE

_NAME = "physics.flow"
_WORKING_ARRAYS = 20


@dataclass(frozen=True, eq=False)
class FlowResult:
    """The final ``vorticity``, the ``velocity`` with a component for each axis, and the ``steps`` taken.

    >>> result = flow(np.zeros((4, 6)), viscosity=1, dx=1, duration=1, dt=0.5)
    >>> result.velocity.shape, result.steps
    ((2, 4, 6), 2)
    """

    vorticity: Any
    velocity: Any
    steps: int


@dataclass(frozen=True, eq=False)
class Flow:
    """``dt`` is zero where each step is chosen from the flow's speed."""

    vorticity: Any
    viscosity: Any
    spacing: tuple[float, ...]
    duration: float
    dt: float
    expected_steps: int
    velocity: Any = None
    steps: int = 0

    @property
    def dtype(self) -> np.dtype:
        return checks.solver_dtype(self.vorticity.dtype)


def _example() -> Flow:
    return _encode(np.random.default_rng(0).standard_normal((8, 8), np.float32), 0.1, 1.0, 0.5, 0.25)


FLOW: Operation[Flow, Flow] = Operation(_NAME, example=_example)


@FLOW.register
class Spectral(Strategy[Flow, Flow]):
    name = "spectral"
    kernel = staticmethod(whole_steps)

    def work(self, problem: Flow, target: Target) -> Work:
        return (
            problem.expected_steps
            * 20
            * (fft_work(problem.vorticity.shape, problem.dtype, target) + Work(loop_trips=1))
        )

    def loop_steps(self, problem: Flow) -> float:
        return 25 * problem.expected_steps

    def _steps_in_round(self, problem: Flow, budget: Budget) -> int:
        """As many as take about half a second. The number still to come is only a guess."""
        return min(max(int(problem.expected_steps * SECONDS_PER_PIECE / max(budget.seconds, 1e-9)), 1), 2**30)

    def rounds(self, problem: Flow, budget: Budget) -> int:
        return -(-problem.expected_steps // self._steps_in_round(problem, budget))

    def split(self, problem: Flow, budget: Budget) -> Sequence[Piece]:
        shape, dtype = problem.vorticity.shape, problem.dtype
        nbytes = _WORKING_ARRAYS * math.prod(shape) * dtype.itemsize
        budget.require(nbytes)
        wavenumbers = wavenumbers_of(shape, problem.spacing, dtype)
        count = self._steps_in_round(problem, budget)
        field = Tile(problem.vorticity, (slice(None),), dtype=dtype)
        times = np.float64(problem.duration), np.float64(problem.dt), np.int32(count)
        inputs = [field, wavenumbers, dtype.type(problem.viscosity), *times]
        return [Piece(inputs, nbytes=nbytes, iterations=min(count, problem.expected_steps))]

    def combine(self, problem: Flow, outputs: Outputs) -> Flow:
        vorticity, velocity, left, steps, rate = next(outputs)[1]
        require_cfl(float(rate), problem.dt, problem.dtype)
        expected = math.ceil(float(left) / (problem.dt or USUAL_CFL / max(float(rate), 1e-300)))
        changes = {"vorticity": vorticity, "velocity": velocity, "duration": float(left)}
        return dataclasses.replace(
            problem, expected_steps=expected, steps=problem.steps + int(steps), **changes
        )

    def resume(self, problem: Flow, result: Flow) -> Flow | None:
        return result if result.duration > 0 else None


@explainable
def flow(
    vorticity: Any,
    *,
    viscosity: float,
    dx: float | Sequence[float],
    duration: float,
    dt: float | None = None,
    strategy: str = "auto",
) -> FlowResult:
    """Advance the Navier-Stokes equations on a periodic 2D grid, from the ``vorticity`` at the start.

    Axis 0 is x and axis 1 is y, so the vorticity is ``dv/dx - du/dy`` and ``velocity`` is ``[u, v]``, with
    mean zero. ``dt=None`` fits each step to the flow's speed; a given ``dt`` is an error once the flow
    outruns it. A gradient needs ``dt``.

    >>> x = np.linspace(0, 2 * np.pi, 8, endpoint=False)
    >>> result = flow(np.sin(x)[:, None] * np.sin(x), viscosity=0.5, dx=x[1], duration=1)
    >>> float(result.vorticity.max().round(4))  # exp(-2 * viscosity * duration)
    0.3679
    """
    problem = _encode(vorticity, viscosity, dx, duration, dt)
    if core.dispatch.current_trace() is not None and problem.dt and strategy in ("auto", "spectral"):
        return _traced(problem)
    try:
        result = FLOW.run(problem, strategy)
        final, velocity, steps = result.vorticity, result.velocity, result.steps
    except MemoryLimitError:
        start = np.asarray(problem.vorticity, problem.dtype)
        wavenumbers = wavenumbers_of(start.shape, problem.spacing, problem.dtype)
        final, velocity, steps = steps_by_lines(
            start, wavenumbers, problem.viscosity, problem.duration, problem.dt
        )
    final = checks.with_labels(like_inputs(final, vorticity), vorticity)
    return FlowResult(final, like_inputs(velocity, vorticity), steps)


def _traced(problem: Flow) -> FlowResult:
    shape, dtype = problem.vorticity.shape, problem.dtype
    steps, nbytes = problem.expected_steps * (problem.duration > 0), math.prod(shape) * dtype.itemsize
    levels = loop_levels(steps, nbytes, 2 * _WORKING_ARRAYS * nbytes, _NAME)
    wavenumbers = as_traced(wavenumbers_of(shape, problem.spacing, dtype))
    field, viscosity = (core.asarray(x).astype(dtype) for x in (problem.vorticity, problem.viscosity))
    with core.dispatch.library_kernel():
        return FlowResult(*traced_steps(field, wavenumbers, viscosity, problem.dt, steps, levels), steps)


def _encode(vorticity: Any, viscosity: Any, dx: Any, duration: Any, dt: Any) -> Flow:
    field = checks.as_grid(vorticity, "vorticity", _NAME)
    if len(field.shape) != 2 or min(field.shape) < 2:
        raise ValueError(
            f"{_NAME}: vorticity must be a 2D grid of at least 2 × 2, but its shape is {field.shape}."
        )
    strongest = float(np.abs(checks.value_range(field)).max())
    if not math.isfinite(strongest) and not checks.is_traced(field):
        raise ValueError(f"{_NAME}: vorticity must be finite, but it holds {strongest}.")
    viscosity = checks.parameter(viscosity, "viscosity", _NAME, or_zero=True)
    if dt is None and (checks.is_traced(field) or checks.is_traced(viscosity)):
        raise ValueError(f"{_NAME}: the flow is being traced, so it sets no time step. Give dt.")
    spacing = checks.spacing_of(dx, 2, _NAME)
    duration = checks.positive_number(duration, "duration", _NAME, or_zero=True)
    if dt is None:
        # Eddies of a tenth of the domain, as a first guess of the speed.
        steps, dt = (
            checks.steps_to_cover(duration, 10 / max(strongest * max(field.shape), 1e-300), _NAME)[0],
            0.0,
        )
    else:
        steps, dt = checks.steps_to_cover(duration, checks.positive_number(dt, "dt", _NAME), _NAME)
    return Flow(field, viscosity, spacing, duration, dt, max(steps, 1))
