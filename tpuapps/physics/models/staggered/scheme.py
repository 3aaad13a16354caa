"""First-order wave systems on a staggered grid, for ``maxwell`` and ``elastic``: walls, layers and the rules.

Materials lie at the cells' centres, and walls half a cell outside the model. A field lies at the centres, or
half a cell further along some axes. Absorbing layers are Bérenger's: in them, each axis damps the part of a
field that its own derivative made.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.ops.operands import cast, loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.ghosts import along
from tpuapps.physics.models.acoustics.wave import wavelet_samples
from tpuapps.physics.models.materials import named_sides, stacked
from tpuapps.physics.stepping.evolve import run
from tpuapps.physics.stepping.points import Probe, Source, cells_at, interpolation
from tpuapps.physics.stepping.signals import Series
from tpuapps.runtime import format_bytes, host_memory

# The weights of the values half a cell, one and a half cells, ... ahead, by the order of accuracy.
DIFFERENCES = {2: (1.0,), 4: (9 / 8, -1 / 24), 6: (75 / 64, -25 / 384, 3 / 640)}
_SAFETY_FACTOR = 0.9
# What returns from behind a layer is down by exp(-loss). A steeper layer would reflect by itself.
_LOSS_PER_CELL, _MOST_LOSS = 1.6, 20.0
# A layer that damps across its axis reflects in proportion to its loss, so it gets less.
_MOST_CROSS_LOSS = 8.0
# A field's name, and the number of one of its parts.
Key = tuple[str, int]


class Term(NamedTuple):
    """``sign * coefficient * d(field)/d(axis)``."""

    coefficient: Any
    field: str
    axis: int
    sign: float = 1.0


@dataclass(frozen=True)
class Equation:
    """A field's rate of change is the sum of the ``terms``, less ``loss`` times itself.

    The field lies half a cell further along the axes in ``halves``. ``odd_at`` names the walls across which
    its image changes sign. A source of unit density adds ``response`` to its rate.
    """

    halves: tuple[int, ...]
    terms: Sequence[Term]
    odd_at: Callable[[int], str]
    response: Any = 0.0
    loss: Any = 0.0


class Record(NamedTuple):
    """The last fields by name, and what was recorded of the leading ones."""

    fields: dict[str, Any]
    traces: dict[str, Any]
    snapshots: dict[str, Any]
    times: np.ndarray
    snapshot_times: np.ndarray


def arithmetic_mean(first: Any, second: Any) -> Any:
    return (first + second) / 2


class StaggeredGrid:
    """The model's cells with the layers around them. A wall on the low side takes one more cell."""

    def __init__(
        self, name: str, model: Any, dx: Any, boundary: Any, walls: tuple[str, ...], width: Any, order: Any
    ) -> None:
        self.name, self.model_shape, self.ndim = name, tuple(model.shape), len(model.shape)
        self.dtype = checks.solver_dtype(model.dtype)
        self.spacing = checks.spacing_of(dx, self.ndim, name)
        if checks.whole_number(order, "order", name) not in DIFFERENCES:
            raise ValueError(f"{name}: order must be 2, 4 or 6, not {order}.")
        self.differences = DIFFERENCES[order]
        if min(self.model_shape) < order // 2:
            raise ValueError(
                f"{name}: it needs {order // 2} cells on each axis, but the shape is {model.shape}."
            )
        self.sides = named_sides(boundary, self.ndim, name, ("absorbing", *walls))
        width = checks.whole_number(width, "absorb_width", name, least=1)
        self.layers = [[width * (side == "absorbing") for side in pair] for pair in self.sides]
        self.periodic = [low == "periodic" for low, _ in self.sides]
        self.origin = [
            low or int(not ring) for (low, _), ring in zip(self.layers, self.periodic, strict=True)
        ]
        self.inside = tuple(map(slice, self.origin, np.add(self.origin, self.model_shape)))
        self.shape = tuple(span.stop + high for span, (_, high) in zip(self.inside, self.layers, strict=True))

    def material(self, values: Any, name: str) -> Any:
        values = checks.as_coefficient(values, name, self.model_shape, self.name)
        return values if isinstance(values, float) else cast(loaded(values), self.dtype)

    def spread(
        self, values: Any, halves: Sequence[int] = (), mean: Callable[..., Any] = arithmetic_mean
    ) -> Any:
        """A material continued into the layers, and averaged at the points between cells."""
        for axis, size in enumerate(np.shape(values)):
            if size > 1:
                take = core.gather if isinstance(values, core.Array) else np.take
                cells = np.arange(self.shape[axis] + 1) - self.origin[axis]
                values = take(values, cells % size if self.periodic[axis] else cells.clip(0, size - 1), axis)
                here, ahead = (values[(slice(None),) * axis + (cut,)] for cut in (np.s_[:-1], np.s_[1:]))
                values = mean(here, ahead) if axis in halves else here
        return values

    def time_steps(self, duration: Any, dt: Any, fastest: Any, usual: Any) -> tuple[int, float]:
        """How many steps to take, and their length. Without ``dt``, they suit the speed ``usual``."""
        reach = sum(map(abs, self.differences)) * math.sqrt(sum(length**-2 for length in self.spacing))
        duration = checks.positive_number(duration, "duration", self.name, or_zero=True)
        if dt is not None:
            dt = checks.positive_number(dt, "dt", self.name)
            steps = checks.steps_to_cover(duration, dt, self.name)[0]
        elif checks.is_traced(usual):
            raise ValueError(f"{self.name}: the material is being traced, so it sets no time step. Give dt.")
        else:
            steps, dt = checks.steps_to_cover(duration, _SAFETY_FACTOR / (usual * reach), self.name)
        checks.require_stable(dt, 1 / (fastest * reach), self.name)
        return steps, dt

    def _positions(self, axis: int, halves: Sequence[int]) -> np.ndarray:
        """Of a field's points along an axis, in cells from the model's low edge."""
        return np.arange(self.shape[axis]) - self.origin[axis] + (1.0 if axis in halves else 0.5)

    def _walls(self, axis: int) -> list[tuple[Any, int, int]]:
        """Each wall's kind, position and outward direction."""
        ends = zip(self.sides[axis], (0, self.model_shape[axis]), (-1, 1), strict=True)
        return [end for end in ends if end[0] not in ("absorbing", "periodic")]

    def share(self, equation: Equation, axis: int) -> np.ndarray:
        """How much of each point's cell lies within the walls. Zero too where the field must vanish."""
        at = self._positions(axis, equation.halves)
        share = np.ones(len(at))
        for kind, wall, outward in self._walls(axis):
            share[(at - wall) * outward > 0] = 0
            share[at == wall] = 0 if kind == equation.odd_at(axis) else 0.5
        return share

    def taps(self, target: Equation, source: Equation, axis: int) -> dict[int, np.ndarray]:
        """Each offset's weight in a derivative, for each point. A tap beyond a wall goes to its image."""
        at, reach = self._positions(axis, target.halves), len(self.differences)
        first = -reach + (axis in target.halves)
        taps = np.zeros((2 * reach, len(at)))
        rows = np.flatnonzero(self.share(target, axis))
        for tap, weight in enumerate([*np.negative(self.differences[::-1]), *self.differences]):
            read, weights = at[rows] + tap - reach + 0.5, np.full(len(rows), weight)
            for kind, wall, outward in self._walls(axis):
                is_beyond = (read - wall) * outward > 0
                read[is_beyond] = 2 * wall - read[is_beyond]
                weights[is_beyond] *= -1 if kind == source.odd_at(axis) else 1
            taps[np.rint(read - at[rows] + reach - 0.5).astype(int), rows] += weights
        return dict(enumerate(taps, first))

    def damping(self, axis: int, halves: Sequence[int], most: float) -> np.ndarray:
        """The loss per unit length, which grows with the cube of the depth into a layer."""
        at = self._positions(axis, halves)
        loss = np.zeros(len(at))
        for width, depth in zip(self.layers[axis], (-at, at - self.model_shape[axis]), strict=True):
            if width:
                loss += 2 * min(_LOSS_PER_CELL, most / width) * (depth.clip(0) / width) ** 3
        return loss / self.spacing[axis]

    def _points(self, cells: np.ndarray, equation: Equation) -> tuple[np.ndarray, np.ndarray]:
        at = cells + self.origin - np.isin(range(self.ndim), equation.halves) / 2
        return interpolation(at + np.multiply(self.periodic, self.shape), self.shape, self.periodic)

    def _initial(self, values: Any, equation: Equation) -> Any:
        """The model's values, with zeros in layers and metal. A point on a low wall is like the next."""
        values = self.spread(values) * (equation.response != 0)
        for axis, size in enumerate(self.model_shape):
            at = self._positions(axis, equation.halves)
            is_inside = (at >= 0) & (at <= size) & (self.share(equation, axis) > 0)
            values = values * along(is_inside.astype(self.dtype), axis, self.ndim)
        return cast(values, self.dtype)

    def solve(
        self,
        leading: Mapping[str, Equation],
        lagging: Mapping[str, Equation],
        *,
        steps: int,
        dt: float,
        speed: Any,
        cross_damping: float = 0.0,
        initial: Mapping[str, Any],
        sources: np.ndarray,
        strengths: Mapping[str, np.ndarray],
        wavelet: Any,
        has_own_step: bool,
        receivers: Any,
        snapshot_every: Any,
        strategy: str,
    ) -> Record:
        """Leapfrog. The ``lagging`` fields start at zero, and end half a step before the ``leading`` ones.

        ``speed`` is the typical one, for which the layers are made. They damp the parts made by other axes
        ``cross_damping`` times as much, without which guided waves that run backwards would grow in them.
        """
        equations, probed = {**leading, **lagging}, self.cells(receivers, "receivers")
        if snapshot_every is not None:
            snapshot_every = checks.whole_number(snapshot_every, "snapshot_every", self.name, least=1)
        points = math.prod(self.shape)
        kept = steps * (2 + len(sources) + len(probed) + points / (snapshot_every or math.inf)) + 4 * points
        if (nbytes := 6 * kept * self.dtype.itemsize) > host_memory():
            raise MemoryError(
                f"{self.name}: {steps:,} steps on shape {self.shape} need {format_bytes(nbytes)} of host "
                "memory. Check the units of dx and duration, or record less."
            )
        samples = wavelet_samples(wavelet, len(sources), steps + 1, dt, has_own_step, self.name)
        # The lagging fields' first step is from time zero, so it is half as long.
        pace = np.r_[0.5, np.ones(steps)][:steps, None]
        series = {**dict.fromkeys(lagging, samples[:-1] * pace)}
        series.update(dict.fromkeys(leading, arithmetic_mean(samples[:-1], samples[1:])))
        rules = _Rules(self, equations, list(leading), dt, speed, cross_damping)
        added = [
            Source(cells, series[name], *rules.place((name, 0)), weights * strength[:, None])
            for name, strength in strengths.items()
            if strength.any()
            for cells, weights in [self._source_points(sources, equations[name], dt)]
        ]
        probes = {name: self._points(probed, equation) for name, equation in leading.items()}
        start = {name: self._initial(initial.get(name, 0.0), equation) for name, equation in leading.items()}
        zeros = np.broadcast_to(self.dtype.type(0), self.shape)
        result = run(
            self.name,
            (stacked([zeros if n else start[name] for name, n in rules.first]), *[zeros] * len(rules.others)),
            [functools.partial(rules.step, names) for names in (tuple(lagging), tuple(leading))],
            steps,
            args=(Series(pace[:, 0]) if initial else 1.0, *rules.arrays),
            ndim=self.ndim,
            mode=["wrap" if ring else "constant" for ring in self.periodic],
            sources=added,
            probes=[
                Probe(probes[key[0]][0], *rules.place(key), probes[key[0]][1])
                for key in rules.first
                if len(probed)
            ],
            snapshot_every=snapshot_every,
            strategy=strategy,
        )

        def totals(parts: Sequence[Any]) -> dict[str, Any]:
            by_key = dict(zip([*rules.first, *rules.others], parts, strict=False))
            return {name: rules.total(name, by_key.__getitem__) for name in equations if (name, 0) in by_key}

        traces = totals(result.traces or [np.zeros((steps, 0), self.dtype)] * len(rules.first))
        for name, (cells, weights) in probes.items():
            first = (_at(start[name], cells) * weights.astype(self.dtype)).sum(axis=1)[None]
            traces[name] = (tnp if namespace(first, traces[name]) is core else np).concatenate(
                [first, traces[name]]
            )
        movie: Any = result.snapshots if snapshot_every else np.zeros((0, *result.u[0].shape), self.dtype)
        times = np.arange(steps + 1) * dt
        return Record(
            totals([field[self.inside] for field in (*result.u[0], *result.u[1:])]),
            traces,
            totals([movie[(slice(None), index, *self.inside)] for index in range(len(rules.first))]),
            times,
            times[snapshot_every::snapshot_every] if snapshot_every else times[:0],
        )

    def cells(self, positions: Any, name: str) -> np.ndarray:
        return cells_at(positions, name, self.model_shape, self.spacing, self.periodic, self.name)

    def _source_points(self, sources: np.ndarray, equation: Equation, dt: float) -> tuple[np.ndarray, Any]:
        cells, weights = self._points(sources, equation)
        share = math.prod(
            _at(self.share(equation, axis), cells[..., axis, None]) for axis in range(self.ndim)
        )
        weights = weights * dt / math.prod(self.spacing) / namespace(share).where(share > 0, share, np.inf)
        return cells, weights * _at(equation.response, cells) / (1 + dt / 2 * _at(equation.loss, cells))


def _at(values: Any, cells: np.ndarray) -> Any:
    if not np.ndim(values):
        return values
    values = core.asarray(values) if checks.is_traced(cells) else values
    return values[tuple(cells[..., axis] % size for axis, size in enumerate(values.shape))]


class _Change(NamedTuple):
    """A term in one step. Each factor is a number, or the index of one of the rules' arrays."""

    term: Term
    weights: dict[int, Any]
    factors: list[Any]
    decays: list[Any]


class _Rules:
    """The equations as update rules.

    The engine takes snapshots of its first field, so the leading fields' parts are that one's components.
    """

    def __init__(
        self,
        grid: StaggeredGrid,
        equations: Mapping[str, Equation],
        leading: list[str],
        dt: float,
        speed: Any,
        cross_damping: float,
    ) -> None:
        self.grid, self.leading, self.cross_damping = grid, leading, cross_damping
        self.arrays: list[Any] = []
        self._indices: dict[int, tuple[int, Any]] = {}
        self.changes: dict[str, list[_Change]] = {}
        self.losses: dict[str, Any] = {}
        self.parts: dict[str, int] = {}
        lossless: list[Key] = []
        for name, equation in equations.items():
            self.changes[name] = [
                self._change(equation, equations[t.field], t, dt, speed) for t in equation.terms
            ]
            damped = [n for n, term in enumerate(equation.terms) if any(grid.layers[term.axis])]
            self.parts[name] = len(equation.terms) if damped else 1
            if np.ndim(loss := equation.loss * (dt / 2)) or loss:
                # A layer matches a lossy medium only if it damps the parts that there would be without loss.
                self.losses[name] = self._kept((1 - loss) / (1 + loss)), self._kept(1 / (1 + loss))
                self.parts[name] = 1
                lossless += [(f"lossless {name}", n) for n in damped]
        keys = [(name, n) for name, count in self.parts.items() for n in range(count)]
        self.first = [key for key in keys if key[0] in leading]
        self.others = [key for key in keys if key[0] not in leading] + lossless

    def _change(self, target: Equation, source: Equation, term: Term, dt: float, speed: Any) -> _Change:
        grid, axis, most = self.grid, term.axis, _MOST_CROSS_LOSS if self.cross_damping else _MOST_LOSS
        damping = along(grid.damping(axis, target.halves, most) * (dt / 2), axis, grid.ndim)
        damping = damping * speed if damping.any() else 0.0
        scale = term.sign * dt / grid.spacing[axis] / (1 + damping)
        # A field that must vanish on a wall stays zero there, whatever the other axes say.
        for other in set(range(grid.ndim)) - {axis}:
            if not (share := grid.share(target, other)).all():
                scale = scale * along(share > 0, other, grid.ndim)
        taps = grid.taps(target, source, axis)
        weights = {offset: self._kept(along(tap, axis, grid.ndim)) for offset, tap in taps.items()}
        is_number = not np.ndim(term.coefficient)
        factors = (scale * term.coefficient, 1.0) if is_number else (scale, term.coefficient)
        decays = [(1 - damping) / (1 + damping)]
        for other in set(range(grid.ndim)) - {axis}:
            if (cross := self.cross_damping * dt * grid.damping(other, target.halves, most)).any():
                decays.append(1 / (1 + along(cross, other, grid.ndim) * speed))
        return _Change(term, weights, list(map(self._kept, factors)), list(map(self._kept, decays)))

    def _kept(self, values: Any) -> Any:
        is_thin = not checks.is_traced(values) and (not np.ndim(values) or values.size in values.shape)
        if is_thin and np.ptp(line := np.asarray(values, np.float64)) == 0:
            return float(line.flat[0])
        if id(values) not in self._indices:
            self._indices[id(values)] = len(self.arrays), values
            self.arrays.append(cast(values, self.grid.dtype))
        return self._indices[id(values)][0]

    def place(self, key: Key) -> tuple[int, int | None]:
        """The engine's field and component."""
        return (0, self.first.index(key)) if key in self.first else (1 + self.others.index(key), None)

    def total(self, name: str, read: Callable[[Key], Any]) -> Any:
        return functools.reduce(operator.add, (read((name, n)) for n in range(self.parts[name])))

    def step(self, names: tuple[str, ...], first: Any, *others: Any) -> tuple[Any, ...]:
        here = (0,) * self.grid.ndim
        pace, *arrays = others[len(self.others) :]
        grids = dict(zip([*self.first, *self.others], [*first, *others], strict=False))

        def times(values: Any, *factors: Any) -> Any:
            for factor in factors:
                if not (isinstance(factor, float) and factor == 1):
                    values = values * (arrays[factor][here] if isinstance(factor, int) else factor)
            return values

        def derivative(term: Term, weights: dict[int, Any]) -> Any:
            def value(distance: int) -> Any:
                offset = tuple(distance * (axis == term.axis) for axis in range(len(here)))
                return self.total(term.field, lambda key: grids[key][offset])

            taps = [(value(distance), weight) for distance, weight in weights.items()]
            if all(isinstance(weight, float) for _, weight in taps):
                pairs = zip(taps[len(taps) // 2 :], taps[len(taps) // 2 - 1 :: -1], strict=True)
                taps = [(ahead - behind, weight) for (ahead, weight), (behind, _) in pairs]
            return functools.reduce(operator.add, (times(*tap) for tap in taps))

        new = {}
        for name in names:
            keep, gain = self.losses.get(name, (1.0, 1.0))
            if not self.changes[name]:
                new[name, 0] = times(grids[name, 0][here], keep)
            for n, (term, weights, factors, decays) in enumerate(self.changes[name]):
                change = times(derivative(term, weights), *factors, 1.0 if name in self.leading else pace)
                if (lossless := (f"lossless {name}", n)) in grids:
                    new[lossless] = times(grids[lossless][here], *decays) + change
                    change, decays = new[lossless] - grids[lossless][here], []
                key = name, min(n, self.parts[name] - 1)
                new[key] = (new[key] if key in new else times(grids[key][here], *decays, keep)) + times(
                    change, gain
                )
        leading = [new[key] for key in self.first] if self.first[0] in new else None
        return leading, *map(new.get, self.others)
