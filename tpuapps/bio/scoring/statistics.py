"""Karlin-Altschul bit scores and E-values, with the parameters and the edge corrections of NCBI BLAST+."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tpuapps.bio.scoring.matrices import as_in_blast, load_matrix
from tpuapps.bio.scoring.scheme import Scoring, identity_table
from tpuapps.bio.sequences.alphabets import codes_of

AMINO_ACIDS = "ARNDCQEGHILKMFPSTWYV"
# Per thousand residues, in that order (after Robinson and Robinson 1991).
_BACKGROUND = (
    *(78.05, 51.29, 44.87, 53.64, 19.25, 42.64, 62.95, 73.77, 21.99, 51.42),
    *(90.19, 57.44, 22.43, 38.56, 52.03, 71.20, 58.41, 13.30, 32.16, 64.41),
)

# Gapped parameters have no closed form. These are the ones that BLAST+ prints, keyed by this library's gap
# costs. Matrix: its ungapped (a, alpha), and for each (gap_open, gap_extend) the gapped (lambda, K, a, alpha,
# sigma).
_PROTEIN = {
    "BLOSUM62": (
        (0.792, 4.96),
        {
            (12, 1): (0.267, 0.041, 1.9, 42.6, 43.6),
            (10, 1): (0.206, 0.010, 4.0, 210.0, 215.0),
            (11, 1): (0.243, 0.024, 2.5, 83.2, 85.1),
            (13, 1): (0.283, 0.059, 1.5, 27.9, 28.5),
            (14, 1): (0.292, 0.071, 1.2, 19.5, 19.9),
            (8, 2): (0.201, 0.012, 3.3, 140.0, 142.0),
            (9, 2): (0.239, 0.027, 2.5, 61.2, 61.9),
            (10, 2): (0.264, 0.045, 1.8, 35.5, 35.8),
            (11, 2): (0.279, 0.058, 1.5, 22.8, 22.9),
            (12, 2): (0.291, 0.075, 1.3, 16.5, 16.6),
            (13, 2): (0.297, 0.082, 1.1, 12.7, 12.8),
        },
    ),
    "BLOSUM45": ((0.911, 9.61), {(16, 2): (0.195, 0.032, 1.9, 60.7, 61.1)}),
    "BLOSUM50": ((0.690, 5.39), {(15, 2): (0.193, 0.035, 1.6, 42.1, 42.5)}),
    "BLOSUM80": (
        (0.5222, 1.918),
        {
            (11, 1): (0.299, 0.071, 1.1, 13.83, 14.53),
            (10, 1): (0.279, 0.048, 1.4, 24.35, 25.31),
            (12, 1): (0.314, 0.095, 0.90, 8.809, 9.223),
            (8, 2): (0.268, 0.045, 1.4, 19.96, 20.44),
            (9, 2): (0.293, 0.070, 1.1, 11.59, 11.84),
            (10, 2): (0.308, 0.090, 0.89, 7.537, 7.686),
            (11, 2): (0.319, 0.11, 0.76, 5.576, 5.668),
            (15, 2): (0.336, 0.15, 0.59, 2.673, 2.692),
            (27, 2): (0.342, 0.17, 0.52, 1.731, 1.731),
        },
    ),
    "BLOSUM90": ((0.443, 1.38), {(11, 1): (0.290, 0.075, 1.04, 11.5, 12.3)}),
    "PAM30": ((0.194, 0.162), {(10, 1): (0.294, 0.110, 0.48, 2.46, 3.19)}),
    "PAM70": ((0.325, 0.633), {(11, 1): (0.291, 0.091, 0.71, 6.00, 6.72)}),
    "PAM250": ((0.980, 11.8), {(16, 2): (0.182, 0.024, 2.5, 96.3, 96.8)}),
}
# (match, mismatch, gap_open, gap_extend): (lambda, K, alpha, beta). Where gaps are so dear that BLAST takes
# the ungapped values, it computes them: it prints three digits of lambda, and uses them all.
_DNA = {
    (2, -3, 7, 2): (0.625, 0.41, 0.8, -2),
    (2, -3, 8, 2): (0.63, 0.42, 0.75, -2),
    (2, -3, 6, 2): (0.61, 0.35, 0.9, -3),
    (2, -3, 8, 4): (0.63, 0.42, 0.75, -2),
    (1, -2, 4, 2): (1.33, 0.62, 1.2, 0),
    (1, -2, 7, 2): (1.332706, 0.621, 1.1856, 0),
    (1, -3, 4, 2): (1.37, 0.70, 1.1, 0),
    (1, -3, 7, 2): (1.374063, 0.7106, 1.0511, 0),
    (1, -1, 6, 2): (1.098612, 0.3333, 2.0, -2),
    (4, -5, 20, 8): (0.301052, 0.306, 0.3997, 0),
}


def background(alphabet: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the usual letters, and their shares in a random sequence."""
    letters, weights = ("ACGT", (1,) * 4) if alphabet == "dna" else (AMINO_ACIDS, _BACKGROUND)
    return codes_of(letters), np.array(weights) / sum(weights)


def ungapped_decay(scoring: Scoring) -> float:
    """Karlin and Altschul's lambda: the natural logarithm of the odds that one unit of score stands for."""
    codes, shares = background(scoring.alphabet)
    scores, chances = scoring.table[np.ix_(codes, codes)].ravel(), np.outer(shares, shares).ravel()
    decay = 8 / scores.max()
    for _ in range(12):  # Newton's method comes down a convex function without overshooting
        terms = chances * np.exp(decay * scores)
        decay -= np.log(terms.sum()) * terms.sum() / (terms @ scores)
    return float(decay)


@dataclass(frozen=True)
class Statistics:
    """Among random pairs of lengths m and n, about K m n exp(-decay * S) alignments score S or more."""

    decay: float
    k: float

    def bit_scores(self, scores: np.ndarray) -> np.ndarray:
        return (self.decay * scores - np.log(self.k)) / np.log(2)

    def evalues(
        self,
        scores: np.ndarray,
        query_lengths: np.ndarray,
        target_lengths: np.ndarray,
        letters: int,
        count: int,
    ) -> np.ndarray:
        """Expected chance hits as good, in a database of `count` sequences and so many letters."""
        raise NotImplementedError


@dataclass(frozen=True)
class _ProteinStatistics(Statistics):
    """The finite-size correction of Park, Sheetlin, Ma, Madden and Spouge (2012).

    An alignment's length, its variance, and the covariance of its two lengths are each (slope, intercept)
    lines in the score. They shrink the area in which it can start.
    """

    length: tuple[float, float]
    variance: tuple[float, float]
    covariance: tuple[float, float]

    def evalues(
        self,
        scores: np.ndarray,
        query_lengths: np.ndarray,
        target_lengths: np.ndarray,
        letters: int,
        count: int,
    ) -> np.ndarray:
        variance, covariance = (
            np.maximum(2 * slope / self.decay, slope * scores + intercept)
            for slope, intercept in (self.variance, self.covariance)
        )
        deviation = np.sqrt(variance)
        area, overlap = np.ones(np.shape(scores)), covariance
        for lengths in (query_lengths, target_lengths):
            room = (lengths - self.length[0] * scores - self.length[1]) / deviation
            fits = _normal_distribution(room)
            area = area * deviation * (room * fits + np.exp(-(room**2) / 2) / np.sqrt(2 * np.pi))
            overlap = overlap * fits
        return (
            (area + overlap) * self.k * np.exp(-self.decay * scores) * letters / np.maximum(target_lengths, 1)
        )


def _normal_distribution(values: np.ndarray) -> np.ndarray:
    """SciPy's `ndtr`, whose import would take longer than a small search."""
    return np.fromiter(map(math.erfc, (values / -math.sqrt(2)).tolist()), float, len(values)) / 2


@dataclass(frozen=True)
class _DnaStatistics(Statistics):
    """Every sequence is shortened by the expected length of a chance alignment (Altschul and Gish 1996)."""

    alpha: float
    beta: float
    score_step: int

    def evalues(
        self,
        scores: np.ndarray,
        query_lengths: np.ndarray,
        target_lengths: np.ndarray,
        letters: int,
        count: int,
    ) -> np.ndarray:
        def space(trimmed: np.ndarray) -> np.ndarray:
            return np.maximum(query_lengths - trimmed, 1) * np.maximum(letters - count * trimmed, 1)

        most = np.maximum(np.minimum(query_lengths, letters / count) - 1 / self.k, 0)
        trimmed = np.zeros(np.shape(query_lengths))
        for _ in range(5):
            trimmed = np.clip(np.log(self.k * space(trimmed)) * self.alpha / self.decay + self.beta, 0, most)
        return self.k * space(np.floor(trimmed)) * np.exp(-self.decay * (scores - scores % self.score_step))


def _known_statistics(scoring: Scoring) -> Iterator[tuple[tuple[int, int], Statistics]]:
    """The gap costs that have statistics with this substitution table, the usual ones first."""
    if scoring.alphabet == "dna":
        bases = np.ix_(codes_of("ACGT"), codes_of("ACGT"))
        for (match, mismatch, gap_open, gap_extend), row in _DNA.items():
            if np.array_equal(scoring.table[bases], identity_table("dna", match, mismatch)[bases]):
                yield (gap_open, gap_extend), _DnaStatistics(*row, score_step=2 if match == 2 else 1)
        return
    letters = list(AMINO_ACIDS)
    table = scoring.table[np.ix_(codes_of(AMINO_ACIDS), codes_of(AMINO_ACIDS))]
    for name, ((a_ungapped, alpha_ungapped), rows) in _PROTEIN.items():
        if np.array_equal(table, load_matrix(as_in_blast(name)).loc[letters, letters]):
            for gaps, (decay, k, a, alpha, sigma) in rows.items():
                lines = [(a, a_ungapped), (alpha, alpha_ungapped), (sigma, alpha_ungapped)]
                yield (
                    gaps,
                    _ProteinStatistics(decay, k, *((x, 2 * gaps[0] * (plain - x)) for x, plain in lines)),
                )
            return


def usual_gaps(scoring: Scoring) -> tuple[int, int]:
    """The gap costs that BLAST pairs with this substitution table."""
    return next((gaps for gaps, _ in _known_statistics(scoring)), (scoring.gap_open, scoring.gap_extend))


def statistics_for(scoring: Scoring) -> Statistics:
    known = dict(_known_statistics(scoring)) if scoring.scale == 1 else {}
    gaps = scoring.gap_open, scoring.gap_extend
    if gaps in known:
        return known[gaps]
    if known:
        advice = f"with (gap_open, gap_extend) = {gaps}. Use one of {list(known)}"
    else:
        pairs = list(dict.fromkeys(key[:2] for key in _DNA))
        advice = (
            f"at all. Use whole costs with a matrix of {list(_PROTEIN)}, or a (match, mismatch) of {pairs}"
            " (BLOSUM80 must be in half bits, as the name gives it, and not in thirds, as NCBI's file is)"
        )
    raise ValueError(f"bio.search: no E-values are known for this scoring {advice}; or call bio.scores.")
