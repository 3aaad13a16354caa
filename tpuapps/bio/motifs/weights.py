"""A motif's scores and p-values.

A site is judged by its *loss*: how far it falls short of the motif's best score, in whole thousandths of a
bit. Whole numbers make the scan exact on any device, and their distribution exact to compute.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tpuapps.bio.motifs.counts import USUAL_SITES, Motif

_STEPS_PER_BIT = 1000
_COARSE = 100
MAX_BITS = 64  # the distribution has an entry for every step of loss


@dataclass(frozen=True, eq=False)
class Weights:
    """`scores` and `losses` are (width, letters). `pvalues[loss]` covers exactly the reported losses."""

    name: str
    scores: np.ndarray
    losses: np.ndarray
    pvalues: np.ndarray

    def on_other_strand(self) -> Weights:
        return Weights(self.name, self.scores[::-1, ::-1], self.losses[::-1, ::-1], self.pvalues)


def weigh(motif: Motif, pvalue: float, pseudocount: float, background: np.ndarray) -> Weights:
    counts = motif.counts
    if motif.is_pattern:
        chances = counts @ background
        scores = np.broadcast_to(-np.log2(chances)[:, None], counts.shape)
        return Weights(motif.name, scores, (counts == 0).astype(np.int64), np.array([chances.prod()]))
    if np.allclose(counts.sum(axis=1), 1, atol=0.02):
        counts = counts * (motif.sites or USUAL_SITES)
    counts = counts + pseudocount
    with np.errstate(divide="ignore"):
        scores = np.log2(counts / counts.sum(axis=1, keepdims=True) / background)
    losses = np.rint(_STEPS_PER_BIT * (scores.max(axis=1, keepdims=True) - scores))
    largest = np.where(np.isfinite(losses), losses, 0).max(axis=1)
    if largest.max() > MAX_BITS * _STEPS_PER_BIT:
        raise ValueError(
            f"bio.scan_motifs: the weights of a position of motif {motif.name!r} span more than {MAX_BITS} "
            "bits. Raise pseudocount, or the smallest frequency of the background."
        )
    worst = int(largest.sum())
    losses = np.minimum(losses, worst + 1).astype(np.int64)

    # Losses rounded up to coarse steps tell how much of the fine distribution is needed.
    coarse = _distribution(-(-losses // _COARSE), background, worst // _COARSE + len(losses))
    needed = min(_COARSE * int(np.searchsorted(coarse, pvalue, "right") + 1), worst)
    pvalues = np.minimum(_distribution(losses, background, needed), 1)
    return Weights(
        motif.name, scores, losses, pvalues[: np.searchsorted(pvalues, pvalue * (1 + 1e-9), "right")]
    )


def _distribution(losses: np.ndarray, background: np.ndarray, most: int) -> np.ndarray:
    """For each loss up to `most`, the chance that a random site loses no more."""
    chances = np.zeros(most + 1)
    chances[0] = 1
    for position in losses:
        before, chances = chances, np.zeros(most + 1)
        for loss, share in zip(position, background, strict=True):
            chances[loss:] += share * before[: max(most + 1 - loss, 0)]
    return np.cumsum(chances)
