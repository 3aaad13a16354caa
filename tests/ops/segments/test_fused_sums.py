"""The fused kernel of sums by segment: interpreted against NumPy, and lowered for its chips."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tpuapps import core, ops
from tpuapps.ops.segments import windows
from tpuapps.ops.segments.fixed_point import add_bits
from tpuapps.ops.segments.problem import Segments
from tpuapps.ops.segments.sums import FUSED_SUMS, SEGMENT_SUM
from tpuapps.runtime import fused
from tpuapps.runtime.planning.targets import TARGETS

ROWS, SEGMENTS = 3 * windows.BLOCK_ROWS + 5, 2 * windows.WINDOW + 9


def by_numpy(values, ids, count):
    sums = np.zeros((count, *values.shape[1:]), np.sum(values[:1]).dtype)
    kept = (ids >= 0) & (ids < count)
    np.add.at(sums, ids[kept], values[kept])
    return sums


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from([-1, 0, 127, 128, 8191, 8192, 16383, 16384, SEGMENTS - 1, SEGMENTS]),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 99),
)
def check_crowded_ids(places, seed):
    random = np.random.default_rng(seed)
    ids = np.resize(np.repeat(places, windows.BLOCK_ROWS + seed % 3 - 1), ROWS)
    ids = random.permutation(
        np.where(random.random(ROWS) < seed % 2 / 50, random.integers(SEGMENTS, size=ROWS), ids)
    )
    values = random.integers(-(2**63), 2**63, ROWS)
    assert np.array_equal(
        ops.segment_sum(values, ids, SEGMENTS, strategy="fused"), by_numpy(values, ids, SEGMENTS)
    )


def test_integers_wrap_as_numpys_do_wherever_blocks_and_windows_end(with_kernels):
    check_crowded_ids()


@pytest.mark.parametrize("count", [300, pytest.param(SEGMENTS, marks=pytest.mark.exhaustive)])
def test_narrow_types_counts_and_rows_of_values(with_kernels, count):
    random = np.random.default_rng(0)
    ids = random.integers(-2, count + 2, ROWS)
    columns = (
        random.integers(-128, 128, (ROWS, 3, 3), np.int8),
        random.integers(2**32, size=ROWS, dtype=np.uint32),
    )
    *found, counts = ops.segment_sum((*columns, None), ids, count, strategy="fused")
    assert all(
        np.array_equal(sums, by_numpy(one, ids, count)) for sums, one in zip(found, columns, strict=True)
    )
    assert np.array_equal(counts, by_numpy(np.ones(ROWS, int), ids, count))


def test_floats_are_rounded_once_and_specials_stay_in_their_segments(with_kernels):
    random = np.random.default_rng(0)
    ids = random.integers(100, size=ROWS) * 163
    values = random.normal(size=ROWS) * 10.0 ** (ids % 600 - 300)
    ids[:5], values[:5] = [1, 2, 3, 3, 16384], [np.inf, np.nan, np.inf, -np.inf, -np.inf]
    expected = np.zeros(SEGMENTS)
    expected[ids[5:]] = [math.fsum(values[ids == one]) for one in ids[5:]]
    expected[[1, 2, 3, 16384]] = np.inf, np.nan, np.nan, -np.inf
    with ta.config(plan_for="tpu-v5e"):
        np.testing.assert_array_equal(ops.segment_sum(values, ids, SEGMENTS, strategy="fused"), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize(("rows", "plan"), [(0, None), (ROWS, None), (ROWS, "tpu-v5e")])
def test_other_floats_in_several_calls(with_kernels, monkeypatch, dtype, rows, plan):
    monkeypatch.setattr(windows, "_MOST_ROWS", 5000)
    random = np.random.default_rng(0)
    ids, values = random.integers(SEGMENTS, size=rows), random.integers(-99, 99, rows).astype(dtype)
    values *= 1 + 2j if values.dtype.kind == "c" else 1
    expected = by_numpy(np.where(ids % 7, values, 0), ids, SEGMENTS)
    with ta.config(plan_for=plan):
        found = ops.segment_sum(
            np.where(ids % 7, values, np.nan), ids, SEGMENTS, skip_nan=True, strategy="fused"
        )
    assert np.array_equal(found, expected)


def test_a_traced_function_gets_it_only_by_force(lowered, monkeypatch):
    monkeypatch.setattr(fused, "_outcome", lambda key: "")  # as after a trial
    counted = ta.jit(lambda ids: ops.segment_count(ids, 1 << 20))
    assert lowered.indexed(lowered.planned("tpu-v5e", counted, np.arange(1 << 20))) == {"scatter": 1}


@pytest.mark.exhaustive
def test_it_can_be_mapped_and_differentiated_by_force(with_kernels):
    ids, values = np.array([0, 2, 0, -1]), np.arange(8, dtype=np.float32).reshape(2, 4)

    def squares(values):
        return (ops.segment_sum(values, ids, 3, strategy="fused") ** 2).sum()

    assert np.asarray(ta.vmap(squares)(values)).tolist() == [5, 125]
    assert np.asarray(ta.grad(squares)(values[1])).tolist() == [20, 10, 20, 0]


def test_bits_add_as_floats_do():
    random = np.random.default_rng(0)
    values = random.normal(size=200) * 2.0 ** random.integers(-70, 70, 200)
    values = np.array([*values, *-values[:9], 0, 1.7e308, -1.7e308, 1e-300, np.inf, -np.inf, np.nan])
    one, other = (np.ascontiguousarray(x) for x in np.meshgrid(values, values))
    with ta.config(backend="numpy"), np.errstate(all="ignore"):
        found = add_bits(*(core.asarray(x.view(np.int64)) for x in (one, other)))
        np.testing.assert_allclose(np.asarray(found).view(float), one + other, rtol=2**-52)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float32", marks=pytest.mark.exhaustive)])
def test_it_has_no_race(lowered, dtype):
    random = np.random.default_rng(0)
    values, ids = random.integers(-99, 99, (2100, 2)).astype(dtype), random.integers(9000, size=2100)
    (found,) = lowered.with_race_detector(SEGMENT_SUM, Segments((values,), ids, 9000))
    assert np.array_equal(found, by_numpy(values, ids, 9000))


@pytest.mark.parametrize("chip", ["tpu-v5e", pytest.param("tpu-v6e", marks=pytest.mark.exhaustive)])
def test_it_lowers_to_mosaic_and_fits(lowered, chip):
    programs = lowered.programs(SEGMENT_SUM, FUSED_SUMS.sample(None, TARGETS[chip]), chip)
    assert lowered.indexed(programs) == {"sort": 1, "kernel": 8}
    assert (
        max(lowered.mosaic(one).most_vmem_bytes for one in lowered.kernels(programs))
        < TARGETS[chip].on_chip_bytes
    )


@pytest.mark.parametrize(
    ("plan", "count", "strategy"),
    [("tpu-v5e", 1 << 20, "fused"), ("tpu-v5e", 1000, "matmul"), ("gpu-h100", 1 << 20, "scatter")],
)
def test_it_is_a_tpus_default_for_many_segments(with_kernels, plan, count, strategy):
    (step,) = ta.explain(
        ops.segment_sum, np.ones(1 << 21), np.zeros(1 << 21, int), count, plan_for=plan
    ).steps
    assert step.strategy == strategy
    assert ("adds atomically" in step.reason) == plan.startswith("gpu")
