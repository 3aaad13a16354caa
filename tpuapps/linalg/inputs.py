"""Checking the caller's arrays. One that is on a device stays there."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tapes import adopted
from tpuapps.core.tiles import Source
from tpuapps.ops.factor.batches import check_matrices
from tpuapps.ops.operands import cast, namespace


def as_numbers(function: str, name: str, value: Any) -> Any:
    if isinstance(value := adopted(value), Array):
        return value
    if hasattr(value, "toarray"):
        raise ValueError(f"{function}: {name} is a sparse matrix. Make it dense with toarray().")
    try:
        array = np.asarray(value)
        # A DataFrame with nullable or mixed columns gives objects.
        return core.as_host(array.astype(np.float64) if array.dtype == object else value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{function}: {name} must be a rectangular array of numbers. {error}") from None


def float_dtype(*arrays: Any) -> np.dtype:
    """SciPy's rule: the narrowest of float32, float64 and their complex types that holds the values."""
    return np.result_type(np.float32, *(array.dtype for array in arrays))


def real_dtype(function: str, *arrays: Any) -> np.dtype:
    """float32 for narrow floats, and else float64."""
    if any(array.dtype.kind == "c" for array in arrays):
        raise TypeError(f"{function} needs real values, but got complex ones.")
    return float_dtype(*arrays) if any(array.dtype.kind not in "biu" for array in arrays) else np.dtype(float)


def _refuse_entry(function: str, name: str, shape: tuple[int, ...], position: float) -> None:
    where = list(map(int, np.unravel_index(int(position), shape)))
    raise ValueError(f"{function}: {name} must not contain infs or NaNs, but has one at index {where}.")


def require_finite(function: str, name: str, array: Any) -> None:
    """Under `ta.jit`, the error comes once the program has run."""
    if not array.size:
        return
    xp = namespace(array)
    is_finite = xp.isfinite(array)
    if isinstance(is_finite, Array) and is_finite.traced:
        first = core.astype(core.argmax(core.reshape(~is_finite, (-1,)), 0), np.float64)
        core.checks.require(core.all(is_finite), first, _refuse_entry, function, name, array.shape)
    elif not xp.all(is_finite):
        _refuse_entry(function, name, array.shape, np.argmin(np.asarray(is_finite)).item())


def as_matrices(function: str, name: str, value: Any, *, square: bool, check_finite: bool) -> Any:
    array = as_numbers(function, name, value)
    if array.ndim < 2 and array.size == 1:
        array = array.reshape(1, 1)
    check_matrices(function, name, array, square=square, error=ValueError)
    if check_finite:
        require_finite(function, name, array)
    return cast(array, float_dtype(array))


def as_points(function: str, name: str, value: Any) -> Any:
    """A table with a row for each point. One on disk stays there."""
    is_stored = isinstance(value, Source) and isinstance(value.dtype, np.dtype) and not hasattr(value, "iloc")
    if isinstance(value, np.memmap) or (
        is_stored and not isinstance(value, np.ndarray) and not hasattr(value, "toarray")
    ):
        points = value
    else:
        points = as_numbers(function, name, value)
    if len(points.shape) != 2 or points.shape[1] == 0:
        raise ValueError(
            f"{function}: {name} must have a row for each point and a column for each dimension, not shape "
            f"{points.shape}. Use reshape(1, -1) for one point, or reshape(-1, 1) for one dimension."
        )
    return points
