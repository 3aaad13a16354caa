"""Window functions: sort by partition and order, work along the sorted rows, and put the results back.

An aggregate of whole partitions is a group-by, and needs no sort.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.terms import positions
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical import plan, printing
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.logical.measures import RANKINGS, Frame, WindowFunction
from tpuapps.db.physical import collecting, groups, keys, selection
from tpuapps.db.physical.aggregates import with_results
from tpuapps.db.physical.frames import Frames
from tpuapps.db.physical.framing import Ordered
from tpuapps.db.physical.operands import Reader
from tpuapps.db.physical.rows import Rows, Selection, total_of
from tpuapps.db.physical.totals import Totals

Functions = Mapping[Ref, WindowFunction]
_FEWEST_LIMITED_ROWS = 1 << 14


def with_windows(table: Rows, node: plan.Window) -> Rows:
    def subject() -> str:
        return printing.title(node)

    if table.size >= _FEWEST_LIMITED_ROWS and (
        limits := [one.limit for one in node.functions.values() if one.limit]
    ):
        table = _leading_rows(table, node, min(limits), subject)
    expressions = plan.expressions_of(node)
    table, columns = table.evaluate(expressions)
    reader = Reader(dict(zip(expressions, columns, strict=True)))
    whole = {ref: one for ref, one in node.functions.items() if _is_of_partition(one, node)}
    others = {ref: one for ref, one in node.functions.items() if ref not in whole}
    results = _of_partitions(table, node, whole, reader, subject) if whole else {}
    return with_results(table, results | (_of_frames(table, node, others, reader, subject) if others else {}))


def _is_of_partition(window: WindowFunction, node: plan.Window) -> bool:
    frame = window.frame
    reaches = [
        end is None or (end == 0 and frame.peers and not node.order) for end in (frame.start, frame.end)
    ]
    return all(reaches) and not frame.exclude and window.function in groups.FUNCTIONS


def _partition_keys(node: plan.Window, reader: Reader) -> list[Integers]:
    return [keys.group_key(reader.values[one]) for one in node.partition]


def _leading_rows(table: Rows, node: plan.Window, limit: int, subject: Any) -> Rows:
    """Without most of the rows that are not among the first `limit` of their partition."""
    expressions = [*node.partition, *(key.expression for key in node.order[:1])]

    def keyed(rows: Rows) -> tuple[keys.Packing, list[Integers], list[Integers]]:
        reader = Reader(dict(zip(expressions, rows.evaluate(expressions)[1], strict=True)))
        own = _partition_keys(node, reader)
        return keys.Packing(own), own, reader.sort_keys(node.order[:1])

    packing, _, _ = keyed(table)
    heaps = packing.slots << (limit - 1).bit_length()
    if not node.order or heaps > min(table.estimate / 4, table.query.memory / 32):
        return table
    rows = table.in_blocks() if isinstance(table.count, int) else table
    rows = rows.evaluate(expressions)[0]
    _, own, (first,) = keyed(rows)
    kept = selection.may_lead(rows, packing.words(own)[0], packing.slots, first, limit, subject)
    return collecting.packed(rows.where(kept, min(2 * heaps, table.estimate)), table.entries)


def _of_partitions(
    table: Rows, node: plan.Window, functions: Functions, reader: Reader, subject: Any
) -> dict[Ref, Column]:
    sums = Totals(table, *keys.group_slots(table, _partition_keys(node, reader), subject))
    measuring = groups.Groups(sums, reader.values, subject)
    results = {
        ref: measuring.result(replace(one, order=(*one.order, *node.order))) for ref, one in functions.items()
    }
    sums.run(subject)
    return {ref: Selection(sums.slots).column(result()) for ref, result in results.items()}


def _of_frames(
    table: Rows, node: plan.Window, functions: Functions, reader: Reader, subject: Any
) -> dict[Ref, Column]:
    partition, ranks, size = _partition_keys(node, reader), reader.sort_keys(node.order), table.size
    is_ordered = not partition and not ranks and table.count is not None
    order = positions(size) if is_ordered else keys.sorted_rows(table, [*partition, *ranks])
    there, back = (
        Selection(order),
        Selection(order if is_ordered else keys.scattered(size, 0, order, positions(size))),
    )
    ordered = Ordered(
        table.first(there, size, total_of(table.mask) if table.count is None else table.count),
        keys.starts_run(table, partition, order),
        keys.starts_run(table, [*partition, *ranks], order),
        node.order,
    )
    reader = Reader({one: there.column(column) for one, column in reader.values.items()})
    frames: dict[Frame, Frames] = {}
    results = {}
    for ref, one in functions.items():
        if one.function in RANKINGS and not one.order:
            results[ref] = _ranking(ordered, one.function)
            continue
        if one.frame not in frames:
            frames[one.frame] = Frames(ordered, ordered.stretches(one.frame, reader.values), reader, subject)
        results[ref] = frames[one.frame].result(one)
    return {ref: back.column(column) for ref, column in results.items()}


def _ranking(ordered: Ordered, function: str) -> Column:
    first, table = ordered.partitions[0], ordered.table
    match function:
        case "row_number":
            before = positions(table.size) - first
        case "dense_rank":
            before = ordered.groups - ordered.groups.take(first)
        case _:
            before = (ordered.peers[0] if function == "rank" else ordered.peers[1] - 1) - first
    return Column(BIGINT, Integers((before + 1,), 1, max(table.bound, 1)))
