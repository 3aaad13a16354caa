"""The measures of one table's groups, and the merging of partial results."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.db import keys
from tpuapps.db.query import cells
from tpuapps.db.query.arithmetic import cast_number
from tpuapps.db.query.context import Context
from tpuapps.db.query.elimination import combined_codes
from tpuapps.db.query.evaluation import Evaluator, evaluate
from tpuapps.db.query.expressions import Expression, Literal, Ref, call
from tpuapps.db.query.factoring import Factoring, Summand
from tpuapps.db.query.ordering import is_kept
from tpuapps.db.query.plan import Aggregate, Measure
from tpuapps.db.query.table import Column, Table, concatenated, decoded, unwrapped, with_nulls
from tpuapps.db.query.totals import EXTREMES, SUMS, Partial, Sums, stacked_sums, unwrapped_total
from tpuapps.db.query.values import number
from tpuapps.db.reductions import reduce

# From here on, a pass over the rows costs more than planning one.
_LONG_TABLE_ROWS = 1 << 18


@dataclass(frozen=True)
class _Groups:
    """The groups of a table's rows, among which some codes may be unused."""

    table: Table
    by_key: Mapping[Ref, keys.Groups]
    combined: keys.Groups

    @classmethod
    def of(cls, table: Table, key_columns: Mapping[Ref, Column]) -> _Groups:
        encoded = {ref: column.encode(sort=False) for ref, column in key_columns.items()}
        codes, counts = [one.codes for one in encoded.values()], [one.count for one in encoded.values()]
        return cls(table, encoded, combined_codes(codes, counts, table.size))

    def add_up(
        self, channels: cells.Channels, strategy: str, *, is_part: bool = False
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The codes in use, and each channel's sum for them."""
        count = max(self.combined.count, 1)
        sums = functools.partial(
            cells.sums, codes=self.combined.codes, count=count, strategy=strategy, is_part=is_part
        )
        if self.table.size < _LONG_TABLE_ROWS or not channels or any(one is None for one in channels):
            sizes, *totals = sums([None, *channels])
        else:
            # A sum that is not zero proves that its group exists, which often spares the pass that counts.
            totals = sums(channels)
            proofs = [total for total in totals if total.all() or not self.by_key]
            sizes = (proofs or sums([None]))[0]
        used = np.flatnonzero(sizes) if self.by_key else np.zeros(1, np.intp)
        return used, [total[used] for total in totals]

    def key_table(self, used: np.ndarray) -> Table:
        codes = self.combined.labels(used)
        pairs = zip(self.by_key.items(), codes, strict=True)
        return Table({ref: decoded(groups, np.asarray(part)) for (ref, groups), part in pairs}, len(used))


def needs_count(measure: Measure, summand: Summand, node: Aggregate) -> bool:
    """A sum needs the number of its values only where SQL could make it null."""
    return measure.function != "sum" or (node.pandas is None and bool(summand.counted or not node.keys))


def summarise(table: Table, node: Aggregate, context: Context) -> Partial:
    """Aggregate one table. Without keys there is one group, even of no rows."""
    groups = _Groups.of(
        table, dict(zip(node.keys, evaluate(table, list(node.keys.values()), context), strict=True))
    )
    measures = {}
    for ref, measure in node.measures.items():
        table, measures[ref] = _without_repeats(table, measure, groups.combined, context)
    node, is_long = replace(node, measures=measures), table.size >= _LONG_TABLE_ROWS
    used, sums = _sums(groups, node, Factoring([table], table, context, samples_nan=is_long))
    if is_long and any(one.total is not None and np.isnan(one.total).any() for one in sums.values()):
        used, sums = _sums(groups, node, Factoring([table], table, context))
    others = {
        ref: _other_measure(table, one, groups.combined, used, node.pandas is not None, context)
        for ref, one in measures.items()
        if ref not in sums
    }
    return Partial(groups.key_table(used).beside(others), sums)


def _sums(groups: _Groups, node: Aggregate, factoring: Factoring) -> tuple[np.ndarray, dict[Ref, Sums]]:
    """The codes in use, and for them the measures that are sums."""
    summands = {ref: factoring.summand(one) for ref, one in node.measures.items() if one.function in SUMS}
    counted = {
        ref: one.counted for ref, one in summands.items() if needs_count(node.measures[ref], one, node)
    }
    channels = [*counted.values()]
    channels += [channel for one in summands.values() for channel in (*one.products, *one.estimates)]
    context = factoring.context
    used, totals = groups.add_up([one.get(0) for one in channels], context.sums, is_part=context.is_part)
    remaining = iter(totals)
    counts = {ref: next(remaining) for ref in counted}
    return used, {
        ref: Sums(counts.get(ref), *(next(remaining) for _ in (*one.products, *one.estimates)))
        for ref, one in summands.items()
    }


def _only_where(expression: Expression, measure: Measure) -> Expression:
    return call("case", measure.where, expression, Literal(None)) if measure.where else expression


def _without_repeats(
    table: Table, measure: Measure, groups: keys.Groups, context: Context
) -> tuple[Table, Measure]:
    """DISTINCT becomes a filter that keeps the first row of each value in each group."""
    if not measure.distinct or measure.argument is None:
        return table, measure
    (column,) = evaluate(table, [_only_where(measure.argument, measure)], context)
    pairs = keys.encode([groups.codes, column.encode(sort=False).codes], sort=False)
    values, is_first = Ref(str(measure.argument)), Ref("is first")
    added = {values: column, is_first: Column.of(is_kept(pairs.codes, pairs.count, "first"))}
    return table.beside(added), replace(measure, argument=values, where=is_first, distinct=False)


def _other_measure(
    table: Table, measure: Measure, groups: keys.Groups, used: np.ndarray, pandas: bool, context: Context
) -> Column:
    assert measure.argument is not None
    function, evaluator = measure.function, Evaluator(table, context)
    value = evaluator.value(_only_where(measure.argument, measure))
    if function not in (*EXTREMES, "first", "idxmin", "idxmax"):
        target = "bool" if function in ("any", "all") else "float64"
        value = cast_number(number(value, function.upper()), target, lenient=False)
    (column,) = context.columns([value], table.size)
    ranking = evaluate(table, [measure.by], context)[0] if measure.by else None
    return reduce_column(
        function, column, groups, used, pandas=pandas, by=ranking, options=dict(measure.options)
    )


def reduce_column(
    function: str,
    column: Column,
    groups: keys.Groups,
    used: np.ndarray,
    *,
    pandas: bool,
    by: Column | None = None,
    options: Mapping[str, Any] | None = None,
) -> Column:
    """Reduce a column over the codes in `used`. A group without values gives null."""
    numbers, valid = _as_numbers(by or column, ordered=function != "first")
    if by is not None:
        valid = valid & _as_numbers(column, ordered=False)[1]
    picks_row = function in (*EXTREMES, "first", "idxmin", "idxmax")
    if column.size == 0:
        return column.take_where(np.zeros(len(used), bool), pandas=pandas)
    how = {"min": "idxmin", "max": "idxmax"}.get(function, function)
    reduced = reduce(
        how, None if how == "first" else numbers, groups.codes, groups.count, valid=valid, **(options or {})
    )
    found = reduced.counts[used] > 0
    if picks_row:
        return column.take(reduced.values[used][found]).take_where(found, pandas=pandas)
    return Column.of(with_nulls(reduced.values[used], ~found))


def _as_numbers(column: Column, *, ordered: bool) -> tuple[np.ndarray, np.ndarray]:
    """Numbers that order as the column does, and which rows are not null."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        values = unwrapped(column.values)
        return values, values == values
    if column.dtype.kind == "b":
        return column.values.to_numpy(bool, na_value=False), ~column.values.isna()
    codes = column.encode(sort=ordered, dropna=True).codes
    return codes, codes >= 0


def _wrapped(counts: Any) -> list[np.ndarray]:
    """Counts in 64 bits, and again in floats if their sum may not fit."""
    if counts.dtype != object and counts.sum(dtype=np.float64) < 2.0**62:
        return [counts]
    return [(counts.astype(object) % 2**64).astype(np.uint64).view(np.int64), counts.astype(np.float64)]


def merge_partials(parts: Sequence[Partial], node: Aggregate, context: Context) -> Partial:
    """Combine the aggregates of several sets of rows."""
    if len(parts) == 1:
        return parts[0]
    sizes = [part.table.size for part in parts]
    columns = {
        ref: Column.of(concatenated([part.table.columns[ref].values for part in parts]))
        for ref in parts[0].table.columns
    }
    groups = _Groups.of(Table(columns, sum(sizes)), {ref: columns[ref] for ref in node.keys})
    stacks = {ref: stacked_sums([part.sums[ref] for part in parts], sizes) for ref in parts[0].sums}
    counts = {ref: _wrapped(sums.count) for ref, sums in stacks.items()}
    arrays = {
        ref: [one for one in (sums.total, sums.estimate) if one is not None] for ref, sums in stacks.items()
    }
    used, totals = groups.add_up(
        [one for ref in stacks for one in (*counts[ref], *arrays[ref])], context.others
    )
    remaining = iter(totals)
    sums = {
        ref: Sums(
            unwrapped_total(*(next(remaining) for _ in counts[ref])), *(next(remaining) for _ in arrays[ref])
        )
        for ref in stacks
    }
    others = {
        ref: reduce_column(one.function, columns[ref], groups.combined, used, pandas=node.pandas is not None)
        for ref, one in node.measures.items()
        if ref not in sums
    }
    return Partial(groups.key_table(used).beside(others), sums)
