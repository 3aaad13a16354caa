"""Ten JASPAR motifs on both strands of 10 Mb of seeded random DNA, beside Biopython."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._shared import DATA, tpu_estimate
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.limits import MinimumWork
from tpuapps.bio.motifs.models import as_motifs

MOTIFS = DATA / "sequences/motifs/jaspar2024_core_10.jaspar"
LENGTH, PVALUE = 10_000_000, 1e-4
# The two libraries round scores differently for p-values, so sites this near a threshold may differ.
BITS_OF_DOUBT = 0.25


@functools.cache
def genome() -> str:
    return np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), LENGTH).tobytes().decode()


def biopython() -> Callable[[], Any]:
    """Its thresholds are worked out here, outside the timing. Those of tpuapps are timed."""
    from Bio import motifs

    with MOTIFS.open() as file:
        matrices = {
            motif.matrix_id: motif.counts.normalize(0.25).log_odds() for motif in motifs.parse(file, "jaspar")
        }
    thresholds = {name: matrix.distribution().threshold_fpr(PVALUE) for name, matrix in matrices.items()}
    return lambda: {
        name: list(matrix.search(genome(), thresholds[name])) for name, matrix in matrices.items()
    }


def check(ours: pd.DataFrame, theirs: dict[str, list[tuple[int, float]]]) -> None:
    for name, hits in ours.groupby("motif"):
        positions = np.where(hits["strand"] == "+", hits["start"], hits["start"] - LENGTH)
        found, expected = pd.Series(hits["score"].to_numpy(), positions), pd.Series(dict(theirs[name]))
        differing = pd.concat(
            [found.drop(expected.index, errors="ignore"), expected.drop(positions, errors="ignore")]
        )
        assert (differing <= found.min() + BITS_OF_DOUBT).all(), f"the sites of {name} differ"
        np.testing.assert_allclose((found - expected).dropna(), 0, atol=1e-4)
    # A motif may be too short for any site to reach the p-value. Biopython then reports its best word.
    for name in theirs.keys() - set(ours["motif"]):
        assert len(theirs[name]) > 2 * LENGTH * PVALUE or not theirs[name], f"no site of {name} was found"


def cases() -> Iterator[Case | Figure]:
    run = functools.partial(bio.scan_motifs, genome(), MOTIFS, PVALUE)
    # A look-up and an addition for each position of each motif, at each site of both strands.
    work = MinimumWork(products=2 * LENGTH * sum(len(motif.counts) for motif in as_motifs(MOTIFS)))
    peer = Peer("Biopython", biopython, ("Bio",), goal=3)
    yield Case("Ten JASPAR motifs over 10 Mb", run, [peer], check, work=work)
    yield tpu_estimate("Ten JASPAR motifs over 10 Mb", bio.scan_motifs, genome(), MOTIFS, PVALUE)
