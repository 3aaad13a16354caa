"""`Array`: an array on a device, or a placeholder for one while a program is traced."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Device
from tpuapps.core import activity, donation, tapes
from tpuapps.core.errors import ForeignValueError

if TYPE_CHECKING:
    from tpuapps.core.views import View

# Python's names for the elementwise operators, and those of their functions.
OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift", "neg": "negative", "abs": "abs", "invert": "invert"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_CONTROL_FLOW_REMEDY = "Use ta.cond or tnp.where in place of `if`, and ta.while_loop or ta.scan for loops."
_NUMPY_REMEDY = "Make arrays and call functions with tpuapps.numpy (tnp.zeros, tnp.asarray), not with NumPy."


def _method(name: str) -> Callable[..., Array]:
    """The function of this name in `tpuapps.numpy`, which lies above this package, as a method."""

    def method(self: Array, /, *args: Any, **kwargs: Any) -> Array:
        return getattr(core.dispatch.ambient.namespace, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `tpuapps.numpy.{name}`."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any, /) -> Array:
        is_operand = isinstance(other, int | float | complex | list | tuple | range)
        if not (is_operand or hasattr(other, "__array__")) or type(other) is core.Selected:
            return NotImplemented
        function = getattr(core.dispatch.ambient.namespace if name == "matmul" else core, name)
        operands = (other, self) if reflected else (self, other)
        try:
            return function(*operands)
        except ForeignValueError as error:
            return tapes.embedded(error.framework, function, operands, {})

    return method


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """An operator, its reflection, and its form that assigns."""
    forward = _operator(name)

    def in_place(self: Array, other: Any, /) -> Array:
        trace = core.dispatch.current_trace()
        # In a recorded rule, an array stands for the number in one cell.
        if self.is_scalar or (trace is not None and trace.recorder is not None):
            return NotImplemented
        result = forward(self, other)
        if result is not NotImplemented:
            tapes.require_unwatched(result)
        return result if result is NotImplemented else core.views.store(self, result, name)

    return forward, _operator(name, reflected=True), in_place


def _component(name: str) -> property:
    def assign(self: Array, values: Any) -> None:
        core.views.component(self, name)[...] = values

    return property(lambda self: core.views.component(self, name), assign, doc=f"A view of the {name} parts.")


class Array:
    """An array that stays on its device. Make one with `tpuapps.numpy.asarray`; `np.asarray` fetches it.

    As in NumPy, `x[key] = values` and `x += 1` change the array, and slices, transposes and reshapes are
    views of it. A `weak` array stands for a Python number: it takes the precision of the array that it
    meets. One that `is_scalar` stands for a NumPy scalar, which `+=` replaces and does not change.

    >>> import tpuapps.numpy as tnp
    >>> x = tnp.arange(4)
    >>> x[x > 1] = 9
    >>> print(x, x.sum())
    [0 1 9 9] 19
    """

    __slots__ = (
        *("__weakref__", "_shape", "_traced", "arrival", "device", "dtype"),
        *("held", "is_scalar", "scope", "viewing", "weak"),
    )
    __array_priority__ = 100

    def __init__(
        self, raw: Any, device: Device, shape: tuple[int, ...], dtype: np.dtype, *, traced: bool, weak: bool
    ) -> None:
        self.held = raw
        self.device = device
        self._shape = shape
        self.dtype = dtype
        self._traced = traced
        self.weak = weak
        self.is_scalar = not shape
        self.arrival: activity.Arrival | None = None
        self.scope = core.dispatch.current_trace()
        self.viewing: View | None = None

    @property
    def raw(self) -> Any:
        """The backend's array with the present values."""
        view = self.viewing
        if view is None or view.seen == view.storage.version:
            return self.held
        return core.views.refreshed(self, view)

    @property
    def traced(self) -> bool:
        """Whether this is a placeholder, which has no values."""
        return self._traced or (self.viewing is not None and self.viewing.storage.value._traced)

    def _set_shape(self, shape: Any) -> None:
        try:
            reshaped = core.views.reshape(self, shape, copy=False)
        except ValueError:
            core.reshape(self, shape)  # a wrong size is a ValueError in NumPy too
            raise AttributeError("Incompatible shape for in-place modification. Use .reshape().") from None
        self.held, self._shape, self._traced = reshaped.held, reshaped.shape, reshaped.traced
        self.viewing, self.is_scalar = reshaped.viewing, False

    shape: Any = property(operator.attrgetter("_shape"), _set_shape, doc="The length of each axis.")
    real, imag = _component("real"), _component("imag")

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
        return core.views.transpose(self)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return core.dispatch.ambient.namespace.matrix_transpose(self)

    @property
    def at(self) -> core.primitives.selection.Updater:
        """Changed copies: `x.at[index].set(values)`, and `add`, `subtract`, `multiply`, `min` and `max`."""
        return core.primitives.selection.Updater(self)

    def require_concrete(self, wanted: str, remedy: str = _CONTROL_FLOW_REMEDY) -> None:
        """Raise a TypeError that names what was `wanted` if this array is traced, and so has no value."""
        if self.traced:
            raise core.dispatch.refusal(
                f"Python asked for {wanted} from a traced {self.dtype} array of shape {self.shape}, which "
                f"has no value until the compiled function runs. {remedy}"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.require_concrete("a NumPy array", _NUMPY_REMEDY)
        with core.dispatch.tracing(None):  # a view may have to be read again
            present = self if self.viewing is None else self.copy()
        present.arrival = self.arrival
        donation.share(present.raw)
        host = activity.fetch(backends.load(self.device.backend).get, present)
        self.arrival = present.arrival
        return np.array(host, dtype=dtype, copy=copy)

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
        """An array with the same values. It is free: memory is shared until one of the two is written."""
        copy = Array(self.raw, self.device, self._shape, self.dtype, traced=self.traced, weak=self.weak)
        copy.is_scalar = self.is_scalar
        return copy

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        core.views.setitem(self, key, core.views.as_swapped(self, values, sys._getframe(1)))

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = core.reshape(value, ()) if np.ndim(value) else value

    def flatten(self, /, *args: Any, **kwargs: Any) -> Array:
        """A copy with all elements along one axis."""
        return self.ravel(*args, **kwargs).copy()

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

    def reshape(self, *shape: Any, copy: bool | None = None) -> Array:
        """See `tpuapps.numpy.reshape`. The lengths may also be separate arguments."""
        return core.views.reshape(self, shape[0] if len(shape) == 1 else shape, copy)

    def transpose(self, *axes: Any) -> Array:
        """See `tpuapps.numpy.transpose`. The axes may also be separate arguments."""
        order = axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None
        return core.views.transpose(self, order)

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place, as NumPy's method does."""
        self[...] = core.dispatch.ambient.namespace.sort(self, axis, **options)

    def __getitem__(self, key: Any, /) -> Array:
        return core.views.getitem(self, key)

    all, any, max, min = _method("all"), _method("any"), _method("max"), _method("min")
    sum, prod, cumsum, cumprod = _method("sum"), _method("prod"), _method("cumsum"), _method("cumprod")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    nonzero, searchsorted, take = _method("nonzero"), _method("searchsorted"), _method("take")
    astype, clip, round = _method("astype"), _method("clip"), _method("round")
    squeeze, swapaxes, repeat = _method("squeeze"), _method("swapaxes"), _method("repeat")
    diagonal, trace, dot = _method("diagonal"), _method("trace"), _method("dot")
    conj = conjugate = _method("conj")
    ravel = _method("ravel")

    __pos__, __neg__ = _method("positive"), _method("negative")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
