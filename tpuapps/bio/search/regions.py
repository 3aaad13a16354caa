"""Where to align: merging a filter's evidence into stretches of the targets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.runtime import Residents

_WEAKEST_SHARE = 0.2


class Anchors(NamedTuple):
    """Signs that a query starts between two positions of a target."""

    queries: np.ndarray
    targets: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    strengths: np.ndarray


class Regions(NamedTuple):
    queries: np.ndarray
    targets: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def chosen(self, rows: np.ndarray) -> Regions:
        return Regions(*(column[rows] for column in self))

    def as_pairs(self, queries: Spans, targets: Spans, scoring: Scoring) -> Pairs:
        return Pairs(queries[self.queries], targets[self.targets].narrowed(self.starts, self.ends), scoring)


@dataclass(frozen=True, eq=False)
class PrefilterProblem:
    """The problem of finding the regions that are worth aligning.

    - `enough`: for each query, a window score that always passes.
    - `margins`: for each query, how far gaps may take its alignment from an anchor.
    - `most`: if not 0, keep only so many of the strongest regions of each query.
    - `residents`: what devices hold of these targets, perhaps from an earlier search.
    """

    queries: Spans
    targets: Spans
    scoring: Scoring
    enough: np.ndarray
    margins: np.ndarray
    most: int = 0
    residents: Residents = field(default_factory=Residents)

    def merge(self, parts: Iterable[Anchors]) -> Regions:
        """Join anchors that lie within a margin of each other, and widen them to hold the whole query."""
        nothing = Anchors(*np.zeros((5, 0), np.int64))
        anchors = Anchors(
            *map(np.concatenate, zip(nothing, *(self._joined(part) for part in parts), strict=True))
        )
        anchors = self._joined(anchors)
        margins = self.margins[anchors.queries]
        ends = anchors.highest + self.queries.lengths[anchors.queries] + margins
        regions = Regions(
            anchors.queries,
            anchors.targets,
            np.maximum(anchors.lowest - margins, 0),
            np.clip(ends, 0, self.targets.lengths[anchors.targets]),
        )
        if not self.most:
            return regions
        order = np.lexsort((-anchors.strengths, anchors.queries))
        ranks, strengths = ranks_in_runs(anchors.queries[order]), anchors.strengths[order]
        strongest = strengths[np.arange(len(order)) - ranks]
        return regions.chosen(order[(ranks < self.most) & (strengths >= _WEAKEST_SHARE * strongest)])

    def _joined(self, anchors: Anchors) -> Anchors:
        if not len(anchors.queries):
            return anchors
        pairs = anchors.queries * len(self.targets) + anchors.targets
        order = np.lexsort((anchors.lowest, pairs))
        queries, targets, lowest, highest, strengths = (column[order].astype(np.int64) for column in anchors)
        # Moving each pair far from the one before lets one running maximum serve them all.
        apart = highest.max() - lowest.min() + self.margins.max() + 1
        shifts = np.cumsum(np.diff(pairs[order], prepend=-1) != 0) * apart
        reach = np.maximum.accumulate(highest + shifts)
        firsts = np.flatnonzero(np.r_[True, (lowest + shifts - self.margins[queries])[1:] > reach[:-1]])
        merged = np.maximum.reduceat(highest, firsts), np.add.reduceat(strengths, firsts)
        return Anchors(queries[firsts], targets[firsts], lowest[firsts], *merged)

    def guess(self, share: float) -> Regions:
        """Whole targets for a share of the pairs, for planning the steps that follow."""
        pairs = len(self.queries) * len(self.targets)
        count = min(int(np.ceil(share * pairs)), 1 << 20)
        queries, targets = np.divmod(
            np.linspace(0, pairs - 1, count).astype(np.int64), max(len(self.targets), 1)
        )
        ends = np.minimum(
            self.targets.lengths[targets], self.queries.lengths[queries] + 2 * self.margins[queries]
        )
        return Regions(queries, targets, np.zeros(count, np.int64), ends)


def ranks_in_runs(labels: np.ndarray) -> np.ndarray:
    """For sorted labels, each one's place among its equals."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)
