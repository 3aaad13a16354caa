"""Hermitian eigenproblems and singular values by Jacobi rotations, to the last digits of any dtype.

Row i of the top half is paired with row i of the bottom half, so all rotations of a round are one elementwise
step. The rows then move on as the players of a round-robin tournament do. After a sweep of n - 1 rounds every
pair has met and the rows are back in place. The matrices must be scaled to about one.
"""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array, fori_loop, while_loop
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    main_diagonal,
    pad_to,
    row_numbers,
    squared_magnitude,
)

# Convergence is quadratic: about ten sweeps are usual, and twenty with many repeated values.
MOST_SWEEPS = 60


def _rotation(first: Array, second: Array, coupling: Array, needed: Array) -> tuple[Array, Array]:
    """Cosine and sine of the least turn that makes `[[first, coupling], [coupling*, second]]` diagonal."""
    half_gap = (second - first) * 0.5
    denominator = core.abs(half_gap) + core.hypot(half_gap, core.abs(coupling))
    denominator = core.where(needed, core.where(half_gap < 0, -denominator, denominator), 1)
    tangent = core.where(needed, coupling, 0) * (1 / denominator)
    cosine = 1 / core.sqrt(1 + squared_magnitude(tangent))
    return cosine[:, :, None], (cosine * tangent)[:, :, None]


def _rotate_and_permute(rows: Array, cosine: Array, sine: Array) -> Array:
    half = rows.shape[1] // 2
    top, bottom = rows[:, :half], rows[:, half:]
    # The cosine of a small angle rounds up to one, which would lengthen the rows round after round.
    shrinkage = squared_magnitude(sine) / (1 + cosine)
    top, bottom = (
        top - (shrinkage * top + sine * bottom),
        bottom + (core.conj(sine) * top - shrinkage * bottom),
    )
    if half == 1:
        return core.concat([top, bottom], axis=1)
    return core.concat([top[:, :1], bottom[:, :1], top[:, 1:-1], bottom[:, 1:], top[:, -1:]], axis=1)


def _frobenius(matrix: Array) -> Array:
    return core.sqrt(core.sum(squared_magnitude(matrix), axis=(1, 2)))[:, None]


def _unit_rows(rows: Array) -> Array:
    """Thousands of rotations let lengths drift further than angles."""
    return rows * (1 / core.sqrt(core.sum(squared_magnitude(rows), axis=2, keepdims=True)))


def diagonalize(matrix: Array, basis: Array, epsilon: float) -> tuple[Array, Array]:
    """The eigenvalues of a Hermitian matrix, in no order, and `basis` rotated as its rows were."""
    size = matrix.shape[1]
    even = size + size % 2
    half = even // 2
    tolerance = epsilon * _frobenius(matrix)
    off_diagonal = row_numbers(even) != column_numbers(even)

    def rotate_pairs(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, basis = state
        diagonal = core.real(main_diagonal(matrix))
        coupling = main_diagonal(matrix[:, :half, half:])
        needed = core.abs(coupling) > tolerance / even
        rotation = _rotation(diagonal[:, :half], diagonal[:, half:], coupling, needed)
        matrix = _rotate_and_permute(adjoint(_rotate_and_permute(matrix, *rotation)), *rotation)
        return matrix, _rotate_and_permute(basis, *rotation)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, basis = fori_loop(0, even - 1, rotate_pairs, state[:2])
        # Rotations see one triangle only, and would never remove the skew part that rounding adds.
        return (matrix + adjoint(matrix)) * 0.5, basis, state[2] + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        coupled = off_diagonal & (core.abs(state[0]) > tolerance[:, :, None])
        return core.any(coupled) & (state[2] < MOST_SWEEPS)

    start = (pad_to(matrix, even, even), pad_to(basis, even, size), core.zeros((), np.int32))
    matrix, basis, _ = while_loop(unfinished, sweep, start)
    return core.real(main_diagonal(matrix))[:, :size], _unit_rows(basis[:, :size])


def orthogonalize(rows: Array, basis: Array, epsilon: float) -> tuple[Array, Array]:
    """Rotate rows until they are orthogonal, and `basis` with them. Their lengths are the singular values."""
    _, size, breadth = rows.shape
    even = size + size % 2
    half = even // 2
    # Shorter rows are rounding noise, which has no direction to settle on.
    shortest = epsilon * _frobenius(rows) / even
    tolerance = 4 * epsilon * math.sqrt(breadth)

    def rotate_pairs(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, basis, unsettled = state
        squares = core.sum(squared_magnitude(rows), axis=2)
        first, second = core.sqrt(squares[:, :half]), core.sqrt(squares[:, half:])
        coupling = core.sum(rows[:, :half] * core.conj(rows[:, half:]), axis=2)
        cosine = core.where(core.minimum(first, second) > shortest, core.abs(coupling) / (first * second), 0)
        rotation = _rotation(squares[:, :half], squares[:, half:], coupling, cosine > epsilon)
        unsettled = unsettled | core.any(cosine > tolerance)
        return _rotate_and_permute(rows, *rotation), _rotate_and_permute(basis, *rotation), unsettled

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rows, basis, unsettled = fori_loop(0, even - 1, rotate_pairs, (*state[:2], core.zeros((), bool)))
        return rows, basis, unsettled, state[3] + 1

    start = (
        pad_to(rows, even, breadth),
        pad_to(basis, even, size),
        core.ones((), bool),
        core.zeros((), np.int32),
    )
    rows, basis, _, _ = while_loop(lambda state: state[2] & (state[3] < MOST_SWEEPS), sweep, start)
    return rows[:, :size], _unit_rows(basis[:, :size])
