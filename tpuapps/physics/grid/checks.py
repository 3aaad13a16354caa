"""Checks of the arguments that several functions share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tapes import require_unwatched
from tpuapps.ops.tiling import regions
from tpuapps.runtime import Target, UnsupportedError, as_source
from tpuapps.runtime.planning.targets import target_of
from tpuapps.runtime.ranges import has_background, sample_of

Range = tuple[float, float]

_FAINT = 2.0**-52
_SCAN_POINTS = 1 << 18
# A step at the very limit, typed as a decimal or worked out from float32 data, is still accepted.
_STABILITY_SLACK = 1 + 2e-7


def as_grid(values: Any, name: str, operation: str, *, complex_allowed: bool = False) -> Any:
    """A grid of numbers in 1 to 3 dimensions, left where it is: on the host, a device or a disk."""
    try:
        grid = as_source(values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: {name} is not a grid of numbers. {error}") from None
    if grid.dtype.kind not in ("biufc" if complex_allowed else "biuf"):
        raise TypeError(f"{operation}: {name} must hold real numbers, but its dtype is {grid.dtype}.")
    if not 1 <= len(grid.shape) <= 3:
        raise ValueError(f"{operation}: {name} must have 1 to 3 dimensions, but its shape is {grid.shape}.")
    return grid


def with_labels(result: Any, given: Any) -> Any:
    """A host result with the dimensions, coordinates and attributes of ``given``, if that is from xarray."""
    is_labelled = hasattr(type(given), "dims") and hasattr(type(given), "coords")
    if not (is_labelled and isinstance(result, np.ndarray)):
        return result
    return type(given)(result, given.coords, given.dims, given.name, dict(given.attrs))


def as_coefficient(values: Any, name: str, shape: tuple[int, ...], operation: str) -> Any:
    """A Python number, or a real array that broadcasts to ``shape`` and has as many axes."""
    array = as_source(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{operation}: {name} must hold real numbers, but its dtype is {array.dtype}.")
    if not array.shape:
        return array.reshape((1,) * len(shape)) if is_traced(array) else float(array)
    if not broadcasts_to(array, shape):
        raise ValueError(
            f"{operation}: {name} has shape {array.shape}, but the grid has shape {shape}. "
            "Give a number, or an array of the grid's shape."
        )
    return array


def broadcasts_to(array: Any, shape: tuple[int, ...]) -> bool:
    sizes = zip(array.shape, shape, strict=False)
    return len(array.shape) == len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def solver_dtype(dtype: np.dtype) -> np.dtype:
    """Integer grids are solved in float64, and half-precision ones in float32."""
    return np.dtype(np.float64) if dtype.kind in "biu" else np.promote_types(dtype, np.float32)


def is_traced(value: Any) -> bool:
    return isinstance(value, Array) and value.traced


def finite_number(value: Any, name: str, operation: str) -> float:
    require_unwatched(value)
    if isinstance(value, (str, bytes)) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{operation}: {name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{operation}: {name} must be finite, but it is {value}.")
    return float(value)


def positive_number(value: Any, name: str, operation: str, *, or_zero: bool = False) -> float:
    number = finite_number(value, name, operation)
    if number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{operation}: {name} must be {'zero or ' * or_zero}positive, but it is {value}.")
    return number


def parameter(value: Any, name: str, operation: str, *, signed: bool = False, or_zero: bool = False) -> Any:
    """A finite number, positive unless ``signed``. A traced one is checked when its program returns."""
    if not is_traced(value) or isinstance(value, core.numbers.Number):
        return _plain_parameter(name, operation, signed, or_zero, value)
    if value.ndim or value.dtype.kind not in "iuf":
        raise TypeError(f"{operation}: {name} must be a number, not {value.dtype} of shape {value.shape}.")
    seen = core.stop_gradient(value).astype(np.float64)
    holds = core.isfinite(seen) & (signed or (seen >= 0 if or_zero else seen > 0))
    core.checks.require(holds, seen, _plain_parameter, name, operation, signed, or_zero)
    return value


def _plain_parameter(name: str, operation: str, signed: bool, or_zero: bool, value: Any) -> float:
    if signed:
        return finite_number(value, name, operation)
    return positive_number(value, name, operation, or_zero=or_zero)


def whole_number(value: Any, name: str, operation: str, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{operation}: {name} must be a whole number, not {value!r}.")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{operation}: {name} must be at least {least} and below 2**63, but it is {value}.")
    return int(value)


def spacing_of(dx: Any, ndim: int, operation: str) -> tuple[float, ...]:
    """``dx``, for all axes or one per axis, as one positive number per axis."""
    lengths = list(dx) if np.ndim(dx) else [dx] * ndim
    if len(lengths) != ndim:
        raise ValueError(
            f"{operation}: dx has {len(lengths)} entries for {ndim} axes. Give one, or one per axis."
        )
    spacing = tuple(positive_number(length, "the spacing dx", operation) for length in lengths)
    if not all(1e-100 <= length <= 1e100 for length in spacing):  # a cell's volume must fit float64
        raise ValueError(f"{operation}: the spacing dx is {dx}, outside 1e-100 to 1e100. Check its units.")
    return spacing


def require_stable(dt: float, limit: Any, operation: str) -> None:
    """A traced limit raises when its program returns."""
    if is_traced(limit):
        core.checks.require(dt <= limit * _STABILITY_SLACK, limit, _require_stable_later, dt, operation)
    elif dt > limit * _STABILITY_SLACK:
        # Rounded down, so that the figure can be typed back in.
        unit = 10.0 ** (math.floor(math.log10(limit)) - 5)
        raise ValueError(
            f"{operation}: the time step dt={dt:.6g} is unstable. The largest stable step is "
            f"{math.floor(limit * (1 + 1e-12) / unit) * unit:.6g}. Use a smaller one, or let dt=None choose."
        )


def _require_stable_later(dt: float, operation: str, limit: float) -> None:
    require_stable(dt, limit, operation)


def steps_to_cover(duration: float, dt: float, operation: str) -> tuple[int, float]:
    """The fewest steps of at most ``dt`` that end exactly at ``duration``, and their length."""
    steps = duration / dt * (1 - 1e-12)
    if steps >= 2**63:
        raise ValueError(
            f"{operation}: duration={duration:g} needs {steps:.3g} steps of {dt:.3g}. Check the units."
        )
    steps = max(math.ceil(steps), int(duration > 0))
    return steps, duration / steps if steps else dt


def _regions(array: Any) -> Iterable[Any]:
    rows = max(1, _SCAN_POINTS // max(math.prod(array.shape[1:]), 1))
    # On disk, a few rows would cost as much as whole tiles.
    block = getattr(array, "tile_shape", None) or (rows, *array.shape[1:])
    return regions(array.shape, block)


def _blocks(array: Any) -> Iterator[np.ndarray]:
    return (np.asarray(array[region]) for region in _regions(array))


def differ_by_at_most(first: Any, second: Any, tolerance: float) -> bool:
    """Whether two grids, wherever they lie, are that close in every cell. A NaN is close to nothing."""
    if (
        isinstance(first, Array)
        and isinstance(second, Array)
        and not target_of(first.device).shares_host_memory
    ):
        return bool(core.all(core.abs(second - first) <= tolerance))
    first, second = (np.asarray(x) if isinstance(x, Array) else x for x in (first, second))
    with np.errstate(invalid="ignore", over="ignore"):
        changes = (np.abs(np.asarray(second[part]) - np.asarray(first[part])) for part in _regions(first))
        return all(change.max() <= tolerance for change in changes)


def mean_value(array: Any) -> float:
    if isinstance(array, np.ndarray | Array):
        return float(array.mean(dtype=np.float64))
    return sum(float(block.sum(dtype=np.float64)) for block in _blocks(array)) / math.prod(array.shape)


def hull(values: Sequence[float]) -> Range:
    """The least and the greatest of some numbers. NaN if one is."""
    return (math.nan, math.nan) if any(map(math.isnan, values)) else (min(values), max(values))


def as_limits(ends: Range, dtype: np.dtype) -> tuple[Any, Any]:
    """Bounds for a kernel to clip to. An unknown one is infinite, and the faint end of a tail is zero."""
    low, high = ends
    low = -math.inf if math.isnan(low) else 0.0 if 0 < low < high * _FAINT < math.inf else low
    high = math.inf if math.isnan(high) else 0.0 if 0 > high > low * _FAINT > -math.inf else high
    with np.errstate(over="ignore"):
        return dtype.type(low), dtype.type(high)


def value_range(array: Any) -> Range:
    """The least and greatest value of a real array or number. NaN if it holds one, or is being traced."""
    if is_traced(array):
        return math.nan, math.nan
    if not getattr(array, "shape", ()):
        return float(array), float(array)
    if 0 in array.shape:
        return 0.0, 0.0
    if isinstance(array, Array) and not target_of(array.device).shares_host_memory:
        return float(core.min(array)), float(core.max(array))
    blocks = _blocks(np.asarray(array) if isinstance(array, Array) else array)
    extremes = np.array([(block.min(), block.max()) for block in blocks], np.float64)
    return float(extremes.min()), float(extremes.max())


class MaxNorm:
    """The largest absolute value in some arrays and numbers. They are scanned once, and only if asked for."""

    def __init__(self, values: Sequence[Any], trusts_traced: bool) -> None:
        self._values = values
        self._trusts_traced = trusts_traced
        self._ranges: list[Range] | None = None
        self._backgrounds: dict[tuple[int, float], bool] = {}

    def starting_with(self, values: Sequence[Any]) -> MaxNorm:
        """The same, with ``values`` in place of as many of the first."""
        return MaxNorm([*values, *self._values[len(values) :]], self._trusts_traced)

    def ranges(self) -> list[Range]:
        """The `value_range` of each."""
        if self._ranges is None:
            self._ranges = list(map(value_range, self._values))
        return self._ranges

    def largest(self) -> float:
        pairs = zip(self._values, self.ranges(), strict=True)
        seen = [ends for value, ends in pairs if not (self._trusts_traced and is_traced(value))]
        return float(np.abs([(0.0, 0.0), *seen]).max())

    def require_above_noise(self, index: int, dtype: np.dtype, scale: float = 0.0) -> None:
        """A transform spreads the rounding of the largest value everywhere. A background must stand clear.

        `scale` is the largest value of the work, if that exceeds the array's own.
        """
        array, (low, high) = self._values[index], self.ranges()[index]
        level = max(scale, -low, high) * math.sqrt(np.finfo(dtype).eps)
        if low >= level or high <= -level:
            return
        if (index, level) not in self._backgrounds:
            parts = [array] if isinstance(array, np.ndarray | Array) else _blocks(array)
            self._backgrounds[index, level] = any(has_background(sample_of(part), level) for part in parts)
        if self._backgrounds[index, level]:
            raise UnsupportedError("the rounding of its largest values would drown the input's background")

    def require_finite(self, dtype: np.dtype, target: Target) -> None:
        """A product multiplies far cells by zero, which spreads a NaN or an infinity too far."""
        limit = 1e28 if dtype.itemsize == 4 or not target.has_native_64_bit else 1e290
        if not self.largest() < limit:
            if not self._trusts_traced and any(map(is_traced, self._values)):
                raise UnsupportedError("a traced field cannot be checked for NaN")
            raise UnsupportedError("the input holds NaN, infinity or values near overflow")
