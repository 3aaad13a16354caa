"""The rows at some point of a pipeline: columns, a mask, and the loops that yield them a block at a time.

A filter only changes the mask, and a join only notes which rows it chose. A column is read when an expression
needs it, straight from its table, however many steps lie between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.terms import INT32, INT64, Term, all_of, parameter, positions
from tpuapps.db.functions import Evaluator
from tpuapps.db.kernels import expansion
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.physical import ranges
from tpuapps.db.physical.programs import Fold, Loop, variable
from tpuapps.db.physical.query import Query
from tpuapps.runtime import Work, spans

# No loop would live to make more rows.
_MOST_ROWS = 1 << 43
_FEWEST_COMPACTED = 2048
_SCANNED_PER_ROW = 24
# Ctrl-C is noticed between the shares of a long loop.
_ROWS_PER_SHARE = 1 << 26
_MOST_SHARES = 64
_FEWEST_SHARED_ROWS = 1 << 18

Step = Callable[[list[Term]], Sequence[Term]]


def _last(values: Array) -> Array:
    return values[-1]


@dataclass(frozen=True, eq=False)
class Selection:
    """Some `rows`, or with a `size` that many from the row `rows` on. Those not `present` are null."""

    rows: Term
    size: int | None = None
    present: Term | None = None
    _columns: dict[Column, Column] = field(default_factory=dict)

    def of(self, values: Term) -> Term:
        return values.take(self.rows) if self.size is None else values.window(self.rows, self.size)

    def column(self, column: Column) -> Column:
        if column not in self._columns:
            self._columns[column] = column.map(self.of).only_where(self.present)
        return self._columns[column]

    def then(self, later: Selection) -> Selection:
        if self.size is not None:
            return Selection(self.rows + later.rows, later.size, later.present)
        present = None if self.present is None else later.of(self.present)
        return Selection(later.of(self.rows), None, all_of(present, later.present))


Entries = Mapping[Any, tuple[Column, Selection | None]]  # by expression


def selected(entries: Entries, selection: Selection) -> Entries:
    composed: dict[Selection | None, Selection] = {None: selection}
    for _, earlier in entries.values():
        if earlier is not None and earlier not in composed:
            composed[earlier] = earlier.then(selection)
    return {name: (column, composed[earlier]) for name, (column, earlier) in entries.items()}


def _stored(entries: Entries, expression: Expression) -> Column | None:
    if expression not in entries:
        return None
    column, selection = entries[expression]
    return column if selection is None else selection.column(column)


@dataclass(frozen=True, eq=False)
class Rows:
    """Each trip of the `loops` has `size` rows, and those in the `mask` count. A *table* has no loops.

    A table whose rows are its first ones has their `count`. Over all trips there are at most `bound` rows,
    and about `estimate` among about `places`. `faults` are those that the loops must still gather.
    """

    query: Query
    entries: Entries
    size: int
    mask: Term
    bound: int
    estimate: float
    places: float
    count: Term | int | None = None
    loops: tuple[Loop, ...] = ()
    faults: tuple[tuple[int, Fault], ...] = ()
    total: Term | None = None  # the rows of all trips of the innermost loop, while no filter has dropped any
    blocked: tuple[Rows, Term, Entries] | None = None  # a table, and what `in_blocks` made of it

    @staticmethod
    def table(query: Query, columns: Mapping[Any, Column], count: int) -> Rows:
        size = terms.padded_size(count)
        entries = {name: (column, None) for name, column in columns.items()}
        return Rows(query, entries, size, positions(size) < parameter(count), count, count, size, count)

    @property
    def scanned(self) -> float:
        """The work of finding these rows, as a number of rows that a later step takes as long over."""
        first = self.loops[0].rows if self.loops else self.size
        return max(self.estimate, first / _SCANNED_PER_ROW)

    @property
    def is_scan(self) -> bool:
        """Whether the rows are blocks of a table, and so cheap to go over again."""
        return len(self.loops) == 1 and all(one is None or one.size for _, one in self.entries.values())

    def in_blocks(self, *, are_short: bool = False) -> Rows:
        """A stored table as a loop, so that what is computed for a block stays in the cache."""
        assert isinstance(self.count, int)
        most = self.query.short_block_rows if are_short else self.query.block_rows
        block = min(most, self.size & -self.size)
        if self.size <= self.query.block_rows:
            return self
        loop = Loop(variable(INT32, 1), ceil_divide(self.count, block), self.size)
        start = loop.trip * block
        mask = positions(block) < parameter(self.count) - start
        entries = selected(self.entries, Selection(start, block))
        return replace(
            self,
            entries=entries,
            size=block,
            mask=mask,
            count=None,
            loops=(loop,),
            blocked=(self, mask, entries),
        )

    def unblocked(self) -> Rows:
        """The table behind `in_blocks`, if nothing has been done to its blocks, and else the same rows."""
        if self.blocked is None or self.faults:
            return self
        table, mask, entries = self.blocked
        is_untouched = mask is self.mask and all(
            entries.get(name) is one for name, one in self.entries.items()
        )
        return table.only(self.entries) if is_untouched else self

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        # It must not refer to these rows: a cycle would keep their arrays until Python collects garbage.
        stored = functools.partial(_stored, self.entries)
        return Evaluator(stored, None if self.query.target.has_native_64_bit else ranges.guarded)

    def evaluate(self, expressions: Sequence[Expression]) -> tuple[Rows, list[Column]]:
        """Their values, and the same rows, which now also watch for their faults."""
        columns = [self.evaluator.value(expression) for expression in expressions]
        faults = [fault for column in columns for fault in column.faults]
        if not faults:
            return self, columns
        return self.failing(faults), [replace(column, faults=()) for column in columns]

    def failing(self, faults: Sequence[Fault]) -> Rows:
        flags: dict[tuple[str, type[BaseException]], Term] = {}
        for fault in dict.fromkeys(faults):
            kind = fault.message, fault.error
            flags[kind] = flags[kind] | fault.rows if kind in flags else fault.rows
        return self.watching(
            [Fault(terms.apply(core.any, rows & self.mask), *kind) for kind, rows in flags.items()]
        )

    def watching(self, faults: Sequence[Fault]) -> Rows:
        """With faults that have one flag for each trip."""
        if self.loops:
            return replace(self, faults=(*self.faults, *((len(self.loops), fault) for fault in faults)))
        for fault in faults:
            self.query.watch(fault)
        return self

    def beside(self, columns: Mapping[Any, Column]) -> Rows:
        return replace(self, entries={**self.entries, **{name: (one, None) for name, one in columns.items()}})

    def only(self, names: Collection[Expression]) -> Rows:
        return replace(self, entries={name: entry for name, entry in self.entries.items() if name in names})

    def where(self, condition: Term | None, estimate: float | None = None) -> Rows:
        rows = self if estimate is None else replace(self, estimate=estimate)
        if condition is None or condition is terms.TRUE:
            return rows
        return replace(rows, mask=self.mask & condition, count=None, total=None)

    def filtered(self, predicates: Sequence[Expression]) -> Rows:
        rows = self
        for predicate in predicates:
            condition = self.evaluator.value(predicate)
            rows = (rows.failing(condition.faults) if condition.faults else rows).where(condition.holds)
        return rows

    def first(self, selection: Selection, size: int, count: Term | int) -> Rows:
        """A table of the first `count` selected rows."""
        known = count if isinstance(count, int) else min(self.bound, size)
        mask = positions(size) < (parameter(count) if isinstance(count, int) else count)
        estimate = count if isinstance(count, int) else min(self.estimate, known)
        return Rows(self.query, selected(self.entries, selection), size, mask, known, estimate, size, count)

    def _inner(self, total: Term, size: int, select: Callable[[Term], Term]) -> Rows:
        """One more loop, over `total` rows. `select(start)` gives the present rows behind `size` of them."""
        loop = Loop(
            variable(INT32, len(self.loops) + 1), ((total + (size - 1)) // size).astype(INT32), self.size
        )
        start = loop.trip.astype(total.dtype) * size
        return replace(
            self,
            entries=selected(self.entries, Selection(select(start))),
            size=size,
            mask=positions(size) < total - start,
            places=self.estimate + size * self.places / self.size / 2,
            count=None,
            loops=(*self.loops, loop),
            total=total,
        )

    def packed_flags(self) -> tuple[list[Term], Term]:
        """What `expansion.flagged_rows` needs of the mask, and the number of rows in it."""
        packed = terms.several(expansion.pack_flags, (self.mask,), [INT32] * 3, self.size)
        return packed, terms.apply(_last, packed[2])

    def compacted(self) -> Rows:
        """The rows of the mask alone, in a loop that makes as many trips as they fill."""
        packed, total = self.packed_flags()
        shrink = 16 if self.estimate < self.places / 8 else 4
        size = max(1 << (self.size // shrink).bit_length() - 1, min(self.size, _FEWEST_COMPACTED // 4))
        return self._inner(
            total, size, lambda start: Term(expansion.flagged_rows, (*packed, start), INT32, (size,))
        )

    def ready_for(self, work: Work) -> Rows:
        """Compacted, if that pays before `work` is done for each row."""
        if self.size < _FEWEST_COMPACTED or self.estimate > self.places / 2:
            return self
        seconds = self.query.target.seconds
        listing = Work(scanned=1, gathered=2 + min(len(self.entries), 3), elementwise=100)
        cost = self.places * seconds(
            Work(elementwise=8) + Work(scanned=1, scattered=2) * (1 / expansion.WORD_BITS)
        )
        saved = (self.places - self.estimate) * seconds(work) - self.estimate * seconds(listing)
        return self.compacted() if saved > cost else self

    def expanded(self, counts: Term, most: int, estimate: float) -> tuple[Rows, Term, Term]:
        """Each row as many times as its count, which is at most `most`. Gives too each one's row and copy."""
        counts = terms.where(self.mask, counts, 0)
        wide = counts.astype(INT64 if self.size * most >= 2**30 else INT32)
        ends = terms.apply(core.accumulate, wide, options=("add",))
        size = min(terms.padded_size(int(estimate)), self.query.block_rows) if not self.loops else self.size
        size = max(size, self.size, _FEWEST_COMPACTED if estimate > 4 * self.places else 0)
        found: list[Term] = []

        def select(start: Term) -> Term:
            found.extend(terms.several(expansion.expand, (counts, ends, start), [INT32] * 2, size))
            return found[0]

        pairs = replace(self, bound=min(self.bound * most, _MOST_ROWS), estimate=estimate)
        return pairs._inner(terms.apply(_last, ends), size, select), found[0], found[1]

    def _fold(
        self, level: int, initial: Sequence[Term], step: Step, most: Term | None
    ) -> tuple[Fold, list[Fault]]:
        """The loop inside `level` others. Its state ends with a flag for each of the faults that it gives."""
        faults = [(at, fault) for at, fault in self.faults if at > level]
        state = [*initial, *[terms.FALSE] * len(faults)]
        body = functools.partial(self._body, level + 1, faults, step, most)
        return Fold(self.loops[level], state, body), [one for _, one in faults]

    def _body(
        self,
        depth: int,
        faults: Sequence[tuple[int, Fault]],
        step: Step,
        most: Term | None,
        state: list[Term],
    ) -> Sequence[Term]:
        values, flags = state[: len(state) - len(faults)], state[len(state) - len(faults) :]
        flags = [
            flag | one.rows if at == depth else flag for flag, (at, one) in zip(flags, faults, strict=True)
        ]
        if depth == len(self.loops):
            return [*step(values), *flags]
        body = functools.partial(self._body, depth + 1, faults, step, most)
        return Fold(self.loops[depth], [*values, *flags], body).over(0, self.loops[depth].trips, most)

    def fold_into(self, outer: Rows, initial: Sequence[Term], step: Step) -> tuple[Rows, list[Term]]:
        """Run the loops that these rows have beyond those of `outer`. Gives `outer` and the last state."""
        fold, faults = self._fold(len(outer.loops), initial, step, None)
        state = fold.over(0, self.loops[len(outer.loops)].trips, None)
        flags = state[len(initial) :]
        return outer.watching(
            [one._replace(rows=flag) for one, flag in zip(faults, flags, strict=True)]
        ), state[: len(initial)]

    def shares(self, state_rows: int = 0) -> int:
        """Into how many runs to cut the outermost loop, if each has a state of so many rows."""
        if not self.loops or not isinstance(trips := self.loops[0].trips, int):
            return 1
        work = max(self.places, self.estimate)
        long_work = min(ceil_divide(int(work), _ROWS_PER_SHARE), _MOST_SHARES)
        is_worthwhile = self.loops[0].rows >= max(_FEWEST_SHARED_ROWS, 2 * state_rows)
        return min(trips, long_work * (self.query.threads if is_worthwhile else 1))

    def fold(
        self, initial: Sequence[Term], step: Step, shares: int = 1, most: int | None = None
    ) -> list[list[Term]]:
        """The last state of each share of all the loops. They stop once its first array passes `most`."""
        if not self.loops:
            return [list(step(list(initial)))]
        limit, trips = None if most is None else parameter(most, INT64), self.loops[0].trips
        fold, faults = self._fold(0, initial, step, limit)
        if isinstance(trips, int):
            states = [
                fold.over(run.start, run.stop, limit) for run in spans(trips, ceil_divide(trips, shares))
            ]
        else:
            states = [fold.over(0, trips, limit)]
        if len(states) > 1:
            self.query.compute(fold.reads)
            self.query.compute(*states)
        for state in states:
            for fault, flag in zip(faults, state[len(initial) :], strict=True):
                self.query.watch(fault._replace(rows=flag))
        return [state[: len(initial)] for state in states]

    def broadcast(self, values: Term) -> Term:
        return terms.filled(self.size, values, values.dtype)


def total_of(values: Term, dtype: np.dtype = INT32) -> Term:
    return Term(core.sum, (values,), dtype, (None, dtype))
