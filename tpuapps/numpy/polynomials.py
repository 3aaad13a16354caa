"""Polynomials as vectors of coefficients, with the highest power first."""

import warnings
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy import linalg
from tpuapps.numpy.support import placed


@placed
def polyval(p: Any, x: Any) -> Array:
    """The polynomial's values at `x`, by Horner's rule.

    >>> print(polyval([3, 0, 1], [1, 5]))
    [ 4 76]
    """
    x = core.asarray(x)
    y = core.zeros_like(x)
    for coefficient in core.asarray(p):
        y = y * x + coefficient
    return y


@placed
def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that fits `y`, or each of its columns, by least squares.

    `full` adds the residuals, rank, singular values and `rcond`, and `cov` the coefficients' covariance.

    >>> print(polyfit([0, 1, 2], [1, 3, 5], 1).round(6))
    [2. 1.]
    """
    x, y, order = core.asarray(x) + 0.0, core.asarray(y) + 0.0, int(deg) + 1
    if order < 1:
        raise ValueError(f"polyfit: deg must not be negative, but is {deg}.")
    if x.ndim != 1 or x.size == 0 or y.ndim > 2 or y.shape[:1] != x.shape:
        raise TypeError(f"polyfit needs shapes (n,) and (n,) or (n, k), but got {x.shape} and {y.shape}.")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    x = core.astype(x, core.result_type(x, np.float64))
    powers = core.stack([x**power for power in range(order - 1, 0, -1)] + [core.ones_like(x)], 1)
    column = (slice(None), *[None] * (y.ndim - 1))
    if w is not None:
        w = core.asarray(w)
        if w.shape != x.shape:
            raise TypeError(f"polyfit needs a weight for each of {len(x)} points, but got shape {w.shape}.")
        powers, y = powers * w[:, None], y * w[column]
    scale = linalg.norm(powers, axis=0)  # columns of equal length condition the problem best
    powers = powers / scale
    solution, residuals, rank, singular_values = linalg.lstsq(powers, y, rcond)
    coefficients = solution / scale[column]
    if full:
        return coefficients, residuals, core.astype(rank, np.int32), singular_values, rcond
    if not rank.traced and rank != order:
        warnings.warn("polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=4)
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= order:
        raise ValueError(f"polyfit needs more than {order} points to scale the covariance, but got {len(x)}.")
    spread = linalg.inv(powers.T @ powers) / (scale[:, None] * scale)
    variance = 1 if cov == "unscaled" else residuals / (len(x) - order)
    return coefficients, (spread if y.ndim == 1 else spread[..., None]) * variance
