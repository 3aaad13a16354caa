"""First-order wave systems on a staggered grid, for ``maxwell`` and ``elastic``: walls, layers and the rules.

Materials lie at the cells' centres, and walls half a cell outside the model. A field lies at the centres, or
half a cell further along some axes. Absorbing layers are Bérenger's: in them, each axis damps the part of a
field that its own derivative made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.ops.operands import cast, loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.ghosts import along
from tpuapps.physics.models.materials import named_sides, stacked
from tpuapps.physics.models.wave import wavelet_samples
from tpuapps.physics.stepping.evolve import run
from tpuapps.physics.stepping.points import Probe, Source, cells_at, interpolation
from tpuapps.physics.stepping.signals import Series
from tpuapps.runtime import format_bytes, host_memory

# The weights of the values half a cell, one and a half cells, ... ahead, by the order of accuracy.
DIFFERENCES = {2: (1.0,), 4: (9 / 8, -1 / 24), 6: (75 / 64, -25 / 384, 3 / 640)}
_SAFETY_FACTOR = 0.9
# What returns from behind a layer is down by exp(-loss). A steeper layer would reflect by itself.
_LOSS_PER_CELL, _MOST_LOSS = 1.6, 20.0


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

    def _walls(self, axis: int) -> list[tuple[str, int, int]]:
        """Each wall's kind, position and outward direction."""
        ends = zip(self.sides[axis], (0, self.model_shape[axis]), (-1, 1), strict=True)
        return [end for end in ends if end[0] not in ("absorbing", "periodic")]

    def _share(self, equation: Equation, axis: int) -> np.ndarray:
        """How much of each point's cell lies within the walls. Zero too where the field must vanish."""
        at = self._positions(axis, equation.halves)
        share = np.ones(len(at))
        for kind, wall, outward in self._walls(axis):
            share[(at - wall) * outward > 0] = 0
            share[at == wall] = 0 if kind == equation.odd_at(axis) else 0.5
        return share

    def _taps(self, target: Equation, source: Equation, axis: int) -> dict[int, np.ndarray]:
        """Each offset's weight in a derivative, for each point. A tap beyond a wall goes to its image."""
        at, reach = self._positions(axis, target.halves), len(self.differences)
        first = -reach + (axis in target.halves)
        taps = np.zeros((2 * reach, len(at)))
        rows = np.flatnonzero(self._share(target, axis))
        for tap, weight in enumerate([*np.negative(self.differences[::-1]), *self.differences]):
            read, weights = at[rows] + tap - reach + 0.5, np.full(len(rows), weight)
            for kind, wall, outward in self._walls(axis):
                is_beyond = (read - wall) * outward > 0
                read[is_beyond] = 2 * wall - read[is_beyond]
                weights[is_beyond] *= -1 if kind == source.odd_at(axis) else 1
            taps[np.rint(read - at[rows] + reach - 0.5).astype(int), rows] += weights
        return dict(enumerate(taps, first))

    def _damping(self, axis: int, halves: Sequence[int]) -> np.ndarray:
        """The loss per unit length, which grows with the cube of the depth into a layer."""
        at = self._positions(axis, halves)
        loss = np.zeros(len(at))
        for width, depth in zip(self.layers[axis], (-at, at - self.model_shape[axis]), strict=True):
            if width:
                loss += 2 * min(_LOSS_PER_CELL, _MOST_LOSS / width) * (depth.clip(0) / width) ** 3
        return loss / self.spacing[axis]

    def _points(self, cells: np.ndarray, equation: Equation) -> tuple[np.ndarray, np.ndarray]:
        at = cells + self.origin - np.isin(range(self.ndim), equation.halves) / 2
        return interpolation(at + np.multiply(self.periodic, self.shape), self.shape)

    def _initial(self, values: Any, equation: Equation) -> Any:
        """The model's values, with zeros in layers and metal. A point on a low wall is like the next."""
        values = self.spread(values) * (equation.response != 0)
        for axis, size in enumerate(self.model_shape):
            at = self._positions(axis, equation.halves)
            is_inside = (at >= 0) & (at <= size) & (self._share(equation, axis) > 0)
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

        ``speed`` is the typical one, for which the layers are made.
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
        rules = _Rules(self, equations, list(leading), dt, speed)
        added = [
            Source(cells, series[name], weights=weights * strength[:, None], **rules.place(name))
            for name, strength in strengths.items()
            if strength.any()
            for cells, weights in [self._source_points(sources, equations[name], dt)]
        ]
        probes = {name: self._points(probed, equation) for name, equation in leading.items()}
        start = {name: self._initial(initial.get(name, 0.0), equation) for name, equation in leading.items()}
        zeros = np.broadcast_to(self.dtype.type(0), self.shape)
        result = run(
            self.name,
            (stacked(list(start.values())), *[zeros] * len(rules.others)),
            [functools.partial(rules.step, names) for names in (tuple(lagging), tuple(leading))],
            steps,
            args=(Series(pace[:, 0]) if initial else 1.0, *rules.arrays),
            ndim=self.ndim,
            mode=["wrap" if ring else "constant" for ring in self.periodic],
            sources=added,
            probes=[
                Probe(cells, weights=weights, **rules.place(name))
                for name, (cells, weights) in probes.items()
                if len(probed)
            ],
            snapshot_every=snapshot_every,
            strategy=strategy,
        )
        traces = {}
        for index, (name, (cells, weights)) in enumerate(probes.items()):
            rows = result.traces[index] if len(probed) else np.zeros((steps, 0), self.dtype)
            first = (_at(start[name], cells) * weights.astype(self.dtype)).sum(axis=1)[None]
            traces[name] = (core.concat if namespace(first, rows) is core else np.concatenate)(
                [first, rows], 0
            )
        fields = zip([*leading, *rules.others], [*result.u[0], *result.u[1:]], strict=True)
        movie = result.snapshots if snapshot_every else np.zeros((0, len(leading), *self.shape), self.dtype)
        times = np.arange(steps + 1) * dt
        return Record(
            {name: field[self.inside] for name, field in fields},
            traces,
            {name: movie[(slice(None), index, *self.inside)] for index, name in enumerate(leading)},
            times,
            times[snapshot_every::snapshot_every] if snapshot_every else times[:0],
        )

    def cells(self, positions: Any, name: str) -> np.ndarray:
        return cells_at(positions, name, self.model_shape, self.spacing, self.periodic, self.name)

    def _source_points(self, sources: np.ndarray, equation: Equation, dt: float) -> tuple[np.ndarray, Any]:
        cells, weights = self._points(sources, equation)
        share = math.prod(
            _at(self._share(equation, axis), cells[..., axis, None]) for axis in range(self.ndim)
        )
        weights = weights * dt / math.prod(self.spacing) / namespace(share).where(share > 0, share, np.inf)
        return cells, weights * _at(equation.response, cells) / (1 + dt / 2 * _at(equation.loss, cells))


def _at(values: Any, cells: np.ndarray) -> Any:
    if not np.ndim(values):
        return values
    values = core.asarray(values) if checks.is_traced(cells) else values
    return values[tuple(cells[..., axis] % size for axis, size in enumerate(values.shape))]


class _Rules:
    """The equations as update rules. Each coefficient is a number, or the index of one of ``arrays``."""

    def __init__(
        self,
        grid: StaggeredGrid,
        equations: Mapping[str, Equation],
        leading: list[str],
        dt: float,
        speed: Any,
    ) -> None:
        self.grid, self.leading = grid, leading
        self.arrays: list[Any] = []
        self._indices: dict[int, tuple[int, Any]] = {}
        self.others = [name for name in equations if name not in leading]
        self.parts: dict[str, list[Any]] = {}
        self.losses: dict[str, Any] = {}
        for name, equation in equations.items():
            loss = equation.loss * (dt / 2)
            self.losses[name] = self._kept((1 - loss) / (1 + loss)), self._kept(1 / (1 + loss))
            self.parts[name] = []
            for term in equation.terms:
                axis = term.axis
                damping = along(grid._damping(axis, equation.halves) * (dt / 2), axis, grid.ndim)
                damping = damping * speed if damping.any() else 0.0
                scale = term.sign * dt / grid.spacing[axis] / (1 + damping)
                # A field that must vanish on a wall stays zero there, whatever the other axes say.
                for other in set(range(grid.ndim)) - {axis}:
                    if not (share := grid._share(equation, other)).all():
                        scale = scale * along(share > 0, other, grid.ndim)
                taps = grid._taps(equation, equations[term.field], axis)
                weights = {offset: self._kept(along(tap, axis, grid.ndim)) for offset, tap in taps.items()}
                factors = (
                    self._kept(scale),
                    self._kept(term.coefficient),
                    self._kept((1 - damping) / (1 + damping)),
                )
                self.parts[name].append((term, weights, *factors))
            if any(any(grid.layers[term.axis]) for term in equation.terms):
                self.others += [f"part of {name}"] * (len(equation.terms) > 1)
                # A layer matches a lossy medium only if it damps the field that there would be without loss.
                self.others += [f"lossless {name}"] * bool(np.ndim(loss) or loss)

    def _kept(self, values: Any) -> Any:
        is_thin = not checks.is_traced(values) and (not np.ndim(values) or values.size in values.shape)
        if is_thin and np.ptp(line := np.asarray(values, np.float64)) == 0:
            return float(line.flat[0])
        if id(values) not in self._indices:
            self._indices[id(values)] = len(self.arrays), values
            self.arrays.append(cast(values, self.grid.dtype))
        return self._indices[id(values)][0]

    def place(self, name: str) -> dict[str, Any]:
        """Where the engine has a field."""
        if name in self.leading:
            return {"field": 0, "component": self.leading.index(name)}
        return {"field": 1 + self.others.index(name)}

    def step(self, names: tuple[str, ...], first: Any, *others: Any) -> tuple[Any, ...]:
        here = (0,) * self.grid.ndim
        pace, *arrays = others[len(self.others) :]
        fields = dict(zip([*self.leading, *self.others], [*first, *others], strict=False))

        def times(values: Any, *factors: Any) -> Any:
            for factor in factors:
                if not (isinstance(factor, float) and factor == 1):
                    values = values * (arrays[factor][here] if isinstance(factor, int) else factor)
            return values

        def derivative(term: Term, weights: dict[int, Any]) -> Any:
            steps = np.eye(self.grid.ndim, dtype=int)[term.axis]
            taps = [(fields[term.field][tuple(offset * steps)], weight) for offset, weight in weights.items()]
            if all(isinstance(weight, float) for _, weight in taps):
                pairs = zip(taps[len(taps) // 2 :], taps[len(taps) // 2 - 1 :: -1], strict=True)
                taps = [(ahead - behind, weight) for (ahead, weight), (behind, _) in pairs]
            return functools.reduce(core.add, (times(*tap) for tap in taps))

        new = {}
        for name in names:
            changes = [
                times(derivative(term, weights), scale, coefficient, 1.0 if name in self.leading else pace)
                for term, weights, scale, coefficient, _ in self.parts[name]
            ]
            decays = [part[-1] for part in self.parts[name]]
            lossless, split = f"lossless {name}", f"part of {name}"
            rest = old = fields[lossless if lossless in fields else name][here]
            if split in fields:
                rest = old - fields[split][here]
                changes[1] = new[split] = times(fields[split][here], decays[1]) + changes[1]
            keep, gain = self.losses[name]
            if lossless in fields:
                new[lossless] = sum(changes, times(rest, *decays[:1]))
                new[name] = times(fields[name][here], keep) + times(new[lossless] - old, gain)
            else:
                new[name] = sum((times(change, gain) for change in changes), times(rest, *decays[:1], keep))
        leading = [new[name] for name in self.leading] if self.leading[0] in new else None
        return leading, *map(new.get, self.others)
