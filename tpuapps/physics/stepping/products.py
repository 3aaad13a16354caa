"""The strategies that put the steps of a linear rule on the matrix unit.

A step is ``u ← A u + b``, where ``b`` comes from sources and boundary values. The rule's own program gives
``b`` as one step from zero, and each strategy applies powers of ``A`` in its own way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.tiling import LANES
from tpuapps.physics.grid.correlation import correlate_valid, correlation_work
from tpuapps.physics.grid.ghosts import even_widths, ghost_tables, pad, without_offsets
from tpuapps.physics.stepping.bounds import kept_range, require_no_faint_background
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.linear import Linear
from tpuapps.physics.stepping.rules import Program
from tpuapps.physics.stepping.shifts import RuleStepper, make_step, rule_ghosts, step_work
from tpuapps.runtime import Budget, Piece, Target, UnsupportedError, Work
from tpuapps.runtime.tiling.windows import Window

# How far fused steps may reach, by the number of axes: half a block, or less where the kernel would be dense.
_FUSED_RADIUS = {1: LANES // 2, 2: LANES // 2, 3: 4}
_USUAL_RANK = 8


def linear_of(problem: Evolution) -> Linear:
    if problem.linear is None:
        raise UnsupportedError(
            "the rule is not linear, with constant coefficients, in one real field without points or walls"
        )
    if problem.tolerance is not None:
        raise UnsupportedError("its rounding would be taken for a change, and might never meet the tolerance")
    return problem.linear


def if_safe(work: Work, problem: Evolution, target: Target, *, spreads_rounding: bool) -> Work:
    """``work``, once the input is known to suit it. A strategy that cannot win spares the scan."""
    may_run = problem.is_forced_strategy or problem.precision == "int8" or problem.past.done
    if may_run or target.seconds(work) < 4 * problem.steps * target.seconds(step_work(problem)):
        problem.max_norm.require_finite(problem.dtype, target)
        if spreads_rounding and not problem.is_forced_strategy:
            require_no_faint_background(problem, linear_of(problem))
        return work
    raise UnsupportedError("much slower than shift here")


def forcing_of(arrays: Sequence[Array], ghosts: Any, numbers: Any, program: Program, steps: int = 1) -> Array:
    """Where so many steps take a field of zeros."""
    step = make_step(arrays, ghosts, numbers, program)
    zeros = (core.zeros_like(arrays[0]),)
    return (
        step(zeros)[0] if steps == 1 else core.fori_loop(0, steps, lambda _, fields: step(fields), zeros)[0]
    )


def _single_steps(
    count: Array,
    weights: Array,
    ghosts: Any,
    numbers: Any,
    *arrays: Array,
    program: Program,
    has_forcing: bool,
    method: str,
    precision: str | None,
) -> Array:
    widths = even_widths([size // 2 for size in weights.shape])
    forcing = forcing_of(arrays, ghosts, numbers, program) if has_forcing else None
    tables = without_offsets(ghosts[0])

    def step(_: Array, field: Array) -> Array:
        field = correlate_valid(pad(field, tables, widths), weights, method, precision)
        return field if forcing is None else field + forcing

    return core.fori_loop(0, count, step, arrays[0])


class LinearStepper(RuleStepper):
    """A strategy that can always fall back on one correlation of its own kind for each step."""

    working_arrays = 8

    @staticmethod
    def kernel(*inputs: Any, form: Any, **options: Any) -> Any:
        return (core.clip(form(*inputs[:-2], **options), *inputs[-2:]),), None

    def rule_inputs(self, problem: Evolution, window: Window) -> list[Any]:
        """The inputs of `make_step`, and the range that stepping keeps, which rounding must not leave."""
        (ghosts,) = rule_ghosts(problem.rule.stages, problem.edges, window.shape, problem.dtypes)
        limits = kept_range(problem, linear_of(problem))
        return [ghosts, problem.rule.numbers, *self.tiles(problem, window), *limits]

    def options(self, problem: Evolution) -> dict[str, Any]:
        has_forcing = linear_of(problem).has_forcing
        return {"program": problem.rule.program, "has_forcing": has_forcing, "precision": problem.precision}

    def work(self, problem: Evolution, target: Target) -> Work:
        footprint = linear_of(problem).weights.shape
        step = correlation_work(problem.shape, footprint, self.name, problem.dtype, target)
        return if_safe(problem.steps * step, problem, target, spreads_rounding=self.name == "spectral")

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        inputs = [
            np.int32(count),
            linear_of(problem).weights.astype(problem.dtype),
            *self.rule_inputs(problem, window),
        ]
        return Piece(
            inputs, {**self.options(problem), "form": _single_steps, "method": self.name}, iterations=count
        )


class Conv(LinearStepper):
    """Each step is one convolution of the grid folded into channels."""

    name = "conv"


def _fused_steps(
    count: Array,
    leading: Array,
    trailing: Array,
    images: Any,
    ghosts: Any,
    numbers: Any,
    *arrays: Array,
    program: Program,
    has_forcing: bool,
    precision: str | None,
    fused: int,
) -> Array:
    """``fused`` steps at a time, as a sum of terms that each filter along axis 0 and then across it."""
    footprint = (leading.shape[1], *trailing.shape[2:])
    widths = even_widths([size // 2 for size in footprint])
    zeros = core.zeros_like(arrays[0])
    forcing = forcing_of(arrays, ghosts, numbers, program, fused) if has_forcing else zeros

    def fused_step(_: Array, field: Array) -> Array:
        padded = pad(field, images, widths)

        def add_term(term: Array, total: Array) -> Array:
            filtered = correlate_valid(padded, leading[term], "matmul", precision)
            return total + correlate_valid(filtered, trailing[term], "matmul", precision)

        return core.fori_loop(0, len(leading), add_term, forcing)

    field = core.fori_loop(0, count // fused, fused_step, arrays[0])
    step = make_step(arrays, ghosts, numbers, program)
    return core.fori_loop(0, count % fused, lambda _, fields: step(fields), (field,))[0]


@functools.lru_cache(8)
def _fused_factors(linear: Linear, steps: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The weights of so many steps, as the fewest products of a vector along axis 0 and a block across it."""
    weights = linear.weights
    footprint = [steps * (size - 1) + 1 for size in weights.shape]
    fused = np.ones([1] * weights.ndim)
    for _ in range(steps):
        grown = np.zeros(np.add(fused.shape, weights.shape) - 1)
        for tap in zip(*np.nonzero(weights), strict=True):
            grown[tuple(map(slice, tap, np.add(tap, fused.shape)))] += weights[tap] * fused
        fused = grown
    left, values, right = np.linalg.svd(fused.reshape(len(fused), -1), full_matrices=False)
    rank = int(np.count_nonzero(values > values[0] * np.finfo(dtype).eps / 4)) or 1
    leading = (left * values).T[:rank].reshape(rank, -1, *[1] * (weights.ndim - 1))
    return leading.astype(dtype), right[:rank].reshape(rank, 1, *footprint[1:]).astype(dtype)


class Matmul(LinearStepper):
    """Banded matrices. Between mirrors or on a periodic axis, many steps are fused into one wide filter."""

    name = "matmul"

    def _fusion(self, problem: Evolution, shape: tuple[int, ...], steps: int) -> int:
        linear = linear_of(problem)
        axes = linear.axes(shape)
        if axes is None or not all(axis.has_images for axis in axes) or problem.precision == "int8":
            return 1
        if linear.amplifies(problem.steps + problem.past.done):
            return 1
        # The images must reach as far as the fused steps do.
        limits = (
            min(size, _FUSED_RADIUS[len(shape)]) // width
            for size, width in zip(shape, problem.radius, strict=True)
            if width
        )
        return 1 << (max(1, min([steps, *limits, LANES])).bit_length() - 1)

    def ghost_widths(self, problem: Evolution) -> tuple[int, ...]:
        return tuple(self._fusion(problem, problem.shape, problem.steps) * width for width in problem.radius)

    def steps_in_round(self, problem: Evolution, budget: Budget) -> int:
        count = super().steps_in_round(problem, budget)
        fused = self._fusion(problem, problem.shape, problem.steps)
        return count if count >= problem.steps else max(count // fused, 1) * fused

    def loop_steps(self, problem: Evolution) -> float:
        fused = self._fusion(problem, problem.shape, problem.steps)
        return 5 * (problem.steps // fused * min(fused, _USUAL_RANK) + problem.steps % fused + fused)

    def work(self, problem: Evolution, target: Target) -> Work:
        fused = self._fusion(problem, problem.shape, problem.steps)
        if fused == 1:
            return super().work(problem, target)
        first, *others = [2 * fused * width + 1 for width in problem.radius]
        down, across = (
            correlation_work(problem.shape, footprint, "matmul", problem.dtype, target)
            for footprint in ([first], others)
        )
        rank = min(_USUAL_RANK, first, math.prod(others))
        singles = problem.steps % fused + fused * linear_of(problem).has_forcing
        work = problem.steps // fused * rank * (down + across) + singles * step_work(problem)
        return if_safe(work + Work(host_calls=50), problem, target, spreads_rounding=True)

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        linear = linear_of(problem)
        fused = self._fusion(problem, window.shape, count)
        if fused == 1:
            return super().piece_for(problem, window, count, budget)
        edges = tuple((axis.low, axis.high) for axis in linear.axes(window.shape) or ())
        widths = even_widths([fused * (size // 2) for size in linear.weights.shape])
        images = ghost_tables(edges, window.shape, widths, problem.dtype)
        factors = _fused_factors(linear, fused, problem.dtype)
        inputs = [np.int32(count), *factors, images, *self.rule_inputs(problem, window)]
        options = {**self.options(problem), "form": _fused_steps, "fused": fused}
        return Piece(inputs, options, iterations=max(count // fused, count % fused))
