"""Database search: prefilter, exact alignment of the survivors, and BLAST's statistics and columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.paths import align_hits
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.scoring.statistics import statistics_for, usual_gaps
from tpuapps.bio.search.hits import Hits, Search
from tpuapps.bio.sequences.alphabets import Counted, Encoded, Spans, choose_alphabet
from tpuapps.bio.sequences.database import encode, encode_targets
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.runtime import explainable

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
        database: The same, or a `Database`, which is read only once. A large file is read a part at a time.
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
    inputs = encode(queries, "bio.search, queries"), encode_targets(database, "bio.search, database")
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
    forward = inputs[0].spans.without_stops()
    stranded = forward.on_both_strands() if scoring.alphabet == "dna" else forward
    prefilter, aligner = _STRATEGIES[strategy]
    job = Search(
        scoring,
        statistics_for(scoring),
        evalue,
        max_hits,
        query_count=max(len(forward), 1),
        target_count=max(len(inputs[1]), 1),
        letters=max(inputs[1].letters_without_stops, 1),
        prefilter=None if exhaustive else prefilter,
        aligner=aligner,
    )
    hits = job.run(stranded, inputs[1])
    paths = align_hits(Pairs(stranded[hits.queries], hits.regions, scoring), aligner)
    table = _columns(inputs[0], forward, hits, paths)
    table |= {"evalue": hits.evalues, "bitscore": job.statistics.bit_scores(hits.scores)}
    return pd.DataFrame({name: table[name] for name in names})


def _columns(queries: Encoded, forward: Spans, hits: Hits, paths: pd.DataFrame) -> dict[str, Any]:
    found = {name: paths[name].to_numpy() for name in paths}
    is_reverse, owners = np.divmod(hits.queries, max(len(forward), 1))
    lengths = forward.lengths[owners]
    first, last = hits.starts + found["target_start"] + 1, hits.starts + found["target_end"]
    return {
        "qseqid": queries.ids[owners],
        "sseqid": hits.ids,
        "pident": 100 * found["matches"] / np.maximum(found["length"], 1),
        "length": found["length"],
        "mismatch": found["mismatches"],
        "gapopen": found["gaps"],
        "qstart": np.where(is_reverse, lengths - found["query_end"], found["query_start"]) + 1,
        "qend": np.where(is_reverse, lengths - found["query_start"], found["query_end"]),
        "sstart": np.where(is_reverse, last, first),
        "send": np.where(is_reverse, first, last),
        "qlen": lengths,
        "slen": hits.target_lengths,
        "qcovhsp": (200 * (found["query_end"] - found["query_start"]) + lengths) // (2 * lengths),
        "stitle": hits.titles,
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


def _check_same_kind(inputs: Sequence[Counted]) -> None:
    """Nucleotides are also amino acids, so a search of one against the other would run, and mean nothing."""
    kinds = [choose_alphabet("auto", [encoded], "bio.search") for encoded in inputs]
    if kinds[0] != kinds[1] and inputs[kinds.index("dna")].counts.sum() >= 30:
        raise ValueError(
            f"bio.search: the queries look like {kinds[0]} and the database like {kinds[1]}. Translate the "
            "DNA first, or pass alphabet='protein' if both are proteins."
        )
