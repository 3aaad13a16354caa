"""A join of two arrays of codes, and its cutting into blocks.

A piece joins a block of left rows with all the right rows. If those are too many, both sides are first
divided by ranges of codes, so that time grows with the rows; only the rows of a single code ever need
several right blocks. A program's output has a fixed size, so the host counts each piece's pairs beforehand,
and a piece with too many gives them out in several windows.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tpuapps.db.pandas.partitions import rows_by_range
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Strategy,
    Tile,
    spans,
)

RowPairs = tuple[np.ndarray, np.ndarray]

# A right side of up to this many rows is not divided just to make pieces short or numerous.
_QUICK_RIGHT_ROWS = 1 << 20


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


@dataclass(frozen=True, eq=False)
class _Partition:
    """The inner join within a range of codes, and the rows of the whole join that it has."""

    join: Join
    left_rows: np.ndarray
    right_rows: np.ndarray


def _partitions(problem: Join, most_rows: int, most_codes: int) -> list[_Partition]:
    """At least one. A code with more than `most_rows` right rows has a partition to itself."""
    ends, bounds = np.cumsum(problem.right_counts[: problem.count]), [0]
    while (low := bounds[-1]) < problem.count:
        fitting = int(np.searchsorted(ends, ends[low] - problem.right_counts[low] + most_rows, "right"))
        bounds.append(min(max(fitting, low + 1), low + most_codes))
    bounds = bounds if problem.count else [0, 0]

    def partition(codes: tuple[int, int], left: np.ndarray, right: np.ndarray) -> _Partition:
        own = [
            side[rows].astype(np.int32) - codes[0]
            for side, rows in ((problem.left, left), (problem.right, right))
        ]
        return _Partition(Join(own[0], own[1], codes[1] - codes[0]), left, right)

    sides = rows_by_range(problem.left, bounds), rows_by_range(problem.right, bounds)
    found = list(map(partition, itertools.pairwise(bounds), *sides))
    return [part for part in found if len(part.left_rows) and len(part.right_rows)] or found[:1]


class BlockJoin(Strategy[Join, RowPairs]):
    """Splits a join into blocks and lines up their pairs. Subclasses say how a block finds its matches."""

    uses_one_core = True

    def most_codes(self, budget: Budget) -> int:
        return 2**31

    @abstractmethod
    def right_block(self, problem: Join, budget: Budget) -> int:
        """The padded number of right rows that a piece can take."""

    @abstractmethod
    def left_block(self, problem: Join, budget: Budget, right_size: int) -> tuple[int, int, dict[str, Any]]:
        """The left rows to go with them, the bytes that both need, and the kernel's options."""

    def pair_bytes(self, budget: Budget) -> int:
        return 32

    def split(self, problem: Join, budget: Budget) -> Sequence[Piece]:
        quick = min(self.right_block(problem, budget.by_memory_alone()), _QUICK_RIGHT_ROWS)
        size, most_codes = max(self.right_block(problem, budget), quick), self.most_codes(budget)
        if len(problem.right) <= size and problem.count <= most_codes:
            return self._pieces(problem, budget, size, None)
        parts = _partitions(problem, size, most_codes)
        share = replace(budget, seconds=budget.seconds / len(parts), workers=-(-budget.workers // len(parts)))
        size = min(size, budget.bucket(max(len(part.right_rows) for part in parts)))
        return [piece for part in parts for piece in self._pieces(part.join, share, size, part)]

    def _pieces(self, problem: Join, budget: Budget, right_size: int, part: _Partition | None) -> list[Piece]:
        left_size, nbytes, options = self.left_block(problem, budget, right_size)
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
                Piece(
                    [left, right, np.int32(0)], {**options, "window": None}, nbytes, (part, left, right, None)
                )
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
                (part, lefts[row], rights[column], pairs.stop - pairs.start),
            )
            for (row, column), total in np.ndenumerate(totals)
            for pairs in spans(int(total), window)
        ]

    def combine(self, problem: Join, outputs: Outputs) -> RowPairs:
        by_partition = itertools.groupby(outputs, key=lambda result: result[0].where[0])
        first, results = next(by_partition)
        if first is None:
            return _lined_up(problem, results)
        every = itertools.chain([(first, results)], by_partition)
        return _in_left_order(problem, ((part, _lined_up(part.join, own)) for part, own in every))


def _in_left_order(problem: Join, found: Iterable[tuple[_Partition, RowPairs]]) -> RowPairs:
    """The pairs of all partitions. A left row's are in one of them, and their number says where they go."""
    if problem.is_many_to_one:
        partners = np.full(len(problem.left), -1)
        for part, (left, right) in found:
            partners[part.left_rows[left]] = part.right_rows[right]
        kept = np.flatnonzero(partners >= (-1 if problem.keeps_left else 0))
        return kept, partners if len(kept) == len(partners) else partners[kept]
    copies = np.maximum(problem.right_counts[problem.left], int(problem.keeps_left))
    starts, partners = np.cumsum(copies) - copies, np.full(problem.size, -1)
    for part, (left, right) in found:
        own = np.bincount(left, minlength=len(part.left_rows))
        shifts = starts[part.left_rows] - (np.cumsum(own) - own)
        partners[shifts[left] + np.arange(len(left))] = part.right_rows[right]
    return np.repeat(np.arange(len(copies)), copies), partners


def _lined_up(problem: Join, outputs: Outputs) -> RowPairs:
    left_rows = np.empty(problem.size_bound, np.int64)
    right_rows = np.empty(problem.size_bound, np.int64)
    start = 0
    for left, results in itertools.groupby(outputs, key=lambda result: result[0].where[1]):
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
        *_, right_tile, pairs = piece.where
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
