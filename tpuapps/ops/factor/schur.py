"""Eigenvalues and eigenvectors of general matrices, by shifted QR steps in complex arithmetic."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array, fori_loop, while_loop
from tpuapps.ops.factor.householder import hessenberg
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    divide_by_real,
    euclidean_norm,
    get_columns,
    get_rows,
    identity,
    main_diagonal,
    matmul,
    nonzero_or_one,
    row_numbers,
    set_columns,
    set_rows,
    transposed,
    upper_triangle,
)

# About three steps find an eigenvalue. LAPACK gives up at the same count.
MOST_STEPS_PER_VALUE = 30
BALANCING_SWEEPS = 4


def _balance(matrix: Array) -> tuple[Array, Array]:
    """`D⁻¹ A D` with rows about as long as their columns, and D: small eigenvalues keep their digits."""
    batch, size, _ = matrix.shape
    rows, columns = row_numbers(size), column_numbers(size)

    def balance_one(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, scales = state
        index = step % size
        row, column = (
            euclidean_norm(get_rows(matrix, index), axis=2),
            euclidean_norm(get_columns(matrix, index), axis=1),
        )
        usable = (row > 0) & (column > 0)
        ratio = core.where(usable, core.sqrt(row) / core.sqrt(nonzero_or_one(column)), 1)
        factor = core.where((ratio > 2) | (ratio < 0.5), ratio, 1)
        row_factors = core.where(rows == index, factor, 1)
        return matrix * (core.where(columns == index, factor, 1) / row_factors), scales * row_factors

    scales = core.ones((batch, size, 1), core.real(matrix).dtype)
    return fori_loop(0, BALANCING_SWEEPS * size, balance_one, (matrix, scales))


def _pick(values: Array, index: Array) -> Array:
    """`values[b, index[b]]`, shaped to broadcast against matrices."""
    chosen = column_numbers(values.shape[1]) == index
    return core.sum(core.where(chosen, values[:, None, :], 0), axis=2, keepdims=True)


def _wilkinson_shift(matrix: Array, last: Array, step: Array) -> Array:
    """The eigenvalue of the 2 × 2 block ending at `last` that is nearer to its corner."""
    diagonal = main_diagonal(matrix)
    corner = _pick(diagonal, last)
    below = _pick(main_diagonal(matrix[:, 1:]), last - 1)
    product = _pick(main_diagonal(matrix[:, :, 1:]), last - 1) * below
    half_gap = (_pick(diagonal, last - 1) - corner) * 0.5
    root = core.sqrt(half_gap * half_gap + product)
    root = core.where(core.real(core.conj(half_gap) * root) < 0, -root, root)
    # That shift leaves some matrices, such as cyclic permutations, as they are: now and then take another.
    return core.where(
        step % 11 == 10, corner + 0.75 * core.abs(below), corner - product / nonzero_or_one(half_gap + root)
    )


def _chase_bulge(stacked: Array, first: Array, last: Array, shift: Array) -> Array:
    """One implicit QR step on rows `first` to `last`. The basis lies under the matrix, and turns with it."""
    size = stacked.shape[2]

    def rotate(index: Array, stacked: Array) -> Array:
        pair = get_rows(stacked, index, 2)
        opening = index == first
        leading = core.where(opening, get_columns(pair, index), get_columns(pair, core.maximum(index - 1, 0)))
        leading = leading - core.where(opening & (row_numbers(2) == 0), shift, 0)
        norm = euclidean_norm(leading, axis=1)
        active = (index >= first) & (index < last) & (norm > 0)
        unit = divide_by_real(leading, nonzero_or_one(norm))
        cosine, sine = core.where(active, unit[:, :1], 1), core.where(active, unit[:, 1:], 0)

        def turn(pair: Array) -> Array:
            upper, lower = pair[:, :1], pair[:, 1:]
            return core.concat(
                [core.conj(cosine) * upper + core.conj(sine) * lower, cosine * lower - sine * upper], axis=1
            )

        stacked = set_rows(stacked, index, turn(pair))
        return set_columns(stacked, index, adjoint(turn(adjoint(get_columns(stacked, index, 2)))))

    return fori_loop(core.min(core.where(last > 0, first, size)), core.max(last), rotate, stacked)


def _schur(matrix: Array, negligible: Array) -> tuple[Array, Array, Array]:
    """`T` and `Z` with `matrix = Z T Zᴴ` and `T` upper triangular, and whether the steps converged."""
    size = matrix.shape[1]
    rows, columns = row_numbers(2 * size), column_numbers(size)
    below_subdiagonal = (rows < size) & (rows > columns + 1)
    positions = columns[:, :, 1:]

    def unreduced(stacked: Array) -> Array:
        """Whether each subdiagonal entry is still too large to deflate."""
        return core.abs(main_diagonal(stacked[:, 1:size]))[:, None, :] > negligible

    def take_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stacked, step = state
        dropped = below_subdiagonal | ((rows < size) & (rows > columns) & (core.abs(stacked) <= negligible))
        stacked = core.where(dropped, 0, stacked)
        is_unreduced = unreduced(stacked)
        last = core.max(core.where(is_unreduced, positions, 0), axis=2, keepdims=True)
        first = core.max(core.where(~is_unreduced & (positions < last), positions, 0), axis=2, keepdims=True)
        return _chase_bulge(stacked, first, last, _wilkinson_shift(stacked[:, :size], last, step)), step + 1

    def unfinished(state: tuple[Array, Array]) -> Array:
        return core.any(unreduced(state[0])) & (state[1] < MOST_STEPS_PER_VALUE * max(size, 10))

    start = (core.concat(hessenberg(matrix), axis=1), core.zeros((), np.int32))
    stacked, _ = while_loop(unfinished, take_step, start)
    return upper_triangle(stacked[:, :size]), stacked[:, size:], ~core.any(unreduced(stacked), axis=2)


def _triangular_eigenvectors(triangle: Array, negligible: Array) -> Array:
    batch, size, _ = triangle.shape
    values = main_diagonal(triangle)[:, None, :]
    columns = column_numbers(size)

    def solve_row(number: Array, vectors: Array) -> Array:
        index = size - 1 - number
        known = core.sum(transposed(get_rows(triangle, index)) * vectors, axis=1, keepdims=True)
        gaps = values - get_columns(values, index)
        gaps = core.where(core.abs(gaps) > negligible, gaps, nonzero_or_one(negligible))
        row = core.where(columns > index, known / gaps, get_rows(vectors, index))
        # Each repeat of a defective eigenvalue multiplies its vector by 1 / epsilon.
        return divide_by_real(set_rows(vectors, index, row), core.maximum(core.abs(row), 1))

    return fori_loop(0, size, solve_row, identity(batch, size, size, triangle.dtype))


def eig(matrix: Array, epsilon: float) -> tuple[Array, Array]:
    """Eigenvalues (NaN if they did not converge) and unit eigenvectors. Entries must be of order one."""
    batch, size, _ = matrix.shape
    if size == 1:
        return matrix[:, 0], identity(batch, 1, 1, matrix.dtype)
    matrix, scales = _balance(matrix)
    negligible = epsilon * core.max(core.abs(matrix), axis=(1, 2), keepdims=True)
    triangle, basis, converged = _schur(matrix, negligible)
    vectors = scales * matmul(basis, _triangular_eigenvectors(triangle, negligible))
    values = core.where(converged, main_diagonal(triangle), np.nan)
    return values, divide_by_real(vectors, euclidean_norm(vectors, axis=1))
