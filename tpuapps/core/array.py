"""`Array`: an array on a device, or a placeholder for one while a program is traced."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Device
from tpuapps.core import activity
from tpuapps.core.errors import TracedValueError

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_CONTROL_FLOW_REMEDY = (
    "Use ta.cond or tnp.where in place of `if`, ta.while_loop or ta.scan for loops, "
    "or name the argument in static_argnames."
)


def _method(name: str) -> Callable[..., Array]:
    """The function of this name in `tpuapps.numpy`, which lies above this package, as a method."""

    def method(self: Array, /, *args: Any, **kwargs: Any) -> Array:
        return getattr(core.dispatch.ambient.namespace, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `tpuapps.numpy.{name}`."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def operator(self: Array, other: Any, /) -> Array:
        if not (
            isinstance(other, int | float | complex | list | tuple | range) or hasattr(other, "__array__")
        ):
            return NotImplemented
        function = getattr(core.dispatch.ambient.namespace if name == "matmul" else core, name)
        return function(other, self) if reflected else function(self, other)

    return operator


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], Callable[[Array, Any], Array]]:
    return _operator(name), _operator(name, reflected=True)


class Array:
    """An array that stays on its device. Make one with `tpuapps.numpy.asarray`; `np.asarray` fetches it.

    There are no views: `x[key] = values` changes `x` alone, and `x += 1` makes a new array. A `weak` array
    stands for a Python number: as in NumPy, it takes the precision of the array that it meets.

    >>> import tpuapps.numpy as tnp
    >>> x = tnp.arange(4)
    >>> x[x > 1] = 9
    >>> print(x, x.sum())
    [0 1 9 9] 19
    """

    __slots__ = (
        "__weakref__",
        "_scope",
        "_whole",
        "arrival",
        "device",
        "dtype",
        "raw",
        "shape",
        "traced",
        "weak",
    )
    __array_priority__ = 100

    def __init__(
        self, raw: Any, device: Device, shape: tuple[int, ...], dtype: np.dtype, *, traced: bool, weak: bool
    ) -> None:
        self.raw = raw
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.traced = traced
        self.weak = weak
        self.arrival: activity.Arrival | None = None
        self._scope = core.dispatch.current_trace()
        self._whole: weakref.ref[Array] | None = None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return core.transpose(self).mark_as_part_of(self)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return core.dispatch.ambient.namespace.matrix_transpose(self).mark_as_part_of(self)

    @property
    def real(self) -> Array:
        """The real parts."""
        return core.real(self).mark_as_part_of(self)

    @property
    def imag(self) -> Array:
        """The imaginary parts."""
        return core.imag(self).mark_as_part_of(self)

    @property
    def at(self) -> core.primitives.selection.Updater:
        """Changed copies: `x.at[index].set(values)`, and `add`, `subtract`, `multiply`, `min` and `max`."""
        return core.primitives.selection.Updater(self)

    def require_concrete(self, wanted: str, remedy: str = _CONTROL_FLOW_REMEDY) -> None:
        """Raise a TypeError that names what was `wanted` if this array is traced, and so has no value."""
        if self.traced:
            raise TracedValueError(
                f"Python asked for {wanted} from a traced {self.dtype} array of shape {self.shape}, which "
                f"has no value until the compiled function runs. {remedy}"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.require_concrete("a NumPy array")
        return np.array(activity.fetch(backends.load(self.device.backend).get, self), dtype=dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(f"Array API version {api_version!r} is not among {_API_VERSIONS}.")
        return core.dispatch.ambient.namespace

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return core.exchange.call_numpy(function, function.__module__, function.__name__, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return core.exchange.call_numpy(getattr(ufunc, method), "numpy", name, inputs, kwargs)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        return core.exchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return core.exchange.dlpack_device(self)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Array:
        """This array on one of `ta.devices()`, or on a named one such as "gpu:0"."""
        if stream is not None:
            raise ValueError("to_device has no streams to choose from. Leave `stream` out.")
        return self if self.traced else core.to_device(self, core.dispatch.as_device(device))

    def copy(self) -> Array:
        """An array with the same values. It is free: memory is shared, and never written to."""
        return Array(self.raw, self.device, self.shape, self.dtype, traced=self.traced, weak=self.weak)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def mark_as_part_of(self, whole: Array) -> Array:
        """Note that NumPy would have given a view here, so that a write meant for `whole` is not lost."""
        self._whole = whole._whole if whole._is_part() else weakref.ref(whole)
        return self

    def _is_part(self) -> bool:
        return self._whole is not None and self._whole() is not None

    def __setitem__(self, key: Any, values: Any) -> None:
        if self._scope is not core.dispatch.current_trace():
            raise TypeError(
                "A compiled function, loop or branch cannot assign to an array from outside it. "
                "Pass the array in as an argument or as the loop's state, and return it."
            )
        if self._is_part():
            raise TypeError(
                "This array is a part of another, which would not change with it: there are no views. "
                "Write x[i, j] = value in place of x[i][j] = value, or assign to a .copy()."
            )
        changed = self.at[key].set(values)
        self.raw, self.traced, self.weak, self.arrival = changed.raw, changed.traced, False, None

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return np.asarray(self).tolist()

    def item(self, *index: Any) -> Any:
        """The only element, or the one at `index`, as a Python number."""
        self.require_concrete("a number")
        return np.asarray(self).item(*index)

    def __bool__(self) -> bool:
        self.require_concrete("True or False")
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        self.require_concrete("an integer")
        return np.asarray(self).__index__()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        if self.traced:
            return f"Array(traced, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype}, device={self.device.label!r})"

    def __str__(self) -> str:
        return repr(self) if self.traced else str(np.asarray(self))

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self), specification) if specification else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    def __contains__(self, value: Any) -> bool:
        return bool(core.any(self == value))

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __reduce__(self) -> tuple[Any, ...]:
        return core.asarray, (np.asarray(self),)

    def reshape(self, *shape: Any) -> Array:
        """See `tpuapps.numpy.reshape`. The lengths may also be separate arguments."""
        return core.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        """See `tpuapps.numpy.transpose`. The axes may also be separate arguments."""
        return core.transpose(self, axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None)

    def sort(self, axis: int = -1) -> None:
        """Sort in place, as NumPy's method does."""
        self[...] = core.dispatch.ambient.namespace.sort(self, axis)

    def __getitem__(self, key: Any, /) -> Array:
        return core.getitem(self, key)

    all, any, max, min = _method("all"), _method("any"), _method("max"), _method("min")
    sum, prod, cumsum, cumprod = _method("sum"), _method("prod"), _method("cumsum"), _method("cumprod")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    nonzero, searchsorted, take = _method("nonzero"), _method("searchsorted"), _method("take")
    astype, clip, round = _method("astype"), _method("clip"), _method("round")
    squeeze, swapaxes, repeat = _method("squeeze"), _method("swapaxes"), _method("repeat")
    diagonal, trace, dot = _method("diagonal"), _method("trace"), _method("dot")
    conj = conjugate = _method("conj")
    ravel = flatten = _method("ravel")

    __pos__, __neg__ = _method("positive"), _method("negative")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
