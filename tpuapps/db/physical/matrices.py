"""Products of a join's matrices: exact for integers, in the cheapest arithmetic that their size allows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array, ceil_divide
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for, dtype_for
from tpuapps.db.columns.terms import BOOL, INT32, Term
from tpuapps.db.columns.types import DOUBLE

Shape = tuple[int, int, int, int]  # blocks of (left groups × keys) times (right groups × keys), transposed
_DIGIT_BITS = 15
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# The keys may be cut into so many bands, within each of which float32 is exact.
_BANDS = (1, 2, 4, 8)
_NARROWEST_BAND = 64
_LANES = 8  # a CPU adds vectors of neighbours far faster than it adds up one long row


def _floats(column: Column) -> Term:
    return column.floats if column.type == DOUBLE else column.data.to_float()


def longest_rows(column: Column, shape: Shape) -> Term:
    """For each of `_BANDS`, a bound on the Euclidean length of a group's values within a band.

    By Cauchy and Schwarz, the product of two such lengths bounds any partial sum.
    """
    is_small = column.type != DOUBLE and bits_for(column.data.low, column.data.high) <= 32
    values = column.data.term.astype(_FLOAT32) if is_small else _floats(column)
    return terms.apply(_longest_rows, values, options=(shape[2],))


def _longest_rows(matrix: Array, depth: int) -> Array:
    most = _BANDS[-1]
    sums = core.pad_constant((matrix * matrix).reshape(-1, depth), [(0, 0), (0, -depth % most)], 0)
    lanes = math.gcd(sums.shape[1] // most, _LANES)
    sums = core.sum(core.sum(sums.reshape(len(sums), most, -1, lanes), axis=2), axis=2)
    longest = [core.max(core.sum(sums.reshape(len(sums), bands, -1), axis=2))[None] for bands in _BANDS]
    return core.sqrt(core.concat(longest)) * (1 + (depth + 8) * 2.0**-23)  # and all that was rounded away


def _matmul(left: Array, right: Array, shape: Shape, working: np.dtype, dtype: np.dtype, bands: int) -> Array:
    blocks, height, depth, width = shape
    batch, step = (blocks,) * (blocks > 1), ceil_divide(depth, _BANDS[-1]) * _BANDS[-1] // bands
    sides = [left.reshape(*batch, height, depth), right.reshape(*batch, width, depth)]

    def times(one: Array, other: Array) -> Array:
        other = core.moveaxis(other.astype(working), -1, -2)
        return ops.matmul(one.astype(working), other, precision="highest").astype(dtype)

    if bands == 1:
        return _padded(times(*sides))
    sides = [core.pad_constant(x, [(0, 0)] * (x.ndim - 1) + [(0, bands * step - depth)], 0) for x in sides]

    def add_band(state: list[Array]) -> list[Array]:
        start, total = state
        band = (core.dynamic_slice(x, [*[0] * (x.ndim - 1), start], [*x.shape[:-1], step]) for x in sides)
        return [start + step, total + times(*band)]

    # In a loop the bands share their buffers, and so stay in the cache.
    nothing = [core.zeros((), INT32), core.zeros((*batch, height, width), dtype)]
    return _padded(core.while_loop(lambda state: state[0] < depth, add_band, nothing)[1])


def _padded(matrix: Array) -> Array:
    return core.pad_constant(matrix.reshape(-1), [(0, terms.padded_size(matrix.size) - matrix.size)], 0)


def _times(left: Term, right: Term, shape: Shape, working: np.dtype, dtype: np.dtype, bands: int = 1) -> Term:
    return terms.kept(Term(_matmul, (left, right), dtype, (shape, working, dtype, bands)))


def float_product(left: Column, right: Column, shape: Shape) -> Term:
    return _times(_floats(left), _floats(right), shape, _FLOAT64, _FLOAT64)


def _digits(matrix: Integers) -> list[Term]:
    return [
        half for limb in matrix.limbs() for half in (limb & ((1 << _DIGIT_BITS) - 1), limb >> _DIGIT_BITS)
    ]


class Exactness(NamedTuple):
    """No sum passes `bound`. If there are `bands`, float32 is exact within each of them."""

    bound: int
    bands: int


def exactness(left: np.ndarray, right: np.ndarray, depth: int, *, has_floats: bool) -> Exactness:
    """Of a product of integers, from the `longest_rows` of both sides."""
    bounds = np.broadcast_to(np.maximum(left, 1) * np.maximum(right, 1), len(_BANDS)).tolist()
    most = max(depth // _NARROWEST_BAND, 1) * has_floats
    exact = (bands for bands, own in zip(_BANDS, bounds, strict=True) if own <= 2**24 and bands <= most)
    return Exactness(1 << math.ceil(bounds[0]).bit_length(), next(exact, 0))


def exact_product(
    left: Integers, right: Integers, exact: Exactness, shape: Shape, *, has_floats: bool
) -> Integers:
    """Without `has_floats`, `ops.matmul` takes the integers."""
    bound = exact.bound

    def times(one: Term, other: Term, bound: int, bands: int = 0) -> Integers:
        whole = dtype_for(0, bound)
        working = whole if not has_floats else _FLOAT32 if bands else _FLOAT64
        return Integers((_times(one, other, shape, working, whole, bands or 1),), -bound, bound)

    if bound <= 2**53:
        one, other = (side.within(-bound, bound).words[0] for side in (left, right))
        return times(one, other, bound, exact.bands)
    parts = [
        times(one, other, shape[2] << 2 * _DIGIT_BITS) * (1 << _DIGIT_BITS * (high + low))
        for high, one in enumerate(_digits(left))
        for low, other in enumerate(_digits(right))
    ]
    return functools.reduce(Integers.__add__, parts).within(-bound, bound)


def any_pair(sides: Sequence[Term], is_nonzero: Term, shape: Shape, *, has_floats: bool) -> Term:
    """Which cells of a product have a term. A sum that `is_nonzero` has one, which often settles all."""
    return terms.kept(Term(_any_pair, (*sides, is_nonzero), BOOL, (shape, has_floats)))


def _any_pair(left: Array, right: Array, is_nonzero: Array, shape: Shape, has_floats: bool) -> Array:
    blocks, height, depth, width = shape
    rows = core.any(left.reshape(blocks, height, depth), axis=2)
    columns = core.any(right.reshape(blocks, width, depth), axis=2)
    is_open = _padded(rows[:, :, None] & columns[:, None, :]) & ~is_nonzero
    working = _FLOAT32 if has_floats else INT32
    return core.cond(
        core.any(is_open),
        lambda: _matmul(left.astype(np.int8), right.astype(np.int8), shape, working, working, 1) > 0,
        lambda: core.broadcast_to(is_nonzero, is_open.shape),
    )
