"""Listing the rows that a filter keeps, or the pairs of a join, a stretch of fixed size at a time."""

from __future__ import annotations

import functools

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import builds_xla_program
from tpuapps.runtime import current_target

WORD_BITS = 32
_SHIFTS_PER_PASS = 16
_MOST_SHIFTED = 1 << 16


def _is_for_cpu() -> bool:
    return current_target().has_serial_kernels and builds_xla_program()


def _running(counts: Array) -> Array:
    """Running totals. On a CPU, a few passes that add shifted copies take a quarter of XLA's time."""
    size = len(counts)
    if size > _MOST_SHIFTED or not _is_for_cpu():
        return core.accumulate(counts, "add")
    stride = 1 << (size - 1).bit_length()
    totals = core.dynamic_update_slice(core.zeros((stride - 1 + size,), np.int32), counts, [stride - 1])
    while stride > 1:
        starts = range(0, stride, stride := max(stride // _SHIFTS_PER_PASS, 1))
        totals = functools.reduce(core.add, [totals[at : at + size + stride - 1] for at in starts])
    return _stored(counts[0] >= 0, totals)[0]


def expand(counts: Array, ends: Array, start: Array, size: int) -> tuple[Array, Array]:
    """Number the `counts[i]` copies of each item i in turn, where `ends` are their running totals.

    Gives the item of `size` copies from `start` on, and which of the item's copies each is.
    """
    ends = core.clip(ends - start, -(2**31 - 1 - size), 2**31 - 1).astype(np.int32)
    passed = core.scatter(core.zeros((size,), np.int32), core.maximum(ends, 0), 1, "add")
    item = _running(passed)
    return item, core.iota(size) - core.gather(ends - counts, item)


def _field_counts(words: Array) -> list[Array]:
    """The number of bits that are set in each field of 1, 2, 4 and 8 bits."""
    twos = words - ((words >> 1) & 0x55555555)
    fours = (twos & 0x33333333) + ((twos >> 2) & 0x33333333)
    return [words, twos, fours, (fours + (fours >> 4)) & 0x0F0F0F0F]


def count_bits(words: Array) -> Array:
    return (_field_counts(words)[-1] * 0x01010101) >> 24


def pack_flags(flags: Array, size: int) -> tuple[Array, Array, Array]:
    """Flags as the bits of words, the number set in each word, and the running totals of those.

    Running totals and scatters take one value at a time on a CPU, so they should see few.
    """
    bits = core.broadcast_to(flags, (size,)).reshape(-1, WORD_BITS).astype(np.int32) << core.iota(WORD_BITS)
    words = core.sum(bits, axis=1, dtype=np.int32)
    counts = count_bits(words)
    return words, counts, _running(counts)


def flagged_rows(words: Array, counts: Array, ends: Array, start: Array, size: int) -> Array:
    """The rows of `size` flags that are set, from the `start`th on, given the results of `pack_flags`."""
    item, rank = expand(counts, ends, start, size)
    word, rank = _stored(ends[-1] >= 0, core.gather(words, item), rank)
    fields, bit = _field_counts(word), core.zeros((), np.int32)
    for power, own in reversed([*enumerate(fields), (4, fields[-1] + (fields[-1] >> 8))]):
        below = (own >> bit) & ((2 << power) - 1)
        is_above = rank >= below
        bit, rank = core.where(is_above, bit + (1 << power), bit), core.where(is_above, rank - below, rank)
    return _stored(ends[-1] >= 0, item * WORD_BITS + bit)[0]


def _stored(always: Array, *arrays: Array) -> tuple[Array, ...]:
    """The arrays, behind a branch that is always taken.

    On a CPU, XLA drops a barrier, and would repeat the search for a bit in every gather that uses its result.
    """
    if not _is_for_cpu():
        return arrays
    return core.cond(always, lambda: arrays, lambda: tuple(core.zeros(x.shape, x.dtype) for x in arrays))
