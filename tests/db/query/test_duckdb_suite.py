"""DuckDB's own test files. Set TPUAPPS_DUCKDB_TESTS to a checkout of https://github.com/duckdb/duckdb."""

import os

import pytest

import tpuapps as ta

CHECKOUT = os.environ.get("TPUAPPS_DUCKDB_TESTS")


@pytest.mark.skipif(not CHECKOUT, reason="TPUAPPS_DUCKDB_TESTS names no checkout of DuckDB")
def test_three_quarters_are_right_and_none_is_wrong():
    from tests.db.query.duckdb_suite import results

    with ta.config(backend="numpy"):
        counted = [(case.place, *rest) for case, *rest in results(CHECKOUT) if rest[0] != "left out"]
    assert not [one for one in counted if one[1] in ("wrong", "crashed")]
    assert sum(verdict == "right" for _, verdict, _ in counted) >= 0.75 * len(counted) > 0
