"""Totals over stretches of ordered rows. `ops.segments.totals` has those by group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.segments.totals import MERGES, identity

_BITWISE = {"and": core.bitwise_and, "or": core.bitwise_or, "xor": core.bitwise_xor}
Merge = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def totals_before(values: Array) -> Array:
    """The sum of the values before each row, and then that of all of them."""
    return core.concat([core.zeros((1,), values.dtype), core.accumulate(values, "add")])


def neutral(how: str, dtype: np.dtype) -> float:
    """The value that changes nothing in `over_frames`."""
    return -(how == "and") if how in _BITWISE else identity(how, dtype)


def merged_stretches(
    merge: Merge, states: Sequence[Array], start: Array, stop: Array, results: Sequence[Array]
) -> list[Array]:
    """Merge `states[start:stop]` into each of the results, from one block for each bit of its length.

    Differences of running totals would be quicker, but would cancel the digits of floats.
    """
    length = stop - start
    longest = core.max(length)

    def double(state: tuple[Array, list[Array], list[Array]]) -> tuple[Array, list[Array], list[Array]]:
        reach, blocks, results = state  # blocks[row] merges the `reach` rows from `row` on
        grown = merge(results, [core.gather(one, start + (length & (reach - 1))) for one in blocks])
        results = [core.where((length & reach) != 0, *pair) for pair in zip(grown, results, strict=True)]
        return (
            reach * 2,
            merge(blocks, [core.gather(one, core.iota(len(one)) + reach) for one in blocks]),
            results,
        )

    first = core.ones((), np.int32), list(states), list(results)
    return core.while_loop(lambda state: state[0] <= longest, double, first)[2]


def over_frames(values: Array, start: Array, stop: Array, how: str) -> Array:
    """Merge `values[start:stop]` for each frame, by one of `MERGES` or by "and", "or" or "xor"."""
    nothing = core.full(start.shape, neutral(how, values.dtype), values.dtype)
    return merged_stretches(lambda a, b: [merged(a[0], b[0], how)], [values], start, stop, [nothing])[0]


def merged(one: Array, other: Array, how: str) -> Array:
    return (MERGES | _BITWISE)[how](one, other)


def spread(values: Array, start: Array, stop: Array, size: int, how: str) -> Array:
    """Merge each value into the rows `start:stop` of `size`: `over_frames` run backwards."""
    length, rows = stop - start, core.iota(size)
    nothing = core.full((size,), identity(how, values.dtype), values.dtype)

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        reach, blocks = state  # blocks[row] is for the 2 · `reach` rows from `row` on
        blocks = MERGES[how](blocks, core.where(rows >= reach, core.gather(blocks, rows - reach), nothing))
        places = core.where((length & reach) != 0, start + (length & (reach - 1)), -1)
        return reach >> 1, core.scatter(blocks, places, values, how)

    return core.while_loop(lambda state: state[0] > 0, halve, (top_bit(core.max(length)), nothing))[1]


def top_bit(value: Array) -> Array:
    """The greatest power of two that is at most an int32, or 0."""
    for shift in (1, 2, 4, 8, 16):
        value = value | (value >> shift)
    return value - (value >> 1)
