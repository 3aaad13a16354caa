"""Views and assignment, as pure updates of the array that owns the elements.

A view keeps the steps that lead to it from its base. A write goes back through them and gives the base a
new value, and every other view takes its steps again when it is next read.
"""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tpuapps.core import donation, dtypes
from tpuapps.core.array import Array
from tpuapps.core.dispatch import Trace, current_trace, placing, refusal
from tpuapps.core.primitives import elementwise, shapes
from tpuapps.core.primitives.conversion import Shape, asarray, astype
from tpuapps.core.primitives.selection import Selection, Updater, is_traced_mask
from tpuapps.core.selected import Selected

_CALLS = ("CALL", "PRECALL")


class Step(NamedTuple):
    """`read(whole)` gives a part, and `write(whole, part)` a changed whole.

    `layout` is NumPy's `read`. Where that suits only a stand-in for strides, `on_host` takes real arrays.
    """

    read: Callable[[Array], Array]
    write: Callable[[Array, Array], Array] | None
    layout: Callable[[np.ndarray], np.ndarray]
    key: Any = NotImplemented
    on_host: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(eq=False, slots=True)
class Storage:
    """The present value of a base, how often it was written, and the scope that may write it."""

    value: Array
    scope: Trace | None
    version: int = 0
    strides: tuple[int, ...] | None = (
        None  # of the caller's array, if this stands for one with gaps or turned
    )
    is_copy: bool = False  # of a NumPy array, which a write should reach and cannot


@dataclass(eq=False, slots=True)
class View:
    """`seen` is the version of the storage for which the array holds its own elements."""

    storage: Storage
    steps: tuple[Step, ...]
    seen: int


def view_of(x: Array) -> View:
    """An array gets a storage only once it is viewed or written."""
    if x.viewing is None:
        x.viewing = View(Storage(x.copy(), x.scope), (), 0)
    return x.viewing


def base_for(x: Any) -> Array:
    """`x` as an Array to take views of."""
    if isinstance(x, Array):
        return x
    base = asarray(x)
    if isinstance(x, np.ndarray):
        storage = view_of(base).storage
        storage.strides, storage.is_copy = strides_of(x), True
    return base


def refreshed(x: Array, view: View) -> Any:
    """The raw elements of `x`, whose base has been written since it was last read."""
    raw = functools.reduce(lambda part, step: step.read(part), view.steps, view.storage.value).raw
    # What a loop's body computes must not outlive it, and a base that held its buffer could not donate it.
    if view.steps and x.scope is current_trace():
        x.held, view.seen = raw, view.storage.version
    else:
        x.held, view.seen = None, -1
    return raw


def viewed(x: Any, *steps: Step) -> Any:
    """The view that these steps take of an Array, or of a NumPy array."""
    for step in steps:
        if isinstance(x, np.ndarray):
            x = (step.on_host or step.layout)(x)
        else:
            x = step.read(x) if x.is_scalar else _attached(step.read(x), x, step)
    return x


def _attached(part: Array, x: Array, step: Step) -> Array:
    view = view_of(x)
    part.viewing = View(view.storage, (*view.steps, step), view.storage.version)
    part.is_scalar = False
    return part


def _with_strides(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A stand-in on which NumPy works out strides. It has no memory, so its elements must not be read."""
    return as_strided(np.empty(1, bool), shape, strides, writeable=False)


def _layout(view: View) -> np.ndarray:
    shape = view.storage.value.shape
    strides = view.storage.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return functools.reduce(lambda part, step: step.layout(part), view.steps, _with_strides(shape, strides))


def strides_of(x: Array | np.ndarray) -> tuple[int, ...] | None:
    """The strides in elements, or None if `x` is contiguous in row-major order."""
    if isinstance(x, Array):
        if x.viewing is None or not (x.viewing.steps or x.viewing.storage.strides):
            return None
        x = _layout(x.viewing)
    return None if x.flags.c_contiguous else tuple(-(-stride // x.itemsize) for stride in x.strides)


def _strides_for(layout: np.ndarray, shape: tuple[int, ...]) -> list[int] | None:
    """The strides that give these elements a new shape, or None where NumPy would copy them."""
    axes = [(n, stride) for n, stride in zip(layout.shape, layout.strides, strict=True) if n > 1]
    strides, left, stride = [], 1, 0
    for length in reversed(shape if layout.size else ()):
        if left == 1 and axes:
            left, stride = axes.pop()
        while left % length:
            if axes[-1][1] != left * stride:
                return None
            left *= axes.pop()[0]
        strides.append(stride)
        left, stride = left // length, stride * length
    return strides[::-1] or [0] * len(shape)


def reshape(x: Array, shape: Shape, copy: bool | None = None) -> Array:
    result = shapes.reshape(x, shape)
    result.is_scalar, sizes = False, result.shape
    if copy or (x.is_scalar and copy is None):
        return result
    if (strides := strides_of(x)) and _strides_for(_with_strides(x.shape, strides), sizes) is None:
        if copy is False:
            raise ValueError("Unable to avoid creating a copy while reshaping. Use copy=None.")
        return result
    step = Step(
        lambda whole: shapes.reshape(whole, sizes),
        lambda whole, part: shapes.reshape(part, whole.shape),
        lambda layout: _with_strides(sizes, _strides_for(layout, sizes) or ()),
        on_host=lambda host: host.reshape(sizes),
    )
    return _attached(result, x, step)


def ravel(x: Array) -> Array:
    return reshape(x, -1, copy=True if strides_of(x) else None)


def transpose(x: Array, axes: Sequence[int] | None = None) -> Array:
    order = shapes.axis_order(axes, x.ndim)
    step = Step(
        lambda whole: shapes.transpose(whole, order),
        lambda whole, part: shapes.transpose(part, np.argsort(order).tolist()),
        lambda layout: layout.transpose(order),
    )
    return viewed(x, step)


def read_only(x: Array, read: Callable[[Array], Array], layout: Callable[[np.ndarray], np.ndarray]) -> Array:
    return viewed(x, Step(read, None, layout))


def component(x: Array, name: str) -> Array:
    """The "real" or "imag" parts."""
    if x.dtype.kind != "c":
        return x if name == "real" else read_only(elementwise.imag(x), Array.copy, np.ndarray.view)

    def write(whole: Array, part: Array) -> Array:
        parts = {"real": elementwise.real(whole), "imag": elementwise.imag(whole), name: part}
        return elementwise.complex(**parts)

    def layout(whole: np.ndarray) -> np.ndarray:
        return _with_strides(whole.shape, [2 * stride for stride in whole.strides])

    return viewed(x, Step(getattr(elementwise, name), write, layout, on_host=getattr(np, name)))


def strided(x: Array, stand_in: np.ndarray, part: np.ndarray) -> Array:
    """The view of `x` that `part` is of `stand_in`, a NumPy array of the same shape that owns its memory."""
    places = np.empty_like(stand_in, np.int64)
    places[...] = np.arange(x.size).reshape(x.shape)
    start, *strides = (n // x.itemsize for n in (part.ctypes.data - stand_in.ctypes.data, *part.strides))
    places, shape = as_strided(places.ravel("K")[start:], part.shape, [8 * n for n in strides]), part.shape
    step = Step(
        lambda whole: shapes.reshape(whole, -1)[places],
        lambda whole, new: shapes.reshape(shapes.reshape(whole, -1).at[places].set(new), whole.shape),
        lambda _: _with_strides(shape, strides),
    )
    return viewed(x, step if part.flags.writeable else step._replace(write=None))


def _is_array(entry: Any) -> bool:
    """An index that is an array gives a copy, even if it has no axes."""
    return isinstance(entry, np.ndarray) or (isinstance(entry, Array) and not entry.is_scalar)


def getitem(x: Array, key: Any) -> Any:
    """`x[key]`, with NumPy's basic and advanced indexing."""
    if is_traced_mask(key):
        return Selected.of(x, key)
    with placing(x.device):
        selection = Selection(x.shape, key)
        part = selection.read(x)
    entries = key if isinstance(key, tuple) else (key,)
    if not selection.is_view or x.is_scalar or any(map(_is_array, entries)):
        return part
    step = Step(selection.read, selection.write, selection.layout, key)
    return _attached(part, x, step)


def setitem(x: Array, key: Any, values: Any, how: str = "set") -> None:
    """`x[key] = values`, or with another method of `x.at[key]`."""
    view = view_of(x)
    storage = view.storage
    if how == "set" and _is_at(values, view, key):
        return
    if storage.scope is not current_trace():
        raise refusal(
            "A compiled function, loop or branch cannot assign to an array from outside it. "
            "Pass the array in as an argument or as the loop's state."
        )
    if any(step.write is None for step in view.steps):
        raise ValueError("assignment destination is read-only. Assign to a .copy().")
    if storage.is_copy:
        raise (refusal if current_trace() else ValueError)(
            "This is a view of a NumPy array's copy on a device, so a write would not reach that array. "
            "Take the view with NumPy, or convert the array with tpuapps.numpy.asarray first."
        )
    x.held, view.seen = None, -1
    is_whole = how == "set" and key is Ellipsis and type(values) is Array
    if is_whole and (values.shape, values.dtype, values.device) == (x.shape, x.dtype, x.device):
        changed = _written(storage, view.steps, values) if view.steps else values
    else:
        changed = _written(storage, view.steps, lambda part: getattr(Updater(part, key), how)(values))
    storage.value, x.weak, x.arrival = astype(changed, changed.dtype), False, None
    storage.version += 1


def as_swapped(x: Array, values: Any, caller: FrameType) -> Any:
    """What to assign for `values`, which is not an assignment statement's if `caller` is making a call.

    NumPy's `shuffle` swaps rows as if they were copies, so there a row keeps the elements it was taken with.
    """
    view = values.viewing if type(values) is Array else None
    if view is None or x.viewing is None or view.storage is not x.viewing.storage or values.held is None:
        return values
    if view.seen == view.storage.version or not dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith(
        _CALLS
    ):
        return values
    return Array(values.held, values.device, values.shape, values.dtype, traced=values.traced, weak=False)


def _written(storage: Storage, steps: tuple[Step, ...], new: Array | Callable[[Array], Array]) -> Array:
    """The base with a new part at the end of `steps`, which is given, or computed from the old one."""
    with placing(storage.value.device), donation.offering(storage.value):
        wholes = [storage.value]
        for step in steps if callable(new) else steps[:-1]:
            wholes.append(step.read(wholes[-1]))
        changed = new(wholes.pop()) if callable(new) else new
        for step in reversed(steps):
            changed = step.write(wholes.pop(), changed)  # type: ignore[misc]
        return changed


def _is_at(values: Any, view: View, key: Any) -> bool:
    """Whether `values` is that very part already, as at the end of `x[key] += 1`."""
    part = values.viewing if isinstance(values, Array) else None
    if part is None or part.storage is not view.storage or len(part.steps) != len(view.steps) + 1:
        return False
    return part.steps[-1].key is key and all(a is b for a, b in zip(part.steps, view.steps, strict=False))


def store(out: Any, result: Array, name: str, *, broadcasts: bool = False) -> Any:
    """Put a function's result into `out`, under NumPy's rules for shapes and casting, and give `out`."""
    if not isinstance(out, Array | np.ndarray):
        raise TypeError(f"{name}: out must be an array, not {type(out).__name__}.")
    if (np.broadcast_shapes(result.shape, out.shape) if broadcasts else result.shape) != out.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} does not fit an output of {out.shape}.")
    if result.dtype != out.dtype and not np.can_cast(_as_numpy(result), _as_numpy(out), "same_kind"):
        raise TypeError(
            f"Cannot cast the {result.dtype} result of {name} to {out.dtype} with casting rule 'same_kind'. "
            "Convert the output with astype first."
        )
    out[...] = result
    return out


def _as_numpy(x: Array | np.ndarray) -> np.dtype:
    return np.dtype(np.float32) if dtypes.is_bfloat16(x.dtype) else x.dtype
