"""Ordering rows by keys of several words, the most significant first, and searching in that order."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime import current_target

_FEWEST_SORTED_BY_DIGITS = 1 << 12
_MOST_DIGITS = 4


def sorted_rows(words: Sequence[Array], spans: Sequence[int | None]) -> Array:
    """The rows in the stable order of the words. One that has a span is in [0, span).

    Long keys are sorted a digit at a time from the last, where a digit is what fits beside a row's number.
    """
    size = len(words[0])
    rows, shift = core.iota(size), (size - 1).bit_length()
    room = 63 - shift
    widths = [
        8 * word.dtype.itemsize if span is None else max(span - 1, 1).bit_length()
        for word, span in zip(words, spans, strict=True)
    ]
    most = room * (_MOST_DIGITS if size >= _FEWEST_SORTED_BY_DIGITS else 1)
    if sum(widths) > most or not current_target().has_native_64_bit:
        return core.sort_together(*words, rows, keys=len(words))[-1]
    digits: list[Array] = []
    used = room
    for word, span, width in list(zip(words, spans, widths, strict=True))[::-1]:
        word = (word if span else word ^ np.iinfo(word.dtype).min).astype(np.int64)
        while width:
            if used == room:
                digits, used = [*digits, core.zeros((), np.int64)], 0
            taken = min(width, room - used)
            digits[-1] = digits[-1] | ((word & ((1 << taken) - 1)) << used)
            word, width, used = word >> taken, width - taken, used + taken

    def by(digit: Array) -> Array:
        # On a CPU, XLA sorts one array five times as fast as it sorts two together.
        return (core.sort((digit << shift) | rows) & ((1 << shift) - 1)).astype(np.int32)

    order = by(digits[0])
    for digit in digits[1:]:
        order = core.gather(order, by(core.gather(digit, order)))
    return order


def bound_of_least(values: Array, count: int) -> Array:
    """A number that the `count` least values do not pass, and that few others are below.

    The values are dealt into four times as many heaps, of which `count` have a value at or below it.
    """
    heaps = 4 * count
    values = core.pad_constant(values, [(0, -len(values) % heaps)], np.iinfo(values.dtype).max)
    return core.sort(core.min(values.reshape(-1, heaps), axis=0))[count - 1]


def starts_run(words: Sequence[Array]) -> Array:
    """Which rows differ from the one before."""
    differs = functools.reduce(core.logical_or, [word[1:] != word[:-1] for word in words])
    return core.concat([core.ones((1,), bool), differs])


def run_bounds(is_new: Array) -> tuple[Array, Array]:
    """Where the run of each row starts, and where the next one does."""
    size = len(is_new)
    rows = core.iota(size)
    ends = core.where(core.concat([is_new[1:], core.ones((1,), bool)]), rows + 1, size)
    stop = core.flip(core.accumulate(core.flip(ends, 0), "min"), 0)
    return core.accumulate(core.where(is_new, rows, 0), "max"), stop


def bisect(ordered: Sequence[Array], count: Array, keys: Sequence[Array]) -> Array:
    """The first place with each key among the first `count` sorted rows, or −1."""
    steps = len(ordered[0]).bit_length()

    def compare(places: Array) -> tuple[Array, Array]:
        is_less, is_equal = core.zeros(places.shape, bool), places < count
        for words, key in zip(ordered, keys, strict=True):
            word = core.gather(words, places)
            is_less, is_equal = is_less | (is_equal & (word < key)), is_equal & (word == key)
        return is_less, is_equal

    def narrow(trip: Array, place: Array) -> Array:
        further = place + (np.int32(1 << steps - 1) >> trip)
        return core.where(compare(further - 1)[0], further, place)

    place = core.fori_loop(0, steps, narrow, core.zeros(keys[0].shape, np.int32))
    return core.where(compare(place)[1], place, -1)
