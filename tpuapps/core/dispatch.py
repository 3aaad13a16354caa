"""Where a primitive runs: in the program being traced, or at once on its operands' device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.backends.base import ALIGNMENT
from tpuapps.backends.hardware import HUGE_ARRAY_BYTES, variable
from tpuapps.core import activity, donation, dtypes, tree
from tpuapps.core.array import Array
from tpuapps.core.errors import TracedValueError
from tpuapps.core.tapes import adopted, require_unwatched

_SHARED_BYTES = 1 << 10
# The primitives that take ordinary values beyond the range of float32.
STEEP = frozenset(("exp", "expm1", "sinh", "cosh", "power", "erfc"))

Value = TypeVar("Value")


class NotPointwiseError(BaseException):
    """A function that is being recorded mixes elements. No `except` of the function's own may hide that."""


@dataclass
class Trace:
    """A program under construction. If `sizes` is a list, it gets the bytes of every array made."""

    device: Device
    sizes: list[int] | None = None
    recorder: Callable[..., Any] | None = None  # takes the primitives in place of the device's backend
    builder: Any = None  # stands for the backend, loops and branches included: see `runtime.tracing`
    is_checked: bool = False  # this and `status` belong to `core.checks`
    status: Any = None
    is_differentiated: bool = False  # only with a builder
    outer: Trace | None = None  # only with a recorder: the program that adopts the foreign values it meets


@dataclass
class Ambient:
    """Settings that core needs. The runtime, which owns the configuration, fills them in."""

    device: Callable[[], Device] = field(default=lambda: backends.load("numpy").devices()[0])
    fast_products: Callable[[], bool] = field(default=lambda: False)
    # Whether profiles count the NumPy backend as a device, and not as the host's way to do small work.
    numpy_is_device: Callable[[], bool] = field(default=lambda: False)
    release_residents: Callable[[], bool] = field(default=lambda: False)  # tells whether there were any
    copy_into: Callable[[np.ndarray, np.ndarray], None] = field(default=np.copyto)
    # `in_range(name, operands, device, work)` gives `work(device)`, or uses the CPU if that lacks the range.
    in_range: Callable[..., Any] = field(default=lambda name, operands, device, work: work(device))
    # `check_steep(name, x, result, device)` fails the program being traced if `result` left that range.
    check_steep: Callable[..., None] = field(default=lambda *_: None)
    # Traces a call as an operation of the caller's own framework: see `core.tapes`.
    embed: Any = None
    custom_vjp: Any = None
    # These come from `tpuapps.numpy`: the module itself, a way to find a device by its name, the runtime's
    # `fall_back`, and whether the device that is planned for only emulates 64-bit types.
    namespace: Any = None
    named_device: Any = None
    fall_back: Any = None
    emulates_64_bit: Callable[[], bool] = field(default=lambda: False)


ambient = Ambient()
_snapshots: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
_trace: ContextVar[Trace | None] = ContextVar("tpuapps.trace", default=None)
_placement: ContextVar[Device | None] = ContextVar("tpuapps.placement", default=None)
# Set while a `ta.jit` function runs on NumPy, for which the functions of `tpuapps.numpy` then stand.
on_numpy: ContextVar[bool] = ContextVar("tpuapps.on_numpy", default=False)


def current_trace() -> Trace | None:
    return _trace.get()


def is_differentiating() -> bool:
    """Whether a gradient may be taken of what is being traced."""
    trace = _trace.get()
    return trace is not None and trace.is_differentiated


@contextlib.contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    outer = _trace.get()
    if trace and outer and outer.recorder and trace is not outer:
        raise NotPointwiseError("a loop or a branch")  # only they open a scope of their own
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


@contextlib.contextmanager
def placing(device: Device) -> Iterator[None]:
    """Make new arrays on `device` in place of the configured one."""
    token = _placement.set(device)
    try:
        yield
    finally:
        _placement.reset(token)


@contextlib.contextmanager
def running_on_numpy(is_on: bool) -> Iterator[None]:
    token = on_numpy.set(is_on)
    try:
        yield
    finally:
        on_numpy.reset(token)


@contextlib.contextmanager
def library_kernel() -> Iterator[None]:
    """What is traced in this block is shaped by the library, so no part of it is rolled into a loop."""
    builder = getattr(_trace.get(), "builder", None)
    if builder is None or builder.place is not None:
        yield
        return
    builder.place = 0
    try:
        yield
    finally:
        builder.place = None


def refusal(message: str) -> TracedValueError:
    """The error for what a trace cannot do. It is noted too, since the traced function might catch it."""
    if builder := getattr(_trace.get(), "builder", None):
        builder.refusal = message
    return TracedValueError(message)


def default_device() -> Device:
    return _placement.get() or ambient.device()


def as_device(device: Device | str) -> Device:
    if not isinstance(device, Device | str):
        raise TypeError(f'device must be one of ta.devices() or a name such as "gpu:0", not {device!r}.')
    return device if isinstance(device, Device) else ambient.named_device(device)


def emulates_bf16() -> bool:
    """The test mode in which default-precision products round their operands as a TPU does."""
    return variable("TPUAPPS_EMULATE_BF16") not in ("", "0")


def device_for(*values: Any) -> Device:
    """The device of the trace, else of the first Array among `values`, else the configured one."""
    trace = _trace.get()
    if trace is not None:
        return trace.device
    for value in values:
        if isinstance(value, Array):
            return value.device
    return default_device()


def builds_xla_program() -> bool:
    """Whether XLA will compile what is being traced, so that the steps of a long formula fuse."""
    trace = _trace.get()
    return trace is not None and trace.device.backend in ("jax", "tensorflow")


def has_primitive(name: str, *operands: Any) -> bool:
    """Whether the backend that would run `bind(name, *operands)` has that primitive."""
    return name not in backends.load(device_for(*operands).backend).missing_primitives


def _snapshot(host: np.ndarray) -> np.ndarray:
    """A copy for a program, which reads its constants later, by when the caller may have written to them.

    An array that is used again unchanged gives the same copy, so that the program holds it once.
    """
    if host.nbytes < _SHARED_BYTES:
        return host.copy()
    key, copy = (id(host), host.shape, host.dtype), host.copy()
    earlier = _snapshots.get(key)
    if earlier is not None and np.array_equal(earlier.view(np.uint8), copy.view(np.uint8)):
        return earlier
    _snapshots[key] = copy
    return copy


@functools.lru_cache(maxsize=1024)
def _earlier_runs(*signature: Hashable) -> Iterator[int]:
    """A backend compiles a single primitive in the call that first runs it."""
    return itertools.count()


def with_room(work: Callable[[], Value], device: Device) -> Value:
    """`work()`, tried again without the resident values if the device runs out of memory."""
    try:
        return work()
    except Exception as error:
        if not (backends.load(device.backend).is_out_of_memory(error) and ambient.release_residents()):
            raise
    return work()


def bind(name: str, *operands: Array | np.ndarray, **parameters: Any) -> Any:
    """Apply a backend's primitive. NumPy operands are constants; parameters must be hashable."""
    trace = _trace.get()
    if trace is not None and trace.recorder is not None:
        return trace.recorder(name, operands, parameters)
    device = device_for(*operands)
    if trace is None:
        return ambient.in_range(
            name, operands, device, functools.partial(_at_once, name, operands, parameters)
        )
    if name == "constant" or trace.builder or device.backend != "numpy":
        operands = tuple(_snapshot(x) if isinstance(x, np.ndarray) else x for x in operands)
    raws = [raw_on(operand, device) for operand in operands]
    backend = trace.builder or backends.load(device.backend)
    result = _wrap_all(backend.apply(name, raws, parameters, device), device)
    if name in STEEP and trace.builder and trace.builder.place is None:
        ambient.check_steep(name, operands[0], result, device)
    return result


def _at_once(name: str, operands: tuple[Any, ...], parameters: dict[str, Any], device: Device) -> Any:
    raws = [raw_on(operand, device) for operand in operands]
    backend = backends.load(device.backend)
    offered = donation.offered.get() if name in donation.UPDATES and backend.donates else None
    apply = backend.overwrite if offered == id(raws[0] if raws else None) else backend.apply_now
    start = functools.partial(apply, name, raws, parameters, device)
    compiles = device.backend != "numpy" and not next(
        _earlier_runs(name, device.backend, *parameters.values(), *[(x.shape, x.dtype) for x in operands])
    )
    result = with_room(lambda: activity.launch(start, device, operands, compiles=compiles), device)
    if offered is not None:
        donation.keep_private(result)
    return _wrap_all(result, device)


def _wrap_all(result: Any, device: Device) -> Any:
    if isinstance(result, tuple | list):
        return tuple(wrap(raw, device) for raw in result)
    return wrap(result, device)


def wrap(raw: Any, device: Device, weak: bool = False) -> Array:
    trace = _trace.get()
    is_recorded = trace is not None and (trace.recorder or trace.builder) is not None
    shape, dtype = (raw.shape, raw.dtype) if is_recorded else backends.load(device.backend).describe(raw)
    array = Array(raw, device, shape, dtype, traced=trace is not None, weak=weak)
    if trace is not None and trace.sizes is not None:
        trace.sizes.append(array.nbytes)
    return array


def raw_on(value: Array | np.ndarray, device: Device) -> Any:
    """`value` in a form that the backend of `device` takes: its own array, or a NumPy array."""
    if not isinstance(value, Array):
        return _staged(value, device)
    if value.traced and _trace.get() is None:
        raise TracedValueError(
            "An array made inside a compiled function was used after that function returned. "
            "Return it from the function instead of storing it."
        )
    return value.raw if value.device is device or value.device == device else np.asarray(value)


def as_host(value: Any, dtype: Any = None) -> np.ndarray:
    """`value` as a NumPy array of a dtype that devices have. Copies only if it must."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise TypeError("Arrays have no mask. Replace the masked values first, with `filled`.")
        require_unwatched(value)
    host = np.asarray(value, dtype=None if dtype is None else dtypes.as_dtype(dtype))
    return host.astype(dtypes.as_dtype(host.dtype), copy=False)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised host array that XLA on a CPU reads in place, without a copy."""
    nbytes = int(math.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + nbytes].view(dtype).reshape(shape)


def _staged(host: np.ndarray, device: Device) -> np.ndarray:
    """Copy a large array that the framework would copy anyway, but on one core and into fresh small pages."""
    if host.nbytes < HUGE_ARRAY_BYTES or device.kind != "cpu" or _trace.get() is not None:
        return host
    is_readable = host.flags.c_contiguous and host.ctypes.data % ALIGNMENT == 0
    if is_readable or not backends.load(device.backend).borrows_host_memory:
        return host
    staged = aligned_empty(host.shape, host.dtype)
    ambient.copy_into(staged, host)
    return staged


def to_device(value: Any, device: Device | None = None) -> Array:
    """Place `value` on a device. The result may share a host array's memory, so do not write to that."""
    if isinstance(value, Array) and (device is None or value.device == device):
        return value
    if (
        _trace.get() is not None
        and isinstance(placeholder := adopted(value), Array)
        and placeholder is not value
    ):
        return placeholder
    host = as_host(value)
    if _trace.get() is not None:
        return bind("constant", host)
    if device is None or isinstance(value, Array):  # the runtime checks what it sends itself
        return ambient.in_range(
            "to_device", [host], device or default_device(), functools.partial(_put, host)
        )
    return _put(host, device)


def _put(host: np.ndarray, device: Device) -> Array:
    staged = _staged(host, device)
    put = functools.partial(backends.load(device.backend).put, staged, device)
    return wrap(with_room(lambda: activity.upload(put, device, host.nbytes), device), device)


def start_fetching(results: Any) -> None:
    """Have these arrays copied to the host as soon as they are computed, if their framework can."""
    for leaf in tree.flatten(results)[0]:
        backends.load(leaf.device.backend).start_get(leaf.raw)


def to_host(value: Any) -> np.ndarray:
    """A kernel's output as a writable NumPy array. It may take over the memory: do not use `value` again."""
    if not isinstance(value, Array):
        return np.asarray(value)
    value.require_concrete("a NumPy array")
    donation.share(value.raw)
    return activity.fetch(backends.load(value.device.backend).release, value)
