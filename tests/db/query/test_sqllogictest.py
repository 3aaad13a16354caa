"""SQLite's sqllogictest, whose first three files are full of correlated subqueries.

Set TPUAPPS_SQLLOGICTEST to a checkout of https://github.com/gregrahn/sqllogictest.
"""

import hashlib
import os
import re
from pathlib import Path

import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.logic_files import records
from tpuapps import db

CHECKOUT = os.environ.get("TPUAPPS_SQLLOGICTEST")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="TPUAPPS_SQLLOGICTEST names no checkout of sqllogictest")


def table_of(text):
    """The one table that a file fills before its queries."""
    rows = [
        dict(zip(names.split(","), values.split(","), strict=True))
        for names, values in re.findall(r"INSERT INTO t1\((.*)\) VALUES\((.*)\)", text)
    ]
    return pd.DataFrame(rows)[list("abcde")].replace("NULL", None).astype("Int32")


def printed(result, sorting):
    """Every column of these files is printed as an integer, cut towards zero."""
    rows = [
        ["NULL" if pd.isna(value) else str(int(value)) for value in row] for row in result.to_numpy(object)
    ]
    return [value for row in (sorted(rows) if sorting == "rowsort" else rows) for value in row]


def is_right(values, expected):
    digest = hashlib.md5("".join(f"{value}\n" for value in values).encode()).hexdigest()
    return expected in (values, [f"{len(values)} values hashing to {digest}"])


@pytest.mark.parametrize(("name", "count"), [("select1", 1000), ("select2", 1000), ("select3", 3320)])
def test_every_query_is_right(name, count):
    text = Path(CHECKOUT, "test", f"{name}.test").read_text()
    queries = [record for record in records(text) if record.header[0] == "query"]
    assert len(queries) == count
    with ta.config(backend="numpy"):
        table = db.lazy(table_of(text)).persist()
        # In SQLite, / of integers is DuckDB's //.
        wrong = [
            query
            for _, header, query, expected in queries
            if not is_right(printed(db.sql(query.replace("/", "//"), t1=table), header[2]), expected)
        ]
    assert not wrong, f"{len(wrong)} of {count} are wrong, such as {min(wrong, key=len)}"
