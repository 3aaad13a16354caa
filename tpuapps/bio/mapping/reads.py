"""Read mapping: the public function, which takes the reads through the stages a batch at a time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.align.paths import CLIP, cigar_strings
from tpuapps.bio.mapping.bands import Costs
from tpuapps.bio.mapping.candidates import candidates
from tpuapps.bio.mapping.groups import Columns, changes, flattened, owners
from tpuapps.bio.mapping.index import Index, index_of
from tpuapps.bio.mapping.mates import are_mates, check_in_step, first_mates
from tpuapps.bio.mapping.pairs import Inserts, Pairing, confident_sizes
from tpuapps.bio.mapping.quality import Ranking, Thresholds
from tpuapps.bio.mapping.seeding import Batch, CrowdedError, gapless_matches
from tpuapps.bio.scoring.scheme import Scoring, resolve_scoring
from tpuapps.bio.sequences.alphabets import Encoded, Spans, codes_of
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.runtime import explainable, host_memory, settings
from tpuapps.runtime.executors.partitions import map_partitions

# For each name, the strategy of the index and that of the other stages.
_STRATEGIES = {"auto": ("auto", "auto"), "native": ("host", "native")} | dict.fromkeys(
    ("gather", "conv", "scatter"), ("sort", "gather")
)
_MOST_LETTERS, _LEAST_LETTERS, _BYTES_PER_LETTER = 1 << 21, 1 << 16, 256
_SAMPLED_PAIRS = 2048
_UNMAPPED: dict[str, Any] = {
    "mapped": False,
    "target": -1,
    "start": -1,
    "end": -1,
    "strand": None,
    "score": 0,
    "mapq": 0,
    "cigar": None,
}

Found = dict[str, np.ndarray]


@explainable
def map_reads(
    reads: SequenceInput,
    reference: SequenceInput,
    min_score: float | None = None,
    *,
    mates: SequenceInput | None = None,
    interleaved: bool | None = None,
    insert_size: tuple[int, int] | None = None,
    match: float | None = None,
    mismatch: float | None = None,
    gap_open: float | None = None,
    gap_extend: float | None = None,
    strategy: str = "auto",
) -> pd.DataFrame:
    """Each read's best place on either strand of a reference, as a table with a row for every read.

    The columns are read, mapped, target, start, end, strand, score, mapq, cigar, supplementary and record.
    Pairs add mate, proper, mate_target, mate_start, mate_strand and insert_size. Positions are 0-based and
    half-open. `cigar` runs along the forward strand, with `S` for clipped ends. `mapq` is 0 when another
    place is as good, and at most 60. An unmapped read has positions of -1, and no target, strand or CIGAR.

    Args:
        reads: DNA, short or long, in any form that `scores` takes.
        reference: The same. A `Database` keeps its index for the next call, and a saved one has it stored.
        min_score: The score that a read needs. By default 30, or more where chance would reach that.
        mates: The second read of each pair, in the order of `reads`.
        interleaved: Whether mates follow each other in `reads`. By default, neighbours that share a name do.
        insert_size: The shortest and longest fragment of a proper pair. By default it is learned.
        match: This and the other costs are those of `scores` for DNA.
        strategy: "auto", "gather" (tensor programs) or "native". All give the same table.

    >>> table = map_reads("TGCTACGGTTAAGCCTGTAATC", {"chr": "CCGATTACAGGCTTAACCGTAGCATT"})
    >>> table[["target", "start", "end", "strand", "cigar"]].values.tolist()
    [['chr', 2, 24, '-', '22=']]
    """
    _check_options(min_score, insert_size, strategy)
    if mates is not None and interleaved:
        raise ValueError("bio.map_reads: pass either `mates` or interleaved=True, not both.")
    given = {"reads": reads, "reference": reference} | ({} if mates is None else {"mates": mates})
    inputs = [encode(value, f"bio.map_reads, {name}") for name, value in given.items()]
    for encoded in inputs:
        encoded.check_alphabet("dna")
    _check_roles(*inputs[:2])
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring("bio.map_reads", inputs, alphabet="dna", **costs)

    names, letters = inputs[0].ids, inputs[0].spans
    if mates is None:
        firsts = first_mates(inputs[0].sequences.ids, interleaved)
    else:
        check_in_step(inputs[0].sequences.ids, inputs[2].sequences.ids, "bio.map_reads")
        order = np.arange(2 * len(names)).reshape(2, -1).T.ravel()
        names, letters = np.r_[names, inputs[2].ids][order], Spans.joined([letters, inputs[2].spans])[order]
        firsts = np.arange(0, len(names), 2)
    steps = np.zeros(len(names), np.int64)
    steps[firsts], steps[firsts + 1] = 1, -1

    sorting, strategy = _STRATEGIES[strategy]
    genome, records = inputs[1], _Reads(letters, steps)
    mapper = _Mapper(
        genome.spans,
        genome.sequences.ids,
        _costs(scoring),
        index_of(genome, sorting),
        scoring,
        min_score,
        strategy,
    )
    inserts = Inserts(*insert_size) if insert_size else mapper.learn_inserts(records)
    parts = mapper.in_batches(records, partial(mapper.report, inserts))
    found = {
        name: np.concatenate([np.full(0, empty), *(part[name] for part in parts)])
        for name, empty in (_UNMAPPED | {"supplementary": None, "proper": False}).items()
    }
    targets, proper = found["target"], found.pop("proper")
    found |= {"target": np.r_[genome.ids, [None]][targets], "score": scoring.unscaled(found["score"])}
    table = {"read": names, **found, "record": np.arange(len(names))}
    if mates is not None or interleaved or len(firsts):
        table |= _pair_columns(found, targets, steps, proper)
    return pd.DataFrame(table, copy=False)


def _check_options(min_score: Any, insert_size: Any, strategy: str) -> None:
    if min_score is not None and (not isinstance(min_score, Real) or not 0 < float(min_score) < np.inf):
        raise ValueError(f"bio.map_reads: min_score is {min_score!r}. Pass a positive number, such as 30.")
    if strategy not in _STRATEGIES:
        raise ValueError(f"bio.map_reads has no strategy {strategy!r}. Choose one of {list(_STRATEGIES)}.")
    is_pair = (
        isinstance(insert_size, tuple | list) and [isinstance(x, Integral) for x in insert_size] == [True] * 2
    )
    if insert_size is not None and not (is_pair and 0 <= insert_size[0] <= insert_size[1] <= 100_000):
        raise ValueError(
            f"bio.map_reads: insert_size is {insert_size!r}. Pass the shortest and the longest fragment, "
            "such as (200, 600), up to 100,000."
        )


def _check_roles(reads: Encoded, reference: Encoded) -> None:
    """Other mappers take their files in another order, and the mistake would give nonsense after hours."""
    if reference.sequences._qualities is None or not len(reads) or not len(reference):
        return
    if reads.sequences._qualities is None and reads.spans.lengths.max() > reference.spans.lengths.max():
        raise ValueError(
            "bio.map_reads: the reference has qualities, and is shorter than the reads, which have none. "
            "Give the reads first, then the reference."
        )
    if len(reference) > 1 or are_mates(reads.sequences.ids[0], reference.sequences.ids[0]):
        raise ValueError(
            "bio.map_reads: the reference has qualities, as reads do. Give the reads first, then the "
            "reference as FASTA. The second file of a pair goes in `mates` (--mates)."
        )


def _costs(scoring: Scoring) -> Costs:
    match, mismatch = scoring.table[codes_of("A"), codes_of("AC")].tolist()
    if match <= 0 or mismatch > 0:
        raise ValueError("bio.map_reads: a match must score above 0, and a mismatch must not. Try 2 and -3.")
    return Costs(match, mismatch, scoring.gap_open, scoring.gap_extend)


@dataclass(frozen=True, eq=False)
class _Reads(Columns):
    """`steps` leads from each read to its mate: 1, -1, or 0 for a read that has none."""

    letters: Spans
    steps: np.ndarray

    def cut(self, starts: np.ndarray) -> list[_Reads]:
        """Mates stay together."""
        bounds = [*np.unique(starts - (self.steps[starts] < 0)).tolist(), len(self)]
        return [self[start:stop] for start, stop in pairwise(bounds)]


Use = Callable[[Ranking, np.ndarray], Any]
"""What to make of a batch's places, given each read's mate or -1."""


@dataclass(frozen=True, eq=False)
class _Mapper:
    targets: Spans
    names: list[str]
    costs: Costs
    index: Index
    scoring: Scoring
    min_score: float | None
    strategy: str

    def in_batches(self, reads: _Reads, use: Use) -> list[Any]:
        """No read's places depend on the others in its batch."""
        fitting = (settings().memory_limit or host_memory()) // _BYTES_PER_LETTER
        labels = np.cumsum(reads.letters.lengths + 16) // np.clip(fitting, _LEAST_LETTERS, _MOST_LETTERS)
        batches = reads.cut(np.flatnonzero(changes(labels)))
        found = map_partitions("bio.map_reads", partial(self._map, use), batches) if batches else []
        return list(chain.from_iterable(found))

    def _map(self, use: Use, reads: _Reads) -> list[Any]:
        queries = reads.letters.compacted().on_both_strands()
        batch = Batch(queries, self.targets, self.index, self.costs, self.strategy)
        with suppress(CrowdedError):
            matches, dropped = gapless_matches(batch)
            thresholds = Thresholds.of(batch, self.min_score, self.scoring.scale)
            mates = np.where(reads.steps, np.arange(len(reads)) + reads.steps, -1)
            return [use(Ranking(batch, candidates(batch, matches), dropped, thresholds), mates)]
        return [found for some in reads.cut(np.arange(4) * len(reads) // 4) for found in self._map(use, some)]

    def learn_inserts(self, reads: _Reads) -> Inserts:
        firsts = np.flatnonzero(reads.steps > 0)
        sample = firsts[:: len(firsts) // _SAMPLED_PAIRS + 1]
        sizes = self.in_batches(reads[np.stack([sample, sample + 1], axis=1).ravel()], confident_sizes)
        return Inserts.learned(np.concatenate([np.zeros(0), *sizes]))

    def report(self, inserts: Inserts, ranking: Ranking, mates: np.ndarray) -> Found:
        chosen, proper, support = ranking.best(), np.zeros(len(mates), bool), None
        if (mates >= 0).any():
            pairing = Pairing(ranking, mates, inserts).with_rescued()
            ranking, (chosen, proper), support = pairing.ranking, pairing.choose(), pairing.support()
        found = {name: np.full(len(mates), empty) for name, empty in _UNMAPPED.items()}
        for name, values in _described(ranking, chosen, support).items():
            found[name][chosen >= 0] = values
        supplementary, names = np.full(len(mates), None), self.names
        for further in ranking.further_parts(chosen):
            parts = _described(ranking, further, None)
            parts["score"] = self.scoring.unscaled(parts["score"])
            _, *columns = (np.asarray(values).tolist() for values in parts.values())
            for read, target, *fields in zip(np.flatnonzero(further >= 0), *columns, strict=True):
                supplementary[read] = (
                    f"{supplementary[read] or ''}{names[target]},{','.join(map(str, fields))};"
                )
        return found | {"supplementary": supplementary, "proper": proper}


def _described(ranking: Ranking, chosen: np.ndarray, support: np.ndarray | None) -> dict[str, Any]:
    """The columns of the reads that have a chosen place."""
    batch, places = ranking.batch, ranking.places[chosen[chosen >= 0]]
    runs, ends = flattened(places.runs), np.cumsum(places.runs.lengths)
    where = np.stack([ends - places.runs.lengths, ends], axis=1).ravel()
    clips = np.stack([places.query_start, batch.queries.lengths[places.query] - places.query_end], axis=1)
    sizes, steps = np.insert(runs >> 2, where, clips.ravel()), np.insert(runs & 3, where, CLIP)
    sizes, steps, rows = (x[sizes > 0] for x in (sizes, steps, owners(places.runs.lengths + 2)))
    firsts = np.flatnonzero(changes(rows, steps))  # a long read's stretches meet inside a run
    bounds = np.searchsorted(rows[firsts], np.arange(len(places) + 1))
    return {
        "mapped": np.ones(len(places), bool),
        "target": places.target,
        "start": places.start,
        "end": places.end,
        "strand": np.array(["+", "-"], object)[places.query // batch.count],
        "score": places.score,
        "mapq": ranking.quality(chosen, support)[chosen >= 0],
        "cigar": np.array(cigar_strings(np.add.reduceat(sizes, firsts), steps[firsts], bounds), object),
    }


def _pair_columns(found: Found, targets: np.ndarray, steps: np.ndarray, proper: np.ndarray) -> Found:
    """`insert_size` is SAM's: from the first to the last mapped letter, and negative for the later mate."""
    mates, starts, ends = np.arange(len(steps)) + steps, found["start"], found["end"]
    order = 4 * starts + 2 * (found["strand"] == "-") + (steps < 0)
    sizes = (np.maximum(ends, ends[mates]) - np.minimum(starts, starts[mates])) * np.sign(
        order[mates] - order
    )
    of_mate = {
        f"mate_{name}": np.where(steps != 0, found[name][mates], empty)
        for name, empty in (("target", None), ("start", -1), ("strand", None))
    }
    sizes *= (targets == targets[mates]) & (targets >= 0)
    return {"mate": steps % 3, "proper": proper, **of_mate, "insert_size": sizes}
