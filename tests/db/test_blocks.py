"""The building blocks against NumPy and pandas, on each backend and strategy, whole and in batches."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tpuapps.db.pandas.groups.reductions import cumulative, reduce
from tpuapps.db.pandas.joins.pairs import join_rows, join_size
from tpuapps.db.pandas.sorting import order_rows

ROWS, GROUPS = 1000, 37
ADDING = ["count", "sum", "mean", "var", "all"]
COMPARING = ["min", "idxmax", "last", "prod"]


@pytest.fixture(params=["whole", "batches"])
def batched(request):
    # One-hot operands take kilobytes a row.
    limit = "400kB" if request.node.callspec.params.get("strategy") == "matmul" else "40kB"
    with ta.config(memory_limit=limit if request.param == "batches" else None), ta.profile() as profile:
        yield
    if request.param == "batches":
        assert max(step.batches for step in profile.steps) > 1


def grouped(dtype):
    random = np.random.default_rng(0)
    codes = random.integers(-1, GROUPS, ROWS)
    values = random.integers(0 if dtype == "uint64" else -9, 9, ROWS).astype(dtype)
    if values.dtype.kind == "f":
        values = np.where(random.random(ROWS) < 0.1, np.nan, values / 4)
    return values, codes, pd.Series(values)[codes >= 0].groupby(codes[codes >= 0])


def check_reductions(hows, dtype, strategy):
    values, codes, groups = grouped(dtype)
    for how in hows:
        result = reduce(how, values, codes, GROUPS + 1, strategy=strategy)
        expected = getattr(groups, how)().to_numpy()
        np.testing.assert_array_equal(result.counts, [*groups.count(), 0])
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(result.values[:-1], expected, rtol=1e-12, atol=1e-14, err_msg=how)
        else:
            np.testing.assert_array_equal(result.values[:-1], expected, err_msg=how)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["scatter", "matmul", "sort"])
def test_reductions_of_floats(backend, strategy):
    check_reductions(ADDING + (COMPARING if strategy != "matmul" else []), "float64", strategy)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["scatter", "matmul", "sort"])
def test_reductions_of_unsigned_integers(backend, strategy):
    check_reductions(["sum", "mean"] + (["max", "prod"] if strategy != "matmul" else []), "uint64", strategy)


def test_reductions_on_a_tpu_plan(framework):
    with ta.config(plan_for="tpu-v5e"):
        check_reductions(["mean", "std", "idxmin", "median", "nunique"], "int32", "auto")


@pytest.mark.parametrize("strategy", ["scatter", "matmul", "sort"])
def test_float64_sums_on_a_tpu_plan_keep_their_range(backend, strategy):
    values, codes, groups = grouped("float64")
    with ta.config(plan_for="tpu-v5e"):
        result = reduce("sum", values * 2.0**900, codes, GROUPS, strategy=strategy)
    np.testing.assert_array_equal((result.values / 2.0**900, result.counts), (groups.sum(), groups.count()))


@pytest.mark.parametrize("strategy", ["scatter", "matmul", "sort", "host"])
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_reductions_in_batches(dtype, strategy, batched):
    hows = ADDING + (COMPARING if strategy != "matmul" else [])
    with ta.config(backend="numpy"):
        check_reductions(
            hows + (["median", "nunique"] if strategy in ("sort", "host") else []), dtype, strategy
        )


def test_more_groups_than_fit_in_memory(backend):
    codes = np.random.default_rng(1).permutation(3000)
    with ta.config(memory_limit="64kB"), ta.profile() as profile:
        result = reduce("sum", codes * 2, codes, 3000, strategy="scatter")
    assert result.values.tolist() == list(range(0, 6000, 2))
    assert profile.steps[0].batches > 4


@pytest.mark.parametrize("how", ["first", "last", "idxmin", "idxmax", "var", "prod"])
def test_each_row_is_sent_once_however_many_ranges_the_groups_need(how):
    random = np.random.default_rng(4)
    codes, values = random.integers(-1, 4000, 20_000), random.integers(1, 4, 20_000)
    codes[(codes > 1000) & (codes < 2500)] = 7
    groups = pd.Series(values)[codes >= 0].groupby(codes[codes >= 0])
    with ta.config(backend="numpy", memory_limit="64kB"), ta.profile() as profile:
        result = reduce(how, values, codes, 4000, strategy="scatter")
    np.testing.assert_allclose(result.values[result.counts > 0], getattr(groups, how)(), 1e-12, 1e-14)
    assert profile.bytes_to_device < 2 * (codes.nbytes + values.nbytes)


def test_running_totals(backend, batched):
    values, codes, groups = grouped("float64")
    values[5], codes[5] = np.inf, -1
    groups = pd.Series(values)[codes >= 0].fillna(0).groupby(codes[codes >= 0])
    np.testing.assert_array_equal(
        cumulative("cumsum", values, codes, GROUPS, strategy="sort")[codes >= 0], groups.cumsum()
    )
    np.testing.assert_array_equal(
        cumulative("cumcount", None, codes, GROUPS, strategy="sort")[codes >= 0], groups.cumcount()
    )


def test_sorting_is_stable_and_exact(backend, batched):
    random = np.random.default_rng(2)
    floats = random.choice([-np.inf, -1e300, -0.0, 0.0, 5e-324, 1 + 2**-52, 1, np.inf, np.nan, -np.nan], ROWS)
    unsigned = random.choice(np.array([0, 2**63, 2**64 - 1], np.uint64), ROWS)
    narrow = [random.integers(-128, 128, ROWS).astype(np.int8)]
    halves = [unsigned.astype(np.uint32)], [floats.clip(-1e30, 1e30).astype(np.float32)]
    cases = [([unsigned, floats], "sort"), (narrow, "sort"), *((one, "host") for one in (narrow, *halves))]
    for keys, strategy in [*cases, ([unsigned, floats], "host")]:
        ordering = order_rows(keys, strategy=strategy)
        np.testing.assert_array_equal(ordering.rows, np.lexsort(keys[::-1]))
        np.testing.assert_array_equal(
            ordering.is_new, ~pd.DataFrame(dict(enumerate(keys))).iloc[ordering.rows].duplicated()
        )


def check_join(strategy, is_unique):
    random = np.random.default_rng(3)
    left = random.integers(-1, 700, 300)
    right = random.permutation(np.arange(-1, 699))[:500] if is_unique else random.integers(-1, 90, 500)
    left[:40] = 7
    matches = (left[:, None] == right) & (right >= 0)
    assert join_size(left, right, 700) == matches.sum()
    np.testing.assert_array_equal(join_rows(left, right, 700, strategy=strategy), np.nonzero(matches))
    left_rows, right_rows = np.nonzero(np.column_stack([~matches.any(axis=1), matches]))
    np.testing.assert_array_equal(
        join_rows(left, right, 700, how="left", strategy=strategy), (left_rows, right_rows - 1)
    )


@pytest.mark.parametrize("strategy", ["gather", "sort", "matmul"])
@pytest.mark.parametrize("is_unique", [True, False])
def test_row_pairs(backend, target, strategy, is_unique):
    check_join(strategy, is_unique)


@pytest.mark.parametrize("strategy", ["gather", "sort", "matmul"])
@pytest.mark.parametrize("is_unique", [True, False])
def test_row_pairs_when_neither_side_fits_in_memory(strategy, is_unique):
    limit = "200kB" if strategy == "matmul" else "20kB"
    with ta.config(backend="numpy", memory_limit=limit), ta.profile() as profile:
        check_join(strategy, is_unique)
    assert profile.steps[0].batches >= 4


@pytest.mark.parametrize("strategy", ["gather", "sort", "matmul"])
def test_a_join_s_work_under_a_memory_limit_grows_with_its_rows(strategy):
    def bytes_sent(rows):
        left, right = (np.random.default_rng(seed).permutation(rows) for seed in (0, 1))
        with ta.config(backend="numpy", memory_limit="200kB"), ta.profile() as profile:
            pairs = join_rows(left, right, rows, strategy=strategy)
        np.testing.assert_array_equal(pairs, (np.arange(rows), np.argsort(right)[left]))
        return profile.bytes_to_device

    assert bytes_sent(32_000) < 5 * bytes_sent(8000)


@given(
    strategy=st.sampled_from(["gather", "sort"]),
    how=st.sampled_from(["inner", "left"]),
    sizes=st.tuples(*[st.sampled_from([0, 1, 60, 400])] * 2),
    count=st.sampled_from([1, 7, 300, 5000]),
    crowded=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 99),
)
@settings(max_examples=60)
def test_partitions_keep_pandas_order_whatever_the_skew(strategy, how, sizes, count, crowded, seed):
    random = np.random.default_rng(seed)
    left, right = (random.integers(-1, count, size) for size in sizes)
    right[random.random(len(right)) < crowded] = left[:3] = count // 2
    with ta.config(backend="numpy", memory_limit="8kB"):
        pairs = join_rows(left, right, count, how=how, strategy=strategy)
    np.testing.assert_array_equal(pairs, join_rows(left, right, count, how=how, strategy="host"))


def test_host_strategies():
    check_join("host", is_unique=False)
    values, codes, groups = grouped("int64")
    np.testing.assert_array_equal(
        cumulative("cumsum", values, codes, GROUPS, strategy="host")[codes >= 0], groups.cumsum()
    )


def test_long_columns_are_cut_on_cache_lines_without_losing_a_row():
    rows = np.arange(2_200_000)
    with ta.config(backend="numpy"), ta.profile() as profile:
        first = reduce("first", None, rows % 5, 5, strategy="scatter")
    assert profile.steps[0].batches == 4
    assert (first.values.tolist(), first.counts.tolist()) == ([0, 1, 2, 3, 4], [440_000] * 5)
