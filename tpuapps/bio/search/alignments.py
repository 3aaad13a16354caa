"""Every distinct alignment in some regions.

A region's best alignment spans a rectangle. The next is the best that lies wholly above, below, left or right
of it, and so on. So, as in BLAST, nothing is reported from inside a better alignment's rectangle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.constants import DELETE, INSERT
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.search.composition import SCALE, adjusted_tables
from tpuapps.bio.search.regions import Anchors, Candidates, Regions
from tpuapps.bio.search.traceback import Tracing, best_paths
from tpuapps.bio.sequences.alphabets import PAD, Spans, codes_of, repeated, run_sums
from tpuapps.runtime import settings, spans

# Adjusting can raise a score, so a plain one is followed up if its E-value is within this factor.
SLACK = 100
# As in BLAST: a copy this close is aligned without masks, and the composition of a translation is taken from
# the alignment's reading frame, up to a margin before the stop codons.
_NEARLY_IDENTICAL = 0.95
_FLANK, _STOP_MARGIN = 200, 20
_LEAST_SCORE_OF_A_COPY = 1.5  # for each column, which a copy has even if half of it is masked
_MOST_AT_ONCE, _REGION_BYTES = 1 << 15, 1 << 13


class Alignments(NamedTuple):
    """`scores` are in the matrix's unit, and have fractions once they are adjusted."""

    boxes: Regions
    scores: np.ndarray
    moves: Spans

    def chosen(self, rows: np.ndarray) -> Alignments:
        return Alignments(self.boxes.chosen(rows), self.scores[rows], self.moves[rows])

    @staticmethod
    def joined(parts: Sequence[Alignments]) -> Alignments:
        boxes, scores, moves = zip(*parts, strict=True)
        return Alignments(Regions.joined(boxes), np.concatenate(scores), Spans.joined(moves))

    def letters(self, queries: Spans, targets: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The two rows of all the alignments in turn, with `PAD` in gaps."""
        moves = self.moves.flattened()
        top, bottom = np.full((2, len(moves)), PAD, np.uint8)
        top[moves != DELETE] = self.boxes.in_queries(queries).flattened()
        bottom[moves != INSERT] = self.boxes.in_targets(targets).flattened()
        return top, bottom


class Side(NamedTuple):
    letters: Spans
    masked: Spans
    is_translated: bool


@dataclass(frozen=True, eq=False)
class Aligner:
    """`strategy` aligns, and `adjuster` is the strategy that adjusts tables, or None for plain scores."""

    queries: Side
    targets: Side
    scoring: Scoring
    evalues: Callable[[Regions, np.ndarray], np.ndarray]
    evalue: float
    strategy: str
    adjuster: str | None

    def is_promising(self, regions: Regions, scores: np.ndarray) -> np.ndarray:
        """Whether plain scores could lead to a hit. The limit is loose, so that it seldom decides."""
        return (scores > 0) & (self.evalues(regions, scores) <= SLACK * max(self.evalue, 1e-3))

    def scores(self, pairs: Pairs) -> np.ndarray:
        def guess() -> np.ndarray:
            """For planning only: a hit for each query."""
            scores = np.zeros(pairs.shape, np.int64)
            scores.flat[:: max(scores.size // pairs.distinct_queries, 1)] = 1000
            return scores

        return SCORES.run(pairs, self.strategy, stand_in=guess)

    def distinct(self, candidates: Candidates, most: int | None, *, screens: bool) -> Alignments:
        """At least the `most` best of each region. Where anchors are given, each alignment needs one.

        If `screens`, a pass for scores alone first drops the regions that hold nothing.
        """
        regions, anchors, anchor_owners = candidates
        owners, none = np.arange(len(regions.queries)), np.zeros(0, np.int64)
        found = [Alignments(regions.chosen(none), np.zeros(0), Spans(none.astype(np.uint8), none, none))]
        while len(owners) and len(found) - 1 != most:
            if screens:
                scores = self.scores(regions.as_pairs(self.queries.masked, self.targets.masked, self.scoring))
                rows = np.flatnonzero(self.is_promising(regions, scores))
                regions, owners = regions.chosen(rows), owners[rows]
            rows, best = self._significant(regions)
            regions, owners = regions.chosen(rows), owners[rows]
            # Rectangles overlap. An alignment waits while one that it meets has a better alignment.
            ranks = np.argsort(np.lexsort((best.boxes.query_starts, best.boxes.target_starts, -best.scores)))
            one, other = _join(owners, owners)
            waits = (ranks[other] < ranks[one]) & _meet(best.boxes.chosen(one), regions.chosen(other))
            taken = np.setdiff1d(np.arange(len(owners)), one[waits])
            found.append(best.chosen(taken))
            boxes = found[-1].boxes, owners[taken]
            regions, owners = _outside(regions, owners, *boxes)
            if anchors is not None and anchor_owners is not None:
                anchors, anchor_owners = _unexplained(anchors, anchor_owners, *boxes)
                one, other = _join(owners, anchor_owners)
                rows = np.unique(one[_meet(regions.chosen(one), _surroundings(anchors).chosen(other))])
                regions, owners = regions.chosen(rows), owners[rows]
            else:
                screens = True
        return Alignments.joined(found)

    def _significant(self, regions: Regions) -> tuple[np.ndarray, Alignments]:
        """The regions whose best alignment is within the E-value, and those alignments."""
        limit = settings().memory_limit
        size = _MOST_AT_ONCE if limit is None else min(max(limit // _REGION_BYTES, 16), _MOST_AT_ONCE)
        rows, parts = [], []
        for block in spans(len(regions.queries), size):
            some = regions.chosen(block)
            best = self._best(some, self.targets.masked)
            if len(copies := self._masked_copies(some, best)):
                order = np.arange(len(best.scores))
                order[copies] = len(order) + np.arange(len(copies))
                best = Alignments.joined(
                    [best, self._best(some.chosen(copies), self.targets.letters)]
                ).chosen(order)
            kept = np.flatnonzero((best.scores > 0) & (self.evalues(some, best.scores) <= self.evalue))
            rows.append(kept + block.start)
            parts.append(best.chosen(kept))
        return np.concatenate(rows), Alignments.joined(parts)

    def _masked_copies(self, regions: Regions, best: Alignments) -> np.ndarray:
        """The alignments that are nearly identical, where the target has masks."""
        if self.scoring.alphabet == "dna":
            return np.zeros(0, np.int64)
        rows = np.flatnonzero(best.scores > _LEAST_SCORE_OF_A_COPY * best.moves.lengths)
        rows = rows[self.is_promising(regions.chosen(rows), best.scores[rows])]
        plain, masked = (regions.chosen(rows).in_targets(spans) for spans in self.targets[:2])
        rows = rows[run_sums(plain.flattened() != masked.flattened(), plain.lengths) > 0]
        top, bottom = best.chosen(rows).letters(self.queries.letters, self.targets.letters)
        lengths = best.moves.lengths[rows]
        return rows[run_sums(top == bottom, lengths) >= _NEARLY_IDENTICAL * lengths]

    def _best(self, regions: Regions, targets: Spans) -> Alignments:
        queries, scoring = self.queries.letters, self.scoring
        if self.adjuster is None:
            return self._traced(regions, queries, targets, scoring)
        sides = [queries[regions.queries], targets[regions.targets]]
        if self.queries.is_translated or self.targets.is_translated:
            regions = self._traced(regions, queries, targets, scoring).boxes
            if self.queries.is_translated:
                sides[0] = _reading_frames(sides[0], regions.query_starts, regions.query_ends)
            else:
                sides[1] = _reading_frames(sides[1], regions.target_starts, regions.target_ends)
        tables = adjusted_tables(Pairs(sides[0], sides[1], scoring), self.adjuster)
        lowest, highest = tables.min(axis=0, initial=0), tables.max(axis=0, initial=0)
        bound = np.where(highest > 0, highest, lowest).astype(np.int32)
        finer = replace(
            scoring,
            table=bound,
            gap_open=SCALE * scoring.gap_open,
            gap_extend=SCALE * scoring.gap_extend,
            scale=SCALE,
        )
        return self._traced(regions, queries, targets, finer, tables)

    def _traced(
        self,
        regions: Regions,
        queries: Spans,
        targets: Spans,
        scoring: Scoring,
        tables: np.ndarray | None = None,
    ) -> Alignments:
        problem = Tracing(regions.in_queries(queries), regions.in_targets(targets), scoring, tables=tables)
        paths = best_paths(problem, self.strategy)
        starts = []
        for offsets, ends, idle in (
            (regions.query_starts, paths.query_ends, DELETE),
            (regions.target_starts, paths.target_ends, INSERT),
        ):
            owners = np.searchsorted(np.cumsum(paths.lengths), np.flatnonzero(paths.moves == idle), "right")
            starts += [
                offsets + ends - paths.lengths + np.bincount(owners, minlength=len(ends)),
                offsets + ends,
            ]
        boxes = Regions(regions.queries, regions.targets, *starts)
        return Alignments(boxes, paths.scores / scoring.scale, paths.spans())


def _reading_frames(frames: Spans, starts: np.ndarray, ends: np.ndarray) -> Spans:
    stops = np.r_[-_FLANK, np.flatnonzero(frames.codes == codes_of("*")), len(frames.codes) + _FLANK]
    before = stops[np.searchsorted(stops, frames.starts + starts) - 1] - frames.starts
    after = stops[np.searchsorted(stops, frames.starts + ends)] - frames.starts
    first = np.where(before < 0, 0, np.minimum(before + 1 + _STOP_MARGIN, starts))
    last = np.where(after >= frames.lengths, frames.lengths, np.maximum(after - _STOP_MARGIN, ends))
    return frames.narrowed(np.maximum(first, starts - _FLANK), np.minimum(last, ends + _FLANK))


def _join(labels: np.ndarray, sorted_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the pairs of rows, one from each, that have the same label."""
    firsts = np.searchsorted(sorted_labels, labels)
    rows, ranks = repeated(np.searchsorted(sorted_labels, labels, "right") - firsts)
    return rows, firsts[rows] + ranks


def _meet(first: Regions, second: Regions) -> np.ndarray:
    in_query = (first.query_starts < second.query_ends) & (second.query_starts < first.query_ends)
    return in_query & (first.target_starts < second.target_ends) & (second.target_starts < first.target_ends)


def _holds(outer: Regions, inner: Regions) -> np.ndarray:
    in_query = (outer.query_starts <= inner.query_starts) & (inner.query_ends <= outer.query_ends)
    return in_query & (outer.target_starts <= inner.target_starts) & (inner.target_ends <= outer.target_ends)


def _surroundings(anchors: Anchors) -> Regions:
    queries, targets, rows, columns, blur = anchors
    return Regions(queries, targets, rows - blur, rows + blur + 1, columns - blur, columns + blur + 1)


def _unexplained(
    anchors: Anchors, owners: np.ndarray, boxes: Regions, box_owners: np.ndarray
) -> tuple[Anchors, np.ndarray]:
    box, anchor = _join(box_owners, owners)
    is_left = np.zeros(len(owners), bool)
    is_left[anchor] = True
    is_left[anchor[_holds(boxes.chosen(box), _surroundings(anchors.chosen(anchor)))]] = False
    return anchors.chosen(is_left), owners[is_left]


def _outside(
    regions: Regions, owners: np.ndarray, boxes: Regions, box_owners: np.ndarray
) -> tuple[Regions, np.ndarray]:
    """The largest rectangles within `regions` that meet no box of the same owner."""
    while True:
        one, other = _join(owners, box_owners)
        meeting = np.flatnonzero(_meet(regions.chosen(one), boxes.chosen(other)))
        if not len(meeting):
            return regions, owners
        rows, firsts = np.unique(one[meeting], return_index=True)
        cut, box = regions.chosen(rows), boxes.chosen(other[meeting[firsts]])
        whole = np.setdiff1d(np.arange(len(owners)), rows)
        strips = [
            cut._replace(query_ends=box.query_starts),
            cut._replace(query_starts=box.query_ends),
            cut._replace(target_ends=box.target_starts),
            cut._replace(target_starts=box.target_ends),
        ]
        regions = Regions.joined([regions.chosen(whole), *strips])
        owners = np.r_[owners[whole], np.tile(owners[rows], len(strips))]
        rows = np.flatnonzero(
            (regions.query_starts < regions.query_ends) & (regions.target_starts < regions.target_ends)
        )
        rows = rows[np.argsort(owners[rows], kind="stable")]
        regions, owners = regions.chosen(rows), owners[rows]
        one, other = _join(owners, owners)
        inner, outer = regions.chosen(one), regions.chosen(other)
        is_spare = _holds(outer, inner) & ((other < one) | ~_holds(inner, outer))
        rows = np.setdiff1d(np.arange(len(owners)), one[is_spare])
        regions, owners = regions.chosen(rows), owners[rows]
