"""Every distinct alignment in some regions.

A region's best alignment spans a range of rows, of columns and of diagonals. The next is the best that keeps
out of one of these ranges, and so on. As in BLAST, none is reported from inside a better one's rectangle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.constants import DELETE, INSERT, PAIR
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.search.areas import Areas
from tpuapps.bio.search.composition import SCALE, adjusted_tables
from tpuapps.bio.search.regions import Candidates, Regions
from tpuapps.bio.search.traceback import Tracing, best_paths
from tpuapps.bio.sequences.alphabets import PAD, Spans, codes_of, run_sums
from tpuapps.runtime import settings, spans

# Adjusting can raise a score, so a plain one is followed up if its E-value is within this factor.
SLACK = 100
# As in BLAST: a copy this close is aligned without masks, and the composition of a translation is taken from
# the alignment's reading frame, up to a margin before the stop codons.
_NEARLY_IDENTICAL = 0.95
_FLANK, _STOP_MARGIN = 200, 20
_LEAST_SCORE_OF_A_COPY = 1.5  # for each column, which a copy has even if half of it is masked
_MOST_AT_ONCE, _REGION_BYTES = 1 << 15, 1 << 13
# Periodic sequences have an alignment for each period, and a round may find only one. So after the first and
# this many more, alignments keep out of the whole rectangles of those before.
_OVERLAPPING_ROUNDS = 3
# Later alignments are first sought this near to their anchors, and again if they come close to that limit.
_REACH, _CLOSE = 96, 32
_LEAST_NEAR_SHARE = 0.6  # of a significant score, for that second search


class Alignments(NamedTuple):
    """`scores` are in the matrix's unit, and have fractions once they are adjusted.

    `diagonals` has a row for each alignment, with its lowest and its highest.
    """

    boxes: Regions
    scores: np.ndarray
    moves: Spans
    diagonals: np.ndarray

    def chosen(self, rows: np.ndarray) -> Alignments:
        return Alignments(self.boxes.chosen(rows), self.scores[rows], self.moves[rows], self.diagonals[rows])

    @staticmethod
    def joined(parts: Sequence[Alignments]) -> Alignments:
        boxes, scores, moves, diagonals = zip(*parts, strict=True)
        return Alignments(
            Regions.joined(boxes), np.concatenate(scores), Spans.joined(moves), np.concatenate(diagonals)
        )

    def ranks(self) -> np.ndarray:
        return np.argsort(np.lexsort((self.boxes.query_starts, self.boxes.target_starts, -self.scores)))

    def columns(self, queries: Spans, targets: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The moves and the two rows of all the alignments in turn, with `PAD` in gaps."""
        moves = self.moves.flattened()
        top, bottom = np.full((2, len(moves)), PAD, np.uint8)
        top[moves != DELETE] = self.boxes.in_queries(queries).flattened()
        bottom[moves != INSERT] = self.boxes.in_targets(targets).flattened()
        return moves, top, bottom


class Side(NamedTuple):
    letters: Spans
    masked: Spans
    is_translated: bool


@dataclass(frozen=True, eq=False)
class Aligner:
    """`strategy` aligns, and `adjuster` is the strategy that adjusts tables, or None for plain scores.

    `adjusted` may have the sorted numbers of some pairs and their tables. `rooms` is as in `Tracing`.
    """

    queries: Side
    targets: Side
    scoring: Scoring
    evalues: Callable[[Regions, np.ndarray], np.ndarray]
    evalue: float
    strategy: str
    adjuster: str | None
    adjusted: tuple[np.ndarray, np.ndarray] | None = None
    rooms: list[np.ndarray] = field(default_factory=list)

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
        is_translated = self.queries.is_translated or self.targets.is_translated
        regions = candidates.regions
        if self.adjuster is None or is_translated or screens or len(regions.queries) > _most_at_once():
            return self._distinct(candidates, most, screens)
        # Every round needs these tables again.
        numbers, firsts = np.unique(self._pair_numbers(regions), return_index=True)
        sides = self.queries.letters[regions.queries[firsts]], self.targets.masked[regions.targets[firsts]]
        tables = adjusted_tables(Pairs(*sides, self.scoring), self.adjuster)
        return replace(self, adjusted=(numbers, tables))._distinct(candidates, most, screens)

    def _pair_numbers(self, regions: Regions) -> np.ndarray:
        return regions.queries * len(self.targets.letters) + regions.targets

    def _distinct(self, candidates: Candidates, most: int | None, screens: bool) -> Alignments:
        regions, none = candidates.regions, np.zeros(0, np.int64)
        areas = near = Areas.of(np.arange(len(regions.queries)), regions)
        anchors = None
        if candidates.anchors is not None and candidates.owners is not None and most != 1:
            anchors = Areas.around(candidates.owners, candidates.anchors)
        moves = Spans(none.astype(np.uint8), none, none)
        found, owners = [Alignments(regions.chosen(none), np.zeros(0), moves, none.reshape(0, 2))], [none]
        boxes = areas.chosen(none)
        # Only the overlapping rounds can be spent on alignments that are not reported.
        while len(areas.owners) and len(found) - 1 - _OVERLAPPING_ROUNDS != most:
            if screens:
                some, _ = near.regions(regions)
                scores = self.scores(some.as_pairs(self.queries.masked, self.targets.masked, self.scoring))
                rows = np.flatnonzero(self.is_promising(some, scores))
                areas, near = areas.chosen(rows), near.chosen(rows)
            rows, best = self._significant_near(areas, near, regions)
            if most == 1:
                return best
            areas, ranks = areas.chosen(rows), best.ranks()
            spanned = Areas.of(areas.owners, best.boxes, best.diagonals)
            # Areas overlap. An alignment waits while one that it meets has a better alignment.
            one, other = spanned.meeting(areas)
            taken = np.delete(np.arange(len(rows)), one[ranks[other] < ranks[one]])
            found.append(best.chosen(taken))
            owners.append(areas.owners[taken])
            latest = Areas.of(owners[-1], found[-1].boxes)
            # Where an alignment proves to lie inside a rectangle, so would most of those after it.
            barren = boxes.chosen(np.unique(latest.within(boxes)[1]))
            boxes = Areas.joined([boxes, latest])
            if (rounds_left := _OVERLAPPING_ROUNDS + 2 - len(found)) > 0:
                obstacles = Areas.joined([barren, spanned.chosen(taken)])
            else:
                obstacles = latest if rounds_left else boxes
            if anchors is None:
                areas = near = areas.outside(obstacles)
                screens = True
            else:
                anchors = anchors.without(anchors.within(obstacles)[0])
                areas = areas.chosen(np.flatnonzero(np.isin(areas.owners, anchors.owners)))
                areas, hulls = areas.outside(obstacles).holding(anchors)
                near = areas.narrowed(hulls, _REACH)
            inside, _ = near.within(boxes)
            areas, near = areas.without(inside), near.without(inside)
        return _outermost(Alignments.joined(found), np.concatenate(owners))

    def _significant_near(self, areas: Areas, near: Areas, regions: Regions) -> tuple[np.ndarray, Alignments]:
        """As `_significant`, from the `near` part of each area if its alignment ends well inside that."""
        rows, best = self._significant(*near.regions(regions), share=_LEAST_NEAR_SHARE)
        needed = areas.chosen(rows).narrowed(Areas.of(areas.owners[rows], best.boxes), _CLOSE)
        is_cut = ((needed.lows < near.lows[:, rows]) | (needed.highs > near.highs[:, rows]))[:2].any(axis=0)
        whole = np.flatnonzero(~is_cut & (self.evalues(best.boxes, best.scores) <= self.evalue))
        if not is_cut.any():
            return rows[whole], best.chosen(whole)
        kept, again = self._significant(*areas.chosen(rows[is_cut]).regions(regions))
        rows = np.r_[rows[whole], rows[is_cut][kept]]
        order = np.argsort(rows)
        return rows[order], Alignments.joined([best.chosen(whole), again]).chosen(order)

    def _significant(
        self, regions: Regions, diagonals: np.ndarray, share: float = 1
    ) -> tuple[np.ndarray, Alignments]:
        """The regions whose best alignment has this share of a significant score, and those alignments."""
        rows, parts = [], []
        for block in spans(len(regions.queries), _most_at_once()):
            some, bands = regions.chosen(block), diagonals[block]
            best = self._best(some, bands, self.targets.masked)
            if len(copies := self._masked_copies(some, best)):
                order = np.arange(len(best.scores))
                order[copies] = len(order) + np.arange(len(copies))
                best = Alignments.joined(
                    [best, self._best(some.chosen(copies), bands[copies], self.targets.letters)]
                ).chosen(order)
            kept = np.flatnonzero(
                (best.scores > 0) & (self.evalues(some, best.scores / share) <= self.evalue)
            )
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
        _, top, bottom = best.chosen(rows).columns(self.queries.letters, self.targets.letters)
        lengths = best.moves.lengths[rows]
        return rows[run_sums(top == bottom, lengths) >= _NEARLY_IDENTICAL * lengths]

    def _best(self, regions: Regions, diagonals: np.ndarray, targets: Spans) -> Alignments:
        queries, scoring = self.queries.letters, self.scoring
        if self.adjuster is None:
            return self._traced(regions, diagonals, targets, scoring)
        sides = [queries[regions.queries], targets[regions.targets]]
        if self.queries.is_translated or self.targets.is_translated:
            regions = self._traced(regions, diagonals, targets, scoring).boxes
            if self.queries.is_translated:
                sides[0] = _reading_frames(sides[0], regions.query_starts, regions.query_ends)
            else:
                sides[1] = _reading_frames(sides[1], regions.target_starts, regions.target_ends)
        if self.adjusted is not None and targets is self.targets.masked:
            tables = self.adjusted[1][np.searchsorted(self.adjusted[0], self._pair_numbers(regions))]
        else:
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
        return self._traced(regions, diagonals, targets, finer, tables)

    def _traced(
        self,
        regions: Regions,
        diagonals: np.ndarray,
        targets: Spans,
        scoring: Scoring,
        tables: np.ndarray | None = None,
    ) -> Alignments:
        sides = regions.in_queries(self.queries.letters), regions.in_targets(targets)
        bands = diagonals - (regions.target_starts - regions.query_starts)[:, None]
        # Kept memory would count against a limit, and be sent to a cluster.
        rooms = self.rooms if settings().memory_limit is None and settings().cluster is None else None
        problem = Tracing(*sides, scoring, tables=tables, diagonals=bands, rooms=rooms)
        paths = best_paths(problem, self.strategy)
        moves, gaps = paths.spans(), np.flatnonzero(paths.moves != PAIR)
        is_deletion = paths.moves[gaps] == DELETE
        firsts, lasts = np.searchsorted(gaps, [moves.starts, moves.starts + moves.lengths])
        drifts = np.r_[0, np.cumsum(np.where(is_deletion, 1, -1))]
        deletions = (lasts - firsts + drifts[lasts] - drifts[firsts]) // 2
        bottom, right = regions.query_starts + paths.query_ends, regions.target_starts + paths.target_ends
        top, left = bottom - moves.lengths + deletions, right - moves.lengths + lasts - firsts - deletions
        extremes = [pick(pick.reduceat(drifts, firsts), drifts[lasts]) for pick in (np.minimum, np.maximum)]
        return Alignments(
            Regions(regions.queries, regions.targets, top, bottom, left, right),
            paths.scores / scoring.scale,
            moves,
            np.stack(extremes, axis=1) + (left - top - drifts[firsts])[:, None],
        )


def _most_at_once() -> int:
    limit = settings().memory_limit
    return _MOST_AT_ONCE if limit is None else min(max(limit // _REGION_BYTES, 16), _MOST_AT_ONCE)


def _reading_frames(frames: Spans, starts: np.ndarray, ends: np.ndarray) -> Spans:
    stops = np.r_[-_FLANK, np.flatnonzero(frames.codes == codes_of("*")), len(frames.codes) + _FLANK]
    before = stops[np.searchsorted(stops, frames.starts + starts) - 1] - frames.starts
    after = stops[np.searchsorted(stops, frames.starts + ends)] - frames.starts
    first = np.where(before < 0, 0, np.minimum(before + 1 + _STOP_MARGIN, starts))
    last = np.where(after >= frames.lengths, frames.lengths, np.maximum(after - _STOP_MARGIN, ends))
    return frames.narrowed(np.maximum(first, starts - _FLANK), np.minimum(last, ends + _FLANK))


def _outermost(found: Alignments, owners: np.ndarray) -> Alignments:
    """Those that lie in no better one's rectangle."""
    order = np.lexsort((found.ranks(), owners))
    boxes = Areas.of(owners, found.boxes).chosen(order)
    one, other = boxes.within(boxes)
    return found.chosen(np.delete(order, one[other < one]))
