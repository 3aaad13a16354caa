"""Parquet files from other writers, whose statistics may be absent or beyond what pyarrow converts."""

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuapps as ta
from tpuapps import db
from tpuapps.storage import files

VALUES = {"n": [*range(2**60, 2**60 + 3999), None], "flag": [True] * 3999 + [None], "whole": [*range(4000)]}


@pytest.fixture(autouse=True)
def in_parts(monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    with ta.config(backend="numpy", memory_limit="200kB"):
        yield


@pytest.mark.parametrize("has_bounds", [True, False])
def test_nulls_need_not_be_counted(tmp_path, has_bounds):
    path = tmp_path / "t.parquet"
    if has_bounds:
        statistics = {"min": True, "max": True, "distinct_count": False, "null_count": False}
        frame = pytest.importorskip("polars", "2", "older Polars always counts nulls").DataFrame(VALUES)
        frame.write_parquet(path, statistics=statistics, row_group_size=1000)
        assert not parquet.read_metadata(path).row_group(0).column(0).statistics.has_null_count
    else:
        parquet.write_table(pa.table(VALUES), path, write_statistics=False, row_group_size=1000)
    for chain in (lambda t: t, lambda t: t[t["whole"] < 10]):  # the second skips the row group with the nulls
        pd.testing.assert_frame_equal(chain(db.lazy(path)).collect(), chain(pd.read_parquet(path)))


@pytest.mark.parametrize(
    ("column", "condition"),
    [
        *((f"(i / 4)::DECIMAL({digits}, 2)", "x > 2") for digits in (4, 9, 18, 30)),
        ("i::DECIMAL(9, 0)", "x = 7"),
        ("make_timestamp(i * 30000000000000000)", "x > TIMESTAMP '5000-01-01'"),
    ],
)
def test_a_filter_on_a_column_whose_bounds_cannot_be_converted(tmp_path, column, condition):
    duckdb, path = pytest.importorskip("duckdb"), tmp_path / "t.parquet"
    duckdb.sql(f"SELECT i, {column} AS x FROM range(12) r(i)").write_parquet(str(path))
    expected = duckdb.sql(f"SELECT i FROM '{path}' WHERE {condition}").df()
    pd.testing.assert_frame_equal(db.sql(f"SELECT i FROM t WHERE {condition}", t=path), expected)
