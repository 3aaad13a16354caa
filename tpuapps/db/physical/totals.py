"""Sums, counts and extremes for each slot of a dense key, merged a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.integers import Integers, bits_for, dtype_for
from tpuapps.db.columns.terms import INT32, INT64, Term, all_of, positions, where
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical.measures import Measure
from tpuapps.db.physical import keys
from tpuapps.db.physical.rows import Rows
from tpuapps.ops.segments import totals
from tpuapps.runtime import Work

FLOAT64 = np.dtype(np.float64)
MOST_REDUCED_SLOTS = 256
_FLOAT_BITS = 53
_MOST_LIMB_ROWS = 1 << 33
Result = Callable[[], Column]


class _Channel(NamedTuple):
    values: Term
    valid: Term | None
    how: str
    dtype: np.dtype
    fits_float: bool


class _Bundle(NamedTuple):
    """Channels that are merged as the columns of one matrix. Among several, a minimum is that of `~values`."""

    channels: list[_Channel]
    how: str
    dtype: np.dtype
    strategy: str

    @property
    def _identity(self) -> float:
        return totals.identity(self.how.split()[0], self.dtype)

    def initial(self, count: int) -> Term:
        shape = (count, len(self.channels)) if len(self.channels) > 1 else (count,)
        return Term(core.broadcast_to, (terms.constant(self._identity, self.dtype),), self.dtype, (shape,))

    def rows(self, slots: Term) -> tuple[Term, Term]:
        """The slots, and the values to merge into them."""
        if len(self.channels) == 1:
            (one,) = self.channels
            return slots if one.valid is None else where(one.valid, slots, -1), one.values
        columns = []
        for one in self.channels:
            values = ~one.values.astype(self.dtype) if one.how == "min" else one.values.astype(self.dtype)
            columns.append(values if one.valid is None else where(one.valid, values, self._identity))
        return slots, terms.apply(_side_by_side, *columns)

    def merged(self, state: Term, slots: Term, values: Term) -> Term:
        return Term(totals.merge_into, (state, slots, values), self.dtype, (self.how, self.strategy))

    def results(self, total: Term) -> dict[Hashable, Term]:
        if len(self.channels) == 1:
            return {self.channels[0][:3]: total}
        columns = [terms.apply(_column, total, options=(place,)) for place in range(len(self.channels))]
        return {
            one[:3]: ~column if one.how == "min" else column.astype(one.dtype)
            for one, column in zip(self.channels, columns, strict=True)
        }


def _side_by_side(*columns: Array) -> Array:
    """XLA's `stack` is half as fast."""
    places, matrix = core.iota(len(columns)), columns[0][..., None]
    for place, column in enumerate(columns[1:], 1):
        matrix = core.where(places == place, column[..., None], matrix)
    return matrix


def _column(matrix: Array, place: int) -> Array:
    return matrix[:, place]


class Totals:
    """Measures for each of `count` slots, in one pass over some rows. Each gives a function to call later."""

    def __init__(self, rows: Rows, slots: Term, count: int) -> None:
        self.rows, self.count = rows, count
        self.slots = where(rows.mask, slots, -1)
        self._channels: dict[Hashable, _Channel] = {}
        self._totals: dict[Hashable, Term] = {}
        self._waiting: list[Callable[[], None]] = []
        self._has_rows: Callable[[], Term] | None = None

    def channel(
        self, values: Term, valid: Term | None, how: str, dtype: np.dtype, bits: int | None = None
    ) -> Callable[[], Term]:
        """Merge the valid values. The results have at most so many `bits`, if that is known."""
        name = values, valid, how
        fits_float = dtype.kind == "f" or (bits or 8 * dtype.itemsize) <= _FLOAT_BITS
        self._channels.setdefault(name, _Channel(values, valid, how, dtype, fits_float))
        return functools.partial(self._totals.__getitem__, name)

    def counts(self, valid: Term | None) -> Result:
        bound = self.rows.bound
        total = self.channel(terms.TRUE, valid, "add", dtype_for(0, bound))
        return lambda: Column(BIGINT, Integers((total(),), 0, bound))

    def present(self) -> Callable[[], Term]:
        """Which slots have rows. A sum of positive numbers tells that without a count, and so do most extremes."""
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
        data, bound = column.data, self.rows.bound
        low, high = min(data.low, 0) * bound, max(data.high, 0) * bound
        if bits_for(low, high) <= 64:
            narrow = next(f"i{size}" for size in (1, 2, 4, 8) if bits_for(data.low, data.high) <= 8 * size)
            word = data.words[0].astype(narrow) if self.rows.query.target.has_matrix_unit else data.words[0]
            total = self.channel(word, column.valid, "add", dtype_for(low, high), bits_for(low, high))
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
        if not self.rows.query.target.has_native_64_bit or (
            self.rows.query.strategy in ("matmul", "blocked") and self.count <= keys.MOST_ONE_HOT_SLOTS
        ):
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

    def _strategy(self, how: str, dtype: np.dtype, subject: Any) -> str:
        rows, count = self.rows.places, self.count
        options = {"scatter": Work(scattered=rows)}
        if count <= MOST_REDUCED_SLOTS and how != "add bits":
            options["reduce"] = Work(elementwise=rows * count * 24)
        if count <= keys.MOST_ONE_HOT_SLOTS and (how == "add bits" or (how == "add" and dtype.kind == "i")):
            options["matmul"] = keys.one_hot_work(count, rows)
        return self.rows.query.choose("db.aggregate", subject, options)

    def after(self, step: Callable[[], None]) -> None:
        """Call it after the next pass. What it asks for takes one more."""
        self._waiting.append(step)

    def run(self, subject: Any) -> None:
        while self._waiting or len(self._totals) < len(self._channels):
            self._pass(subject)
            waiting, self._waiting = self._waiting, []
            for step in waiting:
                step()

    def _bundles(self, channels: Sequence[_Channel], subject: Any) -> list[_Bundle]:
        """A compiled scatter on a CPU merges a short row of values in little more time than one value."""
        query = self.rows.query
        is_wide = query.target.has_serial_kernels and query.device.backend != "numpy"
        is_wide = is_wide and 4 * self.count <= self.rows.places
        kinds = dict.fromkeys((one.how, one.dtype.kind) for one in channels)
        strategies = {(how, kind): self._strategy(how, np.dtype(f"{kind}8"), subject) for how, kind in kinds}
        bundles: dict[Hashable, _Bundle] = {}
        for place, one in enumerate(channels):
            strategy = strategies[one.how, one.dtype.kind]
            how, dtype = "max" if one.how == "min" else one.how, one.dtype
            name: Hashable = place
            if is_wide and strategy == "scatter" and how in ("add", "max") and (how, dtype.kind) != ("max", "f"):
                name = how, (dtype := FLOAT64 if how == "add" and one.fits_float else dtype)
            bundles.setdefault(name, _Bundle([], how, dtype, strategy)).channels.append(one)
        return [
            one if len(one.channels) > 1 else one._replace(how=one.channels[0].how, dtype=one.channels[0].dtype)
            for one in bundles.values()
        ]

    def _pass(self, subject: Any) -> None:
        channels = [one for name, one in self._channels.items() if name not in self._totals]
        bundles = self._bundles(channels, subject)

        def step(state: list[Term]) -> list[Term]:
            return [one.merged(total, *one.rows(self.slots)) for total, one in zip(state, bundles, strict=True)]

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


def unique_flags(table: Rows, key_values: Sequence[Integers], keep: str | bool, subject: Any) -> Term:
    """Flags the "first" or "last" row of each key, or with False the keys that occur once."""
    slots, count = keys.group_slots(table, key_values, subject)
    groups = Totals(table, slots, count)
    if not keep:
        return groups.now(groups.counts(None), subject).data.term.take(slots).equals(1)
    chosen = groups.chosen_rows(None, (), "min" if keep == "first" else "max", subject)
    return chosen.take(slots).equals(positions(table.size))
