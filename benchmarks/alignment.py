"""Smith-Waterman scores of the CUDASW++ queries against a proteome, and one long alignment."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tpuapps as ta
from benchmarks._shared import DATA
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.sequences import smith_waterman
from tpuapps.runtime.planning import compilers

# Biopython scores every query against this many targets, drawn with a fixed seed.
SAMPLE = 20


@functools.cache
def letters(name: str) -> list[str]:
    """pyopal refuses the stop sign, so no contender gets it."""
    return [record.sequence.rstrip("*").upper() for record in bio.read(DATA / "sequences" / name)]


def protein_cases() -> Iterator[Case]:
    queries = letters("proteins/cudasw_allqueries.fasta")
    targets = np.random.default_rng(0).permutation(letters("proteins/938293.PRJEB85.HG003687.faa")).tolist()
    case, sample = smith_waterman(queries, targets), smith_waterman(queries, targets, SAMPLE / len(targets))
    yield case.against({"pyopal": 1.2}, name=f"{case.name}, auto")

    def on_sample(ours: np.ndarray, theirs: Any) -> None:
        np.testing.assert_array_equal(ours[:, :SAMPLE], theirs)

    (biopython,) = sample.against({"Biopython": 12}).peers
    (pyopal,) = case.against({"pyopal": 0.25}).peers
    yield dataclasses.replace(
        case,
        name=f"{case.name}, tensor program",
        peers=[pyopal, dataclasses.replace(biopython, share=sample.share, check=on_sample)],
        config={"strict": True},
        work=dataclasses.replace(case.work, itemsize=2),  # its lanes have 16 bits
    )


def long_pair() -> Case:
    (human,), (orang,) = letters("dna/MT-human.fa"), letters("dna/MT-orang.fa")

    def biopython() -> Callable[[], Any]:
        from Bio.Align import PairwiseAligner

        scores = {"match_score": 2, "mismatch_score": -3, "open_gap_score": -7, "extend_gap_score": -2}
        return lambda: PairwiseAligner(mode="global", **scores).align(human, orang)[0]

    return Case(
        "Two mitochondrial genomes, with traceback",
        lambda: bio.align(human, orang, "global"),
        [Peer("Biopython", biopython, ("Bio",))],
        lambda ours, theirs: np.testing.assert_equal(ours.score, theirs.score),
    )


def cycles_per_cell() -> str:
    if compilers.interpreter("tpu") is None:
        return "skipped: TPUAPPS_TPU_PYTHON is not set"
    queries, targets = ["MKVL" * 256] * 4, ["HEAG" * 150] * 8192
    plan = ta.explain(bio.scores, queries, targets, plan_for="tpu-v5e", compile=True)
    cycles = (plan.estimated_cycles or 0) / (4 * 1024 * 8192 * 600)
    return f"{cycles:.4f} cycles a cell estimated by the v5e compiler, not measured"


def cases() -> Iterator[Case | Figure]:
    yield from protein_cases()
    yield long_pair()
    yield Figure("Wavefront on a v5e", cycles_per_cell)
