"""The fused join-aggregate: its numerics, its choice of strategy, and its limits."""

import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_like_duckdb, assert_like_pandas
from tpuapps import db

PRODUCT = "SELECT g, h, SUM(v * w) AS total FROM a JOIN b USING (k) GROUP BY g, h"


def sides(rows, keys, groups, seed=0):
    random = np.random.default_rng(seed)

    def side(group, value):
        sizes = {"k": keys, group: groups, value: 100}
        return pd.DataFrame({name: random.integers(size, size=rows) for name, size in sizes.items()})

    return {"a": side("g", "v"), "b": side("h", "w")}


def choice(plan):
    return [step.strategy for step in plan.steps if step.operation == "db.join_aggregate"]


def partitions(profile):
    return sum(step.operation == "db.join" for step in profile.steps)


def sums_by_key(keys, values, strategy):
    """Each key is a group of the right side, so all of the left side is one row of a matrix."""
    a = pd.DataFrame({"k": keys, "v": values})
    b = pd.DataFrame({"k": np.unique(keys), "h": np.unique(keys)})
    return db.lazy(a).merge(b, on="k").groupby("h").v.sum().collect(strategy).tolist()


@pytest.fixture(params=STRATEGIES)
def strategy(request, target):
    with ta.config(backend="numpy"):
        yield request.param


def test_integers_stay_exact(strategy):
    assert sums_by_key([0, 0, 1], [2**53, 1, -(2**62)], strategy) == [2**53 + 1, -(2**62)]
    assert sums_by_key([0, 0], np.int8([100, 100]), strategy) == [200]
    assert sums_by_key([0, 0], np.uint16([65535, 1]), strategy) == [65536]
    assert sums_by_key([0, 0], [2**62, 2**62], strategy) == [-(2**63)]  # pandas wraps


def test_floats_keep_their_digits_beside_other_groups(strategy):
    assert sums_by_key([0, 1, 1], [1e12, 1e-9, 1e-9], strategy) == pytest.approx(
        [1e12, 2e-9], rel=1e-14, abs=0
    )
    assert sums_by_key([0, 0, 1], [1e300, 1e300, 1e-300], strategy) == pytest.approx(
        [2e300, 1e-300], rel=1e-14, abs=0
    )
    assert sums_by_key([0, 0], np.float32([257, 2049]), strategy) == [2306]


def test_infinities_and_nulls_stay_in_their_groups(strategy):
    assert sums_by_key([0, 0, 1, 2], [np.inf, 1, np.nan, 5], strategy) == [np.inf, 0, 5]


def test_an_infinity_meets_each_factor_by_itself(strategy):
    a = pd.DataFrame({"k": 0, "v": [np.inf] + [1.0] * 19})
    b = pd.DataFrame({"k": 0, "w": [0.0] + [1.0] * 19})
    query = "SELECT isnan(SUM(v * w)), SUM(v * (w + 1)) FROM a JOIN b USING (k)"
    assert db.sql(query, a=a, b=b, strategy=strategy).iloc[0].tolist() == [True, np.inf]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a.g, COUNT(*), MIN(a.v) FROM a, a b WHERE b.v > 1000 GROUP BY 1",
        "SELECT COUNT(*), MIN(a.v), SUM(a.v) FROM a, a b WHERE b.v > 1000",
        "SELECT COUNT(*), SUM(a.v) FROM a LEFT JOIN a b ON b.v > 1000",
        "SELECT a.g, SUM(a.v * b.v) FROM a, a b WHERE b.v > 10 GROUP BY 1",
    ],
)
def test_a_side_of_a_cross_join_may_have_no_rows(strategy, query):
    assert_like_duckdb(query, {"a": sides(100, 2, 2)["a"]}, [strategy])


@pytest.mark.parametrize("select", ["a.s::INT, COUNT(*)", "SUM(a.s::INT * b.v)", "MAX(a.s::INT)"])
def test_rows_that_a_join_drops_raise_no_error(strategy, select):
    row = np.arange(2500)
    a = pd.DataFrame({"k": row % 50, "s": np.where(row % 50 < 25, row.astype(str), "x")})
    b = pd.DataFrame({"k": row[:300] % 25, "v": row[:300]})
    query = f"SELECT {select} FROM a JOIN b USING (k) GROUP BY ALL"
    assert_like_duckdb(query, {"a": a, "b": b}, [strategy])
    with pytest.raises(ValueError, match="cannot read the text 'x'"):
        db.sql(query, a=a, b=b.assign(k=b.k + 1), strategy=strategy)


def test_a_difference_of_large_floats_does_not_cancel(strategy):
    a = pd.DataFrame({"k": [0] * 3, "v": 1e15 + np.array([0.125, 0.25, 0.5])})
    b = pd.DataFrame({"k": [0] * 101, "w": 1e15})
    assert (
        db.sql("SELECT SUM(v - w) FROM a JOIN b USING (k)", a=a, b=b, strategy=strategy).iloc[0, 0] == 88.375
    )


def test_sql_sums_pass_64_bits(strategy):
    a = pd.DataFrame({"k": [0, 0, 0, 1], "g": [0, 0, 0, 1], "v": [2**61 + 1, 2**61, 2**61, -3]})
    b = pd.DataFrame({"k": [0, 0, 1], "h": 0, "w": [2, 3, 1]})
    result = db.sql(f"{PRODUCT} HAVING total + 1 > -9 ORDER BY total DESC", a=a, b=b, strategy=strategy)
    assert result.total.tolist() == [(3 * 2**61 + 1) * 5, -3]
    whole = pd.DataFrame({"v": np.array([2**64 - 1, 2**64 - 2], np.uint64)})
    query = "SELECT SUM(v), AVG(v), MAX(SUM(v)) OVER () FROM t WHERE v > 5"
    assert db.sql(query, t=whole, strategy=strategy).iloc[0].tolist() == [2**65 - 3, 2.0**64, 2**65 - 3]


def test_null_keys_match_in_pandas_but_not_in_sql(strategy):
    a, b = pd.DataFrame({"k": [1, np.nan, np.nan]}), pd.DataFrame({"k": [np.nan, 1], "h": 0})
    assert db.lazy(a).merge(b, on="k").groupby("h").size().collect(strategy).tolist() == [3]
    assert db.sql("SELECT COUNT(*) FROM a JOIN b USING (k)", a=a, b=b, strategy=strategy).iloc[0, 0] == 1


def test_sql_compares_signed_and_unsigned_keys_exactly():
    a, b = pd.DataFrame({"k": [2**53 + 1, 2**53]}), pd.DataFrame({"k": np.array([2**53 + 1, 5], np.uint64)})
    assert db.sql("SELECT a.k FROM a JOIN b USING (k)", a=a, b=b).k.tolist() == [2**53 + 1]


def test_counts_pass_float32(backend, target):
    a, b = pd.DataFrame({"k": np.zeros(97 * 257, int)}), pd.DataFrame({"k": np.zeros(673, int)})
    assert (
        db.sql("SELECT COUNT(*) FROM a JOIN b USING (k)", a=a, b=b, strategy="matmul").iloc[0, 0] == 2**24 + 1
    )


def test_a_group_whose_sum_is_zero_exists_and_one_without_pairs_does_not(strategy):
    a = pd.DataFrame({"k": [0, 0, 1], "g": [0, 0, 1], "v": [1, -1, 2]})
    b = pd.DataFrame({"k": [0, 1], "h": [0, 1], "w": [5, 5]})
    assert db.sql(f"{PRODUCT} ORDER BY g", a=a, b=b, strategy=strategy).values.tolist() == [
        [0, 0, 0],
        [1, 1, 10],
    ]


def test_many_pairs_on_few_keys_take_a_dense_product():
    tables = sides(20_000, keys=64, groups=32)
    with ta.profile() as profile:
        result = db.sql(PRODUCT, tables)
    assert choice(profile) == choice(ta.explain(db.sql, PRODUCT, tables)) == ["matmul"]
    a, b = (
        table.groupby([group, "k"]).sum().unstack(fill_value=0)
        for table, group in zip(tables.values(), "gh", strict=True)
    )
    np.testing.assert_array_equal(result.set_index(["g", "h"]).total.unstack(), a.to_numpy() @ b.to_numpy().T)


def test_a_million_keys_build_no_dense_matrix():
    tables = sides(1_000_000, keys=1_000_000, groups=256)
    tracemalloc.start()
    with ta.config(backend="numpy"), ta.profile() as profile:
        result = db.sql(PRODUCT, tables)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "matmul" not in choice(profile) and peak < 400e6
    left, right = (np.bincount(table.k, table.iloc[:, 2], 1_000_000) for table in tables.values())
    assert result.total.sum() == left @ right


def test_dense_clusters_among_many_groups_take_a_blocked_product():
    tables = sides(200_000, keys=128, groups=96)
    cluster = np.arange(200_000) % 48
    for table, group in zip(tables.values(), "gh", strict=True):
        table["k"] += 128 * cluster
        table[group] += 96 * cluster
    with ta.config(backend="numpy"), ta.profile() as profile:
        result = db.sql(PRODUCT, tables)
    assert choice(profile) == ["blocked"]
    first = {name: table[cluster == 0] for name, table in tables.items()}
    expected = assert_like_duckdb(f"{PRODUCT} ORDER BY g, h", first)
    pd.testing.assert_frame_equal(result[result.g < 96].sort_values(["g", "h"], ignore_index=True), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_small_memory_limit_gives_batches_and_the_same_answer(strategy):
    tables = sides(1500, keys=150, groups=90)
    with ta.config(backend="numpy", memory_limit="60kB"), ta.profile() as profile:
        assert_like_duckdb(PRODUCT.replace("AS total", ", MAX(v)"), tables, [strategy])
    assert sum(step.operation == "db.aggregate" for step in profile.steps) > 8


def test_what_is_not_a_product_is_aggregated_in_batches():
    def chain(a, b):
        rows = a.merge(b, on="k").query("v < w").assign(x=lambda t: abs(t.v - t.w) / 4)
        return rows.groupby("g", sort=False).x.agg(["sum", "mean", "max", "size"])

    tables = sides(1500, keys=100, groups=50)
    with ta.config(backend="numpy", memory_limit="300kB"), ta.profile() as profile:
        assert_like_pandas(chain, *tables.values())
    assert partitions(profile) > 2


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_table_that_only_filters_still_multiplies_rows_if_its_keys_repeat(repeats):
    facts = pd.DataFrame({"k": np.arange(20_000) % 50 - 5, "v": np.arange(20_000)})
    tables = {"facts": facts, "d": pd.DataFrame({"k": np.arange(40).repeat(repeats)})}
    assert_like_duckdb("SELECT SUM(v), COUNT(*) FROM facts JOIN (FROM d WHERE k % 3 = 0) USING (k)", tables)


@pytest.mark.parametrize("offset", [0, 3])
def test_filters_and_expressions_in_batches_that_start_anywhere(framework, offset):
    values = np.arange(4096 + offset)[offset:]
    with ta.config(memory_limit="40kB"):
        result = db.sql("SELECT v + 1 AS w FROM t WHERE v <> 9", t=pd.DataFrame({"v": values}, copy=False))
    np.testing.assert_array_equal(result.w, values[values != 9] + 1)


@pytest.fixture(scope="module")
def one_key():
    return pd.DataFrame({"k": np.zeros(400_000, int), "v": np.arange(400_000)})


@pytest.mark.parametrize(
    "query",
    [
        lambda t: db.sql("SELECT * FROM t a JOIN t b USING (k)", t=t),
        lambda t: db.sql("SELECT median(a.v * b.v) FROM t a, t b", t=t),
        lambda t: db.sql("SELECT a.v, b.v, COUNT(*) FROM t a JOIN t b USING (k) GROUP BY 1, 2", t=t),
        lambda t: db.lazy(t).merge(t, on="k").collect(),
        lambda t: db.lazy(t).merge(t, on="k", how="outer").collect(),
    ],
)
def test_a_result_too_large_is_refused_with_its_row_count(one_key, query):
    with pytest.raises(MemoryError, match="160,000,000,000 rows"):
        query(one_key)


@pytest.mark.exhaustive
def test_such_a_join_can_still_be_aggregated_or_sampled(one_key):
    assert db.sql("SELECT COUNT(*) FROM t a JOIN t b USING (k)", t=one_key).iloc[0, 0] == 400_000**2
    total = db.sql("SELECT SUM(a.v * b.v) FROM t a JOIN t b USING (k)", t=one_key).iloc[0, 0]
    assert total == (399_999 * 200_000) ** 2
    assert db.lazy(one_key).merge(one_key, on="k").head(3).collect().v_y.tolist() == [0, 1, 2]


def test_filters_move_below_joins_and_unused_columns_go():
    a, b = sides(10, 4, 4).values()
    query = db.lazy(a).merge(b, on="k").query("v > 5 and h == 1").groupby("g").size().reset_index()
    assert [line.strip() for line in repr(query).splitlines()[3:]] == [
        "inner join on k = k",
        "filter (v > 5)",
        "scan frame: 10 rows of k, g, v",
        "filter (h = 1)",
        "scan frame: 10 rows of k, h",
    ]


def test_explain_lists_the_steps_of_the_run_and_runs_none():
    a, b = sides(500, 16, 8).values()
    query = db.lazy(a).query("v > 5").merge(b, on="k").groupby(["g", "h"]).w.mean().sort_values()
    with ta.config(backend="numpy", plan_for="tpu-v5e"), ta.profile() as profile:
        plan = query.explain()
        assert {step.operation for step in profile.steps} <= {"db.read"}  # the planner needs statistics
        query.collect()
    planned, ran = (
        [(step.operation, step.strategy) for step in one.steps if step.operation != "db.read"]
        for one in (plan, profile)
    )
    assert planned == ran[: len(planned)] and ("db.join_aggregate", "matmul") in planned
    assert plan.steps[-1].is_estimate and not plan.steps[0].is_estimate


def test_the_product_compiles_for_the_matrix_unit(tpu_compiler_present):
    plan = ta.explain(db.sql, PRODUCT, sides(2000, 16, 8), plan_for="tpu-v5e", compile=True)
    assert choice(plan) == ["matmul"] and plan.uses_matrix_unit


def test_a_small_query_loads_no_framework():
    script = f"""
import sys, pandas as pd
from tpuapps import db
assert "sqlglot" not in sys.modules
a, b = (pd.DataFrame({{"k": [1, 1, 2], g: [0, 1, 0], v: [3, 4, 5]}}) for g, v in ("gv", "hw"))
assert db.sql("{PRODUCT} ORDER BY total DESC", a=a, b=b).total[0] == 34
query = "SELECT k, MAX(s) FROM t WHERE k < (SELECT COUNT(*) FROM t u WHERE u.k = t.k) GROUP BY k"
assert len(db.sql(query, t=a.assign(s=["a", "b", "c"]))) == 1
assert not {{"jax", "tensorflow", "numba"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "change",
    [{}, {"v": -1}, {"v": 2**24 + 1}, {"v": 2**50}],
    ids=["small", "one negative", "one large", "one past float64"],
)
def test_small_integers_take_float32_only_while_it_is_exact(backend, change):
    random, rows = np.random.default_rng(0), 60_000
    a, b = (
        pd.DataFrame(
            {
                "k": np.arange(rows) % 256,
                g: random.integers(128, size=rows),
                v: random.integers(256, size=rows),
            }
        )
        for g, v in ("gv", "hw")
    )
    a.loc[1, list(change)] = list(change.values())
    query = PRODUCT.replace("total", "total, g AS again, SUM(v * w) AS twice")
    result = db.sql(query, a=a, b=b, strategy="matmul")
    left = a.pivot_table("v", "g", "k", "sum", fill_value=0).to_numpy(np.int64)
    right = b.pivot_table("w", "k", "h", "sum", fill_value=0).to_numpy(np.int64)
    assert result.total.tolist() == (left @ right)[result.g, result.h].tolist()
    arrays = [result[name].to_numpy() for name in result]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


def test_many_floats_in_one_cell_do_not_drift(backend):
    a, b = pd.DataFrame({"k": np.zeros(1 << 19, int), "v": 0.1}), pd.DataFrame({"k": [0, 0], "w": [1.0, 1.0]})
    total = db.sql("SELECT SUM(v * w) FROM a JOIN b USING (k)", a=a, b=b, strategy="matmul").iloc[0, 0]
    assert total == pytest.approx(0.1 * 2**20, rel=1e-13)


def test_sums_past_64_bits_are_exact_and_counts_an_error():
    t = pd.DataFrame({"k": np.zeros(1 << 16, int), "v": np.arange(1 << 16) % 4})
    tables = "FROM t a JOIN t b USING (k) JOIN t c USING (k) JOIN t d USING (k)"
    assert db.sql(f"SELECT SUM(a.v) {tables}", t=t).iloc[0, 0] == 3 * 2**63
    with pytest.raises(ValueError, match="does not fit in BIGINT"):
        db.sql(f"SELECT COUNT(*) {tables}", t=t)


def test_groups_without_pairs_are_found_where_sums_are_zero(backend):
    tables = sides(300, keys=200, groups=16)
    tables["a"]["v"] = tables["a"].v.mask(tables["a"].v < 30) % 2
    assert_like_duckdb(PRODUCT, tables, ["matmul"])


@pytest.mark.parametrize("change", ["none", "a sum of zero", "a group without rows"])
def test_a_product_in_which_every_group_may_have_a_sum(change):
    random = np.random.default_rng(0)
    k, g, h, v, w = random.integers([[4], [10], [4], [9], [9]], size=(5, 800))
    v = np.where(g == 1, 0, v) if change == "a sum of zero" else v
    g = np.where(g == 1, 2, g) if change == "a group without rows" else g
    frames = {"a": pd.DataFrame({"k": k, "g": g, "v": v}), "b": pd.DataFrame({"k": k, "h": h, "w": w})}
    assert_like_duckdb("SELECT g, h, SUM(v * w) FROM a JOIN b USING (k) GROUP BY g, h", frames, ["matmul"])
