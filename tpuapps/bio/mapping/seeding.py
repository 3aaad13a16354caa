"""From the seeds of reads to their gapless matches in the reference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpuapps.bio.mapping.bands import EXTEND, BandProblem, Bands, Costs, Paths
from tpuapps.bio.mapping.groups import changes, leaders, owners, ranges
from tpuapps.bio.mapping.index import LOOK_UP, Index, Seeds
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.runtime import settings

LONGEST_SHORT_READ = 512
_WINDOW = 128  # a long read is matched a window at a time
_LONG_STRIDE = 5
_HITS_PER_LETTER, _LEAST_HITS = 7, 1024
_SAMPLED_HITS = 256
_MOST_HITS, _BYTES_PER_HIT = 1 << 21, 512
_DIAGONAL_BITS = 38
_SPACING = 2 * LONGEST_SHORT_READ  # between targets, so that no diagonal meets two


class CrowdedError(Exception):
    """The reads have more hits than should be held at once, so fewer must be taken."""


@dataclass(frozen=True, eq=False)
class Places(Paths):
    """Alignments of queries, with positions on the query's strand and in the target.

    - `votes`: how many seeds, counted as if none overlapped, hit here and had all their hits followed.
    - `estimate`: the score of the gapless matches and their chaining.
    - `is_final`: whether gaps were tried, or could not help.
    """

    query: np.ndarray
    target: np.ndarray
    votes: np.ndarray
    estimate: np.ndarray
    is_final: np.ndarray

    @classmethod
    def of(cls, paths: Paths, query: np.ndarray, target: np.ndarray, votes: np.ndarray) -> Places:
        found = paths.score, paths.query_start, paths.query_end, paths.start, paths.end, paths.runs
        return cls(*found, query, target, votes, paths.score, np.ones(len(query), bool))


@dataclass(frozen=True, eq=False)
class Batch:
    """Some reads and what they are mapped to. Query `r` is read `r`, and `count + r` its other strand."""

    queries: Spans
    targets: Spans
    index: Index
    costs: Costs
    strategy: str

    @property
    def count(self) -> int:
        return len(self.queries) // 2

    @cached_property
    def is_long(self) -> np.ndarray:
        return self.queries.lengths > LONGEST_SHORT_READ

    def aligned(self, bands: Bands) -> Paths:
        return EXTEND.run(BandProblem(bands, self.costs), self.strategy)

    def on_the_read(self, query: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Starts and ends in queries, as those in the reads as they were given."""
        lengths = self.queries.lengths[query]
        return np.where(query < self.count, [start, end], [lengths - end, lengths - start])


class Dropped(NamedTuple):
    """For each read, the copies that seeding passed over, and for a long one that share of its seeds."""

    copies: np.ndarray
    share: np.ndarray


def gapless_matches(batch: Batch) -> tuple[Places, Dropped]:
    """The best match on each diagonal that a seed hits, and what was passed over.

    A short read's first seeds do not overlap, so they miss only places that differ in every one of them.
    Where such a place could rival the best, the read is seeded again, densely.
    """
    lengths, k, (match, mismatch, *_) = batch.queries.lengths, batch.index.k, batch.costs
    windows = _Windows(batch)
    keys, votes, dropped = windows.hits(np.arange(len(lengths)), np.where(batch.is_long, _LONG_STRIDE, k))
    places = windows.matches(keys, votes)

    best = np.zeros(batch.count, np.int64)
    np.maximum.at(best, places.query % batch.count, places.score)
    is_doubtful = np.tile(best, 2) <= match * lengths - (match - mismatch) * (lengths // k - 2)
    if len(again := np.flatnonzero(is_doubtful & ~batch.is_long)):
        more, votes, also_dropped = windows.hits(again, np.maximum(lengths[again] // 64, 1))
        is_new = np.append(keys, -1)[np.searchsorted(keys, more)] != more
        places = Places.joined([places, windows.matches(more[is_new], votes[is_new])])
        dropped = np.maximum(dropped, also_dropped)
    return places, Dropped(*np.reshape(dropped, (2, 2, -1)).max(axis=1))


class _Windows:
    """The stretches of the queries that are matched without gaps. A key names a window and a diagonal."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.counts = np.where(batch.is_long, -(-batch.queries.lengths // _WINDOW), 1)
        self.firsts, self.queries = np.cumsum(self.counts) - self.counts, owners(self.counts)
        self.origins = batch.targets.starts + _SPACING * np.arange(len(batch.targets))

    def hits(self, chosen: np.ndarray, strides: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted keys that seeds hit, their votes, and the fields of `Dropped` for each query."""
        batch, queries, k = self.batch, self.batch.queries[chosen], self.batch.index.k
        sizes = np.where(queries.lengths >= k, -((k - queries.lengths) // strides) + 1, 0)
        seeded = owners(sizes)
        starts = ranges(0, sizes) * strides[seeded] + queries.starts[seeded]
        starts[np.cumsum(sizes)[sizes > 0] - 1] = (queries.starts + queries.lengths - k)[sizes > 0]
        firsts, counts = LOOK_UP.run(
            Seeds(queries.codes, starts, batch.index), batch.strategy, stand_in=lambda: _guess(batch, starts)
        )
        found = np.flatnonzero(counts)
        query, firsts = chosen[seeded[found]], firsts[found]
        offsets = starts[found] - batch.queries.starts[query]
        counts, dropped, is_sampled = _rarest(query, counts[found].astype(np.int64), batch.queries.lengths)
        fitting = (settings().memory_limit or np.inf) / _BYTES_PER_HIT
        if counts.sum() > min(_MOST_HITS, max(fitting, 16 * _LEAST_HITS)) and batch.count > 2:
            raise CrowdedError

        window = offsets // _WINDOW * batch.is_long[query]
        keys = (
            (self.firsts[query] + window << _DIAGONAL_BITS) + LONGEST_SHORT_READ - offsets + window * _WINDOW
        )
        positions = batch.index.positions[ranges(firsts, counts)]
        keys = np.repeat(keys, counts) + positions
        if len(batch.targets) > 1:
            keys += _SPACING * (np.searchsorted(batch.targets.starts, positions, "right") - 1)
        keys, votes = np.unique(keys, return_counts=True)
        weights = np.zeros(len(batch.queries))
        weights[chosen] = strides / k
        # In a long satellite, a read's errors alone make some rare seeds that chain up.
        followed, seen = (np.bincount(query, hits, len(weights)) for hits in (counts > 0, None))
        share = batch.is_long * (seen - followed) / np.maximum(seen, 1)
        weights *= (1 - share) * ~is_sampled
        return keys, votes * weights[self.queries[keys >> _DIAGONAL_BITS]], np.stack([dropped, share])

    def matches(self, keys: np.ndarray, votes: np.ndarray) -> Places:
        batch, (window, diagonals) = self.batch, np.divmod(keys, 1 << _DIAGONAL_BITS)
        query, target = self.queries[window], np.searchsorted(self.origins, diagonals, "right") - 1
        queries, starts = batch.queries[query], (window - self.firsts[query]) * _WINDOW
        ends = starts + np.where(batch.is_long[query], _WINDOW + batch.index.k - 1, LONGEST_SHORT_READ)
        queries = queries.narrowed(starts, np.minimum(ends, queries.lengths))
        lows = diagonals - self.origins[target] - LONGEST_SHORT_READ
        paths = batch.aligned(Bands.local(queries, batch.targets[target], lows, 1))
        paths = replace(paths, query_start=paths.query_start + starts, query_end=paths.query_end + starts)
        return Places.of(paths, query, target, votes)


def _guess(batch: Batch, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a plan: about one hit for each read."""
    step = max(len(starts) // batch.count, 1)
    return np.zeros(len(starts), np.int64), (np.arange(len(starts)) % step == 0) * min(
        len(batch.index.words), 1
    )


def _rarest(query: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """How many hits of each seed to follow: all those of a query's rarest seeds, as far as its budget goes.

    Also gives, for each query, the hits of the rarest seed that was dropped, and whether that was the rarest
    of all. Then a sample of its hits is followed.
    """
    budgets = np.maximum(_HITS_PER_LETTER * lengths, _LEAST_HITS)
    dropped, is_sampled = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), bool)
    crowded = np.flatnonzero((np.bincount(query, counts, len(lengths)) > budgets)[query])
    order = crowded[np.lexsort((counts[crowded], query[crowded]))]
    query, sizes = query[order], counts[order]
    is_first, before = changes(query), np.cumsum(sizes) - sizes
    is_over = before + sizes - before[leaders(is_first)] > budgets[query]
    is_rarest_over = is_over & changes(query, is_over)
    dropped[query[is_rarest_over]] = sizes[is_rarest_over]
    is_sampled[query[is_over & is_first]] = True
    counts[order] = np.where(is_over, _SAMPLED_HITS * is_first, sizes)
    return counts, dropped, is_sampled
