"""Grouping sets, pivots, set operations, recursion, series, stars and samples, against DuckDB."""

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import assert_like_duckdb, assert_same_rows, in_duckdb, needs_duckdb_2
from tpuapps import db


def sales(rows):
    random = np.random.default_rng(rows)

    def with_nulls(values, dtype):
        return pd.Series(values, dtype=dtype).mask(random.random(rows) < 0.1)

    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "shop": with_nulls(random.choice(["north", "south", "west"], rows), object),
            "size": pd.Categorical(random.choice(["S", "M", "L"], rows), categories=["S", "M", "L"]),
            "year": with_nulls(random.integers(2020, 2023, rows), "Int64"),
            "units": with_nulls(random.integers(0, 6, rows), "Int64"),
            "price": with_nulls(random.integers(1, 40, rows) / 4, "Float64"),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 20, rows), "D"),
        }
    )


TABLES = {
    "t": sales(60),
    "edges": pd.DataFrame({"a": [1, 2, 3, 3, 4, 7], "b": [2, 3, 1, 4, 5, 8]}),
}
ROLLUP = """SELECT shop, year, sum(units) u, avg(price) p, grouping(shop, year) g
    FROM t GROUP BY ROLLUP (shop, year)"""
PIVOT = "PIVOT t ON shop USING sum(units) AS u, count(*) GROUP BY year"
UNPIVOT = "UNPIVOT (SELECT id, units, price FROM t) ON units, price"
REACHED = """WITH RECURSIVE r(n) AS (SELECT 1::BIGINT UNION SELECT b FROM r JOIN edges ON a = n)
    SELECT n, count(*) c FROM r JOIN t ON units = n GROUP BY n"""
EXCEPT_ALL = "SELECT shop, units FROM t EXCEPT ALL SELECT shop, units + 1 FROM t"
SERIES = "SELECT id, i FROM t, range(units) r(i)"
QUERIES = [
    *(ROLLUP, PIVOT, UNPIVOT, REACHED, EXCEPT_ALL, SERIES),
    "SELECT size, shop, median(price) m, count(DISTINCT units) n FROM t GROUP BY CUBE (size, shop)",
    "SELECT shop, year, size, max(day) d FROM t GROUP BY shop, GROUPING SETS ((year, size), year, ())",
    "SELECT shop, count(*) n, sum(price) p FROM t WHERE id < 0 GROUP BY GROUPING SETS ((), shop, ())",
    "SELECT x, y, 'all' z, count(*) n FROM (SELECT year x, year y FROM t) GROUP BY ROLLUP (z, x, y)",
    "SELECT year % 2 odd, grouping_id(year % 2) g FROM t GROUP BY CUBE (1) HAVING grouping(year % 2) = 0",
    "SELECT id, b, c FROM t, (SELECT b, count(*) c FROM edges WHERE a = units GROUP BY ROLLUP (b))",
    "PIVOT (SELECT size, units, year FROM t) ON size, year",
    "WITH u AS (FROM t) PIVOT u ON units * 3 USING floor(avg(price)) GROUP BY shop ORDER BY shop LIMIT 2",
    "PIVOT t USING sum(units)",
    "PIVOT t ON year IN (2020 AS first, 2021) USING sum(units) / 2 AS half, max(id) top GROUP BY size",
    "PIVOT t ON units IN (SELECT a FROM edges WHERE a < 3) USING 1 + count(id) GROUP BY shop LIMIT 9;",
    "WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM endless) FROM endless LIMIT 7",
    "SELECT id, part, n FROM main.t, unnest(string_split(shop, 't')) WITH ORDINALITY u(part, n)",
    "SELECT upper(unnest(string_split(shop, 'o'))) part FROM t WHERE units > 2",
    "SELECT id, (SELECT sum(range) FROM range(units)) s FROM t",
    "TABLE edges",
    "FROM range(9) WHERE range < 5",
    "WITH t AS (SELECT 1) SELECT id, units <> ALL ([1, 2]) AS other FROM main.t",
    "SELECT count(*) n FROM (SELECT shop, random() FROM t GROUP BY ALL)",
    "SELECT count(DISTINCT r) n FROM t, LATERAL (SELECT random() + id * 0 AS r)",
    "SELECT shop, sum(units) u FROM t GROUP BY *",
    "PIVOT t ON shop IN ('west', NULL, 'east') USING max(price) GROUP BY size",
    "FROM (SELECT shop, year, units FROM t) PIVOT (sum(units) FOR year IN (2020 AS first, 2022)) p",
    "UNPIVOT (SELECT id, units, year FROM t) ON COLUMNS(* EXCLUDE (id)) INTO NAME what VALUE amount",
    "FROM t UNPIVOT INCLUDE NULLS (amount FOR what IN (units AS pieces, year))",
    "UNPIVOT t ON (units, shop), (year, size) AS other INTO NAME what VALUE n, label",
    "SELECT shop, units FROM t INTERSECT ALL SELECT shop, units + 1 FROM t",
    "SELECT a FROM edges UNION SELECT 99 INTERSECT SELECT b FROM edges",
    "SELECT id, shop FROM t UNION ALL BY NAME SELECT a AS extra, b AS ID FROM edges",
    "SELECT a + 1 AS x FROM edges UNION SELECT b AS y FROM edges ORDER BY y DESC LIMIT 3",
    """WITH RECURSIVE p(n, path, depth) AS (SELECT a, a::VARCHAR, 0 FROM edges WHERE a = 3 UNION ALL
        SELECT b, path || '>' || b, depth + 1 FROM p, edges WHERE a = n AND depth < 3) FROM p""",
    "WITH RECURSIVE plain AS (SELECT 1 x UNION ALL SELECT 2) FROM plain",
    "FROM range(5, -3, -2) r(x), generate_series(2)",
    "FROM generate_series(DATE '2024-01-31', DATE '2024-05-29', INTERVAL 1 MONTH)",
    """SELECT d, count(id) n FROM generate_series((SELECT min(day) FROM t), (SELECT max(day) FROM t),
        INTERVAL 2 DAY) s(d) LEFT JOIN t ON day = d GROUP BY d""",
    "SELECT id, m FROM t, generate_series(day, TIMESTAMP '2024-03-10', INTERVAL 1 MONTH) s(m)",
    "SELECT a, unnest(generate_series(a, b)) n FROM edges",
    "FROM unnest(['x', NULL, 'y']) WITH ORDINALITY u(letter, place)",
    "FROM edges POSITIONAL JOIN (SELECT id FROM t ORDER BY id DESC LIMIT 8)",
    "SELECT * EXCLUDE (day) REPLACE (units * 2 AS units) RENAME (shop AS place) FROM t",
    "SELECT max(COLUMNS('^(units|price)$')), min(COLUMNS('^(y)ear')) AS \"first_\\1\" FROM t",
    "SELECT COLUMNS(['id', 'units']) + 1, coalesce(*COLUMNS('ts|ar')) c FROM t WHERE COLUMNS('s') NOTNULL",
    "SELECT COLUMNS(lambda name: name LIKE 's%'), * LIKE '%ar' FROM t",
    "FROM t SELECT units * 2 AS twice, twice + 1 AS more, #1 WHERE more > 4",
    "SELECT a, a % 2 AS a FROM edges ORDER BY a, 1 LIMIT 2",
    "FROM t ORDER BY id LIMIT 11% OFFSET 3",
    "FROM t ORDER BY id LIMIT (SELECT max(a) FROM edges)",
    "SELECT id FROM t WHERE (shop, year) IN (('north', 2020), ('west', 2021)) OR id = ANY([1, 2])",
    "SELECT column_name, column_type FROM (DESCRIBE SELECT id, shop, size, price, 1.5 AS d FROM t)",
    "SELECT * EXCLUDE (approx_unique, avg, std, q25, q50, q75) FROM (SUMMARIZE t)",
    *(
        pytest.param(query, marks=needs_duckdb_2)
        for query in [
            "SELECT (shop, units) < ('south', 3) a, (year, 1) <> (2020, 1) b, (id, year) >= (9, 1) c FROM t",
            "SELECT (units, year) > ANY (SELECT a, b FROM edges) x FROM t",
            "SELECT (units, 2) <> ALL (SELECT a, b FROM edges) x FROM t",
            """FROM (edges JOIN t ON a = id) j
                FULL JOIN edges e ON EXISTS (SELECT 1 FROM t WHERE units = j.a AND id = e.b)""",
            "SELECT r, r.range + 1 AS s FROM range(3) r",
        ]
    ),
]


@pytest.mark.parametrize("query", QUERIES)
def test_rows_and_names_are_duckdbs(query):
    names, rows = in_duckdb(query, TABLES)
    with ta.config(backend="numpy"):
        result = db.sql(query, TABLES)
    assert_same_rows(result, rows, ordered=False)
    assert len(set(names)) < len(names) or list(result.columns) == names


@pytest.mark.parametrize(
    "query",
    [ROLLUP, *(pytest.param(one, marks=pytest.mark.exhaustive) for one in (UNPIVOT, REACHED, SERIES))],
)
def test_on_a_tpus_plan(framework, query):
    with ta.config(plan_for="tpu-v5e"):
        assert_like_duckdb(query, TABLES)


@pytest.mark.parametrize("query", [ROLLUP, PIVOT, UNPIVOT, REACHED, EXCEPT_ALL, SERIES, "FROM range(20000)"])
def test_in_little_memory(query):
    with ta.config(backend="numpy", memory_limit=100_000):
        assert_like_duckdb(query, {**TABLES, "t": sales(5000)})


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM (FROM t ORDER BY price, id) WHERE id + 1 IN (SELECT id FROM t WHERE units > 1)",
        "SELECT id, (SELECT max(units) FROM t WHERE t.id = s.id + 1) FROM (FROM t ORDER BY price, id) s",
        "WITH s AS (FROM t ORDER BY price, id) SELECT s.id FROM s LEFT JOIN s u ON u.id = s.id + 1 LIMIT 50",
    ],
)
def test_a_sorted_subquery_keeps_its_order_in_little_memory(query):
    t = sales(5000)
    with ta.config(backend="numpy", memory_limit=100_000):
        found = db.sql(query, t=t).id.tolist()
    chosen = set(found)
    expected = [one for one in t.sort_values(["price", "id"]).id if one in chosen or "LIMIT" in query]
    assert found and found == expected[: len(found)]


def test_a_limit_in_percent_counts_the_rows_of_each_outer_row():
    found = db.sql("SELECT i, j FROM range(5) a(i), (FROM range(i * 2) b(j) ORDER BY j DESC LIMIT 50%)")
    assert sorted(zip(found.i, found.j, strict=True)) == [(i, j) for i in range(5) for j in range(i, 2 * i)]


def test_summarize_is_exact_where_duckdb_estimates():
    price = TABLES["t"].price.astype(float)
    row = db.sql("SUMMARIZE SELECT price FROM t", TABLES).iloc[0]
    assert row.approx_unique == price.nunique()
    expected = [price.mean(), price.std(), *price.quantile([0.25, 0.5, 0.75])]
    np.testing.assert_allclose(row[["avg", "std", "q25", "q50", "q75"]].astype(float), expected)


def test_a_seed_gives_the_same_sample_everywhere(framework):
    query = "SELECT * FROM range(4000) r(i) USING SAMPLE 25% (bernoulli, 7)"
    with ta.config(plan_for="tpu-v5e"):
        found = db.sql(query).i
    with ta.config(backend="numpy", strict=False):
        on_host = db.sql(query).i.tolist()
    assert found.tolist() == on_host
    assert 900 < len(found) < 1100 and 1850 < found.mean() < 2150


def test_samples_and_random_numbers_are_new_for_each_call():
    t = db.lazy(sales(1000)).persist()
    for query, rows in [
        ("SELECT id FROM t USING SAMPLE 30", 30),
        ("SELECT id FROM t TABLESAMPLE reservoir(4%)", 40),
        ("SELECT id FROM t ORDER BY random() LIMIT 20", 20),
    ]:
        one, other = (set(db.sql(query, t=t).id) for _ in range(2))
        assert len(one) == len(other) == rows and one != other
    drawn = db.sql("SELECT random() a, random() b FROM t", t=t)
    assert drawn.stack().between(0, 1).all() and abs(drawn.a.corr(drawn.b)) < 0.2 < drawn.a.std()


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        ("SELECT grouping(id) FROM t GROUP BY ROLLUP (shop)", ValueError, "only the keys"),
        ("SELECT 1 FROM t GROUP BY CUBE (" + "id, " * 12 + "id)", ValueError, "8,192 grouping sets"),
        ("PIVOT t ON shop USING units", ValueError, "needs an aggregate"),
        ("PIVOT range(20000) ON range", ValueError, "over 10,000 columns"),
        ("UNPIVOT t ON shop, units", TypeError, "cannot combine"),
        ("FROM range(1, 5, 0)", ValueError, "must not be 0"),
        ("FROM range(1.5)", TypeError, "needs integers"),
        ("FROM read_csv('x.csv')", ta.UnsupportedError, "table function READ_CSV"),
        ("SELECT COLUMNS('nothing') FROM t", ValueError, "no column matches"),
        ("SELECT * REPLACE (1 AS nothing) FROM t", KeyError, "no column 'nothing'"),
        ("SELECT (1, 2) = (1, 2, 3)", ValueError, "row of 2"),
        ("FROM t ASOF JOIN edges ON a = id", ValueError, "one inequality"),
        ("SELECT 1 a, 2 a UNION BY NAME SELECT 3", ValueError, "'a' twice"),
        (
            "FROM t, (WITH RECURSIVE r(n) AS (SELECT id UNION SELECT n FROM r) FROM r)",
            ta.UnsupportedError,
            "enclosing query",
        ),
        (
            "FROM (VALUES (DATE '2024-01-31')) v(d), range(d, d + 90, INTERVAL 1 MONTH)",
            ValueError,
            "after the 28th",
        ),
    ],
)
def test_mistakes_are_named(query, error, message):
    with pytest.raises(error, match=message):
        db.sql(query, TABLES)


@pytest.mark.parametrize("kept", [1, 9])
def test_a_long_result_is_the_rows_of_its_table_in_memory_of_its_own(backend, kept):
    t = sales(1000).sample(600_000, replace=True, random_state=0, ignore_index=True)
    t = t[["size", "units", "id"]].assign(x=t.price.astype(float), name=t.index.astype(str), odd=t.id % 2 > 0)
    stored = db.lazy(t).persist()
    for _ in range(2):
        found = db.sql("FROM t WHERE id % 10 < ?", t=stored, params=[kept])
        assert found.equals(t[t.id % 10 < kept].reset_index(drop=True))
        found.iloc[:, :4] = found.iloc[::-1, :4].reset_index(drop=True)
