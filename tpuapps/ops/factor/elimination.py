"""Blocked LU, Cholesky and triangular solves, for devices and dtypes that have none of their own.

Each finishes a narrow panel column by column, then updates the rest with one matrix product. Every panel has
the same shape, with finished parts masked, so one loop body is compiled whatever the size.
"""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array, fori_loop
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    get_columns,
    get_rows,
    matmul,
    nonzero_or_one,
    pad_to,
    panels,
    row_numbers,
    set_columns,
    set_rows,
    take_rows,
    unit_lower_triangle,
)


def _forward_substitute(lower: Array, right: Array) -> Array:
    """Forward substitution, one row at a time."""
    size = lower.shape[1]
    rows = row_numbers(size)

    def eliminate(index: Array, right: Array) -> Array:
        column = get_columns(lower, index)
        solved = get_rows(right, index) / get_rows(column, index)
        return core.where(rows > index, right - column * solved, core.where(rows == index, solved, right))

    return fori_loop(0, size, eliminate, right)


def solve_lower(lower: Array, right: Array) -> Array:
    """Solve `lower @ x = right`, reading only the lower triangle."""
    size = lower.shape[1]
    count, width = panels(size)
    if count == 1:
        return _forward_substitute(lower, right)
    lower = pad_to(lower, count * width, count * width, diagonal=True)
    rows = row_numbers(count * width)

    def finish_panel(number: Array, right: Array) -> Array:
        start = number * width
        panel = get_columns(lower, start, width)
        solved = _forward_substitute(get_rows(panel, start, width), get_rows(right, start, width))
        right = right - matmul(core.where(rows >= start + width, panel, 0), solved)
        return set_rows(right, start, solved)

    return fori_loop(0, count, finish_panel, pad_to(right, count * width, right.shape[2]))[:, :size]


def _pivot_size(x: Array) -> Array:
    """LAPACK's measure, so that both choose the same rows."""
    return core.abs(core.real(x)) + core.abs(core.imag(x)) if x.dtype.kind == "c" else core.abs(x)


def _lu_panel(panel: Array, start: Array | int, steps: int) -> tuple[Array, Array, Array]:
    """Eliminate below row `start`. Gives the panel, the new order of its rows and the number of swaps."""
    batch, height, width = panel.shape
    rows, columns = row_numbers(height), column_numbers(width)

    def eliminate(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        panel, order, swaps = state
        here = start + index
        candidates = core.where(rows >= here, _pivot_size(get_columns(panel, index)), -1)
        best = core.astype(core.argmax(candidates, axis=1), np.int32)

        def swap(x: Array) -> Array:
            displaced = core.where(rows == best[:, :, None], get_rows(x, here), x)
            return core.where(rows == here, take_rows(x, best), displaced)

        panel = swap(panel)
        pivot_row = get_rows(panel, here)
        # A zero pivot has only zeros below it: there is nothing to eliminate.
        factors = get_columns(panel, index) / nonzero_or_one(get_columns(pivot_row, index))
        below = core.where(
            columns > index, panel - factors * pivot_row, core.where(columns == index, factors, panel)
        )
        return (
            core.where(rows > here, below, panel),
            swap(order),
            swaps + core.astype(best[:, 0] != here, np.int32),
        )

    start_state = (panel, core.broadcast_to(rows, (batch, height, 1)), core.zeros((batch,), np.int32))
    panel, order, swaps = fori_loop(0, steps, eliminate, start_state)
    return panel, order[:, :, 0], swaps


def lu(matrix: Array) -> tuple[Array, Array, Array]:
    """Partial pivoting. Gives both factors packed in one matrix, the order of the rows, and the swaps."""
    batch, height, breadth = matrix.shape
    count, width = panels(min(height, breadth))
    if count == 1:
        return _lu_panel(matrix, 0, width)
    matrix = pad_to(matrix, max(height, count * width), max(breadth, count * width))
    rows, columns = row_numbers(matrix.shape[1]), column_numbers(matrix.shape[2])

    def finish_panel(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, order, swaps = state
        start = number * width
        panel, moved, new_swaps = _lu_panel(get_columns(matrix, start, width), start, width)
        matrix = set_columns(take_rows(matrix, moved), start, panel)
        unit_lower = unit_lower_triangle(get_rows(panel, start, width))
        band = get_rows(matrix, start, width)
        ahead = columns >= start + width
        upper = _forward_substitute(unit_lower, core.where(ahead, band, 0))
        matrix = matrix - matmul(core.where(rows >= start + width, panel, 0), upper)
        matrix = set_rows(matrix, start, core.where(ahead, upper, band))
        return matrix, take_rows(order, moved), swaps + new_swaps

    start_state = (matrix, core.broadcast_to(rows, (batch, *rows.shape[1:])), core.zeros((batch,), np.int32))
    matrix, order, swaps = fori_loop(0, count, finish_panel, start_state)
    return matrix[:, :height, :breadth], order[:, :height, 0], swaps


def _cholesky_panel(panel: Array, start: Array | int) -> Array:
    _, height, width = panel.shape
    rows, columns = row_numbers(height), column_numbers(width)

    def eliminate(index: Array, panel: Array) -> Array:
        column = get_columns(panel, index)
        root = core.sqrt(core.real(get_rows(column, start + index)))
        column = core.where(rows > start + index, column / root, core.where(rows == start + index, root, 0))
        reduced = panel - column * adjoint(get_rows(column, start, width))
        return core.where(columns > index, reduced, core.where(columns == index, column, panel))

    return fori_loop(0, width, eliminate, panel)


def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle. An indefinite matrix leaves NaN or zero on the diagonal."""
    size = matrix.shape[1]
    count, width = panels(size)
    if count == 1:
        return _cholesky_panel(matrix, 0)
    rows = row_numbers(count * width)

    def finish_panel(number: Array, matrix: Array) -> Array:
        start = number * width
        panel = _cholesky_panel(get_columns(matrix, start, width), start)
        below = core.where(rows >= start + width, panel, 0)
        return set_columns(matrix - matmul(below, adjoint(below)), start, panel)

    padded = pad_to(matrix, count * width, count * width, diagonal=True)
    return fori_loop(0, count, finish_panel, padded)[:, :size, :size]
