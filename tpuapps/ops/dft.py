"""The discrete Fourier transform."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.ops.matmul.arithmetic import Arithmetic
from tpuapps.ops.operands import deliver, namespace, operand, stays_on_device, transferred
from tpuapps.ops.tiling import Operand, Shape, pads, regions, tile_shape
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    MemoryLimitError,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    Work,
    assemble,
    current_target,
    explainable,
    settings,
)

_NAME = "ops.dft"
_LARGEST_RADIX = 256
_POINTS_PER_BLOCK = 1 << 17


@dataclass(frozen=True)
class Transform:
    x: Any
    axes: Shape
    inverse: bool = False

    @property
    def dtype(self) -> np.dtype:
        is_float = self.x.dtype.kind not in "biu"
        return np.result_type(self.x.dtype, np.complex64) if is_float else np.dtype(np.complex128)

    @property
    def lengths(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.axes)


DFT: Operation[Transform, Any] = Operation(
    _NAME, example=lambda: Transform(np.arange(48, dtype=np.float32).reshape(4, 12) % 5, (1,))
)


def _roots(left: Any, right: Any, n: int, inverse: bool, dtype: np.dtype) -> np.ndarray:
    """exp(∓2πi · left[j] · right[k] / n). Reducing the integers first keeps the angles accurate."""
    turns = np.multiply.outer(left, right) % n / n
    return np.exp((2j if inverse else -2j) * np.pi * (turns - np.rint(turns))).astype(dtype)


def _radix(n: int) -> int:
    """The length of the first dense transform: a divisor that leaves few, even stages. 1 if there is none."""
    if n <= _LARGEST_RADIX:
        return n
    ideal = n ** (1 / math.ceil(math.log(n, _LARGEST_RADIX)))
    divisors = [radix for radix in range(2, _LARGEST_RADIX + 1) if n % radix == 0]
    return min(divisors, key=lambda radix: abs(math.log(radix / ideal)), default=1)


def _bluestein_length(n: int) -> int:
    return 1 << (2 * n - 2).bit_length()


def _products_per_point(n: int) -> float:
    if n == 1:
        return 1
    if (radix := _radix(n)) == 1:
        return 2 * _bluestein_length(n) / n * _products_per_point(_bluestein_length(n))
    return radix + _products_per_point(n // radix)


def _twiddles(radix: int, rest: int, inverse: bool, dtype: np.dtype) -> Array:
    """The roots for (rest, radix), as a product of two small tables so that programs stay small."""
    step, n = math.isqrt(rest), radix * rest
    coarse = _roots(np.arange(ceil_divide(rest, step)) * step, np.arange(radix), n, inverse, dtype)
    fine = _roots(np.arange(step), np.arange(radix), n, inverse, dtype)
    return (core.asarray(coarse)[:, None] * fine).reshape(-1, radix)[:rest]


def _bluestein(x: Any, inverse: bool, transform: Callable[[Any, bool], Any]) -> Any:
    """The unscaled transform of each row, from `transform(rows, inverse)`, that of a power of two.

    Bluestein's method: jk = (j² + k² − (k − j)²) / 2 makes any length a convolution of a smooth one.
    """
    n, length = x.shape[-1], _bluestein_length(x.shape[-1])
    chirp = _roots(np.arange(n) ** 2, 1, 2 * n, inverse, np.dtype(np.complex128))
    response = np.fft.fft(np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()) / length
    pad = core.pad_constant if isinstance(x, Array) else np.pad
    padded = pad(x * chirp.astype(x.dtype), [(0, 0), (0, length - n)])
    spectrum = transform(padded, False) * response.astype(x.dtype)
    return transform(spectrum, True)[:, :n] * chirp.astype(x.dtype)


def _cooley_tukey(x: Array, inverse: bool, arithmetic: Arithmetic) -> Array:
    """The unscaled transform of each row, by Cooley and Tukey's method with dense stages."""
    rows, n = x.shape
    if n == 1:
        return x
    if (radix := _radix(n)) == 1:
        return _bluestein(x, inverse, functools.partial(_cooley_tukey, arithmetic=arithmetic))
    rest = n // radix
    matrix = core.asarray(_roots(np.arange(radix), np.arange(radix), radix, inverse, x.dtype))
    stage = arithmetic.product(core.swapaxes(x.reshape(rows, radix, rest), 1, 2).reshape(-1, radix), matrix)
    if rest == 1:
        return stage
    turned = core.swapaxes(stage.reshape(rows, rest, radix) * _twiddles(radix, rest, inverse, x.dtype), 1, 2)
    result = _cooley_tukey(turned.reshape(-1, rest), inverse, arithmetic)
    return core.swapaxes(result.reshape(rows, radix, rest), 1, 2).reshape(rows, n)


def _along_axis(transform: Callable[[Array], Array], x: Array, axis: int) -> Array:
    """Apply a `transform` of rows to every line along `axis`.

    A TPU gets a loop over blocks of lines, which compiles ten times as fast as one transform of them all.
    """
    moved = core.moveaxis(x, axis, -1)
    lines = moved.reshape(-1, x.shape[axis])
    blocks = min(ceil_divide(x.size, _POINTS_PER_BLOCK), len(lines))
    if blocks > 1 and current_target().compiles_slowly:
        result = core.map_row_blocks(transform, ceil_divide(len(lines), blocks), lines)
    else:
        result = transform(lines)
    return core.moveaxis(result.reshape(moved.shape), -1, axis)


class _Tiled(Strategy[Transform, Any]):
    """Cuts the axes that are not transformed."""

    def split(self, problem: Transform, budget: Budget) -> Sequence[Piece]:
        x, arithmetic = problem.x, Arithmetic(problem.dtype, settings().precision, is_normwise=True)
        stretch = 4 if any(n > 1 and _radix(n) == 1 for n in problem.lengths) else 1

        def footprint(tile: Shape) -> int:
            return 3 * stretch * math.prod(tile) * arithmetic.bytes_per_element(budget.target)

        tile = tile_shape(
            x.shape, footprint, budget, padded=pads(budget, stays_on_device(x)), whole=problem.axes
        )
        options = {"axes": problem.axes, "inverse": problem.inverse, "arithmetic": arithmetic}
        return [
            Piece([Operand(x, region, tile)], options, footprint(tile), region)
            for region in regions(x.shape, tile)
        ]

    def combine(self, problem: Transform, outputs: Outputs) -> Any:
        parts = ((piece.where, output) for piece, output in outputs)
        return assemble(problem.x.shape, parts, on_device=stays_on_device(problem.x))


@DFT.register
class Products(_Tiled):
    name = "matmul"

    @staticmethod
    def kernel(x: Array, *, axes: Shape, inverse: bool, arithmetic: Arithmetic) -> Array:
        x = x.astype(arithmetic.dtype)
        for axis in axes:
            x = _along_axis(lambda rows: _cooley_tukey(rows, inverse, arithmetic), x, axis)
            x = x * (1 / x.shape[axis]) if inverse else x
        return x

    def work(self, problem: Transform, target: Target) -> Work:
        size, stages = problem.x.size, sum(math.ceil(math.log(n, _LARGEST_RADIX)) for n in problem.lengths)
        products = size * sum(map(_products_per_point, problem.lengths))
        work = Arithmetic(problem.dtype).work(target, products, _LARGEST_RADIX, 6 * size * len(problem.axes))
        transposed = 6 * stages * size * problem.dtype.itemsize
        return work + Work(rearranged=transposed, transferred=3 * transferred(problem.x))


def _butterflies(problem: Transform) -> float:
    """An FFT of a length with a large prime factor is three of a power of two, at least twice as long."""
    return problem.x.size * (1 + sum(math.log2(n) * (6 if _radix(n) == 1 else 1) for n in problem.lengths))


@DFT.register
class Spectral(_Tiled):
    """The framework's FFT."""

    name = "spectral"

    @staticmethod
    def kernel(x: Array, *, axes: Shape, inverse: bool, arithmetic: Arithmetic) -> Array:
        x = x.astype(arithmetic.dtype)
        for axis in axes:
            x = _along_axis(functools.partial(core.bind, "ifft" if inverse else "fft"), x, axis)
        return x

    def work(self, problem: Transform, target: Target) -> Work:
        if problem.dtype == np.complex128 and not target.has_native_64_bit:
            raise UnsupportedError("a TPU has no FFT in double precision")
        butterflies = _butterflies(problem) * problem.dtype.itemsize / 2
        return Work(butterflies=butterflies, transferred=3 * transferred(problem.x))


@DFT.register
class Host(HostStrategy[Transform, Any]):
    def work(self, problem: Transform, target: Target) -> Work:
        return Work(host_calls=len(problem.axes), host_steps=2 * _butterflies(problem))

    def run(self, problem: Transform) -> np.ndarray:
        with np.errstate(all="ignore"):
            transform = np.fft.ifftn if problem.inverse else np.fft.fftn
            return transform(np.asarray(problem.x, problem.dtype), axes=problem.axes)


def _transform(problem: Transform, strategy: str) -> Any:
    """What does not fit is transformed an axis at a time, and a long axis as two short ones."""
    x, (axis, *others) = problem.x, problem.axes
    try:
        return DFT.run(problem, strategy, stand_in=lambda: np.zeros(x.shape, problem.dtype))
    except MemoryLimitError:
        n = x.shape[axis]
        radix = next(divisor for divisor in range(math.isqrt(n), 0, -1) if n % divisor == 0)
        if n <= 2 and not others:
            raise
    if others:
        first = _transform(replace(problem, axes=(axis,)), strategy)
        return _transform(replace(problem, x=first, axes=tuple(others)), strategy)
    if radix == 1:
        return _transform_prime(problem, strategy)
    folded = x.reshape(math.prod(x.shape[:axis]), radix, n // radix, -1)
    twiddles = _roots(np.arange(radix), np.arange(n // radix), n, problem.inverse, problem.dtype)
    turned = _transform(replace(problem, x=folded, axes=(1,)), strategy) * twiddles[..., None]
    return _transform(replace(problem, x=turned, axes=(2,)), strategy).transpose(0, 2, 1, 3).reshape(x.shape)


def _transform_prime(problem: Transform, strategy: str) -> Any:
    """A prime length has no shorter axes, but the power of two that Bluestein's method turns it into has."""

    def transform(rows: Any, inverse: bool) -> Any:
        return _transform(Transform(rows, (1,), inverse), strategy) * (rows.shape[1] if inverse else 1)

    (axis,), (n,), moveaxis = problem.axes, problem.lengths, namespace(problem.x).moveaxis
    lines = moveaxis(problem.x, axis, -1).astype(problem.dtype)
    result = _bluestein(lines.reshape(-1, n), problem.inverse, transform) / (n if problem.inverse else 1)
    return moveaxis(result.reshape(lines.shape), -1, axis)


@explainable
def dft(
    x: Any, axes: int | Sequence[int] | None = -1, *, inverse: bool = False, strategy: str = "auto"
) -> Any:
    """`np.fft.fftn` over `axes`, or `ifftn` if `inverse`, for any lengths. None means every axis.

    Strategies: "matmul" (dense products), "spectral" (the framework's FFT) and "host".

    >>> from tpuapps import ops
    >>> ops.dft([1, 0, 0, 0], strategy="matmul").real
    array([1., 1., 1., 1.])
    """
    x = operand(_NAME, "x", x)
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim, f"{_NAME}: axes")
    problem = Transform(x, axes, bool(inverse))
    if 0 in problem.lengths:
        raise ValueError(f"{_NAME}: shape {x.shape} has no points to transform along axes {axes}.")
    return deliver(
        _transform(problem, strategy) if x.size and axes else x.astype(problem.dtype), problem.dtype, x
    )
