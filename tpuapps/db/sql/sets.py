"""VALUES, UNION, INTERSECT and EXCEPT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT, TEXT
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.functions.binding import is_text, unified
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, column_for, refs_of
from tpuapps.db.logical.measures import Measure, WindowFunction
from tpuapps.db.sql import endings
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.scope import Outputs, Relation, one_row, unsupported
from tpuapps.db.sql.tables import constants


def _columns(parts: Sequence[Relation], *, is_values: bool) -> dict[Ref, tuple[Expression, ...]]:
    widths = {len(part.values) for part in parts}
    if len(widths) > 1:
        raise ValueError(
            f"the parts of a UNION or VALUES must be equally wide, not {sorted(widths)} columns."
        )
    columns = {}
    for name, *cells in zip(parts[0].names, *(part.values for part in parts), strict=True):
        # Unlike an expression, a column with text in one part is text in all.
        has_text = any(cell.type == TEXT and not (is_values and is_text(cell)) for cell in cells)
        same = [cast(cell, TEXT) for cell in cells] if has_text else unified(cells)
        columns[Ref(name, enums.shared_type(same) if same[0].type == TEXT else same[0].type)] = tuple(same)
    return columns


def _stacked(parts: Sequence[Relation], *, is_values: bool = False) -> Relation:
    columns = _columns(parts, is_values=is_values)
    if is_values and None not in (cells := list(map(constants.as_cells, columns.values()))):
        return constants.table("VALUES", parts[0].names, list(filter(None, cells)))
    return Relation(plan.Stack(tuple(part.node for part in parts), columns), parts[0].names, list(columns))


def values(rows: Sequence[exp.Expression], context: Context) -> Relation:
    binder, parts = context.binder([]), []
    for row in rows:
        cells = list(map(binder.bind, row.expressions if isinstance(row, exp.Tuple) else [row]))
        names = [f"col{place}" for place in range(len(cells))]
        parts.append(Relation(binder.subqueries.attached(one_row(), refs_of(cells)), names, cells))
    return _stacked(parts, is_values=True)


def distinct(relation: Relation) -> Relation:
    refs = {value: column_for(value) for value in relation.values}
    node = plan.Aggregate(relation.node, {ref: value for value, ref in refs.items()}, {})
    return Relation(node, relation.names, [refs[value] for value in relation.values])


def set_operation(node: exp.Expression, context: Context) -> Relation:
    parts = tuple(context.bind_query(side, context) for side in (node.this, node.expression))
    if node.args.get("by_name"):
        if not isinstance(node, exp.Union):
            raise unsupported(node, f"{node.key.upper()} BY NAME")
        parts = _aligned(parts)
    if isinstance(node, exp.Union):
        return distinct(_stacked(parts)) if node.args.get("distinct") else _stacked(parts)
    # Mark each row with its side, and keep the distinct rows by the sides that they occur on.
    both = _stacked(
        [
            Relation(one.node, [*one.names, "side"], [*one.values, literal(side)])
            for side, one in enumerate(parts)
        ]
    )
    (*columns, side), rows = both.values, both.node
    keys = {column_for(value): value for value in columns}
    shown = list(keys)
    if not node.args.get("distinct"):
        # Numbers make the copies of a row distinct.
        copy = Ref("copy", BIGINT)
        rows = plan.Window(rows, {copy: WindowFunction("row_number")}, tuple(both.values), ())
        keys[replace(copy)] = copy
    lowest, highest = Ref("first side", side.type), Ref("last side", side.type)
    grouped = plan.Aggregate(rows, keys, {lowest: Measure("min", side), highest: Measure("max", side)})
    keep = call("lt", lowest, highest) if isinstance(node, exp.Intersect) else call("eq", highest, literal(0))
    return Relation(plan.Filter(grouped, (keep,)), parts[0].names, shown)


def _aligned(parts: Sequence[Relation]) -> tuple[Relation, ...]:
    """With the columns of all, by name. One that a part lacks is null there."""
    names: dict[str, str] = {}
    columns: list[dict[str, Expression]] = []
    for part in parts:
        columns.append({})
        for name, value in zip(part.names, part.values, strict=True):
            if name.lower() in columns[-1]:
                raise ValueError(f"UNION BY NAME needs distinct names, but one side has {name!r} twice.")
            names.setdefault(name.lower(), name)
            columns[-1][name.lower()] = value
    return tuple(
        Relation(part.node, list(names.values()), [own.get(name, literal(None)) for name in names])
        for part, own in zip(parts, columns, strict=True)
    )


def _select_lists(node: exp.Expression) -> Iterator[list[exp.Expression]]:
    if isinstance(node, exp.Subquery):
        yield from _select_lists(node.this)
    elif isinstance(node, exp.SetOperation) and not node.args.get("by_name"):
        yield from _select_lists(node.this)
        yield from _select_lists(node.expression)
    elif isinstance(node, exp.Select):
        yield node.expressions


def selected(node: exp.Expression, key: exp.Expression, outputs: Outputs) -> Expression | None:
    """The ORDER BY of a set operation may name a column as any of its SELECTs does."""
    if found := endings.by_name(key, outputs):
        return found
    name = key.name.lower() if isinstance(key, exp.Column) and not key.table else None
    for items in _select_lists(node):
        if len(items) == len(outputs) and not any(item.is_star or item.find(exp.Columns) for item in items):
            for item, (_, value) in zip(items, outputs, strict=True):
                if item.unalias() == key or item.alias_or_name.lower() == name:
                    return value
    return None
