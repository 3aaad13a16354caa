"""Chaining: for each gapless match, the best series of earlier ones that leads to it (Li 2018)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.bio.align.substitution import put_rows, take_rows
from tpuapps.bio.mapping.groups import owners, ranges
from tpuapps.core import Array
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Work, spans
from tpuapps.runtime.strategy import native_start

LETTER = 16  # the worth of one matching letter
LONGEST_GAP = 500
LONGEST_JUMP = 2000
LOOK_BACK = 256
_CELLS = 1 << 14


@dataclass(frozen=True, eq=False)
class Matches:
    """Groups of `sizes` matches, each in the order of its starts in the target.

    `table` has a row for each match: its starts in the query and the target, its length and its worth.
    """

    table: np.ndarray
    sizes: np.ndarray
    gap_open: int
    gap_extend: int

    @property
    def links(self) -> float:
        return float(self.sizes @ np.minimum(self.sizes, LOOK_BACK))


def _example() -> Matches:
    table = [[0, 9, 40, 640], [50, 30, 20, 320], [38, 50, 60, 900], [99, 111, 30, 480], [0, 5, 30, 480]]
    return Matches(np.array(table, np.int32), np.array([4, 1]), 56, 8)


Links = tuple[np.ndarray, np.ndarray]
"""For each match, the worth of its best chain, and how many matches back the one before it lies, or 0."""

CHAIN: Operation[Matches, Links] = Operation("bio.map_reads.chain", example=_example)


@CHAIN.register
class Window(Strategy[Matches, Links]):
    """Groups lie side by side in lanes. Each step links one match to the best in the window before it."""

    name = "gather"
    uses_one_core = True

    def work(self, matches: Matches, target: Target) -> Work:
        return Work(shifted=100 * matches.links, loop_trips=self.loop_steps(matches))

    def loop_steps(self, matches: Matches) -> float:
        return matches.sizes.max(initial=0) + matches.links / _CELLS

    def split(self, matches: Matches, budget: Budget) -> list[Piece]:
        heights = 8 << 2 * np.ceil(np.log2(np.maximum(matches.sizes, 8) / 8) / 2).astype(np.int64)
        firsts, pieces = np.cumsum(matches.sizes) - matches.sizes, []
        costs = np.array([matches.gap_open, matches.gap_extend], np.int32)

        def cells(groups: np.ndarray) -> tuple[np.ndarray, Any]:
            sizes = matches.sizes[groups]
            return ranges(firsts[groups], sizes), (ranges(0, sizes), owners(sizes))

        def packed(groups: np.ndarray, height: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
            table, (rows, (steps, columns)) = np.zeros((height, 4, lanes), np.int32), cells(groups)
            table[steps, :, columns] = matches.table[rows]
            return table, np.array(steps.max() + 1, np.int32)

        for height in np.unique(heights).tolist():
            members = np.flatnonzero(heights == height)
            most = _CELLS // min(height, LOOK_BACK) * (1 if budget.target.prefers_cached_blocks else 32)
            lanes = budget.by_memory_alone().batch(len(members), 96 * height, at_most=most)
            for groups in (members[chosen] for chosen in spans(len(members), lanes)):
                load = partial(packed, groups, height, lanes)
                pieces.append(Piece([load, costs], {}, 96 * height * lanes, partial(cells, groups), height))
        return pieces

    @staticmethod
    def kernel(packed: tuple[Array, Array], costs: Array) -> tuple[Array, Array]:
        table, trips = packed
        window = min(len(table), LOOK_BACK)
        table = core.pad_constant(table, [(window, 0), (0, 0), (0, 0)])
        distances = window - core.iota(window)[:, None]

        def next_match(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            totals, links = state
            here, earlier = take_rows(table, index + window)[0], take_rows(table, index, window)
            along_query, along_target = (here[field] - earlier[:, field] for field in (0, 1))
            advance, length = core.minimum(along_query, along_target), earlier[:, 2]
            space, gap = advance - length, core.abs(along_query - along_target)
            may_link = (
                (advance >= 2) & (space + here[2] >= 2) & (space <= LONGEST_JUMP) & (gap <= LONGEST_GAP)
            )
            may_link = may_link & (length > 0) & (-4 * space <= 3 * core.minimum(length, here[2]))
            cost = core.where(gap > 0, costs[0] + gap * costs[1], 0) + core.maximum(
                space >> 1, -LETTER * space
            )
            gains = core.where(may_link, take_rows(totals, index, window) - cost, 0)
            gain = core.maximum(core.max(gains, axis=0), 0)
            link = core.where(gain > 0, core.min(core.where(gains == gain, distances, window), axis=0), 0)
            return put_rows(totals, index + window, (gain + here[3])[None]), put_rows(
                links, index, link[None]
            )

        nothing = core.zeros((len(table), table.shape[2]), np.int32)
        totals, links = core.fori_loop(0, trips, next_match, (nothing, nothing[window:]))
        return totals[window:], links

    def combine(self, matches: Matches, outputs: Outputs) -> Links:
        totals, links = np.zeros((2, len(matches.table)), np.int32)
        for piece, output in outputs:
            rows, cells = piece.where()
            totals[rows], links[rows] = (np.asarray(part)[cells] for part in output)
        return totals, links


@CHAIN.register
class Native(Strategy[Matches, Links]):
    name = "native"
    uses_one_core = True

    def work(self, matches: Matches, target: Target) -> Work:
        return native_start() + Work(host_steps=2 * matches.links)

    def split(self, matches: Matches, budget: Budget) -> list[Piece]:
        ends = np.r_[0, np.cumsum(matches.sizes)]
        cuts = np.unique(np.r_[np.searchsorted(ends, np.arange(0, ends[-1], _CELLS)), len(matches.sizes)])
        costs = {"gap_open": matches.gap_open, "gap_extend": matches.gap_extend}
        return [
            Piece([matches.table[ends[first] : ends[last]], matches.sizes[first:last]], costs)
            for first, last in pairwise(cuts)
        ]

    @staticmethod
    def kernel(table: np.ndarray, sizes: np.ndarray, *, gap_open: int, gap_extend: int) -> np.ndarray:
        from tpuapps.bio.mapping import native

        return native.chain(table, sizes, gap_open, gap_extend)

    def combine(self, matches: Matches, outputs: Outputs) -> Links:
        totals, links = np.concatenate(
            [np.zeros((2, 0), np.int32), *(output for _, output in outputs)], axis=1
        )
        return totals, links


def last_matches(totals: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """The match that ends each match's chain. Where chains share a beginning, the best one keeps it."""
    peaks = totals.astype(np.int64) << 32 | np.arange(len(totals))
    while not np.array_equal(further := previous[previous], previous):
        np.maximum.at(peaks, previous, peaks.copy())
        previous = further
    np.maximum.at(peaks, previous, peaks.copy())
    return peaks & 0xFFFFFFFF
