"""Joins that look each left code up among the right ones: in a table, or by bisection."""

from __future__ import annotations

from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.kernels.expansion import expand
from tpuapps.db.kernels.sorting import sort_with_rows
from tpuapps.db.pandas.joins.blocks import BlockJoin, Join
from tpuapps.runtime import (
    Budget,
    Target,
)

_SLOT_BYTES = 8
_LEFT_ROWS_IN_CACHE = 1 << 18
_MOST_PAIRS_IN_A_BLOCK = 2**31 - 1


def _pairs_from_runs(order: Array, first: Array, matches: Array, start: Array, window: int | None) -> Any:
    """Pair each left row with the `matches` right rows that stand in `order` from `first` on."""
    if window is None:
        return core.where(matches > 0, core.gather(order, first), -1)
    row, rank = expand(matches, core.accumulate(matches, "add"), start, window)
    return row, core.gather(order, core.gather(first, row) + rank)


class _Lookup(BlockJoin):
    """Memory grows with the rows. Beside any table, each side and the pairs get a third of it."""

    def slots(self, problem: Join, budget: Budget) -> int:
        return 0

    def right_block(self, problem: Join, budget: Budget) -> int:
        return budget.batch(len(problem.right), 3 * 32, fixed_bytes=_SLOT_BYTES * self.slots(problem, budget))

    def left_block(self, problem: Join, budget: Budget, right_size: int) -> tuple[int, int, dict[str, Any]]:
        slots = self.slots(problem, budget)
        table_bytes = _SLOT_BYTES * slots
        # Each piece indexes the right side afresh, which should stay a small part of its work.
        worthwhile = max(_LEFT_ROWS_IN_CACHE, 4 * right_size, table_bytes // 2)
        countable = _MOST_PAIRS_IN_A_BLOCK // max(min(int(problem.right_counts.max()), right_size), 1)
        left_size = budget.batch(
            len(problem.left), 3 * 24, fixed_bytes=table_bytes, at_most=min(worthwhile, countable)
        )
        return left_size, table_bytes + 32 * right_size + 24 * left_size, {"slots": slots} if slots else {}


def join_seconds(target: Target, left: int, right: int, pairs: int | None) -> float:
    """The time of the "gather" strategy. `pairs` is None for a join of many to one."""
    lookup = target.seconds(gathered=left, scattered=right, transferred=12 * left + 4 * right)
    return lookup if pairs is None else lookup + _expansion_seconds(target, left, right, pairs)


def _expansion_seconds(target: Target, left: int, right: int, pairs: int) -> float:
    return target.seconds(sorted=right, scattered=left, gathered=left + 4 * pairs, transferred=24 * pairs)


class Gather(_Lookup):
    """Looks each left code up in a table that has a slot for every code."""

    name = "gather"

    def cost(self, problem: Join, target: Target) -> float:
        pairs = None if problem.is_many_to_one else problem.size
        table = target.seconds(bytes_moved=8 * problem.count)
        return table + join_seconds(target, len(problem.left), len(problem.right), pairs)

    def most_codes(self, budget: Budget) -> int:
        """A power of two, whose table takes half the memory at most."""
        return 1 << max(budget.nbytes // (2 * _SLOT_BYTES), 1).bit_length() - 1

    def slots(self, problem: Join, budget: Budget) -> int:
        return min(budget.bucket(problem.count), self.most_codes(budget))

    @staticmethod
    def kernel(left: Array, right: Array, start: Array, *, slots: int, window: int | None) -> Any:
        if window is None:
            table = core.scatter(core.full((slots,), -1, np.int32), right, core.iota(len(right)))
            return core.where(left >= 0, core.gather(table, left), -1)
        _, order = sort_with_rows([core.where(right >= 0, right, slots)])
        counts = core.scatter(core.zeros((slots,), np.int32), right, 1, "add")
        first = core.gather(core.accumulate(counts, "add") - counts, left)
        matches = core.where(left >= 0, core.gather(counts, left), 0)
        return _pairs_from_runs(order, first, matches, start, window)


class Sort(_Lookup):
    """Sorts the right codes and finds each left code among them by bisection. It needs no table."""

    name = "sort"

    def cost(self, problem: Join, target: Target) -> float:
        left, right = len(problem.left), len(problem.right)
        search = target.seconds(gathered=2 * left * right.bit_length(), transferred=12 * left + 4 * right)
        return search + _expansion_seconds(target, left, right, problem.size_bound)

    def loop_steps(self, problem: Join) -> float:
        return 2 * len(problem.right).bit_length()

    @staticmethod
    def kernel(left: Array, right: Array, start: Array, *, window: int | None) -> Any:
        ordered, order = sort_with_rows([right])
        first = tnp.searchsorted(ordered, left, side="left").astype(np.int32)
        last = tnp.searchsorted(ordered, left, side="right").astype(np.int32)
        return _pairs_from_runs(order, first, core.where(left >= 0, last - first, 0), start, window)
