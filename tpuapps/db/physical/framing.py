"""Where the frame of each row starts and stops, among rows that are sorted for a window."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.terms import INT32, INT64, Term, parameter, positions, where
from tpuapps.db.kernels import bisection, sorting
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.logical.measures import Frame, SortKey
from tpuapps.db.physical import keys
from tpuapps.db.physical.operands import Values
from tpuapps.db.physical.rows import Rows

Stretch = tuple[Term, Term]  # the first row, and the one after the last


def runs(is_new: Term) -> Stretch:
    start, stop = terms.several(sorting.run_bounds, (is_new,), [INT32] * 2)
    return start, stop


def row_count(column: Column, size: int) -> Term:
    """A BIGINT number of rows, of which more than `size` are as good as any."""
    return terms.apply(core.clip, column.data.term.astype(INT64), -size - 1, size + 1).astype(INT32)


@dataclass(frozen=True, eq=False)
class Ordered:
    """A table without gaps. The flags say which of its rows start a partition, and a group of peers."""

    table: Rows
    starts_partition: Term
    starts_peers: Term
    order: Sequence[SortKey]

    @functools.cached_property
    def partitions(self) -> Stretch:
        return runs(self.starts_partition)

    @functools.cached_property
    def peers(self) -> Stretch:
        return runs(self.starts_peers)

    @functools.cached_property
    def groups(self) -> Term:
        """The number of each row's group of peers, from 0."""
        return terms.kept(keys.running(self.starts_peers.astype(INT32)) - 1)

    def stretches(self, frame: Frame, values: Values) -> list[Stretch]:
        """The frame's parts in order, of which an exclusion makes several. Past the table they are empty."""
        table, rows = self.table, positions(self.table.size)

        def within(place: Term, low: Term, high: Term) -> Term:
            return where(table.mask, terms.apply(core.clip, place, low, high), table.size)

        start = within(self._end(frame, frame.start, 0, values), *self.partitions)
        stop = within(self._end(frame, frame.end, 1, values), start, self.partitions[1])
        if not frame.exclude:
            return [(start, stop)]
        hole = (rows, rows + 1) if frame.exclude == "current row" else self.peers
        cuts = (hole[0], rows, rows + 1, hole[1]) if frame.exclude == "ties" else hole
        ends = [start, *(within(cut, start, stop) for cut in cuts), stop]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _end(self, frame: Frame, offset: int | Expression | None, side: int, values: Values) -> Term:
        size = self.table.size
        if offset is None:
            return self.partitions[side]
        if isinstance(offset, int):
            if frame.peers and not offset:
                return self.peers[side]
            steps = parameter(min(max(offset, -size), size))
        elif frame.key is not None:
            return self._searched(values[frame.key], values[offset], side)
        else:
            steps = row_count(values[offset], size)
        if not frame.peers:
            return positions(size) + steps + side
        starts = keys.scattered(size + 1, size, where(self.starts_peers, self.groups, -1), positions(size))
        return starts.take(self.groups + steps + side)

    def _searched(self, key: Column, bound: Column, side: int) -> Term:
        """The first row of the partition that does not come before the bound, or for the end after it."""
        descending, nulls_first = self.order[0].descending, self.order[0].nulls_first
        own, wanted = (Integers.of(-1) - one.key() if descending else one.key() for one in (key, bound))
        low, high = min(own.low, wanted.low) - 1, max(own.high, wanted.high) + 1
        own = keys.with_nulls(own, key.valid, low if nulls_first else high)
        words = [
            self.table.broadcast(word) for one in (own, wanted) for word in one.words_for(low, high)[::-1]
        ]
        start, stop = self.partitions
        found = terms.kept(
            Term(_first_after, (start, where(self.table.mask, stop, start), *words), INT32, (bool(side),))
        )
        return found if bound.valid is None else where(bound.valid, found, self.peers[side])


def _first_after(start: Array, stop: Array, *rest: Array) -> Array:
    *words, skips_equal = rest
    half = len(words) // 2
    return bisection.first_after(words[:half], start, stop, words[half:], skips_equal=bool(skips_equal))
