"""The values of given ranks in each group, and the first few rows of each, without sorting all the rows."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for
from tpuapps.db.columns.terms import INT32, Term, positions
from tpuapps.db.columns.types import INTEGER
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.physical import collecting, keys
from tpuapps.db.physical.rows import Rows, Selection
from tpuapps.db.physical.totals import Totals

_FEWEST_NARROWED_ROWS = 1 << 16
_FEWEST_BUCKETS = 16
_ROWS_PER_BUCKET = 4
_MOST_COUNTERS = 1 << 20
_SLOT, _VALUE = Ref("slot", INTEGER), Ref("value", INTEGER)


class Ranking:
    """A histogram of each group tells which bucket holds a rank. Only that bucket's rows are sorted."""

    def __init__(self, totals: Totals, column: Column, subject: Any, before: float = np.inf) -> None:
        """`before` is the number of rows that these were narrowed down from."""
        self._totals, self._column, self._subject = totals, column, subject
        self._key, rows = column.key(is_sorted=True), totals.rows
        most = min(rows.estimate / _ROWS_PER_BUCKET, _MOST_COUNTERS, rows.query.memory / 32)
        self._buckets = 1 << max(int(most / totals.count).bit_length() - 1, 0)
        self._narrows = (
            self._buckets >= _FEWEST_BUCKETS
            and _FEWEST_NARROWED_ROWS <= rows.estimate <= 0.75 * before
            and not self._key.is_wide
            and rows.query.strategy != "sort"
        )

    def values_at(self, one: Term, other: Term) -> tuple[Column, Column]:
        """The values of two ranks for each slot, which are equal or neighbours."""
        if not self._narrows:
            column, order, starts = self._sorted
            low, high = (Selection(order.take(starts + rank)).column(column) for rank in (one, other))
            return low, high
        (bucket, counts), slots = self._histogram, self._totals.slots
        first, last, passed = terms.several(_buckets_of, (counts, one, other), [INT32] * 3, self._buckets)
        share = 2 / self._buckets
        totals, column = self._table((bucket >= first.take(slots)) & (bucket <= last.take(slots)), share)
        return Ranking(totals, column, self._subject, self._totals.rows.estimate).values_at(
            one - passed, other - passed
        )

    def _table(self, kept: Term | None, share: float) -> tuple[Totals, Column]:
        rows = self._totals.rows.where(self._column.valid).where(kept, self._totals.rows.estimate * share)
        rows = rows.beside({_SLOT: Column(INTEGER, self._totals.key), _VALUE: self._column})
        table = collecting.packed(rows, (_SLOT, _VALUE))
        slots, column = map(table.evaluator.value, (_SLOT, _VALUE))
        return Totals(table, slots.data.term, self._totals.count), replace(column, valid=None)

    @functools.cached_property
    def _sorted(self) -> tuple[Column, Term, Term]:
        """The values, their rows group after group in ascending order, and where each group starts."""
        totals, column = self._table(None, 1) if self._totals.rows.loops else (self._totals, self._column)
        count = totals.now(totals.counts(column.valid), self._subject).data.term.astype(INT32)
        order = keys.sorted_rows(totals.rows.where(column.valid), [totals.key, column.key(is_sorted=True)])
        return replace(column, valid=None), order, keys.running(count) - count

    @functools.cached_property
    def _histogram(self) -> tuple[Term, Term]:
        """Each row's bucket, which ascends with its value, and the counts of all the groups' buckets."""
        totals, valid, buckets = self._totals, self._column.valid, self._buckets
        key = self._key.term
        if bits_for(0, self._key.high - self._key.low) > 8 * key.dtype.itemsize:
            key = key >> 1
        ends = [totals.channel(key, valid, how, key.dtype) for how in ("min", "max")]
        low, high = totals.now(lambda: [end() for end in ends], self._subject)
        # Any shift keeps the order, so it need not be exact.
        bits = terms.apply(core.log, ((high - low).astype(np.float32) + 1) / buckets) / math.log(2)
        shift = terms.kept(terms.apply(core.clip, terms.apply(core.ceil, bits), 0, 62).astype(key.dtype))
        bucket = (key - low.take(totals.slots)) >> shift.take(totals.slots)
        bucket = terms.apply(core.minimum, bucket, buckets - 1).astype(INT32)
        cells = Totals(totals.rows, totals.slots * buckets + bucket, totals.count * buckets)
        return bucket, cells.now(cells.counts(valid), self._subject).data.term


def _buckets_of(counts: Array, one: Array, other: Array, buckets: int) -> tuple[Array, ...]:
    """The buckets of the lower and of the higher rank, and the number of rows before the first of them."""
    counts = counts.reshape(-1, buckets).astype(np.int32)
    ends = core.accumulate(counts, "add", 1)
    before, upto = (ends <= rank[:, None] for rank in (core.minimum(one, other), core.maximum(one, other)))
    return tuple(core.sum(x, 1, np.int32) for x in (before, upto, core.where(before, counts, 0)))


def may_lead(rows: Rows, slots: Term, count: int, key: Integers, limit: int, subject: Any) -> Term:
    """Which rows may be among the first `limit` of their slot, in an order that starts with this key.

    Each group is dealt into at least `limit` heaps. No such row passes the greatest of their least keys.
    """
    bits, word = (limit - 1).bit_length(), key.words[-1] if key.is_wide else key.term
    # The heap is a hash of the row's number, so that no period in the groups leaves one empty.
    mixed = positions(rows.size) * 0x2C1B3C6D
    heap = (((mixed ^ (mixed >> 15)) * 0x297A2D39) >> 16) & ((1 << bits) - 1)
    heaps = Totals(rows, (slots << bits) | heap, count << bits)
    least = heaps.now(heaps.channel(word, None, "min", word.dtype), subject)
    return word <= terms.kept(terms.apply(_greatest, least, options=(1 << bits,))).take(slots)


def _greatest(values: Array, width: int) -> Array:
    return core.max(values.reshape(-1, width), axis=1)
