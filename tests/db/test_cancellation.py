"""Sums whose terms cancel, or leave the range of their dtype."""

import math

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tpuapps import db


def test_small_terms_survive_large_ones_that_cancel(backend):
    random = np.random.default_rng(0)
    large = random.normal(size=20) * 1e17
    frame = pd.DataFrame({"k": np.arange(60) % 2, "v": np.concatenate([large, random.random(20), -large])})
    exact = frame.groupby("k")["v"].agg(math.fsum)
    grouped = db.groupby(frame, "k", strategy="scatter")["v"]
    np.testing.assert_allclose(grouped.sum(), exact, rtol=1e-11)
    np.testing.assert_allclose(grouped.mean(), exact / 30, rtol=1e-11)
    np.testing.assert_allclose(db.groupby(frame, "k", strategy="sort")["v"].cumsum()[-2:], exact, rtol=1e-11)


def test_durations_that_may_overflow_are_not_wrapped():
    frame = pd.DataFrame({"k": 0, "v": [pd.Timedelta.max, pd.NaT, pd.Timedelta.max]})
    with pytest.raises(ta.UnsupportedError, match="may overflow"):
        db.groupby(frame, "k", strategy="scatter")["v"].sum()
