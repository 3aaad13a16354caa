"""Convolution and correlation of vectors."""

import functools
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.numpy.manipulation import ravel
from tpuapps.numpy.support import placed, run_fused


def _vectors(a: Any, v: Any, mode: str, caller: str) -> tuple[Array, Array]:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'{caller}: mode must be "full", "same" or "valid", not {mode!r}')
    a, v = core.asarray(a), core.asarray(v)
    if max(a.ndim, v.ndim) > 1 or min(a.size, v.size) == 0:
        raise ValueError(f"{caller} needs two vectors that are not empty, but got {a.shape} and {v.shape}")
    dtype = core.result_type(a.dtype, v.dtype)
    return core.astype(ravel(a), dtype), core.astype(ravel(v), dtype)


def _by_products(longer: Array, shorter: Array, widths: tuple[int, int]) -> Array:
    return core.astype(ops.conv(core.pad_constant(longer, [widths]), shorter, mode="valid"), longer.dtype)


def _by_taps(longer: Array, shorter: Array, *, widths: tuple[int, int]) -> Array:
    """One weight at a time, with the margins left out: their zeros times inf or NaN would give NaN."""
    padded = core.pad_constant(longer, [widths])
    count = len(padded) - len(shorter) + 1

    def add_tap(tap: Array, total: Array) -> Array:
        positions = core.iota(count) + (tap - widths[0])
        terms = core.dynamic_slice_axis(padded, tap, count) * shorter[tap]
        return total + core.where((positions >= 0) & (positions < len(longer)), terms, 0)

    return core.fori_loop(0, len(shorter), add_tap, core.zeros(count, longer.dtype))


def _correlate(longer: Array, shorter: Array, mode: str) -> Array:
    if longer.dtype == bool:
        return _correlate(core.astype(longer, np.int32), core.astype(shorter, np.int32), mode) != 0
    reach = len(shorter) - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}[mode]
    by_products = functools.partial(_by_products, longer, shorter, widths)
    if not any(widths) or longer.dtype.kind in "iu":
        return by_products()
    by_taps = functools.partial(run_fused, _by_taps, longer, shorter, widths=widths)
    is_finite = core.all(core.isfinite(shorter))
    if is_finite.traced:
        return core.cond(is_finite, by_products, by_taps)
    return by_products() if is_finite else by_taps()


@placed
def convolve(a: Any, v: Any, /, mode: str = "full") -> Array:
    """The convolution of two vectors, as `numpy.convolve`. `ops.conv` takes more dimensions.

    >>> print(convolve([1, 2, 3], [1, 10]))
    [ 1 12 23 30]
    """
    longer, shorter = sorted(_vectors(a, v, mode, "convolve"), key=len, reverse=True)
    return _correlate(longer, core.flip(shorter), mode)


@placed
def correlate(a: Any, v: Any, /, mode: str = "valid") -> Array:
    """The cross-correlation of two vectors, as `numpy.correlate`.

    >>> print(correlate([1, 2, 3], [1, 10]))
    [21 32]
    """
    a, v = _vectors(a, v, mode, "correlate")
    v = core.conj(v) if v.dtype.kind == "c" else v
    return _correlate(a, v, mode) if len(a) >= len(v) else core.flip(_correlate(v, a, mode))
