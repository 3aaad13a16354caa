"""From the text of a query and its tables to the columns of its result."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from tpuapps.db.columns import frames
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import File, Source
from tpuapps.db.lazy import LazyFrame
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.logical.rules.decorrelation import decorrelate
from tpuapps.db.physical import execution
from tpuapps.db.sql import naming, parsing, select, sources
from tpuapps.db.sql.scope import Relation
from tpuapps.storage import tables as storage


def run(query: str, tables: Mapping[str, Any], params: Any, strategy: str) -> tuple[list[str], list[Chunk]]:
    if not isinstance(query, str):
        raise TypeError(f"the query must be text, not {type(query).__name__}.")
    statement = parsing.parse(query)
    parameters = parsing.bind_parameters(statement, params)
    scans = {name: _scanner(name, table, strategy) for name, table in tables.items()}
    relation = select.bind_query(
        statement.tree, sources.Context(statement, scans, parameters, select.bind_query, [])
    )
    prepared = execution.prepare(decorrelate(relation.node), relation.values, strategy)
    return naming.without_repeats(relation.names), prepared.run()


def _scanner(name: str, table: Any, strategy: str) -> Callable[[], Relation]:
    """Gives a new plan for each use of a table. A file is read only if the query names it."""
    is_arrow = hasattr(type(table), "__arrow_c_stream__") and not isinstance(table, pd.Series)
    if not (is_arrow or isinstance(table, pd.DataFrame | LazyFrame | str | os.PathLike | storage.Source)):
        raise TypeError(
            f"table {name!r} must be a DataFrame or the path of a file, not {type(table).__name__}."
        )

    @functools.cache
    def source() -> Source:
        if isinstance(table, pd.DataFrame):
            return frames.source_of(table, name)
        if isinstance(table, LazyFrame):
            return table._source(strategy)
        return File.of(name, storage.open_table(table))

    def scan() -> Relation:
        columns = {Ref(label, type_): label for label, type_ in source().types.items()}
        return Relation(plan.Scan(source(), columns), list(columns.values()), list(columns))

    return scan
