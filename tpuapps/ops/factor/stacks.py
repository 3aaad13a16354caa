"""Small operations on stacks of matrices, shaped (batch, rows, columns), that the factorisations share."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.ops.matmul.operation import normwise_matmul
from tpuapps.runtime import Target, current_target

# Columns that a blocked factorisation finishes between two matrix products: the side of a matrix unit.
PANEL_WIDTH = 128


def is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


def is_emulated(dtype: np.dtype, target: Target) -> bool:
    return np.finfo(dtype).bits == 64 and not target.has_native_64_bit


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision. `ops` builds those that the matrix unit lacks from narrower ones."""
    if a.dtype.kind in "iu" or (a.dtype.kind in "fc" and is_emulated(a.dtype, current_target())):
        return normwise_matmul(a, b, "highest")
    return core.matmul(a, b, precision="highest")


def transposed(x: Array) -> Array:
    return core.swapaxes(x, -1, -2)


def adjoint(x: Array) -> Array:
    return core.conj(transposed(x)) if is_complex(x) else transposed(x)


def squared_magnitude(x: Array) -> Array:
    if is_complex(x):
        return core.real(x) * core.real(x) + core.imag(x) * core.imag(x)
    return x * x


def row_numbers(count: int) -> Array:
    return core.reshape(core.iota(count), (1, count, 1))


def column_numbers(count: int) -> Array:
    return core.reshape(core.iota(count), (1, 1, count))


def identity(batch: int, rows: int, columns: int, dtype: np.dtype) -> Array:
    ones = core.astype(row_numbers(rows) == column_numbers(columns), dtype)
    return core.broadcast_to(ones, (batch, rows, columns))


def main_diagonal(x: Array) -> Array:
    """The diagonal along the last axis, as a strided slice: a gather is slow on a TPU."""
    *stack, rows, columns = x.shape
    return core.reshape(x, (*stack, rows * columns))[..., : min(rows, columns) * (columns + 1) : columns + 1]


def upper_triangle(x: Array, k: int = 0) -> Array:
    return core.where(column_numbers(x.shape[2]) >= row_numbers(x.shape[1]) + k, x, 0)


def unit_lower_triangle(x: Array) -> Array:
    rows, columns = row_numbers(x.shape[1]), column_numbers(x.shape[2])
    return core.where(rows == columns, 1, core.where(rows > columns, x, 0))


def mirrored(x: Array, lower: bool, *, conjugate: bool = True) -> Array:
    """The Hermitian (or symmetric) matrix that shares one triangle with `x`."""
    rows, columns = row_numbers(x.shape[1]), column_numbers(x.shape[2])
    rows, columns = (rows, columns) if lower else (columns, rows)
    beyond = core.where(rows > columns, x, 0)
    # A sum, because XLA on a CPU takes minutes to compile a choice between a matrix and its transpose.
    whole = core.where(rows >= columns, x, 0) + (adjoint(beyond) if conjugate else transposed(beyond))
    return core.where(rows == columns, core.real(whole), whole) if conjugate and is_complex(x) else whole


def identity_like(x: Array) -> Array:
    batch, rows, columns = x.shape
    return identity(batch, rows, columns, x.dtype)


def get_rows(x: Array, start: Any, count: int = 1) -> Array:
    return core.dynamic_slice_axis(x, start, count, 1)


def get_columns(x: Array, start: Any, count: int = 1) -> Array:
    return core.dynamic_slice_axis(x, start, count, 2)


def set_rows(x: Array, start: Any, rows: Array) -> Array:
    return core.dynamic_update_axis(x, rows, start, 1)


def set_columns(x: Array, start: Any, columns: Array) -> Array:
    return core.dynamic_update_axis(x, columns, start, 2)


def take_rows(x: Array, order: Array) -> Array:
    """`x[b, order[b]]` for every matrix b, as one gather of whole rows."""
    batch, rows, columns = x.shape
    flat_order = order + core.iota(batch)[:, None] * rows
    taken = core.gather(core.reshape(x, (batch * rows, columns)), core.reshape(flat_order, (-1,)), axis=0)
    return core.reshape(taken, (batch, order.shape[1], columns))


def take_columns(x: Array, order: Array) -> Array:
    return transposed(take_rows(transposed(x), order))


def pad_to(x: Array, rows: int, columns: int, *, diagonal: bool = False) -> Array:
    """Grow each matrix with zeros, or with ones on the new part of the diagonal."""
    batch, old_rows, old_columns = x.shape
    if rows > old_rows:
        x = core.concat([x, core.zeros((batch, rows - old_rows, old_columns), x.dtype)], axis=1)
    if columns > old_columns:
        x = core.concat([x, core.zeros((batch, rows, columns - old_columns), x.dtype)], axis=2)
    if diagonal and rows > old_rows:
        added = (row_numbers(rows) == column_numbers(columns)) & (row_numbers(rows) >= old_rows)
        x = core.where(added, 1, x)
    return x


def panels(size: int) -> tuple[int, int]:
    """The number and the width of the equal panels that cover `size` columns."""
    count = ceil_divide(size, PANEL_WIDTH)
    return count, ceil_divide(size, count)


def nonzero_or_one(x: Array) -> Array:
    return core.where(x == 0, 1, x)


def divide_by_real(x: Array, divisor: Array) -> Array:
    """Complex division squares its divisor on some devices, which overflows early."""
    if is_complex(x):
        return core.complex(core.real(x) / divisor, core.imag(x) / divisor)
    return x / divisor


def largest_magnitude(x: Array, axis: int | tuple[int, ...]) -> Array:
    """Within a factor of √2 for complex values, whose modulus could overflow."""
    magnitude = core.maximum(core.abs(core.real(x)), core.abs(core.imag(x))) if is_complex(x) else core.abs(x)
    return core.max(magnitude, axis=axis, keepdims=True)


def euclidean_norm(x: Array, axis: int) -> Array:
    """Along an axis (which stays), safe from overflow and underflow."""
    largest = largest_magnitude(x, axis)
    squares = squared_magnitude(divide_by_real(x, nonzero_or_one(largest)))
    return largest * core.sqrt(core.sum(squares, axis=axis, keepdims=True))


def balancing_scale(magnitude: Array) -> Array:
    """A power of two that brings `magnitude` between 2⁻⁸ and 2⁸, so that scaling rounds nothing.

    It is found by comparisons alone, which also work on a TPU's emulated float64.
    """
    scale = core.ones(magnitude.shape, magnitude.dtype)
    exponent = np.finfo(magnitude.dtype).maxexp // 2
    while exponent >= 8:
        step = 2.0**exponent
        scaled = magnitude * scale
        scale = core.where(
            scaled > step, scale * (1 / step), core.where(scaled < 1 / step, scale * step, scale)
        )
        exponent //= 2
    return scale
