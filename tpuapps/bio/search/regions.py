"""Where to align: the prefilter's problem, and the rectangles that its evidence points to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.scoring.scheme import Scoring, resolve_scoring
from tpuapps.bio.search.targets import Reading, Targets
from tpuapps.bio.search.text import Text
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime import Operation

# These hold any blur. They are fixed, so that a region does not depend on the other queries.
_MARGIN, _MARGIN_WITH_BLUR = 64, 384


class Anchors(NamedTuple):
    """Signs that an alignment passes within `blur` letters of a query's row and a target's column."""

    queries: np.ndarray
    targets: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    blur: np.ndarray

    def chosen(self, rows: np.ndarray) -> Anchors:
        return Anchors(*(column[rows] for column in self))

    @staticmethod
    def joined(parts: Sequence[Anchors]) -> Anchors:
        return Anchors(*map(np.concatenate, zip(np.zeros((5, 0), np.int64), *parts, strict=True)))


class Regions(NamedTuple):
    """Rectangles: a stretch of a query against a stretch of a target."""

    queries: np.ndarray
    targets: np.ndarray
    query_starts: np.ndarray
    query_ends: np.ndarray
    target_starts: np.ndarray
    target_ends: np.ndarray

    @staticmethod
    def whole(rows: np.ndarray, columns: np.ndarray, queries: Spans, targets: Spans) -> Regions:
        zeros = np.zeros_like(rows)
        return Regions(rows, columns, zeros, queries.lengths[rows], zeros, targets.lengths[columns])

    @staticmethod
    def joined(parts: Sequence[Regions]) -> Regions:
        return Regions(*map(np.concatenate, zip(*parts, strict=True)))

    def chosen(self, rows: np.ndarray | slice) -> Regions:
        return Regions(*(column[rows] for column in self))

    def in_queries(self, queries: Spans) -> Spans:
        return queries[self.queries].narrowed(self.query_starts, self.query_ends)

    def in_targets(self, targets: Spans) -> Spans:
        return targets[self.targets].narrowed(self.target_starts, self.target_ends)

    def as_pairs(self, queries: Spans, targets: Spans, scoring: Scoring) -> Pairs:
        return Pairs(self.in_queries(queries), self.in_targets(targets), scoring)


class Candidates(NamedTuple):
    """Regions that share no alignment, and if they were asked for, the anchors with each one's region."""

    regions: Regions
    anchors: Anchors | None = None
    owners: np.ndarray | None = None

    def chosen(self, is_chosen: np.ndarray) -> Candidates:
        if self.anchors is None or self.owners is None:
            return Candidates(self.regions.chosen(is_chosen))
        rows = is_chosen[self.owners]
        owners = (np.cumsum(is_chosen) - 1)[self.owners[rows]]
        return Candidates(self.regions.chosen(is_chosen), self.anchors.chosen(rows), owners)


@dataclass(frozen=True, eq=False)
class PrefilterProblem:
    """The problem of finding the regions that are worth aligning.

    - `queries`: laid out as a `Text`.
    - `enough`: for each query, an ungapped score that always passes.
    - `letters`: the size of the whole database. In a smaller one, weaker alignments are significant.
    """

    queries: Spans
    targets: Targets
    scoring: Scoring
    enough: np.ndarray
    letters: int
    keeps_anchors: bool = False

    def candidates(self, anchors: Anchors) -> Candidates:
        """Anchors on near diagonals make one region, with room for gaps as long as the shorter sequence.

        They come in the order of query, target and diagonal.
        """
        pairs = anchors.queries * len(self.targets) + anchors.targets
        heights, widths = self.queries.lengths[anchors.queries], self.targets.letters.lengths[anchors.targets]
        diagonals, shorter = anchors.columns - anchors.rows, np.minimum(heights, widths)
        margins = shorter + np.where(anchors.blur, _MARGIN_WITH_BLUR, _MARGIN)
        is_first = (np.diff(pairs, prepend=-1) != 0) | (np.diff(diagonals, prepend=0) > 2 * margins + shorter)
        firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
        lowest, highest = (diagonals - margins)[firsts], (diagonals + margins)[lasts]
        heights, widths = heights[firsts], widths[firsts]
        rows = np.maximum(-highest, 0), np.minimum(widths - lowest, heights)
        columns = np.maximum(lowest, 0), np.minimum(highest + heights, widths)
        regions = Regions(anchors.queries[firsts], anchors.targets[firsts], *rows, *columns)
        return (
            Candidates(regions, anchors, np.cumsum(is_first) - 1)
            if self.keeps_anchors
            else Candidates(regions)
        )

    def guess(self, share: float) -> Candidates:
        """Regions for a share of the pairs, for planning the steps that follow."""
        pairs = len(self.queries) * len(self.targets)
        count = min(int(np.ceil(share * pairs)), 1 << 20)
        chosen = np.divmod(np.linspace(0, pairs - 1, count).astype(np.int64), max(len(self.targets), 1))
        return self.candidates(Anchors(*chosen, *np.zeros((3, count), np.int64)))


def problem_of(queries: Sequence[str], targets: Sequence[str], enough: int | np.ndarray) -> PrefilterProblem:
    """With the usual scoring and no masks."""
    inputs = encode(queries, "example"), encode(targets, "example")
    scoring = resolve_scoring("example", inputs)
    searched = Targets.of(inputs[1], Reading(scoring.alphabet, mask=False))
    limits = np.full(len(queries), enough), inputs[1].spans.total
    return PrefilterProblem(Text(inputs[0].spans).laid_out(), searched, scoring, *limits)


PREFILTER: Operation[PrefilterProblem, Candidates] = Operation(
    "bio.search.prefilter", example=lambda: problem_of(["MKVLAWC", "HEAGAWGHEE"], ["MKVLAWC", "PPIPFPP"], 35)
)


def ranks_in_runs(labels: np.ndarray) -> np.ndarray:
    """For sorted labels, each one's place among its equals."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)
