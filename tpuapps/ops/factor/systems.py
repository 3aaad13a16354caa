"""The kernel that solves linear systems.

A TPU multiplies in bfloat16 and only emulates float64. There a float64 system can be factored in float32, and
the solution refined with residuals from `ops.matmul`, which keeps float64 accuracy on the matrix unit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.batches import Parts
from tpuapps.ops.factor.stacks import (
    balancing_scale,
    column_numbers,
    divide_by_real,
    euclidean_norm,
    identity,
    is_emulated,
    largest_magnitude,
    main_diagonal,
    matmul,
    mirrored,
    row_numbers,
    take_rows,
    transposed,
    unit_lower_triangle,
)
from tpuapps.runtime import current_target, custom_vjp

# Each step gains the digits that float32 has beyond the condition number. LAPACK stops at the same count.
MOST_REFINEMENTS = 30
# How many diagonals below and above the main one are read.
_BANDS = {
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "upper triangular": (0, None),
    "lower triangular": (None, 0),
}

Solver = Callable[[Array], Array]


def _with_structure(stack: Array, structure: str | None, lower: bool) -> Array:
    """The matrix that the caller describes, whatever its other entries hold."""
    if structure in ("sym", "her", "pos"):
        return mirrored(stack, lower, conjugate=structure != "sym")
    if structure not in _BANDS:
        return stack
    size = stack.shape[1]
    below, above = (size if count is None else count for count in _BANDS[structure])
    offsets = column_numbers(size) - row_numbers(size)
    return core.where((offsets >= -below) & (offsets <= above), stack, 0)


def _factor(stack: Array, is_definite: bool) -> tuple[Solver, Array]:
    """A function that solves for right-hand sides, and which matrices could not be factored."""
    if is_definite:
        root, succeeded = factorizations.cholesky(core.stop_gradient(stack))
        return functools.partial(_solution, stack, (root,)), ~succeeded
    packed, order, _ = factorizations.lu(core.stop_gradient(stack))
    return functools.partial(_solution, stack, (packed, order)), core.any(main_diagonal(packed) == 0, 1)


def _solution(stack: Array, factors: tuple[Array, ...], right: Array, is_transposed: bool = False) -> Array:
    """The derivative is a solve with the transpose, by the same factors."""

    def substitute(_: Array, factors: tuple[Array, ...], right: Array) -> Array:
        if len(factors) == 1:
            root = core.conj(factors[0]) if is_transposed else factors[0]
            return factorizations.solve_cholesky(root, right)
        packed, order = factors
        if not is_transposed:
            return factorizations.solve_lu(packed, order, right)
        forward = factorizations.solve_triangular(transposed(packed), right, lower=True)
        rows = factorizations.solve_triangular(transposed(unit_lower_triangle(packed)), forward, lower=False)
        return take_rows(rows, core.argsort(order))

    def backward(residuals: Any, seed: Array, wanted: Any) -> tuple[Any, ...]:
        (stack, factors, _), solution = residuals
        of_right = _solution(stack, core.stop_gradient(factors), seed, not is_transposed)
        rows, columns = (solution, of_right) if is_transposed else (of_right, solution)
        return -matmul(rows, transposed(columns)) if wanted[0] else None, None, of_right

    return custom_vjp(substitute, backward)(stack, factors, right)


def _infinity_norm(stack: Array) -> Array:
    return core.max(core.sum(core.abs(stack), axis=2, keepdims=True), axis=1, keepdims=True)


def _refine(stack: Array, right: Array, is_definite: bool, epsilon: float) -> tuple[Array, Array]:
    """The solution from a 32-bit factorisation, and which matrices it did not reach to 64 bits."""
    solve_in_single, _ = _factor(factorizations.to_single(stack), is_definite)

    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        solution, residual, improving, step = state
        better = solution + core.astype(solve_in_single(factorizations.to_single(residual)), stack.dtype)
        remainder = right - matmul(stack, better)
        # The first residual may exceed the right-hand side, and still shrink from there on.
        improving = improving & (
            (step == 0) | (largest_magnitude(remainder, 1) < 0.5 * largest_magnitude(residual, 1))
        )
        return (
            core.where(improving, better, solution),
            core.where(improving, remainder, residual),
            improving,
            step + 1,
        )

    start = (core.zeros_like(right), right, core.ones((len(right), 1, right.shape[2]), bool), np.int32(0))
    solution, residual, _, _ = core.while_loop(
        lambda state: core.any(state[2]) & (state[3] < MOST_REFINEMENTS), improve, start
    )
    allowed = math.sqrt(stack.shape[1]) * epsilon * _infinity_norm(stack) * largest_magnitude(solution, 1)
    return solution, ~core.all(
        (largest_magnitude(residual, 1) <= allowed) & core.isfinite(allowed), axis=(1, 2)
    )


def _equilibration(stack: Array, is_definite: bool) -> tuple[Array, Array]:
    """Powers of two for the rows and the columns that bring their entries near one."""
    if is_definite:
        columns = balancing_scale(core.sqrt(core.abs(main_diagonal(stack))))[:, None, :]
        return transposed(columns), columns
    rows = balancing_scale(largest_magnitude(stack, 2))
    return rows, balancing_scale(largest_magnitude(stack * rows, 1))


def solve(
    stack: Array,
    right: Array | None = None,
    *,
    structure: str | None = None,
    lower: bool = False,
    transpose: bool = False,
    refine: bool = False,
    check_condition: bool = False,
) -> Parts:
    """The "solution" (without `right`, the inverse), which is NaN for the matrices that "failed".

    `refine` factors in 32 bits, and marks as "unrefined" the matrices for which that was not enough.
    `check_condition` marks the "ill_conditioned" ones.
    """
    batch, size, _ = stack.shape
    stack = _with_structure(stack, structure, lower)
    stack = transposed(stack) if transpose else stack
    right = identity(batch, size, size, stack.dtype) if right is None else right
    is_definite = structure == "pos"
    target = current_target()
    epsilon = factorizations.epsilon(stack.dtype, target)

    is_balanced = is_emulated(stack.dtype, target) and right.size > 0
    if is_balanced:
        # float32 has less range, and the error of a product is relative to whole rows and columns.
        rows, columns = _equilibration(stack, is_definite)
        sides = balancing_scale(largest_magnitude(right * rows, 1))
        stack, right = stack * rows * columns, right * rows * sides

    if check_condition:
        # The solution for a random vector is about as long as the inverse's Frobenius norm.
        probes = np.random.default_rng(0).normal(size=(1, size, 2)).astype(stack.dtype)
        right = core.concat([right, core.broadcast_to(probes, (batch, size, 2))], axis=2)
    parts = dict.fromkeys(("failed", "unrefined"), core.zeros(batch, bool))
    if refine:
        solution, parts["unrefined"] = _refine(stack, right, is_definite, epsilon)
    else:
        solve_directly, parts["failed"] = _factor(stack, is_definite)
        solution = solve_directly(right)
    if check_condition:
        solution, probed = solution[:, :, :-2], solution[:, :, -2:]
        condition = _infinity_norm(stack) * core.max(euclidean_norm(probed, axis=1), axis=2, keepdims=True)
        parts["ill_conditioned"] = ~(condition[:, 0, 0] * epsilon < 1)

    if is_balanced:
        solution = divide_by_real(solution * transposed(columns), sides)
    return {**parts, "solution": core.where(parts["failed"][:, None, None], np.nan, solution)}
