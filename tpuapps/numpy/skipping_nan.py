"""Reductions that leave NaN out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.primitives.shapes import Axes
from tpuapps.numpy import searching, statistics
from tpuapps.numpy.requirements import require
from tpuapps.numpy.support import placed


def _filled(a: Any, value: float) -> Array:
    a = core.asarray(a)
    return a if a.dtype.kind in "biu" else core.where(core.isnan(a), value, a)


@placed
def nansum(a: Any, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The sum, with NaN as 0.

    >>> print(nansum([1, np.nan, 2]))
    3.0
    """
    return core.sum(_filled(a, 0), axis, dtype, keepdims)


@placed
def nanprod(a: Any, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The product, with NaN as 1.

    >>> print(nanprod([3, np.nan, 2]))
    6.0
    """
    return core.prod(_filled(a, 1), axis, dtype, keepdims)


@placed
def nancumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    """The running sum, with NaN as 0.

    >>> print(nancumsum([1, np.nan, 2]))
    [1. 1. 3.]
    """
    return statistics.cumsum(_filled(a, 0), axis, dtype)


@placed
def nancumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    """The running product, with NaN as 1.

    >>> print(nancumprod([3, np.nan, 2]))
    [3. 3. 6.]
    """
    return statistics.cumprod(_filled(a, 1), axis, dtype)


def _extreme(find: Callable[..., Array], a: Any, worst: float, axis: Axes | None, keepdims: bool) -> Array:
    a = core.asarray(a)
    found = find(_filled(a, worst), axis, keepdims, has_nan=False)
    if a.dtype.kind in "biu":
        return found
    return core.where(core.all(core.isnan(a), axis, keepdims), math.nan, found)


@placed
def nanmax(a: Any, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The largest element. It is NaN only if all are.

    >>> print(nanmax([1, np.nan, 2]))
    2.0
    """
    return _extreme(core.max, a, -math.inf, axis, keepdims)


@placed
def nanmin(a: Any, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The smallest element. It is NaN only if all are.

    >>> print(nanmin([1, np.nan, 2]))
    1.0
    """
    return _extreme(core.min, a, math.inf, axis, keepdims)


def _position(find: Callable[..., Array], a: Any, worst: float, axis: int | None, keepdims: bool) -> Array:
    a = core.asarray(a)
    found = find(_filled(a, worst), axis, keepdims=keepdims)
    require(core.any(~core.isnan(a), axis), ValueError(f"nan{find.__name__}: All-NaN slice encountered"))
    return found


@placed
def nanargmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the first maximum is. A slice of nothing but NaN raises ValueError.

    >>> print(nanargmax([1, np.nan, 2]))
    2
    """
    return _position(searching.argmax, a, -math.inf, axis, keepdims)


@placed
def nanargmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the first minimum is. A slice of nothing but NaN raises ValueError.

    >>> print(nanargmin([np.nan, 1, 2]))
    1
    """
    return _position(searching.argmin, a, math.inf, axis, keepdims)


@placed
def nanmean(a: Any, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The mean of the elements that are not NaN.

    >>> print(nanmean([1, np.nan, 2]))
    1.5
    """
    a, dtype = statistics.for_averaging(a, dtype)
    count = core.sum(~core.isnan(a), axis, keepdims=keepdims)
    return core.astype(statistics.divided(nansum(a, axis, keepdims=keepdims), count), dtype)


def _variance(
    a: Any, axis: Axes | None, dtype: Any, keepdims: bool, correction: float, ddof: float
) -> tuple[Array, np.dtype]:
    a, dtype = statistics.for_averaging(a, dtype)
    deviations = core.where(core.isnan(a), 0, a - nanmean(a, axis, keepdims=True))
    squares = core.sum(core.real(deviations * core.conj(deviations)), axis, keepdims=keepdims)
    degrees = core.sum(~core.isnan(a), axis, keepdims=keepdims) - statistics.lost_degrees(correction, ddof)
    variance = core.where(degrees > 0, statistics.divided(squares, degrees), math.nan)
    return variance, np.empty(0, dtype).real.dtype


@placed
def nanvar(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0.0,
) -> Array:
    """The variance of the elements that are not NaN.

    >>> print(nanvar([1, np.nan, 5]))
    4.0
    """
    return core.astype(*_variance(a, axis, dtype, keepdims, correction, ddof))


@placed
def nanstd(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0.0,
) -> Array:
    """The square root of `nanvar`.

    >>> print(nanstd([1, np.nan, 5]))
    2.0
    """
    variance, dtype = _variance(a, axis, dtype, keepdims, correction, ddof)
    return core.astype(core.sqrt(variance), dtype)
