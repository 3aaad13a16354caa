"""Bind the FROM clause: tables, subqueries, VALUES and joins."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.columns.frames import distinct_names
from tpuapps.db.functions import call
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Literal, column_for, refs_of, substitute
from tpuapps.db.logical.plan import Node
from tpuapps.db.logical.rules.decorrelation import free_refs, used_twice
from tpuapps.db.sql import enums
from tpuapps.db.sql.parsing import Statement
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import Entry, Relation, check_clauses, find, unknown, unsupported, visible
from tpuapps.db.sql.subqueries import Subqueries
from tpuapps.db.sql.summaries import aggregate_name, refuse_summaries

MAX_TABLES = 1000
_KINDS = {"": "inner", "INNER": "inner", "CROSS": "inner", "OUTER": "outer", "FULL": "outer"}
Side = tuple[Node, list[Entry]]


@dataclass(frozen=True)
class Context:
    """What a query can name. Each entry of `tables` makes a new plan whenever it is called."""

    statement: Statement
    tables: Mapping[str, Callable[[], Relation]]
    parameters: Mapping[str, Any]
    bind_query: Callable[[exp.Expression, Context], Relation]
    tables_read: list[str]
    outer: Binder | None = None

    def binder(self, scope: list[Entry], aliases: Callable[[str], Expression | None] | None = None) -> Binder:
        """A binder of row-wise expressions.

        Columns come first, then the `aliases` of the select list, then the names of enclosing queries.
        """

        def column(node: exp.Column) -> Expression:
            check_clauses(node, "this", "table")
            entry = find(scope, node.name, node.table)
            if entry is not None:
                return entry.expression
            if aliases and not node.table and (aliased := aliases(node.name)):
                return aliased
            if self.outer:
                with contextlib.suppress(KeyError):
                    return self.outer.column(node)
            if node.table and not visible(scope, node.table):
                raise unknown("table", node.table, (entry.table for entry in scope if entry.table))
            error = unknown("column", node.name, (entry.name for entry in visible(scope, node.table)))
            is_quoted = node.this.args.get("quoted") and not node.table
            raise KeyError(f"{error.args[0]} Text goes in single quotes.") if is_quoted else error

        def query(node: exp.Expression, binder: Binder) -> Relation:
            return self.bind_query(node, replace(self, outer=binder))

        def special(binder: Binder, node: exp.Expression) -> Expression | None:
            return self.outer_aggregate(scope, node) or refuse_summaries(binder, node)  # type: ignore[func-returns-value]

        return Binder(column, self.parameters, query, Subqueries(), special)

    def outer_aggregate(self, scope: list[Entry], node: exp.Expression) -> Expression | None:
        """An aggregate that reads only the columns of an enclosing query belongs to that query."""
        if self.outer is None or not aggregate_name(node) or node.find(exp.Select):
            return None
        columns = list(node.find_all(exp.Column))
        if not columns or any(find(scope, column.name, column.table) for column in columns):
            return None
        for column in columns:
            self.binder(scope).column(column)
        return self.outer.bind(node)

    def beside(self, scope: list[Entry]) -> Context:
        """For a table in FROM, which may read the ones before it, with or without LATERAL."""
        return replace(self, outer=self.binder(scope))


def bind_from(source: exp.Expression, joins: list[exp.Join], context: Context) -> Side:
    # A comma binds less tightly than JOIN: `a, b RIGHT JOIN c` is `a, (b RIGHT JOIN c)`.
    groups = [_bind_source(source, context)]
    for join in joins:
        right = _bind_source(join.this, context.beside([entry for _, scope in groups for entry in scope]))
        if not any(value for key, value in join.args.items() if key != "this"):
            groups.append(right)
        elif join.side in ("RIGHT", "FULL") or join.args.get("using") or join.method:
            groups[-1] = _bind_join(groups[-1], right, join, context)
        else:
            groups = [_bind_join(_cross(groups), right, join, context)]
    return _cross(groups)


def _cross(groups: list[Side]) -> Side:
    node, scope = groups[0]
    for right, entries in groups[1:]:
        node, scope = plan.Join(node, right, "inner"), scope + entries
    return node, scope


def renamed(relation: Relation, alias: exp.TableAlias | None) -> Relation:
    """Apply the column names of `AS name(a, b)`."""
    given = [column.name for column in alias.columns] if alias else []
    if len(given) > len(relation.names):
        raise ValueError(f"{len(given)} column names are given for {len(relation.names)} columns.")
    return replace(relation, names=[*given, *relation.names[len(given) :]])


def _bind_source(node: exp.Expression, context: Context) -> Side:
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
    elif isinstance(node, exp.Lateral) and isinstance(node.this, exp.Subquery):
        check_clauses(node, "this", "alias")
        relation = context.bind_query(node.this, context)
    else:
        raise unsupported(node)
    relation = renamed(relation, node.args.get("alias"))
    names = list(relation.names)
    if not isinstance(node, exp.Table) or len(set(names)) < len(names):
        names = distinct_names(names)
    table = node.alias or (
        node.name if isinstance(node, exp.Table) else f"subquery_{len(context.tables_read)}"
    )
    return relation.node, [Entry(table, *pair) for pair in zip(names, relation.values, strict=True)]


def _computed(node: Node, scope: list[Entry]) -> Side:
    relation = Relation(node, (), [entry.expression for entry in scope]).computed()
    return relation.node, [
        replace(entry, expression=new) for entry, new in zip(scope, relation.values, strict=True)
    ]


def _bind_join(left: Side, right: Side, join: exp.Join, context: Context) -> Side:
    check_clauses(join, "this", "on", "using", "side", "kind", "method")
    if join.method not in ("", "NATURAL"):
        raise unsupported(join, f"{join.method} JOIN")
    word = join.side or join.kind
    kind = join.kind.lower() if join.kind in ("SEMI", "ANTI") else _KINDS.get(word, word.lower())
    if kind not in ("inner", "left", "right", "outer", "semi", "anti") or (kind, word) in _RIGHT_FILTERS:
        raise unsupported(join, "this kind of JOIN")
    left_node, left_scope = _computed(*left) if kind in ("right", "outer") else left
    right_node, right_scope = _computed(*right) if kind in ("left", "outer") else right
    read = free_refs(right_node) | refs_of(entry.expression for entry in right_scope)
    if kind in ("right", "outer") and read & plan.outputs(left_node):
        raise ValueError("the table after RIGHT JOIN or FULL JOIN cannot read the tables before it.")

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
        key = other.expression if kind == "right" else one.expression
        key = enums.checked(call("coalesce", key, other.expression)) if kind == "outer" else key
        position = left_scope.index(one)
        merged = [Entry(None, one.name, key), replace(one, hidden=True)]
        left_scope = left_scope[:position] + merged + left_scope[position + 1 :]
        right_scope = [replace(entry, hidden=True) if entry is other else entry for entry in right_scope]
    scope = left_scope + right_scope
    binder = context.binder(scope)
    if join.args.get("on"):
        conditions.append(binder.condition(join.args["on"]))
    if kind == "inner" and binder.subqueries.joins:
        return binder.subqueries.filtered(plan.Join(left_node, right_node, kind), conditions[-1]), scope
    if kind == "right":
        left_node, right_node, kind = right_node, left_node, "left"
    for subquery in binder.subqueries.needed(left_node, refs_of(conditions)):
        if free_refs(subquery) & plan.outputs(right_node):
            right_node = replace(subquery, left=right_node)
        else:
            left_node = replace(subquery, left=left_node)
    if kind != "outer":
        return plan.Join(left_node, right_node, kind, (), tuple(conditions)), left_scope if kind in (
            "semi",
            "anti",
        ) else scope
    if free_refs(right_node) & plan.outputs(left_node):
        raise unsupported(join, "a subquery that reads both sides of a FULL JOIN")
    return _full_join(left_node, right_node, conditions, scope)


def _full_join(left: Node, right: Node, conditions: list[Expression], scope: list[Entry]) -> Side:
    """The rows of a left join, and then the right rows without a partner."""
    (left, left_copy, lefts), (right, right_copy, rights) = used_twice(left), used_twice(right)
    rest = plan.Join(
        right_copy, left_copy, "anti", (), tuple(substitute(one, lefts | rights) for one in conditions)
    )
    unmatched: dict[Any, Expression] = {**{ref: Literal(None, ref.type) for ref in lefts}, **rights}
    refs = {entry.expression: column_for(entry.expression) for entry in scope}
    columns = {ref: (value, substitute(value, unmatched)) for value, ref in refs.items()}
    node = plan.Stack((plan.Join(left, right, "left", (), tuple(conditions)), rest), columns)
    return node, [replace(entry, expression=refs[entry.expression]) for entry in scope]


_RIGHT_FILTERS = {("semi", "RIGHT"), ("anti", "RIGHT")}


def _using(scope: list[Entry], name: str) -> Entry:
    entry = find(scope, name)
    if entry is None:
        raise unknown("column", name, (entry.name for entry in visible(scope)))
    return entry
