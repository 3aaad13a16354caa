"""Making arrays, and changing their dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import dtypes, tree
from tpuapps.core.array import Array
from tpuapps.core.dispatch import (
    aligned_empty,
    ambient,
    as_host,
    bind,
    current_trace,
    device_for,
    is_differentiating,
    to_device,
)
from tpuapps.core.tapes import adopted, embedded, framework_of

# What a function passes to `bind`: an Array, or a NumPy array as a constant.
Operand = Array | np.ndarray
Shape = int | Sequence[int]
PYTHON_NUMBERS = (int, float, complex)


def _holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return current_trace() is not None and any(map(_holds_traced, value))
    return (
        value.traced
        if isinstance(value, Array)
        else current_trace() is not None and bool(framework_of([value]))
    )


def asarray(value: Any, dtype: Any = None) -> Array:
    """`value` as a new Array, which no later assignment to `value` changes. Host data is copied."""
    if isinstance(value, Array):
        if dtype is not None:
            return astype(value, dtype)
        copy = value.copy()
        copy.is_scalar = not copy.shape  # what is computed from a 0-d array is a scalar
        return copy
    if _holds_traced(value):
        if not isinstance(value, list | tuple):
            return asarray(adopted(value), dtype)
        return asarray(core.stack([asarray(item, dtype) for item in value]), dtype)
    host = as_host(value, dtype)
    if current_trace() is None:
        snapshot = aligned_empty(host.shape, host.dtype)
        snapshot[...] = host
        host = snapshot
    return to_device(host)


def astype(x: Any, dtype: Any) -> Array:
    if type(x) is core.numbers.Number:
        return x.converted(dtypes.as_dtype(dtype))
    x, dtype = asarray(x), dtypes.as_dtype(dtype)
    if x.dtype == dtype:
        return with_weakness(x, False)
    if x.dtype.kind == "c" and dtype == bool:
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        return astype(bind("real", x), dtype)
    if np.complex128 in (x.dtype, dtype):
        # The TPU compiler aborts on a conversion to or from complex128, so convert the parts.
        part = np.finfo(dtype).dtype
        imag = astype(bind("imag", x), part) if x.dtype.kind == "c" else np.zeros((), part)
        return bind("complex", astype(core.real(x), part), imag)
    return bind("astype", x, dtype=dtype)


def bitcast(x: Any, dtype: Any) -> Array:
    """The same bits as another dtype. A narrower type adds a last axis; a wider one consumes it."""
    x, dtype = asarray(x), dtypes.as_dtype(dtype)
    if x.dtype == np.float64 and dtype == np.int64 and x.traced:
        # The TPU compiler takes both halves of such a bitcast as unsigned, and then refuses to shift them.
        return astype(bind("bitcast", x, dtype=np.dtype(np.uint64)), dtype)
    return x if x.dtype == dtype else bind("bitcast", x, dtype=dtype)


def with_weakness(x: Array, weak: bool) -> Array:
    return x if x.weak == weak else Array(x.raw, x.device, x.shape, x.dtype, traced=x.traced, weak=weak)


def is_weak(value: Any) -> bool:
    return type(value) in PYTHON_NUMBERS or (isinstance(value, Array) and value.weak)


def promotion_type(value: Any) -> Any:
    """The dtype of `value`, or int, float or complex if it promotes as a Python number."""
    if isinstance(value, Array):
        return dtypes.WEAK_TYPES[value.dtype.kind] if value.weak else value.dtype
    if type(value) in PYTHON_NUMBERS:
        return type(value)
    return (asarray if _holds_traced(value) else as_host)(value).dtype


def result_type(*values: Any) -> np.dtype:
    """The dtype that arrays, numbers and dtypes have in common."""
    kinds = [dtypes.parse(v) if isinstance(v, np.dtype | type | str) else promotion_type(v) for v in values]
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if strong and all(map(dtypes.is_bfloat16, strong)) and complex not in kinds:
        return strong[0]
    if not strong and (arrays := [value.dtype for value in values if isinstance(value, Array)]):
        # Weak arrays keep their own width, so that a loop counter stays int32.
        kinds = [*arrays, *(type(value) for value in values if not isinstance(value, Array))]
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in kinds))


def as_operand(value: Any, dtype: Any = None) -> Operand:
    """`value` in `dtype`. Host values stay on the host, so that they follow the other operands' device."""
    if isinstance(value, Array):
        return value if dtype is None or value.dtype == dtype else astype(value, dtype)
    if type(value) in PYTHON_NUMBERS:
        with np.errstate(over="ignore"):
            return as_host(value, dtype)
    if _holds_traced(value):
        return asarray(value, dtype)
    host = as_host(value)
    if dtype is not None and host.dtype != dtype:
        return host.astype(dtype)
    # A device reads its operands later, by when the caller may have written to this one.
    return host if current_trace() is not None else host.copy()


def promote(*values: Any) -> list[Operand]:
    dtype = result_type(*values)
    return [as_operand(value, dtype) for value in values]


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) or np.ndim(shape) else (shape,)
    return tuple(size.__index__() for size in sizes)  # type: ignore[union-attr]


def full(shape: Shape, fill_value: Any, dtype: Any = None) -> Array:
    shape = as_shape(shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"negative dimensions are not allowed: got shape {shape}")
    value = as_operand(fill_value, None if dtype is None else dtypes.as_dtype(dtype))
    return core.broadcast_to(astype(value, value.dtype), shape)


def zeros(shape: Shape, dtype: Any = np.float64) -> Array:
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: Any = np.float64) -> Array:
    return full(shape, 1, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Array:
    x = asarray(x)
    value = as_operand(fill_value, x.dtype if dtype is None else dtypes.as_dtype(dtype))
    return full(x.shape, to_device(value, device_for(x)))


def zeros_like(x: Any, dtype: Any = None) -> Array:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Array:
    return full_like(x, 1, dtype)


def iota(size: int, dtype: Any = np.int32) -> Array:
    """0, 1, ..., size − 1, in int32 by default because a TPU only emulates int64."""
    return astype(bind("iota", size=int(size), dtype=np.dtype(np.int32 if size < 2**31 else np.int64)), dtype)


def stop_gradient(x: Any) -> Any:
    """The same arrays, in any nesting, as constants to `ta.grad` and its kin.

    >>> import tpuapps as ta
    >>> float(ta.grad(lambda x: x * ta.stop_gradient(x))(3.0))
    3.0
    """
    trace = current_trace()
    if framework := framework_of([x]):
        return embedded(framework, stop_gradient, (x,), {})
    if trace is None or not (trace.is_differentiated or trace.recorder):
        return x

    def stopped(leaf: Any) -> Any:
        if not (isinstance(leaf, Array) and leaf.traced and dtypes.kind(leaf.dtype) in "fc"):
            return leaf
        return with_weakness(bind("stop_gradient", leaf), leaf.weak)

    return tree.map_leaves(stopped, x, as_is=True)


def with_slope_of(x: Array, smooth: Array) -> Array:
    """`x`, which mends special values of the formula `smooth`, with the derivative of that."""
    if not is_differentiating():
        return x
    return ambient.custom_vjp(lambda value, _: value, lambda _, seed, __: (None, seed))(
        stop_gradient(x), smooth
    )


def barrier(*arrays: Any) -> tuple[Array, ...]:
    """The same arrays, as a line across which the compiler neither fuses nor simplifies."""
    operands = tuple(map(asarray, arrays))
    return operands if current_trace() is None else bind("barrier", *operands)
