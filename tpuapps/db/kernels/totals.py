"""Totals over stretches of ordered rows. `ops.segments.totals` has those by group."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.segments.totals import MERGES, identity


def running_sums(values: Array, is_new: Array) -> Array:
    """The running sum of `values`, which starts afresh at each row that `is_new`.

    Each step doubles the reach. No value ever meets one of another run, so a NaN or a huge total stays
    in its own run, as it would not in a difference of global running totals.
    """
    size = len(values)
    rows = core.iota(size)
    rank = rows - core.accumulate(core.where(is_new, rows, 0), "max")

    def widen(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        running, reach = state
        earlier = core.dynamic_slice(core.concat([running, running]), [size - reach], [size])
        return core.where(rank >= reach, earlier + running, running), reach * 2

    return core.fori_loop(0, doublings(size), widen, (values, core.ones((), np.int32)))[0]


def doublings(rows: int) -> int:
    """The steps of `running_sums`."""
    return max(rows - 1, 1).bit_length()


def over_frames(values: Array, start: Array, stop: Array, how: str) -> Array:
    """Merge `values[start:stop]` for each row, from one block for each bit of its length.

    Differences of running totals would be quicker, but would cancel the digits of floats.
    """
    size, length = len(values), stop - start
    longest = core.max(length)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reach, blocks, result = state  # blocks[row] merges the `reach` rows from `row` on
        block = core.gather(blocks, start + (length & (reach - 1)))
        result = core.where((length & reach) != 0, MERGES[how](result, block), result)
        return reach * 2, MERGES[how](blocks, core.gather(blocks, core.iota(size) + reach)), result

    nothing = core.full((size,), identity(how, values.dtype), values.dtype)
    return core.while_loop(
        lambda state: state[0] <= longest, double, (core.ones((), np.int32), values, nothing)
    )[2]
