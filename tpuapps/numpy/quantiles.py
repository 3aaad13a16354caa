"""Order statistics: medians, quantiles and percentiles, with NaN kept or skipped."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.primitives.conversion import as_operand, is_weak
from tpuapps.core.primitives.shapes import Axes, axis_tuple
from tpuapps.numpy.requirements import require
from tpuapps.numpy.statistics import mean
from tpuapps.numpy.support import placed

Position = Callable[[Array, Array], Array]


def _plotting_position(alpha: float, beta: float) -> Position:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where quantile q lies among n sorted values, by Hyndman and Fan's definitions. A product is rounded to a
# whole number before anything is added to it, or a fused multiply-add could pick the neighbour.
_PICKING: dict[str, Position] = {
    "lower": lambda n, q: core.floor((n - 1) * q),
    "higher": lambda n, q: core.ceil((n - 1) * q),
    "nearest": lambda n, q: core.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: core.ceil(n * q) - 1,
    "closest_observation": lambda n, q: core.rint(n * q) - 1,
}
_POSITIONS: dict[str, Position] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (core.floor((n - 1) * q) + core.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: 0.5 * (core.floor(n * q) + core.ceil(n * q) - 1),
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
    **_PICKING,
}


def _as_rows(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` with these axes joined into its last one."""
    rows = core.moveaxis(x, axes, range(-len(axes), 0))
    return core.reshape(rows, (*rows.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes)))


def _counted(rows: Array, skip_nan: bool) -> Array:
    if skip_nan:
        return core.sum(~core.isnan(rows), -1, keepdims=True)
    return core.full((1,) * rows.ndim, rows.shape[-1])


def _median(a: Any, axis: Axes | None, keepdims: bool, skip_nan: bool) -> Array:
    a = core.asarray(a)
    axes = axis_tuple(axis, a.ndim)
    rows = core.sort(_as_rows(a, axes))
    if rows.shape[-1]:
        count = _counted(rows, skip_nan)
        pair = core.gather_along_axis(rows, core.concat([(count - 1) // 2, count // 2], -1))
        middle = core.where(count[..., 0] % 2 == 1, mean(pair[..., :1], -1), mean(pair, -1))
        middle = middle if skip_nan else core.where(core.isnan(rows[..., -1]), math.nan, middle)
    else:
        middle = mean(rows, -1)
    return core.expand_dims(middle, axes) if keepdims else middle


@placed
def median(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the two middle ones.

    >>> print(median([7, 1, 2, 4]))
    3.0
    """
    return _median(x, axis, keepdims, False)


@placed
def nanmedian(a: Any, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The median of the elements that are not NaN.

    >>> print(nanmedian([7, 1, np.nan, 4]))
    4.0
    """
    return _median(a, axis, keepdims, True)


def _weight_rows(caller: str, weights: Any, a: Array, axes: tuple[int, ...]) -> Array:
    weights = core.asarray(weights, np.float64)
    require(weights >= 0, ValueError(f"{caller}: weights must not be negative or NaN."))
    if weights.shape == a.shape:
        return _as_rows(weights, axes)
    if weights.shape != tuple(a.shape[axis] for axis in axes):
        raise ValueError(f"{caller}: weights of shape {weights.shape} do not fit axes {axes} of {a.shape}.")
    return core.reshape(weights, -1)


def _weighted(caller: str, rows: Array, weights: Array, q: Array) -> Array:
    """The first value of each row at which the share of the weight reaches `q`."""
    rows, weights = core.sort_together(rows, core.where(core.isnan(rows), 0, weights))
    running = core.accumulate(weights, "add")
    total = running[..., -1:]
    is_usable = (core.isfinite(total) & (total > 0)) | core.isnan(rows[..., :1])
    require(is_usable, ValueError(f"{caller}: weights must be finite, and not all zero."))
    shares = core.astype(running / total, q.dtype)[..., None, :]
    return core.gather_along_axis(rows, core.sum((shares < q[:, None]) | (shares == 0), -1))


def _interpolated(rows: Array, position: Array, dtype: np.dtype) -> Array:
    low, high = (
        core.astype(core.gather_along_axis(rows, core.astype(rounded(position), np.int64)), dtype)
        for rounded in (core.floor, core.ceil)
    )
    share = core.astype(position - core.floor(position), dtype)
    between = core.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return core.where(low == high, low, between)


def _quantile(
    caller: str, a: Any, q: Any, axis: Axes | None, method: str, keepdims: bool, weights: Any
) -> Array:
    if method not in _POSITIONS:
        raise ValueError(f"{caller}: method must be one of {', '.join(_POSITIONS)}, not {method!r}.")
    if weights is not None and method != "inverted_cdf":
        raise ValueError(f'{caller}: only method="inverted_cdf" takes weights, not {method!r}.')
    a, skip_nan, whole = core.asarray(a), caller.startswith("nan"), 100 if "percentile" in caller else 1
    given = as_operand(q)
    require((given >= 0) & (given <= whole), ValueError(f"{caller}: q must be in the range [0, {whole}]."))
    shares = core.reshape(given / whole, -1)
    axes = axis_tuple(axis, a.ndim)
    rows = _as_rows(a, axes)
    if rows.shape[-1] == 0:
        if not skip_nan:
            raise IndexError(f"{caller} needs at least one element, but got shape {a.shape}.")
        rows = core.full((*rows.shape[:-1], 1), math.nan, core.result_type(a, 1.0))
    if weights is not None:
        result = _weighted(caller, rows, _weight_rows(caller, weights, a, axes), shares)
    else:
        count = core.astype(_counted(rows, skip_nan), shares.dtype)
        position = core.maximum(core.minimum(_POSITIONS[method](count, shares), count - 1), 0)
        if method in _PICKING or (method == "linear" and whole == 1 and given.dtype.kind in "iu"):
            result = core.gather_along_axis(core.sort(rows), core.astype(position, np.int64))
        else:
            dtype = core.result_type(a.dtype, 1.0 if is_weak(q) else shares.dtype)
            result = _interpolated(core.sort(rows), position, dtype)
    if not skip_nan and a.dtype.kind not in "biu":
        result = core.where(core.any(core.isnan(rows), -1, keepdims=True), math.nan, result)
    kept = [1 if index in axes else n for index, n in enumerate(a.shape) if keepdims or index not in axes]
    return core.reshape(core.moveaxis(result, -1, 0), (*given.shape, *kept))


def _publish(call: str, printed: str, summary: str) -> Callable[..., Array]:
    """The function that is named by the `call` that serves as its example."""
    name = call.partition("(")[0]

    def function(
        a: Any,
        q: Any,
        axis: Axes | None = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Any = None,
    ) -> Array:
        return _quantile(name, a, q, axis, method, keepdims, weights)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{summary}, by any method of `numpy.{name}`.\n\n>>> print({call})\n{printed}\n"
    return placed(function)


quantile = _publish("quantile([1, 2, 4], [0.25, 1])", "[1.5 4. ]", "The values at shares `q` of the data")
percentile = _publish("percentile([1, 2, 4], 75)", "3.0", "The values at `q` percent of the data")
nanquantile = _publish("nanquantile([1, np.nan, 4], 0.5)", "2.5", "`quantile` without the NaNs")
nanpercentile = _publish("nanpercentile([1, np.nan, 4], 50)", "2.5", "`percentile` without the NaNs")
