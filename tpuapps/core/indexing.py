"""Reading and replacing parts of arrays.

Compiled code cannot raise, so a traced index that is out of range is clamped on reading and dropped on writing.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps.core.array import Array
from tpuapps.core.conversion import Operand, as_operand, asarray, astype, iota, result_type, zeros
from tpuapps.core.dispatch import bind
from tpuapps.core.elementwise import where
from tpuapps.core.shapes import broadcast_to, flip, moveaxis, reshape


def _as_indices(indices: Any) -> Operand:
    """Indices as int32, or as int64 if they are wider."""
    dtype = result_type(indices)
    if dtype.kind not in "iu":
        raise IndexError(f"arrays used as indices must be of integer type, not {dtype}")
    return as_operand(indices, np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64))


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


def _is_traced(entry: Any) -> bool:
    return isinstance(entry, Array) and entry.traced


def _is_basic(entry: Any) -> bool:
    is_integer = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
    return is_integer or entry is None or entry is Ellipsis or isinstance(entry, slice)


def _result_shape(shape: tuple[int, ...], key: tuple[Any, ...]) -> tuple[int, ...]:
    """Let NumPy work out the shape of `x[key]`, and raise its errors."""
    concrete = tuple(np.broadcast_to(np.zeros((), e.dtype), e.shape) if _is_traced(e) else e for e in key)
    return np.broadcast_to(np.False_, shape)[concrete].shape


def _expand(key: tuple[Any, ...], ndim: int) -> list[Any]:
    """One entry for each axis, with Nones kept and the ellipsis spelled out."""
    missing = [slice(None)] * (ndim - sum(entry is not None and entry is not Ellipsis for entry in key))
    for position, entry in enumerate(key):
        if entry is Ellipsis:
            return [*key[:position], *missing, *key[position + 1 :]]
    return [*key, *missing]


def _select(x: Array, entries: Sequence[Any]) -> Array:
    """Apply one slice or integer to each axis. No axis is removed."""
    ranges = [
        range(size)[entry] if isinstance(entry, slice) else range(entry % size, entry % size + 1)
        for entry, size in zip(entries, x.shape, strict=True)
    ]
    if not all(ranges):
        return zeros([len(r) for r in ranges], x.dtype)
    backward = [axis for axis, r in enumerate(ranges) if r.step < 0]
    rising = [r[::-1] if r.step < 0 else r for r in ranges]
    if tuple(map(len, rising)) != x.shape:
        starts, stops, steps = zip(*((r[0], r[-1] + 1, r.step) for r in rising), strict=True)
        x = bind("slice", x, starts=starts, stops=stops, steps=steps)
    return flip(x, backward)


def _without_masks(key: tuple[Any, ...]) -> tuple[Any, ...]:
    entries: list[Any] = []
    for entry in key:
        if _is_traced(entry) and entry.dtype == bool:
            entry.require_concrete("the number of true elements")
        if not _is_basic(entry) and not _is_traced(entry):
            entry = np.asarray(entry, dtype=None if np.size(entry) or hasattr(entry, "dtype") else np.intp)
        is_mask = isinstance(entry, np.ndarray) and entry.dtype == bool
        entries.extend(np.nonzero(entry) if is_mask else [entry])
    return tuple(entries)


def getitem(x: Array, key: Any) -> Array:
    """`x[key]`, with NumPy's basic and advanced indexing."""
    key = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, key)):
        shape = _result_shape(x.shape, key)
        return reshape(_select(x, [e for e in _expand(key, x.ndim) if e is not None]), shape)

    key = _without_masks(key)
    shape = _result_shape(x.shape, key)
    entries = [entry for entry in _expand(key, x.ndim) if entry is not None]
    picked = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    x = _select(x, [entry if isinstance(entry, slice) else slice(None) for entry in entries])

    # Merge the indexed axes into one, and gather along it.
    sizes = [x.shape[axis] for axis in picked]
    width = np.dtype(np.int32 if math.prod(sizes) < 2**31 else np.int64)
    flat: Any = 0
    for axis, size in zip(picked, sizes, strict=True):
        index = as_operand(entries[axis], width)
        flat = flat * size + (
            where(index < 0, index + size, index) if _is_traced(index) else index % max(size, 1)
        )
    # NumPy leaves the new axes in place if the indices stand together, and else puts them first.
    positions = [
        n for n, entry in enumerate(key) if not (isinstance(entry, slice) or entry is None or entry is ...)
    ]
    front = picked[0] if positions[-1] - positions[0] == len(positions) - 1 else 0
    x = moveaxis(x, picked, range(front, front + len(picked)))
    x = reshape(x, (*x.shape[:front], math.prod(sizes), *x.shape[front + len(picked) :]))
    return reshape(gather(x, flat, front), shape)


class Updater:
    """What `x.at` and `x.at[key]` give. Each method returns a changed copy of `x`."""

    def __init__(self, x: Array, key: Any = Ellipsis) -> None:
        self._x = x
        self._key = key if isinstance(key, tuple) else (key,)

    def __getitem__(self, key: Any) -> "Updater":
        return Updater(self._x, key)

    def set(self, values: Any) -> Array:
        x, key = self._x, self._key
        if all(_is_basic(e) and (not isinstance(e, slice) or e.step in (None, 1)) for e in key) and x.ndim:
            update = broadcast_to(as_operand(values, x.dtype), _result_shape(x.shape, key))
            entries = zip((e for e in _expand(key, x.ndim) if e is not None), x.shape, strict=True)
            spans = [range(n)[e] if isinstance(e, slice) else range(e % n, e % n + 1) for e, n in entries]
            return dynamic_update_slice(x, reshape(update, [*map(len, spans)]), [s.start for s in spans])
        return self._merge(values, "set")

    def add(self, values: Any) -> Array:
        return self._merge(values, "add")

    def multiply(self, values: Any) -> Array:
        return self._merge(values, "mul")

    def min(self, values: Any) -> Array:
        return self._merge(values, "min")

    def max(self, values: Any) -> Array:
        return self._merge(values, "max")

    def _merge(self, values: Any, how: str) -> Array:
        x = self._x
        positions = reshape(iota(x.size, np.int32 if x.size < 2**31 else np.int64), x.shape)[self._key]
        return reshape(scatter(reshape(x, -1), positions, values, how), x.shape)
