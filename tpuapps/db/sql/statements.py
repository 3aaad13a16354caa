"""From the text of a query and its tables to the columns of its result."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from tpuapps.db.columns import frames
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import Arrays, File, Source, Table
from tpuapps.db.columns.types import INTERVAL, MONTHS, Type
from tpuapps.db.functions import cast
from tpuapps.db.lazy import LazyFrame
from tpuapps.db.logical.rules.decorrelation import decorrelate
from tpuapps.db.physical import execution
from tpuapps.db.physical.recordings import Recordings
from tpuapps.db.sql import queries
from tpuapps.db.sql.context import Context, Progress
from tpuapps.db.sql.scope import Relation
from tpuapps.db.sql.syntax import parsing
from tpuapps.db.sql.tables import constants
from tpuapps.runtime import settings
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.programs import BoundedCache
from tpuapps.storage import tables as storage


class _Plan(NamedTuple):
    types: dict[str, Type]
    simplified: execution.Simplified
    is_reusable: bool


class _Kept(NamedTuple):
    """A plan that has `stand_ins` for its DataFrames. If it has none, it is `prepared` too."""

    types: dict[str, Type]
    simplified: execution.Simplified
    stand_ins: dict[str, Source]
    prepared: execution.Prepared | None


# Each entry is a list of a plan and its watchers. The plan holds the memory of its persisted tables and of
# its frames' categories, so a watcher empties the list when such a table is gone.
_plans = BoundedCache(64)
_MOST_UNWATCHED_CATEGORIES = 1024


def run(
    query: str, tables: Mapping[str, Any], params: Any, strategy: str
) -> tuple[dict[str, Type], list[Chunk]]:
    if not isinstance(query, str):
        raise TypeError(f"the query must be text, not {type(query).__name__}.")
    statement = parsing.parse(query)
    parameters = parsing.bind_parameters(statement, params)
    openers = {name: _opener(name, table, strategy) for name, table in tables.items()}
    named = {name: table for name, table in tables.items() if name.lower() in statement.table_uses}
    own = {name: openers[name]() for name, table in named.items() if isinstance(table, pd.DataFrame)}
    stored = {name: table for name, table in named.items() if name not in own}
    is_kept = not statement.reads_clock and all(
        isinstance(table, LazyFrame) and _is_persisted(openers[name]()) for name, table in stored.items()
    )
    if not named or not is_kept or current_explanation() or settings().cluster is not None:
        found = _planned(statement, openers, parameters, strategy)
        return found.types, found.simplified.prepared().run()

    values = tuple((name, _constants(value)) for name, value in parameters.items())
    read = tuple(
        (name, _schema(own[name]) if name in own else weakref.ref(openers[name]())) for name in named
    )
    key = query, values, strategy, settings(), read
    if (kept := next(iter(_plans.get(key) or ()), None)) is None:
        found = _planned(statement, openers, parameters, strategy)
        if not found.is_reusable:
            return found.types, found.simplified.prepared().run()
        stand_ins: dict[str, Source] = {name: Arrays(name, 0, source.types) for name, source in own.items()}
        simplified = replace(found.simplified, recordings=Recordings()).over(
            {own[x]: stand_ins[x] for x in own}
        )
        kept = _Kept(found.types, simplified, stand_ins, None if own else simplified.prepared())
        entry: list[Any] = [kept]
        watched = [*stored, *(name for name, source in own.items() if _has_many_categories(source))]
        entry += [weakref.ref(named[name], lambda _: entry.clear()) for name in watched]
        _plans.add(key, entry)
    prepared = kept.prepared or kept.simplified.over({kept.stand_ins[x]: own[x] for x in own}).prepared()
    return kept.types, prepared.run()


def _schema(source: Source) -> Hashable:
    """All that binding reads of a table. The key must not hold categories, which the plan keeps alive."""
    return tuple(
        (name, type_ if type_.enum is None else id(type_.enum)) for name, type_ in source.types.items()
    )


def _has_many_categories(source: Source) -> bool:
    enums = (type_.enum for type_ in source.types.values() if type_.enum is not None)
    return any(len(enum.categories) > _MOST_UNWATCHED_CATEGORIES for enum in enums)


def _is_persisted(source: Source) -> bool:
    return isinstance(source, Table) and source.is_persisted


def _constants(value: Any) -> Hashable:
    """Unlike Python's values, these tell 1 from 1.0 and True."""
    return tuple(map(parsing.constant, value)) if parsing.is_list(value) else parsing.constant(value)


def _planned(
    statement: parsing.Statement,
    openers: Mapping[str, Callable[[], Source]],
    parameters: Mapping[str, Any],
    strategy: str,
) -> _Plan:
    scans = {name: functools.partial(_scan, opener) for name, opener in openers.items()}
    context = Context(statement, scans, parameters, queries.bind_query, Progress(strategy, scans))
    relation = queries.bind_query(statement.tree, context)
    # pandas has no months, so one is 30 days there, as in DuckDB's frames.
    values = [cast(value, INTERVAL) if value.type == MONTHS else value for value in relation.values]
    simplified = execution.Simplified.of(decorrelate(relation.node), values, strategy)
    types = dict(zip(frames.distinct_names(relation.names), (value.type for value in values), strict=True))
    return _Plan(types, simplified, context.progress.is_reusable)


def _opener(name: str, table: Any, strategy: str) -> Callable[[], Source]:
    """A file is opened only if the query names it."""
    if isinstance(table, LazyFrame):
        opener: Callable[[], Source] = functools.partial(table._source, strategy)
    elif isinstance(table, pd.DataFrame):
        opener = functools.partial(frames.source_of, table, name)
    elif isinstance(table, str | os.PathLike | storage.Source) or (
        hasattr(type(table), "__arrow_c_stream__") and not isinstance(table, pd.Series)
    ):
        opener = functools.partial(_file, table, name)
    else:
        raise TypeError(
            f"table {name!r} must be a DataFrame or the path of a file, not {type(table).__name__}."
        )
    return functools.cache(opener)


def _file(table: Any, name: str) -> Source:
    return File.of(name, storage.open_table(table))


def _scan(opener: Callable[[], Source]) -> Relation:
    return constants.scan(opener())
