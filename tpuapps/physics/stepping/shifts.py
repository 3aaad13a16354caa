"""The strategies that take one step of a rule at a time, by arithmetic on shifted slices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, tree
from tpuapps.physics.grid.correlation import CPU_WINDOW_BYTES, ndimage_work, refuse_int8, shift_work
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.ghosts import Widths, even_widths, ghost_tables, pad, shifted
from tpuapps.physics.stepping.evolution import Evolution, Signals, Step
from tpuapps.physics.stepping.points import inject, sample
from tpuapps.physics.stepping.rules import Program
from tpuapps.physics.stepping.stepper import Solution, TimeStepper, in_pairs
from tpuapps.runtime import Budget, HostStrategy, Piece, Target, UnsupportedError, Work
from tpuapps.runtime.strategy import Pipelined
from tpuapps.runtime.tiling.windows import Window, bucket_shape, cut, held_bytes

# From a state and one row of the signals, to the next state and the probes' readings.
Advance = Callable[[Any, Any], tuple[Any, Any]]
# The most steps in a round that has a row of samples or readings for each.
SIGNAL_ROWS = 256
_BRIEF_STEPS = 8


def tap_widths(program: Program, array: int, ndim: int) -> Widths:
    return even_widths(program.radius(array, ndim))


def with_ghosts(values: Array, array: int, ghosts: Sequence[Any], program: Program) -> Array:
    widths = tap_widths(program, array, values.ndim)
    return pad(values, ghosts[array], widths, corners=program.reads_corners(array))


def reader(
    tap: Callable[..., Array | None], numbers: Any, series: Sequence[Array] | None = None
) -> Callable[..., Any]:
    """What gives a program its inputs. Without ``series`` they are unknown, as is a tap that gives None."""

    def read(name: str, **at: Any) -> Any:
        if name == "series":
            return None if series is None else series[at["index"]]
        return tap(**at) if name == "tap" else numbers[at["dtype"]][at["index"]]

    return read


def _tap(padded: Mapping[int, Array], program: Program, array: int, offset: Sequence[int]) -> Array | None:
    return (
        shifted(padded[array], tap_widths(program, array, len(offset)), offset) if array in padded else None
    )


def invariants(arrays: Sequence[Array], ghosts: Sequence[Any], numbers: Any, program: Program) -> list[Any]:
    """The values of the instructions that are the same in every step, and None for the others."""
    shape, count = arrays[0].shape, len(program.results)
    coefficients = {}
    for array, values in enumerate(arrays[count:], count):
        is_shifted = any(program.radius(array, len(shape)))
        whole = core.broadcast_to(values, shape) if is_shifted else None
        coefficients[array] = values if whole is None else with_ghosts(whole, array, ghosts, program)
    return program.evaluate(reader(functools.partial(_tap, coefficients, program), numbers), shape)


def make_step(
    arrays: Sequence[Array], ghosts: Sequence[Any], numbers: Any, program: Program
) -> Callable[..., tuple[Array, ...]]:
    """The function that takes fields through one stage. What does not depend on them is worked out once."""
    shape, known = arrays[0].shape, invariants(arrays, ghosts, numbers, program)

    def stage(fields: Sequence[Array], series: Sequence[Array] = ()) -> tuple[Array, ...]:
        padded = {array: with_ghosts(field, array, ghosts, program) for array, field in enumerate(fields)}
        values = program.evaluate(
            reader(functools.partial(_tap, padded, program), numbers, series), shape, known
        )
        return tuple(
            core.broadcast_to(values[result], shape) if copied is None else fields[copied]
            for result, copied in zip(program.results, program.copied, strict=True)
        )

    return stage


def whole_step(
    step: Step,
    stages: Sequence[Callable[..., Any]],
    signals: Signals,
    shape: Sequence[int],
    margins: Sequence[int],
) -> Advance:
    """The stages with the sources and probes. The state starts with the fields, which have this ``shape``."""
    sources, probes = ([points.flat(shape, margins) for points in group] for group in signals[:2])

    def advance(state: Any, row: Any) -> tuple[Any, Array | None]:
        series, samples = row
        for index, stage in enumerate(stages):
            state = list(stage(state, series))
            for place, field in step.sources_after(index):
                state[field] = inject(state[field], sources[place], samples[place])
        readings = [sample(state[field], points) for field, points in zip(step.probes, probes, strict=True)]
        return tuple(state), core.concat(readings) if readings else None

    return advance


def plain_step(step: Step, signals: Signals, ghosts: Any, numbers: Any, arrays: Sequence[Array]) -> Advance:
    """A step as pure arithmetic on the fields. Other kernels must agree, and it gives the gradient."""
    stages = [
        make_step(arrays, tables, numbers, stage) for tables, stage in zip(ghosts, step.stages, strict=True)
    ]
    return whole_step(step, stages, signals, arrays[0].shape, [0] * arrays[0].ndim)


def take_steps(
    count: Array, advance: Advance, state: tuple[Array, ...], signals: Signals, *, swaps: bool
) -> tuple[Any, Array | None]:
    """The state after ``count`` steps, and the probes' readings. With ``swaps``, buffers change places."""
    points = sum(len(probe.cells) for probe in signals.probes)

    def step(index: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        state, traces = loop
        row = tree.map_leaves(lambda rows: core.dynamic_slice_axis(rows, index, 1)[0], signals.rows)
        state, readings = advance(state, row)
        return state, core.dynamic_update_axis(
            traces, readings[None], index
        ) if readings is not None and points else traces

    start = state, core.zeros((SIGNAL_ROWS, points), state[0].dtype) if signals.probes else None
    return in_pairs(count, step, start) if swaps else core.fori_loop(0, count, step, start)


def step_work(problem: Evolution) -> Work:
    """The work of one step by slices."""
    stages = problem.rule.stages
    # Each field is read, padded and written, and writing a line of memory first reads it.
    arrays = 6 * len(problem.fields) + 2 * invariant_arrays(problem)
    return shift_work(problem.points, point_operations(stages) * 2 / 3, arrays, problem.dtype)


@functools.lru_cache(8)
def point_operations(stages: tuple[Program, ...]) -> int:
    varying = (step for stage in stages for step in itertools.compress(stage.instructions, stage.varies))
    return sum(1 if step.name in ("tap", "add", "subtract", "multiply") else 3 for step in varying)


def invariant_arrays(problem: Evolution) -> float:
    """How many grids' worth of values a step reads beside the fields."""
    shapes = tuple(tuple(array.shape) for array in problem.arrays)
    return sum(_invariant_points(stage, shapes) for stage in problem.rule.stages) / max(problem.points, 1)


@functools.lru_cache(32)
def _invariant_points(program: Program, shapes: tuple[tuple[int, ...], ...]) -> int:
    found: list[tuple[int, ...]] = []
    read: set[int] = set()
    for step, varies in zip(program.instructions, program.varies, strict=True):
        parts = (
            [shapes[dict(step.parameters)["array"]]]
            if step.name == "tap"
            else [found[i] for i in step.operands]
        )
        found.append(np.broadcast_shapes(*parts))
        read.update(i for i in step.operands if varies and found[i] and not program.varies[i])
    return sum(math.prod(found[index]) for index in read)


@functools.lru_cache(8)
def rule_ghosts(
    stages: tuple[Program, ...],
    edges: tuple[Edges, ...],
    shape: tuple[int, ...],
    dtypes: tuple[np.dtype, ...],
    first: int = 0,
) -> list[list[Any]]:
    """For each stage, the ghost tables of each array from the ``first`` on.

    Windows get the same object, which so moves to the device only once.
    """
    return [
        [
            ghost_tables(sides, shape, tap_widths(program, array, len(shape)), dtype)
            if array >= first
            else None
            for array, (sides, dtype) in enumerate(zip(edges, dtypes, strict=True))
        ]
        for program in stages
    ]


class RuleStepper(TimeStepper[Evolution]):
    """A strategy that repeats the rule of an `Evolution`."""

    working_arrays = 4

    def point_bytes(self, problem: Evolution) -> float:
        given = sum(math.prod(array.shape) for array in problem.coefficients) / max(problem.points, 1)
        invariant = 2 * given + invariant_arrays(problem)
        return (self.working_arrays * len(problem.fields) + invariant) * problem.dtype.itemsize

    def longest_round(self, problem: Evolution) -> int:
        return min(self.most_steps, SIGNAL_ROWS) if problem.has_signals else self.most_steps

    def tiles(self, problem: Evolution, window: Window, shape: tuple[int, ...] | None = None) -> list[Any]:
        return [window.tile(*pair, shape) for pair in zip(problem.arrays, problem.dtypes, strict=True)]


class Shift(Pipelined, RuleStepper):
    """Each step is arithmetic on slices of the padded fields. It runs any rule."""

    name = "shift"

    @staticmethod
    def kernel(
        count: Array,
        signals: Signals,
        ghosts: Any,
        numbers: Any,
        *arrays: Array,
        step: Step,
        once: bool = False,
    ) -> Any:
        advance = plain_step(step, signals, ghosts, numbers, arrays)
        if once:  # a loop would copy the fields in and out
            return advance(arrays[: step.fields], signals.rows)
        swaps = any(old not in (None, new) for stage in step.stages for new, old in enumerate(stage.copied))
        return take_steps(count, advance, arrays[: step.fields], signals, swaps=swaps)

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        invariant_bytes = problem.points * invariant_arrays(problem) * problem.dtype.itemsize
        return Work(transferred=invariant_bytes) + problem.steps * step_work(problem)

    def loop_steps(self, problem: Evolution) -> float:
        return problem.steps * max(3, point_operations(problem.rule.stages) / 8)

    def schedule(self, problem: Evolution, budget: Budget) -> tuple[list[Window], int]:
        windows, count = super().schedule(problem, budget)
        if (
            len(windows) > 1
            or count < problem.steps
            or budget.inline
            or not _is_brief(problem, budget.target)
        ):
            return windows, count
        halo, point_bytes = [count * width for width in problem.radius], self.point_bytes(problem)
        if held_bytes(problem.shape, halo, point_bytes) <= budget.nbytes:
            # Bands of whole rows are contiguous, and so the quickest to copy.
            points, rows = CPU_WINDOW_BYTES / problem.dtype.itemsize, (0, *problem.shape[1:])
            windows = cut(problem.shape, halo, problem.periodic, point_bytes, budget, points, rows)
        return windows, count

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        shape = window.shape
        options: dict[str, Any] = {"step": problem.step}
        if problem.steps == 1 and _is_brief(problem, budget.target) and not problem.has_signals:
            options["once"] = True
        if (
            window.shape == problem.shape
            and count == problem.steps + problem.past.done
            and not problem.on_device
        ):
            # For a short run, compiling costs more than padding.
            shape = bucket_shape(shape, problem.radius, self.point_bytes(problem), budget)
        ghosts = rule_ghosts(problem.rule.stages, problem.edges, window.shape, problem.dtypes)
        inputs = [np.int32(count), problem.signals(SIGNAL_ROWS, window), ghosts, problem.rule.numbers]
        return Piece([*inputs, *self.tiles(problem, window, shape)], options, iterations=count)


def _is_brief(problem: Evolution, target: Target) -> bool:
    """Whether a CPU would spend longer on fresh pages for whole grids of temporaries than on the steps."""
    is_large = problem.points * problem.dtype.itemsize > 2 * CPU_WINDOW_BYTES
    is_short = problem.steps + problem.past.done <= _BRIEF_STEPS
    return target.prefers_cached_blocks and is_large and is_short and not problem.on_device


class Host(HostStrategy[Evolution, Solution]):
    """A loop of ``scipy.ndimage.correlate``, for small grids."""

    # Ctrl-C is noticed between SciPy's calls, so this needs no rounds.
    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        linear = problem.linear
        if linear is None or linear.has_source or not isinstance(problem.fields[0], (np.ndarray, Array)):
            raise UnsupportedError("SciPy takes only weights and an array in memory")
        if problem.snapshot_every or problem.tolerance is not None:
            raise UnsupportedError("SciPy's loop makes no stops")
        if len({edge for pair in linear.edges for edge in pair}) > 1 or linear.edges[0][0].loss:
            raise UnsupportedError("SciPy takes one of its modes for all sides")
        taps = [offset for array, offset in problem.rule.program.taps if array == 0]
        if np.count_nonzero(np.abs(linear.weights) > np.finfo(float).eps) != len(taps):
            raise UnsupportedError("SciPy would skip a weight that is nearly zero")
        if any(radius > size for radius, size in zip(problem.radius, problem.shape, strict=True)):
            raise UnsupportedError("the stencil reaches further than the grid is long")
        return problem.steps * ndimage_work(problem.points, len(taps))

    def run(self, problem: Evolution) -> Solution:
        from scipy import ndimage

        assert problem.linear is not None
        edge = problem.linear.edges[0][0]
        field = np.array(problem.fields[0], problem.dtype)
        for _ in range(problem.steps):
            field = ndimage.correlate(field, problem.linear.weights, mode=edge.mode, cval=edge.value)
        if problem.out:
            problem.out[0][(slice(None),) * field.ndim] = field
        return Solution(problem.out or (field,), problem.steps)
