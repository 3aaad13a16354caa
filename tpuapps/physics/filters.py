"""Filters with the signatures, modes, origins and dtypes of ``scipy.ndimage``."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tpuapps.core.tiles import Sink
from tpuapps.physics._checks import finite_number, solver_dtype, spacing_of, whole_number
from tpuapps.physics._filtering import FILTER, Filter, Pass
from tpuapps.physics._products import Magnitude, check_precision
from tpuapps.physics.boundaries import MODES, parse_mode
from tpuapps.runtime import as_source, explainable, like_inputs
from tpuapps.runtime.sinks import open_sink

Mode = str | Sequence[str]
Axes = int | Sequence[int] | None
_MOST_LINE_TAPS = 1 << 16


def _in_scipy(name: str, field: np.ndarray, **arguments: Any) -> np.ndarray:
    from scipy import ndimage

    return getattr(ndimage, name)(field, **arguments)


class _Call:
    """The arguments that all filters have, checked, and the way from their passes to a result."""

    def __init__(
        self, name: str, input: Any, output: Any, cval: Any, precision: str | None, strategy: str
    ) -> None:
        self.name = name
        self.operation = f"physics.{name}"
        self.field = as_source(input)
        if self.field.dtype.kind not in "biufc" or self.field.dtype == np.float16:
            raise TypeError(
                f"{self.operation} does not filter {self.field.dtype} values. Convert them to float32."
            )
        check_precision(precision, self.operation)
        self.ndim = len(self.field.shape)
        self.output = output
        self.cval = cval
        self.precision = precision
        self.strategy = strategy

    def axes(self, axes: Axes) -> tuple[int, ...]:
        return tuple(range(self.ndim)) if axes is None else normalize_axis_tuple(axes, self.ndim, "axes")

    def per_axis(self, value: Any, name: str, count: int) -> list[Any]:
        values = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * count
        if len(values) != count:
            raise ValueError(f"{self.operation}: {name} has {len(values)} entries for {count} axes.")
        return values

    def weights(self, weights: Any, ndim: int) -> np.ndarray:
        array = np.asarray(weights)
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"{self.operation}: the weights must be numbers, but their dtype is {array.dtype}."
            )
        if array.ndim != ndim or array.size == 0:
            raise ValueError(
                f"{self.operation}: weights of shape {array.shape} need {ndim} axes, none empty."
            )
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)

    def correlation(
        self, weights: np.ndarray, axes: Sequence[int], origins: Sequence[int], mode: Mode, **kind: Any
    ) -> Pass:
        """A pass whose weights have an axis for each of ``axes``, which ascend."""
        shape, centre = [1] * self.ndim, [0] * self.ndim
        for axis, size, origin in zip(axes, weights.shape, origins, strict=True):
            if not isinstance(origin, numbers.Integral) or not -(size // 2) <= int(origin) <= (size - 1) // 2:
                raise ValueError(
                    f"{self.operation}: invalid origin {origin!r}. "
                    f"For {size} weights it must be a whole number from {-(size // 2)} to {(size - 1) // 2}."
                )
            shape[axis], centre[axis] = size, size // 2 + int(origin)
        if not isinstance(mode, str):
            raise ValueError(f"{self.operation}: mode must be one name, such as 'reflect', not {mode!r}.")
        edges = parse_mode(mode, self.cval, self.ndim, self.operation)
        return Pass(weights.reshape(shape), tuple(centre), edges, **kind)

    def line(self, weights: Any, axis: int, mode: Mode, origin: int = 0, divisor: int = 1) -> Pass:
        return self.correlation(
            self.weights(weights, 1), [axis], [origin], mode, is_line=True, divisor=divisor
        )

    def _dtype(self, passes: Sequence[Pass]) -> np.dtype:
        is_complex = self.field.dtype.kind == "c" or any(one.weights.dtype.kind == "c" for one in passes)
        if np.iscomplexobj(self.cval) and self.field.dtype.kind != "c":
            raise ValueError(f"{self.operation}: cval={self.cval} is complex, but the input is real.")
        if self.output is None:
            return np.promote_types(self.field.dtype, np.complex64) if is_complex else self.field.dtype
        dtype = np.dtype(self.output.dtype if self._is_sink else self.output).newbyteorder("=")
        if dtype.kind not in ("c" if is_complex else "biufc") or dtype == np.float16:
            raise TypeError(f"{self.operation}: output cannot be {dtype} for this input and these weights.")
        return dtype

    @property
    def _is_sink(self) -> bool:
        return isinstance(self.output, Sink) and not isinstance(self.output, type | np.dtype)

    def run(self, passes: Sequence[Pass], /, **arguments: Any) -> Any:
        """Filter by ``passes``. ``arguments`` are what SciPy's function of the same name would need."""
        field, shape = self.field, tuple(self.field.shape)
        dtype = self._dtype(passes)
        passes = passes or [
            self.correlation(np.ones([1] * self.ndim), range(self.ndim), [0] * self.ndim, "wrap")
        ]
        values = [
            field,
            *(one.weights for one in passes),
            *(pair[0].value for one in passes for pair in one.edges),
        ]
        reference: Callable[..., np.ndarray] = functools.partial(
            _in_scipy, self.name, cval=self.cval, **arguments
        )
        adds = self.name.endswith("laplace")
        is_forced = self.strategy != "auto"
        with open_sink(
            self.operation, self.output if self._is_sink else None, shape, dtype, inputs=[field]
        ) as sink:
            magnitude = Magnitude(values, trusts_traced=is_forced)
            problem = Filter(
                field, tuple(passes), adds, dtype, magnitude, reference, self.precision, is_forced, sink
            )
            if 0 in shape or not shape:
                result = reference(np.asarray(field), output=dtype if sink is None else sink)
            else:
                result = FILTER.run(problem, self.strategy)
        return like_inputs(result, field) if sink is None else self.output


def _flipped_origin(origin: Any, size: int) -> Any:
    """Flipping an even number of weights moves their centre by one."""
    return -int(origin) - 1 + size % 2 if isinstance(origin, numbers.Integral) else origin


def _correlate(call: _Call, weights: Any, mode: Any, origin: Any, axes: Axes) -> Any:
    if isinstance(call.output, str) and call.output in MODES:
        # The short form correlate(u, weights, mode, cval, origin), which has no `output`.
        if isinstance(mode, numbers.Number):
            call.cval, origin = mode, origin or (call.cval if np.any(call.cval) else 0)
        mode, call.output = call.output, None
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
        _Call("correlate", input, output, cval, precision, strategy), weights, mode, origin, axes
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
        _Call("convolve", input, output, cval, precision, strategy), weights, mode, origin, axes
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
    call = _Call("correlate1d", input, output, cval, precision, strategy)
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
    call = _Call("convolve1d", input, output, cval, precision, strategy)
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
    call = _Call("laplace", input, output, cval, precision, strategy)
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
        return _in_scipy(
            "correlate1d", field, weights=weights, axis=axis, output=output, mode=mode, cval=cval
        )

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
    call = _Call("sobel", input, output, cval, precision, strategy)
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
    call = _Call("gaussian_filter", input, output, cval, precision, strategy)
    chosen = call.axes(axes)
    options = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    by_axis = (call.per_axis(value, name, len(chosen)) for name, value in options.items())
    passes = []
    for axis, width, derivative, edge, reach in zip(chosen, *by_axis, strict=True):
        if finite_number(width, "sigma", call.operation) > 1e-15:
            reach = int(truncate * float(width) + 0.5) if reach is None else reach
            impulse = np.zeros(_line_length(2 * whole_number(reach, "radius", call.operation) + 1, call))
            impulse[reach] = 1
            # SciPy's response to an impulse is its weights, to the last bit.
            shape = {"sigma": width, "order": derivative, "radius": reach}
            passes.append(
                call.line(_in_scipy("gaussian_filter1d", impulse, mode="constant", **shape)[::-1], axis, edge)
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
    call = _Call("uniform_filter", input, output, cval, precision, strategy)
    chosen = call.axes(axes)
    options = {"size": size, "mode": mode, "origin": origin}
    by_axis = (call.per_axis(value, name, len(chosen)) for name, value in options.items())
    passes = [
        call.line(np.ones(_line_length(int(length), call)), axis, edge, shift, divisor=int(length))
        for axis, length, edge, shift in zip(chosen, *by_axis, strict=True)
        if finite_number(length, "size", call.operation) > 1
    ]
    return call.run(passes, axes=axes, **options)


def _line_length(taps: int, call: _Call) -> int:
    if taps > _MOST_LINE_TAPS:
        raise ValueError(
            f"{call.operation}: the filter is {taps:,} cells long, past the limit of {_MOST_LINE_TAPS:,}."
        )
    return taps
