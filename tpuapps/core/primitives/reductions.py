"""Sums, extremes, running totals and sorting along axes."""

import builtins
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps.core import dtypes
from tpuapps.core.array import Array
from tpuapps.core.control import fori_loop
from tpuapps.core.dispatch import ambient, bind
from tpuapps.core.primitives.conversion import asarray, astype, full, iota
from tpuapps.core.primitives.elementwise import add, isnan, maximum, minimum, multiply, require_order, where
from tpuapps.core.primitives.indexing import dynamic_slice_axis
from tpuapps.core.primitives.shapes import Axes, axis_tuple, broadcast_to, concat, moveaxis, reshape

_IDENTITIES = {"add": 0, "mul": 1}
_MERGES = {"add": add, "mul": multiply, "min": minimum, "max": maximum}
# A TPU's compiler takes tens of seconds over its own running total of so many 64-bit values.
_LONG_ON_A_TPU = 1 << 16
_is_fencing: ContextVar[bool] = ContextVar("tpuapps.is_fencing", default=False)


@contextlib.contextmanager
def fencing_reductions() -> Iterator[None]:
    """For a program that will be compiled elsewhere, without the options that keep XLA's sums right."""
    token = _is_fencing.set(True)
    try:
        yield
    finally:
        _is_fencing.reset(token)


def fenced(x: Array) -> Array:
    """`x` as the operand of a reduction.

    On a CPU, XLA gives a reduction and the steps before it to YNNPACK, which gets broadcasts and some
    products wrong there. It takes no choice, so one that is never made leaves it the reduction alone.
    """
    if not _is_fencing.get() or x.dtype.kind in "bc":
        return x
    ramp = reshape(iota(x.size, x.dtype), x.shape)  # without it, the choice moves before a broadcast
    return where((x < ramp) & (x > ramp), 0, x)


def _reduce(x: Array, how: str, axis: Axes | None, keepdims: bool) -> Array:
    axes = tuple(sorted(axis_tuple(axis, x.ndim)))
    kept = [1 if index in axes else n for index, n in enumerate(x.shape) if keepdims or index not in axes]
    if builtins.any(x.shape[index] == 0 for index in axes):
        if how not in _IDENTITIES and x.dtype != bool:
            raise ValueError(f"zero-size array to reduction operation {how}imum which has no identity")
        return full(kept, _IDENTITIES.get(how, how == "min"), x.dtype)
    if how in _IDENTITIES and (x.dtype == bool or (dtypes.kind(x.dtype) == "f" and x.itemsize == 2)):
        # 16 bits stop counting at 2,048 or sooner.
        return astype(_reduce(astype(x, np.float32), how, axis, keepdims), x.dtype)
    return reshape(bind("reduce", fenced(x), how=how, axes=axes), kept) if axes else x


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """As in NumPy, integers are summed in 64 bits."""
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def widened(x: Any, dtype: Any) -> Array:
    x = asarray(x)
    return astype(x, sum_dtype(x.dtype) if dtype is None else dtype)


def sum(x: Any, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _reduce(widened(x, dtype), "add", axis, keepdims)


def prod(x: Any, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _reduce(widened(x, dtype), "mul", axis, keepdims)


def any(x: Any, axis: Axes | None = None, keepdims: bool = False) -> Array:
    return _reduce(astype(x, bool), "max", axis, keepdims)


def all(x: Any, axis: Axes | None = None, keepdims: bool = False) -> Array:
    return _reduce(astype(x, bool), "min", axis, keepdims)


def _extreme(x: Any, how: str, axis: Axes | None, keepdims: bool, has_nan: bool) -> Array:
    x = asarray(x)
    require_order(f"{how}imum", x.dtype)
    result = _reduce(x, how, axis, keepdims)
    if has_nan and dtypes.kind(x.dtype) == "f":  # XLA's reductions drop NaN at some sizes
        return where(any(isnan(x), axis, keepdims), np.nan, result)
    return result


def max(x: Any, axis: Axes | None = None, keepdims: bool = False, *, has_nan: bool = True) -> Array:
    """The maximum, NaN if any element is. `has_nan=False` promises there is none, and saves a pass."""
    return _extreme(x, "max", axis, keepdims, has_nan)


def min(x: Any, axis: Axes | None = None, keepdims: bool = False, *, has_nan: bool = True) -> Array:
    return _extreme(x, "min", axis, keepdims, has_nan)


def _position(x: Any, name: str, axis: int, dtype: Any) -> Array:
    x = asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    require_order(name, x.dtype)
    if x.shape[axis] == 0:
        raise ValueError(f"attempt to get {name} of an empty sequence")
    position = bind(name, astype(x, np.int8) if x.dtype == bool else x, axis=axis)
    if dtypes.kind(x.dtype) == "f":
        position = where(any(isnan(x), axis), _position(isnan(x), "argmax", axis, np.int32), position)
    return astype(position, dtype)


def argmax(x: Any, axis: int = -1, dtype: Any = np.int32) -> Array:
    """Where the first maximum is along `axis`, or the first NaN."""
    return _position(x, "argmax", axis, dtype)


def argmin(x: Any, axis: int = -1, dtype: Any = np.int32) -> Array:
    return _position(x, "argmin", axis, dtype)


def _by_doubling(x: Array, how: str) -> Array:
    """The running totals along the last axis. Each trip of the loop doubles how far back they reach."""
    length = x.shape[-1]

    def widen(trip: Array, totals: Array) -> Array:
        reach = 1 << trip
        earlier = dynamic_slice_axis(concat([totals, totals], -1), length - reach, length, -1)
        return where(iota(length) >= reach, _MERGES[how](earlier, totals), totals)

    return fori_loop(0, (length - 1).bit_length(), widen, x)


def accumulate(x: Any, how: str, axis: int = -1) -> Array:
    """The running "add", "mul", "min" or "max" along `axis`, in the dtype of `x`."""
    x = asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    if x.dtype == bool:
        return astype(accumulate(astype(x, np.int8), "max" if how in ("add", "max") else "min", axis), bool)
    if x.dtype.itemsize > 4 and x.shape[axis] >= _LONG_ON_A_TPU and x.size and ambient.emulates_64_bit():
        return moveaxis(_by_doubling(moveaxis(x, axis, -1), how), -1, axis)
    return bind("accumulate", x, how=how, axis=axis) if x.size else x


def sort_together(*arrays: Any, keys: int = 1, axis: int = -1) -> tuple[Array, ...]:
    """Reorder arrays of one shape by the first `keys` of them, stably, with NaN last."""
    operands = [moveaxis(x, axis, -1) for x in arrays]
    for key in operands[:keys]:
        require_order("sorting", key.dtype)
    ordered = bind("sort", *operands, keys=keys) if operands[0].size else operands
    return tuple(moveaxis(x, -1, axis) for x in ordered)


def sort(x: Any, axis: int = -1) -> Array:
    return sort_together(x, axis=axis)[0]


def argsort(x: Any, axis: int = -1, dtype: Any = np.int32) -> Array:
    x = moveaxis(x, axis, -1)
    order = sort_together(x, broadcast_to(iota(x.shape[-1]), x.shape))[1]
    return astype(moveaxis(order, -1, axis), dtype)
