"""NumPy's indexing: `x[key]`, and `x.at[key]` for changed copies.

A traced index out of range is clamped on reading and dropped on writing. `core.checks` reports it later.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps.core import dtypes
from tpuapps.core.array import Array
from tpuapps.core.dispatch import bind, placing
from tpuapps.core.primitives import elementwise
from tpuapps.core.primitives.conversion import as_operand, asarray, iota, result_type, zeros
from tpuapps.core.primitives.elementwise import clip, where
from tpuapps.core.primitives.indexing import (
    checked_indices,
    dynamic_slice,
    dynamic_update_slice,
    gather,
    out_of_bounds,
    scatter,
)
from tpuapps.core.primitives.shapes import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    reshape,
    slice_axis,
    stretch,
)
from tpuapps.core.selected import Selected

_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "add": elementwise.add,
    "mul": elementwise.multiply,
    "min": elementwise.minimum,
    "max": elementwise.maximum,
}
_KIND_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def _is_traced(entry: Any) -> bool:
    return isinstance(entry, Array) and entry.traced


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Array | np.ndarray) and entry.dtype == bool


def is_traced_mask(entry: Any) -> bool:
    return _is_traced(entry) and _is_mask(entry)


def _as_entry(entry: Any) -> Any:
    """One part of a key as None, the ellipsis, a slice, an int, or an array of integers or booleans."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice) or type(entry) is int:
        return entry
    if isinstance(entry, list | tuple):
        is_empty = np.size(entry) == 0 if not any(map(_is_traced, entry)) else False
        entry = np.asarray(entry, np.intp) if is_empty else as_operand(entry)
    array = entry if isinstance(entry, Array) else np.asarray(entry)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"indices are integers, slices, ..., None, and integer or boolean arrays, not {array.dtype}"
        )
    if isinstance(array, Array):
        array = array.copy()  # a view is read again later, by when its index may have been written
    return int(array) if not (array.shape or _is_mask(array) or _is_traced(array)) else array


class Selection:
    """A key, resolved against a shape.

    `source` is that shape with the key's new axes. `ranges` cut a window from it, with every axis kept.
    `indices` then pick along some of the window's axes; their own axes come after `front` of the others.
    """

    def __init__(self, shape: tuple[int, ...], key: Any) -> None:
        entries = [_as_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
        used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
        ellipses = sum(entry is Ellipsis for entry in entries)
        if ellipses > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        if used > len(shape):
            raise IndexError(
                f"too many indices for array: array is {len(shape)}-dimensional, but {used} were indexed"
            )

        self.source: list[int] = []
        self.ranges: list[range] = []
        self.indices: dict[int, Any] = {}
        self._axes = iter(enumerate(shape))
        kept: list[int] = []
        advanced = []
        for position, entry in enumerate(entries if ellipses else [*entries, Ellipsis]):
            start = len(self.source)
            if entry is None:
                self._add(1, range(1))
            elif entry is Ellipsis or isinstance(entry, slice):
                for part in [slice(None)] * (len(shape) - used) if entry is Ellipsis else [entry]:
                    length = next(self._axes)[1]
                    self._add(length, range(length)[part])
            else:
                advanced.append((position, start, len(kept)))
                self._add_mask(entry) if _is_mask(entry) else self._add_index(entry)
                continue
            kept += map(len, self.ranges[start:])

        # NumPy leaves the new axes in place if the indices stand together, and else puts them first.
        together = bool(advanced) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
        _, self.front, place = advanced[0] if together else (0, 0, 0)
        self.index_shape = self._index_shape()
        self.shape = (*kept[:place], *self.index_shape, *kept[place:])
        self.is_view = not self.index_shape and bool(self.shape or ellipses)
        self._entries = entries

    def layout(self, whole: np.ndarray) -> np.ndarray:
        """The same view of a NumPy array, at any place that a traced index might name."""
        return whole[tuple(0 if isinstance(entry, Array) else entry for entry in self._entries)]

    def _add(self, length: int, span: range, indices: Any = None) -> None:
        if indices is not None:
            self.indices[len(self.source)] = indices
        self.source.append(length)
        self.ranges.append(span)

    def _add_index(self, entry: Any) -> None:
        axis, length = next(self._axes)
        if not isinstance(entry, int):
            self._add(length, range(length), checked_indices(entry, length, axis))
        elif -length <= entry < length:
            self._add(length, range(entry % length, entry % length + 1))
        else:
            out_of_bounds(axis, length, entry)

    def _add_mask(self, mask: Any) -> None:
        if isinstance(mask, Array):
            mask.require_concrete(
                "the number of true elements", "Use tnp.where, or x.at[mask].set(one value)."
            )
        lengths = tuple(next(self._axes)[1] for _ in mask.shape)
        if any(given not in (0, length) for given, length in zip(mask.shape, lengths, strict=True)):
            raise IndexError(f"boolean index of shape {mask.shape} did not match the indexed axes {lengths}")
        # A single truth value stands for a new axis, and keeps its one element or not.
        for length, positions in zip(lengths or (1,), np.atleast_1d(np.asarray(mask)).nonzero(), strict=True):
            self._add(length, range(length), positions)

    def _index_shape(self) -> tuple[int, ...]:
        shapes = [indices.shape for indices in self.indices.values()]
        try:
            return np.broadcast_shapes(*shapes) if shapes else ()
        except ValueError:
            raise IndexError(
                f"indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None

    def _rising(self) -> tuple[list[range], list[int]]:
        backward = [axis for axis, span in enumerate(self.ranges) if span.step < 0]
        return [span[::-1] if span.step < 0 else span for span in self.ranges], backward

    def _window(self, x: Array) -> Array:
        rising, backward = self._rising()
        if tuple(map(len, rising)) != x.shape:
            bounds = ((span[0], span[-1] + 1, span.step if len(span) > 1 else 1) for span in rising)
            starts, stops, steps = zip(*bounds, strict=True)
            x = bind("slice", x, starts=starts, stops=stops, steps=steps)
        return flip(x, backward)

    def _with_window(self, x: Array, window: Array) -> Array:
        if window.shape == x.shape:
            return flip(window, self._rising()[1])
        rising, backward = self._rising()
        window, starts, chosen = flip(window, backward), [span[0] for span in rising], None
        for axis, span in enumerate(rising):
            if len(span) > 1 and span.step > 1:
                # Repeat each element across the gap that follows it, and then keep the old values there.
                extent = span[-1] - span[0] + 1
                window = slice_axis(stretch(window, span.step, axis), 0, extent, axis)
                on_step = expand_dims(iota(extent) % span.step == 0, tuple(range(1, x.ndim - axis)))
                chosen = on_step if chosen is None else chosen & on_step
        if chosen is not None:
            window = where(chosen, window, dynamic_slice(x, starts, window.shape))
        return dynamic_update_slice(x, window, starts)

    def _block(self, window: Array) -> tuple[list[Any], list[int]]:
        """The starts and sizes of what single traced indices select."""
        axes = range(window.ndim)
        sizes = [1 if axis in self.indices else window.shape[axis] for axis in axes]
        starts = [self.indices.get(axis, 0) for axis in axes]
        # A start has 32 bits, so a wider index is clamped before it could wrap.
        return [
            clip(start, 0, length) if _is_traced(start) and start.itemsize > 4 else start
            for start, length in zip(starts, window.shape, strict=True)
        ], sizes

    def _inside(self) -> Any:
        checks = ((index >= 0) & (index < self.source[axis]) for axis, index in self.indices.items())
        return functools.reduce(lambda a, b: a & b, checks)

    def _flat_indices(self, outside: int | None = None) -> Any:
        """The indices into the merged axes. Those out of range are clamped, or become `outside`."""
        if len(self.indices) == 1:
            return next(iter(self.indices.values()))  # `gather` clamps and `scatter` drops
        count = math.prod(self.source[axis] for axis in self.indices)
        flat: Any = 0
        for axis, index in self.indices.items():
            index = clip(index, 0, self.source[axis] - 1) if _is_traced(index) else index
            flat = flat * self.source[axis] + index.astype(np.int32 if count < 2**31 else np.int64)
        return where(self._inside(), flat, outside) if outside is not None and _is_traced(flat) else flat

    def read(self, x: Array) -> Array:
        if 0 in self.shape:
            return zeros(self.shape, x.dtype)
        window = self._window(reshape(x, self.source))
        if self.indices and not self.index_shape:
            window = dynamic_slice(window, *self._block(window))
        elif self.indices:
            end = self.front + len(self.indices)
            window = moveaxis(window, list(self.indices), range(self.front, end))
            merged = reshape(window, (*window.shape[: self.front], -1, *window.shape[end:]))
            window = gather(merged, self._flat_indices(), self.front)
        return reshape(window, self.shape)

    def write(self, x: Array, values: Array, how: str = "set") -> Array:
        extra = values.ndim - len(self.shape)
        if extra > 0 and set(values.shape[:extra]) == {1}:
            values = reshape(values, values.shape[extra:])
        if values.ndim > len(self.shape) or any(
            given not in (1, wanted)
            for given, wanted in zip(values.shape[::-1], self.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"could not broadcast input array from shape {values.shape} into shape {self.shape}"
            )
        if 0 in self.shape:
            return asarray(x)
        source, values = reshape(x, self.source), broadcast_to(values, self.shape)
        if not self.indices:
            values = reshape(values, [*map(len, self.ranges)])
            window = values if how == "set" else _MERGES[how](self._window(source), values)
        elif not self.index_shape:
            window = self._window(source)
            starts, sizes = self._block(window)
            old = dynamic_slice(window, starts, sizes)
            new = where(self._inside(), _MERGES[how](old, reshape(values, sizes)), old)
            window = dynamic_update_slice(window, new, starts)
        else:
            window = self._scattered(self._window(source), values, how)
        return reshape(self._with_window(source, window), x.shape)

    def _scattered(self, window: Array, values: Array, how: str) -> Array:
        picked = list(self.indices)
        window = moveaxis(window, picked, range(len(picked)))
        others = window.shape[len(picked) :]
        rows = moveaxis(reshape(values, (*others[: self.front], -1, *others[self.front :])), self.front, 0)
        merged = scatter(reshape(window, (-1, *others)), reshape(self._flat_indices(-1), -1), rows, how)
        return moveaxis(reshape(merged, window.shape), range(len(picked)), picked)


def _write_where(x: Array, key: tuple[Any, ...], values: Array, how: str) -> Array | None:
    """Write through a traced mask, if the values do not depend on how many elements it selects."""
    *slices, mask = key or (None,)
    if not (is_traced_mask(mask) and all(isinstance(entry, slice) for entry in slices)):
        return None
    trailing = x.ndim - len(slices) - mask.ndim
    if values.ndim > trailing and values.size != 1:
        return None
    selection = Selection(x.shape, tuple(slices))
    old = selection.read(x)
    if old.shape[len(slices) :][: mask.ndim] != mask.shape:
        raise IndexError(f"boolean index of shape {mask.shape} did not match an array of shape {x.shape}")
    new = _MERGES[how](old, reshape(values, ()) if values.size == 1 else values)
    return selection.write(x, where(reshape(mask, mask.shape + (1,) * trailing), new, old), "set")


class Updater:
    """What `x.at` and `x.at[key]` give. Each method returns a changed copy of `x`, in the dtype of `x`.

    Repeated indices all take part, as in `np.add.at`; for `set`, any one of them wins.
    """

    def __init__(self, x: Array, key: Any = Ellipsis) -> None:
        self._x = x
        self._key = key if isinstance(key, tuple) else (key,)

    def __getitem__(self, key: Any) -> "Updater":
        return Updater(self._x, key)

    def set(self, values: Any) -> Array:
        return self._merge(values, "set")

    def add(self, values: Any) -> Array:
        return self._merge(values, "add")

    def subtract(self, values: Any) -> Array:
        with placing(self._x.device):
            return self._merge(-self._converted(values, "subtract"), "add")

    def multiply(self, values: Any) -> Array:
        return self._merge(values, "mul")

    def min(self, values: Any) -> Array:
        return self._merge(values, "min")

    def max(self, values: Any) -> Array:
        return self._merge(values, "max")

    def _converted(self, values: Any, how: str) -> Array:
        given, wanted = result_type(values), self._x.dtype
        loses_kind = _KIND_RANKS[dtypes.kind(given)] > _KIND_RANKS[dtypes.kind(wanted)]
        if loses_kind and wanted != bool and (how != "set" or given.kind == "c"):
            raise TypeError(
                f"Cannot {how} {given} values in a {wanted} array. Convert one of them with astype."
            )
        return asarray(as_operand(values, wanted))

    def _merge(self, values: Any, how: str) -> Array:
        x = self._x
        if how in ("min", "max"):
            elementwise.require_order(f"at[...].{how}", x.dtype)
        if isinstance(values, Selected):
            mask: Any = self._key[0] if len(self._key) == 1 else None
            spread = self._converted(values.through(mask, x.ndim - np.ndim(mask) + 1), how)
            chosen = reshape(mask, np.shape(mask) + (1,) * (values.ndim - 1))
            return where(chosen, _MERGES[how](x, broadcast_to(spread, x.shape)), x)
        with placing(x.device):
            values = self._converted(values, how)
            result = _write_where(x, self._key, values, how)
            return Selection(x.shape, self._key).write(x, values, how) if result is None else result
