"""Comparisons of rows, such as `(a, b) < (1, 2)`, and of a value with the items of a list.

As in DuckDB, rows have a total order, in which null equals null and is above all values.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sqlglot import exp

from tpuapps.db.functions import call, literal
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.scope import check_clauses, unsupported
from tpuapps.db.sql.syntax import parsing

_OPPOSITES = {"eq": "neq", "lt": "gte", "gt": "lte", "nullsafeeq": "nullsafeneq"}
_OPPOSITES |= {two: one for one, two in _OPPOSITES.items()}
Row = Sequence[Expression]


def _is_row(node: exp.Expression | None) -> bool:
    node = node and node.unnest()
    return isinstance(node, exp.Tuple) or (isinstance(node, exp.Anonymous) and node.name.lower() == "row")


def _row(binder: Binder, node: exp.Expression) -> list[Expression]:
    if not _is_row(node):
        return [binder.bind(node)]
    return [value for part in node.unnest().expressions for value in _row(binder, part)]


def _pairs(left: Row, right: Row) -> list[tuple[Expression, Expression]]:
    if len(left) != len(right) or not left:
        raise ValueError(f"cannot compare a row of {len(left)} value(s) with one of {len(right)}.")
    return list(zip(left, right, strict=True))


def _compared(how: str, left: Row, right: Row) -> Expression:
    if how in ("eq", "nullsafeeq"):
        return call("and", *(call("same", *pair) for pair in _pairs(left, right)))
    if how not in ("lt", "gt"):
        return call("not", _compared(_OPPOSITES[how], left, right))
    result: Expression = literal(False)
    for low, high in reversed(_pairs(left, right) if how == "lt" else _pairs(right, left)):
        is_below = enums.in_order(functools.partial(call, "lt"), low, high)
        is_below = call("coalesce", is_below, call("not", call("is_null", low)))
        result = call("case", call("same", low, high), result, is_below)
    return result


def _any(binder: Binder, how: str, row: exp.Expression, query: exp.Expression) -> Expression:
    """Beside a subquery, = and <> treat nulls as they do in single values."""
    values, relation = _row(binder, row), binder.query(query, binder)
    if how == "eq":
        return binder.subqueries.contains(values, relation)
    if how == "neq":
        differs = call("or", *(call("ne", *pair) for pair in _pairs(values, relation.values)))
        return binder.subqueries.some(differs, relation)
    return binder.subqueries.some(_compared(how, values, relation.values), relation)


def _items(binder: Binder, node: exp.Expression) -> list[exp.Expression] | None:
    """Those of `x = ANY (list)` or `x <> ALL (list)`, as IN takes them."""
    other = node.args.get("expression")
    if isinstance(node, exp.EQ) and isinstance(other, exp.Any):
        listed = other.this.unnest()
    elif isinstance(node, exp.NEQ) and isinstance(other, exp.Anonymous) and other.name.lower() == "all":
        listed = next(iter(other.expressions), None)
    else:
        return None
    if isinstance(listed, exp.Placeholder) and parsing.is_list(binder.parameters[listed.name.lower()]):
        return [listed.copy()]
    return listed.copy().expressions if isinstance(listed, exp.Array) else None


def bind(binder: Binder, node: exp.Expression) -> Expression | None:
    if isinstance(node, exp.Tuple):
        raise unsupported(node, "a row value outside a comparison")
    if not isinstance(node, exp.Predicate):
        return None
    other = node.args.get("expression")
    if (items := _items(binder, node)) is not None:
        found = binder.bind(exp.In(this=node.this.copy(), expressions=items)) if items else literal(False)
        return found if isinstance(node, exp.EQ) else call("not", found)
    if not _is_row(node.args.get("this")):
        return None
    if node.key in _OPPOSITES and isinstance(other, exp.Any):
        return _any(binder, node.key, node.this, other.this)
    if node.key in _OPPOSITES and isinstance(other, exp.All):
        return call("not", _any(binder, _OPPOSITES[node.key], node.this, other.this))
    if node.key in _OPPOSITES and _is_row(other):
        return _compared(node.key, _row(binder, node.this), _row(binder, node.expression))
    if isinstance(node, exp.Between):
        check_clauses(node, "this", "low", "high")
        row, low, high = (_row(binder, node.args[key]) for key in ("this", "low", "high"))
        return call("and", _compared("gte", row, low), _compared("lte", row, high))
    if not isinstance(node, exp.In):
        return None
    if query := node.args.get("query"):
        found = _any(binder, "eq", node.this, query)
    elif node.expressions and all(map(_is_row, node.expressions)):
        row = _row(binder, node.this)
        found = call("or", *(_compared("eq", row, _row(binder, item)) for item in node.expressions))
    else:
        return None
    return call("not", found) if node.args.get("negate") else found
