"""Database search: prefilter, exact alignment of the survivors, and BLAST's statistics and columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.alphabets import Encoded, Spans, choose_alphabet, codes_of, encode
from tpuapps.bio.inputs import SequenceInput
from tpuapps.bio.lanes import Pairs
from tpuapps.bio.pair_scores import SCORES
from tpuapps.bio.paths import SEARCH_ALIGN
from tpuapps.bio.prefilter import PREFILTER
from tpuapps.bio.regions import Regions, Sieve, ranks_in_runs
from tpuapps.bio.scoring import Scoring, resolve_scoring
from tpuapps.bio.statistics import Statistics, statistics_for, usual_gaps
from tpuapps.runtime import explainable, spans

STANDARD_COLUMNS = (
    *("qseqid", "sseqid", "pident", "length", "mismatch", "gapopen"),
    *("qstart", "qend", "sstart", "send", "evalue", "bitscore"),
)
OTHER_COLUMNS = ("qlen", "slen", "qcovhsp", "stitle", "score", "nident", "gaps", "sstrand", "cigar")

# The prefilter's and the alignment's strategy for each of the search's.
_STRATEGIES = {
    "auto": ("auto", "auto"),
    "conv": ("conv", "wavefront"),
    "wavefront": ("conv", "wavefront"),
    "gather": ("gather", "gather"),
    "native": ("native", "native"),
}
# One window with this share of the score that the E-value asks for is always followed up.
_ENOUGH = 0.7
_SURVIVING_SHARE = 0.03
_PAIRS_AT_ONCE = 1 << 24


@explainable
def search(
    queries: SequenceInput,
    database: SequenceInput,
    evalue: float = 1e-3,
    max_hits: int = 500,
    exhaustive: bool = False,
    columns: Sequence[str] | str | None = None,
    *,
    matrix: Any = None,
    gap_open: int | None = None,
    gap_extend: int | None = None,
    match: int | None = None,
    mismatch: int | None = None,
    alphabet: str = "auto",
    strategy: str = "auto",
) -> pd.DataFrame:
    """Find the sequences of `database` that resemble each query, as a table with BLAST's columns.

    A hit is the best local alignment of a query with a sequence, and for DNA with each of its strands.
    Positions count from 1 and include their ends, and `sstart > send` on the reverse strand. Rows are in the
    order of the queries, best hit first. A trailing `*` is dropped.

    Args:
        queries: Sequences, in any form that `scores` takes.
        database: The same, or a `Database`, which is encoded only once.
        evalue: The largest E-value to report.
        max_hits: The most rows for one query.
        exhaustive: Align every pair, with no prefilter. The prefilter misses under 2% of hits at E <= 1e-10.
        columns: Names, in place of BLAST's twelve. Also offered: qlen, slen, qcovhsp, stitle, score, nident,
            gaps, sstrand, cigar, and "std" for the twelve.
        matrix: With the other scoring arguments, as in `scores`. Gap costs default to BLAST's for the matrix.
        strategy: "auto", "conv", "gather" or "native".

    >>> hits = search({"q": "MKTAYIAKQRQISFVK"}, {"a": "GGMKTAYIAKQRQLSFVKGG", "b": "PPPPWWPP"})
    >>> hits[["qseqid", "sseqid", "pident", "sstart", "send"]].values.tolist()
    [['q', 'a', 93.75, 3, 18]]
    """
    names = _column_names(columns)
    _check_options(evalue, max_hits, strategy)
    inputs = [encode(queries, "bio.search, queries"), encode(database, "bio.search, database")]
    inputs = [_without_stops(encoded) for encoded in inputs]
    if alphabet == "auto" and matrix is None:
        _check_same_kind(inputs)
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring("bio.search", inputs, alphabet=alphabet, matrix=matrix, **costs)
    usual_open, usual_extend = usual_gaps(scoring)
    scoring = replace(
        scoring,
        gap_open=usual_open if gap_open is None else scoring.gap_open,
        gap_extend=usual_extend if gap_extend is None else scoring.gap_extend,
    )
    stranded = inputs[0].spans.on_both_strands() if scoring.alphabet == "dna" else inputs[0].spans
    job = _Search(stranded, inputs[1].spans, scoring, statistics_for(scoring), evalue, *_STRATEGIES[strategy])

    regions, scores = job.all_pairs() if exhaustive else job.survivors()
    evalues = job.evalues(scores, regions)
    owners = regions.queries % max(len(inputs[0].spans), 1)
    order = np.lexsort((regions.queries, regions.targets, -scores, evalues, owners))
    order = order[ranks_in_runs(owners[order]) < max_hits]
    regions = regions.chosen(order)
    paths = SEARCH_ALIGN.run(regions.as_pairs(job.queries, job.targets, scoring), job.aligner)
    table = _columns(inputs[0], inputs[1], regions, paths)
    table |= {"evalue": evalues[order], "bitscore": job.statistics.bit_scores(scores[order])}
    return pd.DataFrame({name: table[name] for name in names})


@dataclass(frozen=True)
class _Search:
    queries: Spans
    targets: Spans
    scoring: Scoring
    statistics: Statistics
    evalue: float
    prefilter: str
    aligner: str

    def evalues(self, scores: np.ndarray, regions: Regions) -> np.ndarray:
        lengths = self.queries.lengths[regions.queries], self.targets.lengths[regions.targets]
        return self.statistics.evalues(scores, *lengths, self._letters, max(len(self.targets), 1))

    @property
    def _letters(self) -> int:
        return max(int(self.targets.lengths.sum()), 1)

    def _significant(self, regions: Regions, scores: np.ndarray) -> tuple[Regions, np.ndarray]:
        rows = np.flatnonzero((scores > 0) & (self.evalues(scores, regions) <= self.evalue))
        return regions.chosen(rows), scores[rows]

    def _scores(self, pairs: Pairs) -> np.ndarray:
        def guess() -> np.ndarray:
            """For planning only: a hit for each query."""
            scores = np.zeros(pairs.shape, np.int64)
            scores.flat[:: max(scores.size // max(len(self.queries), 1), 1)] = 1000
            return scores

        return SCORES.run(pairs, self.aligner, stand_in=guess)

    def survivors(self) -> tuple[Regions, np.ndarray]:
        space = self.statistics.k * np.maximum(self.queries.lengths, 1) * self._letters
        needed = (np.log(space) - np.log(max(self.evalue, 1e-300))) / self.statistics.decay
        sieve = Sieve(self.queries, self.targets, self.scoring, _ENOUGH * needed, self.queries.lengths + 64)
        regions = PREFILTER.run(sieve, self.prefilter, stand_in=partial(sieve.guess, _SURVIVING_SHARE))
        scores = self._scores(regions.as_pairs(self.queries, self.targets, self.scoring))
        pairs = regions.queries * len(self.targets) + regions.targets
        order = np.lexsort((-scores, pairs))
        best = order[ranks_in_runs(pairs[order]) == 0]
        return self._significant(regions.chosen(best), scores[best])

    def all_pairs(self) -> tuple[Regions, np.ndarray]:
        regions, scores = zip(*self._blocks_of_pairs(), strict=True)
        return Regions(*map(np.concatenate, zip(*regions, strict=True))), np.concatenate(scores)

    def _blocks_of_pairs(self) -> Iterator[tuple[Regions, np.ndarray]]:
        for block in spans(len(self.queries), max(_PAIRS_AT_ONCE // max(len(self.targets), 1), 1)):
            scores = self._scores(Pairs(self.queries[block], self.targets, self.scoring, crossed=True))
            for part in spans(len(scores), max(len(scores) // 16, 1)):  # E-values take many temporaries
                rows, columns = np.nonzero(scores[part])
                rows += part.start
                regions = Regions(
                    rows + block.start, columns, np.zeros_like(rows), self.targets.lengths[columns]
                )
                yield self._significant(regions, scores[rows, columns])


def _columns(queries: Encoded, targets: Encoded, regions: Regions, paths: pd.DataFrame) -> dict[str, Any]:
    found = {name: paths[name].to_numpy() for name in paths}
    is_reverse, owners = np.divmod(regions.queries, max(len(queries.spans), 1))
    lengths = queries.spans.lengths[owners]
    first, last = regions.starts + found["target_start"] + 1, regions.starts + found["target_end"]
    return {
        "qseqid": queries.ids[owners],
        "sseqid": targets.ids[regions.targets],
        "pident": 100 * found["matches"] / np.maximum(found["length"], 1),
        "length": found["length"],
        "mismatch": found["mismatches"],
        "gapopen": found["gaps"],
        "qstart": np.where(is_reverse, lengths - found["query_end"], found["query_start"]) + 1,
        "qend": np.where(is_reverse, lengths - found["query_start"], found["query_end"]),
        "sstart": np.where(is_reverse, last, first),
        "send": np.where(is_reverse, first, last),
        "qlen": lengths,
        "slen": targets.spans.lengths[regions.targets],
        "qcovhsp": (200 * (found["query_end"] - found["query_start"]) + lengths) // (2 * lengths),
        "stitle": np.array(targets.sequences.descriptions, object)[regions.targets],
        "score": found["score"],
        "nident": found["matches"],
        "gaps": found["length"] - found["matches"] - found["mismatches"],
        "sstrand": np.array(["plus", "minus"], object)[is_reverse],
        "cigar": found["cigar"],
    }


def _column_names(columns: Sequence[str] | str | None) -> list[str]:
    asked = (
        ["std"]
        if columns is None
        else columns.replace(",", " ").split()
        if isinstance(columns, str)
        else columns
    )
    names = [name for entry in asked for name in (STANDARD_COLUMNS if entry == "std" else [entry])]
    if not names or (set(names) - {*STANDARD_COLUMNS, *OTHER_COLUMNS}):
        raise ValueError(
            f"bio.search: columns is {columns!r}. Choose from {' '.join(STANDARD_COLUMNS + OTHER_COLUMNS)}."
        )
    return names


def _check_options(evalue: float, max_hits: int, strategy: str) -> None:
    if not isinstance(evalue, Real) or not evalue >= 0:
        raise ValueError(f"bio.search: evalue is {evalue!r}. Pass a number of 0 or more, such as 1e-3.")
    if not isinstance(max_hits, Integral) or max_hits < 1:
        raise ValueError(f"bio.search: max_hits is {max_hits!r}. Pass a whole number of 1 or more.")
    if strategy not in _STRATEGIES:
        raise ValueError(f"bio.search has no strategy {strategy!r}. Choose one of {list(_STRATEGIES)}.")


def _without_stops(encoded: Encoded) -> Encoded:
    whole, (stop,) = encoded.spans, codes_of("*")
    if not encoded.counts[stop]:
        return encoded
    stops = (whole.lengths > 0) & (whole.codes[whole.starts + whole.lengths - 1] == stop)
    return replace(encoded, spans=whole.narrowed(0, whole.lengths - stops))


def _check_same_kind(inputs: Sequence[Encoded]) -> None:
    """Nucleotides are also amino acids, so a search of one against the other would run, and mean nothing."""
    kinds = [choose_alphabet("auto", [encoded], "bio.search") for encoded in inputs]
    if kinds[0] != kinds[1] and inputs[kinds.index("dna")].counts.sum() >= 30:
        raise ValueError(
            f"bio.search: the queries look like {kinds[0]} and the database like {kinds[1]}. Translate the "
            "DNA first, or pass alphabet='protein' if both are proteins."
        )
