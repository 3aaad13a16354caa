"""One correlation of a padded field on the matrix unit or by FFT, and what each way costs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.ops.operands import resolve_precision
from tpuapps.runtime import Target, UnsupportedError, Work

# Windows of this size and their temporaries stay in a CPU's cache.
CPU_WINDOW_BYTES = 1 << 22


def check_precision(precision: str | None, operation: str) -> None:
    resolve_precision(operation, precision, np.dtype(float))


def refuse_int8(precision: str | None) -> None:
    if precision == "int8":
        raise UnsupportedError('precision="int8" needs a product on the matrix unit')


def correlate_valid(padded: Array, weights: Array, method: str, precision: str | None) -> Array:
    """The correlation at the cells whose whole neighbourhood is inside ``padded``."""
    if method == "spectral":
        return _by_fft(padded, weights)
    if precision != "int8":
        return ops.conv(padded, weights, precision=precision, assume_finite=True, strategy=method)
    # Eight bits are better spent on the field's variation than on its level.
    level = (core.max(padded) + core.min(padded)) / 2
    variation = ops.conv(padded - level, weights, precision="int8", assume_finite=True, strategy=method)
    return variation + level * core.sum(weights)


def _by_fft(padded: Array, weights: Array) -> Array:
    lengths = [smooth_length(size) for size in padded.shape]
    axes = tuple(range(padded.ndim))
    spectrum = tnp.fft.rfftn(padded, lengths, axes) * core.conj(tnp.fft.rfftn(weights, lengths, axes))
    valid = tuple(slice(size - taps + 1) for size, taps in zip(padded.shape, weights.shape, strict=True))
    return tnp.fft.irfftn(spectrum, lengths, axes)[valid]


def smooth_length(size: int) -> int:
    """The next length that is a power of two times 1, 3, 5, 9 or 15, on which an FFT is fast."""
    return min(odd << max(-(-size // odd) - 1, 0).bit_length() for odd in (1, 3, 5, 9, 15))


def fft_work(shape: Sequence[int], dtype: np.dtype, target: Target) -> Work:
    """One real transform. Without complex128, it is made of products."""
    points = math.prod(shape)
    if not target.has_native_64_bit and dtype.itemsize > 4:
        return Work(products=4 * points * sum(shape), dtype=dtype)
    # A length with a large prime factor takes transforms of a longer one.
    passes = 1 if all(30**20 % size == 0 for size in shape) else 3
    # Vectors are filled with several lines at once, which one long line does not have.
    passes *= 3 if target.has_serial_kernels and len(shape) == 1 else 1
    butterflies = passes * points * math.log2(points + 1) * dtype.itemsize / 2
    return Work(butterflies=butterflies, bytes_moved=2 * len(shape) * points * dtype.itemsize)


def correlation_work(
    shape: Sequence[int], footprint: Sequence[int], method: str, dtype: np.dtype, target: Target
) -> Work:
    """Padding a field of ``shape`` and calling :func:`correlate_valid` with this ``footprint``."""
    points = math.prod(shape)
    padding = Work(rearranged=3 * points * dtype.itemsize, loop_trips=1)
    if method == "spectral":
        lengths = [smooth_length(size + taps - 1) for size, taps in zip(shape, footprint, strict=True)]
        return padding + 3 * fft_work(lengths, dtype, target)
    # The last axis that has taps meets a banded matrix, once for each tap of the others.
    *others, band = [taps for taps in footprint if taps > 1] or [1]
    patches = points * math.prod(others) * (1 + -(-(band - 1) // target.lanes))
    work = padding + Work(products=patches * target.lanes, dtype=dtype)
    if method == "conv":
        return work + Work.convolution(patches * target.lanes, len(shape), dtype)
    return work + Work(rearranged=5 * patches * dtype.itemsize)


def shift_work(points: int, operations: float, arrays: float, dtype: np.dtype) -> Work:
    """One pass of slices that does so many ``operations`` a point, and reads or writes so many ``arrays``."""
    return Work.slices(points * operations, dtype) + Work(
        bytes_moved=points * arrays * dtype.itemsize, loop_trips=1
    )


def ndimage_work(points: int, taps: int) -> Work:
    """One pass of `scipy.ndimage`, which also copies each value to and from a buffer."""
    return Work(host_calls=2, host_steps=points * (8 + 1.25 * taps))
