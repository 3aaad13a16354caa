"""The Ising model, by checkerboard Monte Carlo."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core, random
from tpuapps.core import Array
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.edges import parse_mode
from tpuapps.physics.grid.ghosts import along, even_widths, ghost_tables, neighbour_offsets, pad, shifted
from tpuapps.physics.stepping.stepper import InitialValueProblem, Solution, TimeStepper
from tpuapps.runtime import Budget, Operation, Piece, Target, UnsupportedError, Work, explainable, like_inputs
from tpuapps.runtime.tiling.windows import Window

_NAME = "physics.ising"
_MOST_SWEEPS_A_ROUND = 1024
_LIMIT = 2**32  # a site's and a sweep's numbers make up the counter of its random number
_LONGEST_BAND = 1 << 13


@dataclass(frozen=True, eq=False)
class IsingResult:
    """The final ``spins``, and the mean spin and the energy per spin after each sweep.

    ``snapshots`` holds the spins after every ``snapshot_every`` sweeps.

    >>> ising((4, 4), temperature=2, sweeps=6, seed=0, snapshot_every=3).snapshots.shape
    (2, 4, 4)
    """

    spins: Any
    magnetization: np.ndarray
    energy: np.ndarray
    snapshots: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Lattice(InitialValueProblem):
    temperature: float
    seed: int


def _thresholds(temperature: float, ndim: int) -> np.ndarray:
    """The largest 31-bit number that flips a spin, by its product with its neighbours' sum, rising."""
    cost = 2.0 * np.arange(-2 * ndim, 2 * ndim + 1, 2)
    with np.errstate(over="ignore"):
        odds = np.exp(-cost / max(temperature, 1e-300))
    # On a chain, Metropolis' certain flips would march every domain wall in step for ever; Glauber's do not.
    chance = np.minimum(odds, 1) if ndim > 1 else 1 - 1 / (1 + odds)
    return (np.rint(chance * 2**31) - 1).astype(np.int32)


def _sum_by_slices(spins: Array, ghosts: Any) -> Array:
    widths = even_widths([1] * spins.ndim)
    padded = pad(spins, ghosts, widths, corners=False)
    offsets = [offset for axis in range(spins.ndim) for offset in neighbour_offsets(axis, spins.ndim)]
    first, *others = (shifted(padded, widths, offset) for offset in offsets)
    return sum(others, first)


def _sum_by_products(spins: Array, ghosts: Any) -> Array:
    """``K σ + σ K``, where K has ones beside its diagonal, and in its corners."""
    total = core.zeros(spins.shape, np.int32)
    for axis, size in enumerate(spins.shape):
        gap = (core.iota(size)[:, None] - core.iota(size)) % size
        ring = (gap == 1).astype(np.int8) + (gap == size - 1).astype(np.int8)
        total = total + core.moveaxis(core.dot(spins, ring, (axis, 0), dtype=np.int32), -1, axis)
    return total.astype(np.int8)


def _kernel(
    count: Array,
    first_sweep: Array,
    key: Array,
    thresholds: Array,
    ghosts: Any,
    axes: Sequence[tuple[Array, Array, Array]],
    spins: Array,
    *,
    neighbour_sum: Any,
) -> Any:
    """``axes`` has each cell's part of the site's number, its parity and whether it counts, by axis."""
    site, parity, counted = (
        [along(vector, axis, spins.ndim) for axis, vector in enumerate(vectors)]
        for vectors in zip(*axes, strict=True)
    )
    is_black = sum(parity[1:], parity[0]) % 2 == 1
    counts = math.prod(counted[1:], start=counted[0])
    total_dtype = np.int32 if spins.size < 2**28 else np.int64

    def sweep(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spins, series = state
        # Counting by site gives the same numbers however the lattice is cut into windows.
        word, _ = random.threefry(key, first_sweep + index.astype(np.uint32), sum(site[1:], site[0]))
        draw = (word >> 1).astype(np.int32)
        # The most that a spin may agree with its neighbours, and still flip.
        passed = [(draw <= threshold).astype(np.int8) for threshold in thresholds]
        tolerated = 2 * sum(passed[1:], passed[0]) - 2 * spins.ndim - 2
        for colour in (~is_black, is_black):
            neighbours = neighbour_sum(spins, ghosts)
            spins = core.where(colour & (spins * neighbours <= tolerated), -spins, spins)
        # Each bond has one black end.
        bonds = core.where(is_black, spins * neighbours, 0)
        totals = [core.sum(values * counts, dtype=total_dtype) for values in (spins, -bonds)]
        return spins, core.dynamic_update_slice(series, core.stack(totals)[None], (index, 0))

    spins, series = core.fori_loop(
        0, count, sweep, (spins, core.zeros((_MOST_SWEEPS_A_ROUND, 2), total_dtype))
    )
    return (spins,), series.astype(np.int64)


ISING: Operation[Lattice, Solution] = Operation(_NAME, example=lambda: _encode((8, 6), 2.5, 3, 0, None))


@ISING.register
class Shift(TimeStepper[Lattice]):
    name = "shift"
    kernel = staticmethod(_kernel)
    neighbour_sum = staticmethod(_sum_by_slices)
    most_steps = _MOST_SWEEPS_A_ROUND

    def point_bytes(self, problem: Lattice) -> float:
        return 24

    def work(self, problem: Lattice, target: Target) -> Work:
        # Most of a sweep is drawing random numbers.
        return problem.steps * (
            Work(elementwise=200, shifted=4 * len(problem.shape)) * problem.points + Work(loop_trips=4)
        )

    def loop_steps(self, problem: Lattice) -> float:
        return 20 * problem.steps

    def piece_for(self, problem: Lattice, window: Window, count: int, budget: Budget) -> Piece:
        ndim = len(problem.shape)
        axes = []
        for axis, size in enumerate(problem.shape):
            cells = np.arange(window.shape[axis]) + window.starts[axis]
            counted = (cells >= window.region[axis].start) & (cells < window.region[axis].stop)
            site = cells % size * math.prod(problem.shape[axis + 1 :])
            axes.append((site.astype(np.uint32), (cells % 2).astype(np.int8), counted.astype(np.int8)))
        inputs = [
            np.int32(count),
            np.uint32(problem.past.done),
            np.array(divmod(problem.seed, 2**32), np.uint32),
            _thresholds(problem.temperature, ndim),
            ghost_tables(parse_mode("wrap", 0, ndim, _NAME), window.shape, even_widths([1] * ndim), np.int8),
            axes,
            window.tile(problem.fields[0], np.int8),
        ]
        return Piece(inputs, {"neighbour_sum": self.neighbour_sum}, iterations=count)


@ISING.register
class Matmul(Shift):
    """The neighbours' sums are int8 products with a banded matrix along each axis."""

    name = "matmul"
    neighbour_sum = staticmethod(_sum_by_products)

    def point_bytes(self, problem: Lattice) -> float:
        return 32 + 8 * max(problem.shape) ** 2 / problem.points

    def work(self, problem: Lattice, target: Target) -> Work:
        if max(problem.shape) > _LONGEST_BAND:
            raise UnsupportedError(f"the band matrix takes sides of up to {_LONGEST_BAND}")
        site = Work(elementwise=200, products=2 * sum(problem.shape), dtype="int8")
        return problem.steps * (site * problem.points + Work(loop_trips=4))


@explainable
def ising(
    shape: Sequence[int],
    *,
    temperature: float,
    sweeps: int,
    seed: int,
    spins: Any = None,
    snapshot_every: int | None = None,
    strategy: str = "auto",
) -> IsingResult:
    """Sample the periodic Ising ferromagnet, with coupling and Boltzmann's constant 1, by Metropolis sweeps.

    Every side in ``shape`` must be even. ``spins`` is the start: an array of ±1, ``"random"``, or all up. One
    ``seed`` gives the same run on every backend, device and strategy.

    >>> run = ising((8, 8), temperature=0.1, sweeps=2, seed=0)
    >>> run.magnetization, run.energy
    (array([1., 1.]), array([-2., -2.]))
    """
    is_input = (checks.is_traced(x) and not isinstance(x, core.numbers.Number) for x in (temperature, spins))
    if core.is_differentiating() and any(is_input):
        raise UnsupportedError(
            f"{_NAME} has no derivative: a spin flips or it does not. Run it outside the gradient, and "
            "estimate a derivative by the temperature from the energy's fluctuations."
        )
    problem = _encode(shape, temperature, sweeps, seed, spins)
    if snapshot_every is not None:
        every = checks.whole_number(snapshot_every, "snapshot_every", _NAME, least=1)
        problem = dataclasses.replace(problem, snapshot_every=every)
    result = ISING.run(problem, strategy)
    magnetization, energy = np.ascontiguousarray(result.series[0].T) / problem.points
    snapshots = np.array(result.snapshots, np.int8).reshape(-1, *problem.shape)
    return IsingResult(like_inputs(np.array(result.fields[0]), spins), magnetization, energy, snapshots)


def _encode(shape: Any, temperature: Any, sweeps: Any, seed: Any, spins: Any) -> Lattice:
    sides = tuple(
        checks.whole_number(side, "each side", _NAME, least=2)
        for side in (shape if np.ndim(shape) else [shape])
    )
    if not 1 <= len(sides) <= 3 or any(side % 2 for side in sides):
        raise ValueError(
            f"{_NAME}: a periodic checkerboard needs 1 to 3 even sides, but the shape is {sides}."
        )
    sweeps = checks.whole_number(sweeps, "sweeps", _NAME)
    if math.prod(sides) > _LIMIT or sweeps >= _LIMIT:
        raise ValueError(
            f"{_NAME}: {math.prod(sides):,} sites and {sweeps:,} sweeps pass the limit of 2**32 for each."
        )
    seed = checks.whole_number(seed, "seed", _NAME)
    if spins is None:
        start = np.ones(sides, np.int8)
    elif isinstance(spins, str) and spins == "random":
        # A bit generator's raw stream, unlike its distributions, is the same in every version of NumPy.
        words = np.random.PCG64(seed).random_raw(-(-math.prod(sides) // 64)).astype("<u8")
        start = (
            2 * np.unpackbits(words.view(np.uint8), count=math.prod(sides)).view(np.int8).reshape(sides) - 1
        )
    else:
        start = np.asarray(spins)
        if start.shape != sides or start.dtype.kind not in "iuf" or not (np.abs(start) == 1).all():
            raise ValueError(
                f'{_NAME}: spins must be "random", or an array of shape {sides} that holds only 1 and -1.'
            )
    return Lattice(
        fields=(start.astype(np.int8),),
        dtype=np.dtype(np.int8),
        steps=sweeps,
        radius=(2,) * len(sides),
        periodic=(True,) * len(sides),
        temperature=checks.positive_number(temperature, "temperature", _NAME, or_zero=True),
        seed=seed,
    )
