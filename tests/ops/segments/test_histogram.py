"""Histograms against NumPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import assert_matches, batched, quick, random_array
from tpuapps import ops

STRATEGIES = ["scatter", "matmul"]


def assert_histogram(actual, x, bins, limits=None, weights=None):
    counts, edges = np.histogram(x, bins, limits, weights=weights)
    assert_matches(actual[0], counts, scale=x.size)
    assert_matches(actual[1], edges, ulps=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_values_on_and_beside_the_edges(backend, target, strategy):
    edges = np.linspace(-0.3, 0.7, 11)
    x = np.concatenate(
        [edges, np.nextafter(edges, 9), np.nextafter(edges, -9), [np.nan, np.inf, -np.inf, -0.0]]
    )
    assert_histogram(ops.histogram(x, 10, (-0.3, 0.7), strategy=strategy), x, 10, (-0.3, 0.7))


@pytest.mark.parametrize("strategy", [*STRATEGIES, "host"])
@pytest.mark.parametrize("plan_for", ["cpu", "tpu-v5e"])
@quick
@given(
    st.sampled_from([0, 2, 50, (6, 7)]),
    st.sampled_from(["uint8", "int32", "int64", "float32", "float64"]),
    st.sampled_from([1, 7, 256, 3000, [-1, 0, 0, 100], [-np.inf, -0.5, 0, 2**30, np.inf]]),
    st.sampled_from([None, (-1, 100)]),
    st.sampled_from([None, "int64", "float64"]),
)
def test_any_bins_and_weights(strategy, plan_for, shape, dtype, bins, limits, weighted):
    x = random_array(shape, dtype)
    weights = None if weighted is None else random_array(shape, "int8", 1).astype(weighted)
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_histogram(ops.histogram(x, bins, limits, weights, strategy=strategy), x, bins, limits, weights)


def test_a_tpu_plan_keeps_the_range_of_float64_and_both_zeros():
    x, edges = np.array([-0.0, 0.0, 1e-300, 1e300, 2e300]), [-1, 0, 1e-301, 1.5e300, 2e300]
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert_histogram(ops.histogram(x, edges), x, edges)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batches(backend, strategy):
    x = random_array(3000, "uint8")
    assert_histogram(
        batched(ops.histogram, x, 256, (0, 256), strategy=strategy, memory_limit=90_000), x, 256, (0, 256)
    )


def test_inside_a_compiled_function_and_on_the_device(backend, target):
    x, weights = random_array(500, "float32"), random_array(500, "float32", 1)
    assert_histogram(
        ta.jit(lambda x, weights: ops.histogram(x, 9, weights=weights))(x, weights), x, 9, None, weights
    )
    on_device = ops.histogram(tnp.asarray(x), 9)
    assert all(isinstance(part, ta.Array) for part in on_device)
    assert_histogram(on_device, x, 9)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([1.0, np.nan],), ValueError, "not finite"),
        (([1], 0), ValueError, "must be positive"),
        (([1], [2, 1]), ValueError, "monotonically"),
        (([1], [2]), ValueError, "two edges"),
        (([1], 2, None, [1, 2]), ValueError, "weights has shape"),
        (([1j],), TypeError, "no order"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"ops.histogram.*{message}"):
        ops.histogram(*arguments)
