"""Reference answers from Biopython, and seeded sequences."""

import re
import shutil

import numpy as np
import pytest
from Bio import Align
from Bio.Align import substitution_matrices

AMINO_ACIDS = "ARNDCQEGHILKMFPSTWYV"
MODES = ["local", "global", "infix", "overlap"]
BLOSUM62 = substitution_matrices.load("BLOSUM62")


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"{program} is not installed")


def random_sequence(rng, length, letters="ACGT"):
    return "".join(rng.choice(list(letters), length))


def mutated(rng, sequence, rate, letters="ACGT"):
    """Substitutions at `rate`, and insertions and deletions at a fifth of it each."""
    parts = []
    for letter, draw in zip(sequence, rng.random(len(sequence)) / rate, strict=True):
        if draw < 1:
            parts.append(rng.choice(list(letters)))
        elif draw < 1.2:
            parts.append(letter + random_sequence(rng, rng.integers(1, 4), letters))
        elif draw >= 1.4:
            parts.append(letter)
    return "".join(parts)


def aligner(mode, *, gap_open, gap_extend, matrix=None, match=None, mismatch=None):
    reference = Align.PairwiseAligner(mode="local" if mode == "local" else "global")
    if matrix is None:
        reference.match_score, reference.mismatch_score = match, mismatch
    else:
        reference.substitution_matrix = BLOSUM62 if isinstance(matrix, str) else matrix
    reference.open_gap_score, reference.extend_gap_score = -gap_open, -gap_extend
    if mode == "overlap":
        reference.end_gap_score = 0
    if mode == "infix":
        reference.end_insertion_score = 0  # the query is Biopython's first sequence, so that it indexes rows
    return reference


def reference_scores(queries, targets, mode, **scoring):
    reference = aligner(mode, **scoring)
    return np.array([[reference.score(query, target) for target in targets] for query in queries])


def rescored(cigar, query, target, *, gap_open, gap_extend, matrix=None, match=None, mismatch=None):
    """The score that a CIGAR implies. It must use up both sequences, and tell equal letters from others."""
    total = row = column = 0
    runs = re.findall(r"(\d+)([=XID])", cigar)
    assert "".join(count + symbol for count, symbol in runs) == cigar
    for count, symbol in runs:
        count = int(count)
        if symbol in "ID":
            total -= gap_open + (count - 1) * gap_extend
        else:
            for a, b in zip(query[row : row + count], target[column : column + count], strict=True):
                assert (a == b != "N" or (a == b and matrix is not None)) == (symbol == "=")
                total += BLOSUM62[a, b] if matrix else (match if symbol == "=" else mismatch)
        row += count * (symbol != "D")
        column += count * (symbol != "I")
    assert (row, column) == (len(query), len(target))
    return total


def check_alignment(found, query, target, mode, **scoring):
    assert found.score == pytest.approx(aligner(mode, **scoring).score(query, target))
    parts = query[found.query_start : found.query_end], target[found.target_start : found.target_end]
    assert rescored(found.cigar, *parts, **scoring) == pytest.approx(found.score)
    if mode in ("global", "infix"):
        assert parts[0] == query
    if mode == "global":
        assert parts[1] == target
    if mode == "overlap":
        assert found.query_start == 0 or found.target_start == 0
        assert found.query_end == len(query) or found.target_end == len(target)
