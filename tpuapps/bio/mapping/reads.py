"""Read mapping: find candidate places, align the read at each, and judge the best against the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import core
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.paths import ALIGN
from tpuapps.bio.kmers.words import KmerEncoding
from tpuapps.bio.scoring.scheme import Scoring, resolve_scoring
from tpuapps.bio.search import prefilter
from tpuapps.bio.search.regions import Anchors, PrefilterProblem, Regions, ranks_in_runs
from tpuapps.bio.sequences.alphabets import Spans, codes_of
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.core import Array
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Work, explainable, spans

_PLACES_PER_STRAND = 4
_SEED_STRIDE = 3
_HIGHEST_QUALITY = 60
_LONGEST_SHORT_READ = 500
_ALIGNERS = {"auto": "auto", "conv": "wavefront", "gather": "gather", "scatter": "gather"}


def _example() -> PrefilterProblem:
    read, reference = (
        encode("GATTACAGGCTTAACCGTAGCA", "example"),
        encode("CCGATTACAGGCTTAACCGTAGCATT", "example"),
    )
    scoring = resolve_scoring("example", [read, reference])
    return PrefilterProblem(
        read.spans, reference.spans, scoring, np.full(1, 30), np.full(1, 32), _PLACES_PER_STRAND
    )


PLACES: Operation[PrefilterProblem, Regions] = Operation("bio.map_reads.places", example=_example)
PLACES.register(prefilter.Convolution)
PLACES.register(prefilter.Gather)


@PLACES.register
class Seeds(Strategy[PrefilterProblem, Regions]):
    """Scatters the reference's k-mers into a hash table and looks up those of the reads.

    Its time grows with the sum of the two sizes, where that of scoring windows grows with their product.
    """

    name = "scatter"
    uses_one_core = True

    def work(self, problem: PrefilterProblem, target: Target) -> Work:
        reads, reference = len(problem.queries.codes), len(problem.targets.codes)
        entries = _PLACES_PER_STRAND * reference / _SEED_STRIDE * (1 + reads / (1 << 21))
        return 4 * Work(scattered=entries, gathered=entries + 2 * _PLACES_PER_STRAND * reads)

    def split(self, problem: PrefilterProblem, budget: Budget) -> list[Piece]:
        reads, reference = len(problem.queries.codes), len(problem.targets.codes)
        # Long enough that chance matches are rare, and short enough for 32 bits.
        encoding = KmerEncoding(int(np.clip(np.ceil(np.log2(max(reference, 1)) / 2) + 4, 11, 15)), "dna")
        budget.require(1 << 14)
        fitting = 1 << (budget.nbytes // 96).bit_length() - 1
        width = min(budget.bucket(reference, 1024), fitting, 1 << 23)
        height = min(budget.bucket(reads, 1024), fitting, 1 << 21)
        # The reads' reverse complements lie in descending order.
        queries = problem.queries[np.argsort(problem.queries.starts)]
        return [
            Piece(
                [
                    partial(encoding.symbols, queries, rows, height),
                    partial(encoding.symbols, problem.targets, columns, width),
                ],
                {"encoding": encoding},
                48 * (width + height),
                (rows.start, columns.start),
            )
            for columns in spans(reference, width)
            for rows in spans(reads, height)
        ]

    @staticmethod
    def kernel(reads: Array, reference: Array, *, encoding: KmerEncoding) -> Array:
        """For each k-mer of the reads, up to `_PLACES_PER_STRAND` positions in the reference, or -1."""
        (seeds,), is_seed = encoding.words(reads, core)
        (words,), is_waiting = encoding.words(reference, core)
        words, is_waiting = words[::_SEED_STRIDE], is_waiting[::_SEED_STRIDE]
        bits, entries = (2 * len(words)).bit_length(), core.iota(len(words))

        def slots(values: Array) -> Array:
            return core.astype(core.astype(values, np.uint32) * np.uint32(2654435761) >> 32 - bits, np.int32)

        found = []
        for _ in range(_PLACES_PER_STRAND):
            # Each round seats the first entry that still waits for its slot: a repeat, or a collision.
            empty = core.full(1 << bits, len(words), np.int32)
            table = core.scatter(empty, core.where(is_waiting, slots(words), -1), entries, "min")
            is_waiting = is_waiting & (core.gather(table, slots(words)) != entries)
            entry = core.gather(table, slots(seeds))
            is_match = is_seed & (entry < len(words)) & (core.gather(words, entry) == seeds)
            found.append(core.where(is_match, entry * _SEED_STRIDE, -1))
        return core.stack(found)

    def combine(self, problem: PrefilterProblem, outputs: Outputs) -> Regions:
        return problem.merge(self._anchors(problem, outputs))

    def _anchors(self, problem: PrefilterProblem, outputs: Outputs) -> Iterator[Anchors]:
        order = np.lexsort((problem.queries.lengths, problem.queries.starts))
        starts = problem.queries.starts[order]
        for piece, output in outputs:
            found = np.asarray(output)
            hits = np.flatnonzero(found >= 0)
            seeds = hits % found.shape[1] + piece.where[0]
            places = found.ravel()[hits].astype(np.int64) + piece.where[1]
            queries = order[np.searchsorted(starts, seeds, "right") - 1]
            targets = np.searchsorted(problem.targets.starts, places, "right") - 1
            diagonals = places - problem.targets.starts[targets] - (seeds - problem.queries.starts[queries])
            yield Anchors(queries, targets, diagonals, diagonals, np.ones_like(hits))


@explainable
def map_reads(
    reads: SequenceInput,
    reference: SequenceInput,
    min_score: float = 30,
    *,
    match: float | None = None,
    mismatch: float | None = None,
    gap_open: float | None = None,
    gap_extend: float | None = None,
    strategy: str = "auto",
) -> pd.DataFrame:
    """Each read's best place on either strand of a reference, as a table with a row for every read.

    The columns are read, mapped, target, start, end, strand, score, mapq and cigar. Positions are 0-based and
    half-open. `cigar` runs along the forward strand, with `S` for clipped ends. `mapq` is 0 when another
    place is as good, and at most 60. A read with no local alignment of `min_score` has `mapped=False`,
    positions of -1, and no target, strand or CIGAR. Scoring is that of `scores` for DNA. `strategy` is
    "auto", "conv" or "gather" (ungapped windows), or "scatter" (exact seeds).

    >>> table = map_reads("TGCTACGGTTAAGCCTGTAATC", {"chr": "CCGATTACAGGCTTAACCGTAGCATT"})
    >>> table[["target", "start", "end", "strand", "cigar"]].values.tolist()
    [['chr', 2, 24, '-', '22=']]
    """
    if not isinstance(min_score, Real) or not 0 < min_score < np.inf:
        raise ValueError(f"bio.map_reads: min_score is {min_score!r}. Pass a positive number, such as 30.")
    if strategy not in _ALIGNERS:
        raise ValueError(f"bio.map_reads has no strategy {strategy!r}. Choose one of {list(_ALIGNERS)}.")
    inputs = [encode(reads, "bio.map_reads, reads"), encode(reference, "bio.map_reads, reference")]
    for encoded in inputs:
        encoded.check_alphabet("dna")
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring("bio.map_reads", inputs, alphabet="dna", **costs)
    per_match = max(int(scoring.table[(*codes_of("AA"),)]), 1)
    lowest = min_score * scoring.scale
    count, queries, targets = len(inputs[0].spans), inputs[0].spans.on_both_strands(), inputs[1].spans

    # Candidates are always found with the default scoring, whose range suits the windows.
    enough, margins = np.full(len(queries), 2 * lowest / per_match), 24 + queries.lengths // 16
    plain = resolve_scoring("bio.map_reads", [], alphabet="dna")
    problem = PrefilterProblem(queries, targets, plain, enough, margins, _PLACES_PER_STRAND)
    regions = PLACES.run(problem, strategy, stand_in=partial(problem.guess, 0.5 / max(len(targets), 1)))
    regions, places = _aligned_whole(problem, regions, scoring, _ALIGNERS[strategy], lowest)
    stretches = regions.as_pairs(queries, targets, scoring).targets
    places["is_reverse"], places["read"] = np.divmod(regions.queries, max(count, 1))
    places["target"], places["margin"] = regions.targets, margins[regions.queries]
    places["start"], places["end"] = (
        regions.starts + places[name] for name in ("target_start", "target_end")
    )

    best, runner_up = _best_and_next(places[places["score"] >= lowest])
    runner_up = np.where(_is_repeated(best, stretches), best["score"].to_numpy(), runner_up)
    # As in BWA, each matching letter of lead makes the best place four times as likely: 6 on the Phred scale.
    lead = (best["score"].to_numpy() - np.maximum(runner_up, lowest - per_match)) / per_match
    cigars = best["query_start"], best["cigar"], queries.lengths[best["read"]] - best["query_end"]
    found = {
        "mapped": (True, False),
        "target": (inputs[1].ids[best["target"]], None),
        "start": (best["start"], -1),
        "end": (best["end"], -1),
        "strand": (np.array(["+", "-"], object)[best["is_reverse"]], None),
        "score": (scoring.unscaled(best["score"].to_numpy()), 0 if scoring.scale == 1 else 0.0),
        "mapq": (np.minimum(np.rint(6.02 * lead), _HIGHEST_QUALITY), 0),
        "cigar": (list(map(_with_clips, *(part.tolist() for part in cigars))), None),
    }
    table: dict[str, Any] = {"read": inputs[0].ids}
    for name, (values, unmapped) in found.items():
        table[name] = np.full(count, unmapped)
        table[name][best["read"]] = values
    return pd.DataFrame(table)


def _aligned_whole(
    problem: PrefilterProblem, regions: Regions, scoring: Scoring, strategy: str, lowest: float
) -> tuple[Regions, pd.DataFrame]:
    """Align each region. Where a long deletion takes the read past a region's end, widen it and repeat."""
    places = _aligned(regions.as_pairs(problem.queries, problem.targets, scoring), strategy, lowest)
    first = regions.starts + (places["target_start"] - places["query_start"]).to_numpy()
    last = regions.starts + (places["target_end"] - places["query_end"]).to_numpy()
    first = np.maximum(first, 0)
    last = np.minimum(
        last + problem.queries.lengths[regions.queries], problem.targets.lengths[regions.targets]
    )
    is_cut = ((first < regions.starts) | (last > regions.ends)) & (places["score"].to_numpy() >= lowest)
    if is_cut.any():
        margins = problem.margins[regions.queries]
        starts = np.clip(first - margins, 0, regions.starts)
        ends = np.clip(last + margins, regions.ends, problem.targets.lengths[regions.targets])
        regions = regions._replace(
            starts=np.where(is_cut, starts, regions.starts), ends=np.where(is_cut, ends, regions.ends)
        )
        cut = np.flatnonzero(is_cut)
        again = ALIGN.run(regions.chosen(cut).as_pairs(problem.queries, problem.targets, scoring), strategy)
        places = pd.concat([places[~is_cut], again.set_axis(cut)]).sort_index()
    return regions, places


def _aligned(pairs: Pairs, strategy: str, lowest: float) -> pd.DataFrame:
    """Each pair's alignment. One that scores under `lowest` may lack all but its score and its ends.

    Most short reads have no gap. One pass settles those, and only the others pay for a traceback.
    """
    short = np.flatnonzero(pairs.queries.lengths <= _LONGEST_SHORT_READ)
    if not len(short):
        return ALIGN.run(pairs, strategy)
    found = ALIGN.run(replace(pairs.chosen(short), traces_gaps=False), strategy).set_axis(short)
    settled = found[(found["length"] > 0) | (found["score"] < lowest)]
    if len(settled) == len(pairs.queries):
        return settled
    ends = np.stack([pairs.queries.lengths, pairs.targets.lengths])
    ends[:, short] = found[["query_end", "target_end"]].to_numpy().T
    rest = np.setdiff1d(np.arange(len(pairs.queries)), settled.index)
    cut = Pairs(pairs.queries.narrowed(0, ends[0]), pairs.targets.narrowed(0, ends[1]), pairs.scoring)
    return pd.concat([settled, ALIGN.run(cut.chosen(rest), strategy).set_axis(rest)]).sort_index()


def _best_and_next(places: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Each read's best place, and the best score at any other place."""
    places = places.sort_values(["read", "score", "target", "start"], ascending=[True, False, True, True])
    ranks = ranks_in_runs(places["read"].to_numpy())
    leaders = np.arange(len(places)) - ranks

    def from_leader(values: pd.Series) -> np.ndarray:
        return np.abs(values.to_numpy() - values.to_numpy()[leaders])

    # Overlapping regions can find one alignment twice.
    is_elsewhere = from_leader(2 * places["target"] + places["is_reverse"]) > 0
    is_elsewhere |= from_leader(places["start"] - places["query_start"]) > places["margin"].to_numpy()
    others = np.where(is_elsewhere, places["score"], 0)
    return places[ranks == 0], np.maximum.reduceat(others, np.flatnonzero(ranks == 0))


def _is_repeated(places: pd.DataFrame, regions: Spans) -> np.ndarray:
    """Whether each place's letters recur in its region, whose one alignment would hide the other copy."""
    text, chosen = regions.codes.tobytes(), regions[places.index.to_numpy()]
    starts, ends = (chosen.starts + places[name].to_numpy() for name in ("target_start", "target_end"))
    bounds = np.c_[chosen.starts, starts, ends, chosen.starts + chosen.lengths].tolist()
    repeated = [
        text.find(text[start:end], first, last) != text.rfind(text[start:end], first, last)
        for first, start, end, last in bounds
    ]
    return np.array(repeated, bool)


def _with_clips(before: int, cigar: str, after: int) -> str:
    return f"{before}S" * (before > 0) + cigar + f"{after}S" * (after > 0)
