"""One job from each domain, checked against someone else's answer, for every executor to run unchanged."""

import numpy as np
import pandas as pd
from scipy import ndimage

from tpuapps import bio, db, ops, physics
from tpuapps.bench.jobs import demo

RANDOM = np.random.default_rng(0)


def table(rows, **bounds):
    return pd.DataFrame({name: RANDOM.integers(0, bound, rows) for name, bound in bounds.items()})


def aggregation():
    frame = table(5000, k=40, v=2**40)
    pd.testing.assert_series_equal(db.groupby(frame, "k")["v"].sum(), frame.groupby("k")["v"].sum())


def fused_join():
    a, b = table(2000, k=64, g=16, v=100), table(2000, k=64, h=16)

    def total(left):
        return left.merge(b, on="k").groupby(["g", "h"]).agg(total=("v", "sum"))

    pd.testing.assert_frame_equal(total(db.lazy(a)).collect(), total(a))


def alignment():
    scores = bio.scores([demo.ALPHA, demo.BETA], [demo.ALPHA, demo.BETA] * 20)
    np.testing.assert_array_equal(scores, np.tile(demo.KNOWN_SCORES, 20))


def search():
    decoys = ["".join(RANDOM.choice(list("ACDEFGHIKLMNPQRSTVWY"), 150)) for _ in range(40)]
    hits = bio.search([demo.ALPHA], [*decoys, demo.BETA, demo.ALPHA], evalue=1e-10)
    assert list(hits["length"] > 130) == [True, True]
    assert hits["pident"].iloc[0] == 100


def product():
    a, b = RANDOM.integers(-(2**20), 2**20, (2, 256, 256))
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b)


def stencil():
    weights = RANDOM.random((3, 3)) / 5
    grid = expected = RANDOM.random((128, 96))
    for _ in range(12):
        expected = ndimage.correlate(expected, weights, mode="reflect")
    np.testing.assert_allclose(physics.evolve(grid, weights, steps=12, mode="reflect"), expected, atol=1e-13)


ALL = [aggregation, fused_join, alignment, search, product, stencil]
