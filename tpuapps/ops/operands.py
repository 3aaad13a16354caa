"""Taking the caller's arrays in, and handing results back."""

import math
import operator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes
from tpuapps.runtime import as_source, like_inputs, settings

PRECISIONS = ("highest", "fast", "int8")


def operand(operation: str, name: str, value: Any, *, streamed: bool = False) -> Any:
    """`value` as an Array or a NumPy array. An array on disk stays there if the operation is `streamed`."""
    try:
        source = as_source(value)
        dtypes.as_dtype(source.dtype)
    except TypeError as error:
        raise TypeError(f"{operation}: `{name}` is not numeric. {error}") from None
    return source if streamed else loaded(source)


def is_on_disk(x: Any) -> bool:
    return not isinstance(x, np.ndarray | Array)


def loaded(x: Any) -> Any:
    return core.as_host(x[(slice(None),) * len(x.shape)]) if is_on_disk(x) else x


def is_known_finite(x: Any) -> bool:
    """Whether `x` surely holds no infinity or NaN. Only arrays in the host's memory are scanned."""
    with np.errstate(all="ignore"):
        return x.dtype.kind in "biu" or (isinstance(x, np.ndarray) and bool(np.isfinite(x.sum())))


def is_tracing() -> bool:
    return core.dispatch.current_trace() is not None


def stays_on_device(*values: Any) -> bool:
    """Whether a result made from `values` is an Array."""
    return is_tracing() or any(isinstance(value, Array) for value in values)


def namespace(*arrays: Any) -> Any:
    """The module whose functions leave these arrays where they are."""
    return core if any(isinstance(array, Array) for array in arrays) else np


def cast(array: Any, dtype: np.dtype) -> Any:
    return array if array.dtype == dtype else array.astype(dtype)


def nbytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def transferred(*values: Any) -> int:
    """The bytes of `values` that are not on a device yet."""
    return sum(nbytes(value) for value in values if value is not None and not isinstance(value, Array))


def whole_number(
    operation: str, name: str, value: Any, least: float = 1, *, most: float = math.inf, of: str = ""
) -> int:
    """`value` as an int in [least, most]. `of` tells the caller what `most` is."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} must be a Python integer, not {value!r}.") from None
    if not least <= number <= most:
        allowed = f"at least {least}" if most == math.inf else f"between {least} and {most}, {of}"
        raise ValueError(f"{operation}: {name} is {number}, but must be {allowed}.")
    return number


def resolve_precision(operation: str, precision: str | None, dtype: np.dtype) -> str:
    """The precision that applies: integers are exact whatever was asked for."""
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(
            f'{operation}: precision must be "highest", "fast", "int8" or None, not {precision!r}.'
        )
    if precision == "int8" and dtype.kind == "c":
        raise TypeError(f'{operation}: precision="int8" needs real values, not {dtype}. Use "fast".')
    return "highest" if dtype.kind in "biu" else precision or settings().precision


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which partial results are kept: 16-bit floats are rounded only once, at the end."""
    return np.dtype(np.float32) if dtypes.kind(dtype) == "f" and dtype.itemsize < 4 else dtype


def deliver(result: Any, dtype: np.dtype, *inputs: Any) -> Any:
    """`result` in `dtype`, on the device if any of `inputs` was, and else as a contiguous NumPy array."""
    if not isinstance(result, Array):
        with np.errstate(over="ignore"):
            result = np.asarray(result).astype(dtype, order="C", copy=False)
    return like_inputs(result.astype(dtype) if isinstance(result, Array) else result, *inputs)
