"""cuDNN may convolve by FFT or by Winograd's method, so a convolution of whole numbers need not be whole."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, signal

import tpuapps as ta
from tpuapps import bio, core, ops, physics
from tpuapps.runtime import programs


@pytest.fixture(autouse=True, params=[-1, 1])
def inexact(request, monkeypatch, backend):
    """Every result is off by a few roundings of the largest, as after a transform."""
    exact, calls = core.conv, []

    def conv(*args, **kwargs):
        calls.append(result := exact(*args, **kwargs))
        return result + request.param * 4 * np.finfo(result.dtype).eps * core.max(core.abs(result))

    monkeypatch.setattr(core, "conv", conv)
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(64))
    yield
    assert calls


def letters(alphabet, length, seed=0):
    return "".join(np.random.default_rng(seed).choice(list(alphabet), length))


def test_nan_and_infinity_spread_only_as_far_as_the_window():
    x = np.random.default_rng(0).random((40, 50), np.float32)
    x[10, 10], x[30, 30], x[31, 32], x[5, 40] = np.nan, np.inf, np.inf, -np.inf
    weights = np.ones((5, 5), np.float32)
    expected = signal.correlate(x, weights, "valid", "direct")
    np.testing.assert_allclose(ops.conv(x, weights, strategy="conv"), expected, rtol=1e-5)


def test_a_filter_of_integers_is_exact():
    image, weights = np.random.default_rng(0).integers(256, size=(40, 50), dtype=np.int32), np.ones((5, 5))
    result = physics.correlate(image, weights, strategy="conv")
    np.testing.assert_array_equal(result, ndimage.correlate(image, weights))


@pytest.mark.parametrize("pseudocount", [0.25, 1e-12])
def test_motif_hits_are_those_of_exact_sums(pseudocount):
    text, counts = (
        letters("ACGT", 3000),
        np.random.default_rng(1).integers(3, size=(4, 30)) ** 4 + np.eye(4, 30),
    )
    options = {"pvalue": 0.01, "pseudocount": pseudocount}
    hits = bio.scan_motifs(text, ["TRTA", counts], strategy="conv", **options)
    assert hits["motif"].nunique() == 2
    pd.testing.assert_frame_equal(hits, bio.scan_motifs(text, ["TRTA", counts], strategy="shift", **options))


@pytest.mark.exhaustive
def test_the_prefilter_keeps_the_same_pairs():
    database = [letters("ARNDCQEGHILKMFPSTWYV", 120, seed) for seed in range(12)]
    with ta.config(plan_for="gpu-h100"):
        hits = bio.search(database[:3], database, evalue=10, strategy="conv")
    pd.testing.assert_frame_equal(hits, bio.search(database[:3], database, evalue=10, strategy="gather"))
