"""Comparing queries with DuckDB and pandas."""

import datetime
import importlib.metadata
import importlib.util
import math
from decimal import Decimal

import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, settings

from tpuapps import db

STRATEGIES = ["auto", "matmul", "blocked", "gather", "sort"]
needs_duckdb_2 = pytest.mark.skipif(
    importlib.metadata.version("duckdb").startswith("1.") if importlib.util.find_spec("duckdb") else True,
    reason="DuckDB 1.4 gives another answer",
)
IS_PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # the tables are tiny already
        suppress_health_check=list(HealthCheck),
    )


def plain_rows(rows):
    """Rows of Python values, in which every kind of null is None."""

    def plain(value):
        if pd.isna(value):
            return None
        return pd.Timestamp(value) if isinstance(value, datetime.date) else value

    return [tuple(map(plain, row)) for row in rows]


def _sort_key(row):
    rounded = (float(f"{value:.6g}") if isinstance(value, float) else value for value in row)
    return [(value is not None, value) for value in rounded]


def _is_close(ours, theirs):
    """Decimals must be decimals, digit for digit."""
    if isinstance(theirs, Decimal):
        return isinstance(ours, Decimal) and (ours, ours.as_tuple().exponent) == (
            theirs,
            theirs.as_tuple().exponent,
        )
    if isinstance(theirs, float) and ours is not None:
        return math.isclose(ours, theirs, rel_tol=1e-11, abs_tol=1e-11)
    return ours == theirs


def in_duckdb(query, tables, params=None):
    duckdb = pytest.importorskip("duckdb")
    global _connection
    _connection = _connection or duckdb.connect(config={"threads": 1})
    for name, table in tables.items():
        _connection.register(name, table)
    cursor = _connection.execute(query, params)
    return [column[0] for column in cursor.description], plain_rows(cursor.fetchall())


_connection = None


def assert_same_rows(result, expected, ordered):
    rows = plain_rows(
        zip(*(result.iloc[:, position].tolist() for position in range(result.shape[1])), strict=True)
    )
    if not ordered:
        rows, expected = sorted(rows, key=_sort_key), sorted(expected, key=_sort_key)
    assert len(rows) == len(expected)
    for ours, theirs in zip(rows, expected, strict=True):
        assert len(ours) == len(theirs) and all(map(_is_close, ours, theirs)), f"{ours} is not {theirs}"


def assert_like_duckdb(query, tables, strategies=("auto",), params=None, ordered=False, ours=None):
    """`ours` are the same tables in another form, for tpuapps."""
    _, expected = in_duckdb(query, tables, params)
    for strategy in strategies:
        result = db.sql(query, ours or tables, params=params, strategy=strategy)
        assert_same_rows(result, expected, ordered)
    return result


def assert_same_frame(result, expected, **tolerances):
    # pandas 2 keeps null and unused group keys among a MultiIndex's levels; pandas 3 and tpuapps do not.
    if not IS_PANDAS_3 and expected.index.nlevels > 1:
        levels = [expected.index.get_level_values(level) for level in range(expected.index.nlevels)]
        if any(level.hasnans or level.empty for level in levels):
            expected = expected.set_axis(pd.MultiIndex.from_arrays(levels))
    check = pd.testing.assert_frame_equal if expected.ndim == 2 else pd.testing.assert_series_equal
    check(result, expected, **tolerances)


def assert_like_pandas(chain, *frames, strategies=("auto",)):
    """`chain` is written once, and run on DataFrames and on lazy frames."""
    expected = chain(*frames)
    rtol = 1e-6 if "float32" in str(expected.dtypes) else 1e-11
    for strategy in strategies:
        result = chain(*map(db.lazy, frames)).collect(strategy=strategy)
        assert_same_frame(result, expected, rtol=rtol, atol=1e-11)
    return result
