"""Mates: the sizes of their fragments, the rescue of one beside the other, and the best pair of places."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.mapping.bands import NARROWEST_GAPPED, Bands
from tpuapps.bio.mapping.candidates import is_echo
from tpuapps.bio.mapping.groups import changes, owners, ranges
from tpuapps.bio.mapping.quality import Ranking
from tpuapps.bio.mapping.seeding import Places
from tpuapps.bio.scoring.scheme import Scoring, identity_table
from tpuapps.runtime.devices import planned_target

_FEWEST_PAIRS = 20
_CONFIDENT = 30
_TOP = 32  # a pair of places has at least one among so many of its read's best
# In matching letters: what mates lose by lying apart, and how far behind a place may be to rescue a mate.
_UNPAIRED, _RESCUING = 8.5, 10
_RESCUE_STEP = NARROWEST_GAPPED // 2
_BANDS_AT_ONCE = 1 << 18


class Inserts(NamedTuple):
    """The sizes of fragments whose mates face each other."""

    shortest: int = 1
    longest: int = 1000
    usual: float = 0
    deviation: float = np.inf

    @classmethod
    def learned(cls, sizes: np.ndarray) -> Inserts:
        """Up to three times the distance between the quartiles beyond each of them, as in BWA."""
        if len(sizes) < _FEWEST_PAIRS:
            return cls()
        lower, usual, upper = np.percentile(sizes, [25, 50, 75])
        spread = max(upper - lower, 10)
        return cls(max(int(lower - 3 * spread), 1), int(upper + 3 * spread), usual, spread / 1.349)

    def penalty(self, sizes: np.ndarray) -> np.ndarray:
        """In matching letters. It is half a normal distribution's, since real sizes have longer tails."""
        return ((sizes - self.usual) / self.deviation) ** 2 / 4 / np.log(4)


def _outer_ends(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Whether each place is on the forward strand, and the end of the fragment that it would be."""
    is_forward = ranking.places.query < ranking.batch.count
    return is_forward, np.where(is_forward, ranking.places.start, ranking.places.end)


def confident_sizes(ranking: Ranking, mates: np.ndarray) -> np.ndarray:
    """The fragments' sizes, for mates that face each other and are each sure of their place."""
    chosen, (is_forward, ends) = ranking.best(), _outer_ends(ranking)
    is_sure = ranking.quality(chosen) >= _CONFIDENT
    reads = np.flatnonzero(is_sure & is_sure[mates] & (mates >= 0))
    own, other, targets = chosen[reads], chosen[mates[reads]], ranking.places.target
    sizes = ends[other] - ends[own]
    return sizes[is_forward[own] & ~is_forward[other] & (targets[own] == targets[other]) & (sizes > 0)]


class Pairing:
    """The pairs of places that face each other at a fitting distance. `mates` has each read's, or -1."""

    def __init__(self, ranking: Ranking, mates: np.ndarray, inserts: Inserts) -> None:
        self.ranking, self.mates, self.inserts = ranking, mates, inserts
        batch, places = ranking.batch, ranking.places
        self.is_forward, self.ends = _outer_ends(ranking)
        self.is_top = np.arange(len(places)) - ranking.leaders < _TOP
        self.mate_queries = mates[ranking.reads] + batch.count * self.is_forward
        self.nearest = self.ends + np.where(self.is_forward, inserts.shortest, -inserts.longest)

        origins = batch.targets.starts[places.target] + (1 << 32)
        keys = (places.query << 34) + origins + self.ends
        order, top = (
            np.argsort(keys, kind="stable"),
            np.flatnonzero(self.is_top & (mates[ranking.reads] >= 0)),
        )
        wanted = ((self.mate_queries << 34) + origins + self.nearest)[top]
        firsts, lasts = np.searchsorted(
            keys[order], [wanted, wanted + inserts.longest - inserts.shortest + 1]
        )
        own, other = np.repeat(top, lasts - firsts), order[ranges(firsts, lasts - firsts)]
        is_near = places.target[own] == places.target[other]
        own, other = own[is_near], other[is_near]
        # Two of the best places have found each other. Any other pair is listed only once so far.
        self.own, self.other = np.r_[own, other[~self.is_top[other]]], np.r_[other, own[~self.is_top[other]]]
        self.penalties = batch.costs.match * inserts.penalty(
            np.abs(self.ends[self.own] - self.ends[self.other])
        )

    def with_rescued(self) -> Pairing:
        """Where a good place has no mate beside it, align the mate to all the diagonals that would fit."""
        ranking, inserts = self.ranking, self.inserts
        batch, places, thresholds = ranking.batch, ranking.places, ranking.thresholds
        behind = places.score[ranking.leaders] - places.score
        is_lonely = self.is_top & (self.mates[ranking.reads] >= 0) & ~batch.is_long[self.mate_queries]
        is_lonely &= (places.score >= thresholds.alone[ranking.reads]) & (
            behind <= _RESCUING * batch.costs.match
        )
        is_good = places.is_final & (places.score >= thresholds.alone[ranking.reads])
        is_lonely[self.own[is_good[self.other]]] = False
        lonely = np.flatnonzero(is_lonely & (batch.queries.lengths[self.mate_queries] > 0))
        count, found = (inserts.longest - inserts.shortest) // _RESCUE_STEP + 1, []
        lowest = self.nearest - batch.queries.lengths[self.mate_queries] * self.is_forward - _RESCUE_STEP // 2
        # On a CPU the bands cost less than this pass would.
        if len(lonely) and batch.strategy == "auto" and planned_target().has_matrix_unit:
            scores = self._best_scores(lonely, lowest[lonely], (count - 1) * _RESCUE_STEP + NARROWEST_GAPPED)
            lonely = lonely[scores >= thresholds.least]
        for some in np.array_split(lonely, len(lonely) * count // _BANDS_AT_ONCE + 1) if len(lonely) else []:
            rows = some[owners(counts := np.full(len(some), count))]
            query, target = self.mate_queries[rows], places.target[rows]
            lows = lowest[rows] + _RESCUE_STEP * ranges(0, counts)
            paths = batch.aligned(
                Bands.local(batch.queries[query], batch.targets[target], lows, NARROWEST_GAPPED)
            )
            found.append(
                Places.of(paths, query, target, np.zeros(len(rows)))[paths.score >= thresholds.least]
            )
        if not any(found):
            return self
        # Of equal alignments the seeded one stays, which has votes.
        places, seeded = Places.joined([places, *found]), len(places)
        rows = np.flatnonzero(np.isin(places.query, places.query[seeded:]))
        places = places[np.delete(np.arange(len(places)), rows[is_echo(places[rows])])]
        return Pairing(Ranking(batch, places, ranking.dropped, thresholds), self.mates, inserts)

    def _best_scores(self, rows: np.ndarray, lows: np.ndarray, width: int) -> np.ndarray:
        """For the mates of these places, a score that no alignment within so many diagonals can pass."""
        batch = self.ranking.batch
        queries, targets = (
            batch.queries[self.mate_queries[rows]],
            batch.targets[self.ranking.places.target[rows]],
        )
        bounds = np.clip([lows, lows + width + queries.lengths], 0, targets.lengths)
        match, mismatch, *gaps = batch.costs
        scoring = Scoring("dna", identity_table("dna", match, mismatch).astype(np.int32), *gaps)
        return SCORES.run(Pairs(queries, targets.narrowed(*bounds), scoring))

    def choose(self) -> tuple[np.ndarray, np.ndarray]:
        """Each read's row or -1, and whether it forms a proper pair."""
        ranking, places = self.ranking, self.ranking.places
        chosen, is_proper = ranking.best(), np.zeros(len(self.mates), bool)
        behind = places.score[ranking.leaders] - places.score
        may_pair = places.is_final & (places.score >= ranking.thresholds.least)
        is_good = places.score >= ranking.thresholds.alone[ranking.reads]
        losses = behind[self.own] + behind[self.other] + self.penalties
        is_fit = may_pair[self.own] & may_pair[self.other] & (is_good[self.own] | is_good[self.other])
        is_fit &= (losses <= _UNPAIRED * ranking.batch.costs.match) & (self.own < self.other)
        own, other = self.own[is_fit], self.other[is_fit]
        order = np.lexsort((ranking.lots[other], ranking.lots[own], losses[is_fit], ranking.reads[own]))
        best = order[changes(ranking.reads[own[order]])]
        rows = np.r_[own[best], other[best]]
        chosen[ranking.reads[rows]], is_proper[ranking.reads[rows]] = rows, True
        return chosen, is_proper

    def support(self) -> np.ndarray:
        """For each place, the summed odds of its mate's places, given that one.

        Places of the mate that were dropped, or were not compared with it, count as if they lay beside it.
        """
        ranking, places, count = self.ranking, self.ranking.places, len(self.mates)
        likely = ranking.likely_scores(np.arange(len(places)), ranking.leaders)
        odds, mate = ranking.odds(places.score[ranking.leaders] - likely), self.mates[ranking.reads]
        beside = np.bincount(self.own, odds[self.other] * ranking.odds(self.penalties), len(places))
        apart = np.maximum(np.bincount(ranking.reads, odds, count), 1) * 4**-_UNPAIRED
        dropped = np.zeros(count)
        dropped[ranking.reads] = ranking.odds_of_dropped(ranking.leaders)
        uncompared = np.bincount(ranking.reads, odds * (~self.is_top | (places.votes == 0)), count)
        unknown = np.minimum(dropped[mate] + uncompared[mate] * (~self.is_top & (beside == 0)), 1)
        return np.where(mate >= 0, beside + apart[mate] + unknown, 1)
