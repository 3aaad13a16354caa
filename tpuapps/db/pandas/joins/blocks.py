"""A join of two arrays of codes, and its cutting into blocks.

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

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Strategy,
    Tile,
    spans,
)

RowPairs = tuple[np.ndarray, np.ndarray]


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


class BlockJoin(Strategy[Join, RowPairs]):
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


def expand_matches(matches: Array, start: Array, window: int) -> tuple[Array, Array]:
    """Number the matches of all items in turn. Gives the item, and the rank in it, of `window` of them."""
    ends = core.accumulate(matches, "add") - start
    passed = core.scatter(core.zeros((window,), np.int32), core.maximum(ends, 0), 1, "add")
    item = core.accumulate(passed, "add")
    return item, core.iota(window) - core.gather(ends - matches, item)
