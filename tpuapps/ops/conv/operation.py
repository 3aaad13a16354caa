"""Correlation in one to three dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.ops.conv.strategies import CONV, Correlation
from tpuapps.ops.matmul.arithmetic import arithmetic_for
from tpuapps.ops.operands import deliver, operand, resolve_precision, whole_number
from tpuapps.ops.tiling import Shape
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

_NAME = CONV.name


def _padding(mode: str, window: Shape) -> tuple[tuple[int, int], ...]:
    if mode not in ("valid", "same", "full"):
        raise ValueError(f'{_NAME}: mode must be "valid", "same" or "full", not {mode!r}.')
    return tuple(
        {"valid": (0, 0), "same": (n // 2, (n - 1) // 2), "full": (n - 1, n - 1)}[mode] for n in window
    )


def _strides(stride: Any, rank: int) -> Shape:
    strides = tuple(stride) if isinstance(stride, tuple | list) else (stride,) * rank
    if len(strides) != rank:
        raise ValueError(f"{_NAME}: stride={stride} does not match a window of {rank} axes.")
    return tuple(whole_number(_NAME, "stride", step, 1) for step in strides)


def _window_rank(x: Any, weights: Any, channels: bool) -> int:
    rank = weights.ndim - 2 * channels
    shapes = f"x has shape {x.shape} and weights {weights.shape}"
    if not 1 <= rank <= 3 or x.ndim < rank + channels or weights.size == 0:
        form = (
            "(..., *grid, channels) and (*window, channels, filters)"
            if channels
            else "(..., *grid) and (*window)"
        )
        raise ValueError(
            f"{_NAME} needs {form}, with a window of 1 to 3 axes that is not empty, but {shapes}."
        )
    if channels and x.shape[-1] != weights.shape[-2]:
        raise ValueError(
            f"{_NAME}: {shapes}, so their channels differ: {x.shape[-1]} and {weights.shape[-2]}."
        )
    return rank


@explainable
def conv(
    x: Any,
    weights: Any,
    *,
    mode: str = "valid",
    stride: int | Sequence[int] = 1,
    channels: bool = False,
    precision: str | None = None,
    assume_finite: bool = False,
    strategy: str = "auto",
) -> Any:
    """Slide `weights` over the last one to three axes of `x`: result[i] = Σ x[i · stride + t] · weights[t].

    The weights are neither flipped nor conjugated. `mode` is as in `scipy.signal.correlate`, with zeros
    outside. With `channels`, `x` is (..., *grid, channels) and `weights` is (*window, channels, filters).
    Integers are exact, and `precision` is as in `matmul`. `assume_finite` promises that `x` has no infinity
    or NaN, which saves a pass. Strategies: "shift", "conv", "matmul" and "host".

    >>> from tpuapps import ops
    >>> ops.conv([1, 2, 4, 8], [-1, 1])
    array([1, 2, 4])
    """
    require_aligned(_NAME, {"x": -1, "weights": -2} if channels else None, x=x, weights=weights)
    x, weights, channels = operand(_NAME, "x", x), operand(_NAME, "weights", weights), bool(channels)
    rank = _window_rank(x, weights, channels)
    dtype = core.result_type(x.dtype, weights.dtype)
    arithmetic = arithmetic_for(x, weights, dtype, resolve_precision(_NAME, precision, dtype))
    batch = x.shape[: x.ndim - rank - channels]
    problem = Correlation(
        x.reshape(math.prod(batch), *x.shape[len(batch) :]),
        weights,
        arithmetic,
        _padding(mode, weights.shape[:rank]),
        _strides(stride, rank),
        channels,
        bool(assume_finite),
    )
    if min(problem.points[1:]) < 1:
        raise ValueError(
            f"{_NAME}: a window of {problem.window} does not fit in a grid of "
            f'{problem.x.shape[1 : rank + 1]}. Use mode="full", or swap the two.'
        )
    if problem.points[0] == 0:
        result = np.zeros(problem.shape, dtype)
    else:
        result = CONV.run(problem, strategy, stand_in=lambda: np.zeros(problem.shape, dtype))
    return deliver(result.reshape(*batch, *problem.shape[1:]), dtype, x, weights)
