"""Bind the FROM clause: tables, subqueries, VALUES and joins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.query import plan
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.query.expressions import Expression, Ref, call
from tpuapps.db.query.plan import Node, Relation
from tpuapps.db.sql.naming import without_repeats
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import Entry, check_clauses, column_for, find, unknown, unsupported, visible
from tpuapps.db.sql.summaries import refuse_summaries

MAX_TABLES = 1000
_KINDS = {"": "inner", "INNER": "inner", "CROSS": "inner", "OUTER": "outer", "FULL": "outer"}


@dataclass(frozen=True)
class Context:
    """What a query can name. Each entry of `tables` makes a new plan whenever it is called."""

    tables: Mapping[str, Callable[[], Relation]]
    parameters: Mapping[str, Any]
    bind_query: Callable[[exp.Expression, Context], Relation]
    tables_read: list[str]
    outer: tuple[Entry, ...] = ()

    def binder(self, scope: list[Entry], aliases: Callable[[str], Expression | None] | None = None) -> Binder:
        """A binder of row-wise expressions. Columns come first, then the `aliases` of the select list."""

        def column(node: exp.Column) -> Expression:
            check_clauses(node, "this", "table")
            entry = find(scope, node.name, node.table)
            if entry is not None:
                return entry.expression
            if aliases and not node.table and (aliased := aliases(node.name)):
                return aliased
            if find(self.outer, node.name, node.table):
                raise UnsupportedQueryError(
                    f"a correlated subquery is not supported: {node.sql()} belongs to the outer query. "
                    "Use a join."
                )
            if node.table and not visible(scope, node.table):
                raise unknown("table", node.table, (entry.table for entry in scope if entry.table))
            error = unknown("column", node.name, (entry.name for entry in visible(scope, node.table)))
            is_quoted = node.this.args.get("quoted") and not node.table
            raise KeyError(f"{error.args[0]} Text goes in single quotes.") if is_quoted else error

        def subquery(node: exp.Expression) -> Relation:
            return self.bind_query(node, replace(self, outer=tuple(scope) or self.outer))

        return Binder(column, self.parameters, subquery, refuse_summaries)


def one_row() -> Node:
    return plan.Scan("one row", 1, {})


def bind_from(source: exp.Expression, joins: list[exp.Join], context: Context) -> tuple[Node, list[Entry]]:
    # A comma binds less tightly than JOIN: `a, b RIGHT JOIN c` is `a, (b RIGHT JOIN c)`.
    groups = [_bind_source(source, context)]
    for join in joins:
        right = _bind_source(join.this, context)
        if not any(value for key, value in join.args.items() if key != "this"):
            groups.append(right)
        elif join.side in ("RIGHT", "FULL") or join.args.get("using") or join.method:
            groups[-1] = _bind_join(groups[-1], right, join, context)
        else:
            groups = [_bind_join(_cross(groups), right, join, context)]
    return _cross(groups)


def _cross(groups: list[tuple[Node, list[Entry]]]) -> tuple[Node, list[Entry]]:
    node, scope = groups[0]
    for right, entries in groups[1:]:
        node, scope = plan.Join(node, right, "inner"), scope + entries
    return node, scope


def renamed(relation: Relation, alias: exp.TableAlias | None) -> Relation:
    """Apply the column names of `AS name(a, b)`."""
    given = [column.name for column in alias.columns] if alias else []
    if len(given) > len(relation.columns):
        raise ValueError(f"{len(given)} column names are given for {len(relation.columns)} columns.")
    names = given + [str(name) for name, _ in relation.columns[len(given) :]]
    return replace(relation, columns=tuple(zip(names, relation.expressions, strict=True)))


def _bind_source(node: exp.Expression, context: Context) -> tuple[Node, list[Entry]]:
    if node.args.get("joins"):
        inner = node.copy()
        joins = inner.args.pop("joins")
        return bind_from(inner, joins, context)
    if isinstance(node, exp.Subquery) and isinstance(node.this, exp.Table) and not node.alias:
        return _bind_source(node.this, context)
    context.tables_read.append(node.name)
    if len(context.tables_read) > MAX_TABLES:
        raise ValueError(f"the query reads more than {MAX_TABLES} tables, counting each use of a WITH name.")
    if isinstance(node, exp.Table):
        if not isinstance(node.this, exp.Identifier):
            raise unsupported(node, "a table function")
        check_clauses(node, "this", "alias")
        matches = [name for name in context.tables if name.lower() == node.name.lower()]
        if not matches:
            raise unknown("table", node.name, context.tables)
        relation = context.tables[node.name if node.name in matches else matches[0]]()
    elif isinstance(node, exp.Subquery | exp.Values):
        relation = context.bind_query(node, context)
    else:
        raise unsupported(node)
    relation = renamed(relation, node.args.get("alias"))
    names = [str(name) for name, _ in relation.columns]
    if not isinstance(node, exp.Table) or len(set(names)) < len(names):
        names = without_repeats(names)
    table = node.alias or (
        node.name if isinstance(node, exp.Table) else f"subquery_{len(context.tables_read)}"
    )
    return relation.plan, [Entry(table, *pair) for pair in zip(names, relation.expressions, strict=True)]


def _computed(node: Node, scope: list[Entry]) -> tuple[Node, list[Entry]]:
    """Compute a side's expressions below an outer join, which must be able to make them null."""
    refs = {
        entry.expression: column_for(entry.expression)
        for entry in scope
        if not isinstance(entry.expression, Ref)
    }
    if not refs:
        return node, scope
    entries = [replace(entry, expression=refs.get(entry.expression, entry.expression)) for entry in scope]  # type: ignore[arg-type]
    return plan.Compute(node, {ref: expression for expression, ref in refs.items()}), entries


def _bind_join(
    left: tuple[Node, list[Entry]], right: tuple[Node, list[Entry]], join: exp.Join, context: Context
) -> tuple[Node, list[Entry]]:
    check_clauses(join, "this", "on", "using", "side", "kind", "method")
    if join.method not in ("", "NATURAL"):
        raise unsupported(join, f"{join.method} JOIN")
    word = join.side or join.kind
    kind = join.kind.lower() if join.kind in ("SEMI", "ANTI") else _KINDS.get(word, word.lower())
    if kind not in ("inner", "left", "right", "outer", "semi", "anti") or (kind, word) in _RIGHT_FILTERS:
        raise unsupported(join, "this kind of JOIN")
    left_node, left_scope = _computed(*left) if kind in ("right", "outer") else left
    right_node, right_scope = _computed(*right) if kind in ("left", "outer") else right

    shared = [name.name for name in join.args.get("using") or []]
    if join.method == "NATURAL":
        shared = [entry.name for entry in visible(left_scope) if find(right_scope, entry.name)]
    if not (shared or join.args.get("on") or join.kind == "CROSS"):
        raise ValueError(
            f"{join.sql(dialect='duckdb')} has no condition. Add ON or USING, or use CROSS JOIN."
        )
    conditions: list[Expression] = []
    for name in shared:
        one, other = _using(left_scope, name), _using(right_scope, name)
        conditions.append(call("eq", one.expression, other.expression))
        either = {"right": other.expression, "outer": call("coalesce", one.expression, other.expression)}
        position = left_scope.index(one)
        merged = [Entry(None, one.name, either.get(kind, one.expression)), replace(one, hidden=True)]
        left_scope = left_scope[:position] + merged + left_scope[position + 1 :]
        right_scope = [replace(entry, hidden=True) if entry is other else entry for entry in right_scope]
    if join.args.get("on"):
        conditions.append(context.binder(left_scope + right_scope).bind(join.args["on"]))
    node = plan.Join(left_node, right_node, kind, conditions=tuple(conditions))
    return node, left_scope if kind in ("semi", "anti") else left_scope + right_scope


_RIGHT_FILTERS = {("semi", "RIGHT"), ("anti", "RIGHT")}


def _using(scope: list[Entry], name: str) -> Entry:
    entry = find(scope, name)
    if entry is None:
        raise unknown("column", name, (entry.name for entry in visible(scope)))
    return entry
