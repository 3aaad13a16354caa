"""Aggregates and window functions against DuckDB."""

import contextlib
import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_like_duckdb, examples
from tpuapps import db

duckdb = pytest.importorskip("duckdb")
pytestmark = pytest.mark.skipif(duckdb.__version__.startswith("1."), reason="DuckDB 1.4 differs in corners")


def table(rows, seed=0):
    random = np.random.default_rng(seed)

    def some_null(values, dtype):
        return pd.Series(values, dtype=dtype).mask(random.random(rows) < 0.2)

    cents = [Decimal(int(n)).scaleb(-2) for n in random.integers(-500, 500, rows)]
    columns = {
        "id": random.permutation(rows),
        "g": some_null(random.geometric(0.4, rows), "Int64"),
        "k": some_null(random.integers(0, 8, rows), "Int64"),
        "n": some_null(random.integers(-3, 4, rows), "Int64"),
        "f": some_null(random.integers(-40, 40, rows) / 8, "Float64"),
        "d": some_null(cents, pd.ArrowDtype(pa.decimal128(9, 2))),
        "s": some_null(random.choice(["pear", "fig", "", "Zoë"], rows), "string"),
        "at": some_null(
            pd.Timestamp("2024-01-20") + pd.to_timedelta(random.integers(0, 2000, rows), "h"), "M8[us]"
        ),
    }
    return {"t": pd.DataFrame(columns)}


TABLES = table(50)
PAIRS = "corr covar_pop covar_samp regr_count regr_avgx regr_avgy regr_sxx regr_syy regr_sxy regr_slope"
# Each has one right answer, in a group and over any frame.
AGGREGATES = {
    "totals": "count(*), count(s), sum(n), sum(d), avg(f), product(f), count_if(n > 0)",
    "extremes": "min(s), max(f), min(n::HUGEINT * 100000000000000000000), bool_and(n < 3), bool_or(n > 2)",
    "bits": "bit_and(n), bit_or(k), bit_xor(n), bit_or(n::HUGEINT * 100000000000000000000)",
    "spread": "var_pop(f), stddev(n), var_samp(d), sem(f), kurtosis_pop(n), kurtosis(f), skewness(f)",
    "pairs": ", ".join(f"{name}(f, n)" for name in PAIRS.split()) + ", corr(k, n), regr_intercept(k, id)",
    "quantiles": "median(n), median(d), median(s), quantile_cont(f, 0.3), quantile_disc(s, 0.75), "
    'quantile_disc(n, -0.2), quantile_cont(d, -0.25), median("at")',
    "deviations": 'mad(f), mad(d), mad("at")',
    "frequencies": "entropy(s), entropy(f), mode(n ORDER BY id)",
    "choices": "first(s ORDER BY id), last(f ORDER BY k, id), any_value(n ORDER BY id DESC), arg_min(s, id), "
    "arg_max_null(n, id), max_by(id, f + id / 1000)",
    "texts": "string_agg(s, '|' ORDER BY id), string_agg(n ORDER BY n DESC), "
    "string_agg(DISTINCT s ORDER BY s)",
    "distinct": "count(DISTINCT s), sum(DISTINCT d), avg(DISTINCT f), count(DISTINCT (n, s)), "
    "median(DISTINCT n), "
    "stddev(DISTINCT n), bit_xor(DISTINCT k)",
    "filters": "sum(n) FILTER (k > 3), corr(f, id) FILTER (k > 1), count(DISTINCT n) FILTER (s <> 'fig'), "
    "arbitrary(n ORDER BY id) FILTER (k < 5), median(f) FILTER (n > 0)",
}
VALUES = "first_value(s), last_value(n), nth_value(f, 2), nth_value(id, n), first_value(n IGNORE NULLS), "
VALUES += "last_value(s IGNORE NULLS), nth_value(n, 3 IGNORE NULLS), nth_value(s, 2 ORDER BY id DESC)"
FRAMES = [
    "PARTITION BY g",
    "PARTITION BY g ORDER BY k",
    "ORDER BY id ROWS BETWEEN 6 PRECEDING AND 2 FOLLOWING",
    "ORDER BY id ROWS BETWEEN coalesce(k, 1) PRECEDING AND 1 PRECEDING",
    "PARTITION BY g ORDER BY k DESC GROUPS BETWEEN 1 PRECEDING AND 2 FOLLOWING EXCLUDE TIES",
    "ORDER BY f NULLS FIRST RANGE BETWEEN 1.5 PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE GROUP",
    'ORDER BY "at" DESC RANGE BETWEEN INTERVAL 1 MONTH PRECEDING AND INTERVAL 3 DAY FOLLOWING '
    "EXCLUDE CURRENT ROW",
]


def over(calls, window):
    calls = [one.strip() for one in calls.replace("), ", ")\n").split("\n")]
    return f"SELECT id, {', '.join(f'{one} OVER w' for one in calls)} FROM t WINDOW w AS ({window})"


@pytest.mark.parametrize("keys", ["", "g, ", "f, s, "])
@pytest.mark.parametrize("kind", AGGREGATES)
def test_aggregates(kind, keys, target):
    with ta.config(backend="numpy"):
        query = f"SELECT {keys}{AGGREGATES[kind]} FROM t GROUP BY ALL"
        assert_like_duckdb(query, TABLES, STRATEGIES if keys == "g, " else ["auto"])


@pytest.mark.parametrize("kind", AGGREGATES)
def test_aggregates_of_no_rows(kind):
    assert_like_duckdb(f"SELECT {AGGREGATES[kind]} FROM t WHERE id < 0", TABLES)


@pytest.mark.parametrize("frame", FRAMES, ids=range(len(FRAMES)))
@pytest.mark.parametrize("kind", AGGREGATES)
def test_aggregates_over_frames(kind, frame):
    assert_like_duckdb(over(AGGREGATES[kind], frame), TABLES)


@pytest.mark.parametrize("exclusion", ["", "EXCLUDE CURRENT ROW", "EXCLUDE TIES"])
@pytest.mark.parametrize("ends", ["2 PRECEDING AND 3 FOLLOWING", "1 FOLLOWING AND UNBOUNDED FOLLOWING"])
def test_value_functions(ends, exclusion):
    assert_like_duckdb(over(VALUES, f"PARTITION BY g ORDER BY id ROWS BETWEEN {ends} {exclusion}"), TABLES)


@pytest.mark.parametrize(
    ("calls", "window"),
    [
        ("rank(), dense_rank(), percent_rank(), cume_dist()", "PARTITION BY (g, n > 0) ORDER BY s DESC, k"),
        ("row_number(), ntile(4), ntile(k + 1), ntile(1000)", "PARTITION BY g ORDER BY id"),
        ("lag(s), lead(f, 2, -1), lag(id, n, k), lag(n, NULL, 3)", "PARTITION BY g ORDER BY id"),
        ("lag(s IGNORE NULLS), lead(f, 2, 9 IGNORE NULLS), lead(n, 0, 7 IGNORE NULLS)", "ORDER BY id"),
        ('fill(f), fill(n * 1000), fill(d), fill(k), fill("at"::DATE)', "PARTITION BY g ORDER BY id"),
        (
            "rank(ORDER BY k), cume_dist(ORDER BY f DESC), percent_rank(ORDER BY s), "
            "row_number(ORDER BY -id), "
            "ntile(2 ORDER BY -id), lead(s ORDER BY -id), lag(n, 2, 0 ORDER BY k, id)",
            "ORDER BY id ROWS BETWEEN 4 PRECEDING AND 3 FOLLOWING",
        ),
        ("sum(id), count(*)", "ORDER BY n RANGE BETWEEN k PRECEDING AND k FOLLOWING"),
        ("sum(id), count(*)", "ORDER BY d DESC RANGE BETWEEN 0.5 FOLLOWING AND 2 FOLLOWING"),
        ("sum(id), count(*)", 'ORDER BY "at"::DATE RANGE 7 PRECEDING'),
        ("sum(id), count(*)", 'ORDER BY "at"::TIME RANGE INTERVAL 5 HOUR PRECEDING'),
        ("sum(id), count(*)", "ORDER BY \"at\" RANGE INTERVAL '1 month 2 days' PRECEDING"),
        ("mode(id // 3), mode(s)", "ORDER BY id"),
    ],
)
def test_rankings_offsets_and_ranges(calls, window):
    assert_like_duckdb(over(calls, window), TABLES)


@examples(12)
@given(
    st.integers(1, 70),
    st.sampled_from(["ROWS", "GROUPS", "RANGE"]),
    st.sampled_from(["UNBOUNDED PRECEDING", "3 PRECEDING", "CURRENT ROW"]),
    st.sampled_from(["UNBOUNDED FOLLOWING", "2 FOLLOWING", "CURRENT ROW"]),
    st.sampled_from(["NO OTHERS", "CURRENT ROW", "GROUP", "TIES"]),
)
def test_any_frame(rows, unit, start, end, exclusion):
    window = f"PARTITION BY g > 1 ORDER BY {'id' if unit == 'ROWS' else 'k'} {unit} BETWEEN {start} AND {end}"
    calls = "sum(f), min(s), var_pop(d), median(n), count(DISTINCT n), sum(DISTINCT k), entropy(s)"
    assert_like_duckdb(over(calls, f"{window} EXCLUDE {exclusion}"), table(rows, seed=rows))


GROUPED = (
    "SELECT g, corr(f, n), var_pop(k), mad(f), mode(s ORDER BY id), bit_xor(n), "
    "string_agg(s ORDER BY id) FROM t GROUP BY g"
)
FRAMED = over(
    "stddev(f), mad(n), entropy(s), count(DISTINCT k), last_value(n IGNORE NULLS), stddev(DISTINCT n)",
    "PARTITION BY g ORDER BY id RANGE 9 PRECEDING",
)


@pytest.mark.parametrize(
    "query",
    [
        pytest.param(over("stddev(f), median(n)", "ORDER BY id RANGE 9 PRECEDING"), id="short"),
        pytest.param(GROUPED, id="grouped", marks=pytest.mark.exhaustive),
        pytest.param(FRAMED, id="framed", marks=pytest.mark.exhaustive),
    ],
)
def test_as_tensor_programs(query, framework, target):
    assert_like_duckdb(query, TABLES)


@pytest.mark.parametrize("query", [GROUPED, FRAMED], ids=["grouped", "framed"])
def test_past_the_memory_limit(query):
    with ta.config(backend="numpy", memory_limit="64kB"):
        assert_like_duckdb(query, table(800))
        assert ta.explain(db.sql, query, TABLES).steps


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, s, sum(f) OVER (PARTITION BY id // 7, s ORDER BY id) FROM t",
        "SELECT DISTINCT ON (id // 7, s) id, f FROM t",
    ],
)
def test_partitions_of_a_window_need_not_fit_together(query):
    tables = table(3000)
    expected = db.sql(query, tables)
    with ta.config(backend="numpy", memory_limit="64kB"), ta.profile() as profile:
        pd.testing.assert_frame_equal(db.sql(query, tables), expected)
    assert sum(step.operation in ("db.window", "db.unique") for step in profile.steps) > 1


@pytest.fixture(scope="module")
def large():
    random, rows = np.random.default_rng(2), 150_000
    columns = {"g": np.arange(rows) % 20, "x": random.normal(size=rows), "n": random.integers(0, 5, rows)}
    columns["y"] = pd.Series(random.lognormal(0, 4, rows), dtype="Float64").mask(random.random(rows) < 0.1)
    return {"t": pd.DataFrame(columns).assign(id=np.arange(rows))}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT g, median(x), quantile_disc(y, 0.99), corr(x, y) FROM t WHERE id <> 9 GROUP BY g",
        "SELECT id FROM t QUALIFY row_number() OVER (PARTITION BY g ORDER BY y DESC, id) <= 3",
        "SELECT count(*), sum(id) FROM (FROM t WHERE x > 0 QUALIFY 2 > rank() "
        "OVER (PARTITION BY g ORDER BY n))",
        "SELECT count(*), sum(c * c), max(s) FROM (SELECT count(*) c, sum(n) s FROM "
        "t GROUP BY g, round(x, 4))",
        "SELECT count(*), sum(s), max(v) FROM (SELECT sum(y) s, var_pop(n) v FROM t GROUP BY x, g)",
        "SELECT sum(r * id) FROM (SELECT id, rank() OVER (PARTITION BY g ORDER BY y DESC, x) r FROM t)",
        "SELECT g, count(y), sum(n), sum(id), sum(n - 2), avg(y), min(n), max(id), min(y) "
        "FROM t GROUP BY g, id % 999",
    ],
    ids=["quantiles", "first rows", "first ties", "sparse keys", "unique keys", "long keys", "many totals"],
)
def test_large_groups(query, large, backend):
    with ta.config(strict=True) if backend != "numpy" else contextlib.nullcontext():
        assert_like_duckdb(query, large)


def test_wide_frames_are_not_listed(large):
    rows = {"t": large["t"].head(20_000)}
    calls = "median(x), stddev(x), count(DISTINCT y), sum(DISTINCT n), entropy(n), arg_min(id, x)"
    assert_like_duckdb(over(calls, "ORDER BY id ROWS 9000 PRECEDING"), rows)
    with pytest.raises(ta.UnsupportedError, match=r"squares\(distinct x\) is not supported over frames"):
        db.sql(over("stddev(DISTINCT x)", "ORDER BY id ROWS 9000 PRECEDING"), rows)


@pytest.mark.parametrize("window", ["", "OVER (ORDER BY x ROWS 1000 PRECEDING)"])
def test_moments_do_not_cancel(window):
    steps = [Fraction(int(n), 64) for n in np.random.default_rng(0).integers(0, 500, 100)]
    frame = pd.DataFrame({"x": [1e12 + float(one) for one in steps], "same": 0.1})
    away = [one - sum(steps) / 100 for one in steps]
    second, fourth = (sum(one**power for one in away) / 100 for power in (2, 4))
    calls = ["var_pop(x)", "covar_pop(x, -x)", "kurtosis_pop(x)", "var_pop(same)", "corr(x, same)"]
    result = db.sql(
        f"SELECT {', '.join(f'{one} {window}' for one in calls)} FROM t ORDER BY count(*) {window}", t=frame
    )
    expected = [float(second), -float(second), float(fourth / second**2 - 3), 0, np.nan]
    np.testing.assert_allclose(result.iloc[-1], expected, rtol=1e-13)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, (SELECT regr_count(f, n) + entropy(s) + coalesce(mad(f), 9) FROM "
        "t WHERE k = a.id) FROM t a",
        "SELECT id, (SELECT string_agg(s, '' ORDER BY id + a.id) FROM t WHERE id < a.k) FROM t a",
        "SELECT id, (SELECT max(m) FROM (SELECT count(*) OVER (ORDER BY id RANGE a.k PRECEDING) m FROM "
        "t)) FROM t a",
        "SELECT g, k, corr(f, id), first(s ORDER BY id), count(DISTINCT (n, s)) FROM "
        "t GROUP BY ROLLUP (g, k)",
        "SELECT k, median(sum(f)) OVER (ORDER BY k + 1 RANGE count(*) PRECEDING) FROM t GROUP BY k",
        "SELECT a.g, covar_pop(a.f, b.f), median(b.d), mode(b.id) FILTER (b.id = 7) FROM "
        "t a JOIN t b USING (k) GROUP BY 1",
        "SELECT id, lag(s || n) OVER (ORDER BY s || id), count(DISTINCT s || k) OVER (PARTITION BY g) FROM t",
        "SELECT mad(f) OVER w, mode(s) OVER w, string_agg(s) OVER w FROM "
        "t WHERE id < 0 WINDOW w AS (ROWS 1 PRECEDING)",
        "SELECT id FROM t QUALIFY rank() OVER (PARTITION BY g ORDER BY k) = 2 AND n > 0",
    ],
)
def test_among_other_clauses(query):
    assert_like_duckdb(query, TABLES)


def test_extreme_floats():
    assert_like_duckdb("SELECT median(x), mad(x) FROM (VALUES (-1e308), (1e308)) t(x)", {})
    query = "SELECT fsum(x)::BIGINT, sum(x ORDER BY x)::BIGINT FROM (VALUES (pow(2, 53)), (1), (1)) t(x)"
    assert_like_duckdb(query, {})


def test_within_group_and_lists():
    within = "WITHIN GROUP (ORDER BY f DESC)"
    calls = f'percentile_cont(0.2) {within}, percentile_disc(0.4) {within}, mode() {within}, avg("at"::TIME)'
    assert_like_duckdb(f"SELECT g, {calls} FROM t GROUP BY g", TABLES)
    query = "SELECT list(n ORDER BY id) AS l FROM t GROUP BY g ORDER BY g"
    connection = duckdb.connect()
    connection.register("t", TABLES["t"])
    assert [(list(one),) for one in db.sql(query, TABLES).l] == connection.sql(query).fetchall()


def test_an_enum_keeps_its_order():
    sizes = pd.Categorical(["small", "large", "medium", "large"], ["small", "medium", "large"])
    tables = {"t": pd.DataFrame({"s": sizes, "day": datetime.date(2024, 1, 1), "id": range(4)})}
    assert_like_duckdb(
        "SELECT quantile_disc(s, 0.3), mode(s), arg_min(id, s), string_agg(s ORDER BY s) FROM t", tables
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("approx_count_distinct(n)", ta.UnsupportedError, "APPROX_COUNT_DISTINCT"),
        ("arg_min(n, id, 2)", ta.UnsupportedError, "ARG_MIN of several rows"),
        ("max(n, 2)", ta.UnsupportedError, "MAX of 2 arguments"),
        ("sum(n IGNORE NULLS) OVER ()", ta.UnsupportedError, "IGNORE NULLS"),
        ("corr(s, n)", TypeError, "CORR needs numbers"),
        ("string_agg(s, s)", ValueError, "must be a constant"),
        ("string_agg(DISTINCT s ORDER BY id)", ValueError, "ordered by its arguments"),
        ("quantile_disc(n, 2)", ValueError, "between 0 and 1"),
        ("skewness(1 / n)", ValueError, "out of range"),
        ("ntile(n) OVER ()", ValueError, "greater than zero"),
        ("sum(n) OVER (ORDER BY id ROWS n PRECEDING)", ValueError, "cannot be"),
        ("sum(n) OVER (ORDER BY id RANGE -1 PRECEDING)", ValueError, "cannot be negative"),
        ("sum(n) OVER (ORDER BY id, k RANGE 1 PRECEDING)", ValueError, "one expression"),
        ("sum(n) OVER (ORDER BY s RANGE 1 PRECEDING)", TypeError, "numbers or times"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        db.sql(f"SELECT {call} FROM t", TABLES)
