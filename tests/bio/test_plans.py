import pytest

import tpuapps as ta
from tpuapps import bio
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.search.regions import PREFILTER
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime.planning.targets import TARGETS


@pytest.mark.parametrize(
    "call",
    [
        (PREFILTER, PREFILTER.example()),
        (bio.scan_motifs, "TATATAT" * 100, "TRT"),
        (bio.kmer_distance, ["ACGTACGA", "CGTTT"] * 50, 4),
    ],
    ids=["prefilter", "motifs", "k-mers"],
)
def test_tpu_plans_use_the_matrix_unit(tpu_compiler_present, call):
    assert ta.explain(*call, plan_for="tpu-v5e", compile=True).uses_matrix_unit


def test_a_tpu_stores_no_score_for_each_cell_of_a_strip(tpu_compiler_present):
    targets = ["HEAG" * 150] * 8192
    plan = ta.explain(bio.scores, ["MKVL" * 64], targets, plan_for="tpu-v5e", compile=True)
    assert plan.temp_bytes <= 16 * sum(map(len, targets))


@pytest.mark.parametrize("card", ["gpu-t4", "gpu-h100", "tpu-v5e"])
def test_an_accelerator_scans_for_motifs_without_a_long_loop(card):
    plan = ta.explain(bio.scan_motifs, "ACGT" * 250_000, ["TRTACCGATTRA"] * 20, plan_for=card)
    assert plan.steps[0].strategy == "conv"


def test_two_long_sequences_are_cheaper_on_the_cpu_than_as_a_gpus_loop():
    """Every anti-diagonal is a trip of the loop, and so at least one launch on the card."""
    inputs = [encode(["ACGT" * 5000], "test")] * 2
    pairs = Pairs(inputs[0].spans, inputs[1].spans, resolve_scoring("test", inputs))
    card = TARGETS["gpu-h100"]
    assert SCORES.strategies["gather"].work(pairs, card).counts["loop_trips"] >= 40_000
    assert SCORES.strategies["gather"].cost(pairs, card) > SCORES.strategies["native"].cost(
        pairs, TARGETS["cpu"]
    )
