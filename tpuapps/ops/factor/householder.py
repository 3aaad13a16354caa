"""Householder reflections: blocked QR, the column order of pivoted QR, and the Hessenberg form."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array, fori_loop
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    divide_by_real,
    euclidean_norm,
    get_columns,
    get_rows,
    identity,
    matmul,
    nonzero_or_one,
    pad_to,
    panels,
    row_numbers,
    set_columns,
    take_columns,
    upper_triangle,
)


def _reflector(column: Array, here: Array) -> tuple[Array, Array]:
    """LAPACK's `v` and `tau`: the adjoint of `I - tau v vᴴ` clears the column below row `here`."""
    rows = row_numbers(column.shape[1])
    active = core.where(rows >= here, column, 0)
    # On a unit vector no later step can overflow or lose digits to underflow.
    unit = divide_by_real(active, nonzero_or_one(euclidean_norm(active, axis=1)))
    head = get_rows(unit, here)
    target = core.where(core.real(head) < 0, 1, -core.ones((), column.dtype))
    needed = core.any((rows > here) & (unit != 0), axis=1, keepdims=True) | (head != core.real(head))
    vector = core.where(rows == here, 1, unit / (head - target))
    return vector, core.where(needed, 1 - head * target, 0)


def _reflect(matrix: Array, vector: Array, tau: Array) -> Array:
    return matrix - (core.conj(tau) * vector) * core.sum(core.conj(vector) * matrix, axis=1, keepdims=True)


def _qr_panel(panel: Array, start: Array) -> tuple[Array, Array, Array]:
    """Make a panel triangular. The product of its reflections is `I - weighted @ adjoint(vectors)`."""
    columns = column_numbers(panel.shape[2])

    def clear_column(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        panel, vectors, weighted = state
        vector, tau = _reflector(get_columns(panel, index), start + index)
        overlaps = core.sum(core.conj(vectors) * vector, axis=1, keepdims=True)
        new_weighted = tau * (vector - core.sum(weighted * overlaps, axis=2, keepdims=True))
        panel = core.where(columns >= index, _reflect(panel, vector, tau), panel)
        return panel, set_columns(vectors, index, vector), set_columns(weighted, index, new_weighted)

    nothing = core.zeros(panel.shape, panel.dtype)
    return fori_loop(0, panel.shape[2], clear_column, (panel, nothing, nothing))


def qr(matrix: Array, complete: bool) -> tuple[Array, Array]:
    """Blocked Householder QR: two products apply a whole panel's reflections to the rest of the matrix."""
    batch, height, breadth = matrix.shape
    kept = height if complete else min(height, breadth)
    count, width = panels(min(height, breadth))
    matrix = pad_to(matrix, max(height, count * width), max(breadth, count * width))
    columns = column_numbers(matrix.shape[2])

    def finish_panel(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, all_vectors, all_weighted = state
        start = number * width
        panel, vectors, weighted = _qr_panel(get_columns(matrix, start, width), start)
        if breadth > width:
            ahead = core.where(columns >= start + width, matrix, 0)
            matrix = matrix - matmul(vectors, matmul(adjoint(weighted), ahead))
        return (
            set_columns(matrix, start, panel),
            set_columns(all_vectors, start, vectors),
            set_columns(all_weighted, start, weighted),
        )

    nothing = core.zeros((batch, matrix.shape[1], count * width), matrix.dtype)
    matrix, all_vectors, all_weighted = fori_loop(0, count, finish_panel, (matrix, nothing, nothing))

    def apply_panel(number: Array, basis: Array) -> Array:
        start = (count - 1 - number) * width
        overlaps = matmul(adjoint(get_columns(all_vectors, start, width)), basis)
        return basis - matmul(get_columns(all_weighted, start, width), overlaps)

    basis = fori_loop(0, count, apply_panel, identity(batch, matrix.shape[1], kept, matrix.dtype))
    return basis[:, :height], upper_triangle(matrix[:, :kept, :breadth])


def pivot_order(matrix: Array) -> Array:
    """The columns in the order that pivoted QR takes them: next, the one farthest from those before it."""
    batch, height, breadth = matrix.shape
    rows, columns = row_numbers(height), column_numbers(breadth)

    def take_column(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, order = state
        remainders = core.where(
            columns >= index, euclidean_norm(core.where(rows >= index, matrix, 0), axis=1), -1
        )
        best = core.astype(core.argmax(remainders, axis=2), np.int32)

        def swap(x: Array) -> Array:
            displaced = core.where(columns == best[:, :, None], get_columns(x, index), x)
            return core.where(columns == index, take_columns(x, best), displaced)

        matrix = swap(matrix)
        return _reflect(matrix, *_reflector(get_columns(matrix, index), index)), swap(order)

    start_state = (matrix, core.broadcast_to(columns, (batch, 1, breadth)))
    return fori_loop(0, min(height, breadth), take_column, start_state)[1][:, 0]


def hessenberg(matrix: Array) -> tuple[Array, Array]:
    """`H` and `Z` with `matrix = Z H Zᴴ` and `H` zero below its first subdiagonal."""
    batch, size, _ = matrix.shape

    def clear_column(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, adjoint_basis = state
        vector, tau = _reflector(get_columns(matrix, index), index + 1)
        matrix = adjoint(_reflect(adjoint(_reflect(matrix, vector, tau)), vector, tau))
        return matrix, _reflect(adjoint_basis, vector, tau)

    start_state = (matrix, identity(batch, size, size, matrix.dtype))
    matrix, adjoint_basis = fori_loop(0, max(size - 2, 0), clear_column, start_state)
    return upper_triangle(matrix, k=-1), adjoint(adjoint_basis)
