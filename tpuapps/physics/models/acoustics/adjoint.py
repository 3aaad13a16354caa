"""The gradient of two-dimensional acoustic waves on a CPU, by a Numba kernel and its adjoint.

With D the damping, V = (v dt)² and L the differences, a step is ``u⁺ = u⁻ + D (2 (u - u⁻) + V L u)``. A
cotangent of the field, multiplied by D V, obeys the same equation backwards in time with L transposed. The
Laplacian is symmetric, so only the layers' first differences change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps.core import activity, ceil_divide
from tpuapps.physics.grid.edges import Edge
from tpuapps.physics.grid.ghosts import along, even_widths, ghost_tables
from tpuapps.physics.models.acoustics.steps import SECOND_DERIVATIVES, Scheme, Survey, damped_travel
from tpuapps.physics.stepping.native.tiles import thread_count
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.traced import refuse_gradient
from tpuapps.runtime import TaskGroup, cores, settings, spans
from tpuapps.runtime.devices import host_device, memory_limit
from tpuapps.runtime.executors import cluster

_RADIUS = max(SECOND_DERIVATIVES) // 2
_INSIDE = (slice(_RADIUS, -_RADIUS),) * 2
# The grids that a shot's gradient holds beside its checkpoints and records.
_WORKING_GRIDS = 12
_MOST_LEVELS = 6
# Ctrl-C is noticed between calls of the kernel, so each updates about so many cells.
_UPDATES_PER_CALL = 1 << 29

State = tuple[np.ndarray, np.ndarray]  # the wave now and a step ago, with ghost cells


def _on_host(array: Any) -> np.ndarray:
    """The kernel's input in the one layout that it is compiled for: contiguous and writable."""
    return np.require(np.asarray(array), None, ["C", "W", "E"])


class Propagator:
    """Takes steps in one medium, in place, with a band of rows on each core."""

    def __init__(
        self, scheme: Scheme, velocity: Any, losses: Sequence[Any], is_adjoint: bool = False
    ) -> None:
        self.shape, dtype = velocity.shape, velocity.dtype
        self.vdt2, self.damping = map(_on_host, damped_travel(velocity, losses, scheme.dt))
        self._weights = np.zeros((2, _RADIUS), dtype)
        self._weights[:, : scheme.order // 2] = np.outer(
            np.power(scheme.spacing, -2.0), SECOND_DERIVATIVES[scheme.order]
        )
        self._drifts = []  # the layers' weights of the cells before and after
        for loss, dx in zip(losses, scheme.spacing, strict=True):
            drift = np.pad(np.ravel(loss) / dx, 1)
            pair = [-drift[:-2], drift[2:]] if is_adjoint else [drift[1:-1], -drift[1:-1]]
            self._drifts.append(np.array(pair, dtype))
        edges = scheme.edges
        if is_adjoint:
            edges = tuple((Edge(low.mode), Edge(high.mode)) for low, high in edges)
        tables: Any = ghost_tables(edges, self.shape, even_widths([_RADIUS] * 2), dtype)
        self._ghosts = tuple(np.stack(part) for part in zip(*(table[:3] for table in tables), strict=True))

    def flat(self, points: Points) -> Points:
        cells, weights = points.flat(np.add(self.shape, 2 * _RADIUS).tolist(), [_RADIUS] * 2)
        return Points(_on_host(cells.astype(np.int64)), _on_host(weights.astype(self.vdt2.dtype)))

    def run(
        self,
        state: State,
        sources: Points,
        samples: np.ndarray,
        receivers: Points,
        *,
        is_halved: bool = False,
        records: tuple[Any, Any, Any] = (None, None, None),
    ) -> tuple[State, np.ndarray]:
        """The state after a step for each row of ``samples``, and the traces. The points are flat."""
        from tpuapps.physics.models.acoustics import native

        medium = self.vdt2 / 2 if is_halved else self.vdt2, self.damping, self._weights, *self._drifts
        traces = np.zeros((len(samples), len(receivers.cells)), self.vdt2.dtype)
        signals = np.zeros(2, np.int64)
        survey = *sources, _on_host(samples), *receivers
        arguments = *state, medium, self._ghosts, survey, traces, *records, signals
        threads = thread_count(self.shape, (_RADIUS, _RADIUS), cores())
        first, *others = spans(self.shape[0], ceil_divide(self.shape[0], threads))
        with TaskGroup(len(others)) as group:
            try:
                tasks = [group.submit(native.wave_band, *arguments, band.start, band.stop) for band in others]
                native.wave_band(*arguments, first.start, first.stop)
                for task in tasks:
                    activity.result_of(task)
            finally:
                signals[1] = 1  # after Ctrl-C, no thread may wait for one that never started
        return (state[::-1] if len(samples) % 2 else state), traces

    def calls(self, steps: slice) -> Iterator[tuple[slice, bool]]:
        """These steps in parts, each with whether it is the run's first step, which has half the force."""
        start, length = steps.start, max(_UPDATES_PER_CALL // self.vdt2.size, 1)
        while start < steps.stop:
            stop = min(start + length if start else 1, steps.stop)
            yield slice(start, stop), start == 0
            start = stop

    def forward(
        self,
        state: State,
        steps: slice,
        sources: Points,
        samples: Any,
        receivers: Points,
        kept: Any = None,
    ) -> tuple[State, np.ndarray]:
        """`run` for these steps. ``samples`` and ``kept`` have rows from the first of them on."""
        traces = [np.zeros((0, len(receivers.cells)), self.vdt2.dtype)]
        for part, is_first in self.calls(steps):
            rows = slice(part.start - steps.start, part.stop - steps.start)
            records = None if kept is None else kept[rows], None, None
            state, read = self.run(
                state, sources, samples[rows], receivers, is_halved=is_first, records=records
            )
            traces.append(read)
        return state, np.concatenate(traces)


def _with_ghosts(field: Any, older: Any) -> State:
    return _on_host(np.pad(np.asarray(field), _RADIUS)), _on_host(np.pad(np.asarray(older), _RADIUS))


def has_adjoint(scheme: Scheme, survey: Survey) -> bool:
    """A Robin wall's images are not symmetric, and a receiver that moves would need the field's slope."""
    is_symmetric = not any(edge.loss for pair in scheme.edges for edge in pair)
    is_plain = survey.density is None and not scheme.snapshot_every
    return (
        len(scheme.spacing) == 2
        and is_symmetric
        and is_plain
        and isinstance(survey.receivers.weights, np.ndarray)
    )


class Adjoint:
    """The gradient of a survey's shots, each on its own cores. ``forward`` gives what ``backward`` takes.

    The steps are cut into blocks, and those again if memory is short. A checkpoint is the state at a block's
    start, and an innermost block is computed again to keep a grid for each of its steps.
    """

    def __init__(self, scheme: Scheme, survey: Survey) -> None:
        self._scheme, self._survey = scheme, survey
        self._shots, velocity = len(survey.sources.cells), survey.velocity
        losses = [along(loss.astype(velocity.dtype), axis, 2) for axis, loss in enumerate(scheme.losses)]
        self._ahead, self._back = (Propagator(scheme, velocity, losses, flag) for flag in (False, True))
        # Over the cell's area, this factor is near 1 in any units.
        self._factor = self._ahead.damping * self._ahead.vdt2 / velocity.dtype.type(min(scheme.spacing) ** 2)
        self._plan_memory(math.prod(np.add(velocity.shape, 2 * _RADIUS).tolist()) * velocity.itemsize)

    def _plan_memory(self, grid_bytes: int) -> None:
        steps, room = max(self._scheme.steps, 1), memory_limit(host_device(), settings()) // grid_bytes
        least = math.inf
        for levels in range(2, _MOST_LEVELS + 1):
            # A checkpoint is two grids, so an innermost block has twice as many steps as there are blocks.
            blocks = max(math.ceil((steps / 2) ** (1 / levels)), 2)
            grids = 2 * blocks * levels + _WORKING_GRIDS
            if grids <= room:
                self._blocks, self._longest = blocks, 2 * blocks
                self._at_once = min(self._shots, cores(), room // grids)
                # Checkpoints that are not kept for the way back, as a worker's are not, are computed again.
                held = (self._shots - self._at_once) * 2 * blocks + self._at_once * grids
                self._keeps_checkpoints = held <= room and settings().cluster is None
                return
            least = min(least, grids)
        refuse_gradient("physics.wave", steps, least * grid_bytes)

    def _each_shot(self, method: Callable[..., Any], *arrays: np.ndarray) -> Iterator[Any]:
        """``method(self, shot, ...)`` with each shot's part of the arrays, on the cores or on a cluster."""
        calls = list(zip(range(self._shots), *arrays, strict=True))
        if (client := settings().cluster) is not None:
            own = cluster.shared(client, cluster.Literal(self))
            futures = [cluster.submit(client, method, own, *map(cluster.Literal, call)) for call in calls]
            while futures:
                yield activity.result_of(futures.pop(0))[0]
        elif self._at_once == 1:
            yield from (method(self, *call) for call in calls)
        else:
            with TaskGroup(self._at_once, share_cores=True) as group:
                tasks = [group.submit(method, self, *call) for call in calls]
                while tasks:
                    yield activity.result_of(tasks.pop(0))

    def _through_blocks(
        self, state: State, steps: slice, sources: Points, receivers: Points, keeps: bool = True
    ) -> tuple[list[tuple[slice, State]], State, np.ndarray]:
        """Each block with its checkpoint, the last state, and the traces."""
        count = steps.stop - steps.start
        checkpoints, traces = [], []
        for part in spans(count, max(-(-count // self._blocks), 1)):
            block = slice(steps.start + part.start, steps.start + part.stop)
            if keeps:
                checkpoints.append((block, (state[0].copy(), state[1].copy())))
            state, read = self._ahead.forward(state, block, sources, self._survey.samples[block], receivers)
            traces.append(read)
        return checkpoints, state, np.concatenate(traces)

    def _shot_forward(self, shot: int) -> tuple[Any, ...]:
        survey, steps = self._survey, slice(0, self._scheme.steps)
        start, (sources, receivers) = (
            _with_ghosts(survey.field, survey.older),
            map(self._ahead.flat, survey.shot(shot)),
        )
        checkpoints, state, traces = self._through_blocks(
            start, steps, sources, receivers, self._keeps_checkpoints
        )
        return checkpoints, state[0][_INSIDE][self._scheme.model], traces

    def forward(self) -> tuple[np.ndarray, np.ndarray]:
        """Each shot's last field and traces."""
        self._checkpoints, fields, traces = zip(*self._each_shot(Adjoint._shot_forward), strict=True)
        return np.array(fields), np.array(traces)

    def _replay(self, steps: slice, start: State, sources: Points, kept: np.ndarray) -> Iterator[slice]:
        """Yield these steps' innermost blocks, the last first, each once it has filled ``kept``."""
        state, nowhere = (start[0].copy(), start[1].copy()), Points(sources.cells[:0], sources.weights[:0])
        if steps.stop - steps.start <= len(kept):
            self._ahead.forward(state, steps, sources, self._survey.samples[steps], nowhere, kept)
            yield steps
            return
        checkpoints = self._through_blocks(state, steps, sources, nowhere)[0]
        while checkpoints:
            yield from self._replay(*checkpoints.pop(), sources, kept)

    def _shot_backward(self, shot: int, of_field: np.ndarray, of_traces: np.ndarray) -> tuple[Any, ...]:
        survey, factor = self._survey, np.pad(self._factor, _RADIUS)
        sources, receivers = map(self._ahead.flat, survey.shot(shot))
        emitters = Points(receivers.cells, receivers.weights * factor.flat[receivers.cells])
        corners = sources.cells.reshape(-1, 1)
        listeners = Points(corners, 1 / factor.flat[corners])
        state = np.zeros_like(factor), np.zeros_like(factor)
        state[0][_INSIDE][self._scheme.model] = of_field * self._factor[self._scheme.model]
        kept, gradient = (
            np.empty((self._longest, *self._factor.shape), factor.dtype),
            np.zeros_like(self._factor),
        )
        heard = np.zeros((self._scheme.steps, len(corners)), factor.dtype)
        whole = slice(0, self._scheme.steps), _with_ghosts(survey.field, survey.older)
        for steps, start in reversed(self._checkpoints[shot] or [whole]):
            for block in self._replay(steps, start, sources, kept):
                for part, is_first in reversed(list(self._back.calls(block))):
                    records = None, kept[part.start - block.start : part.stop - block.start], gradient
                    state, read = self._back.run(
                        state, emitters, of_traces[part][::-1], listeners, is_halved=is_first, records=records
                    )
                    heard[part] = read[::-1]
        heard = heard.reshape(len(heard), *sources.cells.shape)
        of_samples = np.einsum("npk,pk->np", heard, sources.weights)
        of_weights = np.einsum("npk,np->pk", heard, survey.samples)
        return state[0][_INSIDE], state[1][_INSIDE], gradient, of_samples, of_weights

    def backward(self, of_fields: np.ndarray, of_traces: np.ndarray) -> Survey:
        """The survey's cotangent, from those of what `forward` gave."""
        totals: list[Any] = [0] * 4
        of_weights = []
        for *parts, weights in self._each_shot(Adjoint._shot_backward, of_fields, of_traces):
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
            of_weights.append(weights)
        field, older, velocity = (total / self._factor for total in totals[:3])
        older *= 1 - 2 * self._ahead.damping
        sources, receivers = Points(None, np.array(of_weights)), Points(None, None)
        return Survey(field, older, velocity / self._survey.velocity, None, totals[3], sources, receivers)
