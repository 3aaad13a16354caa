"""`db.sql`: queries in DuckDB's dialect, on DataFrames and files."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from tpuapps.core.optional import require
from tpuapps.db.query import plan
from tpuapps.db.errors import reported_as
from tpuapps.db.query.execution import run
from tpuapps.db.query.expressions import Ref
from tpuapps.db.lazy import LazyFrame
from tpuapps.db.query.results import sql_frame
from tpuapps.db.query.table import column_values
from tpuapps.db.query.values import for_sql, holds_dates
from tpuapps.runtime import explainable
from tpuapps.storage.tables import Source, open_table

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
    `$name`. `strategy` is "auto", "matmul", "blocked", "gather", "sort" or "host".

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> a = pd.DataFrame({"k": [1, 1, 2], "v": [3, 4, 5]})
    >>> b = pd.DataFrame({"k": [1, 2], "g": ["x", "y"]})
    >>> query = "SELECT g, SUM(v) AS total FROM a JOIN b USING (k) WHERE v > ? GROUP BY g ORDER BY g"
    >>> db.sql(query, a=a, b=b, params=[3]).to_dict("list")
    {'g': ['x', 'y'], 'total': [4, 5]}
    """
    require("sqlglot")
    from tpuapps.db.sql import naming, parsing, select, sources

    with reported_as("db.sql"):
        if not isinstance(query, str):
            raise TypeError(f"the query must be text, not {type(query).__name__}.")
        if not isinstance(tables, Mapping | None):
            raise TypeError(f"tables must be a dict from names to tables, not {type(tables).__name__}.")
        statement = parsing.parse(query)
        scans = {
            name: _scanner(name, source, strategy) for name, source in {**(tables or {}), **named}.items()
        }
        context = sources.Context(scans, parsing.bind_parameters(statement, params), select.bind_query, [])
        relation = select.bind_query(statement.tree, context)
        names = naming.without_repeats(str(name) for name, _ in relation.columns)
        return sql_frame(names, run(relation, strategy))


def _scanner(name: str, source: Any, strategy: str) -> Callable[[], plan.Relation]:
    """Gives a new plan for each use of a table. A file is read only if the query names it."""
    is_arrow = hasattr(type(source), "__arrow_c_stream__") and not isinstance(
        source, pd.DataFrame | pd.Series
    )
    if is_arrow or isinstance(source, str | os.PathLike | Source):
        source = open_table(source)
    if not isinstance(source, pd.DataFrame | LazyFrame | Source):
        raise TypeError(
            f"table {name!r} must be a DataFrame or the path of a file, not {type(source).__name__}."
        )

    @functools.cache
    def frame() -> pd.DataFrame:
        if isinstance(source, Source):
            return source.frame() if source.is_small else source.header
        return _with_index_as_columns(source.collect(strategy)) if isinstance(source, LazyFrame) else source

    @functools.cache
    def load(position: int) -> Any:
        return for_sql(column_values(frame(), position))

    def scan() -> plan.Relation:
        refs = [
            Ref(str(label), _may_hold_dates(dtype) and holds_dates(column_values(frame(), position)))
            for position, (label, dtype) in enumerate(frame().dtypes.items())
        ]
        loaders = {ref: functools.partial(load, position) for position, ref in enumerate(refs)}
        node: plan.Node = plan.Scan(name, len(frame()), loaders)
        if isinstance(source, Source) and not source.is_small:
            node = plan.FileScan(name, source, dict(zip(refs, frame().columns, strict=True)))
        return plan.Relation(node, tuple((ref.name, ref) for ref in refs))

    return scan


def _with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """A named index holds data; an unnamed one only numbers the rows."""
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(levels) if levels else table


def _may_hold_dates(dtype: Any) -> bool:
    return isinstance(dtype, pd.ArrowDtype) or dtype == object
