"""Sums of products, which run on the matrix unit."""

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
from tpuapps.numpy.support import placed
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


@placed
def kron(a: Any, b: Any) -> Array:
    """The Kronecker product: a copy of `b` for each element of `a`, times that element.

    >>> print(kron([1, 10], [5, 6]))
    [ 5  6 50 60]
    """
    a, b = core.asarray(a), core.asarray(b)
    rank = max(a.ndim, b.ndim)
    outer_shape, inner_shape = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = core.reshape(a, [size for n in outer_shape for size in (n, 1)])
    blocks = blocks * core.reshape(b, [size for n in inner_shape for size in (1, n)])
    return core.reshape(blocks, [m * n for m, n in zip(outer_shape, inner_shape, strict=True)])


@placed
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross product of the vectors along an axis. That of two 2-vectors is its third component alone.

    >>> print(cross([1, 0, 0], [0, 1, 0]))
    [0 0 1]
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = core.moveaxis(a, axisa, 0), core.moveaxis(b, axisb, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise ValueError(f"cross needs vectors of 2 or 3 elements, not {len(a)} and {len(b)}.")
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    u, v = ([*x, 0][:3] for x in (a, b))
    return core.moveaxis(core.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)]), 0, axisc)
