"""Areas of a pair's cells, each within a range of rows, of columns and of diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpuapps.bio.search.regions import Anchors, Regions
from tpuapps.bio.sequences.alphabets import repeated


class Areas(NamedTuple):
    """`owners` numbers the prefilter's region that each lies in.

    `lows` and `highs` are inclusive, with a row for each of three axes: the row, minus the column, and the
    diagonal. These add up to zero in every cell, so all three are treated alike.
    """

    owners: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @staticmethod
    def of(owners: np.ndarray, regions: Regions, diagonals: np.ndarray | None = None) -> Areas:
        """`diagonals` has a row for each region, with its lowest and its highest."""
        top, bottom, left, right = regions[2:]
        lowest, highest = (left - bottom + 1, right - 1 - top) if diagonals is None else diagonals.T
        return Areas(owners, np.stack([top, 1 - right, lowest]), np.stack([bottom - 1, -left, highest]))

    @staticmethod
    def around(owners: np.ndarray, anchors: Anchors) -> Areas:
        centres = np.stack([anchors.rows, -anchors.columns, anchors.columns - anchors.rows])
        return Areas(owners, centres - anchors.blur, centres + anchors.blur)

    @staticmethod
    def joined(parts: Sequence[Areas]) -> Areas:
        """In the order of their owners."""
        areas = Areas(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))
        return areas.chosen(np.argsort(areas.owners, kind="stable"))

    def chosen(self, rows: np.ndarray) -> Areas:
        return Areas(*(field.take(rows, axis=-1) for field in self))

    def without(self, rows: np.ndarray) -> Areas:
        return self.chosen(np.delete(np.arange(len(self.owners)), rows))

    def regions(self, of_owners: Regions) -> tuple[Regions, np.ndarray]:
        """The inverse of `of`."""
        (top, right, lowest), (bottom, left, highest) = self.lows, self.highs
        pairs = of_owners.queries[self.owners], of_owners.targets[self.owners]
        return Regions(*pairs, top, bottom + 1, -left, 1 - right), np.stack([lowest, highest], axis=1)

    def meeting(self, others: Areas) -> tuple[np.ndarray, np.ndarray]:
        """The rows of these and of `others`, for every two of one owner that share a cell."""
        return _ordered(
            self.owners, others.owners, [*self.lows, *-self.highs], [*others.highs, *-others.lows]
        )

    def within(self, others: Areas) -> tuple[np.ndarray, np.ndarray]:
        """Likewise for every one of these that lies in one of `others`."""
        return _ordered(
            self.owners, others.owners, [*self.highs, *-self.lows], [*others.highs, *-others.lows]
        )

    def holding(self, points: Areas) -> tuple[Areas, Areas]:
        """Those that meet some of `points`, and for each the smallest area that holds those."""
        one, other = self.meeting(points)
        firsts, (_, lows, highs) = np.flatnonzero(np.diff(one, prepend=-1)), points.chosen(other)
        areas = self.chosen(one[firsts])
        return areas, Areas(
            areas.owners, np.minimum.reduceat(lows, firsts, 1), np.maximum.reduceat(highs, firsts, 1)
        )

    def narrowed(self, others: Areas, margin: int) -> Areas:
        """The part of each that is within `margin` of the rows and columns of its own in `others`."""
        lows, highs = self.lows.copy(), self.highs.copy()
        lows[:2] = np.maximum(lows, others.lows - margin)[:2]
        highs[:2] = np.minimum(highs, others.highs + margin)[:2]
        return Areas(self.owners, lows, highs)._tightened()

    def _tightened(self) -> Areas:
        """The ranges of any two axes limit that of the third."""
        owners, lows, highs = self
        return Areas(owners, np.maximum(lows, highs - highs.sum(0)), np.minimum(highs, lows - lows.sum(0)))

    def outside(self, obstacles: Areas) -> Areas:
        """The largest areas within these that meet no obstacle."""
        areas = self
        while True:
            one, other = areas.meeting(obstacles)
            if not len(one):
                return areas
            rows, firsts = np.unique(one, return_index=True)
            cut, obstacle = areas.chosen(rows), obstacles.chosen(other[firsts])
            sides = [areas.without(rows)]
            for axis in np.eye(3, dtype=bool)[..., None]:
                sides.append(cut._replace(highs=np.where(axis, obstacle.lows - 1, cut.highs)))
                sides.append(cut._replace(lows=np.where(axis, obstacle.highs + 1, cut.lows)))
            areas = Areas.joined(sides)._tightened()
            areas = areas.chosen(np.flatnonzero((areas.lows <= areas.highs).all(0)))
            one, other = areas.within(areas)
            sizes = (areas.highs - areas.lows).sum(0)
            areas = areas.without(one[(other < one) | (sizes[one] < sizes[other])])


def _ordered(
    labels: np.ndarray, sorted_labels: np.ndarray, lower: list[np.ndarray], upper: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows with the same label, for which no value in `lower` is over its own in `upper`."""
    firsts = np.searchsorted(sorted_labels, labels)
    one, ranks = repeated(np.searchsorted(sorted_labels, labels, "right") - firsts)
    other = firsts[one] + ranks
    is_ordered = np.ones(len(one), bool)
    for low, high in zip(lower, upper, strict=True):
        is_ordered &= low.take(one) <= high.take(other)
    return one[is_ordered], other[is_ordered]
