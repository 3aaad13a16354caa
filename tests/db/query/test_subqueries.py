"""Correlated subqueries against DuckDB, and the plans that the common ones get."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_like_duckdb, examples
from tpuapps import db


def make_tables(seed, rows=(12, 10, 5)):
    random = np.random.default_rng(seed)

    def table(size, **highs):
        columns = {
            name: pd.Series(random.integers(0, high, size), dtype="Int64") for name, high in highs.items()
        }
        with_nulls = {name: column.mask(random.random(size) < 0.2) for name, column in columns.items()}
        return pd.DataFrame({"id": np.arange(size), **with_nulls})

    a, b, c = (table(size, k=5, x=6) for size in rows)
    return {"a": a, "b": b.assign(s=b.x.map("s{}".format, na_action="ignore").astype("string")), "c": c}


TABLES = make_tables(3)
CONDITIONS = [
    "EXISTS (SELECT * FROM b WHERE b.k = a.k)",
    "EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.x <> a.x LIMIT 1)",
    "EXISTS (SELECT 1 FROM b WHERE b.x > a.x OR a.k IS NULL)",
    "EXISTS (SELECT max(x) FROM b WHERE b.k = a.k + 9)",
    "EXISTS (SELECT 1 FROM b WHERE b.k = a.k HAVING count(*) = 0)",
    "EXISTS (SELECT 1 FROM b WHERE b.k >= a.k GROUP BY b.x HAVING count(*) > 1)",
    "EXISTS (SELECT 1 FROM b WHERE b.k = a.k OFFSET 1)",
    "EXISTS (SELECT x FROM b WHERE b.k = a.k INTERSECT SELECT x FROM c WHERE c.id < a.id)",
    "EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND NOT EXISTS (SELECT 1 FROM c WHERE c.k = b.x AND c.x < a.x))",
    "EXISTS (SELECT 1 FROM b LEFT JOIN c ON c.k = b.k AND c.x = a.x WHERE c.id IS NULL AND b.x = a.k)",
    "x IN (SELECT x FROM b)",
    "id IN (SELECT id FROM b)",
    "x IN (SELECT id FROM c)",
    "x IN (SELECT x FROM b WHERE id < 0)",
    "x IN (SELECT x FROM b WHERE b.k = a.k)",
    "x IN (SELECT x + a.k FROM b WHERE b.id < a.id)",
    "x IN (SELECT DISTINCT count(*) FROM b WHERE b.k = a.k GROUP BY x)",
    "1 IN (SELECT a.x)",
    "x IN (VALUES (1), (k))",
    "x IN (SELECT 1 FROM b WHERE b.k = a.k)",
    "x IN (SELECT x / 2 FROM b WHERE x IS NOT NULL)",
    "(SELECT min(x) FROM c WHERE c.k = a.k) IN (SELECT x FROM b WHERE b.k <> a.k)",
    "(k, x) IN (SELECT k, x FROM b)",
    *(
        f"x {comparison} {word} (SELECT x FROM b WHERE b.k = a.k)"
        for comparison in ("=", "<>", "<", ">=")
        for word in ("ANY", "ALL")
    ),
    "x > ALL (SELECT x FROM b WHERE x < 3) OR k <= SOME (SELECT x FROM c)",
    "x > (SELECT avg(x) FROM b WHERE b.k = a.k)",
    "0 = (SELECT count(*) FROM b WHERE b.k = a.k AND b.x = a.x)",
]
VALUES = [
    "count(*) FROM b WHERE b.k = a.k",
    "count(x) + 1 FROM b WHERE b.k = a.k AND a.x > 2",
    "coalesce(sum(x), a.id) FROM b WHERE b.k IS NOT DISTINCT FROM a.k",
    "count(*) FROM b WHERE b.x < a.x",
    "count(*) FROM b WHERE a.x IS NULL",
    "sum(b.x * a.x) FROM b",
    "median(x) FROM b WHERE b.k <= a.k",
    "count(*) FROM b WHERE b.k = a.k GROUP BY b.k",
    "count(*) FROM b WHERE b.k = a.k HAVING count(*) < 2",
    "s FROM b WHERE b.id = a.x + 5",
    "'found' FROM b WHERE b.id = a.x + 5",
    "s FROM b WHERE b.k = a.k ORDER BY id DESC LIMIT 1",
    "id FROM b WHERE b.x > a.x ORDER BY x, id LIMIT 1 OFFSET 1",
    "a.x + 1",
    "a.x WHERE a.k > 1",
    "max(r) FROM (SELECT rank() OVER (ORDER BY x) AS r FROM b WHERE b.k <> a.k)",
    "sum(x) FROM (SELECT x FROM b WHERE b.k = a.k UNION SELECT a.x)",
    "sum(id) FROM (SELECT DISTINCT ON (k) id FROM b WHERE b.x >= a.x ORDER BY id)",
    "sum((SELECT count(*) FROM c WHERE c.k = b.k AND c.x <= a.x)) FROM b WHERE b.k <> a.k",
    "(SELECT (SELECT max(c.x) FROM c WHERE c.id < a.id AND c.id <> b.id)) FROM b WHERE b.id = a.k",
    "count(*) FROM (SELECT * FROM b WHERE b.k = a.k) u FULL JOIN c USING (x)",
    "count(*) FROM b JOIN (SELECT * FROM c WHERE c.x > a.x) v ON b.k = v.k AND b.x <> a.k",
]
QUERIES = [
    "SELECT k, (SELECT count(*) FROM b WHERE b.k = a.k), sum(x) FROM a GROUP BY k",
    "SELECT k FROM a GROUP BY k HAVING EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.x < sum(a.x))",
    "SELECT (SELECT max(a.x)) FROM a",
    "SELECT k IN (SELECT k FROM c), sum(x) FROM a GROUP BY k IN (SELECT k FROM c)",
    "SELECT sum((SELECT max(x) FROM b WHERE b.k = a.k)) FROM a",
    "SELECT (SELECT max(x) FROM b WHERE b.k = a.k) AS m, count(*) FROM a GROUP BY m",
    "SELECT id FROM a ORDER BY (SELECT min(x) FROM b WHERE b.k = a.k), id LIMIT 5",
    "SELECT id, sum((SELECT count(*) FROM b WHERE b.k = a.k)) OVER (ORDER BY id) FROM a",
    "SELECT a.id, b.id FROM a JOIN b ON a.k = b.k AND b.x = (SELECT max(x) FROM c WHERE c.id <= a.id)",
    "SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k AND b.x IN (SELECT x FROM c) AND a.x > (SELECT 1)",
    "SELECT a.id, b.id FROM a RIGHT JOIN b ON a.k = b.k AND EXISTS (SELECT 1 FROM c WHERE c.k = a.x)",
    "SELECT a.id, u.* FROM a, LATERAL (SELECT x, a.x + x AS y FROM b WHERE b.k = a.k) u",
    "SELECT a.id, n FROM a, (SELECT count(*) FROM b WHERE b.x < a.x) u(n)",
    "SELECT a.id, n FROM a JOIN LATERAL (SELECT count(*) AS n FROM b WHERE b.k = a.k) u ON n < a.x",
    "SELECT a.id, n FROM a LEFT JOIN LATERAL (SELECT count(*) AS n FROM b WHERE b.k = a.k) u ON true",
    """SELECT a.id, u.* FROM a LEFT JOIN LATERAL
       (SELECT id, a.k, 1 FROM b WHERE b.k = a.k ORDER BY id LIMIT 2) u ON true""",
    "SELECT id, v FROM a, LATERAL (VALUES (k), (x)) u(v)",
    """WITH u AS (SELECT k, sum(x) AS n FROM b GROUP BY k)
       SELECT id, (SELECT count(*) FROM u v WHERE v.n > u.n) FROM a JOIN u USING (k)""",
    "SELECT id, (WITH u AS (SELECT x FROM b WHERE b.k = a.k) SELECT count(*) FROM u, u v) FROM a",
]


@pytest.fixture(autouse=True)
def on_numpy(request):
    with ta.config(**{} if "framework" in request.fixturenames else {"backend": "numpy"}):
        yield


@pytest.mark.parametrize("condition", CONDITIONS)
def test_conditions(condition):
    assert_like_duckdb(f"SELECT id, {condition} FROM a", TABLES)
    persisted = {name: db.lazy(table).persist() for name, table in TABLES.items()}
    for query in (f"SELECT id FROM a WHERE {condition}", f"SELECT id FROM a WHERE NOT ({condition})"):
        assert_like_duckdb(query, TABLES, ours=persisted)


@pytest.mark.parametrize("query", [*(f"SELECT id, (SELECT {value}) FROM a" for value in VALUES), *QUERIES])
def test_values_and_lateral_joins(query):
    assert_like_duckdb(query, TABLES, ["auto", "sort"])


def test_as_tensor_programs(framework):
    assert_like_duckdb(f"SELECT id, (SELECT {VALUES[3]}) FROM a WHERE x NOT IN (SELECT id FROM c)", TABLES)


@pytest.mark.parametrize("subquery", ["SELECT x FROM b", "SELECT 1 FROM b WHERE b.k = a.k"])
def test_a_value_of_several_rows_is_an_error(subquery):
    with pytest.raises(ValueError, match="more than one row"):
        db.sql(f"SELECT ({subquery}) FROM a", TABLES)


def test_rows_that_nothing_asks_for_may_be_several():
    tables = {"a": pd.DataFrame({"k": [1, 3]}), "b": pd.DataFrame({"k": [1, 2, 2]})}
    assert_like_duckdb("SELECT k, (SELECT k FROM b WHERE b.k = a.k) FROM a", tables)


def test_a_subquery_of_groups_reads_only_their_keys():
    with pytest.raises(ValueError, match="'x' must appear in GROUP BY"):
        db.sql("SELECT k, (SELECT count(*) FROM b WHERE b.x = a.x) FROM a GROUP BY k", TABLES)


@pytest.mark.parametrize(
    ("condition", "joins"),
    [
        ("EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.x > a.x)", ["semi join on k = k, (x > x)"]),
        ("NOT EXISTS (SELECT 1 FROM b WHERE b.k = a.k)", ["anti join on k = k"]),
        ("x IN (SELECT x FROM b WHERE b.k = a.k)", ["semi join on k = k, x = x"]),
        ("id NOT IN (SELECT id FROM b)", ["anti join on id = id"]),
        ("x > (SELECT min(x) FROM b WHERE b.k = a.k)", ["inner join on k = k, (x > min(x))"]),
    ],
)
def test_the_common_forms_are_one_join(condition, joins):
    tables = {name: db.lazy(table).persist() for name, table in TABLES.items()}
    steps = ta.explain(db.sql, f"SELECT id FROM a WHERE {condition}", tables).steps
    assert [step.reason.partition(";")[0] for step in steps if step.operation == "db.join"] == joins


@st.composite
def conditions(draw, names, depth):
    """A condition on the last of the tables `names`, which may read the others."""

    def column(tables):
        return f"{draw(st.sampled_from(tables))}.{draw(st.sampled_from('kx'))}"

    own, comparison = column(names[-1:]), draw(st.sampled_from(["=", "=", "<", "<>", ">="]))
    kind = draw(st.sampled_from(["exists", "in", "all", "value", "both"] if depth else ["plain"]))
    if kind == "plain":
        return f"{own} {comparison} {column(names[:-1] or names)}"
    if kind == "both":
        parts = [draw(conditions(names, level)) for level in (depth, 0)]
        return "(" + draw(st.sampled_from([" AND ", " AND ", " OR "])).join(parts) + ")"
    name = f"t{len(names)}"
    inner = f"FROM {draw(st.sampled_from('abc'))} {name} WHERE {draw(conditions([*names, name], depth - 1))}"
    function, negation = draw(st.sampled_from(["count", "sum", "max"])), draw(st.sampled_from(["", "NOT "]))
    return {
        "exists": f"{negation}EXISTS (SELECT 1 {inner})",
        "in": f"{own} {negation}IN (SELECT {name}.x {inner})",
        "all": f"{own} {comparison} ALL (SELECT {name}.x {inner})",
        "value": f"{own} {comparison} (SELECT {function}({name}.x) {inner})",
    }[kind]


@examples(60)
@given(
    st.integers(0, 99),
    st.tuples(*[st.sampled_from([8, 6, 1, 0])] * 3),
    st.integers(1, 3).flatmap(lambda depth: conditions(["a"], depth)),
    st.sampled_from(["SELECT id FROM a WHERE {}", "SELECT id, {} FROM a"]),
    st.sampled_from(STRATEGIES),
)
def test_nested_subqueries_equal_duckdb(seed, rows, condition, query, strategy):
    assert_like_duckdb(query.format(condition), make_tables(seed, rows), [strategy])


def test_an_empty_persisted_table_has_no_partners():
    tables = {"a": TABLES["a"], "b": TABLES["b"].iloc[:0]}
    persisted = {name: db.lazy(table).persist() for name, table in tables.items()}
    assert_like_duckdb("SELECT id FROM a WHERE id IN (SELECT x FROM b)", tables, STRATEGIES, ours=persisted)
