"""Discrete Fourier transforms, with the arguments of `numpy.fft`. float32 input stays in single precision."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.core.primitives.shapes import Axes, axis_tuple
from tpuapps.numpy.support import DeviceLike, placed
from tpuapps.runtime import current_target

__all__ = [
    *("fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft"),
    *("irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn"),
]

Sizes = Sequence[int] | None
# The power of the length by which each norm divides the forward transform.
_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward"}
_MOST_POINTS_AT_ONCE = 1 << 17  # in a TPU's own FFT


def _on_a_tpu(x: Array, kind: str, length: int, strategy: str) -> Array:
    """A TPU has no FFT in double precision, and is slow to compile a large one in single precision."""
    if kind == "irfft":
        x = core.concat([x, core.conj(core.flip(x[..., 1 : (length + 1) // 2], -1))], -1)
    result = ops.dft(x, -1, inverse=kind.startswith("i"), strategy=strategy)
    if kind == "rfft":
        return result[..., : length // 2 + 1]
    return core.real(result) if kind == "irfft" else result


def _with_real_ends(x: Array, length: int) -> Array:
    """Half a spectrum without the imaginary parts at 0 and Nyquist. NumPy ignores them; cuFFT does not."""
    mode = core.iota(x.shape[-1])
    is_own_conjugate = (mode == 0) | (mode == length - mode)
    return core.bind("complex", core.real(x), core.where(is_own_conjugate, 0, core.imag(x)))


def _transform(x: Any, kind: str, n: int | None, axis: int, norm: str | None) -> Array:
    if norm not in _FORWARD_POWERS:
        raise ValueError(f'{kind}: norm must be "backward", "ortho" or "forward", not {norm!r}')
    x = core.moveaxis(x, axis, -1)
    if kind == "rfft" and x.dtype.kind == "c":
        raise TypeError(f"rfft needs real input, not {x.dtype}. Use fft.")
    given = x.shape[-1]
    length = operator.index(n) if n is not None else 2 * (given - 1) if kind == "irfft" else given
    if length < 1:
        raise ValueError(f"Invalid number of FFT data points ({length}) specified.")
    is_single = core.result_type(x.dtype, 1.0) not in (np.float64, np.complex128)
    real, complex = (np.float32, np.complex64) if is_single else (np.float64, np.complex128)

    needed = length // 2 + 1 if kind == "irfft" else length
    x = core.astype(x[..., :needed], real if kind == "rfft" else complex)
    x = core.pad_constant(x, [(0, 0)] * (x.ndim - 1) + [(0, needed - x.shape[-1])])
    if kind == "irfft":
        x = _with_real_ends(x, length)
    target = current_target()
    is_too_large = target.compiles_slowly and x.size > _MOST_POINTS_AT_ONCE
    if x.size == 0:
        produced = length // 2 + 1 if kind == "rfft" else length
        result = core.zeros((*x.shape[:-1], produced), real if kind == "irfft" else complex)
    elif (is_single or target.has_native_64_bit) and not is_too_large:
        result = core.bind(kind, x, length=length) if kind.endswith("rfft") else core.bind(kind, x)
    else:
        result = _on_a_tpu(x, kind, length, "spectral" if is_single else "auto")

    power = _FORWARD_POWERS[norm]
    if power:
        result = result * math.pow(length, power if kind.startswith("i") else -power)
    return core.moveaxis(result, -1, axis)


def _transform_axes(x: Any, kind: str, s: Sizes, axes: Sizes, norm: str | None) -> Array:
    x = core.asarray(x)
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{kind}n: s={tuple(s)} and axes={tuple(axes)} have different lengths")
    axes = normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
    lengths = [None] * len(axes) if s is None else s
    steps = [
        (kind if position == len(axes) - 1 else kind.replace("r", ""), x.shape[axis] if n == -1 else n, axis)
        for position, (n, axis) in enumerate(zip(lengths, axes, strict=True))
    ]
    # The real transform, along the last of the axes, comes first on the way there and last on the way back.
    for step_kind, n, axis in steps if kind == "irfft" else reversed(steps):
        x = _transform(x, step_kind, n, axis, norm)
    return x


@placed
def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The transform along `axis`, after cutting or padding it to length `n`.

    >>> print(fft([1, 2]).real)
    [ 3. -1.]
    """
    return _transform(x, "fft", n, axis, norm)


@placed
def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `fft`.

    >>> print(ifft([3, -1]).real)
    [1. 2.]
    """
    return _transform(x, "ifft", n, axis, norm)


@placed
def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The non-negative frequencies of the transform of real input.

    >>> print(rfft([1, 1, 1, 1]).real)
    [4. 0. 0.]
    """
    return _transform(x, "rfft", n, axis, norm)


@placed
def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `rfft`. Give the length `n` of the result if it is odd.

    >>> print(irfft([4, 0, 0]))
    [1. 1. 1. 1.]
    """
    return _transform(x, "irfft", n, axis, norm)


@placed
def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The real transform of a signal with Hermitian symmetry, given its first half.

    >>> print(hfft([1, 1, 1]))
    [4. 0. 0. 0.]
    """
    return irfft(core.conj(x), n, axis, _OPPOSITE_NORMS.get(norm, norm))


@placed
def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `hfft`.

    >>> print(ihfft([4, 0, 0, 0]).real)
    [1. 1. 1.]
    """
    return core.conj(rfft(x, n, axis, _OPPOSITE_NORMS.get(norm, norm)))


@placed
def fftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: str | None = "backward") -> Array:
    """`fft` along several axes, by default all, with lengths `s`.

    >>> print(fftn([[1, 2], [3, 4]]).real[0])
    [10. -2.]
    """
    return _transform_axes(x, "fft", s, axes, norm)


@placed
def ifftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: str | None = "backward") -> Array:
    """The inverse of `fftn`.

    >>> print(ifftn([[10, -2], [-4, 0]]).real[0])
    [1. 2.]
    """
    return _transform_axes(x, "ifft", s, axes, norm)


@placed
def rfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: str | None = "backward") -> Array:
    """`fftn` of real input, with the last of the axes halved as in `rfft`.

    >>> rfftn(np.ones((3, 8))).shape
    (3, 5)
    """
    return _transform_axes(x, "rfft", s, axes, norm)


@placed
def irfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: str | None = "backward") -> Array:
    """The inverse of `rfftn`.

    >>> irfftn(np.ones((3, 5))).shape
    (3, 8)
    """
    return _transform_axes(x, "irfft", s, axes, norm)


def fft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = "backward") -> Array:
    """`fftn` over the last two axes.

    >>> print(fft2([[1, 2], [3, 4]]).real[0])
    [10. -2.]
    """
    return fftn(x, s, axes, norm)


def ifft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = "backward") -> Array:
    """`ifftn` over the last two axes.

    >>> print(ifft2([[10, -2], [-4, 0]]).real[0])
    [1. 2.]
    """
    return ifftn(x, s, axes, norm)


def rfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = "backward") -> Array:
    """`rfftn` over the last two axes.

    >>> rfft2(np.ones((3, 8))).shape
    (3, 5)
    """
    return rfftn(x, s, axes, norm)


def irfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = "backward") -> Array:
    """`irfftn` over the last two axes.

    >>> irfft2(np.ones((3, 5))).shape
    (3, 8)
    """
    return irfftn(x, s, axes, norm)


def _frequencies(cycles: Array, n: int, d: Any, dtype: Any) -> Array:
    if operator.index(n) < 1:
        raise ValueError(f"frequencies need a length of at least 1, not {n}")
    frequencies = core.astype(cycles, np.float64) * (1.0 / (n * d))
    return frequencies if dtype is None else core.astype(frequencies, dtype)


@placed
def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequency of each element of an `fft` of `n` samples that lie `d` apart.

    >>> print(fftfreq(4))
    [ 0.    0.25 -0.5  -0.25]
    """
    index = core.iota(max(n, 0))
    return _frequencies(core.where(index < (n + 1) // 2, index, index - n), n, d, dtype)


@placed
def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequency of each element of an `rfft`.

    >>> print(rfftfreq(4))
    [0.   0.25 0.5 ]
    """
    return _frequencies(core.iota(max(n, 0) // 2 + 1), n, d, dtype)


def _shift(x: Any, axes: Axes | None, direction: int) -> Array:
    x = core.asarray(x)
    for axis in axis_tuple(axes, x.ndim):
        x = core.roll(x, direction * (x.shape[axis] // 2), axis)
    return x


@placed
def fftshift(x: Any, /, axes: Axes | None = None) -> Array:
    """Move frequency zero to the middle.

    >>> print(fftshift([0, 1, -1]))
    [-1  0  1]
    """
    return _shift(x, axes, 1)


@placed
def ifftshift(x: Any, /, axes: Axes | None = None) -> Array:
    """The inverse of `fftshift`.

    >>> print(ifftshift([-1, 0, 1]))
    [ 0  1 -1]
    """
    return _shift(x, axes, -1)
