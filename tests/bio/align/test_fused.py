"""The fused kernel of alignment scores: interpreted against Biopython, and lowered for its chips."""

from dataclasses import replace

import numpy as np
import pytest

import tpuapps as ta
from tpuapps import bio
from tpuapps.bio.align.pair_scores import SCORES, example_pairs
from tpuapps.runtime.planning.targets import TARGETS

Align = pytest.importorskip("Bio.Align")
MODES = ["local", "global", "infix", "overlap"]
PLANS = ["gpu-h100", "tpu-v5e"]


def relatives(count, longest, seed):
    random = np.random.default_rng(seed)
    ancestor = np.random.default_rng(0).choice(list("ACDEFGHIKLMNPQRSTVWY"), 400)
    stretches = (ancestor[random.integers(20) :][: random.integers(2, longest)] for _ in range(count))
    return ["".join(one[random.random(len(one)) > 0.1]) or "W" for one in stretches]


def by_biopython(mode, query, target):
    matrix = Align.substitution_matrices.load("BLOSUM62")
    aligner = Align.PairwiseAligner(substitution_matrix=matrix, open_gap_score=-12, extend_gap_score=-1)
    aligner.mode = "local" if mode == "local" else "global"
    if mode == "overlap":
        aligner.end_gap_score = 0
    elif mode == "infix":
        aligner.end_deletion_score = 0
    return aligner.score(target, query)


def some_of(mode, plan, pairwise):
    """Each mode once in the quick tests."""
    is_quick = MODES.index(mode) == 2 * PLANS.index(plan) + pairwise
    return pytest.param(mode, plan, pairwise, marks=[] if is_quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("mode", "plan", "pairwise"),
    [some_of(mode, plan, pairwise) for mode in MODES for plan in PLANS for pairwise in (False, True)],
)
def test_scores_equal_biopythons(with_kernels, mode, plan, pairwise):
    queries, targets = relatives(140 if pairwise else 3, 90, 1), relatives(140, 120, 2)
    with ta.config(plan_for=plan):
        found = bio.scores([*queries, ""], [*targets, ""], mode=mode, pairwise=pairwise, strategy="fused")
    if pairwise:
        assert found.tolist() == [
            *(by_biopython(mode, *pair) for pair in zip(queries, targets, strict=True)),
            0,
        ]
    else:
        assert found[:-1, :-1].tolist() == [[by_biopython(mode, a, b) for b in targets] for a in queries]
        assert found[-1, 0] == (-11 - len(targets[0]) if mode == "global" else 0)
        assert found[0, -1] == (-11 - len(queries[0]) if mode in ("global", "infix") else 0)


def test_scores_pass_16_bits_and_pieces_fit_a_limit(with_kernels):
    with ta.config(memory_limit="2MB"), ta.profile() as profile:
        found = bio.scores(
            ["A" * 330, "A"], ["A" * 330, *["CA"] * 900], match=100, mismatch=-90, strategy="fused"
        )
    assert found[:, :2].tolist() == [[33_000, 100], [100, 100]]
    assert profile.steps[-1].batches > 1


def test_a_gpu_reads_a_profile_of_any_size(with_kernels, monkeypatch):
    monkeypatch.setattr("tpuapps.backends.jax.fused.alignment._MASKED_STRIPS", 4)
    sequences = relatives(2, 50, 3)
    found = bio.scores(sequences, sequences, strategy="fused")
    assert found.tolist() == [[by_biopython("local", a, b) for b in sequences] for a in sequences]


@pytest.mark.parametrize(
    ("mode", "pairwise"), [("global", True), pytest.param("local", False, marks=pytest.mark.exhaustive)]
)
def test_a_tpu_leaves_only_the_longest_dna_to_the_plain_program(with_kernels, monkeypatch, mode, pairwise):
    monkeypatch.setitem(TARGETS, "tpu-v5e", replace(TARGETS["tpu-v5e"], on_chip_bytes=5 << 19))
    random = np.random.default_rng(0)
    queries, targets = (
        ["".join(random.choice(list("ACGTN"), length)) for length in lengths]
        for lengths in ((20, 40, 3, 100), (130, 50, 127, 9))
    )
    with ta.config(plan_for="tpu-v5e"), ta.profile() as profile:
        found = bio.scores(queries, targets, mode=mode, pairwise=pairwise, strategy="fused")
    assert {step.strategy for step in profile.steps} == {"fused", "wavefront"}
    with ta.config(backend="numpy"):
        assert np.array_equal(found, bio.scores(queries, targets, mode=mode, pairwise=pairwise))


def test_minutes_of_work_take_many_launches(with_kernels):
    sequences = ["ACGT" * 12_000] * 32, ["ACGT" * 2000] * 1024
    (step,) = ta.explain(bio.scores, *sequences, strategy="fused", plan_for="tpu-v5e").steps
    assert step.batches == 16


@pytest.mark.parametrize("crossed", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_tpus_kernel_has_no_race(lowered, crossed):
    pairs = example_pairs(crossed=crossed)
    pairs = replace(pairs, targets=pairs.targets.narrowed(1, np.array([3, 2])))  # Each column is slow.
    assert np.array_equal(lowered.with_race_detector(SCORES, pairs), SCORES.run(pairs, "gather"))


@pytest.mark.parametrize(
    ("chip", "mode", "crossed"), [("tpu-v5e", "local", True), ("tpu-v6e", "global", False)]
)
def test_it_lowers_to_mosaic_and_the_longest_target_fits(lowered, chip, mode, crossed):
    pairs = replace(example_pairs(crossed=crossed), mode=mode)
    longest = replace(pairs.targets, codes=np.ones(16_000, np.uint8), lengths=np.array([15_000, 1]))
    kernel = max(
        map(lowered.mosaic, lowered.programs(SCORES, replace(pairs, targets=longest), chip)),
        key=lambda one: one.vmem_bytes,
    )
    assert 80 << 20 < kernel.vmem_bytes <= TARGETS[chip].on_chip_bytes
    assert not crossed or kernel.loop.total() <= 12 * kernel.loop["tpu.dynamic_gather"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mode", "crossed"), [("local", True), ("local", False), ("global", True)])
def test_it_compiles_for_an_h100_without_spills(lowered, with_triton, gpu_compiler_present, mode, crossed):
    (program,) = lowered.programs(SCORES, replace(example_pairs(crossed=crossed), mode=mode), "gpu-h100")
    kernel = lowered.cubin(program, "alignment")
    assert kernel.registers > 100
    assert kernel.spilled_bytes == 0


@pytest.mark.parametrize(
    ("plan", "strategy"), [("gpu-h100", "fused"), ("tpu-v5e", "fused"), ("gpu-t4", "gather")]
)
def test_it_is_an_accelerators_default(with_kernels, plan, strategy):
    (step,) = ta.explain(bio.scores, relatives(20, 400, 1), relatives(5000, 400, 2), plan_for=plan).steps
    assert step.strategy == strategy
    assert strategy == "fused" or "no fused kernels" in step.reason


def test_what_it_cannot_do_is_refused(with_kernels):
    with pytest.raises(ta.UnsupportedError, match="gap_extend no larger"):
        bio.scores("ACGT", "ACGT", gap_open=1, gap_extend=4, strategy="fused")
    with pytest.raises(ta.UnsupportedError, match="fit on the chip"), ta.config(plan_for="tpu-v5e"):
        bio.scores(["ACGT" * 10_000], ["ACGT" * 10_000], strategy="fused")
