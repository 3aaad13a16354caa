"""Sums of products, which run on the matrix unit."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.core.primitives.conversion import promote
from tpuapps.core.primitives.shapes import Axes
from tpuapps.numpy.manipulation import diagonal, ravel
from tpuapps.numpy.support import placed, run_fused
from tpuapps.runtime import current_target

# On a CPU or GPU, smaller integer products are done sooner than they are planned.
_FEW_ELEMENTS = 1 << 13


def _needs_splitting(a: Array, b: Array) -> bool:
    """Whether the matrix unit lacks this dtype, so that `ops` should build the product from narrower ones."""
    if a.size == 0 or b.size == 0 or not (a.dtype.kind in "iu" or a.dtype in (np.float64, np.complex128)):
        return False
    if not current_target().has_native_64_bit:
        return True
    return a.dtype.kind in "iu" and min(a.size, b.size) > _FEW_ELEMENTS


@placed
def matmul(x1: Any, x2: Any, /) -> Array:
    """The matrix product, as `numpy.matmul`. Integers are exact, and float64 is accurate on a TPU too.

    >>> print(matmul([[1, 2], [3, 4]], [10, 1]))
    [12 34]
    """
    a, b = map(core.asarray, promote(x1, x2))
    if _needs_splitting(a, b):
        return ops.matmul(a, b)
    return core.matmul(a, b)


def contract(a: Any, b: Any, summed: tuple[Axes, Axes], paired: tuple[Axes, Axes] = ((), ())) -> Array:
    """`core.dot` with the exactness of `matmul`."""
    a, b = map(core.asarray, promote(a, b))
    groups = []
    for side, x in enumerate((a, b)):
        stack, inner = (normalize_axis_tuple(axes[side], x.ndim) for axes in (paired, summed))
        groups.append((stack, [axis for axis in range(x.ndim) if axis not in stack + inner], inner))
    (stack_a, free_a, inner_a), (stack_b, free_b, inner_b) = (
        [[x.shape[axis] for axis in axes] for axes in group] for x, group in zip((a, b), groups, strict=True)
    )
    if not _needs_splitting(a, b) or (stack_a, inner_a) != (stack_b, inner_b):  # `dot` reports a mismatch
        return core.dot(a, b, summed, paired, precision=None)
    left, right = (
        core.reshape(core.transpose(x, [*stack, *free, *inner]), (math.prod(stack_a), -1, math.prod(inner_a)))
        for x, (stack, free, inner) in zip((a, b), groups, strict=True)
    )
    return core.reshape(matmul(left, core.swapaxes(right, 1, 2)), stack_a + free_a + free_b)


@placed
def tensordot(x1: Any, x2: Any, /, axes: int | Sequence[Axes] = 2) -> Array:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes.

    >>> print(tensordot([[1, 2], [3, 4]], [[1, 0], [0, 1]]))
    5
    """
    if not isinstance(axes, int | np.integer):
        left, right = axes
        return contract(x1, x2, (left, right))
    if axes < 0:
        raise ValueError(f"tensordot: the number of axes cannot be negative, but is {axes}")
    return contract(x1, x2, (range(-int(axes), 0), range(axes)))


@placed
def dot(a: Any, b: Any, /) -> Array:
    """`numpy.dot`: sum products over the last axis of `a` and the last but one (or only) axis of `b`.

    >>> print(dot([1, 2], [3, 4]))
    11
    """
    a, b = core.asarray(a), core.asarray(b)
    return contract(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@placed
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The sum of conj(x1)·x2 along `axis`. The other axes broadcast.

    >>> print(vecdot([[1.0, 2.0], [3.0, 4.0]], [10.0, 1.0]))
    [12. 34.]
    """
    a, b = (core.moveaxis(x, axis, -1) for x in promote(x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: the vectors differ in length: {a.shape[-1]} is not {b.shape[-1]}")
    # Each element is used once, so the matrix unit has nothing to add.
    return core.sum((core.conj(a) if a.dtype.kind == "c" else a) * b, -1, a.dtype)


@placed
def outer(a: Any, b: Any, /) -> Array:
    """The product of each element of `a` with each of `b`.

    >>> print(outer([1, 2], [1, 10]))
    [[ 1 10]
     [ 2 20]]
    """
    return ravel(a)[:, None] * ravel(b)[None, :]


@placed
def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """The sum of a diagonal.

    >>> print(trace([[1, 2], [3, 4]]))
    5
    """
    return core.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


def _vectors(a: Any, v: Any, mode: str, caller: str) -> tuple[Array, Array]:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'{caller}: mode must be "full", "same" or "valid", not {mode!r}')
    a, v = core.asarray(a), core.asarray(v)
    if max(a.ndim, v.ndim) > 1 or min(a.size, v.size) == 0:
        raise ValueError(f"{caller} needs two vectors that are not empty, but got {a.shape} and {v.shape}")
    dtype = core.result_type(a.dtype, v.dtype)
    return core.astype(ravel(a), dtype), core.astype(ravel(v), dtype)


def _slide_by_products(longer: Array, shorter: Array, widths: tuple[int, int]) -> Array:
    return core.astype(ops.conv(core.pad_constant(longer, [widths]), shorter, mode="valid"), longer.dtype)


def _slide_by_taps(longer: Array, shorter: Array, *, widths: tuple[int, int]) -> Array:
    """One weight at a time, with the margins left out: their zeros times inf or NaN would give NaN."""
    padded = core.pad_constant(longer, [widths])
    count = len(padded) - len(shorter) + 1

    def add_tap(tap: Array, total: Array) -> Array:
        positions = core.iota(count) + (tap - widths[0])
        terms = core.dynamic_slice(padded, [tap], [count]) * shorter[tap]
        return total + core.where((positions >= 0) & (positions < len(longer)), terms, 0)

    return core.fori_loop(0, len(shorter), add_tap, core.zeros(count, longer.dtype))


def _slide(longer: Array, shorter: Array, mode: str) -> Array:
    if longer.dtype == bool:
        return _slide(core.astype(longer, np.int32), core.astype(shorter, np.int32), mode) != 0
    reach = len(shorter) - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}[mode]
    by_products = functools.partial(_slide_by_products, longer, shorter, widths)
    if not any(widths) or longer.dtype.kind in "iu":
        return by_products()
    by_taps = functools.partial(run_fused, _slide_by_taps, longer, shorter, widths=widths)
    is_finite = core.all(core.isfinite(shorter))
    if is_finite.traced:
        return core.cond(is_finite, by_products, by_taps)
    return by_products() if is_finite else by_taps()


@placed
def convolve(a: Any, v: Any, /, mode: str = "full") -> Array:
    """The convolution of two vectors, as `numpy.convolve`. `ops.conv` takes more dimensions.

    >>> print(convolve([1, 2, 3], [1, 10]))
    [ 1 12 23 30]
    """
    longer, shorter = sorted(_vectors(a, v, mode, "convolve"), key=len, reverse=True)
    return _slide(longer, core.flip(shorter), mode)


@placed
def correlate(a: Any, v: Any, /, mode: str = "valid") -> Array:
    """The cross-correlation of two vectors, as `numpy.correlate`.

    >>> print(correlate([1, 2, 3], [1, 10]))
    [21 32]
    """
    a, v = _vectors(a, v, mode, "correlate")
    v = core.conj(v) if v.dtype.kind == "c" else v
    return _slide(a, v, mode) if len(a) >= len(v) else core.flip(_slide(v, a, mode))
