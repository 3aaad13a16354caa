"""Choosing among a read's places, and the chance that the choice is wrong.

As in BWA, each matching letter of lead makes a place four times as likely: 6 on the Phred scale.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tpuapps.bio.mapping.candidates import overlaps
from tpuapps.bio.mapping.groups import changes, leaders
from tpuapps.bio.mapping.seeding import Batch, Dropped, Places

_HIGHEST_QUALITY = 60
_USUAL_LEAST_SCORE = 30
# In matching letters beyond what chance reaches once for each read.
_LUCKY, _SIGNIFICANT, _SUPPLEMENTARY = 2, 6, 10
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Thresholds:
    """The scores that each read needs: beside its mate, alone, and for a further part.

    `floor` is the best that a place may score which was not looked for, or which chance alone explains.
    """

    least: float
    alone: np.ndarray
    further: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(cls, batch: Batch, min_score: float | None, scale: int) -> Thresholds:
        match, lengths = batch.costs.match, batch.queries.lengths[: batch.count]
        chance = match * np.log2(np.maximum(2.0 * lengths * len(batch.targets.codes), 1)) / 2
        least = scale * (_USUAL_LEAST_SCORE if min_score is None else min_score)
        significant = np.minimum(chance + _SIGNIFICANT * match, match * lengths) * (min_score is None)
        further = np.maximum(chance + _SUPPLEMENTARY * match, least)
        return cls(
            least, np.maximum(significant, least), further, np.maximum(chance + _LUCKY * match, least - match)
        )


class Ranking:
    """Places read by read, best first."""

    def __init__(self, batch: Batch, places: Places, dropped: Dropped, thresholds: Thresholds) -> None:
        self.batch, self.dropped, self.thresholds = batch, dropped, thresholds
        reads, lots = places.query % batch.count, _lots(batch, places)
        order = np.lexsort((lots - (places.is_final.astype(np.int64) << 32), -places.score, reads))
        self.places, self.reads, self.lots = places[order], reads[order], lots[order]
        self.leaders = leaders(changes(self.reads))

    @cached_property
    def extents(self) -> np.ndarray:
        return self.batch.on_the_read(self.places.query, self.places.query_start, self.places.query_end)

    def odds(self, lead: np.ndarray) -> np.ndarray:
        return np.exp2(np.clip(-2 * lead / self.batch.costs.match, -200, 200))

    def likely_scores(self, rows: np.ndarray, best: np.ndarray) -> np.ndarray:
        """A place where gaps were not tried is taken to gain as much from them as the best one did."""
        places = self.places
        behind = np.maximum(np.minimum(places.estimate[best], places.score[best]) - places.estimate[rows], 0)
        guess = np.maximum(places.score[best] - behind, places.score[rows])
        return np.where(places.is_final[rows], places.score[rows], guess)

    def odds_of_dropped(self, rows: np.ndarray) -> np.ndarray:
        """A dropped copy differs from the read in each of the seeds that did vote for this place.

        The errors of a noisy long read make such seeds too, so its votes count for less.
        """
        costs, places = self.batch.costs, self.places
        perfect = costs.match * np.maximum(places.query_end[rows] - places.query_start[rows], 1)
        votes = places.votes[rows] * np.where(
            self.batch.is_long[self.reads[rows]], places.score[rows] / perfect, 1
        )
        return self.dropped.copies[self.reads[rows]] * self.odds(votes * (costs.match - costs.mismatch))

    def best(self) -> np.ndarray:
        """For each read, the row of its best place, or -1 if that is not good enough."""
        rows, chosen = np.flatnonzero(changes(self.reads)), np.full(self.batch.count, -1)
        rows = rows[self.places.score[rows] >= self.thresholds.alone[self.reads[rows]]]
        chosen[self.reads[rows]] = rows
        return chosen

    def quality(self, chosen: np.ndarray, support: np.ndarray | None = None) -> np.ndarray:
        """The mapping quality of each read's chosen row. `support` is how well each place suits the mate."""
        places, reads, count = self.places, self.reads, self.batch.count
        support = np.ones(len(reads)) if support is None else support
        rivals = np.flatnonzero((chosen[reads] >= 0) & (chosen[reads] != np.arange(len(reads))))
        rivals = rivals[overlaps(self.extents[:, rivals], self.extents[:, chosen[reads[rivals]]])]
        winners = chosen[reads[rivals]]
        lead = places.score[winners] - self.likely_scores(rivals, winners)
        # A long read is aligned along its seeds. With few of them, a rival may fall short of its best score.
        lead = lead * (1 - self.dropped.share[reads[rivals]])
        odds = np.bincount(reads[rivals], self.odds(lead) * support[rivals] / support[winners], count)

        mapped, quality = np.flatnonzero(chosen >= 0), np.zeros(count, np.int64)
        rows = chosen[mapped]
        unseen = self.odds(places.score[rows] - self.thresholds.floor[mapped]) + self.odds_of_dropped(rows)
        quality[mapped] = np.clip(np.rint(-10 * np.log10(odds[mapped] + unseen)), 0, _HIGHEST_QUALITY)
        return quality

    def further_parts(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Round by round, each read's best place for a part that no place so far covers, or -1."""
        places, reads = self.places, self.reads
        rows = np.flatnonzero(
            (chosen[reads] >= 0) & places.is_final & (places.score >= self.thresholds.further[reads])
        )
        while len(rows := rows[~overlaps(self.extents[:, rows], self.extents[:, chosen[reads[rows]]])]):
            best, chosen = rows[changes(reads[rows])], np.full(self.batch.count, -1)
            chosen[reads[best]] = best
            yield chosen


def _lots(batch: Batch, places: Places) -> np.ndarray:
    """Numbers that break ties, so that the copies of a repeat share its reads, whatever the reads' order."""
    queries = batch.queries[places.query % batch.count]
    mixed = (batch.targets.starts[places.target] + places.start).astype(np.uint64)
    for eighth in range(8):
        mixed = (mixed ^ mixed >> np.uint64(29)) * _MIXER + queries.codes[
            queries.starts + queries.lengths * eighth // 8
        ]
    return (mixed * _MIXER >> np.uint64(33)).astype(np.int64)
