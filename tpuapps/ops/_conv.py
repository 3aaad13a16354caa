"""Correlation in one to three dimensions."""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops._folding import block_taps, correlate, fold_factor, output_grid, sum_over_taps
from tpuapps.ops._operands import (
    deliver,
    is_known_finite,
    nbytes,
    operand,
    resolve_precision,
    stays_on_device,
    transferred,
    whole_number,
    working_dtype,
)
from tpuapps.ops._products import Arithmetic, arithmetic_for, without_quantisation
from tpuapps.ops._tiling import Shape, pads, regions, tile_shape
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    assemble,
    explainable,
)

_NAME = "ops.conv"
_MOST_UNROLLED_TAPS = 128


@dataclass(frozen=True)
class Correlation:
    """`x` is (batch, *grid) and `weights` is (*window); with `channels`, they have one and two axes more."""

    x: Any
    weights: Any
    arithmetic: Arithmetic
    padding: tuple[tuple[int, int], ...]
    strides: Shape
    channels: bool = False
    assume_finite: bool = False

    @property
    def window(self) -> Shape:
        return self.weights.shape[: len(self.strides)]

    @property
    def mixing(self) -> Shape:
        """(channels, filters)."""
        return self.weights.shape[-2:] if self.channels else (1, 1)

    @property
    def points(self) -> Shape:
        """The result's (batch, *grid)."""
        padded = tuple(n + sum(widths) for n, widths in zip(self.x.shape[1:], self.padding, strict=False))
        return (self.x.shape[0], *output_grid(padded, self.window, self.strides))

    @property
    def shape(self) -> Shape:
        return self.points + (self.mixing[1:] if self.channels else ())

    @property
    def transferred(self) -> int:
        return 2 * transferred(self.x)

    @cached_property
    def is_finite(self) -> bool:
        return self.assume_finite or is_known_finite(self.x)


def _example() -> Correlation:
    x, weights = np.arange(240, dtype=np.float32).reshape(1, 12, 20) % 7, np.eye(3, dtype=np.float32) - 0.5
    return Correlation(x, weights, Arithmetic(x.dtype), ((1, 1), (1, 1)), (1, 1))


CONV: Operation[Correlation, Any] = Operation(_NAME, example=_example)


@dataclass(frozen=True, eq=False)
class _Halo:
    """The part of `x` with `shape` at `starts`, and zeros where that lies outside."""

    x: Any
    starts: Shape
    shape: Shape

    def __call__(self) -> Any:
        region, widths = [], []
        for start, size, length in zip(self.starts, self.shape, self.x.shape, strict=False):
            before = min(max(-start, 0), size)
            inside = range(length)[max(start, 0) : max(start + size, 0)]
            region.append(slice(inside.start, inside.stop))
            widths.append((before, size - before - len(inside)))
        part = self.x[tuple(region)]
        widths += [(0, 0)] * (part.ndim - len(widths))
        if not any(map(any, widths)):
            return part
        return core.pad_constant(part, widths) if isinstance(part, Array) else np.pad(part, widths)


class _Tiled(Strategy[Correlation, Any]):
    """Cuts the result into tiles, each of which reads its part of `x` with a halo."""

    def options(self, problem: Correlation) -> dict[str, Hashable]:
        return {"arithmetic": problem.arithmetic, "strides": problem.strides}

    def footprint(self, problem: Correlation, inputs: Shape, outputs: Shape, target: Target) -> float:
        elements = math.prod(inputs) * problem.mixing[0] + math.prod(outputs) * problem.mixing[1]
        return 2 * elements * working_dtype(problem.arithmetic.dtype).itemsize + nbytes(problem.weights)

    def split(self, problem: Correlation, budget: Budget) -> Sequence[Piece]:
        strides, window = (1, *problem.strides), (1, *problem.window)
        before = (0, *(widths[0] for widths in problem.padding))

        def reach(tile: Shape) -> Shape:
            return tuple(
                (n - 1) * stride + taps for n, stride, taps in zip(tile, strides, window, strict=True)
            )

        def footprint(tile: Shape) -> float:
            return self.footprint(problem, reach(tile), tile, budget.target)

        padded = pads(budget, stays_on_device(problem.x, problem.weights))
        tile = tile_shape(problem.points, footprint, budget, padded=padded)
        options, pieces = self.options(problem), []
        exact = without_quantisation(options)
        for region in regions(problem.points, tile):
            starts = tuple(
                span.start * stride - low for span, stride, low in zip(region, strides, before, strict=True)
            )
            inputs = [_Halo(problem.x, starts, reach(tile)), problem.weights]
            pieces.append(Piece(inputs, options, int(footprint(tile)), region, exact_options=exact))
        return pieces

    def combine(self, problem: Correlation, outputs: Outputs) -> Any:
        parts = ((piece.where, output) for piece, output in outputs)
        return assemble(problem.shape, parts, on_device=stays_on_device(problem.x, problem.weights))


@CONV.register
class Shift(_Tiled):
    """A weighted sum of shifted slices."""

    name = "shift"

    @staticmethod
    def kernel(
        x: Array, weights: Array, *, arithmetic: Arithmetic, strides: Shape, taps: tuple[Shape, ...] | None
    ) -> Array:
        x, weights = (part.astype(working_dtype(arithmetic.dtype)) for part in (x, weights))
        reach = output_grid(x.shape[1:], weights.shape, (1,) * len(strides))
        strided = (slice(None), *(slice(None, None, stride) for stride in strides))

        def term(tap: Sequence[Any]) -> Array:
            weight = core.dynamic_slice(weights, tap, (1,) * len(tap))
            return weight * core.dynamic_slice(x, (0, *tap), (len(x), *reach))[strided]

        if taps is None:
            zeros = core.zeros((len(x), *output_grid(x.shape[1:], weights.shape, strides)), x.dtype)
            return sum_over_taps(term, weights.shape, zeros)
        return sum(map(term, taps[1:]), term(taps[0]))

    def _taps(self, problem: Correlation) -> np.ndarray:
        """The positions of the weights that matter. Zero does, if it may meet an infinity or NaN."""
        weights = problem.weights
        skips = isinstance(weights, np.ndarray) and weights.any() and not weights.all() and problem.is_finite
        return np.argwhere(weights if skips else np.ones(weights.shape, bool))

    def options(self, problem: Correlation) -> dict[str, Hashable]:
        taps = self._taps(problem)
        unrolled = tuple(map(tuple, taps.tolist())) if len(taps) <= _MOST_UNROLLED_TAPS else None
        return {**super().options(problem), "taps": unrolled}

    def cost(self, problem: Correlation, target: Target) -> float:
        if problem.channels:
            raise UnsupportedError("channels are mixed by products")
        if problem.arithmetic.precision == "int8":
            raise UnsupportedError("only products are quantised")
        taps, points = len(self._taps(problem)), math.prod(problem.points)
        itemsize = working_dtype(problem.arithmetic.dtype).itemsize
        # A TPU pays for moving data across its lanes, and for emulating 64 bits.
        dearness = itemsize / 4 if target.has_native_64_bit else 40 * (2 if itemsize >= 8 else 1)
        passes = 1 if taps <= _MOST_UNROLLED_TAPS else problem.weights.size
        return target.seconds(
            elementwise=points * taps * dearness,
            bytes_moved=2 * points * itemsize * passes,
            transferred=problem.transferred,
        )

    def loop_steps(self, problem: Correlation) -> float:
        return problem.weights.size / 4


def _last_axis(window: Shape) -> int:
    """The axis to fold: the last one along which the weights extend."""
    return max((axis for axis, taps in enumerate(window) if taps > 1), default=len(window) - 1)


def _swapped(values: Shape, axis: int) -> Shape:
    swapped = list(values)
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    return tuple(swapped)


@CONV.register
class Convolution(_Tiled):
    """The device's convolution, on a grid folded into channels. Other dtypes go through exact products."""

    name = "conv"

    @staticmethod
    def kernel(x: Array, weights: Array, *, arithmetic: Arithmetic, strides: Shape, **method: bool) -> Array:
        x, weights = (part.astype(working_dtype(arithmetic.dtype)) for part in (x, weights))
        has_channels = weights.ndim > len(strides)
        if not has_channels:
            x, weights = x[..., None], weights[..., None, None]
        axis = _last_axis(weights.shape[:-2])
        x, weights = core.swapaxes(x, axis + 1, -2), core.swapaxes(weights, axis, -3)
        result = core.swapaxes(
            correlate(x, weights, _swapped(strides, axis), arithmetic, **method), axis + 1, -2
        )
        return result if has_channels else result[..., 0]

    def options(self, problem: Correlation) -> dict[str, Hashable]:
        return {**super().options(problem), "native": self.name == "conv", "is_finite": problem.is_finite}

    def _band(self, problem: Correlation, target: Target) -> tuple[int, int, int]:
        """The points in a block of output, and the rows and columns of all the banded matrices together."""
        axis = _last_axis(problem.window)
        taps, stride = problem.window[axis], problem.strides[axis]
        channels, filters = problem.mixing
        fold = fold_factor(channels, filters, stride, target)
        blocks = math.prod(problem.window) // taps * block_taps(taps, fold, stride)
        return fold, blocks * fold * stride * channels, fold * filters

    def footprint(self, problem: Correlation, inputs: Shape, outputs: Shape, target: Target) -> float:
        fold, rows, columns = self._band(problem, target)
        axis = _last_axis(problem.window) + 1
        lines = math.prod(inputs) // inputs[axis]
        elements = lines * (inputs[axis] + 2 * fold) * sum(problem.mixing) * 3 + rows * columns
        return elements * problem.arithmetic.bytes_per_element(target)

    def cost(self, problem: Correlation, target: Target) -> float:
        fold, rows, columns = self._band(problem, target)
        length = problem.points[_last_axis(problem.window) + 1]
        blocks = math.prod(problem.points) // length * math.ceil(length / fold)
        elements = blocks * (fold * problem.mixing[0] + columns) * 2
        if self.name == "matmul" or not problem.arithmetic.is_plain(target):
            elements += blocks * rows
        seconds = problem.arithmetic.seconds(target, blocks * rows * columns, rows, elements)
        return seconds + target.seconds(transferred=problem.transferred)

    def loop_steps(self, problem: Correlation) -> float:
        return 3 + math.prod(problem.window) / problem.window[_last_axis(problem.window)]


@CONV.register
class BandedProduct(Convolution):
    """The same fold, with a matrix product for each tap."""

    name = "matmul"


@CONV.register
class Host(HostStrategy[Correlation, Any]):
    def cost(self, problem: Correlation, target: Target) -> float:
        if problem.channels or problem.arithmetic.precision == "int8":
            raise UnsupportedError("SciPy has neither channels nor quantisation")
        importing = 0 if "scipy.signal" in sys.modules else 0.5
        return importing + 1e-4 + 1e-8 * math.prod(problem.points) * problem.weights.size

    def run(self, problem: Correlation) -> np.ndarray:
        import scipy.signal

        dtype = working_dtype(problem.arithmetic.dtype)
        dtype = np.dtype(np.int64) if dtype.kind == "b" else dtype
        x = np.pad(np.asarray(problem.x, dtype), [(0, 0), *problem.padding])
        weights = np.asarray(problem.weights, dtype).conj()[None]
        with np.errstate(all="ignore"):
            result = scipy.signal.correlate(x, weights, "valid", "direct")
        return result[:, *(slice(None, None, stride) for stride in problem.strides)]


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
