"""Correlation against SciPy's."""

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import assert_matches, batched, quick, random_array
from tpuapps import ops

STRATEGIES = ["shift", "conv", "matmul"]


def assert_correlation(actual, x, weights, mode="valid", stride=1):
    dtype = np.result_type(x, weights)
    wide = {"f": np.float64, "c": np.complex128, "b": np.int64}.get(dtype.kind, dtype)
    kernel = weights.astype(wide).conj().reshape((1,) * (x.ndim - weights.ndim) + weights.shape)
    expected = scipy.signal.correlate(x.astype(wide), kernel, mode, "direct")
    expected = expected[..., *[slice(None, None, stride)] * weights.ndim]
    if dtype.kind in "biu":
        assert_matches(actual, expected.astype(dtype))
    else:
        assert_matches(actual, expected, dtype, np.abs(x[np.isfinite(x)]).max() * np.abs(kernel).sum())


@pytest.mark.parametrize(
    "strategy, shape, window, dtype",
    [
        ("conv", (300,), (4,), "int32"),
        ("shift", (2, 9, 140), (3, 2), "float32"),
        ("matmul", (2, 9, 140), (3, 2), "float64"),
        ("conv", (5, 6, 7), (2, 3, 1), "float32"),
    ],
)
def test_one_to_three_dimensions(backend, target, strategy, shape, window, dtype):
    x, weights = random_array(shape, dtype), random_array(window, dtype, 1)
    assert_correlation(ops.conv(x, weights, mode="same", strategy=strategy), x, weights, "same")


@pytest.mark.parametrize("strategy", [*STRATEGIES, "host"])
@pytest.mark.parametrize("plan_for", ["cpu", "tpu-v5e"])
@quick
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3),
    st.sampled_from([(), (2,), (1, 2)]),
    st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "float64", "complex64", "complex128"]),
    st.sampled_from(["valid", "same", "full"]),
    st.integers(1, 3),
)
def test_any_shape_mode_and_dtype(strategy, plan_for, axes, batch, dtype, mode, stride):
    x = random_array((*batch, *map(sum, axes)), dtype)
    weights = random_array([taps for taps, _ in axes], dtype, 1)
    with ta.config(backend="numpy", plan_for=plan_for):
        actual = ops.conv(x, weights, mode=mode, stride=stride, strategy=strategy)
    assert_correlation(actual, x, weights, mode, stride)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_long_window(backend, strategy):
    x, weights = random_array(1500, "float32"), random_array(1100, "float32", 1)
    assert_correlation(ops.conv(x, weights, strategy=strategy), x, weights)


@pytest.mark.parametrize(
    "strategy, channels, filters, stride, dtype",
    [("conv", 4, 3, 2, "float32"), ("matmul", 70, 130, 1, "int8")],
)
def test_channels(backend, target, strategy, channels, filters, stride, dtype):
    x, weights = random_array((2, 4, 50, channels), dtype), random_array((2, 5, channels, filters), dtype, 1)
    windows = sliding_window_view(x, (2, 5), (1, 2))[:, ::stride, ::stride]
    expected = np.einsum("nhwcij,ijcf->nhwf", windows, weights)
    actual = ops.conv(x, weights, channels=True, stride=stride, strategy=strategy)
    assert_matches(actual, expected, scale=10 * channels)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_infinities_reach_only_their_neighbours(backend, strategy):
    x, weights = random_array((4, 60), "float32").copy(), np.float32([[1, 0, -2], [3, 1, 1]])
    x[1, 5], x[1, 20], x[2, 40:42] = np.inf, np.nan, (np.inf, -np.inf)
    assert_correlation(ops.conv(x, weights, strategy=strategy), x, weights)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_values_are_not_rounded_to_bfloat16(backend, strategy):
    assert ops.conv(np.float32([257, 2049]), np.float32([1, 1]), strategy=strategy) == 2306


def test_int8_is_close(backend):
    x, weights = random_array((9, 80), "float32"), random_array((3, 3), "float32", 1)
    error = np.abs(ops.conv(x, weights, precision="int8") - scipy.signal.correlate(x, weights, "valid"))
    assert 1e-4 < error.max() <= 9 * np.abs(x).max() * np.abs(weights).max() / 126


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tiles_with_halos(backend, strategy):
    x, weights = random_array((2, 90, 100), "float32"), random_array((3, 4), "float32", 1)
    actual = batched(ops.conv, x, weights, mode="full", stride=2, strategy=strategy, memory_limit=90_000)
    assert_correlation(actual, x, weights, "full", 2)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_inside_a_compiled_function_and_on_the_device(backend, strategy):
    x, weights = random_array((40, 9), "float32"), random_array((5, 1), "float32", 1)
    function = ta.jit(lambda x, weights: ops.conv(x, weights, mode="same", strategy=strategy))
    assert_correlation(function(x, weights), x, weights, "same")
    on_device = ops.conv(tnp.asarray(x), weights, strategy=strategy)
    assert isinstance(on_device, ta.Array)
    assert_correlation(on_device, x, weights)


@pytest.mark.parametrize(
    "x, weights, options, message",
    [
        ((3,), (4,), {}, "does not fit"),
        ((3,), (2, 2), {}, "1 to 3 axes"),
        ((3,), (0,), {}, "not empty"),
        ((3,), (2,), {"mode": "wrap"}, "mode must be"),
        ((3,), (2,), {"stride": 0}, "at least 1"),
        ((3,), (2,), {"stride": (1, 1)}, "does not match"),
        ((5, 3), (2, 4, 1), {"channels": True}, "channels differ: 3 and 4"),
    ],
)
def test_bad_arguments(x, weights, options, message):
    with pytest.raises(ValueError, match=f"ops.conv.*{message}"):
        ops.conv(np.ones(x), np.ones(weights), **options)
