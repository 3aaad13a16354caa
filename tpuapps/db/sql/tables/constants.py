"""Tables whose cells are known when a query is bound."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tpuapps.db.columns import chunks
from tpuapps.db.columns.integers import bits_for
from tpuapps.db.columns.sources import Batch, Batches, Source
from tpuapps.db.columns.types import BIGINT, Type
from tpuapps.db.functions import call, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Literal, Ref
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.scope import Relation

Cells = tuple[Type, Sequence[object]]  # a column's type, and its values as a `Literal` holds them


def scan(source: Source, names: Sequence[str] | None = None) -> Relation:
    names = list(source.types) if names is None else names
    columns = {Ref(name, source.types[own]): own for name, own in zip(names, source.types, strict=True)}
    return Relation(plan.Scan(source, columns), names, list(columns))


def rows_source(title: str, types: Sequence[Type], parts: Sequence[Sequence[chunks.Chunk]]) -> Batches:
    """Each part has a chunk for each column. The columns are named by their places."""
    names = list(map(str, range(len(types))))
    batches = [Batch(len(part[0]), dict(zip(names, part, strict=True))) for part in parts]
    return Batches(title, dict(zip(names, types, strict=True)), batches)


def _chunk(type_: Type, values: Sequence[object]) -> chunks.Chunk:
    if type_.is_coded or type_.kind == "float":
        return chunks.from_arrow(pa.array(values, type_.to_arrow()), type_)
    word = np.array([value or 0 for value in values], bool if type_.kind == "boolean" else np.int64)
    return chunks.Chunk(type_, (word,), np.array([value is not None for value in values], bool))


def table(title: str, names: Sequence[str], columns: Sequence[Cells]) -> Relation:
    part = [_chunk(*column) for column in columns]
    return scan(rows_source(title, [type_ for type_, _ in columns], [part]), names)


def as_cells(column: Sequence[Expression]) -> Cells | None:
    """Of expressions that have one type, if a table can hold them."""
    values = [one.value for one in column if isinstance(one, Literal)]
    is_wide = any(isinstance(value, int) and bits_for(value, value) > 64 for value in values)
    return None if is_wide or len(values) < len(column) else (column[0].type, values)


def spread(node: plan.Node, names: Sequence[str], columns: Sequence[Sequence[Expression]]) -> Relation:
    """Each row becomes as many as the columns have cells, which have one type in each column."""
    cells = {place: known for place, column in enumerate(columns) if (known := as_cells(column))}
    titles = ["place", *(names[place] for place in cells)]
    places = table("the places", titles, [(BIGINT, range(len(columns[0]))), *cells.values()])
    number, stored = places.values[0], dict(zip(cells, places.values[1:], strict=True))

    def picked(column: Sequence[Expression]) -> Expression:
        branches = [(call("eq", number, literal(place)), one) for place, one in enumerate(column[:-1])]
        parts = [part for branch in branches for part in branch]
        return enums.checked(call("case", *parts, column[-1])) if parts else column[-1]

    values = [stored.get(place) or picked(column) for place, column in enumerate(columns)]
    return Relation(plan.Join(node, places.node, "inner", is_ordered=True), names, values)
