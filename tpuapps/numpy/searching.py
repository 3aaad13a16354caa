"""Finding and picking elements."""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.primitives.indexing import checked_indices
from tpuapps.core.primitives.shapes import Axes
from tpuapps.numpy.manipulation import along_axis, ravel
from tpuapps.numpy.support import placed, require_values, run_fused


def _position(find: Any, x: Any, axis: int | None, keepdims: bool) -> Array:
    x = core.asarray(x)
    found = find(*along_axis(x, axis), np.int64)
    return core.expand_dims(found, tuple(range(x.ndim)) if axis is None else axis) if keepdims else found


@placed
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the first maximum is, or the first NaN.

    >>> print(argmax([1, 9, 9]))
    1
    """
    return _position(core.argmax, x, axis, keepdims)


@placed
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the first minimum is, or the first NaN.

    >>> print(argmin([4, 1, 1]))
    1
    """
    return _position(core.argmin, x, axis, keepdims)


@placed
def count_nonzero(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero.

    >>> print(count_nonzero([0, 3, 5]))
    2
    """
    return core.sum(core.astype(x, bool), axis, keepdims=keepdims)


def true_positions(mask: Array, size: int) -> Array:
    """Where the first `size` true elements of a vector are, then zeros."""
    index = core.iota(len(mask), np.int32 if len(mask) < 2**31 else np.int64)
    places = core.accumulate(core.astype(mask, index.dtype), "add") - 1
    return core.scatter(core.zeros(size, index.dtype), core.where(mask, places, -1), index)


@placed
def nonzero(x: Any, /, *, size: int | None = None) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, one array for each axis.

    Under `ta.jit`, give `size`: the result is cut to that length, or filled up with zeros.

    >>> print(*nonzero([[0, 3], [5, 0]]))
    [0 1] [1 0]
    """
    mask = core.astype(x, bool)
    if mask.ndim == 0:
        raise ValueError("nonzero needs an array with at least one axis")
    if size is None:
        require_values(mask, "nonzero", "Fix it with size=, or use tnp.where(condition, a, b).")
        size = int(core.sum(mask))
    flat = core.astype(true_positions(ravel(mask), size), np.int64)
    indices = []
    for length in reversed(mask.shape[1:]):
        indices.append(flat % max(length, 1))
        flat = flat // max(length, 1)
    return flat, *reversed(indices)


@placed
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where `condition` holds, and `x2` elsewhere. With the condition alone, this is `nonzero`.

    >>> print(where([True, False], 1.5, [7, 8]))
    [1.5 8. ]
    """
    if (x1 is None) != (x2 is None):
        raise ValueError("where needs either both or neither of x1 and x2")
    return nonzero(condition) if x1 is None else core.where(condition, x1, x2)


@placed
def take(x: Any, indices: Any, /, axis: int | None = None) -> Array:
    """The elements at `indices` along `axis`.

    >>> print(take([10, 20, 30], [2, -3]))
    [30 10]
    """
    x, axis = along_axis(x, axis)
    return core.gather(x, checked_indices(indices, x.shape[axis], axis), axis)


@placed
def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Array:
    """Like `take`, with other indices for each line along `axis`, such as those from `argsort`.

    >>> print(take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).T)
    [[2 3]]
    """
    x, axis = along_axis(x, axis)
    indices = checked_indices(indices, x.shape[axis], axis)
    if indices.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis: shapes {x.shape} and {indices.shape} differ in their number of axes"
        )
    return core.gather_along_axis(x, indices, axis)


def complex_keys(z: Array) -> tuple[Array, Array, Array]:
    """What complex numbers are ordered by, the most significant first."""
    return core.isnan(z), core.real(z), core.imag(z)


def _precedes(a: Array, b: Array) -> Array:
    """The order of `sort`, in which NaN is last."""
    if a.dtype.kind != "c":
        return (a < b) | (core.isnan(b) & ~core.isnan(a))
    *leading, last = zip(complex_keys(a), complex_keys(b), strict=True)
    result = _precedes(*last)
    for first, second in reversed(leading):
        result = _precedes(first, second) | (~_precedes(second, first) & result)
    return result


def _bisect(ordered: Array, values: Array, *, side: str) -> Array:
    """Build each answer bit by bit, from the highest: all values take the same number of steps."""
    length = len(ordered)
    dtype = np.int32 if length < 2**30 else np.int64

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        passed, stride = state
        probe = core.gather(ordered, passed + stride - 1)
        passes = _precedes(probe, values) if side == "left" else ~_precedes(values, probe)
        return core.where(passes & (passed + stride <= length), passed + stride, passed), stride >> 1

    steps = length.bit_length()
    start = core.zeros(values.shape, dtype), core.asarray((1 << steps) >> 1, dtype)
    return core.astype(core.fori_loop(0, steps, step, start)[0], np.int64)


@placed
def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Array:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after them for "right".

    >>> print(searchsorted([10, 20, 30], [20, 25]))
    [1 2]
    """
    if side not in ("left", "right"):
        raise ValueError(f'searchsorted: side must be "left" or "right", not {side!r}')
    # As in NumPy, a Python number keeps its own precision here.
    x1, x2 = core.asarray(x1), core.asarray(x2)
    if x1.ndim != 1:
        raise ValueError(f"searchsorted needs a sorted vector, but got shape {x1.shape}")
    dtype = np.result_type(x1.dtype, x2.dtype)
    ordered = x1 if sorter is None else take(x1, sorter)
    return run_fused(_bisect, core.astype(ordered, dtype), core.astype(x2, dtype), side=side)
