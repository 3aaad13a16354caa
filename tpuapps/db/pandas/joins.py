"""The pairs of rows of a merge, in pandas' order, from the engine's joins of integer keys."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns import chunks
from tpuapps.db.columns.threads import by_blocks
from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.functions import call, cast
from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.pandas import keys, orders, plans
from tpuapps.runtime import MemoryLimitError, format_bytes, host_memory

Keys = Sequence[np.ndarray]
RowPairs = tuple[Any, Any]

PAIR_BYTES = 16


def match_rows(left: Keys, right: Keys, how: str, sort: bool, strategy: str) -> RowPairs:
    """The left and right row of each row of a merge. -1 stands for no row, and None for all rows in order.

    >>> pairs = match_rows([np.array([1, 0, 2])], [np.array([2, 1, 1])], "left", False, "auto")
    >>> [rows.tolist() for rows in pairs]
    [[0, 0, 1, 2], [1, 2, -1, 0]]
    """
    if how == "right":
        return match_rows(right, left, "left", sort, strategy)[::-1]
    left_rows, right_rows = _pairs(left, right, how != "inner", strategy)
    if not sort and how != "outer":
        return left_rows, right_rows
    left_rows = np.arange(len(left[0])) if left_rows is None else left_rows
    is_alone = np.full(len(right[0]) + 1, how == "outer")
    is_alone[right_rows] = False
    alone = np.flatnonzero(is_alone[:-1])
    both = [np.concatenate([one[left_rows], other[alone]]) for one, other in zip(left, right, strict=True)]
    order = orders.sorted_rows(both, strategy)
    left_rows, right_rows = np.append(left_rows, np.full(len(alone), -1)), np.append(right_rows, alone)
    return keys.taken(left_rows, order), keys.taken(right_rows, order)


def _pairs(left: Keys, right: Keys, keeps_left: bool, strategy: str) -> RowPairs:
    rows = len(left[0])
    # The engine deals out a right side that is too large by key, and then keeps no order.
    fits = len(right[0]) <= plans.most_rows(rows + len(right[0]), len(right) + 1)
    table, (right_row, *theirs) = plans.scan(plans.row_numbers(len(right[0])), *right)
    table = replace(table, source=table.source.load(list(table.source.types))) if fits else table
    is_lookup = fits and Estimates(table).is_unique(table, theirs)
    probes, own = plans.scan(*left, *([] if is_lookup else [plans.row_numbers(rows)]))
    on = [plan.JoinKey(cast(x, BIGINT), cast(y, BIGINT)) for x, y in zip(own, theirs, strict=False)]
    node = plan.Join(
        probes, table, "left" if keeps_left or is_lookup else "inner", tuple(on), is_ordered=fits
    )
    if not is_lookup:
        left_rows, right_rows = (x.as_rows() for x in plans.run(node, [own[-1], right_row], strategy))
        order = slice(None) if fits else np.lexsort([right_rows, left_rows])
        return left_rows[order], right_rows[order]
    (partners,) = plans.run(node, [right_row], strategy)
    if keeps_left or partners.valid is None:
        return None, partners.as_rows()
    return _matched(partners.values, partners.valid)


def _matched(partners: np.ndarray, valid: np.ndarray) -> RowPairs:
    counts = dict(by_blocks(lambda rows: (rows.start, int(np.count_nonzero(valid[rows]))), len(valid)))
    ends = dict(zip(counts, itertools.accumulate(counts.values()), strict=True))
    left_rows, right_rows = (chunks.empty(sum(counts.values()), np.intp) for _ in range(2))

    def fill(rows: slice) -> None:
        kept, end = np.flatnonzero(valid[rows]), ends[rows.start]
        np.add(kept, rows.start, out=left_rows[end - len(kept) : end])
        right_rows[end - len(kept) : end] = partners[rows].take(kept)

    by_blocks(fill, len(valid))
    return left_rows, right_rows


def nearest_rows(left: Keys, right: Keys, comparison: str, strategy: str) -> np.ndarray:
    """For each left row, the right row with its keys whose time is the nearest to meet `comparison`, or -1.

    The first of each side's arrays has the times. Of equal ones, "ge" and "gt" take the last.
    """
    probes, (time, *own) = plans.scan(*left)
    table, (row, their_time, *theirs) = plans.scan(plans.row_numbers(len(right[0])), *right)
    on = tuple(map(plan.JoinKey, own, theirs))
    node = plan.Join(probes, table, "asof", on, (call(comparison, time, their_time),), is_ordered=True)
    return plans.run(node, [row], strategy)[0].as_rows()


def flags_of(codes: np.ndarray, flags: np.ndarray, strategy: str) -> np.ndarray:
    """Whether each code is one of those that are flagged."""
    (table, (code,)), (members, (member,)) = plans.scan(codes), plans.scan(np.flatnonzero(flags))
    mark, on = Ref("is a member", BOOLEAN), plan.JoinKey(cast(code, BIGINT), member)
    node = plan.Join(table, members, "mark", (on,), mark=mark, is_ordered=True)
    return plans.run(node, [mark], strategy)[0].filled(False, bool)


def join_size(left: Keys, right: Keys) -> int:
    """The number of rows of the inner join, counted on the host."""
    codes = np.zeros(len(left[0]) + len(right[0]), np.int64)
    for pair in zip(left, right, strict=True):
        own, found = pd.factorize(np.concatenate(pair))
        codes, found = pd.factorize(codes * len(found) + own)
    counts = [np.bincount(side, minlength=len(found)) for side in np.split(codes, [len(left[0])])]
    return int(counts[0] @ counts[1])


def refuse_if_too_large(rows: int, row_bytes: int) -> None:
    """Raise a MemoryError that gives the row count, if a join's result cannot fit in the host's memory."""
    if rows * row_bytes > host_memory():
        raise MemoryLimitError(
            f"the join has {rows:,} rows, which need {format_bytes(rows * row_bytes)}, and this machine has "
            f"{format_bytes(host_memory())}. Filter first, or aggregate without building the join: "
            "db.lazy(left).merge(right, ...).groupby(...).agg(...)."
        )
