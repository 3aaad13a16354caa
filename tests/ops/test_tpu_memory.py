"""A TPU may pad a short last axis to 128, which would make an int32 [2²⁵, 4] array 32 times its size."""

import sys

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import ops


def test_a_short_last_axis_keeps_memory_near_the_data(tpu_compiler_present):
    values, ids = np.zeros((2**25, 4), np.int32), np.zeros(2**25, np.int32)
    plan = ta.explain(ops.segment_sum, values, ids, 1024, plan_for="tpu-v5e", compile=True)
    assert plan.uses_matrix_unit
    assert plan.temp_bytes <= 2 * values.nbytes
    assert plan.steps[0].peak_bytes <= 4 * values.nbytes


def test_wide_tables_are_summed_a_chunk_at_a_time(tpu_compiler_present):
    ids = np.zeros(2**23, np.int32)
    plan = ta.explain(ops.segment_count, ids, 2**18, strategy="matmul", plan_for="tpu-v5e", compile=True)
    assert plan.temp_bytes <= ids.nbytes


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_chunk_at_a_time_gives_the_same_sums(backend, monkeypatch, dtype):
    monkeypatch.setattr("tpuapps.ops.segments.adders._MOST_SUMS_SIDE_BY_SIDE", 0)
    random, rows = np.random.default_rng(0), 2**16 + 999
    values, ids = random.integers(-(2**40), 2**40, rows).astype(dtype), random.integers(3, size=rows)
    with ta.config(plan_for="tpu-v5e"):
        sums = ta.jit(lambda *arrays: ops.segment_sum(*arrays, 3, strategy="matmul"))(values, ids)
    exact = [values[ids == segment].astype(np.int64).sum() for segment in range(3)]
    np.testing.assert_array_equal(sums, np.array(exact).astype(dtype))


def test_a_table_as_long_as_the_rows_is_not_filled_by_a_plain_product(backend):
    ids = np.zeros(2**20, np.int32)
    plan = ta.explain(ops.segment_sum, ids, ids, 2**18, plan_for="tpu-v5e")
    assert plan.steps[0].strategy == ("fused" if backend == "jax" else "scatter")


def test_long_running_totals_of_64_bits(backend):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, (2**16 + 1, 2))
    with ta.config(plan_for="tpu-v5e"):
        np.testing.assert_array_equal(ops.cumsum(values, 0, strategy="scan"), values.cumsum(0))


@pytest.mark.parametrize("strategy", ["matmul", "spectral"])
def test_transforms_in_blocks_of_lines(backend, monkeypatch, strategy):
    monkeypatch.setattr(sys.modules[ops.dft.__module__], "_POINTS_PER_BLOCK", 100)
    x = np.random.default_rng(0).random((7, 11, 5), np.float32)
    with ta.config(plan_for="tpu-v5e"):
        ours = ops.dft(x, (1, 2), inverse=True, strategy=strategy)
    np.testing.assert_allclose(ours, np.fft.ifft2(x), atol=1e-6)


@pytest.mark.parametrize("columns", [512, 513])
def test_large_real_transforms(backend, columns):
    x = np.random.default_rng(0).standard_normal((515, columns), np.float32)
    with ta.config(plan_for="tpu-v5e"):
        modes = tnp.fft.rfft(x, norm="ortho")
        back = tnp.fft.irfft(modes, columns, norm="ortho")
    assert (modes.dtype, back.dtype) == (np.complex64, np.float32)
    np.testing.assert_allclose(modes, np.fft.rfft(x, norm="ortho"), atol=1e-5)
    np.testing.assert_allclose(back, x, atol=1e-5)
