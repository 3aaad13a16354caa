"""Reductions and running totals. NaN in gives NaN out."""

import builtins
import math
import operator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes
from tpuapps.core.primitives.reductions import widened
from tpuapps.core.primitives.shapes import Axes, axis_tuple
from tpuapps.numpy.manipulation import along_axis
from tpuapps.numpy.support import placed


@placed
def sum(x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The sum. Integers are summed in 64 bits unless `dtype` says otherwise.

    >>> print(sum([[1, 2], [3, 4]], axis=0))
    [4 6]
    """
    return core.sum(x, axis, dtype, keepdims)


@placed
def prod(x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The product, in the same dtype as `sum`.

    >>> print(prod([2, 3, 4]))
    24
    """
    return core.prod(x, axis, dtype, keepdims)


@placed
def max(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The largest element.

    >>> print(max([1, np.nan, 2]))
    nan
    """
    return core.max(x, axis, keepdims)


@placed
def min(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The smallest element.

    >>> print(min([3, 1, 2]))
    1
    """
    return core.min(x, axis, keepdims)


@placed
def all(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """Whether no element is zero.

    >>> print(all([1, 0]))
    False
    """
    return core.all(x, axis, keepdims)


@placed
def any(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """Whether some element is not zero.

    >>> print(any([1, 0]))
    True
    """
    return core.any(x, axis, keepdims)


def _count(x: Array, axis: Axes | None) -> int:
    return math.prod(x.shape[index] for index in axis_tuple(axis, x.ndim))


def for_averaging(x: Any, dtype: Any) -> tuple[Array, np.dtype]:
    """`x` in a dtype wide enough for its sum and its count, and the dtype of its mean."""
    x = core.asarray(x)
    result = core.result_type(x.dtype, 1.0) if dtype is None else dtypes.as_dtype(dtype)
    return core.astype(x, np.result_type(result, np.float32)), result


def divided(total: Array, count: Any) -> Array:
    """`total` over a real `count`, in the dtype of `total`."""
    if total.dtype.kind == "c":
        return core.complex(divided(core.real(total), count), divided(core.imag(total), count))
    return total / (core.astype(count, total.dtype) if isinstance(count, Array) else count)


def lost_degrees(correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"correction={correction} and ddof={ddof} mean the same: give only one.")
    return float(correction or ddof)


@placed
def mean(x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The arithmetic mean; float64 for integers.

    >>> print(mean([1, 2]))
    1.5
    """
    x, dtype = for_averaging(x, dtype)
    return core.astype(divided(core.sum(x, axis, keepdims=keepdims), _count(x, axis)), dtype)


def _variance(
    x: Any, axis: Axes | None, dtype: Any, keepdims: bool, correction: float, ddof: float
) -> tuple[Array, np.dtype]:
    x, dtype = for_averaging(x, dtype)
    # Subtracting the mean first avoids the cancellation in mean(x²) − mean(x)².
    deviations = x - mean(x, axis, keepdims=True)
    squares = core.sum(core.real(deviations * core.conj(deviations)), axis, keepdims=keepdims)
    degrees = builtins.max(_count(x, axis) - lost_degrees(correction, ddof), 0)
    return divided(squares, degrees), np.empty(0, dtype).real.dtype


@placed
def var(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    """The squared deviations from the mean, over their number less `correction` (or NumPy's `ddof`).

    >>> print(var([1e9 + 1, 1e9 + 2, 1e9 + 3], ddof=1))
    1.0
    """
    return core.astype(*_variance(x, axis, dtype, keepdims, correction, ddof))


@placed
def std(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    """The square root of `var`.

    >>> print(std([1, 5]))
    2.0
    """
    variance, dtype = _variance(x, axis, dtype, keepdims, correction, ddof)
    return core.astype(core.sqrt(variance), dtype)


def _running(x: Any, how: str, axis: int | None, dtype: Any, include_initial: bool) -> Array:
    x, axis = along_axis(widened(x, dtype), axis)
    widths = [(int(include_initial and index == axis), 0) for index in range(x.ndim)]
    return core.pad_constant(core.accumulate(x, how, axis), widths, int(how == "mul"))


def _require_axis(x: Any, axis: int | None, caller: str) -> None:
    if axis is None and np.ndim(x) > 1:
        raise ValueError(f"{caller} needs `axis` for an array of shape {np.shape(x)}")


@placed
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sum along `axis`, in the same dtype as `sum`.

    >>> print(cumulative_sum([1, 2, 3], include_initial=True))
    [0 1 3 6]
    """
    _require_axis(x, axis, "cumulative_sum")
    return _running(x, "add", axis, dtype, include_initial)


@placed
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running product along `axis`.

    >>> print(cumulative_prod([2, 3], include_initial=True))
    [1 2 6]
    """
    _require_axis(x, axis, "cumulative_prod")
    return _running(x, "mul", axis, dtype, include_initial)


@placed
def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Array:
    """The running sum along `axis`, or over the flattened array.

    >>> print(cumsum([[1, 2], [3, 4]]))
    [ 1  3  6 10]
    """
    return _running(x, "add", axis, dtype, False)


@placed
def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Array:
    """The running product along `axis`, or over the flattened array.

    >>> print(cumprod([2, 3, 4]))
    [ 2  6 24]
    """
    return _running(x, "mul", axis, dtype, False)


@placed
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    """The differences between neighbours along `axis`, taken `n` times.

    >>> print(diff([1, 4, 9], prepend=0))
    [1 3 5]
    """
    if operator.index(n) < 0:
        raise ValueError(f"diff: the order must be non-negative, but is {n}")
    if n == 0:
        return core.asarray(x)
    x, axis = along_axis(x, axis)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [part for part in (prepend, x, append) if part is not None]
    x = core.concat([part if np.ndim(part) else core.broadcast_to(part, edge) for part in parts], axis)
    subtract = core.not_equal if x.dtype == bool else core.subtract
    for _ in range(n):
        x = subtract(core.slice_axis(x, 1, None, axis), core.slice_axis(x, None, -1, axis))
    return x
