"""ORDER BY, LIMIT and OFFSET, which end a query of any kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sqlglot import exp

from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.sql import stars
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.expressions.summaries import sort_key
from tpuapps.db.sql.scope import Entry, Outputs, check_clauses
from tpuapps.db.sql.tables import samples

CLAUSES = ("order", "limit", "offset")


def named(outputs: Outputs, name: str) -> Expression | None:
    return next((expression for alias, expression in outputs if alias.lower() == name.lower()), None)


def by_position(node: exp.Expression, outputs: Outputs) -> Expression | None:
    number = node.this if isinstance(node, exp.PositionalColumn) else node
    if not (isinstance(number, exp.Literal) and number.is_int):
        return None
    if not 1 <= int(number.this) <= len(outputs):
        raise ValueError(f"there is no column number {number.this}: the query selects {len(outputs)}.")
    return outputs[int(number.this) - 1][1]


def by_name(node: exp.Expression, outputs: Outputs) -> Expression | None:
    return named(outputs, node.name) if isinstance(node, exp.Column) and not node.table else None


def sort_keys(
    node: exp.Expression,
    selected: Callable[[exp.Expression], Expression | None],
    outputs: Outputs,
    scope: Sequence[Entry],
    binder: Binder,
) -> tuple[SortKey, ...]:
    """`selected` finds the output that a key names, if it does."""
    keys: list[SortKey] = []
    if order := node.args.get("order"):
        check_clauses(order, "expressions")
        for item in order.expressions:
            if isinstance(item.this, exp.Star) or (item.this.key == "var" and item.name.upper() == "ALL"):
                check_clauses(item.this, "this")
                values = [value for _, value in outputs]
            else:
                values = [
                    by_position(one, outputs) or selected(one) or binder.bind(one)
                    for one in stars.expanded(item.this, scope, binder)
                ]
            keys.extend(sort_key(item, value) for value in values)
    return tuple(keys)


def limited(child: plan.Node, node: exp.Expression, context: Context) -> plan.Node:
    numbers, is_percent = {}, False
    for key in ("limit", "offset"):
        if given := node.args.get(key):
            if options := given.args.get("limit_options"):
                check_clauses(options, "rows", "percent")
                is_percent = bool(options.args.get("percent"))
            check_clauses(given, "expression", "count", "direction", "limit_options")
            amount = given.expression or given.args.get("count") or exp.Literal.number(1)
            if amount.key in ("var", "column") and amount.sql().upper() == "ALL":
                continue
            if key == "limit" and is_percent:
                numbers[key] = samples.share(amount, context)
            elif (rows := samples.row_count(amount, key.upper(), context)) is not None:
                numbers[key] = rows
    start = int(numbers.get("offset", 0))
    if is_percent:
        return samples.first_share(child, numbers["limit"], start)
    stop = start + int(numbers["limit"]) if "limit" in numbers else None
    return plan.Limit(child, start, stop) if numbers else child
