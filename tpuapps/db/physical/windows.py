"""Window functions: sort by partition and order, work along the sorted rows, and put the results back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for
from tpuapps.db.columns.terms import INT32, INT64, Term, or_true, parameter, positions, where
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.kernels import sorting, totals
from tpuapps.db.logical import plan
from tpuapps.db.logical.measures import Frame, WindowFunction
from tpuapps.db.physical import keys, ranges
from tpuapps.db.physical.aggregates import with_results
from tpuapps.db.physical.rows import Rows

Bounds = Sequence[Term]  # the first row, and the one after the last


def with_windows(table: Rows, node: plan.Window) -> Rows:
    table, partition = table.evaluate(node.partition)
    table, columns = table.evaluate([key.expression for key in node.order])
    groups = [keys.group_key(column) for column in partition]
    ranks = [
        keys.sort_key(column, descending=key.descending, nulls_first=key.nulls_first)
        for column, key in zip(columns, node.order, strict=True)
    ]
    order = keys.sorted_rows(table, [*groups, *ranks])
    is_new = keys.starts_run(table, [*groups, *ranks], order)
    partitions, peers = (
        tuple(terms.several(sorting.run_bounds, (flags,), [INT32] * 2))
        for flags in (keys.starts_run(table, groups, order), is_new)
    )
    rows = positions(table.size)
    places = keys.scattered(table.size, 0, order, rows)
    results = {}
    for ref, function in node.functions.items():
        if function.function in ("row_number", "rank", "dense_rank"):
            runs = keys.running(is_new.astype(INT32))
            before = {
                "row_number": rows - partitions[0],
                "rank": peers[0] - partitions[0],
                "dense_rank": runs - runs.take(partitions[0]),
            }
            result = Column(BIGINT, Integers((before[function.function] + 1,), 1, max(table.bound, 1)))
        else:
            _, (column,) = (
                table.evaluate([function.argument])
                if function.argument
                else (None, [Column.of_flags(terms.TRUE)])
            )
            if not table.query.target.has_native_64_bit and function.function == "sum":
                table.failing(ranges.in_range(column).faults)
            frame = _frame(
                function.frame, partitions, peers if function.frame.peers else (rows, rows + 1), table.size
            )
            result = _over_frames(
                function, column.map(lambda values: table.broadcast(values.take(order))), frame, table
            )
        results[ref] = result.map(lambda values: values.take(places))
    return with_results(table, results)


def _frame(frame: Frame, partitions: Bounds, current: Bounds, size: int) -> Bounds:
    def bound(offset: int | None, side: int, least: Term) -> Term:
        moved = (
            partitions[side] if offset is None else current[side] + parameter(min(max(offset, -size), size))
        )
        return terms.apply(core.clip, moved, least, partitions[1])

    start = bound(frame.start, 0, partitions[0])
    return start, bound(frame.end, 1, start)


def _over_frames(window: WindowFunction, column: Column, frame: Bounds, table: Rows) -> Column:
    (start, stop), function, valid = frame, window.function, table.broadcast(or_true(column.valid))

    def total(values: Term) -> Term:
        values = where(valid, values.astype(INT64), 0)
        upto = keys.running(values)
        return where(start < stop, upto.take(stop - 1) - (upto - values).take(start), 0)

    def merged(values: Term, how: str) -> Term:
        values = where(valid, values, totals.identity(how, values.dtype))
        return Term(totals.over_frames, (values, start, stop), values.dtype, (how,))

    if function in ("first_value", "last_value"):
        row = start if function == "first_value" else stop - 1
        return column.map(lambda values: values.take(row)).only_where(start < stop)
    count = stop - start if column.valid is None else total(terms.TRUE)
    if function == "count":
        return Column(BIGINT, Integers((count,), 0, table.bound))
    if function == "sum" and column.type.kind == "float":
        return Column.of_floats(merged(column.floats.astype(np.float64), "add"), count > 0)
    if function == "sum":
        low, high = min(column.data.low, 0) * table.bound, max(column.data.high, 0) * table.bound
        words = column.data.words if bits_for(low, high) <= 64 else column.data.limbs()
        return Column(window.type, Integers.from_limbs([total(word) for word in words], low, high), count > 0)
    column = column.recoded(is_sorted=True)
    key = column.key(is_sorted=True)
    if not key.is_wide:
        return column.from_key(replace(key, words=(merged(key.term, function),)), count > 0)
    order = keys.sorted_rows(replace(table, mask=valid), [key])
    row = order.take(merged(keys.scattered(table.size, 0, order, positions(table.size)), function))
    return replace(column.map(lambda values: values.take(row)), valid=count > 0)
