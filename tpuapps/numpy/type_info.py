"""Questions about dtypes and devices. The dtypes themselves are NumPy's."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes
from tpuapps.core.dispatch import as_device, default_device
from tpuapps.numpy.support import DeviceLike
from tpuapps.runtime import Device
from tpuapps.runtime.devices import devices

_STANDARD_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", "complex64", "complex128"),
)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype

    @property
    def tiny(self) -> float:
        return self.smallest_normal


def _dtype_of(value: Any) -> np.dtype:
    return dtypes.as_dtype(value.dtype if isinstance(value, Array | np.ndarray | np.generic) else value)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's, as Python numbers.

    >>> finfo("float32").eps
    1.1920928955078125e-07
    """
    dtype = _dtype_of(type)
    info = (importlib.import_module("ml_dtypes") if dtypes.is_bfloat16(dtype) else np).finfo(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, *limits, info.dtype)  # type: ignore[call-arg, arg-type]


def iinfo(type: Any, /) -> np.iinfo:
    """The limits of an integer dtype, or of an array's.

    >>> iinfo("int8").max
    127
    """
    return np.iinfo(_dtype_of(type))


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    """Whether NumPy's rules allow the conversion.

    >>> can_cast("int32", "int16")
    False
    """
    return np.can_cast(_dtype_of(from_), _dtype_of(to), casting)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "integral", is a given dtype, or is any of a tuple of those.

    >>> isdtype("uint8", ("integral", "bool"))
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtypes.parse(dtype) == np.dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: {kind!r} is not a kind of dtype. Choose from {list(_KINDS)}.")
    return dtypes.kind(dtypes.parse(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that arrays, numbers and dtypes promote to.

    >>> result_type("int8", "uint8", 1)
    dtype('int16')
    """
    return core.result_type(*arrays_and_dtypes)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """`x` converted to `dtype`. Floats are cut towards zero when they become integers.

    >>> print(astype([1.9, -1.9], "int32"))
    [ 1 -1]
    """
    if device is not None:
        x = core.asarray(x).to_device(device)
    if not copy and isinstance(x, Array) and x.dtype == dtype and not x.weak:
        return x
    return core.astype(x, dtype)


class __array_namespace_info__:
    """What this namespace can do, as the Array API standard asks.

    >>> __array_namespace_info__().default_dtypes()["real floating"]
    dtype('float64')
    """

    def capabilities(self) -> dict[str, Any]:
        """The optional features of the standard. Shapes can depend on values only outside `ta.jit`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Device:
        """The device on which new arrays are made."""
        return default_device()

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, np.dtype]:
        """The dtypes that Python numbers and indices become."""
        known = self.dtypes(device=device)
        return {
            "real floating": known["float64"],
            "complex floating": known["complex128"],
            "integral": known["int64"],
            "indexing": known["int64"],
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, np.dtype]:
        """The standard's dtypes by name: all of them, or those of a `kind` as in `isdtype`."""
        if device is not None:
            as_device(device)  # every device has every dtype, but this one must exist
        return {name: np.dtype(name) for name in _STANDARD_NAMES if kind is None or isdtype(name, kind)}

    def devices(self) -> tuple[Device, ...]:
        """The same as `ta.devices()`."""
        return tuple(devices())
