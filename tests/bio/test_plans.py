import dataclasses

import pytest

import tpuapps as ta
from tpuapps import bio
from tpuapps.bio.align.paths import ALIGN
from tpuapps.bio.search.prefilter import PREFILTER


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


def test_the_pass_for_gapless_reads_compiles_for_a_tpu(tpu_compiler_present):
    pairs = dataclasses.replace(ALIGN.example(), traces_gaps=False)
    assert ta.explain(ALIGN, pairs, plan_for="tpu-v5e", compile=True).uses_matrix_unit


def test_a_tpu_stores_no_score_for_each_cell_of_a_strip(tpu_compiler_present):
    targets = ["HEAG" * 150] * 8192
    plan = ta.explain(bio.scores, ["MKVL" * 64], targets, plan_for="tpu-v5e", compile=True)
    assert plan.temp_bytes <= 16 * sum(map(len, targets))
