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
from tpuapps.db.pandas import keys, orders, parts, plans
from tpuapps.runtime import MemoryLimitError, format_bytes, host_memory, spans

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
    find = _pairs_by_product if strategy == "matmul" and len(left[0]) and len(right[0]) else _pairs
    left_rows, right_rows = find(left, right, how != "inner", strategy)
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


def most_right_rows(left: Keys, right: Keys) -> int:
    return plans.most_rows(len(left[0]) + len(right[0]), len(right) + 1)


def _pairs(left: Keys, right: Keys, keeps_left: bool, strategy: str) -> RowPairs:
    if len(right[0]) > (most := most_right_rows(left, right)):
        return _pairs_in_parts(left, right, keeps_left, most, strategy)
    return _pairs_at_once(left, right, keeps_left, strategy)


def _pairs_at_once(left: Keys, right: Keys, keeps_left: bool, strategy: str) -> RowPairs:
    """The device holds the right side, and the engine streams the left."""
    table, (right_row, *theirs) = plans.scan(plans.row_numbers(len(right[0])), *right)
    table = replace(table, source=table.source.load(list(table.source.types)))
    is_lookup = Estimates(table).is_unique(table, theirs)
    probes, own = plans.scan(*left, *([] if is_lookup else [plans.row_numbers(len(left[0]))]))
    on = [plan.JoinKey(cast(x, BIGINT), cast(y, BIGINT)) for x, y in zip(own, theirs, strict=False)]
    node = plan.Join(
        probes, table, "left" if keeps_left or is_lookup else "inner", tuple(on), is_ordered=True
    )
    if not is_lookup:
        left_rows, right_rows = (x.as_rows() for x in plans.run(node, [own[-1], right_row], strategy))
        return left_rows, right_rows
    (partners,) = plans.run(node, [right_row], strategy)
    if keeps_left or partners.valid is None:
        return None, partners.as_rows()
    return _matched(partners.values, partners.valid)


def _pairs_in_parts(left: Keys, right: Keys, keeps_left: bool, most: int, strategy: str) -> RowPairs:
    count, found = len(left[0]), [np.zeros((2, 0), np.intp)]
    for rows in parts.by_key([np.concatenate(pair) for pair in zip(left, right, strict=True)], most):
        own, theirs = rows[rows < count], rows[rows >= count] - count
        for some in spans(len(theirs) if len(own) else 0, most):
            one, other = _pairs_at_once(
                [x[own] for x in left], [x[theirs[some]] for x in right], False, strategy
            )
            found.append(np.stack([own if one is None else own[one], theirs[some][other]]))
    pairs = np.concatenate(found, axis=1)
    if keeps_left:
        alone = np.flatnonzero(np.bincount(pairs[0], minlength=count) == 0)
        pairs = np.append(pairs, [alone, np.full(len(alone), -1)], axis=1)
    order = np.argsort(pairs[0], kind="stable")
    return pairs[0][order], pairs[1][order]


def _pairs_by_product(left: Keys, right: Keys, keeps_left: bool, strategy: str) -> RowPairs:
    """One-hot products find each left key among the distinct right ones, a range of codes at a time."""
    own, theirs = _shared_codes(left, right)
    distinct, firsts, places = np.unique(theirs, return_index=True, return_inverse=True)
    found, width = np.full(len(own), -1), min(plans.PRODUCT_CODES, most_right_rows([own], [theirs]))
    for rows in parts.by_number(own // width):
        start, stop = np.searchsorted(distinct, (own[rows[0]] // width + np.arange(2)) * width)
        partners = _pairs_at_once([own[rows]], [distinct[start:stop]], True, strategy)[1]
        found[rows] = np.where(partners < 0, -1, partners + start)
    if len(distinct) < len(theirs):
        return _pairs([found], [places], keeps_left, "gather")
    partners = np.append(firsts, -1)[found]
    return (None, partners) if keeps_left else _matched(partners, found >= 0)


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


def _shared_codes(left: Keys, right: Keys) -> list[np.ndarray]:
    """One number for each row of either side. They leave no gaps."""
    codes = np.zeros(len(left[0]) + len(right[0]), np.int64)
    for pair in zip(left, right, strict=True):
        own, found = pd.factorize(np.concatenate(pair))
        codes, _ = pd.factorize(codes * len(found) + own)
    return np.split(codes, [len(left[0])])


def join_size(left: Keys, right: Keys) -> int:
    """The number of rows of the inner join, counted on the host."""
    own, theirs = _shared_codes(left, right)
    return int(np.bincount(theirs, minlength=own.max(initial=0) + 1)[own].sum())


def refuse_if_too_large(rows: int, row_bytes: int) -> None:
    """Raise a MemoryError that gives the row count, if a join's result cannot fit in the host's memory."""
    if rows * row_bytes > host_memory():
        raise MemoryLimitError(
            f"the join has {rows:,} rows, which need {format_bytes(rows * row_bytes)}, and this machine has "
            f"{format_bytes(host_memory())}. Filter first, or aggregate without building the join: "
            "db.lazy(left).merge(right, ...).groupby(...).agg(...)."
        )
