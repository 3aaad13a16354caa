"""Run a plan, and make a DataFrame of its result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.query import joins, plan, streaming
from tpuapps.db.query.aggregation import aggregate
from tpuapps.db.query.context import Context
from tpuapps.db.query.evaluation import evaluate, filtered
from tpuapps.db.query.network import Network
from tpuapps.db.query.optimizer import optimize
from tpuapps.db.query.ordering import group_codes, is_kept, sorted_table
from tpuapps.db.query.plan import Relation
from tpuapps.db.query.results import pandas_frame
from tpuapps.db.query.sql_rules import SqlRules
from tpuapps.db.query.table import Column, Table, column_values
from tpuapps.db.query.values import Value
from tpuapps.db.query.windows import window_column
from tpuapps.runtime import config, fall_back


def run(relation: Relation, strategy: str) -> list[Column]:
    """The columns of a relation, then the levels of its index."""
    context = Context(strategy, execute, _optimized_columns)
    with (
        config(backend="numpy", device="cpu", plan_for=None)
        if strategy == "host"
        else contextlib.nullcontext()
    ):
        return _optimized_columns(relation, context)


def call_python(
    function: Callable[[pd.DataFrame], Any], reason: str, frame: pd.DataFrame, *, context: Context
) -> Any:
    return fall_back("db.lazy", reason, lambda: function(frame))


def _optimized_columns(relation: Relation, context: Context) -> list[Column]:
    return _columns(optimize(relation), context)


def _columns(relation: Relation, context: Context) -> list[Column]:
    return evaluate(execute(relation.plan, context), relation.expressions, context)


def execute(node: plan.Node, context: Context, limit: int | None = None) -> Table:
    """The node's rows. With a `limit`, the rows after that many may be left out."""
    if streaming.is_streamed(node, ordered=True):
        return streaming.gathered(node, context, limit)
    match node:
        case plan.Scan():
            return Table({ref: Column(load, node.rows) for ref, load in node.columns.items()}, node.rows)
        case plan.Join():
            return _join(node, context, limit)
        case plan.Aggregate():
            return aggregate(node, context)
        case plan.Stack():
            return _stack(node, context)
        case plan.FrameCall():
            return _call_on_frames(node, context)
        case plan.Limit():
            needs_all = node.stop is None or min(node.start, node.stop) < 0
            table = execute(node.child, context, None if needs_all else node.stop)
            kept = range(table.size)[node.start : node.stop]
            return table.take(np.arange(kept.start, kept.stop))
        case plan.Number():
            table = execute(node.child, context, limit)
            return table.beside({node.ref: Column.of(pd.RangeIndex(table.size))})

    assert not isinstance(node, plan.FileScan)
    table = execute(node.child, context)
    match node:
        case plan.Filter():
            return filtered(table, node.predicates, context)
        case plan.Compute():
            columns = evaluate(table, list(node.columns.values()), context)
            return table.beside(dict(zip(node.columns, columns, strict=True)))
        case plan.Window():
            return table.beside({node.ref: window_column(table, node, context)})
        case plan.Sort():
            return sorted_table(table, node.keys, context)
    groups = group_codes(evaluate(table, node.keys, context), table.size)
    return table.take(np.flatnonzero(is_kept(groups.codes, groups.count, node.keep)))


def _join(node: plan.Join, context: Context, limit: int | None) -> Table:
    if node.pandas or node.kind != "inner":
        return joins.join(execute(node.left, context), execute(node.right, context), node, context, limit)
    # SQL promises no order, so its inner joins may run in any.
    network = Network(context)
    network.add(node, outer=False)
    network.filter()
    network.look_up()
    return network.joined(limit)


def _stack(node: plan.Stack, context: Context) -> Table:
    parts = [_columns(relation, context) for relation in node.inputs]
    sizes = [part[0].size for part in parts]
    columns = zip(node.columns, zip(*parts, strict=True), strict=True)
    return Table({ref: _stacked(pieces, sizes, context) for ref, pieces in columns}, sum(sizes))


def _stacked(columns: Sequence[Column], sizes: Sequence[int], context: Context) -> Column:
    values = [Value(column) for column in columns]
    kinds = {value.kind for value in values} - {"null"}
    if len(kinds) > 1 and kinds != {"number", "big"}:
        raise TypeError(f"a column of a UNION or VALUES mixes {' and '.join(sorted(kinds))}. Use CAST.")
    merged, positions = SqlRules(context, 0).stacked(values, sizes)
    return merged.take(np.concatenate(positions))


def _call_on_frames(node: plan.FrameCall, context: Context) -> Table:
    frames = [pandas_frame(relation, _columns(relation, context)) for relation in node.inputs]
    frame = node.function(*frames, context=context)
    if not isinstance(frame, pd.DataFrame) or frame.shape[1] + frame.index.nlevels != len(node.columns):
        raise TypeError(f"the step '{node.description}' changed the frame's shape. Call collect() before it.")
    arrays = [column_values(frame, position) for position in range(frame.shape[1])]
    arrays += [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    return Table(dict(zip(node.columns, map(Column.of, arrays), strict=True)), len(frame))
