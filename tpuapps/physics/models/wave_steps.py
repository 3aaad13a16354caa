"""Leapfrog steps of the acoustic wave equation.

With ``s`` the loss per unit length along each axis, which is zero outside the absorbing layers, and ``n`` the
outward direction there::

    u_tt / v² + 2 sum(s * (u_t / v + du/dn)) = ∇²u + sources

A wave that leaves along ``n`` makes the loss term vanish, so it enters a layer without an echo at any
frequency; it is damped on its way back from the wall behind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array, activity
from tpuapps.physics.grid.correlation import shift_work
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.ghosts import along, even_widths, ghost_tables, neighbour_offsets, pad, shifted
from tpuapps.physics.models.bands import on_host, require_2d, row_bands
from tpuapps.physics.stepping.stepper import InitialValueProblem, TimeStepper, in_pairs
from tpuapps.runtime import Budget, Piece, Target, TaskGroup, Work
from tpuapps.runtime.strategy import native_start
from tpuapps.runtime.tiling.windows import Window

# The weights of u[+k] + u[-k] - 2 u[0] in the second derivative, by order of accuracy.
SECOND_DERIVATIVES = {
    2: (1.0,),
    4: (4 / 3, -1 / 12),
    6: (3 / 2, -3 / 20, 1 / 90),
    8: (8 / 5, -1 / 5, 8 / 315, -1 / 560),
}
_MOST_STEPS = 256


class Points(NamedTuple):
    """Points between cells: for each, the ``cells`` at the corners round it and their ``weights``."""

    cells: Any
    weights: Any

    def within(self, starts: Sequence[int], sizes: Sequence[int], window: Window, problem: Shot) -> Points:
        """With flat positions in ``window``, and no weight outside the box of ``sizes`` at ``starts``."""
        inside = ((self.cells - starts) % problem.shape < sizes).all(axis=-1)
        local = np.where(inside[..., None], (self.cells - window.starts) % problem.shape, 0)
        flat = np.ravel_multi_index(tuple(np.moveaxis(local, -1, 0)), window.shape)
        return Points(
            flat.astype(np.int32 if problem.points < 2**31 else np.int64),
            (self.weights * inside).astype(problem.dtype),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Shot(InitialValueProblem):
    """The fields are the wave now and a step ago, layers included. ``losses`` have the outward sign."""

    velocity: np.ndarray
    losses: tuple[np.ndarray, ...]
    spacing: tuple[float, ...]
    dt: float
    edges: Edges
    sources: Points
    samples: np.ndarray
    receivers: Points


class Inputs(NamedTuple):
    """A kernel's small inputs for one window and round."""

    count: Any
    first_share: Any  # from given initial values, the first step takes half of the acceleration
    dt: Any
    weights: Any
    spacing: Any
    ghosts: Any
    sources: Points
    samples: Any
    receivers: Points


def _medium(velocity: Any, losses: Sequence[Any], inputs: Inputs) -> tuple[Any, Any, list[Any]]:
    """Each cell's ``(v dt)²`` and damping factor, and each axis' weight of ``u[+1] - u[-1]``."""
    distance = velocity * inputs.dt
    damping = 1 / (1 + distance * sum(abs(loss) for loss in losses))
    return distance * distance, damping, [-loss / inputs.spacing[axis] for axis, loss in enumerate(losses)]


class WaveStepper(TimeStepper[Shot]):
    most_steps = _MOST_STEPS

    def point_bytes(self, problem: Shot) -> float:
        return 9 * problem.dtype.itemsize

    def ghost_radius(self, problem: Shot) -> int:
        return problem.radius[0]

    def piece_for(self, problem: Shot, window: Window, count: int, budget: Budget) -> Piece:
        dtype, done, radius = problem.dtype, problem.past.done, self.ghost_radius(problem)
        weights = np.zeros((len(window.shape), radius), dtype)
        weights[:, : problem.radius[0]] = np.outer(
            np.power(problem.spacing, -2), SECOND_DERIVATIVES[2 * problem.radius[0]]
        )
        samples = np.zeros((_MOST_STEPS, problem.samples.shape[1]), dtype)
        samples[:count] = problem.samples[done : done + count]
        firsts, stops = np.array([(span.start, span.stop) for span in window.region]).T
        inputs = Inputs(
            np.int32(count),
            dtype.type(1 if done else 0.5),
            dtype.type(problem.dt),
            weights,
            np.array(problem.spacing, dtype),
            ghost_tables(problem.edges, window.shape, even_widths([radius] * len(window.shape)), dtype),
            problem.sources.within(window.starts, window.shape, window, problem),
            samples,
            problem.receivers.within(firsts, stops - firsts, window, problem),
        )
        losses = [along(loss, axis, len(window.shape)) for axis, loss in enumerate(problem.losses)]
        tiles = [window.tile(array, dtype) for array in (*problem.fields, problem.velocity, *losses)]
        return Piece([inputs, *tiles], iterations=count)


class Shift(WaveStepper):
    name = "shift"

    @staticmethod
    def kernel(inputs: Inputs, field: Array, older: Array, velocity: Array, *losses: Array) -> Any:
        vdt2, damping, drifts = _medium(velocity, losses, inputs)
        radius = inputs.weights.shape[1]
        widths = even_widths([radius] * field.ndim)
        sources, receivers = inputs.sources, inputs.receivers

        def sample_receivers(field: Array, index: Array, traces: Array) -> Array:
            recorded = core.sum(core.gather(field.reshape(-1), receivers.cells) * receivers.weights, axis=1)
            return core.dynamic_update_slice(traces, recorded[None], (index, 0)) if recorded.size else traces

        # Sources and receivers touch the old fields, since reshaping the new one would slow its whole kernel.
        def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            field, older, traces = state
            # Nothing is damped at a source, so there the new field has the older one with a factor of -1.
            injected = -sources.weights * inputs.samples[index][:, None]
            older = core.scatter(older.reshape(-1), sources.cells, injected, "add").reshape(field.shape)
            padded = pad(field, inputs.ghosts, widths, corners=False)
            centre = shifted(padded, widths, (0,) * field.ndim)
            twice = centre + centre
            terms = []
            for axis, drift in enumerate(drifts):
                for distance in range(1, radius + 1):
                    offsets = neighbour_offsets(axis, field.ndim, distance)
                    before, after = (shifted(padded, widths, offset) for offset in offsets)
                    terms.append(inputs.weights[axis, distance - 1] * (before + after - twice))
                    terms += [drift * (after - before)] if distance == 1 else []
            force = core.where(index == 0, inputs.first_share, 1) * vdt2 * sum(terms[1:], terms[0])
            return (
                older + damping * (2 * (centre - older) + force),
                field,
                sample_receivers(field, index, traces),
            )

        traces = core.zeros((_MOST_STEPS + 1, len(receivers.cells)), field.dtype)
        field, older, traces = in_pairs(inputs.count, step, (field, older, traces))
        return (field, older), sample_receivers(field, inputs.count, traces)[1:]

    def work(self, problem: Shot, target: Target) -> Work:
        return problem.steps * shift_work(problem.points, 5 * sum(problem.radius) + 10, 7, problem.dtype)

    def loop_steps(self, problem: Shot) -> float:
        return problem.steps * (5 + sum(problem.radius))


class Native(WaveStepper):
    """A Numba kernel that updates the older field in place, with a band of rows on each core."""

    name = "native"

    def ghost_radius(self, problem: Shot) -> int:
        return max(SECOND_DERIVATIVES) // 2

    @staticmethod
    def kernel(inputs: Inputs, field: Any, older: Any, velocity: Any, *losses: Any) -> Any:
        from tpuapps.physics.models import native

        radius = native.WAVE_RADIUS
        shape = field.shape
        fields = np.zeros((2, *np.add(shape, 2 * radius)), field.dtype)
        inner = fields[:, radius:-radius, radius:-radius]
        inner[0], inner[1] = np.asarray(field), np.asarray(older)
        vdt2, damping, drifts = _medium(velocity, losses, inputs)
        medium = tuple(map(on_host, (vdt2 * inputs.first_share, vdt2, damping, *map(np.ravel, drifts))))
        ghosts = tuple(np.stack(part) for part in zip(*(table[:3] for table in inputs.ghosts), strict=True))
        sources, receivers = (
            np.ravel_multi_index(np.add(np.unravel_index(points.cells, shape), radius), fields.shape[1:])
            for points in (inputs.sources, inputs.receivers)
        )
        survey = sources, inputs.sources.weights, inputs.samples, receivers, inputs.receivers.weights
        traces = np.zeros((inputs.count, len(inputs.receivers.cells)), fields.dtype)
        signals = np.zeros(2, np.int64)
        arguments = fields, medium, inputs.weights, ghosts, survey, traces, signals
        first, *others = row_bands(shape)
        with TaskGroup(len(others)) as group:
            try:
                tasks = [group.submit(native.wave_band, *arguments, band.start, band.stop) for band in others]
                native.wave_band(*arguments, first.start, first.stop)
                for task in tasks:
                    activity.result_of(task)
            finally:
                signals[1] = 1  # after Ctrl-C, no thread may wait for one that never started
        return (inner[inputs.count % 2], inner[1 - inputs.count % 2]), traces

    def work(self, problem: Shot, target: Target) -> Work:
        require_2d(problem.shape)
        # It multiplies and adds in one operation.
        step = Work.slices(problem.points * (3 * sum(problem.radius) + 6), problem.dtype)
        return native_start() + problem.steps * (step + Work(host_calls=1))
