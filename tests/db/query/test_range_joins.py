"""ASOF and joins on inequalities, against DuckDB and pandas."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import (
    STRATEGIES,
    assert_like_duckdb,
    assert_same_rows,
    examples,
    in_duckdb,
    needs_duckdb_2,
)
from tpuapps import db


def spans(rows, seed, longest=50):
    """Times are distinct, since ASOF may take any of the rows that tie."""
    random = np.random.default_rng(seed)
    start = random.permutation(3 * rows)[:rows]
    length = np.where(
        random.random(rows) < 0.03, random.integers(0, longest, rows), random.integers(-1, 5, rows)
    )
    frame = pd.DataFrame(
        {"id": np.arange(rows), "k": random.integers(0, 4, rows), "t": start, "u": start + length}
    )
    frame = frame.astype("Int64").mask(random.random(frame.shape) < [0, 0.05, 0.05, 0.05])
    return frame.assign(x=frame.t / 7 - 3, s=frame.t.astype("string"), g=frame.k.astype("string"))


TABLES = {"a": spans(90, 1), "b": spans(120, 2, longest=400)}
ASOF = "SELECT a.id, b.id FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.t >= b.t"
INTERVALS = "SELECT a.id, b.id FROM a LEFT JOIN b ON a.t >= b.t AND a.t < b.u"
QUERIES = [pytest.param(ASOF, marks=needs_duckdb_2), INTERVALS]


@needs_duckdb_2
@pytest.mark.parametrize(
    "join",
    [
        "ASOF JOIN b USING (g, t)",
        "ASOF JOIN b ON a.x > b.x",
        "ASOF LEFT JOIN b ON b.s >= a.s AND a.k * 1000003 = b.k * 1000003",
        "ASOF LEFT JOIN b ON a.t::HUGEINT * 10000000000000000000 < b.t::HUGEINT * 10000000000000000000",
        "ASOF LEFT JOIN b ON a.s || a.g <= b.s || b.g",
        "ASOF LEFT JOIN b ON a.t >= b.t AND b.k > 1 AND a.k < 3",
        "ASOF JOIN b ON a.t >= b.t AND a.k <> b.k WHERE b.k = 1",
        "ASOF LEFT JOIN b ON a.t >= b.t WHERE b.k = 1",
        "ASOF RIGHT JOIN b ON a.k = b.k AND a.t <= b.t",
        "ASOF FULL JOIN b USING (k, t)",
        "JOIN b ON b.x BETWEEN a.x - 1 AND a.x + 1",
        "JOIN b ON a.g = b.g AND a.t < b.u AND b.t < a.u AND a.id <> b.id",
        "FULL JOIN b ON a.s BETWEEN b.s AND b.s || '5'",
    ],
)
def test_joins_are_duckdbs(join):
    with ta.config(backend="numpy"):
        assert_like_duckdb(f"SELECT a.id, b.id FROM a {join}", TABLES, STRATEGIES)


@pytest.mark.parametrize(
    ("join", "condition"),
    [
        ("(SELECT 40 AS t) a ASOF JOIN b ON a.t >= b.t + o.k", "40 >= t + o.k"),
        ("(SELECT 40 AS t) a ASOF JOIN b ON a.t >= b.t", "40 >= t"),
        ("(FROM a WHERE id = o.id) a ASOF JOIN (FROM b WHERE k = o.k) b USING (t)", "k = o.k AND o.t >= t"),
    ],
)
def test_asof_of_constants_and_in_subqueries(join, condition):
    """DuckDB fails on a correlated ASOF, so it answers an equivalent query."""
    nearest = f"SELECT id, (SELECT arg_max(id, t) FROM b WHERE {condition}) FROM a o"
    found = db.sql(f"SELECT id, (SELECT b.id FROM {join}) FROM a o", TABLES)
    assert_same_rows(found, in_duckdb(nearest, TABLES)[1], ordered=False)


@examples(25)
@given(
    st.sampled_from(["", "LEFT", "SEMI", "ANTI"]),
    st.lists(st.tuples(*map(st.sampled_from, ["tu", ["<", "<=", ">", ">="], "tu"])), min_size=1, max_size=3),
    st.sampled_from(["true", "a.k = b.k"]),
    st.integers(0, 150),
)
def test_any_inequalities(kind, comparisons, key, rows):
    conditions = " AND ".join([key, *(f"a.{one} {sign} b.{other}" for one, sign, other in comparisons)])
    total = "sum(a.id * b.id)" if kind in ("", "LEFT") else "sum(a.id)"
    tables = {**TABLES, "b": spans(rows, rows, longest=400)}
    with ta.config(backend="numpy"):
        assert_like_duckdb(f"SELECT count(*), {total} FROM a {kind} JOIN b ON {conditions}", tables, ["sort"])


@pytest.mark.parametrize("query", QUERIES)
def test_on_a_tpus_plan(framework, query):
    with ta.config(plan_for="tpu-v5e"):
        assert_like_duckdb(query, TABLES)


@pytest.mark.parametrize("query", QUERIES)
def test_in_little_memory(query):
    with ta.config(backend="numpy", memory_limit=100_000):
        assert_like_duckdb(query, {"a": spans(4000, 3), "b": spans(4000, 4, longest=200)})


@pytest.mark.parametrize(("sign", "direction"), [(">=", "backward"), ("<", "forward")])
def test_asof_breaks_ties_as_pandas_does(sign, direction):
    a, b = (pd.DataFrame({"t": np.arange(30) // step, "id": np.arange(30)}) for step in (1, 3))
    expected = pd.merge_asof(a, b, on="t", direction=direction, allow_exact_matches="=" in sign).id_y
    found = db.sql(f"SELECT b.id FROM a ASOF LEFT JOIN b ON a.t {sign} b.t", a=a, b=b).id
    np.testing.assert_array_equal(found.astype(float), expected)


def test_a_long_interval_does_not_make_the_join_quadratic():
    """Comparing all these pairs would take an hour."""
    rows = 200_000
    b = pd.DataFrame({"t": np.arange(rows), "u": np.r_[rows, np.arange(2, rows + 1)]})
    with ta.config(backend="numpy"):
        found = db.sql("SELECT count(*) n FROM b a LEFT JOIN b ON a.t >= b.t AND a.t < b.u", b=b)
    assert found.n[0] == 2 * rows - 1


def test_a_computed_key_is_not_trusted_to_be_selective():
    a = pd.DataFrame({"t": np.arange(1000)})
    query = "SELECT count(*) FROM a JOIN a b ON a.t // 500 = b.t // 500 AND b.t BETWEEN a.t AND a.t + 1"
    assert "db.search" in [step.operation for step in ta.explain(db.sql, query, a=a).steps]


def test_an_error_in_a_row_without_a_partner_does_not_count():
    a = pd.DataFrame({"k": [1, 1], "t": [5, 6]})
    b = pd.DataFrame({"k": [1, 1, 2], "s": ["5", "7", "none"]})
    query = "SELECT count(*) n FROM a LEFT JOIN b ON a.k = b.k AND a.t < b.s::INT"
    assert db.sql(query, a=a, b=b, strategy="sort").n[0] == 2
