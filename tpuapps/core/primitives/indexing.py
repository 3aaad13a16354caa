"""Gathering, scattering, and windows at traced positions. Only `checked_indices` minds an index's range."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps import core
from tpuapps.core import checks
from tpuapps.core.array import Array
from tpuapps.core.dispatch import bind
from tpuapps.core.primitives.conversion import Operand, as_operand, asarray, astype, result_type, zeros
from tpuapps.core.primitives.elementwise import where
from tpuapps.core.primitives.shapes import broadcast_to, moveaxis, reshape


def _as_indices(indices: Any) -> Operand:
    """Indices as int32, or as int64 if they are wider."""
    dtype = result_type(indices)
    if dtype.kind not in "iu":
        raise IndexError(f"arrays used as indices must be of integer type, not {dtype}")
    return as_operand(indices, np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64))


def out_of_bounds(axis: int, size: int, index: float) -> NoReturn:
    raise IndexError(f"index {int(index)} is out of bounds for axis {axis} with size {size}")


def checked_indices(indices: Any, size: int, axis: int) -> Operand:
    """Indices as NumPy reads them: negative ones count from the end, and all must be in range."""
    given = as_operand(indices)
    if given.size == 0:
        return np.zeros(given.shape, np.int32)
    indices = _as_indices(given)
    if isinstance(given, Array) and given.traced and size:
        if checks.checks_indices():
            low, high = core.min(given), core.max(given)
            checks.require(
                (low >= -size) & (high < size), where(high < size, low, high), out_of_bounds, axis, size
            )
        return indices if given.dtype.kind == "u" else where(indices < 0, indices + size, indices)
    host = np.asarray(given) if size else np.zeros(1, int)
    lowest, highest = int(host.min()), int(host.max())
    if lowest < -size or highest >= size:
        out_of_bounds(axis, size, highest if highest >= size else lowest)
    if isinstance(given, Array) and lowest >= 0:
        return indices
    return host.astype(np.int32 if size < 2**31 else np.int64) % size


def gather(x: Any, indices: Any, axis: int = 0) -> Array:
    """`np.take`, with indices clamped into [0, size): a negative one does not count from the end."""
    x, indices = as_operand(x), _as_indices(indices)
    axis = normalize_axis_index(axis, x.ndim)
    if x.size == 0 or indices.size == 0:
        return zeros(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)
    return bind("take", x, indices, axis=axis)


def gather_along_axis(x: Any, indices: Any, axis: int = -1) -> Array:
    """`np.take_along_axis`, with indices clamped into [0, size)."""
    x, indices = moveaxis(x, axis, -1), moveaxis(_as_indices(indices), axis, -1)
    leading = np.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    if x.size == 0 or indices.size == 0:
        return moveaxis(zeros(leading + indices.shape[-1:], x.dtype), -1, axis)
    x, indices = (broadcast_to(part, leading + part.shape[-1:]) for part in (x, indices))
    return moveaxis(bind("take_along_last", x, indices), -1, axis)


def scatter(x: Any, indices: Any, updates: Any, how: str = "set") -> Array:
    """A copy of `x` with `updates[i]` merged into row `indices[i]`; rows outside [0, len(x)) are dropped.

    `how` is "set", "add", "mul", "min" or "max". Of two updates that "set" one row, either may win.
    """
    x, indices = asarray(x), asarray(_as_indices(indices))
    updates = broadcast_to(as_operand(updates, x.dtype), indices.shape + x.shape[1:])
    if x.size == 0 or indices.size == 0:
        return x
    if x.dtype == bool:
        merged = scatter(astype(x, np.int32), indices, astype(updates, np.int32), how)
        return astype(merged, bool)
    return bind("scatter", x, reshape(indices, -1), reshape(updates, (-1, *x.shape[1:])), how=how)


def _starts(x: Array, starts: Sequence[Any], sizes: tuple[int, ...]) -> list[Operand]:
    if not len(starts) == len(sizes) == x.ndim or any(np.greater(sizes, x.shape)):
        raise ValueError(f"a window of shape {sizes} at {len(starts)} starts does not fit in shape {x.shape}")
    return [as_operand(start, np.dtype(np.int32)) for start in starts]


def dynamic_slice(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Array:
    """The window of fixed `sizes` at `starts`, which may be traced. A window that sticks out is moved in."""
    x, sizes = asarray(x), tuple(sizes)
    return bind("dynamic_slice", x, *_starts(x, starts, sizes), sizes=sizes)


def dynamic_update_slice(x: Any, update: Any, starts: Sequence[Any]) -> Array:
    """A copy of `x` with `update` written at `starts`, placed as in `dynamic_slice`."""
    x = asarray(x)
    update = as_operand(update, x.dtype)
    return bind("dynamic_update_slice", x, update, *_starts(x, starts, update.shape))


def dynamic_slice_axis(x: Array, start: Any, size: int, axis: int = 0) -> Array:
    """`dynamic_slice` along one axis."""
    starts, sizes = [0] * x.ndim, list(x.shape)
    starts[axis], sizes[axis] = start, size
    return dynamic_slice(x, starts, sizes)


def dynamic_update_axis(x: Array, update: Any, start: Any, axis: int = 0) -> Array:
    """`dynamic_update_slice` along one axis."""
    starts = [0] * x.ndim
    starts[axis] = start
    return dynamic_update_slice(x, update, starts)
