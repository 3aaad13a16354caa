"""Every measure, for each group of some rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.integers import Integers, bits_for
from tpuapps.db.columns.terms import INT32, INT64, Term, or_true, positions, where
from tpuapps.db.columns.types import BIGINT, DOUBLE
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.kernels import moments
from tpuapps.db.kernels import totals as stretches
from tpuapps.db.logical.measures import MOMENTS, Measure
from tpuapps.db.physical import collecting, keys, operands, ranges, selection
from tpuapps.db.physical.operands import FLOAT64, Operands, Reader, Values
from tpuapps.db.physical.rows import Rows, total_of
from tpuapps.db.physical.totals import Result, Totals, unique_flags
from tpuapps.runtime.report import profiling


def needs_table(measure: Measure, rows: Rows) -> bool:
    """Whether a few passes over the rows' loops will not do, or would repeat their joins too often."""
    if measure.function in ("min", "max"):
        return rows.evaluator.value(measure.expressions[0]).data.is_wide
    if measure.function in ("quantile", "deviation") and rows.is_scan:
        return measure.distinct
    return measure.distinct or measure.function not in ("count", "sum", "precise_sum", "product", *MOMENTS)


class Groups:
    """`may_be_empty` says that slots without rows are among the results. `totals` must run before those."""

    def __init__(self, totals: Totals, values: Values, subject: Any, *, may_be_empty: bool = False) -> None:
        self._totals, self._reader, self._subject = totals, Reader(values), subject
        self._may_be_empty = may_be_empty
        self._known: dict[Hashable, Any] = {}

    def _once(self, name: Hashable, make: Callable[[], Any]) -> Any:
        if name not in self._known:
            self._known[name] = make()
        return self._known[name]

    def _now(self, result: Callable[[], Any]) -> Any:
        return self._totals.now(result, self._subject)

    def _count(self, given: Operands) -> Term:
        return self._now(self._totals.counts(given.valid)).data.term

    def _watch(self, floats: Term, valid: Term | None) -> Column:
        """Floats that go into arithmetic, one for each row."""
        column, totals = Column.of_floats(floats, valid), self._totals
        if not totals.rows.query.target.has_native_64_bit:
            totals.rows = totals.rows.failing(ranges.in_range(column).faults)
        return column

    def result(self, measure: Measure) -> Result:
        given, totals = self._reader.operands(measure), self._totals
        if measure.distinct:
            rows, key = totals.rows.where(given.valid), [totals.key, *self._reader.identity(measure)]
            name = given.valid, measure.argument, measure.beside
            given = given.only_where(
                self._once(name, lambda: unique_flags(rows, key, "first", self._subject))
            )
            given = replace(given, valid=self._once((*name, "valid"), lambda: given.valid))
        function = measure.function
        if function in ("count", "sum") or (function in ("min", "max") and not given.column.data.is_wide):
            return totals.measure(measure, given.counted, may_be_empty=self._may_be_empty)
        counts, result = totals.counts(given.valid), _MEASURES[function](self, measure, given)
        return lambda: (result() if callable(result) else result).only_where(counts().data > 0)

    def chosen(self, measure: Measure, given: Operands) -> Column:
        is_extreme = measure.function in ("min", "max")
        by = [given.column.key(is_sorted=True)] if is_extreme else self._reader.order(measure)
        how = "max" if measure.function == "max" or operands.is_last(measure) else "min"
        rows = self._totals.chosen_rows(given.valid, by, how, self._subject)
        return given.column.map(lambda values: values.take(rows))

    def precise_sum(self, measure: Measure, given: Operands) -> Result:
        bits = self._totals.channel(given.column.data.term, given.valid, "add bits", INT64)
        return lambda: Column.of_floats(bits().bitcast(FLOAT64))

    def product(self, measure: Measure, given: Operands) -> Result:
        totals = self._totals
        if measure.type != DOUBLE:
            whole = totals.channel(given.column.data.term.astype(INT64), given.valid, "mul", INT64)
            return lambda: Column(BIGINT, Integers((whole(),), *BIGINT.limits))
        if not totals.rows.query.target.has_native_64_bit:
            # No check of the terms or of the result shows that the products on the way were in range.
            totals.rows = totals.rows.failing([ranges.beyond(or_true(given.valid))])
        total = totals.channel(given.column.floats, given.valid, "mul", FLOAT64)
        return lambda: Column.of_floats(total())

    def moment(self, measure: Measure, given: Operands) -> Result:
        powers, totals = MOMENTS[measure.function], self._totals
        if sum(powers) == 2 and (exact := self._exact_moment(given)):
            return exact
        counts = totals.counts(given.valid)
        sums: dict[moments.Powers, Callable[[], Term]] = {}

        def summed(factors: tuple[Column, ...], floats: Callable[[], Term]) -> Callable[[], Term]:
            total = self._once(
                (factors, given.valid), lambda: totals.sums(self._watch(floats(), given.valid))
            )
            return lambda: total().term.bitcast(FLOAT64)

        floats = dict(zip(given.columns, given.floats, strict=True))
        firsts = {column: summed(("plain", column), lambda own=own: own) for column, own in floats.items()}  # type: ignore[misc,arg-type]

        def from_means() -> None:
            count = counts().data.term.astype(FLOAT64)
            away = {one: own - (firsts[one]() / count).take(totals.slots) for one, own in floats.items()}
            for lower in moments.up_to(powers)[1:]:
                factors = tuple(one for one, n in zip(given.columns, lower, strict=True) for _ in range(n))
                sums[lower] = summed(factors, functools.partial(_product, [away[one] for one in factors]))

        def centered() -> Column:
            known = {(0,) * len(powers): counts().data.term.astype(FLOAT64)}
            count, known = next(iter(known.values())), known | {one: total() for one, total in sums.items()}
            # The sums of the first powers make up for the rounding of the means.
            errors = [-numbers.quotient(known[one], count) for one in sorted(known)[::-1] if sum(one) == 1]
            result = moments.shifted(known, errors, powers)
            return Column.of_floats(where(result < 0, 0.0, result) if powers[0] % 2 == 0 else result)

        totals.after(from_means)
        return centered

    def _exact_moment(self, given: Operands) -> Result | None:
        """In one pass, as (n Σxy − Σx Σy) / n, if the sums of exact numbers fit in a word."""
        one, other, totals = given.column, given.other or given.column, self._totals
        if not (one.type.is_exact_number and other.type.is_exact_number):
            return None
        both, bound = one.data * other.data, totals.rows.bound
        if bits_for(both.low * bound, both.high * bound) > 64:
            return None
        counts = totals.counts(given.valid)
        x, y, xy = (totals.sums(Column(BIGINT, data, given.valid)) for data in (one.data, other.data, both))

        def centered() -> Column:
            count = counts().data
            divisor = count.to_float() * 10.0 ** (one.type.scale + other.type.scale)
            return Column.of_floats((count * xy() - x() * y()).to_float() / divisor)

        return centered

    def _quantiles(self, given: Operands, share: float) -> tuple[Column, Column]:
        def selected() -> tuple[Column, Column]:
            count = self._count(given)
            ranking = self._once(given, lambda: selection.Ranking(self._totals, given.counted, self._subject))
            return ranking.values_at(*operands.quantile_ranks(count, share))

        return self._once((given, share), selected)

    def quantile(self, measure: Measure, given: Operands) -> Column:
        return self._quantiles(given, measure.share)[measure.is_upper]

    def deviation(self, measure: Measure, given: Operands) -> Column:
        def distances() -> Operands:
            if given.column.type == DOUBLE:
                self._watch(given.column.floats, given.valid)
            median = operands.midpoint(*self._quantiles(given, 0.5)).map(lambda x: x.take(self._totals.slots))
            return replace(
                given, column=operands.difference(given.column, median, measure.type, is_absolute=True)
            )

        return self.quantile(measure, self._once((given, "distances"), distances))

    def _frequencies(self, given: Operands) -> Integers:
        """For each row, how many of its group have its value."""
        rows = self._totals.rows.where(given.valid)
        values = Totals(rows, *keys.group_slots(rows, [self._totals.key, given.column.key()], self._subject))
        return values.now(values.counts(None), self._subject).data.map(lambda x: x.take(values.slots))

    def mode(self, measure: Measure, given: Operands) -> Column:
        by = [-self._frequencies(given), *self._reader.order(measure)]
        rows = self._totals.chosen_rows(given.valid, by, "min", self._subject)
        return given.column.map(lambda values: values.take(rows))

    def entropy(self, measure: Measure, given: Operands) -> Result:
        count = self._count(given).astype(FLOAT64)
        surprise = operands.log2(
            numbers.quotient(count.take(self._totals.slots), self._frequencies(given).to_float())
        )
        total = self._totals.sums(Column.of_floats(surprise, given.valid))
        return lambda: Column.of_floats(total().term.bitcast(FLOAT64) / count)

    def _side_by_side(self, measure: Measure, given: Operands) -> tuple[Rows, Column]:
        """The values that count, group after group."""
        rows = self._totals.rows.where(given.valid)
        order = keys.sorted_rows(rows, [self._totals.key, *self._reader.order(measure)])
        packed = replace(rows, mask=positions(rows.size) < total_of(rows.mask), count=None)
        return packed, given.column.map(lambda values: rows.broadcast(values.take(order)))

    def bits(self, measure: Measure, given: Operands) -> Column:
        (_, column), count = self._side_by_side(measure, given), self._count(given).astype(INT32)
        stop, how = keys.running(count), measure.function.removeprefix("bit_")
        words = [
            Term(stretches.over_frames, (x, stop - count, stop), x.dtype, (how,)) for x in column.data.words
        ]
        return operands.with_words(column, words)

    def listed(self, measure: Measure, given: Operands) -> Column:
        """The device orders the values, and the host makes a list or a text of each group's."""
        (rows, column), slots = self._side_by_side(measure, given), self._totals.count
        (lengths,) = rows.query.fetch([self._count(given)])
        _, (chunk,) = collecting.fetched(rows, [column])
        with profiling.step() as step:
            offsets = np.concatenate([[0], np.cumsum(np.broadcast_to(lengths, slots), dtype=np.int64)])
            values = pa.LargeListArray.from_arrays(offsets, chunk.to_arrow().cast(column.type.to_arrow()))
            if measure.function == "string_agg":
                values = pc.binary_join(values, pa.scalar(measure.separator, pa.large_string()))
            if step:
                step.describe("db.text", "host", f"{measure.function} of {len(chunk):,} values")
        return Column.of_codes(measure.type, positions(slots), Dictionary(values))


def _product(factors: list[Term]) -> Term:
    return functools.reduce(operator.mul, factors)


_MEASURES: dict[str, Callable[[Groups, Measure, Operands], Result | Column]] = {
    **dict.fromkeys(("min", "max", "first", "last", "first_value", "last_value"), Groups.chosen),
    **dict.fromkeys(MOMENTS, Groups.moment),
    "precise_sum": Groups.precise_sum,
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), Groups.bits),
    **dict.fromkeys(("list", "string_agg"), Groups.listed),
    **{name: getattr(Groups, name) for name in ("product", "quantile", "deviation", "mode", "entropy")},
}
FUNCTIONS = frozenset(["count", "sum", *_MEASURES])
