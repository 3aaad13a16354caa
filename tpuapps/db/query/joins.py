"""Joins of two tables that build their rows, whole or a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db import keys
from tpuapps.db.keys import PairCodes
from tpuapps.db.merging import merge
from tpuapps.db.pairs import RowPairs, join_rows, join_size
from tpuapps.db.query import plan
from tpuapps.db.query.context import Context
from tpuapps.db.query.evaluation import evaluate, passing_rows
from tpuapps.db.query.expressions import Expression
from tpuapps.db.query.limits import CELL_BYTES, pairs_per_batch, refuse_rows
from tpuapps.db.query.table import Column, Table, as_series, unwrapped
from tpuapps.runtime.planning.plans import current_explanation

KeyPair = tuple[Expression, Expression]


def encode_keys(
    left: Table, right: Table, pairs: Sequence[KeyPair], nulls_match: bool, context: Context
) -> PairCodes:
    """Equal codes for the rows that join. Without keys, all rows do."""
    if not pairs:
        return PairCodes(np.zeros(left.size, np.int32), np.zeros(right.size, np.int32), 1)
    lefts = evaluate(left, [one for one, _ in pairs], context)
    rights = evaluate(right, [other for _, other in pairs], context)
    codes = []
    for (left_key, right_key), one, other in zip(pairs, lefts, rights, strict=True):
        (left_values, left_rows), (right_values, right_rows) = one.dictionary(), other.dictionary()
        try:
            pair = keys.encode_pair([left_values], [right_values], nulls_match=nulls_match)
        except ValueError as error:
            raise ValueError(f"join on {left_key} = {right_key}: {error}") from None
        codes.append(PairCodes(_at(pair.left, left_rows), _at(pair.right, right_rows), pair.count))
    return keys.combine_pairs(codes, sort=False)


def _at(codes: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return codes if rows is None else codes.take(rows)


def rows_per_code(codes: np.ndarray, count: int) -> np.ndarray:
    """The rows of each code, then a zero for the code -1 to read."""
    return np.bincount(codes if codes.min(initial=0) >= 0 else codes[codes >= 0], minlength=count + 1)


def pair_batches(codes: PairCodes, context: Context) -> Iterator[RowPairs]:
    """The pairs of an inner join in order, a bounded number at a time. There is at least one batch."""
    ends = np.cumsum(rows_per_code(codes.right, codes.count)[codes.left])
    # Each batch indexes the right side afresh, which should stay a small part of its work.
    size = max(pairs_per_batch(), 2 * len(codes.right))
    start = 0
    while True:
        done = int(ends[start - 1]) if start else 0
        stop = int(np.searchsorted(ends, done + size, side="right"))
        left_rows, right_rows = join_rows(
            codes.left[start:stop], codes.right, codes.count, strategy=context.pairs
        )
        yield left_rows + start, right_rows
        start = stop
        if start >= len(ends) or current_explanation() is not None:
            return


def paired(left: Table, right: Table, pairs: RowPairs) -> Table:
    return left.take(pairs[0]).beside(right.take(pairs[1]).columns)


def _row_bytes(left: Table, right: Table) -> int:
    return CELL_BYTES * (len(left.columns) + len(right.columns))


def matching_rows(
    left: Table,
    right: Table,
    codes: PairCodes,
    conditions: Sequence[Expression],
    context: Context,
    limit: int | None = None,
) -> RowPairs:
    """The pairs with equal codes that meet the conditions. Those after a `limit` may be left out."""
    row_bytes = _row_bytes(left, right)
    if not conditions and limit is None:
        return join_rows(codes.left, codes.right, codes.count, strategy=context.pairs, row_bytes=row_bytes)
    if not conditions:
        refuse_rows(
            min(limit or 0, join_size(codes.left, codes.right, codes.count)), row_bytes, "the join has"
        )
    kept: list[RowPairs] = []
    found = 0
    for pairs in pair_batches(codes, context):
        rows = passing_rows(paired(left, right, pairs), conditions, context)
        kept.append((pairs[0][rows], pairs[1][rows]))
        found += len(rows)
        refuse_rows(found, row_bytes + 4 * CELL_BYTES, "the join has at least")
        if limit is not None and found >= limit:
            break
    return np.concatenate([pairs[0] for pairs in kept]), np.concatenate([pairs[1] for pairs in kept])


def join(left: Table, right: Table, node: plan.Join, context: Context, limit: int | None = None) -> Table:
    """Any kind of join. Inner and left joins keep the order of the left rows, then of the right."""
    if node.pandas and (node.merged or node.kind in ("right", "outer")):
        return _merge(left, right, node, context)
    codes = encode_keys(left, right, node.keys, node.pandas, context)
    if node.kind in ("semi", "anti"):
        return left.take(
            np.flatnonzero(_has_partner(left, right, codes, node, context) == (node.kind == "semi"))
        )
    if node.kind == "inner":
        return paired(left, right, matching_rows(left, right, codes, node.conditions, context, limit))
    if node.kind == "left" and not node.conditions:
        options: dict[str, Any] = {"how": "left", "strategy": context.pairs}
        left_rows, right_rows = join_rows(
            codes.left, codes.right, codes.count, **options, row_bytes=_row_bytes(left, right)
        )
    else:
        left_rows, right_rows = matching_rows(left, right, codes, node.conditions, context)
        if node.kind != "right":
            left_rows, right_rows = _with_unmatched(left_rows, right_rows, left.size)
        if node.kind != "left":
            right_rows, left_rows = _with_unmatched(right_rows, left_rows, right.size)
    return _paired_or_null(left, right, left_rows, right_rows, node.pandas)


def _paired_or_null(
    left: Table, right: Table, left_rows: np.ndarray, right_rows: np.ndarray, pandas: bool
) -> Table:
    return left.take_or_null(left_rows, pandas=pandas).beside(
        right.take_or_null(right_rows, pandas=pandas).columns
    )


def _with_unmatched(own: np.ndarray, other: np.ndarray, size: int) -> RowPairs:
    matched = np.zeros(size + 1, bool)
    matched[own] = True
    alone = np.flatnonzero(~matched[:-1])
    return np.concatenate([own, alone]), np.concatenate([other, np.full(len(alone), -1)])


def _has_partner(
    left: Table, right: Table, codes: PairCodes, node: plan.Join, context: Context
) -> np.ndarray:
    if not node.conditions:
        present = np.flatnonzero(rows_per_code(codes.right, codes.count))
        return join_rows(codes.left, present, codes.count, how="left", strategy=context.pairs)[1] >= 0
    matched = np.zeros(left.size, bool)
    for pairs in pair_batches(codes, context):
        matched[pairs[0][passing_rows(paired(left, right, pairs), node.conditions, context)]] = True
    return matched


def _merge(left: Table, right: Table, node: plan.Join, context: Context) -> Table:
    """Ask `db.merge` for the row order and the key columns, where pandas' rules for them are intricate."""
    names = {
        "left": [f"left {position}" for position in range(len(node.keys))],
        "right": [
            f"{'left' if shared else 'right'} {position}" for position, shared in enumerate(node.shared)
        ],
    }
    if left.size * right.size > pairs_per_batch():
        codes = encode_keys(left, right, node.keys, True, context)
        subject = "the join has" if node.kind == "inner" else "the join has at least"
        refuse_rows(join_size(codes.left, codes.right, codes.count), _row_bytes(left, right), subject)
    frames = []
    for position, (side, table) in enumerate({"left": left, "right": right}.items()):
        columns = evaluate(table, [pair[position] for pair in node.keys], context)
        series = {name: as_series(column.values) for name, column in zip(names[side], columns, strict=True)}
        frames.append(pd.DataFrame({**series, side: np.arange(table.size)}, copy=False))
    merged = merge(
        frames[0],
        frames[1],
        node.kind,
        left_on=names["left"],
        right_on=names["right"],
        strategy=context.pairs,
    )
    left_rows, right_rows = (merged[side].fillna(-1).to_numpy(np.int64) for side in names)
    key_columns = {
        ref: Column.of(unwrapped(merged[names[side][key]])) for ref, (key, side) in node.merged.items()
    }
    return _paired_or_null(left, right, left_rows, right_rows, pandas=True).beside(key_columns)
