"""How an Array meets other libraries: NumPy's functions and ufuncs, and DLPack."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import donation
from tpuapps.core.array import Array
from tpuapps.core.dispatch import ambient, current_trace
from tpuapps.core.errors import UnsupportedError

DLPACK_DEVICES = {"cpu": 1, "gpu": 2}
_EXTENSIONS = {"numpy": "", "numpy.fft": "fft", "numpy.linalg": "linalg"}
# NumPy's names of functions and keywords, and ours.
_SYNONYMS = {"amax": "max", "amin": "min", "around": "round", "a_min": "min", "a_max": "max"}
# Like `np.asarray`, these only bring values to the host, to store, print, inspect or compare them there.
_FETCHING = frozenset(
    (
        *(
            "copyto",
            "save",
            "savez",
            "savez_compressed",
            "savetxt",
            "array2string",
            "array_repr",
            "array_str",
        ),
        *("iscomplexobj", "isrealobj", "shares_memory", "may_share_memory", "array_equal", "array_equiv"),
    )
)
_signature = functools.cache(inspect.signature)


def _counterpart(module: str, name: str) -> Callable[..., Any] | None:
    if module not in _EXTENSIONS:
        return None
    extension = _EXTENSIONS[module]
    namespace = getattr(ambient.namespace, extension) if extension else ambient.namespace
    name, _, method = name.partition(".")
    function = getattr(namespace, name) if name in namespace.__all__ else None
    return getattr(function, method, None) if method else function


def _is_foreign(value: Any) -> bool:
    """Whether `value` is an array that would lose something as an Array: its labels, mask or dtype."""
    if type(value) in (list, tuple):
        return any(map(_is_foreign, value))
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ma.MaskedArray) or value.dtype.kind in "mMOSUT"
    return not isinstance(value, Array | type) and hasattr(value, "__array_ufunc__")


def _obstacle(
    ours: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> str | None:
    """Why our function cannot take this call. It takes NumPy's arguments in NumPy's order, if at all."""
    if ours is None:
        return "tpuapps.numpy has no function of that name"
    shared = ("out", "where") if hasattr(ours, "nin") else ("out",)
    try:
        _signature(ours).bind(*args, **{key: value for key, value in kwargs.items() if key not in shared})
    except TypeError as error:
        return f"tpuapps.numpy's version does not take these arguments ({error})"
    if any(map(_is_foreign, (*args, *kwargs.values()))):
        return "an argument has labels, a mask or a dtype that device arrays lack"
    return None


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
    """Run one of NumPy's functions as its namesake in `tpuapps.numpy`, or else as a fallback on the host."""
    ours: Any = _counterpart(module, _SYNONYMS.get(name, name))
    given = {
        _SYNONYMS.get(key, key): value for key, value in kwargs.items() if key != "out" or value is not None
    }
    if name == "copyto" and args and isinstance(args[0], Array):
        return _copy_to(*args, **kwargs)
    reason = _obstacle(ours, args, given)
    if reason is None and not isinstance(_target(name, args, kwargs), np.ndarray):
        try:
            return ours(*args, **given)
        except UnsupportedError as error:  # an option that only NumPy has
            reason = str(error).rstrip(".")
    return call_on_host(function, module, name, args, kwargs, reason)


def _target(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The array that this call writes to, if any."""
    out = args[0] if name.endswith(".at") else kwargs.get("out")
    return out[0] if isinstance(out, tuple) else out


def call_on_host(
    function: Callable[..., Any],
    module: str,
    name: str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    reason: str | None,
) -> Any:
    """Run NumPy's function on host copies. If it writes to an Array, that gets the result."""
    target = _target(name, args, kwargs)
    host_args = list(_on_host(args, name))
    host_kwargs = {key: _on_host(value, name) for key, value in kwargs.items()}
    changed = np.array(target) if isinstance(target, Array) else None
    if changed is not None and name.endswith(".at"):  # it would ignore the read-only flag
        host_args[0] = changed
    elif changed is not None:
        out = host_kwargs["out"]
        host_kwargs["out"] = (changed, *out[1:]) if isinstance(out, tuple) else changed
    call = functools.partial(function, *host_args, **host_kwargs)
    # With a NumPy array to write to, as in `host += x`, the work belongs to that array. While a program is
    # traced, only its constants get this far.
    if name in _FETCHING or isinstance(target, np.ndarray) or current_trace() is not None:
        result = call()
    else:
        result = ambient.fall_back(f"{module}.{name}", reason, call)
    if changed is None:
        return result
    target[...] = changed
    return target if result is changed else result


def _copy_to(target: Array, source: Any, casting: Any = "same_kind", where: Any = True) -> None:
    is_number = type(source) in (int, float, complex)
    sample = source if is_number else np.empty(0, core.result_type(source))
    np.copyto(np.empty(0, target.dtype), sample, casting)  # raises what NumPy would
    target[...] = source if where is True else core.where(where, core.asarray(source, target.dtype), target)


def dlpack_device(x: Array) -> tuple[int, int]:
    if x.device.kind not in DLPACK_DEVICES:
        raise BufferError("DLPack cannot describe a TPU's memory. Use np.asarray to fetch the array.")
    return DLPACK_DEVICES[x.device.kind], x.device.index if x.device.kind == "gpu" else 0


def to_dlpack(x: Array, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    x.require_concrete("a DLPack capsule")
    donation.share(x.raw)
    to_host = dl_device is not None and dl_device[0] == DLPACK_DEVICES["cpu"]
    if copy is False or not (to_host or x.device.kind == "cpu"):
        dlpack_device(x)
        return x.raw.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    host = np.asarray(x)
    # Before version 1, a capsule cannot say that it is read-only, and other arrays may share this memory.
    is_protected = host.flags.writeable or (max_version is not None and max_version[0] >= 1)
    shared = host if is_protected and host.flags.c_contiguous else host.copy()
    return shared.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
