"""The strategies that take one step of a rule at a time, by arithmetic on shifted slices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.correlation import ndimage_work, refuse_int8, shift_work
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.ghosts import Widths, even_widths, ghost_tables, pad, shifted
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.rules import Program, coefficient_dtype
from tpuapps.physics.stepping.stepper import Solution, TimeStepper
from tpuapps.runtime import Budget, HostStrategy, Piece, Target, UnsupportedError, Work
from tpuapps.runtime.tiling.windows import Window, bucket_shape


def tap_widths(program: Program, array: int, ndim: int) -> Widths:
    return even_widths(program.radius(array, ndim))


def with_ghosts(values: Array, array: int, ghosts: Sequence[Any], program: Program) -> Array:
    widths = tap_widths(program, array, values.ndim)
    return pad(values, ghosts[array], widths, corners=program.reads_corners(array))


def step_from_padded(
    arrays: Sequence[Array], ghosts: Sequence[Any], numbers: Any, program: Program
) -> Callable[[Sequence[Array]], tuple[Array, ...]]:
    """The function from padded fields to the next ones. What does not depend on them is worked out once."""
    shape = arrays[0].shape

    def reader(padded: Sequence[Array | None]) -> Callable[..., Any]:
        def tap(array: int, offset: Sequence[int]) -> Array | None:
            values = padded[array]
            return None if values is None else shifted(values, tap_widths(program, array, len(shape)), offset)

        return lambda name, **at: tap(**at) if name == "tap" else numbers[at["dtype"]][at["index"]]

    count = len(program.results)
    coefficients = [
        with_ghosts(core.broadcast_to(values, shape), array, ghosts, program)
        if any(program.radius(array, len(shape)))
        else values
        for array, values in enumerate(arrays[count:], count)
    ]
    invariant = program.evaluate(reader([None] * count + coefficients), shape)

    def step(padded: Sequence[Array]) -> tuple[Array, ...]:
        values = program.evaluate(reader(padded), shape, invariant)
        return tuple(core.broadcast_to(values[result], shape) for result in program.results)

    return step


def make_step(
    arrays: Sequence[Array], ghosts: Sequence[Any], numbers: Any, program: Program
) -> Callable[[Sequence[Array]], tuple[Array, ...]]:
    """The function that takes fields one step on."""
    step = step_from_padded(arrays, ghosts, numbers, program)
    return lambda fields: step(
        [with_ghosts(field, array, ghosts, program) for array, field in enumerate(fields)]
    )


def step_work(problem: Evolution) -> Work:
    """The work of one step by slices."""
    # Each field is read, padded and written, and writing a line of memory first reads it.
    arrays = 6 * len(problem.fields) + 2 * invariant_arrays(problem.rule.program)
    operations = point_operations(problem.rule.program) * 2 / 3
    return shift_work(problem.points, operations, arrays, problem.dtype)


@functools.lru_cache(8)
def point_operations(program: Program) -> int:
    varying = [step for step, varies in zip(program.instructions, program.varies, strict=True) if varies]
    return sum(1 if step.name in ("tap", "add", "subtract", "multiply") else 3 for step in varying)


@functools.lru_cache(8)
def invariant_arrays(program: Program) -> int:
    """How many whole arrays a step reads beside the fields."""
    is_array: list[bool] = []
    read: set[int] = set()
    for step, varies in zip(program.instructions, program.varies, strict=True):
        is_array.append(step.name == "tap" or any(is_array[operand] for operand in step.operands))
        read.update(i for i in step.operands if varies and is_array[i] and not program.varies[i])
    return len(read)


@functools.lru_cache(8)
def _rule_ghosts(
    program: Program, edges: tuple[Edges, ...], shape: tuple[int, ...], dtypes: tuple[np.dtype, ...]
) -> list[Any]:
    """Each array's ghost tables. Windows get the same object, which so moves to the device only once."""
    return [
        ghost_tables(sides, shape, tap_widths(program, array, len(shape)), dtype)
        for array, (sides, dtype) in enumerate(zip(edges, dtypes, strict=True))
    ]


class RuleStepper(TimeStepper[Evolution]):
    """A strategy whose kernel ends with the inputs of :func:`make_step`: ``ghosts, numbers, *arrays``."""

    working_arrays = 4

    def point_bytes(self, problem: Evolution) -> float:
        invariant = 2 * len(problem.coefficients) + invariant_arrays(problem.rule.program)
        return (self.working_arrays * len(problem.fields) + invariant) * problem.dtype.itemsize

    def rule_inputs(
        self, problem: Evolution, window: Window, shape: tuple[int, ...] | None = None
    ) -> list[Any]:
        arrays = (*problem.fields, *problem.coefficients)
        dtypes = [problem.dtype] * len(problem.fields)
        dtypes += [coefficient_dtype(array, problem.dtype) for array in problem.coefficients]
        ghosts = _rule_ghosts(problem.rule.program, problem.edges, window.shape, tuple(dtypes))
        tiles = [window.tile(array, dtype, shape) for array, dtype in zip(arrays, dtypes, strict=True)]
        return [ghosts, problem.rule.numbers, *tiles]


class Shift(RuleStepper):
    """Each step is arithmetic on slices of the padded fields. It runs any rule."""

    name = "shift"

    @staticmethod
    def kernel(count: Array, ghosts: Any, numbers: Any, *arrays: Array, program: Program) -> Any:
        step = make_step(arrays, ghosts, numbers, program)
        return core.fori_loop(0, count, lambda _, fields: step(fields), arrays[: len(program.results)]), None

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        invariant_bytes = problem.points * invariant_arrays(problem.rule.program) * problem.dtype.itemsize
        return Work(transferred=invariant_bytes) + problem.steps * step_work(problem)

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        shape = window.shape
        if (
            window.shape == problem.shape
            and count == problem.steps + problem.past.done
            and not problem.on_device
        ):
            # For a short run, compiling costs more than padding.
            shape = bucket_shape(shape, problem.radius, self.point_bytes(problem), budget)
        inputs = [np.int32(count), *self.rule_inputs(problem, window, shape)]
        return Piece(inputs, {"program": problem.rule.program}, iterations=count)


class Host(HostStrategy[Evolution, Solution]):
    """A loop of ``scipy.ndimage.correlate``, for small grids."""

    # Ctrl-C is noticed between SciPy's calls, so this needs no rounds.
    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        linear = problem.linear
        if linear is None or linear.has_source or not isinstance(problem.fields[0], (np.ndarray, Array)):
            raise UnsupportedError("SciPy takes only weights and an array in memory")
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
