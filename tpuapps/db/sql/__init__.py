"""`db.sql`: queries in DuckDB's dialect, on DataFrames and files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tpuapps.core.optional import require
from tpuapps.db.errors import reported_as
from tpuapps.runtime import explainable

__all__ = ["sql"]


@explainable
def sql(
    query: str,
    tables: Mapping[str, Any] | None = None,
    /,
    *,
    params: Any = None,
    strategy: str = "auto",
    **named: Any,
) -> pd.DataFrame:
    """Run a SELECT query. Tables are DataFrames, lazy frames, or paths of CSV and Parquet files.

    Name the tables by keyword, or in the dict `tables`. `params` is a list for `?` and `$1`, or a dict for
    `$name`. `strategy` is "auto", "matmul", "blocked", "fused", "gather", "sort" or "host".

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> a = pd.DataFrame({"k": [1, 1, 2], "v": [3, 4, 5]})
    >>> b = pd.DataFrame({"k": [1, 2], "g": ["x", "y"]})
    >>> query = "SELECT g, SUM(v) AS total FROM a JOIN b USING (k) WHERE v > ? GROUP BY g ORDER BY g"
    >>> db.sql(query, a=a, b=b, params=[3]).to_dict("list")
    {'g': ['x', 'y'], 'total': [4, 5]}
    """
    if not isinstance(tables, Mapping | None):
        raise TypeError(f"db.sql: tables must be a dict from names to tables, not {type(tables).__name__}.")
    return result_of(query, {**(tables or {}), **named}, params, strategy)


def result_of(
    query: str, tables: Mapping[str, Any], params: Any, strategy: str, *, is_exact: bool = False
) -> pd.DataFrame:
    """`db.sql`, with the option of `results.frame`."""
    require("sqlglot")
    from tpuapps.db.sql import results, statements

    with reported_as("db.sql"):
        return results.frame(*statements.run(query, tables, params, strategy), is_exact=is_exact)
