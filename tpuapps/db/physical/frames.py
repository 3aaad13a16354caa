"""Every measure, for the frame of each row. None takes more than a few logarithms' work for a row, except
those that have to list the rows of each frame.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for
from tpuapps.db.columns.terms import BOOL, INT32, INT64, Term, all_of, or_true, parameter, positions, where
from tpuapps.db.columns.types import BIGINT, DOUBLE
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.kernels import expansion, moments, totals, wavelets
from tpuapps.db.logical.measures import MOMENTS, RANKINGS, WindowFunction
from tpuapps.db.physical import collecting, framing, keys, operands, ranges
from tpuapps.db.physical.aggregates import slot_rows
from tpuapps.db.physical.framing import Ordered, Stretch
from tpuapps.db.physical.groups import Groups
from tpuapps.db.physical.operands import FLOAT64, Operands, Reader
from tpuapps.db.physical.programs import Fold, Loop, variable
from tpuapps.db.physical.rows import Rows, Selection, total_of
from tpuapps.db.physical.totals import Totals, unique_flags

_ALWAYS_LISTED_PAIRS = 1 << 24
_MOST_PAIRS_PER_ROW = 256
_LAST_ROW = 2**31 - 1


def _added(parts: Sequence[Term]) -> Term:
    return functools.reduce(operator.add, parts)


class _Members:
    """The rows of each frame that count. `stretches` are among those rows alone, which `rows` lists."""

    def __init__(self, table: Rows, stretches: Sequence[Stretch], valid: Term | None) -> None:
        self.stretches, self._rows = list(stretches), None
        self.before, self.is_valid = positions(table.size), or_true(valid)
        if valid is not None:
            before = terms.kept(terms.apply(totals.totals_before, table.broadcast(valid.astype(INT32))))
            self.stretches = [(before.take(start), before.take(stop)) for start, stop in stretches]
            self.before = before.take(self.before)
            self._rows = keys.scattered(table.size, 0, where(valid, self.before, -1), positions(table.size))
        self.bounds = [end for stretch in self.stretches for end in stretch]
        self.count = _added([stop - start for start, stop in self.stretches])

    def nth(self, rank: Term, frames: Term | None = None) -> Term:
        """The row that has `rank` others before it, in each row's frame or in those of some `frames`."""
        own = [[end if frames is None else end.take(frames) for end in one] for one in self.stretches]
        place = own[0][0] + rank
        for (_, stop), (start, _) in itertools.pairwise(own):
            place = where(place < stop, place, place + (start - stop))
        return place if self._rows is None else self._rows.take(place)

    def packed(self, values: Term) -> Term:
        return values if self._rows is None else values.take(self._rows)


class _Ranks(NamedTuple):
    """Each partition in some other order: its `rows`, each row's rank, and the ranks of each one's ties."""

    rows: Term
    rank: Term
    ties: Stretch


class _Stays(NamedTuple):
    """In the frames of the rows `start:stop` a value occurs so many `times`, from the row `first` on."""

    start: Term
    stop: Term
    times: Term
    first: Term


class Frames:
    """The functions of one frame."""

    def __init__(self, ordered: Ordered, stretches: Sequence[Stretch], reader: Reader, subject: Any) -> None:
        self._ordered, self._stretches, self._reader, self._subject = ordered, stretches, reader, subject
        self._table, self._first = ordered.table, ordered.partitions[0]
        self._partition = Integers((self._first,), 0, self._table.size - 1)
        self._members = functools.cache(functools.partial(_Members, self._table, stretches))
        self._known_ranks: dict[Any, _Ranks] = {}

    def result(self, window: WindowFunction) -> Column:
        given, function = self._reader.operands(window), window.function
        given = replace(given, column=given.column.map(self._table.broadcast))
        if window.distinct and window.frame.start is None and len(self._stretches) == 1:
            key = [self._partition, *self._reader.identity(window)]
            firsts = unique_flags(self._table.where(given.valid), key, "first", self._subject)
            given, window = given.only_where(firsts), replace(window, distinct=False)
        if window.distinct and function == "count" and len(self._stretches) == 1:
            return self._distinct_count(window, given)
        if function in ("mode", "entropy"):
            has_method = not window.distinct and not window.order and self._advances
        elif window.distinct:
            has_method = function in ("count", "sum", "product") and self._advances
        else:
            has_method = function in _MEASURES
        if not has_method:
            return self._from_pairs(window, given)
        result = _MEASURES[function](self, window, given)
        return result if function in ("count", *RANKINGS) else result.only_where(self._count(given) > 0)

    def _count(self, given: Operands) -> Term:
        return self._members(given.valid).count

    def _whole_numbers(self, values: Term) -> Column:
        return Column(BIGINT, Integers((values,), 0, self._table.bound + 1))

    def _watch(self, floats: Term, valid: Term | None) -> None:
        if not self._table.query.target.has_native_64_bit:
            self._table.failing(ranges.in_range(Column.of_floats(floats, valid)).faults)

    def _merged(self, window: WindowFunction, given: Operands, values: Term, how: str) -> Term:
        """Merge the values that count."""
        values = self._table.broadcast(where(or_true(given.valid), values, totals.neutral(how, values.dtype)))
        if window.distinct:
            stays = self._stays(given, self._reader.identity(window))
            return self._spread(stays, values.take(stays.first), how)
        if how == "add" and values.dtype.kind == "i":
            before = terms.kept(terms.apply(totals.totals_before, values))
            return _added([before.take(stop) - before.take(start) for start, stop in self._stretches])
        parts = [Term(totals.over_frames, (values, *one), values.dtype, (how,)) for one in self._stretches]
        return terms.kept(
            functools.reduce(lambda *both: terms.apply(totals.merged, *both, options=(how,)), parts)
        )

    def count(self, window: WindowFunction, given: Operands) -> Column:
        one = terms.constant(1, INT32)
        return self._whole_numbers(
            self._merged(window, given, one, "add") if window.distinct else self._count(given)
        )

    def sum(self, window: WindowFunction, given: Operands) -> Column:
        if window.type == DOUBLE:
            self._watch(given.floats[0], given.valid)
            return Column.of_floats(self._merged(window, given, given.floats[0], "add"))
        data, bound = given.column.data, self._table.bound
        low, high = min(data.low, 0) * bound, max(data.high, 0) * bound
        words = data.words if bits_for(low, high) <= 64 else data.limbs()
        sums = [self._merged(window, given, word.astype(INT64), "add") for word in words]
        return Column(window.type, Integers.from_limbs(sums, low, high))

    def product(self, window: WindowFunction, given: Operands) -> Column:
        if window.type != DOUBLE:
            total = self._merged(window, given, given.column.data.term.astype(INT64), "mul")
            return Column(BIGINT, Integers((total,), *BIGINT.limits))
        if not self._table.query.target.has_native_64_bit:
            self._table.failing([ranges.beyond(or_true(given.valid))])
        return Column.of_floats(self._merged(window, given, given.column.floats, "mul"))

    def bits(self, window: WindowFunction, given: Operands) -> Column:
        how = window.function.removeprefix("bit_")
        return operands.with_words(
            given.column, [self._merged(window, given, x, how) for x in given.column.data.words]
        )

    def extreme(self, window: WindowFunction, given: Operands) -> Column:
        column = given.column.recoded(is_sorted=True)
        key = column.key(is_sorted=True)
        if not key.is_wide:
            best = self._merged(window, given, key.term, window.function)
            return column.from_key(replace(key, words=(best,)), None)
        ranks = self._ranks(window.argument, [key])
        return _at(
            column, ranks.rows.take(self._first + self._merged(window, given, ranks.rank, window.function))
        )

    def moment(self, window: WindowFunction, given: Operands) -> Column:
        powers, members = MOMENTS[window.function], self._members(given.valid)
        for floats in given.floats:
            # If a frame's values differ, then so do two neighbours.
            step = floats - members.packed(floats).take(members.before - 1)
            for part in (floats, step, step * step)[: 2 + (sum(powers) > 2)]:
                self._watch(part, given.valid)
        arrays = [self._table.broadcast(one) for one in (or_true(given.valid), *given.floats)]
        bounds = [end for stretch in self._stretches for end in stretch]
        return Column.of_floats(terms.kept(Term(moments.over_frames, (*arrays, *bounds), FLOAT64, (powers,))))

    def _ranks(self, name: Any, key: Sequence[Integers]) -> _Ranks:
        if name not in self._known_ranks:
            table, key = self._table, [self._partition, *key]
            rows = keys.sorted_rows(table, key)
            places = keys.scattered(table.size, 0, rows, positions(table.size))
            ties = [end.take(places) for end in framing.runs(keys.starts_run(table, key, rows))]
            rank, low, high = (where(table.mask, one - self._first, 0) for one in (places, *ties))
            self._known_ranks[name] = _Ranks(rows, rank, (low, high))
        return self._known_ranks[name]

    def _own_ranks(self, window: WindowFunction) -> _Ranks | None:
        if not (window.order or window.by):
            return None
        return self._ranks((window.by, window.function == "last", window.order), self._reader.order(window))

    def _nth(self, given: Operands, rank: Term, ranks: _Ranks | None) -> Column:
        """The value that has `rank` others before it, in the window's order or in that of `ranks`."""
        members = self._members(given.valid)
        if ranks is None:
            return _at(given.column, members.nth(rank))
        wanted = members.packed(ranks.rank), self._table.broadcast(rank)
        found = terms.kept(Term(wavelets.nth_least, (*wanted, *members.bounds), INT32))
        return _at(given.column, ranks.rows.take(self._first + found))

    def _before(self, given: Operands, ranks: Term, bound: Term) -> Term:
        """How many rows of each frame have a rank below its bound."""
        members = self._members(given.valid)
        return terms.kept(Term(wavelets.count_less, (members.packed(ranks), bound, *members.bounds), INT32))

    def chosen(self, window: WindowFunction, given: Operands) -> Column:
        count, ranks = self._count(given), self._own_ranks(window)
        if given.other is None:
            return self._nth(
                given, count - 1 if operands.is_last(window) else terms.constant(0, INT32), ranks
            )
        rank = framing.row_count(given.other, self._table.size) - 1
        return self._nth(given, rank, ranks).only_where(
            all_of((rank >= 0) & (rank < count), given.other.valid)
        )

    def lead(self, window: WindowFunction, given: Operands) -> Column:
        assert given.other is not None
        members, ranks, rows = (
            self._members(given.valid),
            self._own_ranks(window),
            positions(self._table.size),
        )
        steps = framing.row_count(given.other, self._table.size)
        if ranks is None:
            before = _added(
                [terms.apply(core.clip, members.before, *one) - one[0] for one in members.stretches]
            )
        else:
            before = self._before(given, ranks.rank, ranks.rank)
        inside = functools.reduce(
            operator.or_, [(start <= rows) & (rows < stop) for start, stop in self._stretches]
        )
        rank = before + steps - ((steps > 0) & ~(inside & members.is_valid)).astype(INT32)
        is_there = (rank >= 0) & (rank < members.count) & (members.is_valid | ~steps.equals(0))
        return self._nth(given, rank, ranks).only_where(all_of(is_there, given.other.valid))

    def ranking(self, window: WindowFunction, given: Operands) -> Column:
        ranks = self._own_ranks(window)
        assert ranks is not None
        bound = {"row_number": ranks.rank, "rank": ranks.ties[0], "last_rank": ranks.ties[1]}[window.function]
        return self._whole_numbers(
            self._before(given, ranks.rank, bound) + int(window.function != "last_rank")
        )

    def _by_value(self, window: WindowFunction, given: Operands) -> Callable[[Term], Column]:
        ranks = self._ranks(window.argument, [given.column.key(is_sorted=True)])
        return lambda rank: replace(self._nth(given, rank, ranks), valid=None)

    def quantile(self, window: WindowFunction, given: Operands) -> Column:
        return self._by_value(window, given)(
            operands.quantile_ranks(self._count(given), window.share)[window.is_upper]
        )

    def deviation(self, window: WindowFunction, given: Operands) -> Column:
        """The values nearest to the median are neighbours in ascending order. Bisection finds the first."""
        count, value = self._count(given), self._by_value(window, given)
        if given.column.type == DOUBLE:
            self._watch(given.column.floats, given.valid)
        middle = operands.quantile_ranks(count, 0.5)
        median, rank = operands.midpoint(*map(value, middle)), middle[window.is_upper]
        minus = functools.partial(operands.difference, type_=window.type)

        def closing(low: Term, high: Term) -> list[Term]:
            return [terms.apply(core.min, low - high), low, high]

        def narrow(state: list[Term]) -> list[Term]:
            _, low, high = state
            place = (low + high) >> 1
            is_far = minus(median, value(place)).key() > minus(value(place + rank + 1), median).key()
            return closing(where(is_far & (low < high), place + 1, low), where(is_far, high, place))

        first = closing(terms.filled(self._table.size, 0, INT32), where(count > 0, count - rank - 1, 0))
        fold = Fold(Loop(variable(INT32, 1), 32, self._table.size), first, narrow)
        place = fold.over(0, 32, parameter(-1))[1]
        one, other = (minus(value(end), median, is_absolute=True) for end in (place, place + rank))
        is_greater = one.key() > other.key()
        words = zip(one.data.words, other.data.words, strict=True)
        return replace(one, data=replace(one.data, words=tuple(where(is_greater, *pair) for pair in words)))

    def _distinct_count(self, window: WindowFunction, given: Operands) -> Column:
        """A row is the first of its value in a frame if the last one before it is before the frame."""
        table, key = self._table.where(given.valid), [self._partition, *self._reader.identity(window)]
        rows = keys.sorted_rows(table, key)
        earlier = where(keys.starts_run(table, key, rows), -1, rows.take(positions(table.size) - 1))
        earlier, start = keys.scattered(table.size, 0, rows, earlier), self._stretches[0][0]
        ranks = where(table.mask & (earlier >= 0), earlier - self._first + 1, 0)
        return self._whole_numbers(
            self._before(given, ranks, where(self._table.mask, start - self._first + 1, 0))
        )

    @functools.cached_property
    def _advances(self) -> bool:
        """Whether no end of a frame is before that of the frame before."""
        ends = [end for stretch in self._stretches for end in stretch]
        return not self._table.query.sizes([Term(_any_descends, ends, BOOL)], [0])[0]

    def _stays(self, given: Operands, key: Sequence[Integers]) -> _Stays:
        """As the frames advance, each row enters a stretch once and leaves it once. Between two such events
        of one value, its count stays the same.
        """
        table, size = self._table.where(given.valid), self._table.size
        rows = keys.sorted_rows(table, key)
        value = keys.running(keys.starts_run(table, key, rows).astype(INT32))
        times = [
            where(table.mask, keys.running(keys.scattered(size, 0, end, 1, "add")), 0).take(rows)
            for stretch in self._stretches
            for end in stretch[::-1]
        ]
        time, value = (terms.apply(_end_to_end, *parts) for parts in (times, [value] * len(times)))
        events = slot_rows(table, len(times) * size, terms.filled(len(times) * size, terms.TRUE, BOOL), size)
        order = keys.sorted_rows(events, [Integers((one,), 0, size) for one in (value, time)])
        return _Stays(*terms.several(_between_events, (order, time, rows), [INT32] * 4))

    def _spread(self, stays: _Stays, values: Term, how: str) -> Term:
        options = self._table.size, how
        return terms.kept(Term(totals.spread, (values, stays.start, stays.stop), values.dtype, options))

    def mode(self, window: WindowFunction, given: Operands) -> Column:
        stays = self._stays(given, [given.column.key()])
        best = self._spread(stays, (stays.times.astype(INT64) << 31) + (_LAST_ROW - stays.first), "max")
        return _at(given.column, _LAST_ROW - (best & _LAST_ROW).astype(INT32))

    def entropy(self, window: WindowFunction, given: Operands) -> Column:
        def weighted(count: Term) -> Term:
            return numbers.product(count.astype(FLOAT64), operands.log2(count))

        stays, count = self._stays(given, [given.column.key()]), self._count(given)
        bits = (weighted(count) - self._spread(stays, weighted(stays.times), "add")) / count.astype(FLOAT64)
        return Column.of_floats(where(bits < 0, 0.0, bits))

    def _from_pairs(self, window: WindowFunction, given: Operands) -> Column:
        """List the rows of every frame, and take each frame as a group."""
        table, members = self._table, self._members(given.valid)
        (count,) = table.query.sizes([total_of(members.count, INT64)], [table.estimate])
        most = max(_ALWAYS_LISTED_PAIRS, _MOST_PAIRS_PER_ROW * table.bound)
        if count > most and window.function not in ("list", "string_agg"):
            raise UnsupportedQueryError(
                f"{window} is not supported over frames of {count:,} rows in all, which it would list. "
                "Use narrower frames, or leave out DISTINCT, ORDER BY or offsets that vary."
            )
        if count > collecting.most_rows(8):
            raise collecting.too_large(count, 8, is_all=True)
        pairs = Rows.table(table.query, {}, count)
        counts = members.count, keys.running(members.count), terms.constant(0, INT32)
        frames, rank = terms.several(expansion.expand, counts, [INT32] * 2, pairs.size)
        chosen = Selection(members.nth(rank, frames))
        values = {one: chosen.column(self._reader.values[one]) for one in window.expressions}
        sums = Totals(pairs, frames, table.size)
        return sums.now(Groups(sums, values, self._subject, may_be_empty=True).result(window), self._subject)


def _at(column: Column, rows: Term) -> Column:
    return column.map(lambda values: values.take(rows))


def _any_descends(*arrays: Array) -> Array:
    return functools.reduce(core.logical_or, [core.any(one[1:] < one[:-1]) for one in arrays])


def _end_to_end(*arrays: Array) -> Array:
    return core.concat(arrays)


def _between_events(order: Array, times: Array, rows: Array) -> tuple[Array, ...]:
    """The fields of `_Stays`. The events are the `rows` entering and leaving each stretch in turn."""
    kinds, start = order // len(rows), core.gather(times, order)
    passed = [
        core.accumulate((kinds == kind).astype(INT32), "add") for kind in range(len(order) // len(rows))
    ]
    count = first = core.zeros(order.shape, INT32)
    for entered, left in list(zip(passed[::2], passed[1::2], strict=True))[::-1]:
        count, first = count + entered - left, core.where(entered > left, core.gather(rows, left), first)
    return start, core.where(count > 0, core.concat([start[1:], start[-1:]]), start), count, first


_MEASURES: dict[str, Callable[[Frames, WindowFunction, Operands], Column]] = {
    **dict.fromkeys(("min", "max"), Frames.extreme),
    **dict.fromkeys(("first", "last", "first_value", "last_value", "nth_value"), Frames.chosen),
    **dict.fromkeys(MOMENTS, Frames.moment),
    "precise_sum": Frames.sum,
    **dict.fromkeys(RANKINGS, Frames.ranking),
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), Frames.bits),
    **{
        name: getattr(Frames, name)
        for name in ("count", "sum", "product", "lead", "quantile", "deviation", "mode", "entropy")
    },
}
