"""DESCRIBE and SUMMARIZE."""

from __future__ import annotations

from dataclasses import replace

from tpuapps.db.columns.types import BIGINT, TEXT, Type, decimal
from tpuapps.db.functions import cast, literal
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.scope import Relation
from tpuapps.db.sql.syntax import dialect
from tpuapps.db.sql.tables import constants

_ORDERED = ("integer", "decimal", "float", "date", "timestamp")
# Each column of SUMMARIZE: its type, its SQL for a column $, and the kinds that have it, if not all.
_SUMMARIES: dict[str, tuple[Type, str, tuple[str, ...]]] = {
    "min": (TEXT, "min($)", ()),
    "max": (TEXT, "max($)", ()),
    "approx_unique": (BIGINT, "count(DISTINCT $)", ()),
    "avg": (TEXT, "avg($)", _ORDERED),
    "std": (TEXT, "stddev($)", _ORDERED[:3]),
    **{f"q{percent}": (TEXT, f"quantile_cont($, {percent / 100})", _ORDERED) for percent in (25, 50, 75)},
    "count": (BIGINT, "count(*)", ()),
    "null_percentage": (decimal(9, 2), "100 * (1 - count($) / nullif(count(*), 0))", ()),
}


def _type_name(type_: Type) -> str:
    if type_.enum is not None:
        return "ENUM('" + "', '".join(name.replace("'", "''") for name in type_.enum.categories) + "')"
    if type_.kind == "timestamp" and not type_.zone and type_.unit != "us":
        return f"TIMESTAMP_{type_.unit.upper()}"
    return '"NULL"' if type_.kind == "null" else str(type_)


def described(relation: Relation) -> Relation:
    count = len(relation.names)
    columns = {
        "column_name": relation.names,
        "column_type": [_type_name(value.type) for value in relation.values],
        "null": ["YES"] * count,
        **dict.fromkeys(["key", "default", "extra"], [None] * count),
    }
    return constants.table("the columns", list(columns), [(TEXT, cells) for cells in columns.values()])


def summarized(relation: Relation, context: Context) -> Relation:
    """Where DuckDB estimates the number of distinct values and the quartiles, these are exact."""
    types = [value.type for value in relation.values]

    def text(name: str, place: int) -> str:
        (_, template, kinds), kind = _SUMMARIES[name], types[place].kind
        is_given = kind in kinds if kinds else kind != "other" or name in ("count", "null_percentage")
        return template.replace("$", f"c{place}") if is_given else "NULL"

    items = [text(name, place) for name in _SUMMARIES for place in range(len(types))]
    source = replace(relation, names=[f"c{place}" for place in range(len(types))])
    (query,) = dialect.parse(f"SELECT {', '.join(items)} FROM summarized")
    totals = context.bind_query(query, context.with_table("summarized", lambda: source))
    columns = [list(map(literal, relation.names)), [literal(_type_name(type_)) for type_ in types]]
    for place, (name, (result, _, _)) in enumerate(_SUMMARIES.items()):
        cells = totals.values[place * len(types) : (place + 1) * len(types)]
        cells = list(map(cast, cells, types)) if name.startswith("q") else cells
        columns.append([cast(enums.as_text(cell), result) for cell in cells])  # type: ignore[misc]
    return constants.spread(totals.node, ["column_name", "column_type", *_SUMMARIES], columns)
