"""BLAST's columns: their names, and their values for some alignments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tpuapps.bio.constants import DELETE, INSERT, PAIR
from tpuapps.bio.scoring.scheme import Scoring, identity_table
from tpuapps.bio.search.alignments import Alignments
from tpuapps.bio.sequences.alphabets import CODES, LETTERS, Spans, codes_of, complement, run_sums, translate

Table = dict[str, np.ndarray]

STANDARD_COLUMNS = (
    *("qseqid", "sseqid", "pident", "length", "mismatch", "gapopen"),
    *("qstart", "qend", "sstart", "send", "evalue", "bitscore"),
)
OTHER_COLUMNS = (
    *("qaccver", "saccver", "stitle", "qlen", "slen", "qframe", "sframe", "sstrand"),
    *("score", "nident", "positive", "ppos", "gaps", "qcovs", "qcovhsp", "scovhsp"),
    *("qseq", "sseq", "btop", "cigar"),
)
_SHOWN = np.frombuffer(("-" + LETTERS[1:]).encode(), np.uint8)
_AS_DNA = np.arange(CODES, dtype=np.uint8)
_AS_DNA[codes_of("UX")] = codes_of("TN")


def column_names(columns: Sequence[str] | str | None) -> list[str]:
    """BLAST's `-outfmt` may be pasted, with its leading 6."""
    asked = (
        ["6"]
        if columns is None
        else columns.replace(",", " ").split()
        if isinstance(columns, str)
        else list(columns)
    )
    if asked[:1] in (["6"], [6]):
        asked = asked[1:] or ["std"]
    names = [name for entry in asked for name in (STANDARD_COLUMNS if entry == "std" else [entry])]
    if not names or (set(names) - {*STANDARD_COLUMNS, *OTHER_COLUMNS}):
        raise ValueError(
            f"bio.search: columns is {columns!r}. Choose from {' '.join(STANDARD_COLUMNS + OTHER_COLUMNS)}."
        )
    return names


def positions(
    starts: np.ndarray, ends: np.ndarray, frames: np.ndarray, lengths: np.ndarray, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first and last letter in the sequences as given, from 1. Each aligned letter stands for `step`."""
    skipped = np.maximum(np.abs(frames) - 1, 0)
    first, last = (place + skipped for place in (step * starts + 1, step * ends))
    return np.where(frames < 0, lengths + 1 - first, first), np.where(frames < 0, lengths + 1 - last, last)


def coverage(table: Table, pairs: np.ndarray) -> Table:
    """`pairs` labels each row with its query and target. `qcovs` counts a letter once for each pair."""
    first, last = np.minimum(table["qstart"], table["qend"]) - 1, np.maximum(table["qstart"], table["qend"])
    lengths, order = table["qlen"], np.lexsort((first, pairs))
    # Moving each pair far from the one before lets one running maximum serve them all.
    shifts = pairs[order] * (lengths.max(initial=0) + 1)
    reach = np.maximum.accumulate(last[order] + shifts)
    added = reach - np.maximum(first[order] + shifts, np.r_[0, reach][:-1])
    covered = np.bincount(pairs[order], added).astype(np.int64)[pairs]
    return {
        "qcovs": _percent(covered, lengths),
        "qcovhsp": _percent(last - first, lengths),
        "scovhsp": 100 * (np.abs(table["send"] - table["sstart"]) + 1) / table["slen"],
    }


def _percent(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Rounded, but as in BLAST never up to 100."""
    return np.minimum((200 * parts + wholes) // (2 * wholes), 99 + (parts == wholes))


def comparison(
    found: Alignments,
    queries: Spans,
    targets: Spans,
    scoring: Scoring,
    is_turned: np.ndarray,
    names: Sequence[str],
) -> Table:
    """The columns that read the letters. A row that `is_turned` is shown from the other strand."""
    moves, top, bottom = found.columns(queries, targets)
    if scoring.alphabet == "dna":
        top, bottom = _AS_DNA[top], _AS_DNA[bottom]
    lengths = found.moves.lengths
    cells, ends = top.astype(np.uint16) * CODES + bottom, np.cumsum(lengths)
    is_same = top == bottom  # for BLAST, N is identical to N, though it scores as a mismatch
    gaps = np.flatnonzero(moves != PAIR)
    owners = np.searchsorted(ends, gaps, "right")
    table = {
        "length": lengths,
        "nident": run_sums(is_same, lengths),
        "gaps": np.bincount(owners, minlength=len(ends)),
        "gapopen": np.bincount(owners[moves[gaps] != moves[gaps - 1]], minlength=len(ends)),
    }
    table["mismatch"] = lengths - table["nident"] - table["gaps"]
    table["pident"] = 100 * table["nident"] / lengths
    if {"positive", "ppos"} & {*names}:
        table["positive"] = run_sums(is_same | (scoring.table > 0).ravel().take(cells), lengths)
        table["ppos"] = 100 * table["positive"] / lengths
    rows = [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
    if "cigar" in names:
        matches = identity_table(scoring.alphabet, 1, 0).astype(bool).ravel().take(cells)
        symbols = np.select([matches, moves == DELETE, moves == INSERT], list(b"=DI"), ord("X"))
        table["cigar"] = np.array([_cigar(symbols[row].astype(np.uint8)) for row in rows], object)
    if {"qseq", "sseq", "btop"} & {*names}:
        for row in itertools.compress(rows, is_turned):
            top[row], bottom[row] = complement(top[row][::-1]), complement(bottom[row][::-1])
        for name, letters in (("qseq", top), ("sseq", bottom)):
            text = translate(letters, _SHOWN).tobytes().decode()
            table[name] = np.array([text[row] for row in rows], object)
    if "btop" in names:
        differs = top != bottom
        table["btop"] = np.array(
            [*map(_btop, table["qseq"], table["sseq"], (differs[row] for row in rows))], object
        )
    return table


def _cigar(symbols: np.ndarray) -> str:
    ends = np.r_[np.flatnonzero(symbols[1:] != symbols[:-1]) + 1, len(symbols)]
    return "".join(
        map("{}{}".format, np.diff(ends, prepend=0).tolist(), symbols[ends - 1].tobytes().decode())
    )


def _btop(query: str, target: str, differs: np.ndarray) -> str:
    """The number of equal letters, then the two letters that differ, and so on."""
    places = [-1, *np.flatnonzero(differs).tolist(), len(query)]
    return "".join(
        f"{place - before - 1 or ''}{query[place : place + 1]}{target[place : place + 1]}"
        for before, place in itertools.pairwise(places)
    )
