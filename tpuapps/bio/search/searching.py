"""`bio.search`: its arguments, and the kind of search that they ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import pandas as pd

from tpuapps.bio.scoring.matrices import as_in_blast
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.scoring.statistics import statistics_for, usual_gaps
from tpuapps.bio.search.columns import column_names
from tpuapps.bio.search.hits import Search, Strategies
from tpuapps.bio.search.targets import Reading
from tpuapps.bio.sequences.alphabets import Counted, likely_alphabet, mixed_alphabets
from tpuapps.bio.sequences.database import encode, encode_targets
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.bio.sequences.translation import GENETIC_CODES
from tpuapps.runtime import explainable

_STRATEGIES = {
    "auto": Strategies("auto", "auto", "auto", "auto"),
    "conv": Strategies("shift", "conv", "matmul", "wavefront"),
    "wavefront": Strategies("shift", "conv", "matmul", "wavefront"),
    "gather": Strategies("shift", "gather", "matmul", "gather"),
    "seeds": Strategies("shift", "seeds", "matmul", "gather"),
    "native": Strategies("host", "native", "host", "native"),
}
_TRANSLATED = ("dna:protein", "protein:dna")
# Beside proteins, fewer letters that could be DNA are taken for a peptide.
_SHORTEST_TRANSLATED = 30


@explainable
def search(
    queries: SequenceInput,
    database: SequenceInput,
    evalue: float = 1e-3,
    max_hits: int = 500,
    exhaustive: bool = False,
    columns: Sequence[str] | str | None = None,
    *,
    mask: bool = True,
    composition: bool = True,
    max_hsps: int | None = None,
    genetic_code: int = 1,
    matrix: Any = None,
    gap_open: int | None = None,
    gap_extend: int | None = None,
    match: int | None = None,
    mismatch: int | None = None,
    alphabet: str = "auto",
    strategy: str = "auto",
) -> pd.DataFrame:
    """Find the sequences of `database` that resemble each query, as a table with BLAST's columns.

    A row is one local alignment. DNA is searched on both strands, and against proteins it is translated in
    six frames. Positions count from 1 and include their ends; on a reverse strand the start is the larger.
    Rows are in the order of the queries, best target first. A trailing `*` is dropped.

    Args:
        queries: Sequences, in any form that `scores` takes.
        database: The same, or a `Database`, which is read only once. A large file is read a part at a time.
        evalue: The largest E-value to report.
        max_hits: The most targets for one query.
        exhaustive: Align every pair, with no prefilter. The prefilter misses under 2% of hits at E <= 1e-10.
        columns: Names as in BLAST's `-outfmt`, in place of its usual twelve, which are "std".
        mask: Keep stretches of low complexity from making hits.
        composition: Adjust the protein matrix to the letter frequencies of each pair, as BLAST does.
        max_hsps: The most alignments for one query and target.
        genetic_code: NCBI's number of the code that translates.
        matrix: With the other scoring arguments, as in `scores`. Gap costs default to BLAST's for the matrix.
        alphabet: "auto", "dna" or "protein", or to translate "dna:protein" or "protein:dna", queries first.
        strategy: "auto", "conv", "gather", "seeds" or "native".

    >>> hits = search({"q": "MKTAYIAKQRQISFVK"}, {"a": "GGMKTAYIAKQRQLSFVKGG", "b": "PPPPWWPP"})
    >>> hits[["qseqid", "sseqid", "pident", "sstart", "send"]].values.tolist()
    [['q', 'a', 93.75, 3, 18]]
    """
    names = column_names(columns)
    _check_options(evalue, max_hits, max_hsps, genetic_code, strategy, mask=mask, composition=composition)
    inputs = encode(queries, "bio.search, queries"), encode_targets(database, "bio.search, database")
    if alphabet == "auto" and match is None and mismatch is None:
        alphabet = _translation(inputs) or alphabet
    codes = [genetic_code if alphabet == kind else None for kind in _TRANSLATED]
    untranslated = [encoded for encoded, code in zip(inputs, codes, strict=True) if code is None]
    if alphabet in _TRANSLATED:
        inputs[_TRANSLATED.index(alphabet)].check_alphabet("dna")
        alphabet = "protein"
    elif alphabet not in ("auto", "dna", "protein"):
        raise ValueError(
            f"bio.search: alphabet is {alphabet!r}. Use one of {['auto', 'dna', 'protein', *_TRANSLATED]}."
        )
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring(
        "bio.search", untranslated, alphabet=alphabet, matrix=as_in_blast(matrix), **costs
    )
    usual_open, usual_extend = usual_gaps(scoring)
    scoring = replace(
        scoring,
        gap_open=usual_open if gap_open is None else scoring.gap_open,
        gap_extend=usual_extend if gap_extend is None else scoring.gap_extend,
    )
    job = Search(
        scoring,
        statistics_for(scoring),
        (
            Reading(scoring.alphabet, bool(mask), codes[0]),
            Reading.of_targets(scoring.alphabet, bool(mask), codes[1]),
        ),
        composition and scoring.alphabet == "protein",
        exhaustive,
        evalue,
        max_hits,
        max_hsps,
        names,
        target_count=max(len(inputs[1]), 1),
        letters=max(inputs[1].letters_without_stops // (1 if codes[1] is None else 3), 1),
        strategies=_STRATEGIES[strategy],
    )
    table = job.run(inputs[0].spans, inputs[1])
    table["qseqid"] = table["qaccver"] = inputs[0].ids[table["query"]]
    return pd.DataFrame({name: table[name] for name in names})


def _check_options(
    evalue: float, max_hits: int, max_hsps: int | None, genetic_code: Any, strategy: str, **flags: Any
) -> None:
    if not isinstance(evalue, Real) or not evalue >= 0:
        raise ValueError(f"bio.search: evalue is {evalue!r}. Pass a number of 0 or more, such as 1e-3.")
    for name, most in (("max_hits", max_hits), ("max_hsps", 1 if max_hsps is None else max_hsps)):
        if not isinstance(most, Integral) or most < 1:
            raise ValueError(f"bio.search: {name} is {most!r}. Pass a whole number of 1 or more.")
    for name, flag in flags.items():
        if flag not in (True, False):
            raise ValueError(f"bio.search: {name} is {flag!r}. Pass True or False.")
    if not isinstance(genetic_code, Integral) or genetic_code not in GENETIC_CODES:
        raise ValueError(
            f"bio.search: genetic_code is {genetic_code!r}. Use one of NCBI's: {[*GENETIC_CODES]}."
        )
    if strategy not in _STRATEGIES:
        raise ValueError(f"bio.search has no strategy {strategy!r}. Choose one of {list(_STRATEGIES)}.")


def _translation(inputs: Sequence[Counted]) -> str | None:
    """One of `_TRANSLATED` if one side is DNA and the other protein. Each side must be of one kind."""
    kinds = [likely_alphabet(encoded.counts) for encoded in inputs]
    usual = kinds[0] if kinds[0] == kinds[1] else ":".join(kinds)
    for name, encoded, kind in zip(("queries", "database"), inputs, kinds, strict=True):
        if encoded.longest[int(kind == "dna")] >= _SHORTEST_TRANSLATED:
            raise mixed_alphabets(f"bio.search, {name}", f"alphabet={usual!r}, which fits most of them")
    if kinds[0] == kinds[1] or inputs[kinds.index("dna")].longest[0] < _SHORTEST_TRANSLATED:
        return None
    return usual
