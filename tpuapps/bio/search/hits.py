"""Finding each query's best hits in a database: the prefilter, exact scores, and their E-values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.scoring.statistics import Statistics
from tpuapps.bio.search.prefilter import PREFILTER
from tpuapps.bio.search.regions import PrefilterProblem, Regions, ranks_in_runs
from tpuapps.bio.sequences.alphabets import Encoded, Spans, spans_of
from tpuapps.bio.sequences.database import Partitioned, Shard
from tpuapps.bio.sequences.records import Sequences, join_chunks
from tpuapps.runtime import Residents, settings, spans
from tpuapps.runtime.executors.partitions import map_partitions

# One window with this share of the score that the E-value asks for is always followed up.
_ENOUGH = 0.7
_SURVIVING_SHARE = 0.03
_LEAST_PAIRS, _MOST_PAIRS = 1 << 16, 1 << 24
_PAIR_BYTES = 32


class Hits(NamedTuple):
    """Pairs within the E-value. They hold all that is needed of their targets, so those can be let go.

    `regions` are the letters to align, and `starts` their places in the targets.
    """

    queries: np.ndarray
    targets: np.ndarray
    scores: np.ndarray
    evalues: np.ndarray
    starts: np.ndarray
    target_lengths: np.ndarray
    ids: np.ndarray
    titles: np.ndarray
    regions: Spans


@dataclass(frozen=True)
class Search:
    """What is the same for all parts of a database. `target_count` and `letters` are those of the whole.

    Queries from `query_count` on are reverse complements. Without a `prefilter`, every pair is scored.
    """

    scoring: Scoring
    statistics: Statistics
    evalue: float
    max_hits: int
    query_count: int
    target_count: int
    letters: int
    prefilter: str | None
    aligner: str

    def run(self, queries: Spans, database: Encoded | Partitioned) -> Hits:
        """In the order of the queries, best hit first."""
        if isinstance(database, Encoded):
            return self._best(
                self._hits(queries, 0, database.sequences, database.spans, 0, database.residents)
            )
        tasks = [(queries[shard.rows], shard) for shard in database.shards(queries)]
        return self._best(map_partitions("bio.search", self._search_shard, tasks))

    def _search_shard(self, task: tuple[Spans, Shard]) -> Hits:
        queries, (rows, columns, part, residents) = task
        sequences = join_chunks(part())
        targets, residents = spans_of(sequences), residents or Residents()
        return self._best(self._hits(queries, rows.start, sequences, targets, columns.start, residents))

    def _best(self, parts: Iterable[Hits]) -> Hits:
        """Thin the hits out whenever they have doubled, so that they stay near the result's size."""
        held: list[Hits] = []
        room = 0
        for part in parts:
            held.append(part)
            room -= len(part.queries)
            if room < 0:
                held = [self._thinned(held)]
                room = len(held[0].queries)
        return held[0] if len(held) == 1 else self._thinned(held)

    def _thinned(self, parts: list[Hits]) -> Hits:
        *columns, regions = zip(*parts, strict=True)
        hits = Hits._make([*map(np.concatenate, columns), Spans.joined(regions)])
        owners = hits.queries % self.query_count
        order = np.lexsort((hits.queries, hits.targets, -hits.scores, hits.evalues, owners))
        order = order[ranks_in_runs(owners[order]) < self.max_hits]
        return Hits._make([*(column[order] for column in hits[:-1]), hits.regions[order].compacted()])

    def _hits(
        self,
        queries: Spans,
        first_query: int,
        names: Sequences,
        targets: Spans,
        first_target: int,
        residents: Residents,
    ) -> Iterator[Hits]:
        targets, limit = targets.without_stops(), settings().memory_limit
        pairs = _MOST_PAIRS if limit is None else min(max(limit // _PAIR_BYTES, _LEAST_PAIRS), _MOST_PAIRS)
        ids, titles = np.array(names.ids, object), np.array(names.descriptions, object)
        for block in spans(len(queries), max(pairs // max(len(targets), 1), 1)):
            for regions, scores in self._scored(queries[block], targets, residents):
                lengths = queries.lengths[block][regions.queries], targets.lengths[regions.targets]
                evalues = self.statistics.evalues(scores, *lengths, self.letters, self.target_count)
                rows = np.flatnonzero((scores > 0) & (evalues <= self.evalue))
                found = regions.chosen(rows)
                yield Hits(
                    found.queries + first_query + block.start,
                    found.targets + first_target,
                    scores[rows],
                    evalues[rows],
                    found.starts,
                    targets.lengths[found.targets],
                    ids[found.targets],
                    titles[found.targets],
                    targets[found.targets].narrowed(found.starts, found.ends).compacted(),
                )

    def _scored(
        self, queries: Spans, targets: Spans, residents: Residents
    ) -> Iterator[tuple[Regions, np.ndarray]]:
        if self.prefilter is not None:
            yield self._survivors(queries, targets, residents, self.prefilter)
            return
        scores = self._scores(Pairs(queries, targets, self.scoring, crossed=True))
        for part in spans(len(scores), max(len(scores) // 16, 1)):  # E-values take many temporaries
            rows, columns = np.nonzero(scores[part])
            rows += part.start
            yield Regions(rows, columns, np.zeros_like(rows), targets.lengths[columns]), scores[rows, columns]

    def _survivors(
        self, queries: Spans, targets: Spans, residents: Residents, strategy: str
    ) -> tuple[Regions, np.ndarray]:
        """The best region of each pair that passes the prefilter, and its score."""
        space = self.statistics.k * np.maximum(queries.lengths, 1) * self.letters
        needed = (np.log(space) - np.log(max(self.evalue, 1e-300))) / self.statistics.decay
        problem = PrefilterProblem(
            queries, targets, self.scoring, _ENOUGH * needed, queries.lengths + 64, residents=residents
        )
        regions = PREFILTER.run(problem, strategy, stand_in=partial(problem.guess, _SURVIVING_SHARE))
        scores = self._scores(regions.as_pairs(queries, targets, self.scoring))
        pairs = regions.queries * len(targets) + regions.targets
        order = np.lexsort((-scores, pairs))
        best = order[ranks_in_runs(pairs[order]) == 0]
        return regions.chosen(best), scores[best]

    def _scores(self, pairs: Pairs) -> np.ndarray:
        def guess() -> np.ndarray:
            """For planning only: a hit for each query."""
            scores = np.zeros(pairs.shape, np.int64)
            scores.flat[:: max(scores.size // pairs.distinct_queries, 1)] = 1000
            return scores

        return SCORES.run(pairs, self.aligner, stand_in=guess)
