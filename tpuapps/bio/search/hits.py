"""Finding each query's best hits in a database, a part at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.scoring.statistics import Statistics
from tpuapps.bio.search import prefilter, seeds  # noqa: F401 (they register the prefilter's strategies)
from tpuapps.bio.search.alignments import Aligner, Alignments, Side
from tpuapps.bio.search.columns import Table, comparison, coverage, positions
from tpuapps.bio.search.regions import PREFILTER, Candidates, PrefilterProblem, Regions, ranks_in_runs
from tpuapps.bio.search.targets import Reading, Targets
from tpuapps.bio.sequences.alphabets import Encoded, Spans
from tpuapps.bio.sequences.database import Partitioned, Shard, encode_part
from tpuapps.bio.sequences.translation import FRAMES
from tpuapps.runtime import settings, spans
from tpuapps.runtime.executors.partitions import map_partitions, partition_workers
from tpuapps.runtime.planning.plans import current_explanation

# One ungapped alignment with this share of the score that the E-value asks for is always followed up.
_ENOUGH = 0.7
_SURVIVING_SHARE = 0.01
_LEAST_PAIRS, _MOST_PAIRS = 1 << 16, 1 << 24
_PAIR_BYTES = 32
_LEAST_SHARE = 1 << 12
_CELLS_PER_PAIR = 1 << 19  # for which a prefilter holds as much as an exhaustive search does for one pair


class Strategies(NamedTuple):
    mask: str
    prefilter: str
    composition: str
    align: str


@dataclass(frozen=True)
class Search:
    """What is the same for all parts of a database. `target_count` and `letters` are those of the whole."""

    scoring: Scoring
    statistics: Statistics
    readings: tuple[Reading, Reading]
    composition: bool
    exhaustive: bool
    evalue: float
    max_hits: int
    max_hsps: int | None
    columns: Sequence[str]
    target_count: int
    letters: int
    strategies: Strategies

    def run(self, queries: Spans, database: Encoded | Partitioned) -> Table:
        """In the order of the queries, best target first. "query" and "target" number the sequences."""
        if isinstance(database, Encoded):
            return self._best(self._hits(queries, 0, database, 0))
        tasks = [(queries[shard.rows], shard) for shard in database.shards(queries)]
        return self._best(map_partitions("bio.search", self._search_shard, tasks))

    def _search_shard(self, task: tuple[Spans, Shard]) -> Table:
        queries, (rows, columns, part, residents) = task
        return self._best(self._hits(queries, rows.start, encode_part(part, residents), columns.start))

    def _best(self, parts: Iterable[Table]) -> Table:
        """Thin the hits out whenever they have doubled, so that they stay near the result's size."""
        held: list[Table] = []
        room = 0
        for part in parts:
            held.append(part)
            room -= len(part["query"])
            if room < 0:
                held = [self._thinned(held)]
                room = len(held[0]["query"])
        return held[0] if len(held) == 1 else self._thinned(held)

    def _thinned(self, parts: list[Table]) -> Table:
        """A pair's rows are together and best first, and stay so."""
        table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        queries, targets = table["query"], table["target"]
        pairs = _pair_numbers(queries, targets)
        best = np.searchsorted(pairs, pairs)
        order = np.lexsort((targets, -table["bitscore"][best], table["evalue"][best], queries))
        pairs, queries = _pair_numbers(queries[order], targets[order]), queries[order]
        order = order[pairs - pairs[np.searchsorted(queries, queries)] < self.max_hits]
        return {name: column[order] for name, column in table.items()}

    def _frames(self, side: int) -> tuple[int, ...]:
        """The frames in which the queries (0) or the targets (1) are read, as BLAST numbers them."""
        if self.readings[side].genetic_code is not None:
            return FRAMES
        if self.scoring.alphabet == "dna":
            return (1,) if side else (1, -1)
        return (1 if self.readings[1 - side].genetic_code is None else 0,)

    def _hits(
        self, queries: Spans, first_query: int, database: Encoded, first_target: int
    ) -> Iterator[Table]:
        targets, limit = Targets.of(database, self.readings[1], self.strategies.mask), settings().memory_limit
        most = _MOST_PAIRS if limit is None else min(max(limit // _PAIR_BYTES, _LEAST_PAIRS), _MOST_PAIRS)
        if self.exhaustive:
            pairs = np.full(len(queries), float(len(targets) * len(self._frames(0))))
        else:
            pairs = (
                queries.lengths
                * (1 + len(self._frames(0)[1:2]))
                * (1 + targets.letters.total / _CELLS_PER_PAIR)
            )
        for rows in np.split(np.arange(len(queries)), np.flatnonzero(np.diff(np.cumsum(pairs) // most)) + 1):
            block = queries[rows].compacted()
            aligner = self._aligner(block, targets)
            candidates, screens = self._candidates(aligner, targets)
            shares = range(_share_count(candidates))
            job = partial(self._aligned, aligner, block, database, screens, candidates, len(shares))
            for table in map_partitions("bio.search", job, shares) if len(shares) > 1 else map(job, shares):
                yield table | {
                    "query": rows[table["query"]] + first_query,
                    "target": table["target"] + first_target,
                }

    def _aligned(
        self,
        aligner: Aligner,
        queries: Spans,
        database: Encoded,
        screens: bool,
        candidates: Candidates,
        count: int,
        share: int,
    ) -> Table:
        if count > 1:
            candidates = candidates.chosen(candidates.regions.queries % len(queries) % count == share)
        found = aligner.distinct(candidates, self.max_hsps, screens=screens)
        return self._table(found, aligner, queries, database)

    def _aligner(self, queries: Spans, targets: Targets) -> Aligner:
        reading, letters = self.readings[0], self.readings[0].letters(queries)
        letters = letters.on_both_strands() if reading.alphabet == "dna" else letters

        def evalues(regions: Regions, scores: np.ndarray) -> np.ndarray:
            lengths = letters.lengths[regions.queries], targets.letters.lengths[regions.targets]
            return self.statistics.evalues(scores, *lengths, self.letters, self.target_count)

        return Aligner(
            Side(letters, reading.text(letters, self.strategies.mask), reading.genetic_code is not None),
            Side(targets.letters, targets.masked, targets.reading.genetic_code is not None),
            self.scoring,
            evalues,
            self.evalue,
            self.strategies.align,
            self.strategies.composition if self.composition else None,
        )

    def _candidates(self, aligner: Aligner, targets: Targets) -> tuple[Candidates, bool]:
        """The regions to align, and whether most of them will hold nothing."""
        queries = aligner.queries.masked
        if self.exhaustive:
            scores, parts = aligner.scores(Pairs(queries, targets.masked, self.scoring, crossed=True)), []
            for part in spans(len(scores), max(len(scores) // 16, 1)):  # E-values take many temporaries
                rows, columns = np.nonzero(scores[part])
                regions = Regions.whole(rows + part.start, columns, queries, targets.letters)
                parts.append(regions.chosen(aligner.is_promising(regions, scores[part][rows, columns])))
            return Candidates(Regions.joined(parts)), False
        space = self.statistics.k * np.maximum(queries.lengths, 1) * self.letters
        needed = (np.log(space) - np.log(max(self.evalue, 1e-3))) / self.statistics.decay
        problem = PrefilterProblem(
            queries, targets, self.scoring, _ENOUGH * needed, self.letters, keeps_anchors=True
        )
        found = PREFILTER.run(
            problem, self.strategies.prefilter, stand_in=partial(problem.guess, _SURVIVING_SHARE)
        )
        return found, found.anchors is not None and bool(found.anchors.blur.any())

    def _table(self, found: Alignments, aligner: Aligner, queries: Spans, database: Encoded) -> Table:
        boxes, evalues = found.boxes, aligner.evalues(found.boxes, found.scores)
        query_frames, rows = np.divmod(boxes.queries, max(len(queries), 1))
        target_frames, columns = np.divmod(boxes.targets, max(len(database), 1))
        ties = boxes.query_starts, boxes.target_starts, target_frames, query_frames
        order = np.lexsort((*ties, -found.scores, evalues, columns, rows))
        pairs = _pair_numbers(rows[order], columns[order])
        if self.max_hsps is not None:
            order, pairs = (x[ranks_in_runs(pairs) < self.max_hsps] for x in (order, pairs))
        found, rows, columns = found.chosen(order), rows[order], columns[order]
        table = {"query": rows, "target": columns, "evalue": evalues[order]}
        table |= {
            "bitscore": self.statistics.bit_scores(found.scores),
            "score": (found.scores + 0.5).astype(np.int64),
        }
        for side, (prefix, lengths, frames, (starts, ends)) in enumerate(
            [
                ("q", queries.without_stops().lengths[rows], query_frames, found.boxes[2:4]),
                ("s", database.spans[columns].without_stops().lengths, target_frames, found.boxes[4:]),
            ]
        ):
            frames, step = (
                np.array(self._frames(side))[frames[order]],
                1 if self.readings[side].genetic_code is None else 3,
            )
            first, last = positions(starts, ends, frames, lengths, step)
            table |= {
                f"{prefix}start": first,
                f"{prefix}end": last,
                f"{prefix}frame": frames,
                f"{prefix}len": lengths,
            }
        # Between two DNAs, BLAST shows the query's own strand.
        is_turned = (table["qframe"] < 0) & (self.scoring.alphabet == "dna")
        for one, other in (("qstart", "qend"), ("sstart", "send"), ("qframe", "sframe")):
            table[one], table[other] = np.where(
                is_turned, [table[other], table[one]], [table[one], table[other]]
            )
        table["sstrand"] = np.array(["plus", "minus"], object)[(table["sframe"] < 0).astype(int)]
        for name, texts in (("sseqid", database.sequences.ids), ("stitle", database.sequences.descriptions)):
            table[name] = np.array([texts[column] for column in columns.tolist()], object)
        table["saccver"] = table["sseqid"]
        table |= coverage(table, pairs)
        table |= comparison(
            found, aligner.queries.letters, aligner.targets.letters, self.scoring, is_turned, self.columns
        )
        return {
            name: table[name] for name in {"query", "target", "evalue", "bitscore", *self.columns} & {*table}
        }


def _share_count(candidates: Candidates) -> int:
    """Many regions are dealt out by query, so that one thread's kernels run while another is in Python."""
    workers = partition_workers() if settings().cluster is None and current_explanation() is None else 1
    count = len(candidates.regions.queries) // (_LEAST_SHARE * workers) * workers
    return max(count, 1) if workers > 1 else 1


def _pair_numbers(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Numbers the runs of rows that have the same query and target."""
    return np.cumsum((np.diff(queries, prepend=-1) != 0) | (np.diff(targets, prepend=-1) != 0))
