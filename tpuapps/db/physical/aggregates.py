"""Group-bys. With dense keys, a pipeline merges each block into a total for every possible key. Other keys,
and measures that need a second look at the rows, take the rows as a table first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.integers import Integers, bits_for, dtype_for
from tpuapps.db.columns.statistics import ROW_NUMBERS
from tpuapps.db.columns.terms import INT32, INT64, Term, all_of, or_true, positions, where
from tpuapps.db.columns.types import BIGINT, DOUBLE, HUGEINT
from tpuapps.db.logical import plan, printing
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.logical.measures import Measure
from tpuapps.db.physical import collecting, keys, ranges
from tpuapps.db.physical.keys import Packing
from tpuapps.db.physical.rows import Rows
from tpuapps.ops.segments import totals
from tpuapps.runtime import Work

FLOAT64 = np.dtype(np.float64)
_MOST_REDUCED_SLOTS = 256
_MOST_LIMB_ROWS = 1 << 33
Result = Callable[[], Column]


class Totals:
    """Measures for each of `count` slots, in one pass over some rows. Each gives a function to call later."""

    def __init__(self, rows: Rows, slots: Term, count: int) -> None:
        self.rows, self.count = rows, count
        self._slots = where(rows.mask, slots, -1)
        self._channels: dict[Hashable, tuple[Term, Term, str, np.dtype]] = {}
        self._totals: dict[Hashable, Term] = {}
        self._positive: Callable[[], Integers] | None = None

    def _channel(self, values: Term, valid: Term | None, how: str, dtype: np.dtype) -> Callable[[], Term]:
        name = values, valid, how
        if name not in self._channels:
            self._channels[name] = (
                self._slots if valid is None else where(valid, self._slots, -1),
                values,
                how,
                dtype,
            )
        return functools.partial(self._totals.__getitem__, name)

    def counts(self, valid: Term | None) -> Result:
        bound = self.rows.bound
        total = self._channel(terms.TRUE, valid, "add", dtype_for(0, bound))
        return lambda: Column(BIGINT, Integers((total(),), 0, bound))

    def present(self) -> Callable[[], Term]:
        """Which slots have rows. A sum of positive numbers tells that without a count."""
        if total := self._positive:
            return lambda: total() > 0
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
            total = self._channel(word, column.valid, "add", dtype_for(low, high))
            return lambda: Integers((total(),), low, high)
        limbs = [self._channel(limb.astype(INT32), column.valid, "add", INT64) for limb in data.limbs()]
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
            bits = self._channel(column.data.term, column.valid, "add bits", INT64)
            return lambda: Integers((bits(),), *column.type.limits)
        parts = [column.floats]
        if self.rows.bound > totals.LONGEST_PLAIN_SUM:
            parts = [terms.apply(half, parts[0]) for half in (totals.leading_half, totals.trailing_half)]
        sums = [self._channel(part, column.valid, "add", FLOAT64) for part in parts]
        return lambda: Column.of_floats(functools.reduce(Term.__add__, [total() for total in sums])).data

    def extremes(self, key: Integers, valid: Term | None, how: str) -> Callable[[], Integers]:
        best = self._channel(key.term, valid, how, key.term.dtype)
        return lambda: Integers((best(),), key.low, key.high)

    def measure(self, measure: Measure, column: Column | None, *, may_be_empty: bool = False) -> Result:
        """One that `is_mergeable`. `may_be_empty` says that slots without rows are among the results."""
        if column is None or measure.function == "count":
            return self.counts(None if column is None else column.valid)
        present = self._present(column, may_be_empty=may_be_empty)
        if measure.function == "sum":
            total = self.sums(column)
            if column.type.is_exact_number and column.valid is None and column.data.low > 0:
                self._positive = total
            return lambda: Column(measure.type, total(), present())
        column = column.recoded(is_sorted=True)
        best = self.extremes(column.key(is_sorted=True), column.valid, measure.function)
        return lambda: column.from_key(best(), present())

    def _strategy(self, how: str, dtype: np.dtype, subject: Any) -> str:
        rows, count = self.rows.places, self.count
        options = {"scatter": Work(scattered=rows)}
        if count <= _MOST_REDUCED_SLOTS and how != "add bits":
            options["reduce"] = Work(elementwise=rows * count * 24)
        if count <= keys.MOST_ONE_HOT_SLOTS and (how == "add bits" or (how == "add" and dtype.kind == "i")):
            options["matmul"] = keys.one_hot_work(count, rows)
        return self.rows.query.choose("db.aggregate", subject, options)

    def run(self, subject: Any) -> None:
        channels = {name: one for name, one in self._channels.items() if name not in self._totals}
        kinds = dict.fromkeys((how, dtype.kind) for _, _, how, dtype in channels.values())
        strategies = {(how, kind): self._strategy(how, np.dtype(f"{kind}8"), subject) for how, kind in kinds}

        def merged(state: Term, slots: Term, values: Term, how: str) -> Term:
            return Term(
                totals.merge_into,
                (state, slots, values),
                state.dtype,
                (how, strategies[how, state.dtype.kind]),
            )

        def step(state: list[Term]) -> list[Term]:
            return [
                merged(total, *channel[:3]) for total, channel in zip(state, channels.values(), strict=True)
            ]

        initial = [
            terms.filled(self.count, totals.identity(how.split()[0], dtype), dtype)
            for _, _, how, dtype in channels.values()
        ]
        first, *others = self.rows.fold(initial, step, self.rows.shares(self.count))
        for place, (name, (_, _, how, _)) in enumerate(channels.items()):
            total = first[place]
            for other in others:
                is_plain = how in totals.MERGES
                total = (
                    terms.apply(totals.MERGES[how], total, other[place])
                    if is_plain
                    else merged(total, positions(self.count), other[place], how)
                )
            self._totals[name] = total if self.rows.loops else terms.kept(total)

    def now(self, result: Callable[[], Any], subject: Any) -> Any:
        """One more pass over a table, for a result that others depend on."""
        self.run(subject)
        return result()

    def chosen_rows(self, valid: Term | None, by: Integers | None, how: str, subject: Any) -> Term:
        """Each slot's first row with the least or greatest `by`, or without that its first or last row."""
        for word in reversed(by.words) if by else ():
            word = word if word.dtype.itemsize >= 4 else word.astype(INT32)
            best = self.now(self._channel(word, valid, how, word.dtype), subject)
            valid = all_of(valid, word.equals(best.take(self._slots)))
        return self.now(self._channel(positions(self.rows.size), valid, "min" if by else how, INT32), subject)

    def on_table(self, measure: Measure, column: Column, by: Column | None, subject: Any) -> Result:
        """Any measure, if the rows are a table."""
        slot_key = Integers((self._slots,), 0, self.count - 1)
        if measure.distinct:
            firsts = unique_flags(self.rows.where(column.valid), [slot_key, column.key()], "first", subject)
            column = column.only_where(firsts)
        function = measure.function
        if function in ("count", "sum") or (function in ("min", "max") and not column.data.is_wide):
            return self.measure(measure, column, may_be_empty=self.count == 1)
        valid = all_of(column.valid, None if by is None else by.valid)
        count = self.now(self.counts(valid), subject).data.term
        if function == "quantile":
            order = keys.sorted_rows(self.rows.where(valid), [slot_key, column.key(is_sorted=True)])
            rank = (count - 1).astype(FLOAT64) * Column.constant(float(measure.share), DOUBLE).floats
            rank = terms.apply(core.ceil if measure.is_upper else core.floor, rank).astype(INT32)
            rows = order.take(keys.running(count) - count + rank)
        elif function in ("product", "squares"):
            result = (
                self._product(column, subject)
                if function == "product"
                else self._squares(column, count, subject)
            )
            return lambda: result.only_where(count > 0)
        else:
            ranking = column if function in ("min", "max") else by
            how = "min" if function in ("min", "first") else "max"
            rows = self.chosen_rows(
                valid, None if ranking is None else ranking.key(is_sorted=True), how, subject
            )
        return lambda: replace(column.map(lambda values: values.take(rows)), valid=count > 0)

    def _watched(self, column: Column) -> Column:
        """Floats that go into arithmetic, a value for each row."""
        if not self.rows.query.target.has_native_64_bit:
            self.rows.failing(ranges.in_range(column).faults)
        return column

    def _product(self, column: Column, subject: Any) -> Column:
        if not self.rows.query.target.has_native_64_bit:
            # No check of the terms or of the result shows that the products on the way were in range.
            self.rows.failing([ranges.beyond(or_true(column.valid))])
        return Column.of_floats(self.now(self._channel(column.floats, column.valid, "mul", FLOAT64), subject))

    def _squares(self, column: Column, count: Term, subject: Any) -> Column:
        def summed(values: Term) -> Term:
            return self.now(
                self.sums(self._watched(Column.of_floats(values, column.valid))), subject
            ).term.bitcast(FLOAT64)

        distances = column.floats - (summed(column.floats) / count.astype(FLOAT64)).take(self._slots)
        # The second term makes up for the rounding of the mean.
        rest = summed(distances)
        squares = summed(distances * distances) - rest * rest / count.astype(FLOAT64)
        return Column.of_floats(where(squares < 0, 0.0, squares))


def unique_flags(table: Rows, key_values: Sequence[Integers], keep: str | bool, subject: Any) -> Term:
    """Flags the "first" or "last" row of each key, or with False the keys that occur once."""
    slots, count = keys.group_slots(table, key_values, subject)
    groups = Totals(table, slots, count)
    if not keep:
        return groups.now(groups.counts(None), subject).data.term.take(slots).equals(1)
    chosen = groups.chosen_rows(None, None, "min" if keep == "first" else "max", subject)
    return chosen.take(slots).equals(positions(table.size))


def with_results(groups: Rows, columns: Mapping[Ref, Column]) -> Rows:
    """The groups with their measures. A sum that its type cannot hold is an error."""
    checked = {
        ref: column.checked(f"{ref} does not fit in {column.type}. Cast its values to DOUBLE.")
        if column.type == HUGEINT or column.type.kind in ("decimal", "interval")
        else column
        for ref, column in columns.items()
    }
    groups = groups.failing([fault for column in checked.values() for fault in column.faults])
    return groups.beside({ref: replace(column, faults=()) for ref, column in checked.items()})


def slot_rows(like: Rows, size: int, mask: Term, estimate: float) -> Rows:
    return Rows(like.query, {}, size, mask, size, min(estimate, size), size)


def aggregate(rows: Rows, node: plan.Aggregate, estimates: Estimates) -> Rows:
    def subject() -> str:
        return printing.title(node)

    arguments = list(dict.fromkeys(part for one in node.measures.values() for part in one.expressions))
    rows = rows.ready_for(Work(scattered=(1 + len(node.measures)) * bool(node.keys)))
    own_keys = [rows.evaluator.value(key) for key in node.keys.values()]
    deciding = [
        one
        for one, key in zip(own_keys, node.keys.values(), strict=True)
        if not estimates.is_implied(key, node.keys.values())
    ]
    group_keys = [keys.group_key(column) for column in deciding]
    packing = Packing(group_keys)
    has_floats = any(column.type.kind == "float" for column in own_keys)
    is_dense = len(deciding) == len(own_keys) and not has_floats and rows.query.strategy != "sort"
    is_dense = not own_keys or (
        is_dense and packing.is_dense(rows.query, rows.scanned, 16 * (1 + len(arguments)))
    )
    needs_table = any(
        not one.is_mergeable
        or (one.function in ("min", "max") and rows.evaluator.value(one.expressions[0]).data.is_wide)
        for one in node.measures.values()
    )
    if not is_dense or needs_table:
        rows = collecting.packed(
            rows, plan.reads(node).union(name for name in rows.entries if not isinstance(name, Ref))
        )
    rows, columns = rows.evaluate([*node.keys.values(), *arguments])
    values: dict[Expression | None, Column] = dict(
        zip([*node.keys.values(), *arguments], columns, strict=True)
    )
    group_keys = [
        keys.group_key(values[key])
        for key in node.keys.values()
        if not estimates.is_implied(key, node.keys.values())
    ]

    if is_dense:
        packing = Packing(group_keys)
        size = terms.padded_size(packing.slots)
        sums = Totals(
            rows, packing.words(group_keys)[0], size if size > _MOST_REDUCED_SLOTS else packing.slots
        )
    else:
        strategy = rows.query.choose("db.group", subject, keys.numbering_work(rows.size))
        leaders = keys.leaders(rows, group_keys, strategy)[0]
        sums = Totals(rows, leaders, rows.size)
    results = {
        ref: sums.on_table(one, values[one.argument], values.get(one.by), subject)
        if needs_table and one.argument is not None
        else sums.measure(one, values.get(one.argument), may_be_empty=not node.keys)
        for ref, one in node.measures.items()
    }
    if not is_dense:
        sums.run(subject)
        groups = rows.beside({ref: values[key] for ref, key in node.keys.items()}).only(node.keys)
        groups = groups.where(leaders.equals(positions(rows.size)), min(estimates.rows(node), rows.estimate))
        return with_results(groups, {ref: result() for ref, result in results.items()})

    exists = sums.present() if node.keys else lambda: terms.TRUE
    sums.run(subject)
    places = positions(size)
    fitted: Callable[[Term], Term] = (
        (lambda term: term) if sums.count == size else lambda term: term.take(places)
    )
    mask = fitted(exists()) if sums.count == size else fitted(exists()) & (places < sums.count)
    groups = replace(
        slot_rows(rows, size, mask, estimates.rows(node)), bound=min(packing.slots, max(rows.bound, 1))
    )
    named = zip(node.keys.items(), packing.keys(places), strict=True)
    key_columns = {ref: keys.from_group_key(key, values[expression]) for (ref, expression), key in named}
    if len(key_columns) == 1:
        key_columns = {ref: replace(column, statistics=ROW_NUMBERS) for ref, column in key_columns.items()}
    return with_results(
        groups.beside(key_columns), {ref: result().map(fitted) for ref, result in results.items()}
    )
