"""Making arrays. Each function takes `device`: one of `ta.devices()`, or a name such as "gpu:0"."""

import math
import operator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes
from tpuapps.core.dispatch import ambient, default_device
from tpuapps.core.primitives.conversion import Shape
from tpuapps.numpy.support import DeviceLike, placed
from tpuapps.runtime.planning.targets import target_of


def _as_mutable(x: Array) -> Array:
    """Without axes too, what is made here is an array and not a scalar, so `+=` changes it."""
    x.is_scalar = False
    return x


@placed
def asarray(obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """`obj` as an Array. Host data is always copied, so later changes to it do not show.

    >>> print(asarray([[1, 2], [3, 4]], dtype="float32"))
    [[1. 2.]
     [3. 4.]]
    """
    if isinstance(obj, Array):
        moved = obj if device is None else obj.to_device(device)
        if not copy and moved is obj and (dtype is None or (obj.dtype == dtype and not obj.weak)):
            return obj
        obj = moved
    if copy is False:
        raise ValueError(
            "asarray must copy to read host data or to change the dtype or device. Use copy=None."
        )
    return _as_mutable(core.asarray(obj, dtype))


def array(obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = True) -> Array:
    """Like `asarray`, but a copy by default.

    >>> print(array([1, 2]))
    [1 2]
    """
    return asarray(obj, dtype, device=device, copy=copy)


def copy(x: Any, /) -> Array:
    """An array with the same values, which an assignment to `x` does not change.

    >>> print(copy([1, 2]))
    [1 2]
    """
    return _as_mutable(core.asarray(x))


@placed
def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Take an array from another library. Data on an accelerator travels through the host.

    >>> print(from_dlpack(np.arange(3)))
    [0 1 2]
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack needs an object with __dlpack__, not {type(x).__name__}.")
    if isinstance(x, Array):
        if copy is False and x.device != default_device():
            raise BufferError("from_dlpack cannot move an array to another device without a copy.")
        return asarray(x, device=device, copy=copy)
    on_host = x.__dlpack_device__()[0] == core.exchange.DLPACK_DEVICES["cpu"]
    if copy is False and not (on_host and target_of(default_device()).shares_host_memory):
        raise BufferError("from_dlpack can avoid a copy only from one CPU array to another. Use copy=None.")
    host = np.from_dlpack(x) if on_host else np.from_dlpack(x, device="cpu")
    return core.to_device(host) if copy is False else core.asarray(host)


@placed
def full(shape: Shape, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array filled with one value.

    >>> print(full(2, 7))
    [7 7]
    """
    if device is not None and isinstance(fill_value, Array):
        fill_value = fill_value.to_device(device)
    return _as_mutable(core.full(shape, fill_value, dtype))


def zeros(shape: Shape, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array of zeros, float64 by default.

    >>> print(zeros(2))
    [0. 0.]
    """
    return full(shape, 0.0 if dtype is None else 0, dtype, device=device)


def ones(shape: Shape, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array of ones, float64 by default.

    >>> print(ones(2))
    [1. 1.]
    """
    return full(shape, 1.0 if dtype is None else 1, dtype, device=device)


def empty(shape: Shape, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array to be assigned to. Devices have no uninitialised memory, so it holds zeros.

    >>> empty((2, 3)).shape
    (2, 3)
    """
    return zeros(shape, dtype, device=device)


class _ArrayClass(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Array | np.ndarray) and not getattr(value, "is_scalar", False)


class ndarray(metaclass=_ArrayClass):
    """`ndarray(shape, dtype)` is `empty`. Arrays, and NumPy's too, count as its instances.

    >>> ndarray((2, 3)).shape
    (2, 3)
    """

    def __new__(cls, shape: Shape, dtype: Any = None) -> Any:
        return ambient.namespace.empty(shape, dtype)


@placed
def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """`full` with the shape of `x` and, by default, its dtype and device.

    >>> print(full_like([1, 2], 7))
    [7 7]
    """
    x = x if isinstance(x, Array) else core.as_host(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Zeros in the shape of `x`.

    >>> print(zeros_like([1, 2]))
    [0 0]
    """
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Ones in the shape of `x`.

    >>> print(ones_like([1, 2]))
    [1 1]
    """
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """`empty` in the shape of `x`.

    >>> empty_like([1, 2]).shape
    (2,)
    """
    return zeros_like(x, dtype, device=device)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Array | np.ndarray | np.generic) else value


@placed
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """The values from `start` up to but without `stop`. These set the shape, so they cannot be traced.

    >>> print(arange(1, 8, 3))
    [1 4 7]
    """
    if stop is None:
        start, stop = 0, start
    dtype = core.result_type(start, stop, step, np.int64) if dtype is None else dtypes.as_dtype(dtype)
    start, stop, step = map(_as_number, (start, stop, step))
    if step == 0:
        raise ZeroDivisionError("arange needs a step other than 0")
    if all(isinstance(bound, int) for bound in (start, stop, step)):
        count = max(-((start - stop) // step), 0)
    else:
        count = max(math.ceil((stop - start) / step), 0)
    if count < 2:
        return core.asarray([start] * count, dtype)
    # Integers wrap, so a negative step also serves an unsigned dtype.
    first, second = np.array([start, start + step], dtype)
    values = core.iota(count, dtype)
    with np.errstate(over="ignore"):
        spacing = second - first
    return values if (first, spacing) == (0, 1) else values * spacing + first


@placed
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Array:
    """`num` evenly spaced values from `start` to `stop`.

    >>> print(linspace(0, 1, 3))
    [0.  0.5 1. ]
    """
    if operator.index(num) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    work = core.result_type(start, stop, 1.0)
    start, stop = (asarray(bound, work, device=device) for bound in (start, stop))
    rank = len(np.broadcast_shapes(start.shape, stop.shape))
    index = core.reshape(core.iota(num), (num, *[1] * rank))
    steps = num - 1 if endpoint else num
    values = core.astype(index, work) * ((stop - start) / max(steps, 1)) + start
    values = core.where(index == 0, start, core.where(index == steps, stop, values))
    if dtype is None:
        return values
    return core.astype(core.floor(values) if dtypes.as_dtype(dtype).kind in "iu" else values, dtype)


def _diagonal_numbers(rows: int, columns: int) -> Array:
    """For each element of a matrix, how far above the main diagonal it lies."""
    if min(rows, columns) < 0:
        raise ValueError(f"negative dimensions are not allowed: got shape {(rows, columns)}")
    return core.iota(columns)[None, :] - core.iota(rows)[:, None]


@placed
def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """A matrix with ones on the `k`-th diagonal.

    >>> print(eye(2, 3, k=1))
    [[0. 1. 0.]
     [0. 0. 1.]]
    """
    numbers = _diagonal_numbers(operator.index(n_rows), operator.index(n_rows if n_cols is None else n_cols))
    return core.astype(numbers == k, np.float64 if dtype is None else dtype)


def identity(n: int, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """The identity matrix.

    >>> print(identity(2))
    [[1. 0.]
     [0. 1.]]
    """
    return eye(n, dtype=dtype, device=device)


def _triangle(x: Any, k: int, keep: Any) -> Array:
    x = core.asarray(x)
    if x.ndim == 0:
        raise ValueError("a triangle needs an array with at least one axis")
    rows, columns = x.shape[-2:] if x.ndim > 1 else x.shape * 2
    return core.where(keep(_diagonal_numbers(rows, columns), k), x, np.zeros((), x.dtype))


@placed
def tril(x: Any, /, k: int = 0) -> Array:
    """Each matrix with zeros above its `k`-th diagonal.

    >>> print(tril([[1, 2], [3, 4]]))
    [[1 0]
     [3 4]]
    """
    return _triangle(x, k, core.less_equal)


@placed
def triu(x: Any, /, k: int = 0) -> Array:
    """Each matrix with zeros below its `k`-th diagonal.

    >>> print(triu([[1, 2], [3, 4]]))
    [[1 2]
     [0 4]]
    """
    return _triangle(x, k, core.greater_equal)


@placed
def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    """Coordinate arrays of a grid. "xy" swaps the first two axes, and "ij" does not.

    >>> print(meshgrid([1, 2], [5, 6, 7], indexing="ij")[0])
    [[1 1 1]
     [2 2 2]]
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}.')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        core.reshape(x, [-1 if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    return tuple(line if sparse else core.broadcast_to(line, shape) for line in lines)


class _Grid:
    """Coordinate arrays from slices: stacked for `mgrid`, and one line for each axis for `ogrid`.

    An imaginary step is a number of points, the last of which is the slice's end.

    >>> print(mgrid[0:2, 0:1:3j][1])
    [[0.  0.5 1. ]
     [0.  0.5 1. ]]
    """

    def __init__(self, *, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        tnp, lines = ambient.namespace, []
        for span in key if isinstance(key, tuple) else (key,):
            start, step = 0 if span.start is None else span.start, 1 if span.step is None else span.step
            if core.result_type(step).kind == "c":
                lines.append(tnp.linspace(start, span.stop, int(abs(step))))
            else:
                lines.append(tnp.arange(start, span.stop, step))
        if not isinstance(key, tuple):
            return lines[0]
        dtype = core.result_type(*lines)
        grids = tnp.meshgrid(*(line.astype(dtype) for line in lines), indexing="ij", sparse=self._sparse)
        return tuple(grids) if self._sparse else tnp.stack(grids)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
