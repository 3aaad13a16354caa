import pickle
import statistics
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.calls import METHODS
from tests.db.helpers import POOLS, check, column
from tpuapps import db

STRATEGIES = ["matmul", "scatter", "sort"]
SUMS = ["sum", "count", "size", "mean", "var", "std", "any", "all", "value_counts"]
CHOICES = ["min", "max", "first", "last", "idxmin", "idxmax", "prod"]


@pytest.fixture(params=["matmul", "scatter"])
def strategy(request, backend, target):
    return request.param


def compare(frame, call, strategy, by="k", **options):
    steps = check(
        lambda: call(db.groupby(frame, by, strategy=strategy, **options)),
        lambda: call(frame.groupby(by, **options)),
    )
    assert steps, "pandas raised"
    return call(db.groupby(frame, by, strategy=strategy, **options))


def one_group(values, dtype=None):
    return pd.DataFrame({"k": 0, "v": np.asarray(values, dtype)})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_method_runs_under_each_strategy(strategy):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"k": random.integers(-3, 9, 200) * 2, "v": random.normal(size=200), "w": np.arange(200) % 3}
    )
    frame.loc[::7, "v"] = np.nan
    before = frame.copy()
    with ta.config(backend="numpy"):
        for name in METHODS:
            ours = getattr(db.groupby(frame, "k"), name)
            if name not in (
                SUMS if strategy == "matmul" else SUMS + CHOICES if strategy == "scatter" else METHODS
            ):
                with pytest.raises(ta.UnsupportedError, match=f'no "{strategy}" strategy.*"sort"'):
                    ours(strategy=strategy)
                continue
            steps = check(lambda ours=ours: ours(strategy=strategy), getattr(frame.groupby("k"), name))
            assert name.startswith("cum") or strategy in {step.strategy for step in steps}
    pd.testing.assert_frame_equal(frame, before)


def test_products_serve_any_number_of_groups():
    frame = pd.DataFrame({"k": np.arange(400) % 300 * 131, "v": np.arange(400.0)})
    with ta.config(backend="numpy"):
        steps = check(db.groupby(frame, "k", strategy="matmul").sum, frame.groupby("k").sum)
    assert {step.strategy for step in steps if step.operation == "db.aggregate"} == {"matmul"}


@pytest.mark.parametrize("name", POOLS)
def test_every_dtype_is_a_key_and_a_value(name):
    values = column(name, 40, np.random.default_rng(1))
    frame = pd.DataFrame({"k": values, "v": POOLS[name].take(np.arange(40) % 5).array})
    with ta.config(backend="numpy"):
        compare(
            frame,
            lambda g: g.v.agg(["count", "first", "last", "nunique"]),
            "sort",
            observed=True,
            dropna=False,
        )


@pytest.mark.exhaustive
def test_agg_transform_and_summaries_are_compiled(framework):
    frame = pd.DataFrame({"k": list("abcab") * 4, "j": [1, 2] * 10, "v": np.arange(20.0)})
    compare(
        frame, lambda g: g.agg(total=("v", "sum"), middle=("v", "median")), "auto", ["k", "j"], as_index=False
    )
    compare(frame, lambda g: g.agg({"v": ["min", "count"]}), "auto", sort=False)
    compare(frame, lambda g: g["v"].transform("mean"), "auto")
    check(
        lambda: db.pivot_table(frame, "v", "k", "j", margins=True),
        lambda: frame.pivot_table("v", "k", "j", margins=True),
    )
    check(lambda: db.crosstab(frame.k, frame.j, strategy="matmul"), lambda: pd.crosstab(frame.k, frame.j))
    check(lambda: db.value_counts(frame.k, strategy="matmul"), frame.k.value_counts)
    check(lambda: db.value_counts(frame, ["k", "j"]), lambda: frame.value_counts(["k", "j"]))


def test_integer_sums_are_exact_and_widen_only_when_they_must(strategy):
    for values, dtype, total, result_dtype in [
        ([60, 60], "int8", 120, "int8"),
        ([100, 100], "int8", 200, "int64"),
        ([2**53, 1], "int64", 2**53 + 1, "int64"),
        ([2**63 - 1, -(2**63), -1], "int64", -2, "int64"),
    ]:
        result = compare(one_group(values, dtype), lambda g: g.v.sum(), strategy)
        assert (result.item(), result.dtype) == (total, result_dtype)


@pytest.mark.exhaustive
def test_float_sums_keep_each_groups_accuracy(strategy):
    frame = pd.DataFrame(
        {"k": [0, 1, 1, 2, 2, 3, 3, 4], "v": [1e12, 1e-9, 1e-9, 1e300, 1e300, np.inf, 1, np.nan]}
    )
    assert compare(frame, lambda g: g.v.sum(), strategy).tolist() == [1e12, 2e-9, 2e300, np.inf, 0]
    assert compare(one_group([257, 2049], "float32"), lambda g: g.v.sum(), strategy).item() == 2306


def test_variance_does_not_cancel(backend, target):
    frame = pd.DataFrame({"k": [0, 0, 0, 1], "v": 1e9 + np.array([1.0, 2, 3, 4])})
    np.testing.assert_array_equal(compare(frame, lambda g: g.v.var(), "scatter"), [1, np.nan])


def test_variance_in_batches_survives_a_stray_first_value():
    values = np.concatenate([[0.0], 1e9 + np.arange(4000) % 7])
    frame = pd.DataFrame({"k": np.concatenate([[0], np.arange(4000) // 2000]), "v": values})
    with ta.config(backend="numpy", memory_limit="20kB"):
        result = db.groupby(frame, "k", strategy="scatter").v.var()
    # pandas' own variance is less accurate here, so compare with exact arithmetic.
    np.testing.assert_allclose(result, frame.groupby("k").v.agg(statistics.variance), rtol=1e-13)


def test_a_group_without_values_stays(backend):
    frame = one_group([np.nan, np.nan])
    result = compare(frame, lambda g: g.v.agg(["sum", "count", "size", "mean", "min", "max"]), "scatter")
    np.testing.assert_array_equal(result.iloc[0], [0, 0, 2, np.nan, np.nan, np.nan])
    assert np.isnan(compare(frame, lambda g: g.v.sum(min_count=1), "scatter").item())


@pytest.mark.filterwarnings("ignore:The default of observed")
def test_nulls_and_categories_in_keys(backend):
    frame = pd.DataFrame({"k": [1, 1, np.nan], "j": [2, np.nan, 2], "v": [1, 2, 4]})
    assert compare(frame, lambda g: g.v.sum(), "matmul", ["k", "j"]).tolist() == [1]
    assert compare(frame, lambda g: g.v.sum(), "matmul", ["k", "j"], dropna=False).tolist() == [1, 2, 4]
    frame = pd.DataFrame({"k": pd.Categorical(["b", "b"], ["b", "a"]), "v": [1, 2]})
    compare(frame, lambda g: g.v.sum(), "matmul")


@pytest.mark.exhaustive
def test_long_groups_neither_drift_nor_stop_counting(framework):
    rows = 2**24 + 1
    frame = pd.DataFrame({"k": np.zeros(rows, np.int8), "v": np.full(rows, 0.1, np.float32)})
    for strategy in ("matmul", "scatter"):
        assert db.groupby(frame, "k", strategy=strategy).size().item() == rows
    assert db.groupby(frame[: 2**22], "k").v.sum().item() == pytest.approx(419_430.4, rel=2e-7)


def test_extremes_treat_nan_as_pandas_does_at_any_length(framework):
    values = np.arange(100_000.0)
    values[50_000] = np.nan
    assert compare(one_group(values), lambda g: g.v.max(), "scatter").item() == 99_999
    if "skipna" in pd.api.typing.SeriesGroupBy.max.__code__.co_varnames:
        assert np.isnan(compare(one_group(values), lambda g: g.v.max(skipna=False), "scatter").item())


def test_time_bins():
    frame = pd.DataFrame({"t": pd.date_range("2020", periods=9, freq="11D")[::-1], "v": range(9)})
    with ta.config(backend="numpy"):
        compare(frame, lambda g: g.v.agg(["size", "max"]), "scatter", pd.Grouper(key="t", freq="W"))


@pytest.mark.exhaustive
def test_flights(framework, data):
    flights = pd.read_csv(
        data / "tables/nycflights13/flights.csv.gz", usecols=["month", "tailnum", "arr_delay"]
    )
    for by in ("month", "tailnum"):
        compare(flights, lambda g: g["arr_delay"].agg(["sum", "count", "mean"]), "auto", by)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda g: g.v.agg(lambda v: v.max() - v.min()), "Python callable"),
        (lambda g: g.v.transform(lambda v: v - v.mean()), "Python callable"),
        (lambda g: g.v.transform("ffill"), "ffill has no"),
        (lambda g: g.v.cummax(), "cummax has no"),
        (lambda g: g.v.agg(["sem"]), "sem has no"),
        (lambda g: g.s.sum(), "sum of object values"),
        (lambda g: g.half.sum(), "sum of float16 values"),
        (lambda g: g.half.mean(), "mean of float16 values"),
    ],
)
def test_other_calls_go_to_pandas_with_a_reason(call, reason):
    frame = pd.DataFrame({"k": [0, 0, 1], "v": [1.0, 2, 4], "s": pd.Series(list("abc"), dtype=object)})
    frame["half"] = np.array([0.1, 0.2, 0.3], np.float16)
    (step,) = check(lambda: call(db.groupby(frame, "k")), lambda: call(frame.groupby("k")), on_tensors=False)
    assert step.strategy == "host"
    assert reason in step.reason
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match=reason):
        call(db.groupby(frame, "k"))


def test_explain_plans_every_step_and_runs_nothing():
    groups = db.groupby(pd.DataFrame({"k": np.arange(5000) % 50, "v": 1}), "k")
    with ta.profile() as profile:
        plan = ta.explain(groups.v.agg, ["sum", "mean", "idxmax", "median", "std"], plan_for="tpu-v5e")
    assert {step.device for step in plan.steps} == {"tpu-v5e"}
    assert [step.operation for step in plan.steps].count("db.scan") == 5
    assert ta.explain(groups.v.sum).steps[0].strategy == "host"
    assert {step.operation for step in profile.steps} <= {"db.read"}
    assert groups.v.sum(strategy="scatter").tolist() == [100] * 50


def test_a_tpu_sums_on_its_matrix_unit(tpu_compiler_present):
    rows = np.arange(2**22, dtype=np.int32)
    groups = db.groupby(pd.DataFrame({"k": rows % 1024, "v": rows}), "k")
    plan = ta.explain(groups.v.sum, plan_for="tpu-v5e", compile=True)
    assert plan.uses_matrix_unit
    assert plan.estimated_cycles <= 1_500_000


def test_small_input_loads_no_framework():
    program = (
        "import sys, pandas as pd; from tpuapps import db\n"
        "t = pd.DataFrame({'k': range(1000), 'v': 1.0}); db.groupby(t, 'k').v.sum(); db.merge(t, t, on='k')\n"
        "assert not {'jax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_long_column_that_only_pandas_can_sum_loads_no_framework():
    program = (
        "import sys, numpy as np, pandas as pd; from tpuapps import db\n"
        "t = pd.DataFrame({'k': np.arange(10**7).astype('uint8'), 'v': np.float16(0)})\n"
        "assert len(db.groupby(t, 'k').v.sum()) == 256\n"
        "assert not {'jax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bad_input_is_named():
    frame = one_group([1])
    with pytest.raises(KeyError, match=r"db.groupby: no column 'x' \(table has 'k', 'v'\)"):
        db.groupby(frame, "x")
    with pytest.raises(KeyError, match=r"not found: x"):
        db.groupby(frame, "k")["x"]
    with pytest.raises(TypeError, match="but got dict"):
        db.groupby({"k": [1]}, "k")
    with pytest.raises(ValueError, match="no strategy 'fast'"):
        db.groupby(frame, "k").sum(strategy="fast")


def test_it_behaves_like_a_pandas_groupby():
    groups = pickle.loads(pickle.dumps(db.groupby(pd.DataFrame({"k": [3, 4, 3], "v": [1, 2, 3]}), "k")))
    assert (len(groups), groups.ngroups, [key for key, _ in groups]) == (2, 2, [3, 4])
    assert groups.get_group(3)["v"].tolist() == [1, 3]
