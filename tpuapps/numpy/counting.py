"""Counting by bins, through the segment sums of `ops`."""

import operator
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.core.errors import UnsupportedError
from tpuapps.numpy.support import placed, require_values


@placed
def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Array:
    """How often each of 0, 1, 2, ... occurs in `x`, or the sum of its weights.

    Under `ta.jit`, give `length`: the result has that many bins, and values outside them are left out.

    >>> print(bincount([0, 2, 2]))
    [1 0 2]
    """
    x = core.asarray(x, np.int64 if np.size(x) == 0 else None)
    if x.dtype.kind not in "biu":
        raise TypeError(f"bincount needs integers, not {x.dtype}. Use histogram for other numbers.")
    if x.ndim != 1 or (weights is not None and np.shape(weights) != x.shape):
        given = f"{x.shape}" if weights is None else f"{x.shape} and {np.shape(weights)}"
        raise ValueError(f"bincount needs a vector, and weights of the same length, but got shape {given}")
    if operator.index(minlength) < 0:
        raise ValueError(f"bincount: minlength must not be negative, but is {minlength}")
    bins = core.astype(x, np.int8) if x.dtype == bool else x
    if length is None:
        require_values(x, "bincount", "Fix it with length=.")
        if x.size and (lowest := int(core.min(bins))) < 0:
            raise ValueError(f"bincount cannot count negative values, such as {lowest}")
        length = max(minlength, int(core.max(bins)) + 1 if x.size else 0)
    if weights is None:
        return ops.segment_count(bins, length)
    return ops.segment_sum(core.asarray(weights, np.float64), bins, length)


@placed
def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """The counts in each bin, and their edges, as `numpy.histogram`. `bins` is a count or the edges.

    >>> print(*histogram([1, 2, 2, 4], bins=3))
    [1 2 1] [1. 2. 3. 4.]
    """
    if isinstance(bins, str):
        raise UnsupportedError(
            f"histogram has no rule {bins!r} on a device. Give a number of bins, or edges."
        )
    weights = None if weights is None else core.asarray(weights)
    counts, edges = map(core.asarray, ops.histogram(core.asarray(x), bins, range, weights))
    if density:
        counts = counts / core.astype(edges[1:] - edges[:-1], np.float64) / core.sum(counts)
    return counts, edges
