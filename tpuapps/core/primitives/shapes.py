"""Rearranging arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tpuapps.core.array import Array
from tpuapps.core.dispatch import bind
from tpuapps.core.primitives.conversion import Shape, as_operand, as_shape, asarray, promote

Axes = int | Sequence[int]


def stand_in(x: Array) -> np.ndarray:
    """An array of this shape that takes no memory, on which NumPy works out shapes and errors."""
    return np.broadcast_to(np.False_, x.shape)


def axis_tuple(axis: Axes | None, ndim: int) -> tuple[int, ...]:
    """Non-negative axes. None means all of them."""
    return normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)


def reshape(x: Any, shape: Shape) -> Array:
    x, sizes = asarray(x), as_shape(shape)
    if any(size < 0 for size in sizes) or math.prod(sizes) != x.size:
        sizes = stand_in(x).reshape(sizes).shape
    return x if sizes == x.shape else bind("reshape", x, shape=sizes)


def axis_order(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    order = tuple(reversed(range(ndim))) if axes is None else normalize_axis_tuple(axes, ndim)
    if len(order) != ndim:
        raise ValueError(f"axes {order} don't match an array of {ndim} dimensions")
    return order


def transpose(x: Any, axes: Sequence[int] | None = None) -> Array:
    x = asarray(x)
    order = axis_order(axes, x.ndim)
    return x if order == tuple(range(x.ndim)) else bind("transpose", x, axes=order)


def moveaxis(x: Any, source: Axes, destination: Axes) -> Array:
    x = asarray(x)
    # Give each axis its number as its length, and let NumPy move them.
    return transpose(x, np.moveaxis(np.empty(range(x.ndim), bool), source, destination).shape)


def swapaxes(x: Any, axis1: int, axis2: int) -> Array:
    x = asarray(x)
    return transpose(x, np.swapaxes(np.empty(range(x.ndim), bool), axis1, axis2).shape)


def expand_dims(x: Any, axis: Axes = 0) -> Array:
    x = asarray(x)
    return reshape(x, np.expand_dims(stand_in(x), axis).shape)


def squeeze(x: Any, axis: Axes | None = None) -> Array:
    x = asarray(x)
    return reshape(x, np.squeeze(stand_in(x), axis).shape)


def broadcast_to(x: Any, shape: Shape) -> Array:
    x = asarray(x)
    sizes = np.broadcast_to(stand_in(x), as_shape(shape)).shape
    return x if sizes == x.shape else bind("broadcast_to", x, shape=sizes)


def flip(x: Any, axis: Axes | None = None) -> Array:
    x = asarray(x)
    axes = axis_tuple(axis, x.ndim)
    return bind("flip", x, axes=axes) if axes else x


def concat(arrays: Sequence[Any], axis: int = 0) -> Array:
    if not len(arrays):
        raise ValueError("need at least one array to concatenate")
    operands = promote(*arrays)
    axis = normalize_axis_index(axis, operands[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in operands}) > 1:
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ValueError(f"arrays joined along axis {axis} must match on every other axis, but have {shapes}")
    filled = [x for x in operands if x.shape[axis]] or operands[:1]
    return asarray(filled[0]) if len(filled) == 1 else bind("concat", *filled, axis=axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    return concat([expand_dims(x, axis) for x in promote(*arrays)] if len(arrays) else [], axis)


def stretch(x: Any, count: int, axis: int, whole: bool = False) -> Array:
    """Repeat each element along `axis`, or else the `whole` axis, `count` times."""
    x = asarray(x)
    if count < 0:
        raise ValueError(f"cannot repeat a negative number of times: {count}")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = (*before, *((count, length) if whole else (length, count)), *after)
    repeated = broadcast_to(expand_dims(x, axis if whole else axis + 1), spread)
    return reshape(repeated, (*before, length * count, *after))


def slice_axis(x: Any, start: int | None, stop: int | None, axis: int = 0) -> Array:
    """`x[start:stop]` along one axis."""
    x = asarray(x)
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (slice(start, stop),)].copy()


def roll(x: Any, shift: int, axis: int) -> Array:
    x = asarray(x)
    cut = -shift % max(x.shape[axis], 1)
    return concat([slice_axis(x, cut, None, axis), slice_axis(x, 0, cut, axis)], axis)


def pad_constant(x: Any, widths: Sequence[tuple[int, int]], value: Any = 0) -> Array:
    """Surround `x` with `value`; `widths` has a (before, after) pair for every axis."""
    x = asarray(x)
    pairs = tuple((int(low), int(high)) for low, high in widths)
    if len(pairs) != x.ndim or any(min(pair) < 0 for pair in pairs):
        raise ValueError(f"padding needs one pair of widths ≥ 0 for each axis of {x.shape}, but got {pairs}")
    return bind("pad", x, as_operand(value, x.dtype), widths=pairs) if any(map(any, pairs)) else x


def pad_to_multiple(x: Array, multiple: int, axis: int = -1, value: Any = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return pad_constant(x, widths, value)


def split_axis(x: Array, size: int, axis: int = -1, value: Any = 0) -> Array:
    """Pad an axis to a multiple of `size`, and make two axes of it: (blocks, size)."""
    x = pad_to_multiple(x, size, axis, value)
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
