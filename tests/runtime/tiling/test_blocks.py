"""`ta.jit` on large host arrays: pointwise functions run in blocks, and all others as one program."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import core, physics
from tpuapps.runtime.tiling import blocks

X = np.random.default_rng(0).normal(size=(37, 31))
COUNTS = np.arange(X.size, dtype=np.int16).reshape(31, 37).T


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(blocks, "LEAST_BYTES", 4096)


def mixture(xp, x, counts, scale):
    return {
        "share": xp.where(x > 0, xp.sqrt(abs(x)) * scale, x) / len(x),
        "rest": (counts % 7 + x.shape[1], xp.round(x, 2), xp.signbit(x), xp.ones_like(counts), x.copy()),
    }


def test_a_pointwise_function_runs_in_blocks_and_sees_the_whole_shape(framework):
    function = ta.jit(lambda *args: mixture(tnp, *args))
    with ta.profile() as profile:
        results = [function(X, COUNTS, scale) for scale in (2.0, 3.0)]
    for result, scale in zip(results, (2.0, 3.0), strict=True):
        expected = mixture(np, X, COUNTS, scale)
        np.testing.assert_allclose(result["share"], expected["share"], rtol=1e-15, strict=True)
        for got, wanted in zip(result["rest"], expected["rest"], strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
            assert got.flags.writeable and not np.shares_memory(got, X)
    steps = [*profile.steps, *ta.explain(function, X, COUNTS, 2.0).steps]
    assert [(step.reason, step.batches) for step in steps] == [(blocks.REASON, 9)] * 3
    assert not profile.steps[1].compiled


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x - x.mean(), X - X.mean()),
        (lambda x: x[::-1] + 1, X[::-1] + 1),
        (lambda x: x * COUNTS, X * COUNTS),
        (lambda x: ta.cond(True, tnp.negative, tnp.abs, x), -X),
        (lambda x: x + tnp.ones((1, 31)), X + 1),
        (lambda x: physics.evolve(x, lambda u: u[0, 0] + x, steps=2), X * 3),
        (lambda x: x + tnp.arange(31), X + np.arange(31)),
        (lambda x: ta.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * 2), (0, x))[1], X * 4),
    ],
)
def test_other_functions_run_as_one_program(framework, function, expected):
    with ta.profile() as profile:
        np.testing.assert_allclose(ta.jit(function)(X), expected, atol=1e-14)
    assert {step.batches for step in profile.steps} == {1}


def test_blocks_give_the_bits_of_one_program(framework, monkeypatch):
    def function(x):
        factor = np.array(3.0)
        scaled = x / factor
        factor[...] = 7
        return scaled, x * factor, core.erf(x), tnp.hypot(x, 2), tnp.exp(x * 1j), x // 0.3

    with ta.profile() as profile:
        in_blocks = ta.jit(function)(X)
        monkeypatch.setattr(blocks, "LEAST_BYTES", np.inf)
        whole = ta.jit(function)(X)
    assert [step.batches > 1 for step in profile.steps] == [True, False]
    np.testing.assert_array_equal(in_blocks, whole)
    np.testing.assert_allclose(in_blocks[:2], [X / 3, X * 7], rtol=1e-15)
