"""Filters with the signatures, modes, origins and dtypes of ``scipy.ndimage``."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps.physics.filters.calls import Axes, FilterCall, Mode, in_scipy
from tpuapps.physics.grid.checks import finite_number, solver_dtype, spacing_of, whole_number
from tpuapps.runtime import explainable

_MOST_LINE_TAPS = 1 << 16


def _flipped_origin(origin: Any, size: int) -> Any:
    """Flipping an even number of weights moves their centre by one."""
    return -int(origin) - 1 + size % 2 if isinstance(origin, numbers.Integral) else origin


def _correlate(call: FilterCall, weights: Any, mode: Any, origin: Any, axes: Axes) -> Any:
    chosen = call.axes(axes)
    taps = call.weights(weights, len(chosen))
    origins = call.per_axis(origin, "origin", len(chosen))
    if len(chosen) < call.ndim:  # SciPy pairs origins with the axes as given, but weights with them in order
        origins = [origin for _, origin in sorted(zip(chosen, origins, strict=True))]
    if call.name == "convolve":
        origins = list(map(_flipped_origin, origins, taps.shape))
    one = call.correlation(
        np.flip(taps) if call.name == "convolve" else taps.conj(), sorted(chosen), origins, mode
    )
    return call.run([one], weights=taps, mode=mode, origin=origin, **({} if axes is None else {"axes": axes}))


@explainable
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """Each cell's neighbourhood times ``weights``, summed, as ``scipy.ndimage.correlate``.

    >>> correlate([1, 2, 4], [1, 0, 0], mode="mirror")
    array([2, 1, 2])
    """
    return _correlate(
        FilterCall("correlate", input, output, cval, precision, strategy), weights, mode, origin, axes
    )


@explainable
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """:func:`correlate` with the weights flipped, as ``scipy.ndimage.convolve``.

    >>> convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0, 1, 2, 3, 0])
    """
    return _correlate(
        FilterCall("convolve", input, output, cval, precision, strategy), weights, mode, origin, axes
    )


@explainable
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """A correlation along one axis, as ``scipy.ndimage.correlate1d``.

    >>> correlate1d([[0, 0, 1, 0, 0]], [1, 2, 3])
    array([[0, 3, 2, 1, 0]])
    """
    call = FilterCall("correlate1d", input, output, cval, precision, strategy)
    taps = call.weights(weights, 1)
    one = call.line(taps.conj(), normalize_axis_index(axis, call.ndim), mode, origin)
    return call.run([one], weights=taps, axis=axis, mode=mode, origin=origin)


@explainable
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """A convolution along one axis, as ``scipy.ndimage.convolve1d``.

    >>> convolve1d([0, 0, 1, 0, 0], [1, 2])
    array([0, 1, 2, 0, 0])
    """
    call = FilterCall("convolve1d", input, output, cval, precision, strategy)
    taps = call.weights(weights, 1)
    one = call.line(
        taps[::-1], normalize_axis_index(axis, call.ndim), mode, _flipped_origin(origin, len(taps))
    )
    return call.run([one], weights=taps, axis=axis, mode=mode, origin=origin)


@explainable
def laplace(
    input: Any,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
    dx: float | Sequence[float] | None = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """The sum of the second differences along the axes, as ``scipy.ndimage.laplace``.

    With a spacing ``dx``, which SciPy's lacks, each is divided by ``dx**2`` and integers give float64.

    >>> laplace([0, 9, 0])
    array([  9, -18,   9])
    """
    call = FilterCall("laplace", input, output, cval, precision, strategy)
    chosen = call.axes(axes)
    modes = call.per_axis(mode, "mode", len(chosen))
    spacing = spacing_of(1 if dx is None else dx, len(chosen), call.operation)
    if dx is not None and output is None:
        call.output = solver_dtype(call.field.dtype)
    differences = [np.array([1, -2, 1]) / length**2 for length in spacing]
    passes = list(map(call.line, differences, chosen, modes))
    if dx is None:
        return call.run(passes, mode=mode, **({} if axes is None else {"axes": axes}))
    call.name = "generic_laplace"

    def second_difference(field: Any, axis: int, output: Any, mode: str, cval: float) -> Any:
        weights = differences[chosen.index(axis)]
        return in_scipy("correlate1d", field, weights=weights, axis=axis, output=output, mode=mode, cval=cval)

    return call.run(
        passes, derivative2=second_difference, mode=mode, **({} if axes is None else {"axes": axes})
    )


@explainable
def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    *,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """A difference along ``axis``, smoothed along the others, as ``scipy.ndimage.sobel``.

    >>> sobel([[0, 1, 4], [0, 1, 4]])
    array([[ 4, 16, 12],
           [ 4, 16, 12]])
    """
    call = FilterCall("sobel", input, output, cval, precision, strategy)
    axis = normalize_axis_index(axis, call.ndim)
    modes = call.per_axis(mode, "mode", call.ndim)
    smoothing = [call.line([1, 2, 1], other, modes[other]) for other in range(call.ndim) if other != axis]
    return call.run([call.line([-1, 0, 1], axis, modes[axis]), *smoothing], axis=axis, mode=mode)


@explainable
def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int] | None = None,
    axes: Axes = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """A Gaussian blur or its derivative of some ``order``, as ``scipy.ndimage.gaussian_filter``.

    >>> gaussian_filter([0.0, 0.0, 1.0, 0.0, 0.0], sigma=0.5).round(3)
    array([0.   , 0.106, 0.787, 0.106, 0.   ])
    """
    call = FilterCall("gaussian_filter", input, output, cval, precision, strategy)
    chosen = call.axes(axes)
    options = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    by_axis = (call.per_axis(value, name, len(chosen)) for name, value in options.items())
    passes = []
    for axis, width, derivative, edge, radius in zip(chosen, *by_axis, strict=True):
        if finite_number(width, "sigma", call.operation) > 1e-15:
            radius = int(truncate * float(width) + 0.5) if radius is None else radius
            impulse = np.zeros(_line_length(2 * whole_number(radius, "radius", call.operation) + 1, call))
            impulse[radius] = 1
            # SciPy's response to an impulse is its weights, to the last bit.
            shape = {"sigma": width, "order": derivative, "radius": radius}
            passes.append(
                call.line(in_scipy("gaussian_filter1d", impulse, mode="constant", **shape)[::-1], axis, edge)
            )
    return call.run(passes, truncate=truncate, axes=axes, **options)


@explainable
def uniform_filter(
    input: Any,
    size: int | Sequence[int] = 3,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """The mean over a box of ``size`` cells a side, as ``scipy.ndimage.uniform_filter``.

    >>> uniform_filter([0.0, 0.0, 3.0, 0.0, 0.0])
    array([0., 1., 1., 1., 0.])
    """
    call = FilterCall("uniform_filter", input, output, cval, precision, strategy)
    chosen = call.axes(axes)
    options = {"size": size, "mode": mode, "origin": origin}
    by_axis = (call.per_axis(value, name, len(chosen)) for name, value in options.items())
    passes = [
        call.line(np.ones(_line_length(int(length), call)), axis, edge, shift, divisor=int(length))
        for axis, length, edge, shift in zip(chosen, *by_axis, strict=True)
        if finite_number(length, "size", call.operation) > 1
    ]
    return call.run(passes, axes=axes, **options)


def _line_length(taps: int, call: FilterCall) -> int:
    if taps > _MOST_LINE_TAPS:
        raise ValueError(
            f"{call.operation}: the filter is {taps:,} cells long, past the limit of {_MOST_LINE_TAPS:,}."
        )
    return taps
