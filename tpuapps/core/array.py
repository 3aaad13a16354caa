"""`Array`: an immutable array on a device, or a placeholder for one while a program is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Device
from tpuapps.core.errors import TracedValueError


def _operator(name: str) -> Callable[..., Array]:
    return lambda *operands: getattr(core, name)(*operands)


def _reflected(name: str) -> Callable[[Array, Any], Array]:
    return lambda self, other: getattr(core, name)(other, self)


class Array:
    """An immutable array that stays on its device. `np.asarray` brings it to the host.

    Make one with `tpuapps.numpy.asarray`. A `weak` array stands for a Python number: as in NumPy, it
    takes the precision of the array that it meets.
    """

    __slots__ = ("__weakref__", "device", "dtype", "raw", "shape", "traced", "weak")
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

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Array:
        return core.transpose(self)

    @property
    def at(self) -> core.indexing.Updater:
        """Functional updates: `x.at[index].set(values)`, and `add`, `multiply`, `min` and `max`."""
        return core.indexing.Updater(self)

    def require_concrete(self, wanted: str) -> None:
        if self.traced:
            raise TracedValueError(
                f"Python asked for {wanted} from a traced {self.dtype} array of shape {self.shape}, which has "
                "no value until the compiled function runs. Use ta.cond or tnp.where in place of `if`, "
                "ta.while_loop or ta.scan for loops, or name the argument in static_argnames."
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.require_concrete("a NumPy array")
        return np.array(backends.load(self.device.backend).get(self.raw), dtype=dtype, copy=copy)

    def item(self) -> Any:
        self.require_concrete("a number")
        return np.asarray(self).item()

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

    def __reduce__(self) -> tuple[Any, ...]:
        return core.asarray, (np.asarray(self),)

    def reshape(self, *shape: Any) -> Array:
        return core.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        return core.transpose(self, axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None)

    astype = _operator("astype")
    __getitem__ = _operator("getitem")
    __neg__ = _operator("negative")
    __abs__ = _operator("abs")
    __invert__ = _operator("invert")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
