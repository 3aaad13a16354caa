"""Window functions: sort by partition and order, work along the sorted rows, and put the results back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tpuapps.db.query import plan, program
from tpuapps.db.query.context import Context
from tpuapps.db.query.evaluation import Evaluator, evaluate
from tpuapps.db.query.expressions import Ref, call
from tpuapps.db.query.factoring import Factoring
from tpuapps.db.query.ordering import group_codes, ordering, starts_of_runs
from tpuapps.db.query.program import apply, where
from tpuapps.db.query.table import Column, Table
from tpuapps.db.query.totals import Ranks, Sums
from tpuapps.db.reductions import cumulative


@dataclass(frozen=True)
class _Runs:
    """For each sorted row, the number of its run of equal keys and where that run starts and ends."""

    number: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, is_new: np.ndarray) -> _Runs:
        bounds = np.append(np.flatnonzero(is_new), len(is_new))
        number = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        return cls(number, bounds[number], bounds[number + 1])


def window_column(table: Table, node: plan.Window, context: Context) -> Column:
    partition = Ref("partition")
    codes = group_codes(evaluate(table, node.partition, context), table.size).codes
    order = ordering(
        table.beside({partition: Column.of(codes)}), [plan.SortKey(partition), *node.order], context
    )
    partitions = _Runs.of(starts_of_runs(codes[order.rows]))
    result = _along_sorted_rows(table.take(order.rows), node, partitions, _Runs.of(order.is_new), context)
    places = np.empty(table.size, np.intp)
    places[order.rows] = np.arange(table.size)
    return result.take(places)


def _along_sorted_rows(
    table: Table, node: plan.Window, partitions: _Runs, peers: _Runs, context: Context
) -> Column:
    rows = np.arange(table.size)
    if node.function == "row_number":
        return Column.of(rows - partitions.start + 1)
    if node.function == "rank":
        return Column.of(peers.start - partitions.start + 1)
    if node.function == "dense_rank":
        return Column.of(peers.number - peers.number[partitions.start] + 1)
    start, stop = _frame_bounds(node.frame, partitions, peers)
    if node.function in ("lag", "lead"):
        shifted, is_inside = Ref("shifted"), Ref("is inside")
        (values,) = evaluate(table, node.arguments[:1], context)
        columns = {
            shifted: values.take(np.minimum(start, table.size - 1)),
            is_inside: Column.of(start < stop),
        }
        return evaluate(
            table.beside(columns), [call("case", is_inside, shifted, node.arguments[1])], context
        )[0]
    if node.function in ("min", "max"):
        value = Evaluator(table, context).value(node.arguments[0])
        ranks = Ranks.of(context.columns([value], table.size)[0], node.function)
        return ranks.decoded(_over_frames("minimum", ranks.channel(), start, stop, context), pandas=False)

    def total(values: np.ndarray | None) -> np.ndarray:
        if values is None:
            return stop - start
        values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)
        # Differences of running totals are exact for integers, but would cancel the digits of floats.
        if table.size == 0 or (values.dtype.kind == "f" and node.frame.start is not None):
            return _over_frames("add", values, start, stop, context)
        running = np.append(
            cumulative("cumsum", values, partitions.number, int(partitions.number[-1]) + 1), 0
        )
        upto = [running[np.where(bound > partitions.start, bound - 1, -1)] for bound in (start, stop)]
        return upto[1] - upto[0]

    summand = Factoring([table], table, context).summand(plan.Measure(node.function, node.arguments[0]))
    totals = [
        total(channels[0][0]) if channels else None for channels in (summand.products, summand.estimates)
    ]
    return Column.of(Sums(total(summand.counted.get(0)), *totals).for_sql(node.function))


def _frame_bounds(frame: plan.Frame, partitions: _Runs, peers: _Runs) -> tuple[np.ndarray, np.ndarray]:
    size = len(peers.number)
    rows = np.arange(size)
    first, after = (peers.start, peers.stop) if frame.peers else (rows, rows + 1)
    start = partitions.start if frame.start is None else first + min(max(frame.start, -size), size)
    stop = partitions.stop if frame.end is None else after + min(max(frame.end, -size), size)
    start = np.clip(start, partitions.start, partitions.stop)
    return start, np.clip(stop, start, partitions.stop)


def _over_frames(
    function: str, values: np.ndarray, start: np.ndarray, stop: np.ndarray, context: Context
) -> np.ndarray:
    """Combine `values[start:stop]` for each row, from one block for each bit of its length."""
    size, lengths = len(values), stop - start
    result = np.full(size, np.inf if function == "minimum" else 0, values.dtype)
    rows, length = program.column(np.arange(size)), program.column(lengths)
    for bit in range(int(lengths.max(initial=0)).bit_length()):
        # Here `values[row]` combines the 2**bit rows from `row` on.
        is_used = apply("not_equal", apply("bitwise_and", length, 1 << bit), 0)
        place = apply("add", program.column(start), apply("bitwise_and", length, (1 << bit) - 1))
        so_far = program.column(result)
        extended = where(is_used, apply(function, so_far, program.lookup(values, place)), so_far)
        doubled = apply(
            function, program.column(values), program.lookup(values, apply("add", rows, 1 << bit))
        )
        result, values = context.compute([extended, doubled], size)
    return result
