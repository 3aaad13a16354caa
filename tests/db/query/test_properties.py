"""Random tables and queries against pandas and DuckDB, on every strategy."""

import datetime
import os
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import IS_PANDAS_3, STRATEGIES, assert_like_duckdb, assert_like_pandas, examples

EXAMPLES = int(os.environ.get("TPUAPPS_TEST_EXAMPLES", "40"))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")

KEYS = {
    "int64": [0, 1, 2, -3],
    "uint64": [0, 7, 2**63 + 1, 2**63 + 2],
    "Int16": [None, 1, 300, -2],
    "float64": [np.nan, 0.5, -0.0, 1e300],
    "bool": [True, False],
    "object": [None, "a", "b", ""],
    "string": [None, "a", "B", "é"],
    "category": [None, "z", "y", "x"],
    "datetime64[us]": [None, "2020-01-01", "2020-01-01 00:00:01", "1900-01-01"],
}
VALUES = {
    "int64": [0, 1, -1, 7, 2**31],
    "int8": [0, 100, -100, 3],
    "uint16": [0, 1, 65535],
    "Int64": [None, 0, 5, -8],
    "float64": [np.nan, 0.0, 1.5, -2.25, 1024.0],
    "bool": [True, False],
}


def column(draw, pool, dtype, rows):
    values = draw(st.lists(st.sampled_from(pool[dtype]), min_size=rows, max_size=rows))
    if dtype == "category":
        return pd.Series(pd.Categorical(values, categories=["z", "x", "y"]))
    return pd.Series(values, dtype=dtype)


@st.composite
def two_tables(draw, values=VALUES, keys=KEYS):
    key = draw(st.sampled_from(list(keys)))

    def table(group, value):
        rows = draw(st.sampled_from([7, 8, 5, 1, 0]))
        return pd.DataFrame(
            {
                "k": column(draw, keys, key, rows),
                group: column(draw, keys, draw(st.sampled_from(list(keys))), rows),
                value: column(draw, values, draw(st.sampled_from(list(values))), rows),
            }
        )

    return table("g", "v"), table("h", "w")


@st.composite
def chains(draw):
    how = draw(st.sampled_from(["inner", "inner", "left", "right", "outer"]))
    by = draw(st.lists(st.sampled_from("ghk"), min_size=1, max_size=3, unique=True))
    options = {name: draw(st.booleans()) for name in ("dropna", "as_index")}
    options["sort"] = draw(st.booleans()) or not IS_PANDAS_3
    formula = draw(st.sampled_from(["t.v * t.w", "t.v + t.w", "t.v * 2", "(t.v + 1) * (t.w - 2)", "t.w"]))
    condition = draw(st.sampled_from([None, None, "v > 0", "v != w"]))
    function = st.sampled_from(["sum", "sum", "count", "mean", "size", "min", "max"])
    named = {f"m{n}": (draw(st.sampled_from("xxvw")), draw(function)) for n in range(draw(st.integers(1, 3)))}
    formulas = {
        "t.v * t.w": lambda t: t.v * t.w,
        "t.v + t.w": lambda t: t.v + t.w,
        "t.v * 2": lambda t: t.v * 2,
        "(t.v + 1) * (t.w - 2)": lambda t: (t.v + 1) * (t.w - 2),
        "t.w": lambda t: t.w,
    }

    def chain(a, b):
        rows = a.merge(b, on="k", how=how).assign(x=formulas[formula])
        if condition:
            rows = rows.loc[lambda t: t.v > 0 if condition == "v > 0" else t.v != t.w]
        return rows.groupby(by, observed=True, **options).agg(**named)

    return (how, by, options, formula, condition, named), chain


def check_chain(tables, described, strategies):
    (how, *_), chain = described
    # An outer join makes objects of booleans, which pandas itself cannot aggregate reliably.
    if how != "inner":
        tables = [
            table.astype({name: "int8" for name in table if table[name].dtype == bool}) for table in tables
        ]
    assert_like_pandas(chain, *tables, strategies=strategies)


@pytest.mark.exhaustive
@examples(EXAMPLES)
@given(two_tables(), chains(), st.sampled_from(["cpu", "tpu-v5e"]))
def test_join_and_aggregate_equals_pandas(tables, described, plan_for):
    with ta.config(backend="numpy", plan_for=plan_for):
        check_chain(tables, described, STRATEGIES)


SQL_VALUES = {**{name: VALUES[name] for name in ("int64", "Int64", "float64")}, "Float64": [None, 0.25, -3.0]}
SQL_VALUES["int64"] = [0, 1, -1, 7, 2**30]
SQL_VALUES[pd.ArrowDtype(pa.decimal128(9, 2))] = [
    None,
    Decimal("0.10"),
    Decimal("-7.05"),
    Decimal("99999.99"),
]
SQL_VALUES[pd.ArrowDtype(pa.decimal128(24, 4))] = [
    None,
    Decimal("0.0001"),
    Decimal("1"),
    Decimal("-1234567890.5"),
]
SQL_KEYS = {
    **KEYS,
    pd.ArrowDtype(pa.decimal128(38, 0)): [None, Decimal(10**30), Decimal(10**30 + 1), Decimal(-1)],
    pd.ArrowDtype(pa.date32()): [
        None,
        datetime.date(2024, 2, 29),
        datetime.date(2024, 3, 1),
        datetime.date(1900, 1, 1),
    ],
}
NUMBERS = st.recursive(
    st.sampled_from(["v", "w", "v", "w", "2", "0.5"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from("+-"), inner).map(lambda parts: f"({' '.join(parts)})"),
        inner.map(lambda one: f"coalesce({one}, 1)"),
        st.tuples(inner, inner).map(lambda parts: f"CASE WHEN v > 0 THEN {parts[0]} ELSE {parts[1]} END"),
    ),
    max_leaves=3,
)
CONDITIONS = st.recursive(
    st.one_of(
        st.tuples(NUMBERS, st.sampled_from(["<", "=", ">=", "<>"]), NUMBERS).map(" ".join),
        st.sampled_from(["g IS NULL", "h IS NOT NULL", "v IN (0, 1, NULL)", "w BETWEEN 0 AND 5", "TRUE"]),
    ),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["AND", "OR"]), inner).map(lambda parts: f"({' '.join(parts)})"),
        inner.map(lambda one: f"NOT ({one})"),
    ),
    max_leaves=3,
)


@st.composite
def queries(draw):
    kind = draw(st.sampled_from(["", "", "LEFT", "RIGHT", "FULL"]))
    on = draw(st.one_of(st.just(""), st.just(""), CONDITIONS.map(" AND ({})".format)))
    where = draw(st.one_of(st.just(""), CONDITIONS.map("WHERE {}".format)))
    source = f"FROM a {kind} JOIN b ON a.k = b.k{on} {where}"
    if draw(st.integers(0, 3)) == 0:
        return f"SELECT {draw(st.sampled_from(['', 'DISTINCT']))} g, h, b.k, {draw(NUMBERS)} {source}"
    keys = draw(st.lists(st.sampled_from(["g", "h", "a.k"]), max_size=3, unique=True))
    arguments = st.one_of(NUMBERS, st.just("v * w"))
    measure = st.tuples(st.sampled_from(["SUM", "SUM", "AVG", "COUNT", "MIN", "MAX"]), arguments)
    measures = [f"{name}({argument})" for name, argument in draw(st.lists(measure, min_size=1, max_size=3))]
    measures += ["COUNT(*)"] * draw(st.booleans())
    return f"SELECT {', '.join(keys + measures)} {source} GROUP BY ALL"


def for_duckdb(tables):
    # DuckDB cannot tell the type of a column of objects that holds no text.
    return {
        name: table.astype({column: "string" for column in table if table[column].dtype == object})
        for name, table in zip("ab", tables, strict=True)
    }


@examples(EXAMPLES)
@given(two_tables(SQL_VALUES, SQL_KEYS), queries(), st.sampled_from(["cpu", "tpu-v5e"]))
def test_sql_equals_duckdb(tables, query, plan_for):
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_like_duckdb(query, for_duckdb(tables), STRATEGIES)


@examples(6)
@given(seed=st.integers(0, 2**32), strategy=st.sampled_from(STRATEGIES[1:]))
def test_tensor_programs_equal_both(framework, seed, strategy):
    """The tables keep one shape, so that examples share their compiled programs."""
    random = np.random.default_rng(seed)

    def table(group, value):
        columns = {"k": np.arange(24) % 6, group: np.arange(24) % 5, value: random.integers(64, 128, 24)}
        return pd.DataFrame({name: random.permutation(values) for name, values in columns.items()})

    def chain(a, b):
        return a.merge(b, on="k").assign(x=lambda t: t.v * t.w).groupby(["g", "h"]).x.agg(["sum", "mean"])

    a, b = table("g", "v"), table("h", "w")
    assert_like_pandas(chain, a, b, strategies=[strategy])
    query = "SELECT g, h, SUM(v * w), AVG(v * w) FROM a JOIN b USING (k) GROUP BY g, h"
    assert_like_duckdb(query, {"a": a, "b": b}, [strategy])
