"""Joins. The right side becomes a table with an index, and the left side's pipeline looks its keys up there.

A key's slot is its value if the values are dense, and else the first right row that has it. With one right
row to a slot the pipeline only gains columns. With more, it gains a loop over the pairs, or over those that
a search for the join's inequalities leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db import functions
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.statistics import Statistics
from tpuapps.db.columns.terms import INT32, Term, all_of, or_true, positions, where
from tpuapps.db.columns.types import BOOLEAN
from tpuapps.db.logical import plan, printing
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, Ref, unwidened
from tpuapps.db.logical.inequalities import Inequality, inequalities, narrowest
from tpuapps.db.physical import collecting, keys
from tpuapps.db.physical.keys import Packing
from tpuapps.db.physical.query import BeyondDevice
from tpuapps.db.physical.rows import Rows, Selection, selected
from tpuapps.db.physical.searching import Search
from tpuapps.ops.segments.adders import OneHotAdder
from tpuapps.runtime import Work

# A key with no more rows than this to a value finds partners by itself, and the other keys are only compared.
_SELECTIVE_KEY_ROWS = 8
_MOST_SPARSE_ROWS = 1 << 18
# With fewer pairs for each row, comparing them all is quicker than a sort and a search.
_FEWEST_SEARCHED_PAIRS = 16
# With so many lookups, it pays to drop the filtered rows from a stored index first.
_PROBES_PER_FILTERED_SLOT = 2
_LOOKUP = Work(gathered=3)
_EXPANSION = Work(scanned=2, scattered=1, gathered=4)


def lookup_keys(node: plan.Join, estimates: Estimates) -> tuple[Sequence[plan.JoinKey], Sequence[Expression]]:
    """The keys for the index, and the conditions that are left."""
    choices = node.keys if len(node.keys) > 1 and node.kind != "asof" else ()
    for key in sorted(choices, key=lambda key: -estimates.measured(key.right)):
        rows = max(estimates.stored_rows(key.right), estimates.rows(node.right))
        is_selective = estimates.measured(key.right) * _SELECTIVE_KEY_ROWS >= rows
        is_unique = estimates.is_unique(node.right, [key.right])
        if is_unique or (
            is_selective and not estimates.is_unique(node.right, [one.right for one in node.keys])
        ):
            others = [one.condition for one in node.keys if one is not key]
            return [key], [*others, *node.conditions]
    return node.keys, node.conditions


class Keys(NamedTuple):
    """One side's keys, and the rows in which they can match."""

    values: list[Integers]
    valid: Term | None


def comparable(
    left: Sequence[Column], right: Sequence[Column], keys: Sequence[plan.JoinKey]
) -> tuple[Keys, Keys]:
    """Integers that are equal where the keys of the two sides match."""
    pairs = list(map(_comparable, left, right, [key.nulls_match for key in keys]))
    return (
        Keys([pair[0] for pair in pairs], all_of(*(pair[1] for pair in pairs))),
        Keys([pair[2] for pair in pairs], all_of(*(pair[3] for pair in pairs))),
    )


def _comparable(
    left: Column, right: Column, nulls_match: bool
) -> tuple[Integers, Term | None, Integers, Term | None]:
    """The right key is its own, if that can be, so that an index of it serves every query."""
    right = right.recoded(is_sorted=False)
    theirs, own = right.key(), left.data if left.type.is_coded else left.key()
    if left.dictionary is not right.dictionary:
        assert left.dictionary is not None and right.dictionary is not None
        codes = pc.index_in(left.dictionary.values, right.dictionary.values).fill_null(-1).to_numpy()
        own = Integers((terms.look_up(codes, own.term),), -1, theirs.high)
    if not nulls_match or right.valid is None:
        return own, left.valid, theirs, right.valid
    code = max(own.high, theirs.high) + 1
    return keys.with_nulls(own, left.valid, code), None, keys.with_nulls(theirs, right.valid, code), None


@dataclass(frozen=True)
class _Index:
    """`numbering` is None for dense keys. `rows` is None where a slot or a place is the row itself.

    Without `starts`, `rows` has a row or −1 for each slot. With them, it has all rows, slot by slot.
    """

    numbering: Sequence[Term] | None
    rows: Term | None
    starts: Term | None = None

    def map(self, function: Callable[[Sequence[Term]], Sequence[Term]]) -> _Index:
        arrays = [one for one in (*(self.numbering or ()), self.rows, self.starts) if one is not None]
        new: dict[Term | None, Term] = dict(zip(arrays, function(arrays), strict=True))
        numbering = self.numbering and [new[one] for one in self.numbering]
        return _Index(numbering, new.get(self.rows), new.get(self.starts))


def _slots(table: Rows, theirs: Sequence[Integers], strategy: str) -> tuple[Integers, Sequence[Term] | None]:
    """The slot of each row, or −1, and the numbering if the keys need one."""
    if strategy in ("hash", "sort"):
        slots, numbering = keys.leaders(table, theirs, strategy)
        return Integers((slots,), 0, table.size - 1), numbering
    packing = Packing(theirs)
    return Integers((where(table.mask, packing.words(theirs)[0], -1),), 0, packing.slots - 1), None


def _starts(slots: Integers) -> Term:
    places = where(slots.term < 0, -1, slots.term + 1)
    return keys.running(keys.scattered(terms.padded_size(slots.high + 2), 0, places, 1, "add"))


def _index(
    table: Rows, theirs: Sequence[Integers], strategy: str, *, lists_all: bool, is_sorted: bool
) -> _Index:
    """`is_sorted` says that the rows have no gaps and ascending keys."""
    slots, numbering = _slots(table, theirs, strategy)
    if lists_all:
        return _Index(numbering, None if is_sorted else keys.sorted_rows(table, [slots]), _starts(slots))
    size = terms.padded_size(slots.high + 1)
    rows = None if numbering else keys.scattered(size, -1, slots.term, positions(table.size))
    return _Index(numbering, rows)


class _Partners(NamedTuple):
    """Each left row has so many `matches`, from the place `first` on in an `order` of the right rows.

    That is a flag if there is at most one. A partner must also be in the mask `still`. Each of the `gaps`
    says from which partner on, and by how many more places, they are further on.
    """

    first: Term
    matches: Term
    order: Term | None = None
    still: Term | None = None
    gaps: Sequence[tuple[Term, Term]] = ()

    def row(self, first: Term, left_row: Term, copy: Term) -> Term:
        place = first + copy
        for start, gap in self.gaps:
            place = place + where(copy >= start.take(left_row), gap.take(left_row), 0)
        return place if self.order is None else self.order.take(place)

    def is_kept(self, row: Term) -> Term | None:
        return None if self.still is None else self.still.take(row)


def _by_product(table: Array, slots: Array) -> Array:
    """`table[slots]` for int32, a byte at a time on the matrix unit."""
    shifts = core.iota(4)[:, None] * 8
    found = OneHotAdder().look_up((table >> shifts) & 255, core.broadcast_to(slots, (4, len(slots))))
    return core.sum(found << shifts, axis=0, dtype=np.int32)


class Joining:
    """One join, from the left side's rows and the right side's."""

    def __init__(
        self, node: plan.Join, estimates: Estimates, left: Rows, table: Rows, *, compacts: bool
    ) -> None:
        self.node, self.query, self.estimates = node, left.query, estimates
        self.keys, self.conditions = lookup_keys(node, estimates)
        self.pairs = estimates.pairs(node.left, node.right, self.keys)
        self.is_unique = estimates.is_unique(node.right, [key.right for key in self.keys])
        self.only_tests = not node.gives_right and not self.conditions
        self.left = left.ready_for(_LOOKUP) if compacts else left
        self.table = table

    def _stored_keys(self) -> list[Statistics] | None:
        """Those of the right keys, if they are a stored table's and an index of all its rows will serve."""
        entries = [self.table.entries.get(unwidened(key.right), (None, None)) for key in self.keys]
        columns = [one for one, selection in entries if one and selection is None]
        stored = [one.statistics for one in columns if one.statistics]
        if not stored or len(stored) < len(entries) or any(key.nulls_match for key in self.keys):
            return None
        # Where a dictionary repeats values, the statistics speak only of the codes. And a key that is unique
        # in a filtered table need not be so in all its rows.
        has_values = all(one.dictionary is None or one.dictionary.is_distinct for one in columns)
        if self.is_unique and not (has_values and len(stored) == 1 and stored[0].is_unique):
            return None
        pairs_with_all = self.pairs * self.table.bound / max(self.table.estimate, 1)
        is_cheap = self.is_unique or self.table.count is not None or pairs_with_all < self.table.bound / 2
        is_kept = stored[0].indexes is not None and is_cheap
        return stored if is_kept or (self.is_unique and stored[0].counts_rows) else None

    def _keys(self) -> tuple[Keys, Keys]:
        self.left, own = self.left.evaluate([key.left for key in self.keys])
        self.table, theirs = self.table.evaluate([key.right for key in self.keys])
        return comparable(own, theirs, self.keys)

    def _strategy(self, packing: Packing, *, is_stored: bool, lists_all: bool) -> str:
        rows, probes = 0 if is_stored else self.table.size, self.left.places
        options = keys.numbering_work(rows, probes)
        if packing.is_dense(self.query, self.table.size + self.left.scanned, 8):
            options = {"gather": Work(gathered=probes, scattered=rows), "sort": options["sort"]}
            if packing.slots <= keys.MOST_ONE_HOT_SLOTS and not lists_all:
                options["matmul"] = keys.one_hot_work(packing.slots, probes) + Work(scattered=rows)
        return self.query.choose(
            "db.join", lambda: printing.title(self.node), options if self.keys else {"gather": Work()}
        )

    def _bounds(self) -> Sequence[Inequality]:
        """The inequalities that are worth a search."""
        if self.node.kind == "asof":
            return [inequalities(self.node)[0]]
        # A computed key, such as the day of a time, may have far fewer values than its estimate says.
        is_known = all(self.estimates.measured(key.right) for key in self.keys)
        pairs = self.pairs if is_known else self.left.estimate * self.table.estimate
        rows = self.left.estimate + self.table.estimate
        pays = pairs > _FEWEST_SEARCHED_PAIRS * rows or self.query.strategy == "sort"
        if not pays or self.is_unique or self.node.is_ordered:
            return []

        def may_fail(bound: Inequality) -> bool:
            sides = self.left.evaluator.value(bound.left), self.table.evaluator.value(bound.right)
            return any(fault.error is not BeyondDevice for side in sides for fault in side.faults)

        # A search reads all rows, and an error in one whose key has no partner must not count.
        return [bound for bound in narrowest(self.node) if not (self.keys and may_fail(bound))]

    def _slot(
        self, own: Keys, packing: Packing, numbering: Sequence[Term] | None, strategy: str
    ) -> tuple[Term, Term | None]:
        """That of each left row, and whether it has one."""
        found, words = all_of(own.valid, packing.covers(own.values)), packing.words(own.values)
        if not numbering:
            return words[0], found
        slot = keys.find(numbering, strategy, self.left.where(found), words)
        return slot, slot >= 0

    def _searched(self, bounds: Sequence[Inequality]) -> _Partners:
        self.table = collecting.packed(self.table, ())
        own, theirs = self._keys()
        self.left, lefts = self.left.evaluate([bound.left for bound in bounds])
        self.table, rights = self.table.evaluate([bound.right for bound in bounds])
        search, packing = Search(bounds, lefts, rights), Packing(theirs.values)
        table = self.table.where(all_of(theirs.valid, search.their_valid))
        strategy = self._strategy(packing, is_stored=False, lists_all=True)
        self.query.note("db.search", "sort", lambda: ", ".join(str(bound.condition) for bound in bounds))
        slots, numbering = _slots(table, theirs.values, strategy)
        slot, found = self._slot(own, packing, numbering, strategy)
        starts, is_found = _starts(slots), or_true(all_of(found, search.own_valid, self.left.mask))
        whole = starts.take(slot), starts.take(where(is_found, slot + 1, slot))
        order, ((first, stop), *others) = search.stretches(table, slots, self.left, whole)
        settled = [bound.condition for bound in search.settled]
        self.conditions = [one for one in self.conditions if one not in settled]
        if self.node.kind == "asof":
            return _Partners(order.take(first if bounds[0].is_above else stop - 1), first < stop)
        count, gaps = stop - first, []
        for start, end in others:
            gaps.append((count, start - stop))
            count, stop = count + (end - start), end
        self.pairs = min(self.pairs, max(self.estimates.rows(self.node), self.left.estimate))
        return _Partners(first, count, order, None, gaps)

    def _looked_up(self) -> _Partners:
        stored = self._stored_keys()
        lists_all = not self.is_unique and not (
            self.only_tests and (not stored or self.table.count is not None)
        )
        is_sorted = len(self.keys) == 1 and self.estimates.is_sorted(self.node.right, self.keys[0].right)
        is_sparse = self.table.estimate < self.table.size / 64 and self.table.size > _MOST_SPARSE_ROWS
        if not stored and (lists_all or is_sparse):
            self.table = collecting.packed(self.table, ())
        own, (theirs, their_valid) = self._keys()
        packing, table = Packing(theirs), self.table.where(their_valid)
        strategy = self._strategy(packing, is_stored=bool(stored), lists_all=lists_all)
        # A null that matches has a code of its own, wherever its row is.
        is_sorted = (
            is_sorted and self.table.evaluator.value(self.keys[0].right).valid is None
        ) or not self.keys
        if stored and strategy == "gather" and self.is_unique and stored[0].counts_rows:
            index = _Index(None, None)
        elif stored and (kept := stored[0].indexes) is not None:
            name = (*stored[1:], strategy, lists_all)
            if name in kept:
                index = kept[name]
            else:
                whole = Rows.table(self.query, {}, stored[0].rows).where(their_valid)
                index = _index(whole, theirs, strategy, lists_all=lists_all, is_sorted=is_sorted)
                if not self.query.explanation:
                    index = kept[name] = index.map(self.query.kept)
        else:
            stored, index = None, _index(table, theirs, strategy, lists_all=lists_all, is_sorted=is_sorted)
        still = table.mask if stored and table.count is None else None

        slot, found = self._slot(own, packing, index.numbering, strategy)
        if index.starts is not None:
            first = index.starts.take(slot)
            count = where(or_true(found), index.starts.take(slot + 1) - first, 0)
            return _Partners(first, count, index.rows, still)
        if (rows := index.rows) is not None:
            if still is not None and packing.slots * _PROBES_PER_FILTERED_SLOT < self.left.scanned:
                rows, still = terms.kept(where(still.take(rows), rows, -1)), None
            by_product = Term(_by_product, (rows, self.left.broadcast(slot)), INT32)
            slot = by_product if strategy == "matmul" else rows.take(slot)
            found = all_of(found, slot >= 0)
        return _Partners(slot, or_true(all_of(found, None if still is None else still.take(slot))))

    def rows(self) -> Rows:
        partners = self._searched(bounds) if (bounds := self._bounds()) else self._looked_up()
        left, kind, first, matches = self.left, self.node.kind, partners.first, partners.matches
        if matches.dtype == bool:
            if kind == "inner":
                return self._beside(left.where(matches), Selection(first)).filtered(self.conditions)
            if self.conditions:
                tested = self._beside(left.where(matches), Selection(first)).filtered(self.conditions)
                left, matches = replace(left, faults=tested.faults), tested.mask
            return (
                self._beside(left, Selection(first, present=matches))
                if self.node.gives_right
                else self._tested(left, matches)
            )
        # What the left row alone rules out needs no pairs.
        own = [one for one in self.conditions if one.refs <= plan.outputs(self.node.left)]
        guards = [left.evaluator.value(one).holds for one in own if not functions.can_fail(one)]
        matches = where(guard, matches, 0) if (guard := all_of(*guards)) is not None else matches
        partners = partners._replace(matches=matches)
        if kind == "inner":
            return self._pairs(left, partners)[0]
        has_partner, has_tests = matches > 0, self.conditions or partners.still is not None
        if has_tests:
            pairs, row = self._pairs(left.only(plan.reads(self.node)), partners)
            marked = where(pairs.mask, row, -1)
            nothing = [terms.filled(left.size, 0, np.int8)]
            left, (flags,) = pairs.fold_into(
                left, nothing, lambda state: [terms.apply(core.scatter, state[0], marked, 1, dtype=np.int8)]
            )
            has_partner = flags > 0
        if kind != "left":
            return self._tested(left, has_partner)
        pairs, row, copy = left.expanded(
            where(has_partner, matches, 1), max(self.table.bound, 1), self.pairs + left.estimate
        )
        partner, is_real = partners.row(first.take(row), row, copy), has_partner.take(row)
        if has_tests:
            tested = self._beside(pairs.where(all_of(is_real, partners.is_kept(partner))), Selection(partner))
            pairs = pairs.where(~is_real | tested.filtered(self.conditions).mask)
        return self._beside(pairs, Selection(partner, present=is_real))

    def _beside(self, rows: Rows, partners: Selection) -> Rows:
        return replace(rows, entries={**rows.entries, **selected(self.table.entries, partners)})

    def _tested(self, rows: Rows, has_partner: Term) -> Rows:
        if self.node.mark is not None:
            return rows.beside({self.node.mark: Column.of_flags(has_partner)})
        return rows.where(has_partner if self.node.kind == "semi" else ~has_partner)

    def _pairs(self, left: Rows, partners: _Partners) -> tuple[Rows, Term]:
        """The pairs that meet the conditions, and the left row of each."""
        first, matches, still = partners.first, partners.matches, partners.still
        # These travel as columns, so that they follow the rows through a compaction.
        names = [Ref(name, BOOLEAN) for name in ("first", "matches", "row")]
        carried = [
            Column(BOOLEAN, Integers((term,), 0, 1)) for term in (first, matches, positions(left.size))
        ]
        left = left.beside(dict(zip(names, carried, strict=True)))
        left = left.where(matches > 0, min(left.estimate, self.pairs)).ready_for(_EXPANSION)
        listed = self.pairs * (1 if still is None else self.table.bound / max(self.table.estimate, 1))
        pairs, _, copy = left.expanded(
            left.evaluator.value(names[1]).data.term, max(self.table.bound, 1), listed
        )
        first, row = (pairs.evaluator.value(name).data.term for name in names[::2])
        partner = partners.row(first, row, copy)
        pairs = self._beside(pairs.where(partners.is_kept(partner)), Selection(partner))
        return pairs.filtered(self.conditions), row
