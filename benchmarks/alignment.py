"""Smith-Waterman scores of the CUDASW++ queries against a proteome, and one long alignment."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tpuapps as ta
from benchmarks._shared import DATA
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.limits import Work
from tpuapps.runtime import compilers

# Biopython scores every query against this many targets, drawn with a fixed seed.
SAMPLE = 20


@functools.cache
def letters(name: str) -> list[str]:
    """pyopal refuses the stop sign, so no contender gets it."""
    return [record.sequence.rstrip("*").upper() for record in bio.read(DATA / "sequences" / name)]


def aligner(mode: str, gap_open: int, gap_extend: int, **scoring: Any) -> Any:
    from Bio.Align import PairwiseAligner

    return PairwiseAligner(mode=mode, open_gap_score=-gap_open, extend_gap_score=-gap_extend, **scoring)


def protein_cases() -> Iterator[Case]:
    queries, targets = (
        letters("proteins/cudasw_allqueries.fasta"),
        letters("proteins/938293.PRJEB85.HG003687.faa"),
    )
    sample = np.random.default_rng(0).choice(len(targets), SAMPLE, replace=False)
    share = sum(len(targets[index]) for index in sample) / sum(map(len, targets))

    def biopython() -> Callable[[], Any]:
        from Bio.Align import substitution_matrices

        local = aligner("local", 12, 1, substitution_matrix=substitution_matrices.load("BLOSUM62"))
        return lambda: [[local.score(query, targets[index]) for index in sample] for query in queries]

    def opal() -> Callable[[], Any]:
        import pyopal

        def run() -> Any:
            database = pyopal.Database(targets)
            options = {
                "gap_open": 12,
                "gap_extend": 1,
                "algorithm": "sw",
                "threads": os.cpu_count(),
                "ordered": True,
            }
            return [
                [hit.score for hit in pyopal.align(query, database, "BLOSUM62", **options)]
                for query in queries
            ]

        return run

    def on_sample(ours: np.ndarray, theirs: Any) -> None:
        np.testing.assert_array_equal(ours[:, sample], theirs)

    cells = sum(map(len, queries)) * sum(map(len, targets))
    work = f"Smith-Waterman, {cells / 1e9:.1f} G cells"
    # A cell takes an addition, three subtractions and five maxima, in 8 bits natively and 16 as tensors.
    in_bytes, in_words = (Work(products=cells * 9 / 2, itemsize=size) for size in (1, 2))
    run, check = functools.partial(bio.scores, queries, targets), np.testing.assert_array_equal
    yield Case(f"{work}, auto", run, [Peer("pyopal", opal, ("pyopal",), goal=1.2)], check, work=in_bytes)
    slow = Peer("Biopython", biopython, ("Bio",), goal=12, share=share, check=on_sample)
    yield Case(f"{work}, tensor program", run, [slow], check, {"strict": True}, in_words)


def long_pair() -> Case:
    (human,), (orang,) = letters("dna/MT-human.fa"), letters("dna/MT-orang.fa")

    def biopython() -> Callable[[], Any]:
        return lambda: aligner("global", 7, 2, match_score=2, mismatch_score=-3).align(human, orang)[0]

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
