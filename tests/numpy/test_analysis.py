"""Statistics, calculus and polynomials of `tpuapps.numpy`, against NumPy."""

import warnings

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.numpy.helpers import assert_same, combinations, evaluate, sample
from tpuapps import linalg

METHODS = [
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "hazen"),
    *("closest_observation", "interpolated_inverted_cdf", "weibull", "median_unbiased", "normal_unbiased"),
]
SKIPPING = ["nansum", "nanprod", "nanmax", "nanmin", "nanmean", "nanvar", "nanstd", "nanmedian"]
POINTS = np.array([0, 1, 1.5, 4, 4.25])
# `x` has 4 rows and 5 columns. So has `gaps`, with NaN in some places of a float dtype, and all of one row.
COMMON = {
    "cov": lambda xp, x, gaps: (xp.cov(x), xp.corrcoef(x, rowvar=False), xp.cov(x[0], aweights=POINTS)),
    "gradient": lambda xp, x, gaps: xp.gradient(x, 0.5, POINTS, edge_order=2),
    "products": lambda xp, x, gaps: (xp.cross(x[:, :3], x[0, 2:]), xp.kron(x, x[0]), xp.angle(x * (1 + 2j))),
    "interp": lambda xp, x, gaps: xp.interp(gaps, POINTS, x[0], left=7),
    "trapezoid": lambda xp, x, gaps: xp.trapezoid(x, POINTS),
    "quantile": lambda xp, x, gaps: (xp.percentile(x, 30, 1), xp.nanquantile(gaps, [0.1, 1], 1)),
    "NaN": lambda xp, x, gaps: (xp.nanstd(gaps, 1), xp.nanmax(gaps, 1), xp.nanargmin(gaps, 0)),
    "polynomials": lambda xp, x, gaps: xp.polyval(x[0], x),
}
RARE = {
    "cov of two": lambda xp, x, gaps: (
        xp.cov(x, x[0], bias=True),
        xp.cov(x[:1], rowvar=False, ddof=0),
        xp.cov(x * (1 + 1j) + x[::-1], ddof=2, fweights=[1, 2, 0, 1, 3], aweights=POINTS),
        xp.corrcoef(x[0]),
        xp.corrcoef(x * 1j + x[::-1], x[1]),
        xp.cov(x, dtype="float32"),
    ),
    "gradients": lambda xp, x, gaps: (xp.gradient(x), xp.gradient(gaps, 2), xp.gradient(x, POINTS, axis=-1)),
    "cross": lambda xp, x, gaps: (xp.cross(x[:3], x[1:], axis=0), xp.cross(x[:3], x[0, :3], 0, axisc=0)),
    "kron and angle": lambda xp, x, gaps: (xp.kron(2, x), xp.kron(x[:0], x), xp.angle(x, deg=True)),
    "interp's edges": lambda xp, x, gaps: (
        xp.interp(x, POINTS[::-1], x[1] * 1j, period=-3.5),
        xp.interp(x, [0, 1, 1, 3], [np.inf, 2, 5, 5], right=-1),
        xp.interp(x, [0], [3]),
    ),
    "trapezoids": lambda xp, x, gaps: (
        xp.trapezoid(x, dx=0.1, axis=0),
        xp.trapezoid(x, x),
        xp.trapezoid(x[:0].T),
    ),
    "methods": lambda xp, x, gaps: [
        function(gaps, np.linspace(0, 1, 21), axis, method=method)
        for method in METHODS
        for function, axis in ((xp.quantile, 1), (xp.nanquantile, None))
    ],
    "quantiles": lambda xp, x, gaps: (
        xp.quantile(x, [[0.2], [0.9]], (1, 0), keepdims=True),
        xp.quantile(x, 1),
        xp.nanpercentile(gaps, [0, 45, 100], 1, method="inverted_cdf", weights=abs(x) + 1),
        xp.quantile(x, [0, 0.3, 1], 1, method="inverted_cdf", weights=POINTS),
        xp.median(gaps, 1),
        xp.median(x[:0], 0),
    ),
    "skipping NaN": lambda xp, x, gaps: (
        [getattr(xp, name)(gaps, axis, keepdims=True) for name in SKIPPING for axis in (None, 1)],
        (xp.nancumsum(gaps), xp.nancumprod(gaps, 1), xp.nanargmax(gaps), xp.nanvar(gaps, 0, ddof=2)),
    ),
    "polyfit": lambda xp, x, gaps: (
        xp.polyfit(POINTS, x.T, 2, cov=True),
        xp.polyfit(POINTS, x[0], 1, w=POINTS + 1, full=True),
        xp.polyfit(POINTS, x[0] + 1, 0, cov="unscaled"),
    ),
}


@combinations(["int32", "float32", "float64"], compiled=["float64"], eager=[])
def test_matches_numpy(backend, dtype, compiled):
    x = sample(dtype, (4, 5))
    gaps = x.copy()
    if dtype != "int32":
        gaps[1], gaps[0, 2], gaps[3, 0] = np.nan, np.nan, np.nan
    cases = COMMON | RARE if backend == "numpy" else COMMON
    with warnings.catch_warnings(action="ignore"):
        expected = {name: case(np, x, gaps) for name, case in cases.items()}
    assert_same(evaluate(cases, [x, gaps], compiled), expected)


def test_traced_values_are_checked_too():
    with ta.config(backend="numpy"), pytest.raises(ValueError, match="All-NaN"):
        ta.jit(lambda x: tnp.nanargmax(x))(np.full(2, np.nan))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.quantile([1, 2], 1.5),
        lambda xp: xp.percentile([1, 2], np.nan),
        lambda xp: xp.quantile([1, 2], 0.5, method="best"),
        lambda xp: xp.quantile([1, 2], 0.5, weights=[1, 1]),
        lambda xp: xp.quantile([1, 2], 0.5, method="inverted_cdf", weights=[1, -1]),
        lambda xp: xp.nanargmax([[np.nan], [1]], 1),
        lambda xp: xp.cov([1, 2], fweights=[0.5, 1]),
        lambda xp: xp.cov([1, 2], aweights=[-1, 2]),
        lambda xp: xp.cov(np.ones((2, 2, 2))),
        lambda xp: xp.gradient([1, 2], edge_order=2),
        lambda xp: xp.gradient([1, 2], [1, 2, 3]),
        lambda xp: xp.gradient([1, 2], 1, 2),
        lambda xp: xp.interp(1, [], []),
        lambda xp: xp.interp(1, [1], [1], period=0),
        lambda xp: xp.cross([1], [1]),
        lambda xp: xp.polyfit([1, 2], [1], 1),
        lambda xp: xp.sort([1], kind="nonsense"),
        lambda xp: xp.argsort([1], kind="nonsense"),
    ],
)
def test_raises_what_numpy_raises(call):
    with pytest.raises((ValueError, TypeError)) as theirs:
        call(np)
    with ta.config(backend="numpy"), pytest.raises(theirs.type):
        call(tnp)


def test_compiled_code_raises_for_bad_values(backend):
    bad = np.array([[1, 0], [np.nan, 1]])
    for function, argument, message in (
        (lambda x: x**x, np.array([2, -1]), "negative integer powers"),
        (lambda x: linalg.inv(x), bad, r"NaNs, but has one at index \[1, 0\]"),
        (lambda x: linalg.solve(x, x), np.ones((2, 2)), "singular"),
        (lambda x: linalg.knn(x, x), bad, "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            ta.jit(function)(argument)


def test_the_covariance_of_many_variables():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(257, 5)) + 1j * random.normal(size=(257, 5)), random.random(5)
    with ta.config(backend="numpy"):
        np.testing.assert_allclose(tnp.cov(x, aweights=weights), np.cov(x, aweights=weights), atol=1e-13)
