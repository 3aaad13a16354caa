"""When a rule gets the fused kernel, what that costs, and the sample that it is tried on."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.correlation import refuse_int8
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.ensembles import Ensemble, Together
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.fused.code import code_of, with_rows
from tpuapps.physics.stepping.fused.layout import DEPTHS, Layout, layout_of, work_of
from tpuapps.physics.stepping.fused.passes import RING, Emitter, Receiver, fused_steps
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.shifts import SIGNAL_ROWS, RuleStepper, invariant_arrays
from tpuapps.physics.stepping.signals import Series
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.runtime import Budget, Piece, Residents, Target, UnsupportedError, Work, settings
from tpuapps.runtime.fused import FusedStrategy, language_of
from tpuapps.runtime.tiling.windows import Window

_FEWEST_UPDATES = 1 << 26
_MOST_CELLS = 1 << 30  # of a padded grid, whose two sides are indexed with 32 bits
_MOST_PATCHES = 1 << 14  # that a TPU lists in its scalar memory
_SAMPLE = "sample"


def _edges(problem: Evolution) -> tuple[Edges, ...]:
    return tuple(with_rows(sides, RING) for sides in problem.edges)


def _layout(problem: Evolution, shape: tuple[int, ...], target: Target) -> Layout:
    # The depth follows from the whole run, so that all rounds share a program.
    stops = problem.snapshot_every, problem.tolerance is not None and problem.check_every, DEPTHS[-1]
    steps = max(min(problem.steps + problem.past.done, *filter(None, stops)), 1)
    code, edges = code_of(problem, language_of(target)), _edges(problem)[: len(problem.fields)]
    return layout_of(code, with_rows(shape, 1), edges, steps, target, _is_sample(problem))


def _is_sample(problem: Evolution) -> bool:
    return problem.details is _SAMPLE


def _patches(problem: Evolution, layout: Layout) -> int:
    """About how many the sources and probes have."""
    ndim = len(problem.shape)
    groups = [points for _, points, _ in problem.sources] + [points for _, points in problem.probes]
    blocks = (points.cells.reshape(-1, ndim) // layout.patch[-ndim:] for points in groups)
    return sum(len(np.unique(np.ravel_multi_index(tuple(one.T), problem.shape, "clip"))) for one in blocks)


def _held_bytes(problem: Evolution, shape: tuple[int, ...], target: Target) -> int:
    layout, code = _layout(problem, shape, target), code_of(problem, language_of(target))
    cells = (2 * code.fields + len(problem.coefficients)) * math.prod(shape)
    cells += (2 * code.fields + len(code.grids)) * layout.total("padded")
    cells += 2 * _patches(problem, layout) * math.prod(layout.patch) * layout.depth
    if language_of(target) != "mosaic":
        cells += layout.blocks * code.buffers * layout.total("buffer")
    return cells * problem.dtype.itemsize


class Fused(FusedStrategy[Evolution, Solution], RuleStepper):
    """A window of all the arrays stays on the chip for several steps, within a halo as deep."""

    plain = "shift"
    kernel = staticmethod(fused_steps)

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        if core.dispatch.current_trace() is not None:  # even if forced, as the host lays out the points
            raise UnsupportedError("a traced function gets the plain program")
        language = language_of(target)
        code, layout = code_of(problem, language), _layout(problem, problem.shape, target)
        rings = {tuple(pair[0].mode == "wrap" for pair in sides) for sides in problem.edges}
        if len(rings) > 1 and any(grid.coefficient is not None for grid in code.grids):
            raise UnsupportedError("it needs all arrays to be periodic along the same axes")
        if layout.total("padded") >= _MOST_CELLS:
            raise UnsupportedError("its kernel indexes a grid with 32 bits")
        patches = _patches(problem, layout) if language == "mosaic" else 0
        if patches > _MOST_PATCHES:
            raise UnsupportedError("its kernel cannot list so many sources and probes")
        step, traffic = work_of(code, layout, language)
        stops = problem.snapshot_every, problem.tolerance is not None and problem.check_every / 2
        rounds = math.ceil(
            problem.steps / min(self.longest_round(problem), *filter(None, (*stops, math.inf)))
        )
        padding = Work(bytes_moved=problem.points * self.point_bytes(problem))
        return (
            Work(transferred=problem.points * invariant_arrays(problem) * problem.dtype.itemsize)
            + problem.steps * (step + Work(loop_trips=patches / 20))
            + max(-(-problem.steps // layout.depth), rounds) * traffic
            + rounds * padding
        )

    def is_worthwhile(self, problem: Evolution) -> bool:
        # The plain program is sharded over several devices, and a kernel would use only one.
        is_spread = settings().device == "all" or isinstance(settings().device, tuple)
        return not is_spread and problem.points * problem.steps >= _FEWEST_UPDATES

    def schedule(self, problem: Evolution, budget: Budget) -> tuple[list[Window], int]:
        share = budget
        while True:  # The padding is known only once the windows are.
            windows, count = super().schedule(problem, share)
            nbytes = _held_bytes(problem, windows[0].shape, budget.target)
            if nbytes <= budget.nbytes or 64 * share.nbytes < budget.nbytes:
                budget.require(nbytes)
                return windows, count
            share = dataclasses.replace(share, nbytes=share.nbytes * 3 // 4)

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        layout = _layout(problem, window.shape, budget.target)
        sources, probes, (series, samples) = problem.signals(SIGNAL_ROWS + layout.depth, window)
        inputs = [
            np.int32(count),
            [Emitter.of(*pair, layout) for pair in zip(sources, samples, strict=True)],
            [Receiver.of(points, layout) for points in probes],
            series,
            problem.rule.numbers,
            *self.tiles(problem, window),
        ]
        code = code_of(problem, language_of(budget.target))
        options = {"step": problem.step, "code": code, "layout": layout, "edges": _edges(problem)}
        nbytes = _held_bytes(problem, window.shape, budget.target)
        return Piece(inputs, options, nbytes, iterations=-(-count // layout.depth))

    def variant(self, problem: Evolution) -> str:
        modes = [edge.mode for sides in problem.edges for pair in sides for edge in pair]
        thin = [[size == 1 for size in array.shape] for array in problem.arrays]
        return hashlib.sha256(repr((problem.step, problem.dtypes, modes, thin)).encode()).hexdigest()[:32]

    def sample(self, problem: Evolution, target: Target) -> Evolution:
        """The rule on values from a corner of its arrays, for two passes and a half."""
        random, ndim = np.random.default_rng(0), len(problem.shape)
        problem = dataclasses.replace(problem, steps=5, past=Solution(()), details=_SAMPLE, first_step=0)
        problem = dataclasses.replace(
            problem, snapshot_every=None, tolerance=None, final_fields=None, out=None
        )
        strides = _layout(problem, (1 << 12,) * ndim, target).each("stride")[-ndim:]
        shape = tuple(
            2 * stride + 5 if size > 1 else 1 for stride, size in zip(strides, problem.shape, strict=True)
        )

        def drawn(array: Any, dtype: np.dtype) -> np.ndarray:
            corner = np.asarray(array[tuple(map(slice, shape))]).astype(dtype).reshape(-1)
            return random.choice(
                corner, [1 if n == 1 else m for n, m in zip(array.shape, shape, strict=True)]
            )

        def stirred(field: np.ndarray) -> np.ndarray:
            """Some bands keep their values, which may be the states of an automaton."""
            field = np.nan_to_num(field, posinf=0, neginf=0)
            noise = random.random(shape) * (np.arange(shape[-1]) % 24 < 12) * (np.abs(field).max() or 1)
            return field + (noise / 8).astype(field.dtype)

        def scattered() -> Points:
            return Points(random.integers(0, shape, (9, 2, ndim), np.int32), random.random((9, 2)))

        arrays = list(map(drawn, problem.arrays, problem.dtypes))
        fields = tuple(map(stirred, arrays[: len(problem.fields)]))
        return dataclasses.replace(
            problem,
            fields=fields,
            coefficients=tuple(arrays[len(fields) :]),
            sources=tuple(
                (field, scattered(), Series(random.random((5, 9)) * np.abs(fields[field]).max() / 8))
                for field, _, _ in problem.sources
            ),
            probes=tuple((field, scattered()) for field, _ in problem.probes),
            on_device=False,
            residents=Residents(),
        )

    def agrees(self, found: Solution, expected: Solution) -> bool:
        """To rounding, since compilers differ in which products and sums they join."""

        def is_close(one: Any, other: np.ndarray) -> bool:
            largest = np.abs(other[np.isfinite(other)]).max(initial=0)
            return np.allclose(one, other, 0, 512 * np.finfo(other.dtype).eps * largest, equal_nan=True)

        wanted = map(np.asarray, (*expected.fields, *expected.series))
        return all(map(is_close, (*found.fields, *found.series), wanted))


class FusedTogether(FusedStrategy[Ensemble, Ensemble], Together):
    member: Fused = Fused()
    plain = Fused.plain
    kernel = staticmethod(fused_steps)

    def is_worthwhile(self, problem: Ensemble) -> bool:
        return sum(run.points * run.steps for _, run in problem.waiting) >= _FEWEST_UPDATES

    def variant(self, problem: Ensemble) -> str:
        return self.member.variant(problem.waiting[0][1])

    def sample(self, problem: Ensemble, target: Target) -> Ensemble:
        return Ensemble.of([self.member.sample(problem.waiting[0][1], target)])

    def agrees(self, found: Ensemble, expected: Ensemble) -> bool:
        return all(map(self.member.agrees, found.solutions, expected.solutions))
