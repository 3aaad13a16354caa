"""The pairs of rows with equal codes: the heart of a join.

A piece joins a block of left rows with a block of right rows, usually all of them. A program's output
has a fixed size, so the host counts each piece's pairs beforehand, and a piece with too many gives
them out in several windows.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pandas._libs import join as pandas_join

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.db._host import host_cost
from tpuapps.db._ordering import sort_codes
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    MemoryLimitError,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    current_target,
    format_bytes,
    host_memory,
    spans,
)

RowPairs = tuple[np.ndarray, np.ndarray]

PAIR_BYTES = 16
_LEFT_ROWS_IN_CACHE = 1 << 18
_MOST_PAIRS_IN_A_BLOCK = 2**31 - 1
_DIGIT_BITS = 6
_MOST_CELLS_IN_A_BLOCK = 1 << 24


@dataclass(frozen=True)
class Join:
    """Codes below `count`, or -1 for a row that matches nothing. `keeps_left` makes it a left join."""

    left: np.ndarray
    right: np.ndarray
    count: int
    keeps_left: bool = False

    @cached_property
    def right_counts(self) -> np.ndarray:
        return _histogram(self.right, self.count)

    @cached_property
    def is_many_to_one(self) -> bool:
        return bool(self.right_counts.max() <= 1)

    @cached_property
    def size(self) -> int:
        """The number of rows of the result."""
        partners = np.maximum(self.right_counts, 1) if self.keeps_left else self.right_counts
        return int(_histogram(self.left, self.count, with_nulls=True) @ partners)

    @property
    def size_bound(self) -> int:
        """At least `size`, and without a pass over the left rows where each has one partner at most."""
        return len(self.left) if self.is_many_to_one else self.size


def _histogram(codes: np.ndarray, count: int, with_nulls: bool = False) -> np.ndarray:
    """The rows of each code, and a last entry for the code -1, which is 0 unless `with_nulls`."""
    if len(codes) == 0 or codes.min() >= 0:
        return np.bincount(codes, minlength=count + 1)
    counts = np.roll(np.bincount(np.add(codes, 1, dtype=np.intp), minlength=count + 1), -1)
    counts[-1] *= with_nulls
    return counts


JOIN: Operation[Join, RowPairs] = Operation(
    "db.join", example=lambda: Join(np.arange(50) % 9 - 1, np.arange(20) * 3 % 7, 8, keeps_left=True)
)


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


class _BlockJoin(Strategy[Join, RowPairs]):
    """Splits a join into blocks and lines up their pairs. Subclasses say how a block finds its matches."""

    uses_one_core = True

    @abstractmethod
    def blocks(self, problem: Join, budget: Budget) -> tuple[int, int, int, dict[str, Any]]:
        """The left rows and right rows of a block, the bytes they need, and the kernel's options."""

    def pair_bytes(self, budget: Budget) -> int:
        return 32

    def split(self, problem: Join, budget: Budget) -> Sequence[Piece]:
        left_size, right_size, nbytes, options = self.blocks(problem, budget)
        lefts = [
            Tile(problem.left, (rows,), (left_size,), -1, np.int32)
            for rows in spans(len(problem.left), left_size)
        ]
        rights = [
            Tile(problem.right, (rows,), (right_size,), -1, np.int32)
            for rows in spans(len(problem.right), right_size)
        ]
        if problem.is_many_to_one:
            return [
                Piece([left, right, np.int32(0)], {**options, "window": None}, nbytes, (left, right, None))
                for left, right in itertools.product(lefts, rights)
            ]
        totals = np.empty((len(lefts), len(rights)), np.int64)
        for column, right in enumerate(rights):
            partners = _histogram(problem.right[right.region], problem.count)
            totals[:, column] = [partners[problem.left[left.region]].sum() for left in lefts]
        pair_bytes = self.pair_bytes(budget)
        window = budget.batch(int(totals.max()), pair_bytes, fixed_bytes=nbytes)
        return [
            Piece(
                [lefts[row], rights[column], np.int32(pairs.start)],
                {**options, "window": window},
                nbytes + window * pair_bytes,
                (lefts[row], rights[column], pairs.stop - pairs.start),
            )
            for (row, column), total in np.ndenumerate(totals)
            for pairs in spans(int(total), window)
        ]

    def combine(self, problem: Join, outputs: Outputs) -> RowPairs:
        left_rows = np.empty(problem.size_bound, np.int64)
        right_rows = np.empty(problem.size_bound, np.int64)
        start = 0
        for left, results in itertools.groupby(outputs, key=lambda result: result[0].where[0]):
            span = left.region[0]
            block_left, block_right = _pairs_of_block(span.stop - span.start, results, problem.keeps_left)
            stop = start + len(block_left)
            np.add(block_left, span.start, out=left_rows[start:stop], dtype=np.int64)
            right_rows[start:stop] = block_right
            start = stop
        return left_rows[:start], right_rows[:start]


def _pairs_of_block(rows: int, results: Outputs, keeps_left: bool) -> RowPairs:
    """Line up what the pieces found for one block of left rows, which are counted from its start."""
    lefts, rights, right_starts = [], [], set()
    for piece, output in results:
        _, right_tile, pairs = piece.where
        first = right_tile.region[0].start
        right_starts.add(first)
        if pairs is None:
            right = np.asarray(output)[:rows]
            is_complete = right_tile.region[0].stop - first == len(right_tile.source)
            if is_complete and (keeps_left or right.min(initial=0) >= 0):
                return np.arange(rows), right
            left = np.flatnonzero(right >= 0)
            right = right[left]
        else:
            left, right = (np.asarray(part)[:pairs] for part in output)
        lefts.append(left)
        rights.append(right + np.int64(first) if first else right)
    left, right = np.concatenate(lefts), np.concatenate(rights)
    if len(right_starts) > 1:
        merged = np.argsort(left, kind="stable")
        left, right = left[merged], right[merged]
    if keeps_left:
        unmatched = np.ones(rows, bool)
        unmatched[left] = False
        alone = np.flatnonzero(unmatched)
        places = np.searchsorted(left, alone)
        left, right = np.insert(left, places, alone), np.insert(right, places, -1)
    return left, right


def _expand(matches: Array, start: Array, window: int) -> tuple[Array, Array]:
    """Number the matches of all items in turn. Gives the item, and the rank in it, of `window` of them."""
    ends = core.accumulate(matches, "add") - start
    passed = core.scatter(core.zeros((window,), np.int32), core.maximum(ends, 0), 1, "add")
    item = core.accumulate(passed, "add")
    return item, core.iota(window) - core.gather(ends - matches, item)


def _pairs_from_runs(order: Array, first: Array, matches: Array, start: Array, window: int | None) -> Any:
    """Pair each left row with the `matches` right rows that stand in `order` from `first` on."""
    if window is None:
        return core.where(matches > 0, core.gather(order, first), -1)
    row, rank = _expand(matches, start, window)
    return row, core.gather(order, core.gather(first, row) + rank)


def _linear_blocks(problem: Join, budget: Budget, table_bytes: int) -> tuple[int, int, int]:
    """Block sizes where memory grows with the rows. The right side and the pairs each get a third."""
    right_size = budget.batch(len(problem.right), 3 * 32, fixed_bytes=table_bytes)
    # Each piece indexes the right side afresh, which should stay a small part of its work.
    worthwhile = max(_LEFT_ROWS_IN_CACHE, 4 * right_size, table_bytes // 2)
    countable = _MOST_PAIRS_IN_A_BLOCK // max(min(int(problem.right_counts.max()), right_size), 1)
    left_size = budget.batch(
        len(problem.left), 3 * 24, fixed_bytes=table_bytes, at_most=min(worthwhile, countable)
    )
    return left_size, right_size, table_bytes + 32 * right_size + 24 * left_size


def join_seconds(target: Target, left: int, right: int, pairs: int | None) -> float:
    """The time of the "gather" strategy. `pairs` is None for a join of many to one."""
    lookup = target.seconds(gathered=left, scattered=right, transferred=12 * left + 4 * right)
    return lookup if pairs is None else lookup + _expansion_seconds(target, left, right, pairs)


def _expansion_seconds(target: Target, left: int, right: int, pairs: int) -> float:
    return target.seconds(sorted=right, scattered=left, gathered=left + 4 * pairs, transferred=24 * pairs)


@JOIN.register
class Gather(_BlockJoin):
    """Looks each left code up in a table that has a slot for every code."""

    name = "gather"

    def cost(self, problem: Join, target: Target) -> float:
        pairs = None if problem.is_many_to_one else problem.size
        table = target.seconds(bytes_moved=8 * problem.count)
        return table + join_seconds(target, len(problem.left), len(problem.right), pairs)

    def blocks(self, problem: Join, budget: Budget) -> tuple[int, int, int, dict[str, Any]]:
        slots = budget.bucket(problem.count)
        return *_linear_blocks(problem, budget, 8 * slots), {"slots": slots}

    @staticmethod
    def kernel(left: Array, right: Array, start: Array, *, slots: int, window: int | None) -> Any:
        if window is None:
            table = core.scatter(core.full((slots,), -1, np.int32), right, core.iota(len(right)))
            return core.where(left >= 0, core.gather(table, left), -1)
        _, order = sort_codes(core.where(right >= 0, right, slots))
        counts = core.scatter(core.zeros((slots,), np.int32), right, 1, "add")
        first = core.gather(core.accumulate(counts, "add") - counts, left)
        matches = core.where(left >= 0, core.gather(counts, left), 0)
        return _pairs_from_runs(order, first, matches, start, window)


@JOIN.register
class Sort(_BlockJoin):
    """Sorts the right codes and finds each left code among them by bisection. It needs no table."""

    name = "sort"

    def cost(self, problem: Join, target: Target) -> float:
        left, right = len(problem.left), len(problem.right)
        search = target.seconds(gathered=2 * left * right.bit_length(), transferred=12 * left + 4 * right)
        return search + _expansion_seconds(target, left, right, problem.size_bound)

    def loop_steps(self, problem: Join) -> float:
        return 2 * len(problem.right).bit_length()

    def blocks(self, problem: Join, budget: Budget) -> tuple[int, int, int, dict[str, Any]]:
        return *_linear_blocks(problem, budget, 0), {}

    @staticmethod
    def kernel(left: Array, right: Array, start: Array, *, window: int | None) -> Any:
        ordered, order = sort_codes(right)
        first = tnp.searchsorted(ordered, left, side="left").astype(np.int32)
        last = tnp.searchsorted(ordered, left, side="right").astype(np.int32)
        return _pairs_from_runs(order, first, core.where(left >= 0, last - first, 0), start, window)


@JOIN.register
class Matmul(_BlockJoin):
    """The nonzeros of the product of the two sides' one-hot codes, as in TCUDB.

    A code is written as a few one-hot digits side by side, so that the inner size stays small for any
    number of codes. Two rows match where the product equals the number of digits.
    """

    name = "matmul"
    uses_one_core = False

    def cost(self, problem: Join, target: Target) -> float:
        left, right = len(problem.left), len(problem.right)
        cells, pairs = left * max(right, 128), 0 if problem.is_many_to_one else problem.size
        return target.seconds(
            products=cells * (_digits(problem.count) << _DIGIT_BITS),
            dtype="bfloat16",
            elementwise=8 * cells + 1024 * pairs,
            scattered=cells / 128 if pairs else 0,
            gathered=4 * pairs,
            transferred=12 * left + 4 * right + 24 * pairs,
        )

    def pair_bytes(self, budget: Budget) -> int:
        return 32 + 6 * _chunk(budget.target)

    def blocks(self, problem: Join, budget: Budget) -> tuple[int, int, int, dict[str, Any]]:
        digits = _digits(problem.count)
        row_bytes = 4 * (digits << _DIGIT_BITS)
        right_size = budget.batch(len(problem.right), 4 * row_bytes, at_most=1 << 16)
        left_bytes = row_bytes + 6 * right_size
        most_rows = _MOST_CELLS_IN_A_BLOCK * (8 if budget.target.has_matrix_unit else 1) // left_bytes * 6
        left_size = budget.batch(len(problem.left), 3 * left_bytes, at_most=most_rows)
        options = {"digits": digits, "chunk": min(_chunk(budget.target), right_size & -right_size)}
        return left_size, right_size, right_size * row_bytes + left_size * left_bytes, options

    @staticmethod
    def kernel(
        left: Array, right: Array, start: Array, *, digits: int, chunk: int, window: int | None
    ) -> Any:
        agreeing = core.dot(_one_hot(left, digits), _one_hot(right, digits), (1, 1), dtype=np.float32)
        match = agreeing == digits
        if window is None:
            return core.max(core.where(match, core.iota(len(right))[None, :], -1), axis=1)
        # Matches are counted by chunks of a row, and only the chunks that hold one are searched.
        chunks = core.reshape(match, (-1, chunk))
        item, rank = _expand(core.sum(chunks, axis=1, dtype=np.int32), start, window)
        seen = core.accumulate(core.gather(chunks, item).astype(np.int32), "add", axis=1)
        cell = item * chunk + core.sum(seen <= rank[:, None], axis=1, dtype=np.int32)
        return cell // len(right), cell % len(right)


def _digits(count: int) -> int:
    return max(1, -(-max(count - 1, 1).bit_length() // _DIGIT_BITS))


def _chunk(target: Target) -> int:
    """A TPU pads the last axis of an array to 128."""
    return 128 if target.kind == "tpu" else 16


def _one_hot(codes: Array, digits: int) -> Array:
    """(rows, digits * 64) with a single 1 for each digit, and none at all for the code -1."""
    column = core.iota(digits << _DIGIT_BITS)[None, :]
    mask = (1 << _DIGIT_BITS) - 1
    digit = (codes[:, None] >> (column >> _DIGIT_BITS) * _DIGIT_BITS) & mask
    dtype = core.bfloat16 if current_target().has_matrix_unit else np.float32
    return ((digit == column & mask) & (codes[:, None] >= 0)).astype(dtype)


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
