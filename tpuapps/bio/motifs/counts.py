"""A motif as a checked table of counts, over bases or amino acids."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BASES = "ACGT"
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
MAX_WIDTH = 100
MAX_COUNT = 1e15
USUAL_SITES = 20  # what MEME assumes of frequencies that do not say


@dataclass(frozen=True, eq=False)
class Motif:
    """`counts` is (width, letters). For a pattern it is 1 where a base is allowed, and 0 elsewhere.

    `sites` is the number of sites behind frequencies, where a file gives it.
    """

    name: str
    counts: np.ndarray
    is_pattern: bool = False
    sites: float = 0

    @property
    def letters(self) -> str:
        return BASES if self.counts.shape[1] == len(BASES) else AMINO_ACIDS


def order_of(labels: Iterable[Any]) -> list[int] | None:
    """Where each letter is among `labels`, if those are the four bases or the twenty amino acids."""
    found = [str(label).upper() for label in labels]
    if len(found) == len(BASES):
        found = ["T" if label == "U" else label for label in found]
    is_whole = sorted(found) in (list(BASES), list(AMINO_ACIDS))
    return [found.index(letter) for letter in sorted(found)] if is_whole else None


def has_even_sums(rows: np.ndarray) -> bool:
    """Whether these could be a motif's positions, each of which has counted every site."""
    with np.errstate(invalid="ignore", over="ignore"):
        sums = rows.sum(axis=1)
        return bool(np.ptp(sums) <= 0.03 * sums.max())


def check_width(name: str, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"bio.scan_motifs: motif {name[:30]!r} has {width} positions; use 1 to {MAX_WIDTH}.")


def from_rows(name: str, rows: Any, sites: float = 0) -> Motif:
    """From a row for each letter, in alphabetical order."""
    widths = [len(row) for row in rows]
    if len(widths) not in (len(BASES), len(AMINO_ACIDS)) or len(set(widths)) != 1:
        raise ValueError(
            f"bio.scan_motifs: motif {name!r} needs four rows of one length, for A, C, G and T, or twenty "
            f"for a protein. Its rows have {widths[:24]} counts."
        )
    counts = np.array(rows, float).T
    check_width(name, len(counts))
    if not (
        ((counts >= 0) & (counts <= MAX_COUNT)).all() and counts.sum(axis=1).all() and 0 <= sites <= MAX_COUNT
    ):
        raise ValueError(
            f"bio.scan_motifs: motif {name!r} has a negative or missing count, one above {MAX_COUNT:g}, or "
            "an empty position. Pass counts or frequencies, not log-odds."
        )
    return Motif(name, counts, sites=sites)
