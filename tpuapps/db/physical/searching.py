"""Range joins and ASOF: the right rows of each key are sorted, and a left row bisects for its stretch.

For intervals, as in `b.start <= a.t AND a.t < b.end`, the rows are sorted by their starts. The stretch then
begins where the greatest end so far passes `a.t`. One long interval would put that before all the rows after
it, so intervals are first dealt into classes by their length, and each class is searched by itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpuapps.core import Array
from tpuapps.db.columns.column import Column, with_one_dictionary
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.terms import INT32, INT64, Term, all_of, positions, where
from tpuapps.db.kernels import bisection
from tpuapps.db.logical.inequalities import Inequality
from tpuapps.db.physical import keys
from tpuapps.db.physical.rows import Rows

Stretch = tuple[Term, Term]  # the first place in an order, and the one after the last
# An interval's length is the number of others that it ends after, though it starts before them.
_CLASS_LENGTHS = (1 << 4, 1 << 9, 1 << 14)


def _first_after(start: Array, stop: Array, *rest: Any) -> Array:
    *words, skips_equal = rest
    half = len(words) // 2
    return bisection.first_after(words[:half], start, stop, words[half:], skips_equal=skips_equal)


class Search:
    """For one inequality, or for two of which the first bounds the right rows from above."""

    def __init__(self, bounds: Sequence[Inequality], own: Sequence[Column], theirs: Sequence[Column]) -> None:
        self.bounds = bounds
        self.own_valid, self.their_valid = (all_of(*(one.valid for one in side)) for side in (own, theirs))
        self._own, self._theirs = [], []
        for pair in zip(own, theirs, strict=True):
            one, other = (column.key(is_sorted=True) for column in with_one_dictionary(pair, is_sorted=True))
            ends = min(one.low, other.low), max(one.high, other.high)
            self._own.append(one.words_for(*ends)[::-1])
            self._theirs.append((other, other.words_for(*ends)[::-1]))
        self._has_intervals = bounds[0].right != bounds[-1].right

    @property
    def settled(self) -> Sequence[Inequality]:
        """Those that hold for all the rows of the stretches."""
        return self.bounds[:1] if self._has_intervals else self.bounds

    def stretches(
        self, table: Rows, slots: Integers, left: Rows, whole: Stretch
    ) -> tuple[Term, list[Stretch]]:
        """An order of the table by its `slots`, and the parts of each left row's `whole` slot to look at."""
        whole = left.broadcast(whole[0]), left.broadcast(whole[1])
        order = keys.sorted_rows(table, [slots, self._theirs[0][0]])
        sorted_by, parts = [order] * len(self.bounds), [whole]
        if self._has_intervals:
            order, greatest, parts = self._in_classes(table, slots, order, whole)
            sorted_by = [order, greatest]
        words = [
            [table.broadcast(word.take(rows)) for word in own]
            for (_, own), rows in zip(self._theirs, sorted_by, strict=True)
        ]

        def narrowed(part: Stretch) -> Stretch:
            start, stop = part
            for bound, own, theirs in zip(self.bounds, self._own, words, strict=True):
                operands = (start, stop, *theirs, *map(left.broadcast, own))
                place = Term(_first_after, operands, INT32, (bound.is_above == bound.is_strict,))
                start, stop = (place, stop) if bound.is_above else (start, place)
            return start, stop

        return order, list(map(narrowed, parts))

    def _in_classes(
        self, table: Rows, slots: Integers, by_start: Term, whole: Stretch
    ) -> tuple[Term, Term, list[Stretch]]:
        """The order; at each place, the row with the greatest end so far in its class; and the classes."""
        places = positions(table.size)
        by_end = keys.sorted_rows(table, [slots, self._theirs[1][0]])
        start_ranks, end_ranks = (keys.scattered(table.size, 0, one, places) for one in (by_start, by_end))
        is_longer = [end_ranks - start_ranks >= length for length in _CLASS_LENGTHS]
        classes = functools.reduce(Term.__add__, [flags.astype(INT32) for flags in is_longer])
        groups = [slots, Integers((classes,), 0, len(is_longer))]
        order = keys.sorted_rows(table, [*groups, replace(slots, words=(start_ranks,), high=table.size)])
        runs = keys.running(keys.starts_run(table, groups, order).astype(INT64))
        greatest = keys.running((runs << 31) | end_ranks.take(order), "max") & (2**31 - 1)

        def class_start(flags: Term) -> Term:
            counts = keys.running(flags.take(order).astype(INT32))
            before, upto = (where(end > 0, counts.take(end - 1), 0) for end in whole)
            return whole[1] - (upto - before)

        ends = [whole[0], *map(class_start, is_longer), whole[1]]
        return order, by_end.take(greatest.astype(INT32)), list(itertools.pairwise(ends))
