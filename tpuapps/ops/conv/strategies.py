"""The operation behind `conv`, and its strategies."""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.conv.folding import block_taps, correlate, fold_factor, output_grid, sum_over_taps
from tpuapps.ops.matmul.arithmetic import Arithmetic, without_quantisation
from tpuapps.ops.operands import is_known_finite, nbytes, stays_on_device, transferred, working_dtype
from tpuapps.ops.tiling import Shape, pads, regions, tile_shape
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    Work,
    assemble,
)
from tpuapps.runtime.tiling.windows import HaloTile, box

_MOST_UNROLLED_TAPS = 128
# Larger temporaries come as fresh pages from the system each time, which costs a CPU more than the products.
_CPU_PATCH_BYTES = 8 << 20
_FEWEST_CPU_POINTS = 4096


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


CONV: Operation[Correlation, Any] = Operation("ops.conv", example=_example)


class _Tiled(Strategy[Correlation, Any]):
    """Cuts the result into tiles, each of which reads its part of `x` with a halo."""

    def options(self, problem: Correlation) -> dict[str, Hashable]:
        return {"arithmetic": problem.arithmetic, "strides": problem.strides}

    def footprint(self, problem: Correlation, inputs: Shape, outputs: Shape, target: Target) -> float:
        elements = math.prod(inputs) * problem.mixing[0] + math.prod(outputs) * problem.mixing[1]
        return 2 * elements * working_dtype(problem.arithmetic.dtype).itemsize + nbytes(problem.weights)

    def cached_points(self, problem: Correlation, target: Target) -> float:
        """The most points worth having in one tile on a CPU."""
        return math.inf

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
        in_cache = padded and budget.target.prefers_cached_blocks
        most = self.cached_points(problem, budget.target) if in_cache else math.inf
        tile = tile_shape(problem.points, footprint, budget, padded=padded, most_elements=most)
        options, pieces = self.options(problem), []
        exact = without_quantisation(options)
        for region in regions(problem.points, tile):
            starts = tuple(
                span.start * stride - low for span, stride, low in zip(region, strides, before, strict=True)
            )
            inputs = [HaloTile(problem.x, box(starts, reach(tile))), problem.weights]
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

    def work(self, problem: Correlation, target: Target) -> Work:
        if problem.channels:
            raise UnsupportedError("channels are mixed by products")
        if problem.arithmetic.precision == "int8":
            raise UnsupportedError("only products are quantised")
        taps, points = len(self._taps(problem)), math.prod(problem.points)
        dtype = working_dtype(problem.arithmetic.dtype)
        work = Work(bytes_moved=2 * points * dtype.itemsize, transferred=problem.transferred)
        if taps <= _MOST_UNROLLED_TAPS:
            return work + Work.slices(2 * taps * points, dtype)
        # A loop over the taps also reads and writes the total for each, in a cache if there is one.
        taps, traffic = (
            problem.weights.size,
            0 if target.prefers_cached_blocks else 2 * points * dtype.itemsize,
        )
        return work + taps * (Work.slices(3 * points, dtype) + Work(bytes_moved=traffic, loop_trips=1))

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

    def cached_points(self, problem: Correlation, target: Target) -> float:
        fold, rows, _ = self._band(problem, target)
        point_bytes = rows / fold * problem.arithmetic.bytes_per_element(target)
        return max(_CPU_PATCH_BYTES / max(point_bytes, 1), _FEWEST_CPU_POINTS)

    def work(self, problem: Correlation, target: Target) -> Work:
        fold, rows, columns = self._band(problem, target)
        length = problem.points[_last_axis(problem.window) + 1]
        blocks = math.prod(problem.points) // length * math.ceil(length / fold)
        products, elements = blocks * rows * columns, 2 * blocks * (fold * problem.mixing[0] + columns)
        work = problem.arithmetic.work(target, products, rows, elements) + Work(
            transferred=problem.transferred
        )
        dtype = working_dtype(problem.arithmetic.dtype)
        if self.name == "conv" and problem.arithmetic.is_plain(target):
            return work + Work.convolution(products, len(problem.window), dtype)
        # Patches are cut out, laid side by side, and packed for the product.
        return work + Work(rearranged=4 * blocks * rows * dtype.itemsize)

    def loop_steps(self, problem: Correlation) -> float:
        return 3 + math.prod(problem.window) / problem.window[_last_axis(problem.window)]


@CONV.register
class BandedProduct(Convolution):
    """The same fold, with a matrix product for each tap."""

    name = "matmul"


@CONV.register
class Host(HostStrategy[Correlation, Any]):
    def work(self, problem: Correlation, target: Target) -> Work:
        if problem.channels or problem.arithmetic.precision == "int8":
            raise UnsupportedError("SciPy has neither channels nor quantisation")
        terms = math.prod(problem.points) * problem.weights.size
        # SciPy walks a general iterator for each term.
        return Work(host_imports="scipy.signal" not in sys.modules, host_calls=5, host_steps=24 * terms)

    def run(self, problem: Correlation) -> np.ndarray:
        import scipy.signal

        dtype = working_dtype(problem.arithmetic.dtype)
        dtype = np.dtype(np.int64) if dtype.kind == "b" else dtype
        x = np.pad(np.asarray(problem.x, dtype), [(0, 0), *problem.padding])
        weights = np.asarray(problem.weights, dtype).conj()[None]
        with np.errstate(all="ignore"):
            result = scipy.signal.correlate(x, weights, "valid", "direct")
        return result[:, *(slice(None, None, stride) for stride in problem.strides)]
