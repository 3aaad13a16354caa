"""A fused kernel is used by default only after it has passed a trial."""

import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import tpuapps as ta
from tpuapps import bio
from tpuapps.bio.align import fused as alignment
from tpuapps.bio.align.pair_scores import example_pairs
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime import fused, programs

QUERIES, TARGETS = ["MKVLAW", "HEAGAWGHEE"], ["MKLAW", "PAWHEAE"] * 40


@pytest.fixture
def first_contact(with_kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(fused, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(fused, "_outcomes", {})
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(16))
    monkeypatch.setattr(fused, "_MOST_REHEARSED_SECONDS", 10)
    with ta.config(plan_for="tpu-v5e"):
        yield


def steps():
    with ta.profile() as profile:
        found = bio.scores(QUERIES, TARGETS)
    with ta.config(backend="numpy", plan_for="cpu"):
        assert np.array_equal(found, bio.scores(QUERIES, TARGETS, strategy="gather"))
    return profile.steps


@pytest.fixture
def after_a_trial(first_contact, monkeypatch):
    monkeypatch.setattr(fused, "_outcome", lambda key: fused._outcomes.get(key, ""))


def test_a_trial_is_made_once(first_contact, monkeypatch):
    few = replace(example_pairs(crossed=True), targets=encode(TARGETS, "test").spans)  # It compiles less.
    monkeypatch.setattr(alignment.FusedScores, "sample", lambda *_: few)
    assert [step.strategy for step in steps()] == ["fused", "wavefront", "fused"]
    fused._outcomes.clear()  # as in a new process
    assert [step.strategy for step in steps()] == ["fused"]


@pytest.mark.exhaustive
def test_the_right_kernel_passes_on_its_own_sample(first_contact):
    assert steps()[-1].strategy == "fused"


def wrong(maximum, paired, across, left, down, above, extend):
    return maximum(paired, across), across, down


def broken(*operands):
    raise NotImplementedError("no such operation")


@pytest.mark.parametrize(("cell", "reason"), [(wrong, "other results"), (broken, "did not compile: no such")])
def test_a_kernel_that_fails_gives_way_for_good(first_contact, monkeypatch, cell, reason):
    monkeypatch.setattr(alignment, "gotoh", cell)
    with pytest.warns(UserWarning, match=reason):
        steps()
    fused._outcomes.clear()
    (step,) = steps()
    assert step.strategy != "fused"
    assert reason in step.reason


def test_a_kernel_may_fail_to_compile_after_its_trial(after_a_trial, monkeypatch):
    monkeypatch.setattr(alignment, "gotoh", broken)
    with pytest.warns(UserWarning, match="did not compile"):
        assert steps()[-1].strategy != "fused"


@pytest.mark.parametrize("error", [KeyError("ours"), RuntimeError("Ran out of memory in memory space hbm")])
def test_other_errors_are_not_held_against_a_kernel(after_a_trial, monkeypatch, error):
    monkeypatch.setattr(alignment, "gotoh", Mock(side_effect=error))
    with pytest.raises(type(error), match=error.args[0]):
        steps()
    assert not fused._outcomes


def test_a_trial_that_cannot_run_is_not_remembered(first_contact, monkeypatch, tmp_path):
    monkeypatch.setattr(alignment.FusedScores, "sample", Mock(side_effect=ta.UnsupportedError("no room")))
    (step,) = steps()
    assert "not fused: its trial could not run: no room" in step.reason
    assert not list(tmp_path.iterdir())


def test_without_triton_only_a_gpu_gets_the_plain_program(with_kernels, monkeypatch):
    from tpuapps.backends.jax.fused import lacking

    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr("tpuapps.backends.jax.fused.lacking", lacking.__wrapped__)
    gpu, tpu, cpu = (
        ta.explain(bio.scores, QUERIES, TARGETS, plan_for=plan, strategy=strategy).steps[0]
        for plan, strategy in (("gpu-h100", "auto"), ("tpu-v5e", "auto"), ("cpu", "fused"))
    )
    assert "has no Pallas for triton" in gpu.reason
    assert gpu.strategy != tpu.strategy == cpu.strategy == "fused"


def test_other_backends_get_the_plain_program(backend):
    if backend != "jax":
        (step,) = ta.explain(bio.scores, QUERIES, TARGETS, plan_for="gpu-h100").steps
        assert "not fused: its kernels need JAX" in step.reason
    with ta.profile() as profile:
        bio.scores(QUERIES, TARGETS)
    assert "fused" not in profile.steps[-1].strategy + profile.steps[-1].reason
