"""Each part of the SQL dialect against DuckDB, on small tables with nulls."""

import datetime
import gc
import weakref
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_like_duckdb, in_duckdb, needs_duckdb_2
from tpuapps import db
from tpuapps.cli import main
from tpuapps.db.physical import execution

arrow = pd.ArrowDtype


@pytest.fixture(scope="module")
def tables():
    random = np.random.default_rng(1)

    def some_null(values, dtype):
        series = pd.Series(values, dtype=dtype)
        return series.mask(random.random(len(series)) < 0.2)

    words = ["apple", "Apricot", "b_nana", "100%", "", " pad ", "Zoë"]
    a = pd.DataFrame(
        {
            "id": np.arange(40),
            "k": some_null(random.integers(0, 6, 40), "Int64"),
            "g": random.integers(0, 3, 40),
            "i": some_null(random.integers(-9, 10, 40), "Int32"),
            "v": some_null(random.integers(-40, 40, 40) / 4, float),
            "s": some_null(random.choice(words, 40), "string"),
            "flag": some_null(random.random(40) < 0.5, "boolean"),
            "t": some_null(
                pd.Timestamp("2020-12-25") + pd.to_timedelta(random.integers(0, 10**8, 40), "s"), "M8[us]"
            ),
        }
    )
    b = pd.DataFrame(
        {
            "k": some_null(random.integers(1, 8, 25), float),
            "h": some_null(random.choice(["x", "y", "z"], 25), object),
            "j": random.integers(0, 4, 25),
            "w": some_null(random.integers(1, 20, 25), "Int64"),
        }
    )
    c = pd.DataFrame({"j": [0, 1, 2], "name": pd.Categorical(["one", "two", "two"]), "u": [0.5, 2.0, 4.0]})
    a["m"] = some_null(
        [Decimal(int(n)) / 100 for n in random.integers(-9999, 9999, 40)], arrow(pa.decimal128(15, 2))
    )
    a["d"] = some_null(
        pa.array(random.integers(18_000, 20_000, 40, np.int32), pa.date32()), arrow(pa.date32())
    )
    return {"a": a, "b": b, "c": c}


EXPRESSIONS = [
    "i + g, i - 2, i * v, -i, i / 2, v / 4, i // 2, i % 4, -7 // (g + 1), v % 3, 2 ** g, i * 1.5",
    "abs(i), sign(v), floor(v), ceil(v), sqrt(abs(v)), exp(g), ln(g + 1), log(g + 1), log2(g + 1), pow(v, g)",
    """round(v), round(v, 1), round(i * 7, -1), round(i / 2), v::int, 2.5::int, i::double,
       flag::int, g::boolean""",
    "i = g, i <> 1, i < v, v <= 0.25, v > i, s >= 'b', s = 'apple', t < '2022-01-01', t >= DATE '2022-06-01'",
    "flag AND i > 0, flag OR v > 0, NOT flag, flag AND NULL, flag OR NULL, flag IS TRUE, flag IS NOT FALSE",
    "i IS NULL, s IS NOT NULL, v IS NULL, t IS NULL, i IS DISTINCT FROM k, s IS NOT DISTINCT FROM NULL",
    """i IN (1, 2), i NOT IN (1, NULL), s IN ('apple', ''), s NOT IN ('apple', NULL), i IN (g, k),
       v IN (1, 2.5)""",
    """i IN (1, 2, 3, 4, 5, 6, 7, 8, 9, -1), i BETWEEN -2 AND 3, s NOT BETWEEN 'a' AND 'b', v
       BETWEEN 0.3 - 0.05 AND 9""",
    """s LIKE 'a%', s LIKE '_p%e', s NOT LIKE '%a%a%', s ILIKE 'AP%', s LIKE '%!%' ESCAPE '!', s
       LIKE '', 'Zoë' LIKE s""",
    "CASE WHEN i > 0 THEN v WHEN i < 0 THEN g END, CASE g WHEN 0 THEN 'no' WHEN 1 THEN s ELSE 'many' END",
    """CASE WHEN g > 0 THEN i // g ELSE 0 END, i % nullif(g, 0), if(flag, t, NULL), CASE WHEN flag
       THEN 'x' END""",
    "coalesce(i, k, 0), coalesce(s, 'none'), ifnull(v, g), nullif(s, ''), greatest(i, v, g), least(s, 'b')",
    """upper(s), lower(s), length(s), trim(s), ltrim(s), rtrim(s, 'e '), s || '-' || g, concat(s,
       i), replace(s, 'p', 'q')""",
    "substr(s, 2, 3), substring(s, g), substr(s, -2), substr(s, 0, 2), left(s, 2), right(s, g), left(s, -1)",
    """starts_with(s, 'a'), ends_with(s, 'e'), contains(s, 'pp'), regexp_matches(s, '^[aA].+t$'),
       try_cast(s AS int)""",
    "year(t), quarter(t), month(t), week(t), day(t), hour(t), minute(t), second(t), dayofweek(t), isodow(t)",
    """extract(doy FROM t), date_part('year', t), extract(epoch FROM t), monthname(t), dayname(t),
       strftime(t, '%Y/%m')""",
    """date_trunc('month', t), date_trunc('week', t), date_trunc('hour', t), t::date, t::date + 3,
       t::date::varchar""",
    """t + INTERVAL 1 MONTH, t - INTERVAL '3 days', t::date - DATE '2021-01-01', epoch(t -
       TIMESTAMP '2021-01-01 10:00')""",
    """date_diff('day', DATE '2022-01-01', t), date_diff('month', t, DATE '2022-01-01'), year(DATE
       '2020-02-29')""",
    "i::varchar, v::varchar, flag::varchar, t::varchar, '12'::int + 1, i::varchar::double, v::decimal(9, 1)",
    "NULL, 1, 'x', 1.5, TRUE, NULL + i, NULL = NULL, 9223372036854775807 - 1",
    "m + 1, m * m, m * (1 - 0.05), m / 3, m - i, m * v, round(m, 1), m::int, m::varchar, m = 1.5",
    "-m, -0.50, 1e2, trunc(v), tan(v), atan2(v, i), isnan(v), isfinite(v), last_day(d), decade(d)",
    "strpos(s, 'p'), reverse(s), repeat(s, 2), split_part(s, 'p', 1), make_date(2020, g + 1, 1)",
    """d + 1, d - DATE '2020-01-01', d < t, d + INTERVAL '1 month 2 days', d + INTERVAL (g) DAY, year(d),
       'on ' || d, d >= '2022-01-01', coalesce(d, t)""",
]


@pytest.mark.parametrize("expressions", EXPRESSIONS)
def test_expressions(tables, expressions):
    assert_like_duckdb(f"SELECT id, {expressions} FROM a ORDER BY id", tables, ordered=True)


@pytest.mark.parametrize("expressions", [*EXPRESSIONS[:5], EXPRESSIONS[10]])
def test_expressions_as_tensor_programs(tables, framework, expressions):
    assert_like_duckdb(f"SELECT id, {expressions} FROM a", tables)


@pytest.mark.parametrize("expressions", EXPRESSIONS)
def test_expressions_on_no_rows(tables, expressions):
    assert_like_duckdb(f"SELECT {expressions} FROM a WHERE id < 0", tables)


JOINS = [
    "SELECT id, h FROM a JOIN b USING (k)",
    "SELECT * FROM a LEFT JOIN b USING (k)",
    "SELECT * FROM a RIGHT JOIN b USING (k)",
    "SELECT k, a.k, b.k, id, w FROM a FULL JOIN b USING (k)",
    "SELECT * FROM b NATURAL JOIN c",
    "SELECT id, w FROM a, b WHERE a.k = b.k AND a.g = b.j",
    "SELECT id, w FROM a JOIN b ON a.k = b.k AND a.i < b.w",
    "SELECT id, w FROM a JOIN b ON a.i BETWEEN b.j AND b.w",
    "SELECT id, w FROM a JOIN b ON a.k + 1 = b.j * 2",
    "SELECT id, w FROM a LEFT JOIN b ON a.k = b.k AND b.w > 8 AND a.g = 1",
    "SELECT id, w FROM a LEFT JOIN b ON a.k = b.k WHERE b.w IS NULL OR a.g = 1",
    "SELECT id, w FROM a FULL JOIN b ON a.k = b.k AND a.i > b.j WHERE a.g < 2",
    "SELECT id, one FROM a LEFT JOIN (SELECT k, 1 AS one FROM b) x USING (k) WHERE one IS NULL",
    "SELECT id, name FROM a, c, b WHERE a.k = b.k AND b.j = c.j AND name = 'two'",
    "SELECT id, name FROM a LEFT JOIN (b JOIN c USING (j)) USING (k)",
    "SELECT id, u FROM a CROSS JOIN c",
    "SELECT id FROM a SEMI JOIN b USING (k)",
    pytest.param("SELECT id FROM a ANTI JOIN b ON a.k = b.k AND a.i < b.w", marks=needs_duckdb_2),
    "SELECT x.id, y.id FROM a x JOIN a y ON x.s = y.s AND x.id < y.id",
]
AGGREGATES = [
    "SELECT g, h, SUM(i * w), COUNT(*), AVG(v * w), COUNT(i * w) FROM a JOIN b USING (k) GROUP BY g, h",
    """SELECT h, g, s, SUM(i), SUM(w), MIN(v), MAX(w), MIN(s), MAX(t), COUNT(s) FROM a JOIN b USING
       (k) GROUP BY ALL""",
    "SELECT SUM(i * w - 2 * g + j), SUM(v / w), SUM(-(i + 1) * (w - j)), SUM(1) FROM a JOIN b USING (k)",
    "SELECT SUM(i * w), COUNT(*), MIN(s), AVG(w) FROM a JOIN b ON a.id = b.w + 100",
    """SELECT k, SUM(v) FILTER (WHERE w > 5 AND flag), COUNT(*) FILTER (WHERE h = 'x') FROM a JOIN
       b USING (k) GROUP BY 1""",
    """SELECT g + j, SUM(greatest(i, w)), AVG(v - w), MIN(i * w), bool_or(i > w) FROM a JOIN b
       USING (k) GROUP BY 1""",
    "SELECT g, SUM(w) FROM a JOIN b ON a.k = b.k AND a.i < b.w GROUP BY g",
    "SELECT g, h, COUNT(*), COUNT(w), SUM(w), SUM(i) FROM a LEFT JOIN b USING (k) GROUP BY g, h",
    "SELECT g, h, COUNT(*), SUM(i), MAX(w) FROM a FULL JOIN b USING (k) GROUP BY g, h",
    "SELECT g, name, SUM(v * w * u) FROM a JOIN b USING (k) JOIN c USING (j) GROUP BY g, name",
    """SELECT x.g, y.s, SUM(x.i * w * y.v), MIN(y.i) FROM a x JOIN b USING (k) JOIN a y ON y.g =
       b.j GROUP BY 1, 2""",
    "SELECT COUNT(*), SUM(x.i * y.i) FROM a x, b, a y WHERE x.k = b.k AND b.j = y.g AND y.s = x.s",
    "SELECT g, name, SUM(i * u) FROM a, c GROUP BY g, name",
    "SELECT g, COUNT(DISTINCT h) FROM a JOIN b USING (k) GROUP BY g",
    """SELECT h, median(v), stddev(i * w), COUNT(DISTINCT i), SUM(DISTINCT g) FROM a JOIN b USING
       (k) GROUP BY h""",
    "SELECT DISTINCT s, h FROM a JOIN b USING (k)",
]


@pytest.mark.parametrize("query", JOINS + AGGREGATES)
def test_joins_on_every_strategy(tables, query):
    with ta.config(backend="numpy"):
        assert_like_duckdb(query, tables, [*STRATEGIES, "host"])
        with ta.config(plan_for="tpu-v5e"):
            assert_like_duckdb(query, tables)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "plan_for"),
    [("matmul", "tpu-v5e"), ("blocked", "cpu"), ("gather", "cpu"), ("sort", "tpu-v5e")],
)
def test_fused_join_as_tensor_programs(tables, framework, plan_for, strategy):
    with ta.config(plan_for=plan_for):
        assert_like_duckdb(AGGREGATES[0], tables, [strategy])


@pytest.mark.parametrize(
    "query",
    [
        """SELECT g, SUM(i), AVG(v), COUNT(v), MIN(s), MAX(t), SUM(flag::int), count_if(flag) FROM
           a GROUP BY g""",
        """SELECT s, var_samp(v), var_pop(i), stddev_pop(v), quantile_cont(v, 0.25), product(g)
           FROM a GROUP BY s""",
        """SELECT k, bool_and(flag), bool_or(flag), arg_max(s, id), arg_min(t, id), any_value(k)
           FROM a GROUP BY k""",
        "SELECT COUNT(*), SUM(i), MIN(s), AVG(v), median(v), COUNT(DISTINCT s) FROM a WHERE id < 0",
        "SELECT g, COUNT(*) FROM a WHERE id < 0 GROUP BY g",
        "SELECT year(t) AS y, SUM(v) AS v FROM a GROUP BY y HAVING SUM(v) < 5 AND y > 2020",
        "SELECT g % 2, SUM(i) / COUNT(*) AS ratio, ratio + 1 FROM a GROUP BY g % 2 HAVING ratio IS NOT NULL",
        "SELECT i + 1 AS next FROM a WHERE next > 3",
        "SELECT * EXCLUDE (t, s), a.id FROM a WHERE s LIKE '%p%' OR v IS NULL",
        """WITH x AS (SELECT g, SUM(i) AS n FROM a GROUP BY g), y(m) AS (SELECT MAX(n) FROM x)
           SELECT * FROM x, y""",
        "WITH a AS (SELECT g + 1 AS g FROM a) SELECT MIN(g) FROM a",
        "SELECT * FROM (SELECT g, COUNT(*) AS n FROM a GROUP BY g) WHERE g > 0 AND n > 1",
        "SELECT * FROM (SELECT id FROM a ORDER BY id LIMIT 5) WHERE id > 2",
        """SELECT id FROM a WHERE v > (SELECT AVG(v) FROM a) AND k IN (SELECT k FROM b) AND EXISTS
           (SELECT 1 FROM c)""",
        "SELECT id, k NOT IN (SELECT k FROM b), k IN (SELECT j FROM c WHERE j > 9) FROM a",
        "SELECT g, s FROM a UNION SELECT j, h FROM b",
        "SELECT i FROM a UNION ALL SELECT u FROM c UNION ALL SELECT NULL",
        "SELECT k FROM a INTERSECT SELECT k FROM b",
        "SELECT k FROM a EXCEPT SELECT j FROM b",
        "SELECT * FROM (VALUES (1, 'one'), (2, NULL)) AS names(j, label) JOIN c USING (j)",
        "select G, Count(*) from A group by g; -- a comment",
        "FROM c",
        "SELECT g, SUM(m), SUM(m * m), AVG(m), MIN(m), MAX(d), stddev(m), SUM(DISTINCT m) FROM a GROUP BY g",
        "SELECT g, median(i), median(d), median(t), median(s), AVG(DISTINCT i) FROM a GROUP BY g",
        pytest.param(
            "SELECT k, median(m), quantile_cont(m, 0.25), AVG(t), AVG(d) FROM a GROUP BY k",
            marks=needs_duckdb_2,
        ),
        "SELECT s FROM a UNION SELECT j FROM b",
        "SELECT g, SUM(flag), stddev(v) FILTER (id < 2), count_if(flag) FILTER (id < 0) FROM a GROUP BY g",
        "SELECT m, d FROM a UNION SELECT j, NULL FROM b",
        "SELECT x.id, y.id FROM a x FULL JOIN a y ON x.m = y.i OR x.d = y.t::date",
        "SELECT 1, substr(s, 1), COUNT(*) FROM a GROUP BY 1, 2",
        "SELECT 1 + 1",
    ],
)
def test_clauses(tables, query):
    assert_like_duckdb(query, tables)


@pytest.mark.parametrize(
    "ending",
    [
        "ORDER BY s, id",
        "ORDER BY v DESC, id LIMIT 7",
        "ORDER BY v NULLS FIRST, t DESC NULLS FIRST, id LIMIT 9 OFFSET 4",
        "ORDER BY flag DESC, -i, 1",
        "ORDER BY ALL DESC",
        "ORDER BY id LIMIT ALL OFFSET 38",
        "ORDER BY id * 1000000007 % 1000003 DESC LIMIT 0",
    ],
)
def test_order(tables, ending):
    assert_like_duckdb(f"SELECT id, s FROM a {ending}", tables, ordered=True)


def test_distinct_on_keeps_the_first_row_in_order(tables):
    assert_like_duckdb("SELECT DISTINCT ON (g) g, id FROM a ORDER BY v DESC, id", tables, ordered=True)


WINDOWS = [
    "row_number() OVER (PARTITION BY g ORDER BY v DESC, id), rank() OVER (PARTITION BY s ORDER BY k)",
    """dense_rank() OVER (ORDER BY s NULLS FIRST), rank() OVER (PARTITION BY g, flag ORDER BY v,
       i), rank() OVER ()""",
    "lag(v) OVER w, lag(s, 2, 'none') OVER w, lead(i, 1, g) OVER w, lag(t, 50) OVER w, lag(i, 0) OVER w",
    """SUM(i) OVER w, SUM(v) OVER (PARTITION BY g), SUM(v) OVER (ORDER BY k), SUM(i) OVER (),
       COUNT(*) OVER (ORDER BY k)""",
    """SUM(v) OVER (w ROWS 2 PRECEDING), AVG(i) OVER (w ROWS BETWEEN 1 FOLLOWING AND 3 FOLLOWING),
       COUNT(s) OVER w""",
    """MIN(s) OVER w, MAX(v) OVER (w ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING), SUM(i)
       FILTER (flag) OVER w""",
    "SUM(m) OVER w, AVG(m) OVER w, lag(d) OVER w, first_value(m) OVER w, last_value(s) OVER w",
]


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("condition", ["TRUE", "FALSE"])
def test_windows(tables, windows, condition):
    query = f"SELECT id, {windows} FROM a WHERE {condition} WINDOW w AS (PARTITION BY g ORDER BY id)"
    assert_like_duckdb(query, tables)


def test_windows_over_groups_as_tensor_programs(tables, framework):
    query = """SELECT g, k, SUM(SUM(i)) OVER (PARTITION BY g ORDER BY k) AS running, lag(COUNT(*))
       OVER (ORDER BY g, k) FROM a GROUP BY g, k QUALIFY row_number() OVER (PARTITION BY g
       ORDER BY k DESC) <= 3"""
    assert_like_duckdb(query, tables)


@pytest.mark.parametrize(
    ("query", "params"),
    [
        (
            "WITH x AS (SELECT id, ? AS p FROM a) SELECT * FROM x WHERE id > ? ORDER BY id LIMIT ?",
            ["why?", 3, 2],
        ),
        ("SELECT id, '?' FROM a WHERE s = $2 OR i = $1", [4, "' OR 1 = 1 --"]),
        (
            "SELECT id FROM a WHERE t >= $day AND s IN $words",
            {"day": datetime.date(2022, 1, 1), "words": ["apple", ""]},
        ),
        ("SELECT id, i + ?::int FROM a WHERE v < ?", [None, 1.5]),
    ],
)
def test_parameters(tables, query, params):
    assert_like_duckdb(query, tables, params=params)


def test_names_and_dtypes_of_the_result(tables):
    query = "SELECT G, SUM(a.i * 2), COUNT(*), AVG(v) AS mean, MIN(id), COUNT(DISTINCT s) FROM a GROUP BY g"
    result = db.sql(query, tables)
    assert list(result.columns) == in_duckdb(query, tables)[0]
    assert list(map(str, result.dtypes)) == ["int64", "int64", "int64", "float64", "int64", "int64"]
    result = db.sql("SELECT a.id, a.id, x.id FROM a LEFT JOIN a x ON a.id = x.id + 1", tables)
    assert result.dtypes.to_dict() == {"id": "int64", "id_1": "int64", "id_2": "Int64"}


@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint64",
        "float32",
        "Float64",
        "UInt8",
        "int64[pyarrow]",
        "double[pyarrow]",
        "category",
        object,
    ],
)
def test_numbers_of_any_dtype(dtype):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    t = pd.DataFrame({"x": pd.Series([100, 100, 3]).astype(dtype)})
    result = db.sql(
        "SELECT x, SUM(x * x) AS n FROM t JOIN t u USING (x) WHERE x > 2 GROUP BY x ORDER BY x", t=t
    )
    assert result.to_dict("list") == {"x": [3, 100], "n": [9, 40_000]}


def test_logarithms_of_powers_are_whole():
    t = pd.DataFrame({"x": [1, 999, 1000, 10**6, 10**9, 2**29, 10**15]})
    with ta.config(backend="numpy"):
        assert_like_duckdb("SELECT x, floor(log10(x)), floor(log(x)), ceil(log2(x)) FROM t", {"t": t})


def test_a_long_list_matches_float32_as_a_short_one_does():
    t = pd.DataFrame({"x": np.array([0.1, 0.3, 3], np.float32)})
    result = db.sql("SELECT x IN (0.1, 3) AS few, x IN (0.1, 3, 4, 5, 6, 7, 8, 9, 10) AS many FROM t", t=t)
    assert result.to_dict("list") == {"few": [True, False, True], "many": [True, False, True]}


def test_times_with_a_zone_are_read_in_that_zone():
    t = pd.DataFrame({"at": pd.to_datetime(["2024-01-01 03:00"], utc=True).tz_convert("America/New_York")})
    result = db.sql('SELECT year("at") AS y, "at" = \'2024-01-01 03:00:00Z\' AS same FROM t', t=t)
    assert result.to_dict("list") == {"y": [2023], "same": [True]}


@pytest.mark.parametrize(
    ("query", "error", "words"),
    [
        ("SELECT vv FROM a", KeyError, "no column 'vv'. Did you mean 'v'"),
        ('SELECT k FROM a WHERE s = "JFK"', KeyError, "no column 'JFK'.* Text goes in single quotes"),
        ("SELECT 1 FROM missing", KeyError, "no table 'missing'"),
        ("SELECT k FROM a, b", ValueError, "ambiguous. Write a.k or b.k"),
        ("SELECT s, SUM(v) FROM a", ValueError, "'s' must appear in GROUP BY"),
        ("SELECT id FROM a WHERE SUM(v) > 0", ValueError, "HAVING"),
        ("SELECT SUM(COUNT(*)) FROM a", ValueError, "inside an aggregate"),
        ("SELECT SUM(s) FROM a", TypeError, "SUM needs numbers, but s is VARCHAR"),
        ("SELECT 1 FROM a JOIN b ON a.id = b.h", ValueError, "cannot read the text '.' .*as BIGINT"),
        ("SELECT id FROM a WHERE s > 3", ValueError, "cannot read the text"),
        ("SELECT id // g FROM a", ValueError, "division by zero"),
        ("SELECT id * 9223372036854775807 FROM a", ValueError, "does not fit in BIGINT"),
        ("SELECT (id * 10)::tinyint FROM a", ValueError, "does not fit in TINYINT"),
        ("SELECT id FROM a WHERE t > '01/02/2021'", ValueError, "YYYY-MM-DD"),
        ("SELECT id FROM a WHERE", ValueError, "syntax error at line 1"),
        ("SELECT 'open", ValueError, "quote"),
        ("SELECT 1; SELECT 2", ValueError, "one query"),
        ("", ValueError, "empty"),
        ("SELECT ?", ValueError, "parameter 1"),
        ("SELECT id FROM a LIMIT -1", ValueError, "negative"),
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, ValueError, "nested too deeply"),
        ("SELECT gamma(g) FROM a", ta.UnsupportedError, "GAMMA"),
        ("DELETE FROM a", ta.UnsupportedError, "DELETE"),
        ("SELECT * FROM read_csv('a.csv')", ta.UnsupportedError, "table function"),
        ("SELECT (SELECT k, w FROM b) FROM a", ValueError, "one column, not 2"),
        ("SELECT * FROM a RIGHT JOIN (SELECT a.id) ON true", ValueError, "cannot read the tables before"),
        ("SELECT SUM(rank() OVER ()) OVER () FROM a", ValueError, "windows cannot be nested"),
        ("SELECT 1::decimal(39, 2)", ValueError, "1 to 38 digits"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_errors_name_the_cause(tables, query, error, words):
    with pytest.raises(error, match=words) as caught:
        db.sql(query, tables)
    assert caught.value.args[0].startswith("db.sql: ")


def test_a_name_that_is_used_twice_runs_once(tables):
    steps = ", ".join(f"t{n + 1} AS (SELECT x.j FROM t{n} x JOIN t{n} y USING (j))" for n in range(30))
    assert sorted(db.sql(f"WITH t0 AS (SELECT j FROM c), {steps} SELECT * FROM t30", tables).j) == [0, 1, 2]


def test_like_does_not_backtrack():
    t = pd.DataFrame({"s": ["a" * 5000]})
    assert db.sql("SELECT s LIKE ? AS found FROM t", t=t, params=["%a" * 200 + "%b"]).found.tolist() == [
        False
    ]


def test_long_decimal_keys_stay_apart():
    t = pa.table({"id": pa.array([10**18 + n for n in range(5)], pa.decimal128(38, 0))})
    assert db.sql("SELECT COUNT(DISTINCT id) AS n FROM t", t=t).n.item() == 5
    assert db.sql("SELECT COUNT(*) AS n FROM t JOIN t u USING (id)", t=t).n.item() == 5


def test_decimals_are_exact():
    t = pd.DataFrame({"x": [Decimal("0.10"), Decimal("0.20"), Decimal("-0.30")]})
    result = db.sql("SELECT SUM(x) AS total, round(1.005, 2) AS rounded FROM t", t=t)
    assert result.iloc[0].tolist() == [Decimal("0.00"), Decimal("1.01")]
    assert result.total.dtype == arrow(pa.decimal128(38, 2))


def test_dates_are_not_times():
    t = pd.DataFrame({"d": [datetime.date(2024, 3, 1)]})
    result = db.sql("SELECT 'on ' || d, d - DATE '2024-01-01' > 30, d FROM t", t=t)
    assert result.iloc[0].tolist() == ["on 2024-03-01", True, pd.Timestamp("2024-03-01")]


def test_nan_is_null_only_in_a_frame(tmp_path):
    pq.write_table(pa.table({"x": [1, float("nan"), None]}), path := tmp_path / "t.parquet")
    query = "SELECT COUNT(x), COUNT(x * 'inf'::double * 0) FROM t"
    assert db.sql(query, t=path).iloc[0].tolist() == [2, 2]
    assert db.sql(query, t=pd.read_parquet(path)).iloc[0].tolist() == [1, 1]


def test_a_written_file_keeps_decimals_dates_and_nan(tmp_path):
    columns = {
        "m": pa.array([Decimal("0.10"), None], pa.decimal128(9, 2)),
        "d": [datetime.date(1, 1, 1), None],
    }
    pq.write_table(t := pa.table({**columns, "x": [float("nan"), None]}), tmp_path / "t.parquet")
    assert (
        main(["sql", "FROM t", str(tmp_path / "t.parquet"), "-o", str(out := tmp_path / "out.parquet")]) == 0
    )
    assert pq.read_schema(out).types == t.schema.types
    assert repr(pq.read_table(out).to_pylist()) == repr(t.to_pylist())
    assert pd.read_parquet(out).m[0] == Decimal("0.10")


def test_a_key_in_each_branch_of_an_or_is_a_key_of_the_join(tables):
    query = "SELECT id, w FROM a, b WHERE (a.g = b.j AND i > 0 AND w < 9) OR (a.g = b.j AND i < 0 AND w > 9)"
    assert_like_duckdb(query, tables)
    (join,) = (step for step in ta.explain(db.sql, query, tables).steps if step.operation == "db.join")
    assert join.reason.startswith(("inner join on g = j", "inner join on j = g"))


def test_a_count_past_64_bits_is_exact_or_an_error():
    t = pd.DataFrame({"k": np.zeros(2**16, int)})
    query = "SELECT COUNT(*) AS n FROM t JOIN t u USING (k) JOIN t v USING (k)"
    with ta.config(backend="numpy"):
        assert db.sql(query, t=t).n.item() == 2**48
        with pytest.raises(ValueError, match="does not fit"):
            db.sql(f"{query} JOIN t w USING (k)", t=t)


@pytest.mark.parametrize("is_persisted", [False, True])
def test_a_result_can_be_changed_without_changing_anything_else(tables, is_persisted):
    a = tables["a"].copy()
    table = db.lazy(a).persist() if is_persisted else a
    query = "SELECT *, id AS again FROM a"
    first = db.sql(query, a=table)
    expected = first.copy()
    for name in first.columns[:-1]:
        first.loc[0, name] = first[name].dropna().iloc[-1]
    assert first.again[0] == 0
    pd.testing.assert_frame_equal(db.sql(query, a=table), expected)
    pd.testing.assert_frame_equal(a, tables["a"])


def test_a_plan_on_persisted_tables_is_kept_while_they_are(monkeypatch):
    plans, prepare = [], execution.Simplified.prepared

    def recorded(*arguments):
        plans.append(weakref.ref(prepared := prepare(*arguments)))
        return prepared

    def total(table, factor):
        return db.sql("SELECT SUM(x) * ? AS n FROM t", t=table, params=[factor]).n.item()

    one, other = (db.lazy(pd.DataFrame({"x": [1, n]})).persist() for n in (2, 3))
    monkeypatch.setattr(execution.Simplified, "prepared", recorded)
    assert [total(one, 1), total(one, 1), total(other, 1), total(one, 2)] == [3, 3, 4, 6]
    assert len(plans) == 3
    assert type(total(one, 1.0)) is float
    with ta.config(memory_limit="64MB"):
        assert total(one, 1) == 3
    del one
    gc.collect()
    assert [plan() is not None for plan in plans] == [False, True, False, False, False]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT c, c < e, c < 'mid', greatest(c, e), coalesce(c, e), coalesce(c, 'x') FROM t ORDER BY c",
        "SELECT c::varchar AS s, upper(c), if(i > 1, c, 'x'), if(i > 1, c, NULL) FROM t ORDER BY s",
        "SELECT min(c), max(c) FILTER (i < 2), median(c), arg_max(i, c), min(plain) FROM t",
        "SELECT i, max(c) OVER w, rank() OVER (ORDER BY c), lag(c) OVER w FROM t "
        "WINDOW w AS (ORDER BY i) ORDER BY i",
        "SELECT * FROM (SELECT c, plain, count(*) FROM t GROUP BY ALL) ORDER BY c DESC",
        "SELECT DISTINCT c FROM t ORDER BY c",
        "SELECT c FROM t UNION SELECT e FROM t ORDER BY 1",
        "SELECT c FROM t UNION SELECT plain FROM t ORDER BY 1",
    ],
)
def test_categories_keep_their_order_and_dtype(query):
    levels = pd.CategoricalDtype(["lo", "mid", "hi"])
    t = pd.DataFrame({"c": ["lo", "hi", "mid", None], "e": "mid", "plain": list("baba"), "i": range(4)})
    t = t.astype({"c": levels, "e": levels, "plain": "category"})
    connection = pytest.importorskip("duckdb").connect().register("t", t)
    expected = [dtype == "category" for dtype in connection.sql(query).df().dtypes]
    for table in (t, db.lazy(t).persist()):
        result = assert_like_duckdb(query, {"t": t}, ordered=True, ours={"t": table})
        assert [dtype == "category" for dtype in result.dtypes] == expected


def test_integer_arithmetic_is_signed_and_has_64_bits():
    t = pd.DataFrame({"small": np.int8([-128]), "large": np.uint64([1])})
    assert db.sql("SELECT -small, small * small, large - 2 FROM t", t=t).iloc[0].tolist() == [128, 16384, -1]


def test_operators_bind_as_in_duckdb():
    """Older versions of sqlglot read each of these in another way, and say nothing."""
    query = """SELECT a + b % 3, a % b * 2, a > b IS NULL, a < b IS TRUE,
        TIMESTAMP '2024-01-01' + INTERVAL '1 day 02:00' FROM (VALUES (7, 4), (1, 5), (NULL, 2)) t(a, b)"""
    assert_like_duckdb(query, {})


def test_a_sum_of_wide_numbers_in_no_rows():
    query = "SELECT sum(w), count(*) FROM (SELECT a::HUGEINT * a * a AS w FROM t LIMIT 0)"
    assert_like_duckdb(query, {"t": pd.DataFrame({"a": [10**9, 5]})})


def test_the_mean_of_times_before_1970():
    t = pd.DataFrame({"day": pd.to_datetime(["1960-01-01", "1960-01-04"]).as_unit("us")})
    assert db.sql("SELECT avg(day) AS mean FROM t", t=t)["mean"][0] == pd.Timestamp("1960-01-02 12:00")
