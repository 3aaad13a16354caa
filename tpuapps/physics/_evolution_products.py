"""The strategies that put the steps of a linear rule on the matrix unit, or take many at once.

A step is ``u ← A u + b``, where ``b`` comes from sources and boundary values. The rule's own program gives
``b`` as one step from zero, and each strategy applies powers of ``A`` in its own way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics import _eigenbasis as eigenbasis
from tpuapps.physics._eigenbasis import Axis, Basis, along
from tpuapps.physics._evolution import Evolution, Linear, Stepping, make_step, step_seconds
from tpuapps.physics._ghosts import even_widths, ghost_tables, pad, without_offsets
from tpuapps.physics._products import LANES, correlate_valid, correlation_seconds, refuse_int8
from tpuapps.physics._windows import Window
from tpuapps.physics.rules import Program
from tpuapps.runtime import Budget, Piece, Target, UnsupportedError, current_target

# How far fused steps may reach, by the number of axes: half a block, or less where the kernel would be dense.
_FUSED_REACH = {1: LANES // 2, 2: LANES // 2, 3: 4}
_USUAL_RANK = 8


def _linear(problem: Evolution) -> Linear:
    if problem.linear is None:
        raise UnsupportedError("the rule is not linear, with constant coefficients, in one real field")
    return problem.linear


def _checked(seconds: float, problem: Evolution, target: Target) -> float:
    """``seconds``, once the input is known to be finite. A strategy that cannot win spares the scan."""
    may_run = problem.is_forced_strategy or problem.precision == "int8" or problem.past.done
    if may_run or seconds < 4 * problem.steps * step_seconds(problem, target):
        problem.magnitude.require_finite(problem.dtype, target)
        return seconds
    raise UnsupportedError("much slower than shift here")


def _forcing(arrays: Sequence[Array], ghosts: Any, numbers: Any, program: Program, steps: int = 1) -> Array:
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
    is_forced: bool,
    method: str,
    precision: str | None,
) -> Array:
    widths = even_widths([size // 2 for size in weights.shape])
    forcing = _forcing(arrays, ghosts, numbers, program) if is_forced else None
    tables = without_offsets(ghosts[0])

    def step(_: Array, field: Array) -> Array:
        field = correlate_valid(pad(field, tables, widths), weights, method, precision)
        return field if forcing is None else field + forcing

    return core.fori_loop(0, count, step, arrays[0])


class LinearStepping(Stepping):
    """A strategy that can always fall back on one correlation of its own kind for each step."""

    working_arrays = 8

    @staticmethod
    def kernel(*inputs: Any, form: Any, **options: Any) -> Any:
        return (form(*inputs, **options),), None

    def single_seconds(self, problem: Evolution, target: Target) -> float:
        footprint = _linear(problem).weights.shape
        return problem.steps * correlation_seconds(problem.shape, footprint, self.name, problem.dtype, target)

    def options(self, problem: Evolution) -> dict[str, Any]:
        is_forced = _linear(problem).is_forced
        return {"program": problem.rule.program, "is_forced": is_forced, "precision": problem.precision}

    def cost(self, problem: Evolution, target: Target) -> float:
        return _checked(self.single_seconds(problem, target), problem, target)

    def call(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        inputs = [
            np.int32(count),
            _linear(problem).weights.astype(problem.dtype),
            *self.rule_inputs(problem, window),
        ]
        return Piece(
            inputs, {**self.options(problem), "form": _single_steps, "method": self.name}, iterations=count
        )


class Conv(LinearStepping):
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
    is_forced: bool,
    precision: str | None,
    fused: int,
) -> Array:
    """``fused`` steps at a time, as a sum of terms that each filter along axis 0 and then across it."""
    footprint = (leading.shape[1], *trailing.shape[2:])
    widths = even_widths([size // 2 for size in footprint])
    zeros = core.zeros_like(arrays[0])
    forcing = _forcing(arrays, ghosts, numbers, program, fused) if is_forced else zeros

    def leap(_: Array, field: Array) -> Array:
        padded = pad(field, images, widths)

        def add_term(term: Array, total: Array) -> Array:
            filtered = correlate_valid(padded, leading[term], "matmul", precision)
            return total + correlate_valid(filtered, trailing[term], "matmul", precision)

        return core.fori_loop(0, len(leading), add_term, forcing)

    field = core.fori_loop(0, count // fused, leap, arrays[0])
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


class Matmul(LinearStepping):
    """Banded matrices. Between mirrors or on a ring, many steps are fused into one wide filter."""

    name = "matmul"

    def _fusion(self, problem: Evolution, shape: tuple[int, ...], steps: int) -> int:
        linear = _linear(problem)
        axes = linear.axes(shape)
        if axes is None or not all(axis.has_images for axis in axes) or problem.precision == "int8":
            return 1
        if linear.amplifies(problem.steps + problem.past.done):
            return 1
        # The images must reach as far as the fused steps do.
        limits = (
            min(size, _FUSED_REACH[len(shape)]) // width
            for size, width in zip(shape, problem.reach, strict=True)
            if width
        )
        return 1 << (max(1, min([steps, *limits, LANES])).bit_length() - 1)

    def ghost_widths(self, problem: Evolution) -> tuple[int, ...]:
        return tuple(self._fusion(problem, problem.shape, problem.steps) * width for width in problem.reach)

    def steps_in_round(self, problem: Evolution, budget: Budget) -> int:
        count = super().steps_in_round(problem, budget)
        fused = self._fusion(problem, problem.shape, problem.steps)
        return count if count >= problem.steps else max(count // fused, 1) * fused

    def loop_steps(self, problem: Evolution) -> float:
        fused = self._fusion(problem, problem.shape, problem.steps)
        return 5 * (problem.steps // fused * min(fused, _USUAL_RANK) + problem.steps % fused + fused)

    def cost(self, problem: Evolution, target: Target) -> float:
        fused = self._fusion(problem, problem.shape, problem.steps)
        if fused == 1:
            return super().cost(problem, target)
        first, *others = [2 * fused * width + 1 for width in problem.reach]
        term = sum(
            correlation_seconds(problem.shape, footprint, "matmul", problem.dtype, target)
            for footprint in ([first], others)
        )
        rank = min(_USUAL_RANK, first, math.prod(others))
        singles = problem.steps % fused + fused * _linear(problem).is_forced
        seconds = problem.steps // fused * rank * term + singles * step_seconds(problem, target)
        return _checked(seconds + 1e-3, problem, target)

    def call(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        linear = _linear(problem)
        fused = self._fusion(problem, window.shape, count)
        if fused == 1:
            return super().call(problem, window, count, budget)
        edges = tuple((axis.low, axis.high) for axis in linear.axes(window.shape) or ())
        widths = even_widths([fused * (size // 2) for size in linear.weights.shape])
        images = ghost_tables(edges, window.shape, widths, problem.dtype)
        factors = _fused_factors(linear, fused, problem.dtype)
        inputs = [np.int32(count), *factors, images, *self.rule_inputs(problem, window)]
        options = {**self.options(problem), "form": _fused_steps, "fused": fused}
        return Piece(inputs, options, iterations=max(count // fused, count % fused))


def _gain_terms(linear: Linear, angles: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Each mode's gain in one step, as a sum of products of one vector for each axis."""
    weights = linear.weights
    tables = []
    for axis, symmetric in enumerate(linear.symmetric):
        reach = weights.shape[axis] // 2
        if symmetric:
            weights = np.take(weights, range(reach, 2 * reach + 1), axis)
            distances = np.arange(reach + 1)[:, None]
            tables.append(np.where(distances, 2, 1) * np.cos(distances * angles[axis]))
        else:
            tables.append(np.exp(1j * np.arange(-reach, reach + 1)[:, None] * angles[axis]))
    rows = [tap for tap in np.ndindex(weights.shape[:-1]) if weights[tap].any()] or [
        (0,) * (weights.ndim - 1)
    ]
    return [
        [*(table[i] for table, i in zip(tables, tap, strict=False)), weights[tap] @ tables[-1]]
        for tap in rows
    ]


def _powers(terms: Any, bits: Array, wants_sum: bool) -> tuple[Array, Any]:
    """``gain**n`` and ``1 + gain + ... + gain**(n - 1)`` in 64 bits, from ``n``'s bits, high first."""
    ndim = len(terms[0])
    products = [math.prod(along(vector, axis, ndim) for axis, vector in enumerate(term)) for term in terms]
    gain: Any = sum(products[1:], products[0])

    def next_bit(index: Any, state: tuple[Array, Any]) -> tuple[Array, Any]:
        power, total = state
        if wants_sum:
            total = total * (1 + power)
            total = core.where(bits[index], 1 + gain * total, total)
        return power * power * core.where(bits[index], gain, 1.0), total

    state = core.ones_like(gain), core.zeros_like(gain) if wants_sum else None
    if not current_target().has_native_64_bit:
        # A long chain of emulated float64 products would take minutes to compile.
        return core.fori_loop(0, len(bits), next_bit, state)
    return functools.reduce(lambda state, index: next_bit(index, state), range(len(bits)), state)


def _diagonal_steps(
    bits: Array,
    terms: Any,
    *inputs: Any,
    program: Program,
    is_forced: bool,
    precision: str | None,
    axes: tuple[Axis, ...],
    by_fft: bool,
) -> Array:
    """All the steps at once: each mode is multiplied by a power of its gain."""
    basis_count = 0 if by_fft else len(axes)
    bases, (ghosts, numbers, *arrays) = inputs[:basis_count], inputs[basis_count:]

    def transform(field: Array) -> Array:
        if by_fft:
            return tnp.fft.rfftn(eigenbasis.with_images(field, axes))
        return eigenbasis.to_modes(field, bases, axes, precision)

    def scaled(amplitudes: Array, factor: Array) -> Array:
        narrow = amplitudes.dtype if factor.dtype.kind == "c" else arrays[0].dtype
        return amplitudes * factor.astype(narrow)

    power, total = _powers(terms, bits, is_forced)
    amplitudes = scaled(transform(arrays[0]), power)
    if is_forced:
        amplitudes = amplitudes + scaled(transform(_forcing(arrays, ghosts, numbers, program)), total)
    if not by_fft:
        return eigenbasis.from_modes(amplitudes, bases, precision)
    periodic = tnp.fft.irfftn(amplitudes, [axis.period for axis in axes], tuple(range(len(axes))))
    return periodic[tuple(slice(axis.size) for axis in axes)]


@functools.lru_cache(8)
def _lasting_modes(linear: Linear, shape: tuple[int, ...], steps: int, dtype: np.dtype) -> list[np.ndarray]:
    """The modes of each axis that so many steps leave above rounding. Diffusion leaves few."""
    reach = [size // 2 for size in linear.weights.shape]
    offsets = np.argwhere(linear.weights) - reach
    if linear.is_forced or steps < 2 or (np.count_nonzero(offsets, axis=1) > 1).any():
        return [np.arange(size) for size in shape]
    # A star's gain is a sum with one part for each axis, so the extremes of the others bound it.
    parts = []
    for index, axis in enumerate(linear.axes(shape) or ()):
        line = linear.weights[(*reach[:index], slice(None), *reach[index + 1 :])]
        parts.append(
            2 * line[reach[index] + 1 :] @ np.cos(np.arange(1, reach[index] + 1)[:, None] * axis.angles())
        )
    least = linear.weights[tuple(reach)] + sum(part.min() for part in parts)
    most = linear.weights[tuple(reach)] + sum(part.max() for part in parts)
    faint = max(-least, most) * (float(np.finfo(dtype).eps) / 64) ** (1 / steps)
    kept = []
    for part in parts:
        bounds = np.maximum(np.abs(least + part - part.min()), np.abs(most + part - part.max()))
        # Rounding the count up lets nearby step counts share a program.
        count = -(-np.count_nonzero(bounds >= faint) // 64) * 64
        kept.append(np.sort(np.argsort(-bounds, kind="stable")[:count]))
    return kept


class Spectral(LinearStepping):
    """Any number of steps at one cost, in the step's eigenbasis. Without one, each step is an FFT."""

    name = "spectral"

    def _ways(
        self, problem: Evolution, shape: tuple[int, ...], steps: int, target: Target
    ) -> dict[str, float]:
        """The seconds of one transform, by each method that applies."""
        linear = _linear(problem)
        axes = linear.axes(shape)
        if axes is None or linear.amplifies(problem.steps + problem.past.done):
            return {}
        ways = {}
        if all(linear.symmetric) and max(shape) <= eigenbasis.LONGEST_BASIS:
            kept = list(map(len, _lasting_modes(linear, shape, steps, problem.dtype)))
            ways["products"] = eigenbasis.product_seconds(shape, kept, problem.dtype, target)
        if all(axis.has_images for axis in axes) and (all(linear.symmetric) or target.has_native_64_bit):
            ways["fft"] = eigenbasis.image_seconds(axes, problem.dtype, target)
        return ways

    def steps_in_round(self, problem: Evolution, budget: Budget) -> int:
        if self._ways(problem, problem.shape, problem.steps, budget.target):
            return problem.steps
        return super().steps_in_round(problem, budget)

    def loop_steps(self, problem: Evolution) -> float:
        linear = _linear(problem)
        return 8 if linear.axes(problem.shape) and not linear.amplifies(problem.steps) else 5 * problem.steps

    def cost(self, problem: Evolution, target: Target) -> float:
        refuse_int8(problem.precision)
        ways = self._ways(problem, problem.shape, problem.steps, target)
        if not ways:
            return super().cost(problem, target)
        return _checked((2 + _linear(problem).is_forced) * min(ways.values()) + 2e-4, problem, target)

    def call(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        linear = _linear(problem)
        ways = self._ways(problem, window.shape, count, budget.target)
        axes = linear.axes(window.shape) or []
        for way in sorted(ways, key=ways.__getitem__):
            if way == "fft":
                bases, angles = [], eigenbasis.fft_angles(axes)
                nbytes = 6 * math.prod(axis.period for axis in axes) * problem.dtype.itemsize
            else:
                kept = _lasting_modes(linear, window.shape, count, problem.dtype)
                bases = [Basis(axis, modes, problem.dtype) for axis, modes in zip(axes, kept, strict=True)]
                angles = [axis.angles()[modes] for axis, modes in zip(axes, kept, strict=True)]
                nbytes = (
                    sum(basis.nbytes for basis in bases)
                    + 5 * math.prod(window.shape) * problem.dtype.itemsize
                )
            if nbytes <= budget.nbytes:
                places = reversed(range(-(-max(count, 1).bit_length() // 12) * 12))
                bits = np.array([count >> place & 1 for place in places], bool)
                inputs = [bits, _gain_terms(linear, angles), *bases, *self.rule_inputs(problem, window)]
                options = {"form": _diagonal_steps, "axes": tuple(axes), "by_fft": way == "fft"}
                return Piece(inputs, {**self.options(problem), **options}, nbytes)
        if ways and window.shape == problem.shape and not problem.is_forced_strategy:
            budget.require(nbytes)
        return super().call(problem, window, count, budget)
