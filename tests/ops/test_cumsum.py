"""Running totals against NumPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import assert_matches, batched, quick, random_array, widened
from tpuapps import ops

STRATEGIES = ["scan", "matmul"]


def assert_totals(actual, x, axis=None):
    with np.errstate(invalid="ignore"):
        expected, dtype = np.cumsum(widened(x), axis), np.cumsum(x, axis).dtype
    assert_matches(actual, expected, dtype, np.cumsum(np.abs(widened(x)), axis) + 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_several_levels_of_blocks(backend, target, strategy):
    x = random_array(20_000, "uint64")
    assert_totals(ops.cumsum(x, strategy=strategy), x)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "host"])
@pytest.mark.parametrize("plan_for", ["cpu", "tpu-v5e"])
@quick
@given(
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=12),
    st.sampled_from(["bool", "int8", "uint32", "int64", "float16", "float32", "float64", "complex128"]),
    st.sampled_from([None, 0, -1]),
)
def test_any_shape_axis_and_dtype(strategy, plan_for, shape, dtype, axis):
    x = random_array(shape, dtype)
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_totals(ops.cumsum(x, axis, strategy=strategy), x, axis)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_infinities_reach_only_later_totals(backend, strategy):
    x = np.ones((2, 300), np.float32)
    x[0, 7], x[0, 200], x[1, 130] = -np.inf, np.inf, np.nan
    assert_totals(ops.cumsum(x, 1, strategy=strategy), x, 1)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "host"])
def test_float32_does_not_drift(backend, strategy):
    x = np.full(2**20, 0.1, np.float32)
    np.testing.assert_allclose(ops.cumsum(x, strategy=strategy), np.cumsum(x, dtype=float), rtol=4e-6)


def test_a_tpu_plan_keeps_small_totals_before_a_large_value():
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        np.testing.assert_array_equal(ops.cumsum([1e-9, 1e-9, 1e12]), [1e-9, 2e-9, 1e12])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tiles_carry_their_totals(backend, strategy):
    x = random_array((9, 50, 21), "int16")
    assert_totals(batched(ops.cumsum, x, 1, strategy=strategy, memory_limit=90_000), x, 1)


def test_inside_a_compiled_function_and_on_the_device(backend):
    x = random_array((3, 200), "int32")
    assert_totals(ta.jit(lambda x: ops.cumsum(x, 1, strategy="matmul"))(x), x, 1)
    on_device = batched(ops.cumsum, tnp.asarray(x), memory_limit=50_000)
    assert isinstance(on_device, ta.Array)
    assert_totals(on_device, x)


def test_a_missing_axis():
    with pytest.raises(np.exceptions.AxisError, match=r"ops\.cumsum: axis 1 is out of bounds"):
        ops.cumsum([1, 2], 1)
