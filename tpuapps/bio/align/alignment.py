"""Exact alignment: scores, full alignments and edit distances."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.align.paths import ALIGN
from tpuapps.bio.scoring.scheme import MODES, Scoring, identity_table, resolve_scoring
from tpuapps.bio.sequences.alphabets import Counted, Encoded, Spans, choose_alphabet, other_strand, spans_of
from tpuapps.bio.sequences.database import Database, Partitioned, encode, encode_targets
from tpuapps.bio.sequences.inputs import SequenceInput, is_file, is_single
from tpuapps.bio.sequences.partitions import Part
from tpuapps.bio.sequences.records import Sequences, join_chunks
from tpuapps.runtime import Residents, explainable, format_bytes, host_memory
from tpuapps.runtime.executors.partitions import map_partitions

_LINE = 60
_ALIGNMENT_BYTES = 512


@dataclass(frozen=True)
class Alignment:
    """One best alignment. Printing it shows the letters side by side.

    Positions are 0-based and half-open, on the sequences as given. On strand "-", `cigar` describes the
    query's reverse complement. `identity` is the share of the alignment's columns, gaps included, with equal
    letters.

    >>> print(align("ACGTTACGTACGT", "GGACGTACGTACGTGG", mode="infix"))
    0 against 0: score 17, identity 92.3%, strand +, CIGAR 3=1I9=
    <BLANKLINE>
    query   0 ACGTTACGTACGT 13
              ||| |||||||||
    target  2 ACG-TACGTACGT 14
    """

    score: int | float
    cigar: str
    query_start: int
    query_end: int
    target_start: int
    target_end: int
    strand: str
    identity: float
    query_id: str
    target_id: str
    _query: str = field(repr=False)
    _target: str = field(repr=False)

    def __str__(self) -> str:
        title = f"{self.query_id} against {self.target_id}: score {self.score}"
        if not self.cigar:
            return f"{title}, no alignment"
        symbols = "".join(symbol * int(count) for count, symbol in re.findall(r"(\d+)(\D)", self.cigar))
        query, target = iter(self._query), iter(self._target)
        top = "".join("-" if symbol == "D" else next(query) for symbol in symbols)
        bottom = "".join("-" if symbol == "I" else next(target) for symbol in symbols)
        marks = symbols.translate(str.maketrans("=XID", "|.  "))

        cigar = self.cigar if len(self.cigar) <= _LINE else self.cigar[:_LINE] + "..."
        lines = [f"{title}, identity {self.identity:.1%}, strand {self.strand}, CIGAR {cigar}"]
        digits = len(str(max(self.query_end, self.target_end)))
        direction, row = (1, self.query_start) if self.strand == "+" else (-1, self.query_end)
        column = self.target_start
        for part in (slice(start, start + _LINE) for start in range(0, len(symbols), _LINE)):
            next_row = row + direction * len(top[part].replace("-", ""))
            next_column = column + len(bottom[part].replace("-", ""))
            lines += [
                "",
                f"query  {row:>{digits}} {top[part]} {next_row}",
                f"{'':{digits + 8}}{marks[part]}".rstrip(),
                f"target {column:>{digits}} {bottom[part]} {next_column}",
            ]
            row, column = next_row, next_column
        return "\n".join(lines)


def _check_pairs(
    operation: str, queries: Counted, targets: Counted, pairwise: bool, pair_bytes: int = 8
) -> None:
    if not pairwise and (nbytes := len(queries) * len(targets) * pair_bytes) > host_memory():
        raise MemoryError(
            f"{operation}: the result for {len(queries):,} × {len(targets):,} sequences would take "
            f"{format_bytes(nbytes)}, more than this machine's memory. Pass fewer at a time, or "
            "pairwise=True, or find the similar pairs with bio.search."
        )
    if pairwise and len(queries) != len(targets):
        raise ValueError(
            f"{operation}: pairwise=True needs as many queries as targets, but got {len(queries)} "
            f"and {len(targets)}. Leave it out to compare all against all."
        )


def _check_mode(operation: str, mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"{operation}: mode is {mode!r}. Use one of {list(MODES)}.")


@explainable
def scores(
    queries: SequenceInput,
    targets: SequenceInput,
    mode: str = "local",
    matrix: Any = None,
    gap_open: float | None = None,
    gap_extend: float | None = None,
    *,
    match: float | None = None,
    mismatch: float | None = None,
    alphabet: str = "auto",
    pairwise: bool = False,
    strategy: str = "auto",
) -> np.ndarray:
    """The best alignment score of every query against every target, as an array (queries, targets).

    Args:
        queries: A string, a list, Series or dict of strings, Biopython records, `Sequences`, or a file.
        targets: The same. A large file is read a part at a time.
        mode: "local", "global", "infix" (the whole query inside the target) or "overlap" (all end gaps free).
        matrix: A name, the path of an NCBI-format file, or a labelled DataFrame. Proteins default to
            BLOSUM62.
        gap_open: A gap of length L costs `gap_open + (L - 1) * gap_extend`. Defaults: 12 for proteins, 7 for
            DNA.
        gap_extend: Defaults: 1 for proteins, 2 for DNA.
        match: In place of a matrix, the score of equal letters. DNA defaults to 2.
        mismatch: The score of other letters. DNA defaults to -3.
        alphabet: "dna", "protein", or "auto" to follow the scoring, and failing that the letters.
        pairwise: Score query i against target i only, and give one score a pair.
        strategy: "auto", "wavefront", "gather", "fused" or "native".

    Scores are int64, or float64 if a cost has a fraction.

    >>> scores("ACGA", ["ACGATTTT", "ACG", "A"]).tolist()
    [[8, 6, 2]]
    """
    _check_mode("bio.scores", mode)
    inputs = encode(queries, "bio.scores, queries"), encode_targets(targets, "bio.scores, targets")
    _check_pairs("bio.scores", *inputs, pairwise)
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring("bio.scores", inputs, alphabet=alphabet, matrix=matrix, **costs)
    return scoring.unscaled(_all_scores(*inputs, _Request(scoring, mode, not pairwise, strategy)))


class _Request(NamedTuple):
    scoring: Scoring
    mode: str
    crossed: bool
    strategy: str


def _all_scores(queries: Encoded, targets: Encoded | Partitioned, request: _Request) -> np.ndarray:
    if isinstance(targets, Encoded):
        return _run_scores(queries.spans, targets.spans, targets.residents, request)
    result = np.zeros((len(queries), len(targets)) if request.crossed else len(targets), np.int64)
    shards = list(targets.shards(queries.spans if request.crossed else None))
    tasks = [(queries.spans[shard.rows], shard.part, shard.residents) for shard in shards]
    blocks = map_partitions("bio.scores", partial(_score_part, request), tasks)
    for shard, block in zip(shards, blocks, strict=True):
        result[(shard.rows, shard.columns) if request.crossed else shard.columns] = block
    return result


def _score_part(request: _Request, task: tuple[Spans, Part, Residents | None]) -> np.ndarray:
    queries, part, residents = task
    return _run_scores(queries, spans_of(join_chunks(part())), residents, request)


def _run_scores(queries: Spans, targets: Spans, residents: Residents | None, request: _Request) -> np.ndarray:
    """Targets fill the lanes, so with few of them the two sides trade places where the mode is symmetric."""
    pairs = Pairs(queries, targets, request.scoring, request.mode, request.crossed, residents=residents)
    strategy = request.strategy
    if not pairs.crossed or len(pairs.targets) >= min(len(pairs.queries), 128):
        return SCORES.run(pairs, strategy)
    if pairs.mode != "infix":
        return SCORES.run(pairs.transposed(), strategy).T
    rows, columns = np.indices(pairs.shape).reshape(2, -1)
    return SCORES.run(pairs.chosen(rows, columns), strategy).reshape(pairs.shape)


@explainable
def align(
    query: SequenceInput,
    target: SequenceInput,
    mode: str = "local",
    strand: str = "forward",
    *,
    matrix: Any = None,
    gap_open: float | None = None,
    gap_extend: float | None = None,
    match: float | None = None,
    mismatch: float | None = None,
    alphabet: str = "auto",
    pairwise: bool = False,
    strategy: str = "auto",
) -> Any:
    """A best alignment of two sequences, as an `Alignment`. Modes and scoring are those of `scores`.

    `strand` is "forward", "reverse" (the query's reverse complement) or "both" (whichever scores higher).
    Lists, and files of several records, give a list: every query against every target, query by query, or
    with `pairwise=True` one alignment a pair. `strategy` is "auto", "wavefront" or "gather".

    >>> found = align("ACGT", "TTTACGT")
    >>> found.score, found.cigar, found.target_start, found.target_end
    (8, '4=', 3, 7)
    """
    _check_mode("bio.align", mode)
    strands = {"forward": [0], "reverse": [1], "both": [0, 1]}.get(strand)
    if strands is None:
        raise ValueError(f"bio.align: strand is {strand!r}. Use 'forward', 'reverse' or 'both'.")
    queries, targets = inputs = encode(query, "bio.align, queries"), encode(target, "bio.align, targets")
    _check_pairs("bio.align", *inputs, pairwise, _ALIGNMENT_BYTES)
    costs = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    scoring = resolve_scoring("bio.align", inputs, alphabet=alphabet, matrix=matrix, **costs)
    if strand != "forward" and scoring.alphabet != "dna":
        raise ValueError(f"bio.align: strand={strand!r} needs DNA, but these are proteins. Leave strand out.")

    count = len(queries.spans)
    rows, columns = (
        np.tile(np.arange(count), (2, 1))
        if pairwise
        else np.indices((count, len(targets.spans))).reshape(2, -1)
    )
    stranded = queries.spans if strand == "forward" else queries.spans.on_both_strands()
    all_rows = np.concatenate([rows + count * side for side in strands])
    table = ALIGN.run(
        Pairs(stranded[all_rows], targets.spans[np.tile(columns, len(strands))], scoring, mode), strategy
    )
    winners = table["score"].to_numpy().reshape(len(strands), -1).argmax(axis=0)
    paths = table.iloc[winners * len(rows) + np.arange(len(rows))].itertuples()
    found = [
        _labelled(path, queries, row, targets, column, scoring, is_reverse=strands[winner] == 1)
        for path, row, column, winner in zip(paths, rows, columns, winners, strict=True)
    ]
    is_one = all(
        is_single(side) or is_file(side) or isinstance(side, Sequences | Database) for side in (query, target)
    )
    return found[0] if is_one and len(found) == 1 and not pairwise else found


def _labelled(
    path: Any,
    queries: Encoded,
    row: int,
    targets: Encoded,
    column: int,
    scoring: Scoring,
    *,
    is_reverse: bool,
) -> Alignment:
    start, end = path.query_start, path.query_end
    if is_reverse:
        start, end = (int(queries.spans.lengths[row]) - position for position in (end, start))
    letters = queries.text(row, start, end)
    return Alignment(
        path.score if scoring.scale == 1 else path.score / scoring.scale,
        path.cigar,
        start,
        end,
        path.target_start,
        path.target_end,
        "-" if is_reverse else "+",
        path.matches / max(path.length, 1),
        queries.sequences.ids[row],
        targets.sequences.ids[column],
        (other_strand(letters) if is_reverse else letters).decode(),
        targets.text(column, path.target_start, path.target_end).decode(),
    )


@explainable
def edit_distance(
    queries: SequenceInput,
    targets: SequenceInput,
    *,
    mode: str = "global",
    alphabet: str = "auto",
    pairwise: bool = False,
    strategy: str = "auto",
) -> np.ndarray:
    """Levenshtein distances, as an int64 array (queries, targets), or one a pair with `pairwise=True`.

    `mode="infix"` gives the distance to the closest part of each target. In DNA, N differs from every letter,
    itself included; `alphabet="protein"` compares letters as they are.

    >>> edit_distance(["kitten", "sitting"], "sitting").tolist()
    [[3], [0]]
    """
    if mode not in ("global", "infix"):
        raise ValueError(f"bio.edit_distance: mode is {mode!r}. Use 'global' or 'infix'.")
    inputs = (
        encode(queries, "bio.edit_distance, queries"),
        encode_targets(targets, "bio.edit_distance, targets"),
    )
    _check_pairs("bio.edit_distance", *inputs, pairwise)
    alphabet = choose_alphabet(alphabet, inputs, "bio.edit_distance")
    for encoded in inputs:
        encoded.check_alphabet(alphabet)
    scoring = Scoring(alphabet, identity_table(alphabet, 0, -1).astype(np.int32), 1, 1)
    costs = _all_scores(*inputs, _Request(scoring, mode, not pairwise, strategy))
    return np.negative(costs, out=costs)
