"""Runge-Kutta steps of the vorticity's Fourier modes: on the whole grid, or a batch of lines at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.checks import require_stable
from tpuapps.physics.stepping.traced import repeat
from tpuapps.runtime.mapping import map_batches

_NAME = "physics.flow"
# The CFL number here is the radians by which the fastest wave turns in a step. RK4 is stable below 2√2.
_STABLE_CFL = 2.8
USUAL_CFL = 1.4
# For each stage, as shares of a step: how long viscosity acts, the weight of the stage's change in the
# result, and how far that change is followed to find the next.
_STAGES = np.array([[1 / 2, 1 / 6, 1 / 2], [0, 1 / 3, 1 / 2], [1 / 2, 1 / 3, 1], [0, 1 / 6, 0]])


class Wavenumbers(NamedTuple):
    """An axis' wavenumbers, those for a first derivative, and which of them the 2/3 rule keeps."""

    number: Any
    slope: Any
    kept: Any


def wavenumbers_of(shape: Sequence[int], spacing: Sequence[float], dtype: np.dtype) -> list[Wavenumbers]:
    wavenumbers = []
    cycles = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])[None, :]
    for cycle, dx in zip(cycles, spacing, strict=True):
        number = 2 * np.pi * cycle / dx
        parts = number, number * (np.abs(cycle) < 0.5 - 1e-12), np.abs(cycle) < 1 / 3 - 1e-12
        wavenumbers.append(Wavenumbers(*(part.astype(dtype) for part in parts)))
    return wavenumbers


def require_cfl(rate: float, dt: float, dtype: np.dtype) -> None:
    """Raise if the flow has overflowed, or if its fastest wave, turning at ``rate``, has outrun ``dt``."""
    if not math.isfinite(rate):
        raise ValueError(f"{_NAME}: the flow overflowed {dtype}. Check the units of vorticity and dx.")
    if rate * dt > _STABLE_CFL:
        require_stable(dt * (1 + 1e-6), _STABLE_CFL / rate, _NAME)


def _velocity_modes(modes: Array, x: Wavenumbers, y: Wavenumbers) -> list[Array]:
    squared = x.number**2 + y.number**2
    stream = 1j * core.where(squared > 0, 1 / squared, 0) * modes
    return [y.slope * stream, -x.slope * stream]


def _products(u: Array, v: Array, wavenumbers: Sequence[Wavenumbers]) -> tuple[Array, Array, Array]:
    """``uv``, ``v² - u²``, and how fast the fastest wave turns at each point."""
    fastest_x, fastest_y = (core.max(axis.slope * axis.kept) for axis in wavenumbers)
    return u * v, v * v - u * u, core.abs(u) * fastest_x + core.abs(v) * fastest_y


def _advection(shear: Array, stretch: Array, x: Wavenumbers, y: Wavenumbers) -> Array:
    """The modes of ``-u·∇ω``, from those of the two products. That takes four FFTs instead of five."""
    return x.kept * y.kept * ((x.number**2 - y.number**2) * shear + x.number * y.number * stretch)


def _after_stage(
    start: Array,
    total: Array,
    change: Array,
    shares: Array,
    dt: Array,
    viscosity: Array,
    x: Wavenumbers,
    y: Wavenumbers,
) -> tuple[Array, Array, Array]:
    """The step's ``start`` and its ``total`` so far, both decayed, and where to find the next change."""
    acting, weight, ahead = (shares[index] * dt for index in range(3))
    # Viscosity acts exactly, through this factor, so it sets no limit on the step.
    decay = core.exp(-acting * viscosity * x.number**2) * core.exp(-acting * viscosity * y.number**2)
    return decay * start, decay * (total + weight * change), decay * (start + ahead * change)


def _step_length(left: Any, fixed_dt: Any, rate: Any, where: Callable[..., Any]) -> Any:
    wanted = where(fixed_dt > 0, fixed_dt, USUAL_CFL / rate)
    return where(left < wanted * (1 + 1e-6), left, wanted)


def _whole_step(
    modes: Array, wavenumbers: Any, shape: tuple[int, ...], viscosity: Array, length: Callable[[Array], Any]
) -> tuple[Array, Array]:
    """The modes a step on, and the rate of turning at its start, from which ``length`` gives its length."""
    x, y = wavenumbers
    dtype = x.number.dtype

    # A TPU's compiler takes seconds over each transform, so the stages are a loop and share theirs.
    def stage(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        start, total, trial, rate = state
        u, v = tnp.fft.irfft2(core.stack(_velocity_modes(trial * (x.kept * y.kept), x, y)), shape)
        *products, rates = _products(u, v, wavenumbers)
        shear, stretch = tnp.fft.rfft2(core.stack(products))
        change = _advection(shear, stretch, x, y)
        rate = core.where(index == 0, core.max(core.stop_gradient(rates)).astype(np.float64), rate)
        shares = core.asarray(_STAGES.astype(dtype))[index]
        return *_after_stage(
            start, total, change, shares, core.astype(length(rate), dtype), viscosity, x, y
        ), rate

    _, modes, _, rate = core.fori_loop(0, len(_STAGES), stage, (modes, modes, modes, np.float64(0)))
    return modes, rate


def _fields_of(modes: Array, wavenumbers: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    fields = tnp.fft.irfft2(core.stack([modes, *_velocity_modes(modes, *wavenumbers)]), shape)
    return fields[0], fields[1:]


def whole_steps(
    vorticity: Array, wavenumbers: Any, viscosity: Array, duration: Array, fixed_dt: Array, most_steps: Array
) -> Any:
    """The vorticity, the velocity, the time left, the steps taken, and the last rate of turning."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        modes, left, steps, _ = state
        length = functools.partial(_step_length, left, fixed_dt, where=core.where)
        modes, rate = _whole_step(modes, wavenumbers, vorticity.shape, viscosity, length)
        return modes, left - length(rate), steps + 1, rate

    def goes_on(state: tuple[Array, ...]) -> Array:
        _, left, steps, rate = state
        return (left > 0) & (steps < most_steps) & (rate * fixed_dt <= _STABLE_CFL)

    start = tnp.fft.rfft2(vorticity), duration, np.int32(0), np.float64(0)
    modes, left, steps, rate = core.while_loop(goes_on, step, start)
    return *_fields_of(modes, wavenumbers, vorticity.shape), left, steps, rate


def traced_steps(
    vorticity: Array, wavenumbers: Any, viscosity: Array, dt: float, steps: int, levels: int
) -> tuple[Array, Array]:
    """The vorticity and the velocity after so many equal steps, in loops that a gradient can pass through."""

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        modes, rate = _whole_step(state[0], wavenumbers, vorticity.shape, viscosity, lambda _: dt)
        # The first rate that is too high says more than the overflow that follows.
        return (modes, core.where(state[1] * dt <= _STABLE_CFL, rate, state[1])), None

    (modes, rate), _ = repeat(step, (tnp.fft.rfft2(vorticity), np.float64(0)), None, steps, levels)
    core.checks.require(rate * dt <= _STABLE_CFL, rate, _require_cfl_later, dt, vorticity.dtype)
    return _fields_of(modes, wavenumbers, vorticity.shape)


def _require_cfl_later(dt: float, dtype: np.dtype, rate: float) -> None:
    require_cfl(rate, dt, dtype)


def steps_by_lines(
    vorticity: np.ndarray,
    wavenumbers: Sequence[Wavenumbers],
    viscosity: float,
    duration: float,
    fixed_dt: float,
) -> tuple[np.ndarray, np.ndarray, int]:
    """The vorticity, the velocity and the steps taken, for a grid that is too large for the device.

    A transform of a plane is one along each axis, and the host only turns the arrays in between. The modes
    are kept transposed, so that a batch holds whole lines along x.
    """
    real = vorticity.dtype.type
    x, y = (Wavenumbers(*(part.T for part in axis)) for axis in wavenumbers)
    to_cells, products = _along_y(vorticity.shape[1])

    def advection(modes: np.ndarray) -> tuple[np.ndarray, float]:
        u, v = map_batches(_kept_velocity_lines, modes, *y, shared=(x,))
        shear, stretch, rates = map_batches(products, u.T, v.T, shared=(wavenumbers,))
        return map_batches(_advection_lines, shear.T, stretch.T, *y, shared=(x,)), float(rates.max())

    modes = map_batches(tnp.fft.fft, map_batches(tnp.fft.rfft, vorticity).T)
    left, steps = duration, 0
    while left > 0:
        start = trial = modes
        for index, shares in enumerate(_STAGES.astype(real)):
            change, rate = advection(trial)
            if index == 0:
                require_cfl(rate, fixed_dt, vorticity.dtype)
                length = float(_step_length(left, fixed_dt, max(rate, 1e-300), np.where))
            shared = shares, real(length), real(viscosity), x
            start, modes, trial = map_batches(_stage_lines, *y, start, modes, change, shared=shared)
        left, steps = left - length, steps + 1
    lines = map_batches(tnp.fft.ifft, modes), *map_batches(_velocity_lines, modes, *y, shared=(x,))
    final, *velocity = (map_batches(to_cells, part.T) for part in lines)
    return final, np.stack(velocity), steps


@functools.lru_cache(4)
def _along_y(size: int) -> tuple[Callable[..., Array], Callable[..., Any]]:
    """The kernels for lines of ``size`` cells. Programs are kept by their function, so these are kept too."""

    def to_cells(lines: Array) -> Array:
        return tnp.fft.irfft(lines, size)

    def products(u: Array, v: Array, wavenumbers: Sequence[Wavenumbers]) -> tuple[Array, Array, Array]:
        shear, stretch, rates = _products(to_cells(u), to_cells(v), wavenumbers)
        return tnp.fft.rfft(shear), tnp.fft.rfft(stretch), core.max(rates, axis=1)

    return to_cells, products


def _velocity_lines(
    modes: Array, number: Array, slope: Array, kept: Array, x: Wavenumbers
) -> tuple[Array, ...]:
    return tuple(map(tnp.fft.ifft, _velocity_modes(modes, x, Wavenumbers(number, slope, kept))))


def _kept_velocity_lines(modes: Array, number: Array, slope: Array, kept: Array, x: Wavenumbers) -> Any:
    return _velocity_lines(modes * (x.kept * kept), number, slope, kept, x)


def _advection_lines(
    shear: Array, stretch: Array, number: Array, slope: Array, kept: Array, x: Wavenumbers
) -> Array:
    return _advection(tnp.fft.fft(shear), tnp.fft.fft(stretch), x, Wavenumbers(number, slope, kept))


def _stage_lines(number: Array, slope: Array, kept: Array, *others: Any) -> tuple[Array, Array, Array]:
    start, total, change, shares, dt, viscosity, x = others
    return _after_stage(start, total, change, shares, dt, viscosity, x, Wavenumbers(number, slope, kept))
