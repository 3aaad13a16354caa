"""How an Array meets other libraries: NumPy's functions and ufuncs, and DLPack."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpuapps.core.array import Array
from tpuapps.core.dispatch import ambient
from tpuapps.core.errors import UnsupportedError

DLPACK_DEVICES = {"cpu": 1, "gpu": 2}
_EXTENSIONS = {"numpy": "", "numpy.fft": "fft", "numpy.linalg": "linalg"}
_signature = functools.cache(inspect.signature)


def _counterpart(module: str, name: str) -> Callable[..., Any] | None:
    if module not in _EXTENSIONS:
        return None
    extension = _EXTENSIONS[module]
    namespace = getattr(ambient.namespace, extension) if extension else ambient.namespace
    return getattr(namespace, name) if name in namespace.__all__ else None


def _is_foreign(value: Any) -> bool:
    """Whether `value` is an array that would lose something as an Array: its labels, mask or dtype."""
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ma.MaskedArray) or value.dtype.kind in "mMOSUT"
    return not isinstance(value, Array | type) and hasattr(value, "__array_ufunc__")


def _accepts(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Our functions take NumPy's arguments in NumPy's order, as far as they take them at all."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return not any(map(_is_foreign, args))


def _on_host(value: Any, name: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_on_host(item, name) for item in value)
    if not isinstance(value, Array):
        return value
    value.require_concrete(f"values for NumPy's {name}", "tpuapps.numpy has no version of this call.")
    # Writing into this copy or view would not reach the Array, so it must fail.
    host = np.asarray(value).view()
    host.flags.writeable = False
    return host


def call_numpy(
    function: Callable[..., Any], module: str, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Run one of NumPy's functions as its namesake in `tpuapps.numpy`, or else as it is, on the host."""
    ours = _counterpart(module, name)
    given = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
    if ours is not None and _accepts(ours, args, given):
        try:
            return ours(*args, **given)
        except UnsupportedError:
            pass  # an option that only NumPy has
    return function(*_on_host(args, name), **{key: _on_host(value, name) for key, value in kwargs.items()})


def dlpack_device(x: Array) -> tuple[int, int]:
    if x.device.kind not in DLPACK_DEVICES:
        raise BufferError("DLPack cannot describe a TPU's memory. Use np.asarray to fetch the array.")
    return DLPACK_DEVICES[x.device.kind], x.device.index if x.device.kind == "gpu" else 0


def to_dlpack(x: Array, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    x.require_concrete("a DLPack capsule")
    to_host = dl_device is not None and dl_device[0] == DLPACK_DEVICES["cpu"]
    if copy is False or not (to_host or x.device.kind == "cpu"):
        dlpack_device(x)
        return x.raw.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    host = np.asarray(x)
    # Before version 1, a capsule cannot say that it is read-only, and other arrays may share this memory.
    is_protected = host.flags.writeable or (max_version is not None and max_version[0] >= 1)
    shared = host if is_protected and host.flags.c_contiguous else host.copy()
    return shared.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
