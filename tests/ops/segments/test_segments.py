"""Sums, counts and extremes by segment, against NumPy and exact sums."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import INTEGERS, assert_matches, batched, quick, random_array, widened
from tpuapps import ops

SUMS = ["matmul", "scatter"]
EXTREMES = ["scatter", "compare"]
DTYPES = [*INTEGERS, "bool", "float16", "float32", "float64", "complex64", "complex128"]
PLANS = st.sampled_from(["cpu", "tpu-v5e"])


@pytest.fixture(params=["cpu scatter", "tpu-v5e scatter", "tpu-v5e matmul"])
def form(request):
    """Each kernel that sums: gives its strategy, under the plan that selects it."""
    plan_for, strategy = request.param.split()
    with ta.config(plan_for=plan_for):
        yield strategy


def random_ids(rows, count):
    return np.random.default_rng(rows).integers(-2, count + 2, rows)


def by_segment(reduce, values, ids, count):
    results = [reduce(values[ids == segment]) for segment in range(count)]
    return np.array(results, reduce(values[:0]).dtype).reshape(count, *values.shape[1:])


def assert_sums(actual, values, ids, count, skip_nan=False):
    values = np.where(np.isnan(values), 0, values).astype(values.dtype) if skip_nan else values
    with np.errstate(invalid="ignore"):
        expected = by_segment(lambda rows: widened(rows).sum(0), values, ids, count)
    scale = by_segment(lambda rows: np.abs(widened(rows)).sum(0), values, ids, count)
    assert_matches(
        actual, expected, values.sum().dtype if values.dtype.kind in "biu" else values.dtype, scale
    )


def expected_extremes(how, values, ids, count, skip_nan=False):
    if values.dtype.kind == "f":
        limits = (np.inf, -np.inf)
    else:
        limits = (
            (True, False)
            if values.dtype == bool
            else (np.iinfo(values.dtype).max, np.iinfo(values.dtype).min)
        )
    ufunc = ((np.fmin, np.fmax) if skip_nan else (np.minimum, np.maximum))[how == "max"]
    return by_segment(lambda rows: ufunc.reduce(rows, 0, initial=limits[how == "max"]), values, ids, count)


def test_columns_of_every_kind_in_one_pass(backend, form):
    ids = random_ids(3000, 37)
    columns = [random_array(3000, dtype) for dtype in ("int8", "uint32", "int64", "bool", "float32")]
    columns.append(random_array((3000, 2), "float64"))
    counts, *sums = ops.segment_sum((None, *columns), ids, 37, strategy=form)
    assert_sums(counts, np.ones(3000, bool), ids, 37)
    for actual, column in zip(sums, columns, strict=True):
        assert_sums(actual, column, ids, 37)


@pytest.mark.parametrize("strategy", [*SUMS, "host"])
@pytest.mark.parametrize("dtype", DTYPES)
@quick
@given(st.integers(0, 70), st.sampled_from([(), (1,), (0,), (2, 3)]), st.integers(0, 40), PLANS)
def test_any_shape_and_dtype(strategy, dtype, rows, tail, count, plan_for):
    values, ids = random_array((rows, *tail), dtype), random_ids(rows, count)
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_sums(ops.segment_sum(values, ids, count, strategy=strategy), values, ids, count)


@pytest.mark.parametrize("strategy", SUMS)
@pytest.mark.parametrize("width", [32, 64])
@quick
@given(data=st.data(), skip_nan=st.booleans())
def test_floats_of_any_magnitude(strategy, width, data, skip_nan):
    largest = 2.0 ** (120 if width == 32 else 1010)
    ordinary = st.floats(-largest, largest, width=width).filter(lambda x: x == 0 or abs(x) > 1 / largest)
    elements = st.one_of(ordinary, ordinary, ordinary, st.sampled_from([np.inf, -np.inf, np.nan]))
    values = np.array(data.draw(st.lists(elements, min_size=1, max_size=30)), f"float{width}")
    ids = random_ids(len(values), 6)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        sums = ops.segment_sum(values, ids, 6, skip_nan=skip_nan, strategy=strategy)
    assert_sums(sums, values, ids, 6, skip_nan)


def test_segments_do_not_spoil_each_other(backend, form):
    groups = [[np.inf, 1], [np.nan], [5], [1e12], [1e-9, 1e-9], [1e300, 1e300], [np.inf, -np.inf]]
    groups += [[1.5e308, 1.5e308], [-1e-300, -1e-300], [2.0**53, 1]]
    values, ids = np.concatenate(groups), np.repeat(range(10), [*map(len, groups)])
    sums = ops.segment_sum(values, ids, 10, skip_nan=True, strategy=form)
    np.testing.assert_array_equal(sums, [np.inf, 0, 5, 1e12, 2e-9, 2e300, np.nan, np.inf, -2e-300, 2.0**53])


def test_a_tpu_plan_rounds_a_float64_sum_once():
    values = random_array(5000, "float64") * 10.0 ** (np.arange(5000) % 4)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert ops.segment_sum(values, np.zeros(5000, int), 1)[0] == math.fsum(values)


def test_values_are_not_rounded_to_bfloat16(backend, form):
    with ta.config(precision="fast"):
        assert ops.segment_sum(np.float32([257, 2049]), [0, 0], 1, strategy=form) == 2306


@pytest.mark.parametrize("strategy", SUMS)
def test_counts_pass_the_integers_of_float32(framework, strategy):
    ids = np.zeros(2**24 + 1, np.int8)
    assert ops.segment_count(tnp.asarray(ids), 1, strategy=strategy)[0] == 16777217


@pytest.mark.parametrize("strategy", SUMS)
def test_limb_sums_pass_the_integers_of_float32(backend, strategy):
    values = np.full(200_001, -1, np.int32)
    assert ops.segment_sum(values, np.zeros(len(values), int), 1, strategy=strategy)[0] == -200_001


@pytest.mark.parametrize("strategy", SUMS)
def test_float32_does_not_drift(framework, strategy):
    sums = ops.segment_sum(np.full(2**22, 0.1, np.float32), np.zeros(2**22, np.int8), 1, strategy=strategy)
    assert sums[0] == np.float32(419430.4)


@pytest.mark.parametrize("strategy", ["scatter", "host"])
@pytest.mark.parametrize("count", [1, 100_000])
def test_float64_does_not_drift(backend, strategy, count):
    sums = ops.segment_sum(np.full(2**19, 0.1), np.zeros(2**19, int), count, strategy=strategy)
    assert sums[0] == pytest.approx(2**19 / 10, rel=1e-13, abs=0)


@pytest.mark.parametrize("strategy", SUMS)
@pytest.mark.parametrize("ids", [np.uint8([255, 0, 255]), np.int64([255, 0, 255, 2**32, -(2**32)])])
def test_ids_of_any_width(backend, strategy, ids):
    assert_matches(ops.segment_count(ids, 256, strategy=strategy), np.bincount([255, 0, 255]))


@pytest.mark.parametrize("strategy", SUMS)
def test_similar_lengths_share_a_program(framework, strategy):
    with ta.profile() as profile:
        for rows in range(1000, 1020):
            ids = random_ids(rows, 5)
            assert_sums(ops.segment_sum(ids, ids, 5, strategy=strategy), ids, ids, 5)
    assert sum(step.compiled for step in profile.steps) <= 1


@pytest.mark.parametrize("strategy", SUMS)
@pytest.mark.parametrize("count", [7, 700])
def test_rows_and_segments_beyond_the_memory_limit(backend, strategy, count):
    values, ids = random_array(1500, "int32"), random_ids(1500, count)
    sums = batched(ops.segment_sum, values, ids, count, strategy=strategy, memory_limit=32_000)
    assert_sums(sums, values, ids, count)


def test_long_input_has_one_answer_at_any_address(framework):
    rows = 2**21 + 100
    values, ids = random_array(rows + 1, "float64"), np.arange(rows + 1) % 5
    sums = ops.segment_sum(values[1:], ids[1:], 5)
    assert_sums(sums, values[1:], ids[1:], 5)
    np.testing.assert_array_equal(sums, ops.segment_sum(values[1:].copy(), ids[1:].copy(), 5))
    assert_matches(ops.segment_count(ids[1:], 5), np.bincount(ids[1:]))


def test_float64_batches_keep_their_range_on_a_tpu_plan(backend):
    values, ids = random_array(900, "float64") * 1e300, random_ids(900, 3)
    with ta.config(plan_for="tpu-v5e"):
        assert_sums(batched(ops.segment_sum, values, ids, 3, memory_limit=30_000), values, ids, 3)


def test_inside_a_compiled_function_and_on_the_device(backend, target):
    values, ids = random_array(2100, "float64"), random_ids(2100, 5)
    function = ta.jit(lambda x, ids: (ops.segment_sum(x, ids, 5), ops.segment_max(x, ids, 5)))
    sums, maxima = function(values, ids)
    assert_sums(sums, values, ids, 5)
    assert_matches(maxima, expected_extremes("max", values, ids, 5))
    on_device = ops.segment_sum(tnp.asarray(ids), ids, 5)
    assert isinstance(on_device, ta.Array)
    assert_sums(on_device, ids, ids, 5)


@pytest.mark.parametrize("strategy", [*EXTREMES, "host"])
@pytest.mark.parametrize("how", ["min", "max"])
@quick
@given(
    st.sampled_from(DTYPES[:-2]), st.integers(0, 60), st.sampled_from([(), (2,)]), st.integers(0, 9), PLANS
)
def test_extremes_of_any_shape_and_dtype(strategy, how, dtype, rows, tail, count, plan_for):
    values, ids = random_array((rows, *tail), dtype), random_ids(rows, count)
    with ta.config(backend="numpy", plan_for=plan_for):
        actual = getattr(ops, f"segment_{how}")(values, ids, count, strategy=strategy)
    assert_matches(actual, expected_extremes(how, values, ids, count), ulps=0)


@pytest.mark.parametrize(
    "strategy, how, skip_nan",
    [("scatter", "max", False), ("compare", "min", False), ("scatter", "min", True)],
)
def test_extremes_keep_or_skip_nan(backend, target, strategy, how, skip_nan):
    ids, values = np.arange(100_000) % 3, random_array(100_000, "float64").copy()
    values[[50_001, 70_000, 70_001]] = np.nan, -np.nan, -np.inf
    columns = (values * 1e300, random_array(100_000, "uint64")) if skip_nan else (values.astype(np.float32),)
    results = getattr(ops, f"segment_{how}")(columns, ids, 4, skip_nan=skip_nan, strategy=strategy)
    for actual, column in zip(results, columns, strict=True):
        assert_matches(actual, expected_extremes(how, column, ids, 4, skip_nan), ulps=0)


def test_extremes_beyond_the_memory_limit(backend):
    values, ids = random_array(3000, "float32"), random_ids(3000, 900)
    minima = batched(ops.segment_min, values, ids, 900, strategy="scatter", memory_limit=32_000)
    assert_matches(minima, expected_extremes("min", values, ids, 900), ulps=0)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([1, 2], [0], 1), ValueError, r"shape \(2,\), but there are 1 segment_ids"),
        (([1], [0.5], 1), TypeError, "must be integers, not float64"),
        (([1], [[0]], 1), ValueError, "one axis"),
        ((["a"], [0], 1), TypeError, "`values` is not numeric"),
        (([1], [0], -1), ValueError, "at least 0"),
        (([1], [0], 1.0), TypeError, "Python integer"),
        (([1], [0], 2**40), ValueError, "over the limit"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"ops.segment_sum.*{message}"):
        ops.segment_sum(*arguments)


def test_complex_values_have_no_extremes():
    with pytest.raises(TypeError, match="no order"):
        ops.segment_max([1j], [0], 1)
