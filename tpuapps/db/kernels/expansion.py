"""Listing the rows that a filter keeps, or the pairs of a join, a stretch of fixed size at a time."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import builds_xla_program
from tpuapps.runtime import current_target

WORD_BITS = 32


def expand(counts: Array, ends: Array, start: Array, size: int) -> tuple[Array, Array]:
    """Number the `counts[i]` copies of each item i in turn, where `ends` are their running totals.

    Gives the item of `size` copies from `start` on, and which of the item's copies each is.
    """
    ends = core.clip(ends - start, -(2**31 - 1 - size), 2**31 - 1).astype(np.int32)
    passed = core.scatter(core.zeros((size,), np.int32), core.maximum(ends, 0), 1, "add")
    item = core.accumulate(passed, "add")
    return item, core.iota(size) - core.gather(ends - counts, item)


def count_bits(words: Array) -> Array:
    words = words - ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


def pack_flags(flags: Array, size: int) -> tuple[Array, Array, Array]:
    """Flags as the bits of words, the number set in each word, and the running totals of those.

    Running totals and scatters take one value at a time on a CPU, so they should see few.
    """
    bits = core.broadcast_to(flags, (size,)).reshape(-1, WORD_BITS).astype(np.int32) << core.iota(WORD_BITS)
    words = core.sum(bits, axis=1, dtype=np.int32)
    counts = count_bits(words)
    return words, counts, core.accumulate(counts, "add")


def flagged_rows(words: Array, counts: Array, ends: Array, start: Array, size: int) -> Array:
    """The rows of `size` flags that are set, from the `start`th on, given the results of `pack_flags`."""
    item, rank = expand(counts, ends, start, size)
    word, rank, row = _stored(ends[-1] >= 0, core.gather(words, item), rank, item * WORD_BITS)
    for half in (16, 8, 4, 2, 1):
        below = count_bits(word & ((1 << half) - 1))
        step = core.where(rank >= below, np.int32(half), np.int32(0))
        word, row, rank = word >> step, row + step, core.where(rank >= below, rank - below, rank)
    return _stored(ends[-1] >= 0, row)[0]


def _stored(always: Array, *arrays: Array) -> tuple[Array, ...]:
    """The arrays, behind a branch that is always taken.

    On a CPU, XLA drops a barrier, and would repeat the search for a bit in every gather that uses its result.
    """
    if not (current_target().has_serial_kernels and builds_xla_program()):
        return arrays
    return core.cond(always, lambda: arrays, lambda: tuple(core.zeros(x.shape, x.dtype) for x in arrays))
