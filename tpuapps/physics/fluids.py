"""Incompressible flow on a periodic plane, by the pseudo-spectral method."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics import _checks as checks
from tpuapps.physics._products import fft_seconds
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    explainable,
    like_inputs,
)
from tpuapps.runtime.pieces import SECONDS_PER_PIECE

_NAME = "physics.flow"
# Runge-Kutta of order 4 is stable while the fastest wave turns by less than 2√2 radians a step.
_STABLE_TURN = 2.8
_USUAL_TURN = 1.4
_WORKING_ARRAYS = 20


@dataclass(frozen=True, eq=False)
class FlowResult:
    """The final ``vorticity``, the ``velocity`` with a component for each axis, and the ``steps`` taken."""

    vorticity: Any
    velocity: Any
    steps: int


@dataclass(frozen=True, eq=False)
class Flow:
    """``dt`` is zero where each step is chosen from the flow's speed."""

    vorticity: Any
    viscosity: float
    spacing: tuple[float, ...]
    duration: float
    dt: float
    expected_steps: int
    velocity: Any = None
    steps: int = 0

    @property
    def dtype(self) -> np.dtype:
        return checks.solver_dtype(self.vorticity.dtype)


def _kernel(
    vorticity: Array, waves: Any, viscosity: Array, duration: Array, fixed_dt: Array, most_steps: Array
) -> Any:
    """``waves`` has each axis' wavenumbers, those for a first derivative, and which the 2/3 rule keeps."""
    (kx, slope_x, kept_x), (ky, slope_y, kept_y) = waves
    shape, dtype = vorticity.shape, vorticity.dtype
    squared = kx * kx + ky * ky
    inverse = core.where(squared > 0, 1 / squared, 0)
    kept = kept_x * kept_y
    fastest_x, fastest_y = core.max(slope_x * kept_x), core.max(slope_y * kept_y)

    def velocity(modes: Array) -> list[Array]:
        stream = 1j * inverse * modes
        return [tnp.fft.irfft2(part, shape) for part in (slope_y * stream, -slope_x * stream)]

    def advection(modes: Array) -> tuple[Array, Array]:
        """``-u·∇ω``, in four FFTs, through ``uv`` and ``v² - u²``; and how fast the fastest wave turns."""
        u, v = velocity(modes * kept)
        shear, stretch = tnp.fft.rfft2(u * v), tnp.fft.rfft2(v * v - u * u)
        change = kept * ((kx * kx - ky * ky) * shear + kx * ky * stretch)
        return change, core.max(core.abs(u) * fastest_x + core.abs(v) * fastest_y).astype(np.float64)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        modes, left, steps, _ = state
        first, rate = advection(modes)
        wanted = core.where(fixed_dt > 0, fixed_dt, _USUAL_TURN / rate)
        length = core.where(left < wanted * (1 + 1e-6), left, wanted)
        dt = length.astype(dtype)
        # Viscosity acts exactly, through this factor for half a step, so it sets no limit on the step.
        decay = core.exp(-0.5 * dt * viscosity * squared)
        second = advection(decay * (modes + dt / 2 * first))[0]
        third = advection(decay * modes + dt / 2 * second)[0]
        fourth = advection(decay * (decay * modes + dt * third))[0]
        modes = decay * (decay * (modes + dt / 6 * first) + dt / 3 * (second + third)) + dt / 6 * fourth
        return modes, left - length, steps + 1, rate

    def goes_on(state: tuple[Array, ...]) -> Array:
        _, left, steps, rate = state
        return (left > 0) & (steps < most_steps) & (rate * fixed_dt <= _STABLE_TURN)

    start = tnp.fft.rfft2(vorticity), duration, np.int32(0), np.float64(0)
    modes, left, steps, rate = core.while_loop(goes_on, step, start)
    return tnp.fft.irfft2(modes, shape), core.stack(velocity(modes)), left, steps, rate


def _example() -> Flow:
    return _encode(np.random.default_rng(0).standard_normal((8, 8), np.float32), 0.1, 1.0, 0.5, 0.25)


FLOW: Operation[Flow, Flow] = Operation(_NAME, example=_example)


@FLOW.register
class Spectral(Strategy[Flow, Flow]):
    name = "spectral"
    kernel = staticmethod(_kernel)

    def cost(self, problem: Flow, target: Target) -> float:
        return problem.expected_steps * (
            20 * fft_seconds(problem.vorticity.shape, problem.dtype, target) + 1e-4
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
        cycles = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])[None, :]
        waves = []
        for cycle, dx in zip(cycles, problem.spacing, strict=True):
            wavenumber = 2 * np.pi * cycle / dx
            parts = wavenumber, wavenumber * (np.abs(cycle) < 0.5 - 1e-12), np.abs(cycle) < 1 / 3 - 1e-12
            waves.append([part.astype(dtype) for part in parts])
        count = self._steps_in_round(problem, budget)
        field = Tile(problem.vorticity, (slice(None),), dtype=dtype)
        times = np.float64(problem.duration), np.float64(problem.dt), np.int32(count)
        inputs = [field, waves, dtype.type(problem.viscosity), *times]
        return [Piece(inputs, nbytes=nbytes, iterations=min(count, problem.expected_steps))]

    def combine(self, problem: Flow, outputs: Outputs) -> Flow:
        vorticity, velocity, left, steps, rate = next(outputs)[1]
        if not math.isfinite(float(rate)):
            raise ValueError(
                f"{_NAME}: the flow overflowed {problem.dtype}. Check the units of vorticity and dx."
            )
        if float(rate) * problem.dt > _STABLE_TURN:
            checks.require_stable(problem.dt * (1 + 1e-6), _STABLE_TURN / float(rate), _NAME)
        expected = math.ceil(float(left) / (problem.dt or _USUAL_TURN / max(float(rate), 1e-300)))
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
    outruns it.

    >>> x = np.linspace(0, 2 * np.pi, 8, endpoint=False)
    >>> result = flow(np.sin(x)[:, None] * np.sin(x), viscosity=0.5, dx=x[1], duration=1)
    >>> float(result.vorticity.max().round(4))  # exp(-2 * viscosity * duration)
    0.3679
    """
    result = FLOW.run(_encode(vorticity, viscosity, dx, duration, dt), strategy)
    return FlowResult(
        like_inputs(result.vorticity, vorticity), like_inputs(result.velocity, vorticity), result.steps
    )


def _encode(vorticity: Any, viscosity: Any, dx: Any, duration: Any, dt: Any) -> Flow:
    field = checks.as_grid(vorticity, "vorticity", _NAME)
    if len(field.shape) != 2 or min(field.shape) < 2:
        raise ValueError(
            f"{_NAME}: vorticity must be a 2D grid of at least 2 × 2, but its shape is {field.shape}."
        )
    strongest = float(np.abs(checks.value_range(field)).max())
    if not math.isfinite(strongest):
        raise ValueError(f"{_NAME}: vorticity must be finite, and known before a function is compiled.")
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
    viscosity = checks.positive_number(viscosity, "viscosity", _NAME, or_zero=True)
    return Flow(field, viscosity, spacing, duration, dt, max(steps, 1))
