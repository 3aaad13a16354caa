"""Any number of steps of a linear rule at once, in the basis where a step only scales each mode."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid import eigenbasis
from tpuapps.physics.grid.correlation import refuse_int8
from tpuapps.physics.grid.eigenbasis import Axis, Basis
from tpuapps.physics.grid.ghosts import along
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.linear import Linear
from tpuapps.physics.stepping.products import LinearStepper, forcing_of, if_safe, linear_of
from tpuapps.physics.stepping.rules import Program
from tpuapps.runtime import Budget, Piece, Target, Work, current_target
from tpuapps.runtime.tiling.windows import Window


def _gain_terms(linear: Linear, angles: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Each mode's gain in one step, as a sum of products of one vector for each axis."""
    weights = linear.weights
    tables = []
    for axis, symmetric in enumerate(linear.symmetric):
        radius = weights.shape[axis] // 2
        if symmetric:
            weights = np.take(weights, range(radius, 2 * radius + 1), axis)
            distances = np.arange(radius + 1)[:, None]
            tables.append(np.where(distances, 2, 1) * np.cos(distances * angles[axis]))
        else:
            tables.append(np.exp(1j * np.arange(-radius, radius + 1)[:, None] * angles[axis]))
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
    has_forcing: bool,
    precision: str | None,
    axes: tuple[Axis, ...],
    by_fft: bool,
) -> Array:
    """All the steps at once: each mode is multiplied by a power of its gain."""
    basis_count = 0 if by_fft else len(axes)
    bases, (ghosts, numbers, *arrays) = inputs[:basis_count], inputs[basis_count:]

    def scaled_modes(field: Array, factor: Array) -> Array:
        amplitudes = eigenbasis.to_modes(field, bases, axes, precision)
        return amplitudes * factor.astype(amplitudes.dtype if factor.dtype.kind == "c" else arrays[0].dtype)

    power, total = _powers(terms, bits, has_forcing)
    amplitudes = scaled_modes(arrays[0], power)
    if has_forcing:
        amplitudes = amplitudes + scaled_modes(forcing_of(arrays, ghosts, numbers, program), total)
    return eigenbasis.from_modes(amplitudes, bases, axes, precision)


@functools.lru_cache(8)
def _surviving_modes(linear: Linear, shape: tuple[int, ...], steps: int, dtype: np.dtype) -> list[np.ndarray]:
    """The modes of each axis that so many steps leave above rounding. Diffusion leaves few."""
    radius = [size // 2 for size in linear.weights.shape]
    offsets = np.argwhere(linear.weights) - radius
    if linear.has_forcing or steps < 2 or (np.count_nonzero(offsets, axis=1) > 1).any():
        return [np.arange(size) for size in shape]
    # A star's gain is a sum with one part for each axis, so the extremes of the others bound it.
    parts = []
    for index, axis in enumerate(linear.axes(shape) or ()):
        line = linear.weights[(*radius[:index], slice(None), *radius[index + 1 :])]
        parts.append(
            2 * line[radius[index] + 1 :] @ np.cos(np.arange(1, radius[index] + 1)[:, None] * axis.angles())
        )
    least = linear.weights[tuple(radius)] + sum(part.min() for part in parts)
    most = linear.weights[tuple(radius)] + sum(part.max() for part in parts)
    faint = max(-least, most) * (float(np.finfo(dtype).eps) / 64) ** (1 / steps)
    kept = []
    for part in parts:
        bounds = np.maximum(np.abs(least + part - part.min()), np.abs(most + part - part.max()))
        # Rounding the count up lets nearby step counts share a program.
        count = -(-np.count_nonzero(bounds >= faint) // 64) * 64
        kept.append(np.sort(np.argsort(-bounds, kind="stable")[:count]))
    return kept


class Spectral(LinearStepper):
    """Any number of steps at one cost, in the step's eigenbasis. Without one, each step is an FFT."""

    name = "spectral"

    def _transforms(
        self, problem: Evolution, shape: tuple[int, ...], steps: int, target: Target
    ) -> dict[str, Work]:
        """The work of one transform, by each method that applies."""
        linear = linear_of(problem)
        axes = linear.axes(shape)
        if axes is None or linear.amplifies(problem.steps + problem.past.done):
            return {}
        methods = {}
        if all(linear.symmetric) and max(shape) <= eigenbasis.LONGEST_BASIS:
            kept = list(map(len, _surviving_modes(linear, shape, steps, problem.dtype)))
            methods["products"] = eigenbasis.product_work(shape, kept, problem.dtype)
        if all(axis.has_images for axis in axes) and (all(linear.symmetric) or target.has_native_64_bit):
            methods["fft"] = eigenbasis.image_work(axes, problem.dtype, target)
        return methods

    def steps_in_round(self, problem: Evolution, budget: Budget) -> int:
        if self._transforms(problem, problem.shape, problem.steps, budget.target):
            return problem.steps
        return super().steps_in_round(problem, budget)

    def loop_steps(self, problem: Evolution) -> float:
        linear = linear_of(problem)
        return 8 if linear.axes(problem.shape) and not linear.amplifies(problem.steps) else 5 * problem.steps

    def work(self, problem: Evolution, target: Target) -> Work:
        refuse_int8(problem.precision)
        methods = self._transforms(problem, problem.shape, problem.steps, target)
        if not methods:
            return super().work(problem, target)
        transforms = (2 + linear_of(problem).has_forcing) * min(methods.values(), key=target.seconds)
        return if_safe(
            transforms + Work(host_calls=40, host_steps=20 * max(problem.shape)),
            problem,
            target,
            spreads_rounding=True,
        )

    def piece_for(self, problem: Evolution, window: Window, count: int, budget: Budget) -> Piece:
        linear = linear_of(problem)
        methods = self._transforms(problem, window.shape, count, budget.target)
        axes = linear.axes(window.shape) or []
        for method in sorted(methods, key=lambda method: budget.target.seconds(methods[method])):
            if method == "fft":
                bases, angles = [], eigenbasis.fft_angles(axes)
                nbytes = 6 * math.prod(axis.period for axis in axes) * problem.dtype.itemsize
            else:
                kept = _surviving_modes(linear, window.shape, count, problem.dtype)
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
                options = {"form": _diagonal_steps, "axes": tuple(axes), "by_fft": method == "fft"}
                return Piece(inputs, {**self.options(problem), **options}, nbytes)
        if methods and window.shape == problem.shape and not problem.is_forced_strategy:
            budget.require(nbytes)
        return super().piece_for(problem, window, count, budget)
