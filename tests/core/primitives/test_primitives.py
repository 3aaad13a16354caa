"""Each primitive gives NumPy's answer on every backend, eagerly and compiled."""

import numpy as np
import pytest

import tpuapps as ta
from tpuapps import core

X = np.random.default_rng(0).integers(1, 9, (4, 6))
ROWS = np.array([3, 0, 0, 2], np.int32)


def added(x):
    result = x.copy()
    np.add.at(result, ROWS, x)
    return result


def replaced(x):
    result = x.copy()
    result[1:3, 2] = 0
    return result


CASES = {
    "arithmetic": (lambda x: (x + 1) * x - x // 2 + x % 3 + x**2, None),
    "negate": (lambda x: abs(-x), None),
    "compare": (lambda x: (x > 3) & ~(x == 5) | (x <= 1), None),
    "where": (lambda x: core.where(x > 3, x, 0), lambda x: np.where(x > 3, x, 0)),
    "maximum": (lambda x: core.maximum(x, 4), lambda x: np.maximum(x, 4)),
    "slices": (lambda x: x[::-1, None, 1:5:2][..., 0], None),
    "gather": (lambda x: x[ROWS][:, [1, -1]] + x[ROWS, ROWS][:, None], None),
    "scatter": (lambda x: core.scatter(x, ROWS, x, "add"), added),
    "update": (lambda x: x.at[1:3, 2].set(0), replaced),
    "window": (lambda x: core.dynamic_slice(x, (x[0, 0] * 0 + 3, 1), (2, 2)), lambda x: x[2:, 1:3]),
    "along": (lambda x: core.gather_along_axis(x, ROWS[:, None]), lambda x: x[np.arange(4), ROWS][:, None]),
    "pad": (
        lambda x: core.pad_constant(x, [(1, 0), (0, 2)], 7),
        lambda x: np.pad(x, [(1, 0), (0, 2)], constant_values=7),
    ),
    "roll": (lambda x: core.roll(x.T, 2, 0), lambda x: np.roll(x.T, 2, 0)),
    "sum": (lambda x: core.sum(x, 0), lambda x: x.sum(0)),
    "max": (lambda x: core.max(x, 1, keepdims=True), lambda x: x.max(1, keepdims=True)),
    "argmin": (lambda x: core.argmin(x, 1, np.int64), lambda x: x.argmin(1)),
    "cumsum": (lambda x: core.accumulate(x, "add", 1), lambda x: x.cumsum(1, x.dtype)),
    "cummax": (lambda x: core.accumulate(x, "max", 0), lambda x: np.maximum.accumulate(x, 0)),
    "argsort": (lambda x: core.argsort(x, 1, np.int64), lambda x: x.argsort(1, kind="stable")),
    "product": (lambda x: x @ x.T, None),
}


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float32"])
def test_primitives_match_numpy(backend, dtype):
    x = X.astype(dtype)
    compiled = ta.jit(lambda x: {name: ours(x) for name, (ours, _) in CASES.items()})(x)
    for name, (ours, theirs) in CASES.items():
        expected = (theirs or ours)(x)
        np.testing.assert_array_equal(compiled[name], expected, err_msg=name, strict=True)
        if dtype == "float32":
            np.testing.assert_array_equal(
                np.asarray(ours(core.asarray(x))), expected, err_msg=name, strict=True
            )


@pytest.mark.parametrize(
    ("dtype", "sums"), [("int8", "int32"), (core.bfloat16, "float32"), ("float64", None)]
)
def test_narrow_products_sum_in_a_wider_type(backend, dtype, sums):
    x = (X * 15).astype(dtype)
    product, correlated = ta.jit(
        lambda x: (
            core.dot(x, x, (1, 1), dtype=sums),
            core.conv(x[..., None], x[0, :3, None, None], dtype=sums),
        )
    )(x)
    np.testing.assert_array_equal(product, 225 * X @ X.T)
    np.testing.assert_array_equal(correlated[..., 0], [225 * np.correlate(row, X[0, :3]) for row in X])
