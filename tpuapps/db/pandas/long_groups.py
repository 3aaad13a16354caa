"""Aggregates of groups that are longer than the device can hold.

The engine merges counts, sums, minima and maxima from parts of a group, and holds all its rows for any other
measure. So each of those becomes a mergeable measure of a new column, which is itself found in parts.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.functions import call
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, refs_of, substitute
from tpuapps.db.logical.measures import Measure
from tpuapps.db.pandas import orders, parts, plans
from tpuapps.db.pandas.plans import Numbers
from tpuapps.runtime import spans


def within_memory(
    node: plan.Aggregate, codes: np.ndarray, columns: Mapping[Ref, Numbers], strategy: str
) -> plan.Aggregate:
    """The same aggregate of these columns by their codes, in a form that keeps to the memory limit."""
    held = {ref: one for ref, one in node.measures.items() if not one.is_mergeable}
    most = plans.most_rows(len(codes), 1 + len(columns)) if held else len(codes)
    if len(codes) <= most or parts.longest_group(codes) <= most:
        return node
    groups = codes.astype(np.intp) + 1
    added = [_column_for(one, groups, columns, most, strategy) for one in held.values()]
    table, (code, *refs) = plans.scan(codes, *columns.values(), *added)
    renamed: dict[Ref, Expression] = dict(zip(columns, refs, strict=False))
    measures = {ref: one.mapped(lambda x: substitute(x, renamed)) for ref, one in node.measures.items()}
    for ref, new in zip(held, refs[len(columns) :], strict=True):
        function, argument = measures[ref].function, measures[ref].argument
        assert argument is not None
        if function in ("squares", "product"):
            measures[ref] = Measure("sum" if function == "squares" else "max", new)
        else:
            measures[ref] = Measure("count" if function == "count" else "max", call("case", new, argument))
    return plan.Aggregate(table, dict.fromkeys(node.keys, code), measures)


def _column_for(
    measure: Measure, groups: np.ndarray, columns: Mapping[Ref, Numbers], most: int, strategy: str
) -> Numbers | np.ndarray | Chunk:
    (source,) = refs_of(measure.expressions[-1:])
    column = columns[source].without_nan()
    with np.errstate(all="ignore"):
        if measure.function == "squares":
            return _squared_deviations(groups, column, strategy)
        if measure.function == "product":
            return _products(groups, column, most, strategy)
    flags = np.zeros(len(groups), bool)
    flags[_chosen_rows(measure, groups, column, strategy)] = True
    return flags


def _by_group(
    function: str, groups: np.ndarray, column: Numbers, strategy: str
) -> tuple[np.ndarray, Numbers, Numbers]:
    """The groups that have rows, and the measure and the count of each."""
    table, (group, given) = plans.scan(groups, column)
    key, measures = Ref("group", group.type), (Measure(function, given), Measure("count", given))
    node = plan.Aggregate(table, {key: group}, {Ref(str(one), one.type): one for one in measures})
    used, found, counts = plans.run(node, [key, *node.measures], strategy)
    return used.values, found, counts


def _squared_deviations(groups: np.ndarray, column: Numbers, strategy: str) -> Numbers:
    values, means = column.values.astype(np.float64), np.zeros(groups.max() + 1)
    for _ in range(2):  # the second round takes out the rounding error of the first mean
        used, sums, counts = _by_group("sum", groups, Numbers(values, column.valid), strategy)
        means[used] = sums.filled(np.nan, np.float64) / counts.values
        values -= means[groups]
    return Numbers(values * values, column.valid)


def _products(groups: np.ndarray, column: Numbers, most: int, strategy: str) -> Chunk:
    """That of its group in each row."""
    dtype = np.float64 if column.values.dtype.kind == "f" else np.int64
    factors, products = column.filled(1, dtype), np.ones(groups.max() + 1, dtype)
    for rows in spans(len(groups), most):
        used, found, _ = _by_group("product", groups[rows], Numbers(factors[rows]), strategy)
        products[used] *= found.values
    return replace(plans.chunk_of(products[groups]), valid=column.valid)  # a NaN here is not null


def _chosen_rows(measure: Measure, groups: np.ndarray, column: Numbers, strategy: str) -> np.ndarray:
    """The row of each group that has its result, or for a count one row for each distinct value."""
    rows = np.arange(len(groups)) if column.valid is None else np.flatnonzero(column.valid)
    if len(rows) == 0:
        return rows
    is_by_place = measure.function in ("first", "last") and measure.by is None
    keys = [groups[rows]] if is_by_place else [groups[rows], column.values[rows]]
    order = orders.sorted_rows(keys, strategy, [True, measure.function != "last"][: len(keys)])
    runs = [key[order] for key in (keys if measure.distinct else keys[:1])]
    starts = np.flatnonzero(np.append(True, np.any([key[1:] != key[:-1] for key in runs], axis=0)))
    last = np.diff(starts, append=len(order)) - 1
    if measure.function == "quantile":
        starts += (np.ceil if measure.is_upper else np.floor)(last * measure.share).astype(np.intp)
    elif is_by_place and measure.function == "last":
        starts += last
    return rows[order[starts]]
