"""A fused kernel is used by default only after it has passed a trial."""

import numpy as np
import pytest

import tpuapps as ta
from tpuapps import bio
from tpuapps.bio.align import fused as alignment
from tpuapps.runtime import fused, programs

QUERIES, TARGETS = ["MKVLAW", "HEAGAWGHEE"], ["MKLAW", "PAWHEAE"] * 40


@pytest.fixture
def first_contact(with_kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(fused, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(fused, "_outcomes", {})
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(16))
    with ta.config(plan_for="gpu-h100"):
        yield


def steps():
    with ta.profile() as profile:
        found = bio.scores(QUERIES, TARGETS)
    with ta.config(backend="numpy", plan_for="cpu"):
        assert np.array_equal(found, bio.scores(QUERIES, TARGETS, strategy="gather"))
    return profile.steps


def test_a_trial_is_made_once(first_contact):
    assert [step.strategy for step in steps()] == ["fused", "wavefront", "fused"]
    fused._outcomes.clear()  # as in a new process
    assert [step.strategy for step in steps()] == ["fused"]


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


def test_a_kernel_may_fail_to_compile_after_its_trial(first_contact, monkeypatch):
    monkeypatch.setattr(fused, "_outcome", lambda key: fused._outcomes.get(key, ""))
    monkeypatch.setattr(alignment, "gotoh", broken)
    with pytest.warns(UserWarning, match="did not compile"):
        assert steps()[-1].strategy != "fused"


def test_other_backends_get_the_plain_program(backend):
    if backend != "jax":
        (step,) = ta.explain(bio.scores, QUERIES, TARGETS, plan_for="gpu-h100").steps
        assert "not fused: its kernels need JAX" in step.reason
    with ta.profile() as profile:
        bio.scores(QUERIES, TARGETS)
    assert "fused" not in profile.steps[-1].strategy + profile.steps[-1].reason
