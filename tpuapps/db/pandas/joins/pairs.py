"""The pairs of rows with equal codes: the heart of a join."""

from __future__ import annotations

import numpy as np
from pandas._libs import join as pandas_join

from tpuapps.db.pandas.joins.blocks import Join, RowPairs
from tpuapps.db.pandas.joins.lookups import Gather, Sort
from tpuapps.db.pandas.joins.products import Matmul
from tpuapps.db.pandas.routing import host_cost
from tpuapps.runtime import (
    HostStrategy,
    MemoryLimitError,
    Operation,
    Target,
    format_bytes,
    host_memory,
)

__all__ = ["JOIN", "PAIR_BYTES", "Join", "RowPairs", "join_rows", "join_size", "refuse_if_too_large"]

PAIR_BYTES = 16

JOIN: Operation[Join, RowPairs] = Operation(
    "db.join", example=lambda: Join(np.arange(50) % 9 - 1, np.arange(20) * 3 % 7, 8, keeps_left=True)
)
JOIN.register(Gather)
JOIN.register(Sort)
JOIN.register(Matmul)


@JOIN.register
class Host(HostStrategy[Join, RowPairs]):
    """pandas' counting-sort join."""

    def cost(self, problem: Join, target: Target) -> float:
        return host_cost(2e-8 * (len(problem.left) + len(problem.right) + problem.size_bound))

    def run(self, problem: Join) -> RowPairs:
        # pandas would match -1 with -1, so the left side's get a code of their own.
        left = np.where(problem.left < 0, problem.count, problem.left.astype(np.intp))
        pairs = pandas_join.left_outer_join(
            left, problem.right.astype(np.intp), problem.count + 1, sort=False
        )
        left_rows, right_rows = pairs
        return pairs if problem.keeps_left else (left_rows[right_rows >= 0], right_rows[right_rows >= 0])


def join_size(left_codes: np.ndarray, right_codes: np.ndarray, count: int) -> int:
    """The number of rows of the inner join."""
    return Join(left_codes, right_codes, count).size


def join_rows(
    left_codes: np.ndarray,
    right_codes: np.ndarray,
    count: int,
    *,
    how: str = "inner",
    strategy: str = "auto",
    row_bytes: int = 0,
    ends_plan: bool = False,
) -> RowPairs:
    """The left and right row of each match, in left order, then right order.

    With `how="left"`, a left row without a match is paired with -1. `row_bytes` is what the caller will
    allocate for each pair: a result that cannot fit in the host's memory is refused at once. `explain`
    goes on with made-up pairs, unless this step `ends_plan`.

    >>> [rows.tolist() for rows in join_rows(np.array([1, 0, 2]), np.array([2, 1, 1]), 3, how="left")]
    [[0, 0, 1, 2], [1, 2, -1, 0]]
    """
    problem = Join(left_codes, right_codes, count, keeps_left=how == "left")
    if problem.size_bound * (PAIR_BYTES + row_bytes) > host_memory():
        refuse_if_too_large(problem.size, PAIR_BYTES + row_bytes)

    def stand_in() -> RowPairs:
        left_rows = np.arange(problem.size) * len(left_codes) // max(problem.size, 1)
        return left_rows, np.arange(problem.size) % max(len(right_codes), 1) - (len(right_codes) == 0)

    return JOIN.run(problem, strategy, stand_in=None if ends_plan else stand_in)


def refuse_if_too_large(rows: int, row_bytes: int) -> None:
    """Raise a MemoryError that gives the row count, if a join's result cannot fit in the host's memory."""
    if rows * row_bytes > host_memory():
        raise MemoryLimitError(
            f"the join has {rows:,} rows, which need {format_bytes(rows * row_bytes)}, and this machine has "
            f"{format_bytes(host_memory())}. Filter first, or aggregate without building the join: "
            "db.lazy(left).merge(right, ...).groupby(...).agg(...)."
        )
