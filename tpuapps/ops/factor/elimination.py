"""Blocked LU, Cholesky and triangular solves, for devices and dtypes that have none of their own.

Each finishes a narrow panel, then updates the rest with one matrix product. LU and the solves treat a panel
in the same way, as strips, so that the search for a pivot and the step after it touch only one strip. Every
block has the same shape, with finished parts masked, so one loop body is compiled whatever the size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tpuapps import core
from tpuapps.core import Array, fori_loop, round_up
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    get_columns,
    get_rows,
    is_emulated,
    matmul,
    nonzero_or_one,
    pad_to,
    panels,
    row_numbers,
    set_columns,
    set_rows,
    take_rows,
    transposed,
    unit_lower_triangle,
)
from tpuapps.runtime import current_target

State = TypeVar("State")
# The packed factors, the new order of the rows, and the number of swaps.
Factors = tuple[Array, Array, Array]

# The columns of a panel that are finished between two products: the rows of a TPU's vector register.
STRIP_WIDTH = 8


def _block_widths(size: int, dtype: np.dtype) -> tuple[int, ...]:
    """The widths of the panels, of their strips and of a strip's unrolled steps, as far as there are any."""
    count, width = panels(size)
    if count == 1:
        return ()
    # A product of emulated floats is a long program, which a strip would not repay.
    if width <= STRIP_WIDTH or is_emulated(dtype, current_target()):
        return (width,)
    return round_up(width, STRIP_WIDTH), STRIP_WIDTH, 1


def _steps(count: int, step: Callable[[Any, State], State], state: State, widths: tuple[int, ...]) -> State:
    if widths != (1,):
        return fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def _substitute(lower: Array, right: Array, widths: tuple[int, ...]) -> Array:
    """Forward substitution in blocks of these widths, each of which divides the one before."""
    size, width = lower.shape[1], widths[0] if widths else 1
    rows = row_numbers(size)

    def finish_row(index: Any, right: Array) -> Array:
        column = get_columns(lower, index)
        solved = get_rows(right, index) / get_rows(column, index)
        return core.where(rows > index, right - column * solved, core.where(rows == index, solved, right))

    def finish_block(number: Array, right: Array) -> Array:
        start = number * width
        block = get_columns(lower, start, width)
        solved = _substitute(get_rows(block, start, width), get_rows(right, start, width), widths[1:])
        return set_rows(
            core.where(rows >= start + width, right - matmul(block, solved), right), start, solved
        )

    return _steps(size // width, finish_row if width == 1 else finish_block, right, widths)


def solve_lower(lower: Array, right: Array) -> Array:
    """Solve `lower @ x = right`, reading only the lower triangle."""
    size = lower.shape[1]
    widths = _block_widths(size, lower.dtype)
    padded = round_up(size, widths[0]) if widths else size
    lower, right = pad_to(lower, padded, padded, diagonal=True), pad_to(right, padded, right.shape[2])
    return _substitute(lower, right, widths)[:, :size]


def _pivot_size(x: Array) -> Array:
    """LAPACK's measure, so that both choose the same rows. NaN counts as infinite."""
    size = core.abs(core.real(x)) + core.abs(core.imag(x)) if x.dtype.kind == "c" else core.abs(x)
    return core.where(core.isnan(size), np.inf, size)


def _lu_columns(block: Array, start: Any, count: int, widths: tuple[int, ...]) -> Factors:
    """One column at a time. The block is transposed meanwhile, so that a column fills whole vectors."""
    batch, height, width = block.shape
    rows, columns = column_numbers(height), row_numbers(width)

    def eliminate(index: Any, state: Factors) -> Factors:
        turned, order, swaps = state
        here = start + index
        candidates = core.where(rows >= here, _pivot_size(get_rows(turned, index)), -1)
        best = core.astype(core.bind("argmax", candidates, axis=2), np.int32)[:, :, None]

        def swap(x: Array) -> tuple[Array, Array]:
            chosen = core.sum(core.where(rows == best, x, 0), 2, x.dtype, keepdims=True)
            return core.where(rows == here, chosen, core.where(rows == best, get_columns(x, here), x)), chosen

        turned, pivot_row = swap(turned)
        # A zero pivot has only zeros below it: there is nothing to eliminate.
        factors = get_rows(turned, index) / nonzero_or_one(get_rows(pivot_row, index))
        below = core.where(
            columns > index, turned - factors * pivot_row, core.where(columns == index, factors, turned)
        )
        swaps = swaps + core.astype(best[:, 0, 0] != here, np.int32)
        return core.where(rows > here, below, turned), swap(order)[0], swaps

    state = transposed(block), core.broadcast_to(rows, (batch, 1, height)), core.zeros((batch,), np.int32)
    turned, order, swaps = _steps(count, eliminate, state, widths)
    return transposed(turned), order[:, 0], swaps


def _lu_blocks(matrix: Array, start: Any, count: int, widths: tuple[int, ...]) -> Factors:
    """Eliminate the first `count` columns below row `start`, in blocks of these widths."""
    if widths in ((), (1,)):
        return _lu_columns(matrix, start, count, widths)
    (batch, height, breadth), width = matrix.shape, widths[0]
    rows, columns = row_numbers(height), column_numbers(breadth)

    def finish_block(number: Array, state: Factors) -> Factors:
        matrix, order, swaps = state
        left, top = number * width, start + number * width
        block, moved, new_swaps = _lu_blocks(get_columns(matrix, left, width), top, width, widths[1:])
        matrix = set_columns(take_rows(matrix, moved), left, block)
        band, ahead = get_rows(matrix, top, width), columns >= left + width
        unit_lower = unit_lower_triangle(get_rows(block, top, width))
        upper = _substitute(unit_lower, core.where(ahead, band, 0), widths[1:])
        matrix = core.where(ahead & (rows >= top + width), matrix - matmul(block, upper), matrix)
        return (
            set_rows(matrix, top, core.where(ahead, upper, band)),
            take_rows(order, moved),
            swaps + new_swaps,
        )

    state = matrix, core.broadcast_to(rows, (batch, height, 1)), core.zeros((batch,), np.int32)
    matrix, order, swaps = fori_loop(0, count // width, finish_block, state)
    return matrix, order[:, :, 0], swaps


def lu(matrix: Array) -> Factors:
    """Partial pivoting. Gives both factors packed in one matrix, the order of the rows, and the swaps."""
    _, height, breadth = matrix.shape
    widths = _block_widths(count := min(height, breadth), matrix.dtype)
    count = round_up(count, widths[0]) if widths else count
    matrix, order, swaps = _lu_blocks(
        pad_to(matrix, max(height, count), max(breadth, count)), 0, count, widths
    )
    return matrix[:, :height, :breadth], order[:, :height], swaps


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
