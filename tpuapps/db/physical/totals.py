"""Sums, counts and extremes for each slot of a dense key, merged a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.integers import Integers, bits_for, dtype_for
from tpuapps.db.columns.terms import INT32, INT64, Term, all_of, positions, where
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical.measures import Measure
from tpuapps.db.physical import keys, trials
from tpuapps.db.physical.bundles import Channel, bundled, inputs_of
from tpuapps.db.physical.rows import Rows
from tpuapps.ops.segments import totals, windows
from tpuapps.runtime import Work

FLOAT64 = np.dtype(np.float64)
MOST_REDUCED_SLOTS = 256
_MOST_LIMB_ROWS = 1 << 33
Result = Callable[[], Column]


class Totals:
    """Measures for each of `count` slots, in one pass over some rows. Each gives a function to call later."""

    def __init__(self, rows: Rows, slots: Term, count: int) -> None:
        self.rows, self.count = rows, count
        self.slots = where(rows.mask, slots, -1)
        self._channels: dict[Channel, None] = {}
        self._totals: dict[Channel, Term] = {}
        self._waiting: list[Callable[[], None]] = []
        self._has_rows: Callable[[], Term] | None = None

    def channel(
        self,
        values: Term,
        valid: Term | None,
        how: str,
        dtype: np.dtype,
        bounds: tuple[int, int] | None = None,
    ) -> Callable[[], Term]:
        """Merge the valid values. `bounds` are those of sums of integers."""
        channel = Channel(values, valid, how, dtype, bounds)
        self._channels[channel] = None
        return functools.partial(self._totals.__getitem__, channel)

    def counts(self, valid: Term | None) -> Result:
        bound = self.rows.bound
        total = self.channel(terms.TRUE, valid, "add", dtype_for(0, bound), (0, bound))
        return lambda: Column(BIGINT, Integers((total(),), 0, bound))

    def present(self) -> Callable[[], Term]:
        """Which slots have rows. An extreme, or a sum of positive numbers, tells that without a count."""
        if self._has_rows:
            return self._has_rows
        counts = self.counts(None)
        return lambda: counts().data > 0

    def _present(self, column: Column, *, may_be_empty: bool) -> Callable[[], Term | None]:
        if column.valid is None and not may_be_empty:
            return lambda: None
        counts = self.counts(column.valid)
        return lambda: counts().data.term > 0

    def sums(self, column: Column) -> Callable[[], Integers]:
        """0 for a slot without values."""
        if column.type.kind == "float":
            return self._float_sums(column)
        data, bound = column.data, max(self.rows.bound, 1)
        low, high = min(data.low, 0) * bound, max(data.high, 0) * bound
        if bits_for(low, high) <= 64:
            narrow = next(f"i{size}" for size in (1, 2, 4, 8) if bits_for(data.low, data.high) <= 8 * size)
            word = data.words[0].astype(narrow) if self.rows.query.target.has_matrix_unit else data.words[0]
            total = self.channel(word, column.valid, "add", dtype_for(low, high), (low, high))
            return lambda: Integers((total(),), low, high)
        limbs = [self.channel(limb.astype(INT32), column.valid, "add", INT64) for limb in data.limbs()]
        counts, query = self.counts(None) if bound > _MOST_LIMB_ROWS else None, self.rows.query

        def joined() -> Integers:
            if counts is not None:
                too_many = terms.apply(core.any, counts().data > _MOST_LIMB_ROWS)
                query.watch(Fault(too_many, f"a sum has more than {_MOST_LIMB_ROWS:,} terms."))
            return Integers.from_limbs([limb() for limb in limbs], low, high)

        return joined

    def _float_sums(self, column: Column) -> Callable[[], Integers]:
        query = self.rows.query
        by_product = query.strategy in ("matmul", "blocked") and self.count <= keys.MOST_ONE_HOT_SLOTS
        if by_product or query.strategy == "fused" or not query.target.has_native_64_bit:
            bits = self.channel(column.data.term, column.valid, "add bits", INT64)
            return lambda: Integers((bits(),), *column.type.limits)
        parts = [column.floats]
        if self.rows.bound > totals.LONGEST_PLAIN_SUM:
            parts = [terms.apply(half, parts[0]) for half in (totals.leading_half, totals.trailing_half)]
        sums = [self.channel(part, column.valid, "add", FLOAT64) for part in parts]
        return lambda: Column.of_floats(functools.reduce(Term.__add__, [total() for total in sums])).data

    def extremes(self, key: Integers, valid: Term | None, how: str) -> Callable[[], Integers]:
        best = self.channel(key.term, valid, how, key.term.dtype)
        return lambda: Integers((best(),), key.low, key.high)

    def measure(self, measure: Measure, column: Column | None, *, may_be_empty: bool = False) -> Result:
        """One that `is_mergeable`. `may_be_empty` says that slots without rows are among the results."""
        if column is None or measure.function == "count":
            return self.counts(None if column is None else column.valid)
        present = self._present(column, may_be_empty=may_be_empty)
        if measure.function == "sum":
            total = self.sums(column)
            if column.type.is_exact_number and column.valid is None and column.data.low > 0:
                self._has_rows = lambda: total() > 0
            return lambda: Column(measure.type, total(), present())
        column = column.recoded(is_sorted=True)
        key = column.key(is_sorted=True)
        best = self.extremes(key, column.valid, measure.function)
        nothing = totals.identity(measure.function, key.term.dtype)
        if column.valid is None and not key.low <= nothing <= key.high:
            self._has_rows = lambda: ~best().term.equals(nothing)
        return lambda: column.from_key(best(), present())

    def _strategy(self, how: str, dtype: np.dtype, channels: int, subject: Any) -> str:
        rows, count, query = self.rows.places, self.count, self.rows.query
        options = {"scatter": Work(scattered=rows)}
        if count <= MOST_REDUCED_SLOTS and how != "add bits":
            options["reduce"] = Work(elementwise=rows * count * 24)
        is_exact_sum, reason = how == "add bits" or (how == "add" and dtype.kind == "i"), None
        if is_exact_sum and count <= keys.MOST_ONE_HOT_SLOTS:
            options["matmul"] = keys.one_hot_work(count, rows)
        if is_exact_sum and trials.is_offered(query, rows, count):
            size = self.rows.size
            trip = windows.ordering_work(size, count, channels) * (1 / channels)
            work = (trip + windows.adding_work(size, count, 4)) * max(rows / size, 1)
            if query.strategy == "fused" or query.target.seconds(work) < query.target.seconds(scattered=rows):
                reason = trials.refusal(query, rows, count, has_floats=how == "add bits")
                options |= {} if reason else {"fused": work}
        return query.choose(
            "db.aggregate", (lambda: f"{subject()}; not fused: {reason}") if reason else subject, options
        )

    def after(self, step: Callable[[], None]) -> None:
        """Call it after the next pass. What it asks for takes one more."""
        self._waiting.append(step)

    def run(self, subject: Any) -> None:
        while self._waiting or len(self._totals) < len(self._channels):
            self._pass(subject)
            waiting, self._waiting = self._waiting, []
            for step in waiting:
                step()

    def _pass(self, subject: Any) -> None:
        channels, query = [one for one in self._channels if one not in self._totals], self.rows.query
        kinds = dict.fromkeys((one.how, one.dtype.kind) for one in channels)
        strategies = {
            (how, kind): self._strategy(how, np.dtype(f"{kind}8"), len(channels), subject)
            for how, kind in kinds
        }
        bundles = bundled(
            {one: strategies[one.how, one.dtype.kind] for one in channels},
            shares_words=query.target.has_serial_kernels and 4 * self.count <= self.rows.places,
            is_wide=query.device.backend != "numpy",
        )

        def step(state: list[Term]) -> list[Term]:
            given = zip(state, bundles, inputs_of(bundles, self.slots, self.count), strict=True)
            return [one.merged(total, *own) for total, one, own in given]

        initial = [one.initial(self.count) for one in bundles]
        first, *others = self.rows.fold(initial, step, self.rows.shares(self.count))
        for place, bundle in enumerate(bundles):
            total = first[place]
            for other in others:
                if bundle.how in totals.MERGES:
                    total = terms.apply(totals.MERGES[bundle.how], total, other[place])
                else:
                    total = bundle.merged(total, positions(self.count), other[place])
            self._totals |= bundle.results(total if self.rows.loops else terms.kept(total))

    def now(self, result: Callable[[], Any], subject: Any) -> Any:
        """One more pass, for a result that others depend on."""
        self.run(subject)
        return result()

    def chosen_rows(self, valid: Term | None, by: Sequence[Integers], how: str, subject: Any) -> Term:
        """Of a table, each slot's first ("min") or last ("max") row in the stable order of some keys."""
        for word in keys.Packing(by).words(by) if by else ():
            best = self.now(self.channel(word, valid, how, word.dtype), subject)
            valid = all_of(valid, word.equals(best.take(self.slots)))
        return self.now(self.channel(positions(self.rows.size), valid, how, INT32), subject)

    @property
    def key(self) -> Integers:
        """Each row's slot."""
        return Integers((self.slots,), 0, self.count - 1)


class SingleRows(Totals):
    """Each row of a table is a group of its own, so there is nothing to merge."""

    def __init__(self, table: Rows) -> None:
        super().__init__(table, positions(table.size), table.size)

    def _pass(self, subject: Any) -> None:
        for one in self._channels:
            nothing = totals.identity(one.how.split()[0], one.dtype)
            counts = self.rows.mask if one.valid is None else self.rows.mask & one.valid
            self._totals.setdefault(one, where(counts, one.values.astype(one.dtype), nothing))


def unique_flags(table: Rows, key_values: Sequence[Integers], keep: str | bool, subject: Any) -> Term:
    """Flags the "first" or "last" row of each key, or with False the keys that occur once."""
    slots, count = keys.group_slots(table, key_values, subject)
    groups = Totals(table, slots, count)
    if not keep:
        return groups.now(groups.counts(None), subject).data.term.take(slots).equals(1)
    chosen = groups.chosen_rows(None, (), "min" if keep == "first" else "max", subject)
    return chosen.take(slots).equals(positions(table.size))
