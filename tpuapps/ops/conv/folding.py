"""Valid correlations as wide products.

A convolution with one channel uses one of a matrix unit's 128 × 128 cells. So neighbouring points along the
last axis become channels, and the weights become a banded matrix between blocks of points.

Here `x` is (batch, *grid, channels) and `weights` is (*window, channels, filters).
"""

import math
from collections.abc import Callable

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.matmul.arithmetic import Arithmetic
from tpuapps.ops.operands import working_dtype
from tpuapps.ops.tiling import Shape, ceil_divide
from tpuapps.runtime import Target, current_target

# Taps along the last axis are laid side by side, for one product, up to this many channels.
_WIDEST_PATCH = 1024
_LONGEST_UNROLLED_SUM = 16


def output_grid(grid: Shape, window: Shape, strides: Shape) -> Shape:
    return tuple((n - taps) // stride + 1 for n, taps, stride in zip(grid, window, strides, strict=True))


def fold_factor(channels: int, filters: int, stride: int, target: Target) -> int:
    """How many output points make one block."""
    return max(target.lanes // max(channels * stride, filters), 1)


def block_taps(taps: int, fold: int, stride: int) -> int:
    """How many blocks of input one block of output reads."""
    return ceil_divide((fold - 1) * stride + taps, fold * stride)


def _banded(weights: Array, fold: int, stride: int) -> Array:
    """The weights between blocks: (*window[:-1], blocks, fold · stride · channels, fold · filters)."""
    *leading, taps, channels, filters = weights.shape
    blocks = block_taps(taps, fold, stride)
    span = blocks * fold * stride
    rows = core.moveaxis(weights, -3, -1).reshape(-1, 1, taps)
    # Repeating a row with period span + stride, and cutting it every span, shifts each copy by stride.
    rows = core.pad_constant(rows, [(0, 0), (0, 0), (0, span + stride - taps)])
    rows = core.broadcast_to(rows, (len(rows), fold, span + stride)).reshape(len(rows), -1)[:, : fold * span]
    band = core.transpose(rows.reshape(-1, channels, filters, fold, span), (0, 4, 1, 3, 2))
    return band.reshape(*leading, blocks, fold * stride * channels, fold * filters)


def sum_over_taps(term: Callable[[list], Array], window: Shape, zeros: Array) -> Array:
    """Σ term(tap) in a loop, where a tap is a list of traced positions."""

    def step(index: Array, total: Array) -> Array:
        return total + term([index // math.prod(window[axis + 1 :]) % n for axis, n in enumerate(window)])

    return core.fori_loop(0, math.prod(window), step, zeros)


def _by_products(x: Array, weights: Array, strides: Shape, arithmetic: Arithmetic) -> Array:
    """One matrix product for each tap. The last stride is 1."""
    *window, channels, filters = weights.shape
    grid = output_grid(x.shape[1:-1], tuple(window), strides)
    if window[-1] * channels <= _WIDEST_PATCH:
        x = core.concat([x[..., tap : tap + grid[-1], :] for tap in range(window[-1])], -1)
        window[-1], channels = 1, window[-1] * channels
        weights = weights.reshape(*window, channels, filters)
    reach = [(n - 1) * stride + 1 for n, stride in zip(grid, strides, strict=True)]

    def term(tap: list) -> Array:
        points = core.dynamic_slice(x, (0, *tap, 0), (len(x), *reach, channels))
        points = points[:, *(slice(None, None, stride) for stride in strides)]
        matrix = core.dynamic_slice(weights, (*tap, 0, 0), (*[1] * len(tap), channels, filters))
        product = arithmetic.product(points.reshape(-1, channels), matrix.reshape(channels, filters))
        return product.reshape(len(x), *grid, filters)

    if math.prod(window) > (_LONGEST_UNROLLED_SUM if arithmetic.is_plain(current_target()) else 1):
        zeros = core.zeros((len(x), *grid, filters), working_dtype(arithmetic.dtype))
        return sum_over_taps(term, tuple(window), zeros)
    terms = [term(list(tap)) for tap in np.ndindex(*window)]
    return sum(terms[1:], terms[0])


def _folded(x: Array, weights: Array, strides: Shape, arithmetic: Arithmetic, native: bool) -> Array:
    target = current_target()
    *window, channels, filters = weights.shape
    grid, stride = output_grid(x.shape[1:-1], tuple(window), strides), strides[-1]
    fold = fold_factor(channels, filters, stride, target)
    band = weights if fold * stride == 1 else _banded(weights, fold, stride)

    blocks = ceil_divide(grid[-1], fold)
    length = (blocks + band.shape[-3] - 1) * fold * stride * channels
    lines = x.reshape(*x.shape[:-2], -1)[..., :length]
    lines = core.pad_constant(lines, [*[(0, 0)] * (lines.ndim - 1), (0, length - lines.shape[-1])])
    x, strides = lines.reshape(*lines.shape[:-1], -1, band.shape[-2]), (*strides[:-1], 1)
    if native and arithmetic.is_plain(target) and x.dtype.kind == "f":
        result = core.conv(x, band, strides=strides, precision=arithmetic.precision)
    else:
        result = _by_products(x, band, strides, arithmetic)
    return result.reshape(len(x), *grid[:-1], -1)[..., : grid[-1] * filters].reshape(len(x), *grid, filters)


def _with_infinities(result: Array, x: Array, weights: Array, strides: Shape, native: bool) -> Array:
    """Add the terms of non-finite points: their sum is infinite only if all are infinities of one sign."""
    counting = Arithmetic(np.dtype(np.float32))
    signs = core.where(core.isinf(x), core.sign(x), 0).astype(np.float32)
    balance = _folded(signs, core.sign(weights).astype(np.float32), strides, counting, native)
    marks = (~core.isfinite(x)).astype(np.float32)
    count = _folded(marks, core.ones(weights.shape, np.float32), strides, counting, native)
    # A device may convolve by FFT or by Winograd's method, which leave whole numbers slightly off.
    balance, count = core.rint(balance), core.rint(count)
    special = core.where(abs(balance) == count, balance * np.inf, np.nan).astype(result.dtype)
    return core.where(count > 0, special, result)


def correlate(
    x: Array, weights: Array, strides: Shape, arithmetic: Arithmetic, *, native: bool, is_finite: bool
) -> Array:
    """Correlate by the device's convolution if `native` and it suits the dtype, and else by products."""
    if x.dtype.kind == "c":
        # One real correlation, with the two parts as channels.
        parts = core.concat([core.real(x), core.imag(x)], -1)
        real, imaginary = core.real(weights), core.imag(weights)
        mixing = core.concat([core.concat([real, imaginary], -1), core.concat([-imaginary, real], -1)], -2)
        arithmetic = Arithmetic(parts.dtype, arithmetic.precision)
        both = correlate(parts, mixing, strides, arithmetic, native=native, is_finite=is_finite)
        return core.complex(both[..., : weights.shape[-1]], both[..., weights.shape[-1] :])
    if is_finite or x.dtype.kind != "f":
        return _folded(x, weights, strides, arithmetic, native)
    # The zeros of a band would spread an infinity or NaN over its whole block.
    finite = core.isfinite(x)
    result = _folded(core.where(finite, x, 0), weights, strides, arithmetic, native)
    return core.cond(
        core.all(finite), lambda: result, lambda: _with_infinities(result, x, weights, strides, native)
    )
