"""Acoustic waves through a velocity model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import parse_boundary
from tpuapps.physics.grid.edges import Edges, edges_of
from tpuapps.physics.models.acoustics.shots import run_survey
from tpuapps.physics.models.acoustics.steps import (
    SECOND_DERIVATIVES,
    Scheme,
    Survey,
    density_edges,
    density_ratio,
)
from tpuapps.physics.models.materials import require_material
from tpuapps.physics.stepping.points import Points, cells_at, interpolation
from tpuapps.physics.stepping.signals import Series, as_numbers
from tpuapps.runtime import explainable, format_bytes, host_memory, like_inputs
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

    ``snapshots[k]`` is the field at ``snapshot_times[k]``. For several shots, ``u``, ``traces`` and
    ``snapshots`` have a first axis for them.

    >>> shot = wave(np.ones(9), dx=1, duration=1, dt=0.5, initial=1, boundary="neumann", receivers=[4])
    >>> shot.times, shot.traces[:, 0]
    (array([0. , 0.5, 1. ]), array([1., 1., 1.]))
    """

    u: Any
    traces: Any
    times: np.ndarray
    dt: float
    snapshots: Any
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


@explainable
def wave(
    velocity: Any,
    *,
    dx: float | Sequence[float],
    duration: float,
    density: Any = None,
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

    With a ``density`` ρ, ``∇²u`` becomes ``ρ div(grad(u) / ρ)``. ``sources`` of shape (shots, points, axes)
    give independent shots, and ``receivers`` may then differ by shot too. A gradient needs ``dt``.

    >>> bump = np.exp(-((np.arange(100) - 20.0) ** 2) / 50)
    >>> shot = wave(np.full(100, 2.0), dx=1, duration=40, dt=0.25, initial=bump, receivers=[80])
    >>> float(shot.times[shot.traces[:, 0].argmax()])  # 60 cells at a speed of 2
    30.0
    """
    require_aligned(_NAME, velocity=velocity, density=density, initial=initial, initial_rate=initial_rate)
    model = _in_memory(checks.as_grid(velocity, "velocity", _NAME))
    dtype = checks.solver_dtype(model.dtype)
    spacing = checks.spacing_of(dx, model.ndim, _NAME)
    if checks.whole_number(order, "order", _NAME) not in SECOND_DERIVATIVES:
        raise ValueError(f"{_NAME}: order must be 2, 4, 6 or 8, not {order}.")
    sides = parse_boundary(boundary, model.ndim, _NAME, ("absorbing",))
    edges = edges_of(sides, spacing, _NAME)
    absorb_width = checks.whole_number(absorb_width, "absorb_width", _NAME)
    layers = [tuple(absorb_width * (side == "absorbing") for side in pair) for pair in sides]
    shape = tuple(size + sum(pair) for size, pair in zip(model.shape, layers, strict=True))
    if any(size < order // 2 and pair[0] != "periodic" for size, pair in zip(shape, sides, strict=True)):
        raise ValueError(
            f"{_NAME}: order {order} needs {order // 2} cells on each axis, but the shape is {model.shape}."
        )
    if snapshot_every is not None:
        snapshot_every = checks.whole_number(snapshot_every, "snapshot_every", _NAME, least=1)
    periodic = [pair[0] == "periodic" for pair in sides]
    emitting, receiving, shots = _by_shot(sources, receivers, model.shape, spacing, periodic)

    def require_room(steps: int) -> None:
        points = (
            2 + emitting.cells.shape[1] + receiving.cells.shape[1] + model.size / (snapshot_every or math.inf)
        )
        if (
            nbytes := 2 * (shots or 1) * (steps * points + 2 * math.prod(shape)) * dtype.itemsize
        ) > host_memory():
            raise MemoryError(
                f"{_NAME}: {steps:,} steps on shape {shape} need {format_bytes(nbytes)} of host memory. "
                "Check that dx, duration and velocity have matching units, or record less."
            )

    def as_model(values: Any, name: str) -> Any:
        values = checks.as_coefficient(0.0 if values is None else values, name, model.shape, _NAME)
        spread = core.broadcast_to if checks.is_traced(values) else np.broadcast_to
        return spread(_in_memory(values).astype(dtype), model.shape)

    fastest = require_material(model, "velocity", _NAME)[1]
    require_room(0)
    speeds = _extended(model.astype(dtype), layers)
    if density is not None:
        density = _extended(as_model(density, "density"), layers)
        require_material(density, "density", _NAME)
        fastest = _stiffest_speed(speeds, density, order, spacing, edges)
    steps, step = wave_steps(duration, dt, order, fastest, spacing)
    require_room(steps)
    now, rate = (
        _with_layers(as_model(*pair), layers)
        for pair in [(initial, "initial"), (initial_rate, "initial_rate")]
    )
    origin = np.array([low for low, _ in layers], np.int32)
    strengths = (
        emitting.weights * (_at(model, emitting.cells).astype(np.float64) * step) ** 2 / math.prod(spacing)
    )
    survey = Survey(
        *(now, now - dtype.type(step) * rate, speeds, density),
        wavelet_samples(wavelet, emitting.cells.shape[1], steps, step, dt is not None, _NAME).astype(dtype),
        Points(emitting.cells + origin, strengths.astype(dtype)),
        Points(receiving.cells + origin, receiving.weights.astype(dtype)),
    )
    region = tuple(slice(low, low + size) for (low, _), size in zip(layers, model.shape, strict=True))
    losses = tuple(map(_losses, model.shape, layers, spacing))
    scheme = Scheme(steps, step, order, spacing, edges, losses, region, snapshot_every)
    final, later, snapshots = run_survey(scheme, survey, strategy)

    at_start = (_at(now, survey.receivers.cells) * survey.receivers.weights).sum(axis=-1)
    traces = (core.concat if checks.is_traced(later) else np.concatenate)([at_start[:, None], later], 1)
    times = np.arange(steps + 1) * step
    if shots is None:
        final, traces, snapshots = checks.with_labels(final[0], velocity), traces[0], snapshots[0]
    return WaveResult(
        u=like_inputs(final, velocity) if isinstance(velocity, core.Array) else final,
        traces=traces,
        times=times,
        dt=step,
        snapshots=snapshots,
        snapshot_times=times[snapshot_every::snapshot_every] if snapshot_every else times[:0],
    )


def _in_memory(values: Any) -> Any:
    return values if checks.is_traced(values) else np.asarray(values)


def _at(grid: Any, cells: Any) -> Any:
    if not (checks.is_traced(grid) or checks.is_traced(cells)):
        return grid[tuple(np.moveaxis(cells, -1, 0))]
    return core.gather(grid.reshape(-1), Points(cells, None).flat(grid.shape, [0] * grid.ndim).cells)


def _take(grid: Any, indices: np.ndarray, axis: int) -> Any:
    return (core.gather if checks.is_traced(grid) else np.take)(grid, indices, axis)


def _extended(grid: Any, layers: Sequence[Sequence[int]]) -> Any:
    """A model that goes on through the layers as it ends."""
    for axis, (size, (low, high)) in enumerate(zip(grid.shape, layers, strict=True)):
        grid = _take(grid, np.clip(np.arange(-low, size + high), 0, size - 1), axis)
    return grid


def _with_layers(field: Any, layers: Any) -> Any:
    return (core.pad_constant if checks.is_traced(field) else np.pad)(field, layers)


def _by_shot(
    sources: Any, receivers: Any, shape: tuple[int, ...], spacing: Sequence[float], periodic: Sequence[bool]
) -> tuple[Points, Points, int | None]:
    """Both with a first axis for the shots, and how many there are if the caller gave that axis."""
    given = {
        name: as_numbers([] if positions is None else positions, name, _NAME)
        for name, positions in (("sources", sources), ("receivers", receivers))
    }
    counts = {len(positions) for positions in given.values() if positions.ndim == 3}
    if len(counts) > 1 or 0 in counts:
        shapes = " and ".join(str(positions.shape) for positions in given.values())
        raise ValueError(
            f"{_NAME}: sources and receivers have shapes {shapes}. Give both for the same shots."
        )
    shots, found = max(counts, default=None), []
    for name, positions in given.items():
        lists = len(positions) if positions.ndim == 3 else 1
        rows = (
            positions.reshape(lists * positions.shape[1], positions.shape[2])
            if positions.ndim == 3
            else positions
        )
        points = interpolation(cells_at(rows, name, shape, spacing, periodic, _NAME), shape, periodic)
        parts = (x.reshape(lists, len(x) // lists, *x.shape[1:]) for x in points)
        found.append(Points(*(_take(x, np.arange(shots or 1) % lists, 0) for x in parts)))
    return found[0], found[1], shots


def _stiffest_speed(velocity: Any, density: Any, order: int, spacing: Sequence[float], edges: Edges) -> Any:
    """The speed that would limit the step as much at a constant density. A contrast stiffens the scheme."""
    radius = order // 2
    total: Any = 0
    uniform = 0.0
    for axis, (dx, (low, high)) in enumerate(zip(spacing, density_edges(edges), strict=True)):
        size = density.shape[axis]
        cells = np.concatenate(
            [low.ghosts(size, radius, 0)[0], np.arange(size), high.ghosts(size, radius, 1)[0]]
        )
        neighbours = {
            k: _take(density, cells[radius + k : radius + k + size], axis) for k in range(-radius, radius + 1)
        }
        for k in range(1, radius + 1, 2):
            weight = SECOND_DERIVATIVES[order][k - 1] / dx**2
            ratios: Any = sum(density_ratio(neighbours.__getitem__, distance) for distance in (-k, k))
            total, uniform = total + weight / 2 * ratios.astype(np.float64), uniform + weight
    return require_material(velocity * (total / uniform) ** 0.5, "velocity", _NAME)[1]


def wave_steps(
    duration: Any, dt: Any, order: int, fastest: Any, spacing: Sequence[float]
) -> tuple[int, float]:
    """How many steps to take, and their length."""
    # The shortest wave alternates from cell to cell, so only the odd neighbours act on it.
    stiffness = sum(SECOND_DERIVATIVES[order][::2]) * sum(length**-2 for length in spacing)
    limit = 1 / (fastest * math.sqrt(stiffness))
    duration = checks.positive_number(duration, "duration", _NAME, or_zero=True)
    if dt is None and checks.is_traced(fastest):
        raise ValueError(f"{_NAME}: the model is being traced, so it sets no time step. Give dt.")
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
