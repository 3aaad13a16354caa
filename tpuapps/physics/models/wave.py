"""Acoustic waves through a velocity model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import parse_boundary
from tpuapps.physics.grid.edges import edges_of
from tpuapps.physics.models.wave_steps import SECOND_DERIVATIVES, Native, Points, Shift, Shot
from tpuapps.physics.stepping.signals import Series, as_numbers
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.runtime import Operation, explainable, format_bytes, host_memory, like_inputs
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.wave"
_SAFETY_FACTOR = 0.8
# The integral of the loss across a layer: what returns from the wall behind it is down by exp(-2 × this).
_LAYER_LOSS = 2.5
# More loss than this in one cell would reflect by itself.
_MOST_CELL_LOSS = 0.5


@dataclass(frozen=True, eq=False)
class WaveResult:
    """``u`` is the final field. ``traces[k]`` holds the receivers at ``times[k] = k * dt``, from time zero.

    ``snapshots[k]`` is the field at ``snapshot_times[k]``.

    >>> shot = wave(np.ones(9), dx=1, duration=1, dt=0.5, initial=1, boundary="neumann", receivers=[4])
    >>> shot.times, shot.traces[:, 0]
    (array([0. , 0.5, 1. ]), array([1., 1., 1.]))
    """

    u: Any
    traces: np.ndarray
    times: np.ndarray
    dt: float
    snapshots: np.ndarray
    snapshot_times: np.ndarray


@dataclass(frozen=True)
class Ricker:
    frequency: float
    delay: float

    def __call__(self, times: Any) -> Any:
        phase = (np.pi * self.frequency * (np.asarray(times) - self.delay)) ** 2
        return (1 - 2 * phase) * np.exp(-phase)


def ricker(frequency: float, delay: float | None = None) -> Callable[[Any], Any]:
    """The Ricker wavelet of this peak ``frequency``, as a function of time. It is 1 at ``delay``, one period.

    >>> float(ricker(10)(0.1))
    1.0
    """
    frequency = checks.positive_number(frequency, "frequency", "physics.ricker")
    return Ricker(
        frequency, 1 / frequency if delay is None else checks.finite_number(delay, "delay", "physics.ricker")
    )


def _example() -> Shot:
    velocity = 1 + np.random.default_rng(0).random((12, 10), np.float32)
    return _encode(
        velocity, 1.0, 2.0, [(5.5, 4.5)], ricker(1), [(3, 3)], None, 4, "absorbing", 4, None, None, None
    )


WAVE: Operation[Shot, Solution] = Operation(_NAME, example=_example)
WAVE.register(Shift)
WAVE.register(Native)


@explainable
def wave(
    velocity: Any,
    *,
    dx: float | Sequence[float],
    duration: float,
    sources: Any = None,
    wavelet: Any = None,
    receivers: Any = None,
    dt: float | None = None,
    order: int = 8,
    boundary: Any = "absorbing",
    absorb_width: int = 40,
    snapshot_every: int | None = None,
    initial: Any = None,
    initial_rate: Any = None,
    strategy: str = "auto",
) -> WaveResult:
    """Solve ``u_tt / velocity² = ∇²u + wavelet(t) δ(x - source)`` with differences of this ``order``.

    ``sources`` and ``receivers`` are positions in the units of ``dx``, in array-axis order, from the first
    cell. ``wavelet`` is a function of time, or samples ``dt`` apart, perhaps with a column for each source.
    ``boundary`` is as in :func:`heat`, or ``"absorbing"``: ``absorb_width`` cells outside the model. The
    field starts as ``initial``, changing at ``initial_rate``; both are zero unless given.

    >>> bump = np.exp(-((np.arange(100) - 20.0) ** 2) / 50)
    >>> shot = wave(np.full(100, 2.0), dx=1, duration=40, dt=0.25, initial=bump, receivers=[80])
    >>> float(shot.times[shot.traces[:, 0].argmax()])  # 60 cells at a speed of 2
    30.0
    """
    problem = _encode(
        velocity,
        dx,
        duration,
        sources,
        wavelet,
        receivers,
        dt,
        order,
        boundary,
        absorb_width,
        snapshot_every,
        initial,
        initial_rate,
    )
    result = WAVE.run(replace(problem, final_fields=1), strategy)
    receivers = problem.receivers
    at_start = np.sum(
        problem.fields[0][tuple(np.moveaxis(receivers.cells, -1, 0))] * receivers.weights, axis=1
    )
    final = np.array(np.asarray(result.fields[0])[problem.snapshot_region])
    times = np.arange(problem.steps + 1) * problem.dt
    return WaveResult(
        u=like_inputs(final, velocity),
        traces=np.concatenate([at_start[None], *result.series], dtype=problem.dtype),
        times=times,
        dt=problem.dt,
        snapshots=np.array(result.snapshots, problem.dtype).reshape(-1, *final.shape),
        snapshot_times=times[snapshot_every::snapshot_every] if snapshot_every else times[:0],
    )


def _encode(
    velocity: Any,
    dx: Any,
    duration: Any,
    sources: Any,
    wavelet: Any,
    receivers: Any,
    dt: Any,
    order: int,
    boundary: Any,
    absorb_width: Any,
    snapshot_every: Any,
    initial: Any,
    initial_rate: Any,
) -> Shot:
    require_aligned(_NAME, velocity=velocity, initial=initial, initial_rate=initial_rate)
    model = np.asarray(checks.as_grid(velocity, "velocity", _NAME))
    dtype = checks.solver_dtype(model.dtype)
    spacing = checks.spacing_of(dx, model.ndim, _NAME)
    _, fastest = speed_range(model)
    if checks.whole_number(order, "order", _NAME) not in SECOND_DERIVATIVES:
        raise ValueError(f"{_NAME}: order must be 2, 4, 6 or 8, not {order}.")
    sides = parse_boundary(boundary, model.ndim, _NAME, ("absorbing",))
    absorb_width = checks.whole_number(absorb_width, "absorb_width", _NAME)
    layers = [tuple(absorb_width * (side == "absorbing") for side in pair) for pair in sides]
    shape = tuple(size + sum(pair) for size, pair in zip(model.shape, layers, strict=True))
    if any(size < order // 2 and pair[0] != "periodic" for size, pair in zip(shape, sides, strict=True)):
        raise ValueError(
            f"{_NAME}: order {order} needs {order // 2} cells on each axis, but the shape is {model.shape}."
        )
    steps, step = wave_steps(duration, dt, order, fastest, spacing)
    if snapshot_every is not None:
        snapshot_every = checks.whole_number(snapshot_every, "snapshot_every", _NAME, least=1)

    periodic = tuple(pair[0] == "periodic" for pair in sides)
    origin = [low for low, _ in layers]
    shots, probes = (
        _points(positions, name, model.shape, spacing, periodic)
        for positions, name in ((sources, "sources"), (receivers, "receivers"))
    )
    kept = steps * (2 + len(shots.cells) + len(probes.cells) + model.size / (snapshot_every or math.inf))
    if (nbytes := 2 * (kept + 2 * math.prod(shape)) * dtype.itemsize) > host_memory():
        raise MemoryError(
            f"{_NAME}: {steps:,} steps on shape {shape} need {format_bytes(nbytes)} of host memory. "
            "Check that dx, duration and velocity have matching units, or record less."
        )
    strengths = shots.weights * (model[tuple(np.moveaxis(shots.cells, -1, 0))] * np.float64(step)) ** 2
    now = _initial(initial, "initial", model.shape, layers, dtype)
    return Shot(
        fields=(
            now,
            now - dtype.type(step) * _initial(initial_rate, "initial_rate", model.shape, layers, dtype),
        ),
        dtype=dtype,
        steps=steps,
        radius=(order // 2,) * model.ndim,
        periodic=periodic,
        snapshot_every=snapshot_every,
        snapshot_region=tuple(map(slice, origin, np.add(origin, model.shape))),
        velocity=np.pad(model.astype(dtype, copy=False), layers, mode="edge"),
        losses=tuple(map(_losses, model.shape, layers, spacing)),
        spacing=spacing,
        dt=step,
        edges=edges_of(sides, spacing, _NAME),
        sources=Points(shots.cells + origin, strengths / math.prod(spacing)),
        samples=wavelet_samples(wavelet, len(shots.cells), steps, step, dt is not None, _NAME),
        receivers=Points(probes.cells + origin, probes.weights),
    )


def speed_range(velocity: np.ndarray) -> tuple[float, float]:
    """The slowest and the fastest speed of a model, which must be positive and finite."""
    slowest, fastest = checks.value_range(velocity)
    if not 0 < slowest <= fastest < math.inf:
        found = fastest if slowest > 0 else slowest
        raise ValueError(f"{_NAME}: velocity must be positive and finite everywhere, but it holds {found}.")
    return slowest, fastest


def wave_steps(
    duration: Any, dt: Any, order: int, fastest: float, spacing: Sequence[float]
) -> tuple[int, float]:
    """How many steps to take, and their length."""
    # The shortest wave alternates from cell to cell, so only the odd neighbours act on it.
    stiffness = sum(SECOND_DERIVATIVES[order][::2]) * sum(length**-2 for length in spacing)
    limit = 1 / (fastest * math.sqrt(stiffness))
    duration = checks.positive_number(duration, "duration", _NAME, or_zero=True)
    if dt is None:
        return checks.steps_to_cover(duration, _SAFETY_FACTOR * limit, _NAME)
    dt = checks.positive_number(dt, "dt", _NAME)
    checks.require_stable(dt, limit, _NAME)
    # A given step is the traces' sampling interval, so it stays, and the run may end a little late.
    return checks.steps_to_cover(duration, dt, _NAME)[0], dt


def _losses(size: int, layers: Sequence[int], dx: float) -> np.ndarray:
    """The loss per unit length along an axis, which grows with the square of the depth into a layer."""
    low, high = (
        min(3 * _LAYER_LOSS / max(width, 1), _MOST_CELL_LOSS)
        / dx
        * (np.arange(1, width + 1) / max(width, 1)) ** 2
        for width in layers
    )
    return np.concatenate([-low[::-1], np.zeros(size), high])


def _initial(values: Any, name: str, shape: tuple[int, ...], layers: Any, dtype: np.dtype) -> np.ndarray:
    values = checks.as_coefficient(0.0 if values is None else values, name, shape, _NAME)
    return np.pad(np.broadcast_to(np.asarray(values, dtype), shape), layers)


def _points(
    positions: Any, name: str, shape: tuple[int, ...], spacing: Sequence[float], periodic: Sequence[bool]
) -> Points:
    """Multilinear interpolation at physical positions."""
    ndim = len(shape)
    given = np.asarray([] if positions is None else positions, np.float64)
    if (
        given.size
        and not (given.shape[-1:] == (ndim,) and given.ndim <= 2)
        and not (ndim == 1 and given.ndim < 2)
    ):
        raise ValueError(
            f"{_NAME}: {name} has shape {given.shape}. Give one row of {ndim} coordinates for each."
        )
    given = given.reshape(-1, ndim)
    last = np.subtract(shape, np.logical_not(periodic))
    cells = given / spacing
    outside = ~((cells >= -1e-6) & (cells <= last * (1 + 1e-6))).all(axis=1)
    if outside.any():
        raise ValueError(
            f"{_NAME}: {name}[{outside.argmax()}] is at {tuple(given[outside.argmax()].tolist())}, "
            f"outside the model, which spans from 0 to {tuple((last * spacing).tolist())}. "
            "Positions follow the array's axes."
        )
    cells = np.clip(cells, 0, last)
    corners = np.array(list(itertools.product((0, 1), repeat=ndim)))
    below = np.floor(cells)[:, None]
    weights = np.where(corners, cells[:, None] - below, 1 - cells[:, None] + below).prod(axis=-1)
    return Points((below.astype(np.int64) + corners) % shape, weights)


def wavelet_samples(
    wavelet: Any, sources: int, steps: int, dt: float, has_own_step: bool, operation: str
) -> Any:
    """The wavelet's value at each step and source."""
    if (wavelet is None) != (sources == 0):
        raise ValueError(
            f"{operation}: sources and wavelet go together, as in sources=[(0, 0)], wavelet=ricker(10)."
        )
    if wavelet is None:
        return np.zeros((steps, 0))
    if not callable(wavelet) and not has_own_step:
        raise ValueError(
            f"{operation}: a wavelet given as samples needs their interval. Give dt, or a function of time."
        )
    values = as_numbers(
        wavelet(np.arange(steps) * dt) if callable(wavelet) else wavelet, "the wavelet", operation
    )
    if values.ndim not in (1, 2) or values.shape[1:] not in ((), (1,), (sources,)):
        raise ValueError(
            f"{operation}: the wavelet has shape {values.shape}. Give (samples,) or (samples, {sources})."
        )
    if values.dtype.kind == "c" or not (checks.is_traced(values) or np.isfinite(values).all()):
        raise ValueError(f"{operation}: the wavelet holds NaN, infinity or complex numbers.")
    samples = Series(values if values.ndim == 2 else values[:, None]).rows(0, steps, np.dtype(np.float64))
    return samples * np.ones(sources)
