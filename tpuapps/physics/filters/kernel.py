"""The tensor program of a filter, for one window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.correlation import correlate_valid
from tpuapps.physics.grid.ghosts import Widths, pad, shifted

# More terms than this are summed in a loop, a group at a time, since compiling them all would take too long.
MOST_UNROLLED = 128
GROUP = 16

Term = tuple[tuple[int, ...], ...]  # where one tap, or two that share a weight, start in the padded field


class Layout(NamedTuple):
    """What is built into the program for one pass."""

    widths: Widths
    terms: tuple[Term, ...]
    sign: int


def _sum_of_terms(padded: Array, weights: Array, looped: Any, zero: Any, layout: Layout) -> Array:
    shape = tuple(size - low - high for size, (low, high) in zip(padded.shape, layout.widths, strict=True))

    def product(taps: Sequence[Array], weight: Array) -> Array:
        values = taps[0] if len(taps) == 1 else taps[0] + taps[1] if layout.sign > 0 else taps[0] - taps[1]
        # A zero that the compiler cannot see keeps it from fusing the product's rounding away.
        return values * weight if zero is None else values * weight + zero

    def add_looped(first: Any, count: int, total: Array) -> Array:
        for index in range(count):
            taps = [core.dynamic_slice(padded, list(start), shape) for start in looped[first + index]]
            total = total + product(taps, weights[len(layout.terms) + first + index])
        return total

    products = [
        product([padded[tuple(map(slice, start, np.add(start, shape)))] for start in term], weights[index])
        for index, term in enumerate(layout.terms)
    ]
    total = sum(products[1:], products[0]) if products else core.zeros(shape, padded.dtype)
    if looped is None:
        return total
    return core.fori_loop(
        0, len(looped) // GROUP, lambda i, total: add_looped(i * GROUP, GROUP, total), total
    )


def _cast(values: Array, dtype: np.dtype, divisor: Any, scale: Any) -> Array:
    """As C casts a double: towards zero, and then modulo the size of the type."""
    whole = np.int32 if values.dtype == np.float32 else np.int64
    if scale is not None:
        # The exact sum is a whole number over `scale`, so this removes a product's or an FFT's rounding.
        exact = core.rint(values * scale).astype(whole)
        values = core.sign(exact) * (
            core.abs(exact) // (scale * (1 if divisor is None else divisor)).astype(whole)
        )
    elif divisor is not None:
        values = values / divisor
    if dtype.kind in "fc":
        return values.astype(dtype)
    wrapped = values.astype(whole).astype(np.uint8 if dtype.kind == "b" else dtype)
    if dtype == np.uint64 and scale is None:
        wrapped = core.where(values >= 2.0**63, values.astype(dtype), wrapped)
    return wrapped.astype(dtype)


def filter_window(
    field: Array,
    ghosts: Any,
    numbers: Sequence[Any],
    limits: tuple[Array, Array] | None,
    *,
    layouts: tuple[Layout, ...],
    has_corners: bool,
    adds: bool,
    dtype: np.dtype,
    work: np.dtype,
    method: str,
    precision: str | None,
) -> Array:
    """Each pass has axes of its own. The field is padded once, and each uses up the ghosts of its axes."""
    widths = total_widths([layout.widths for layout in layouts])
    result = padded = pad(field.astype(work), ghosts, widths, corners=has_corners)
    for index, layout in enumerate(layouts):
        weights, looped, zero, divisor, scale, refill = numbers[index]
        if adds:
            others = np.subtract(widths, layout.widths).tolist()
            values = shifted(padded, others, (0,) * field.ndim)
        else:
            values = result.astype(work)
            values = values if refill is None else core.where(refill[0], refill[1], values)
        if method == "shift":
            values = _sum_of_terms(values, weights, looped, zero, layout)
        else:
            values = correlate_valid(values, weights, method, precision)
        values = _cast(values, dtype, divisor, scale)
        result = result + values if adds and index else values
    return result if limits is None else core.clip(result, *limits)


def total_widths(passes: Sequence[Widths]) -> Widths:
    return tuple((low, high) for low, high in np.sum(passes, axis=0).tolist())
