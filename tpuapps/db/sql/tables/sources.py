"""Bind the FROM clause: tables, subqueries and table functions, and the order in which they join."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.frames import distinct_names
from tpuapps.db.logical import plan
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.scope import Entry, Relation, Side, check_clauses, renamed, unknown, unsupported, visible
from tpuapps.db.sql.tables import pivots, samples, series
from tpuapps.db.sql.tables.joins import bind_join

MAX_TABLES = 1000
AROUND_SOURCE = ("joins", "pivots", "sample")
_UNNAMED = "unnamed_subquery"


def bind_from(source: exp.Expression, joins: Sequence[exp.Join], context: Context) -> Side:
    # A comma binds less tightly than JOIN: `a, b RIGHT JOIN c` is `a, (b RIGHT JOIN c)`.
    groups = [_bind_source(source, context, [])]
    for join in [*(source.args.get("joins") or []), *joins]:
        before = _cross(groups)
        if join.this.args.get("joins"):
            right = bind_from(join.this, [], context.beside(before))
        else:
            right = _bind_source(join.this, context.beside(before), before[1])
        if not any(value for key, value in join.args.items() if key != "this"):
            groups.append(right)
        elif (
            join.side in ("RIGHT", "FULL")
            or join.args.get("using")
            or join.method in ("NATURAL", "POSITIONAL")
        ):
            groups[-1] = bind_join(groups[-1], right, join, context)
        else:
            groups = [bind_join(before, right, join, context)]
    return _cross(groups)


def bind_table(source: exp.Expression, context: Context) -> Relation:
    return _relation(bind_from(source, [], context))


def _relation(side: Side) -> Relation:
    entries = visible(side[1])
    return Relation(side[0], [entry.name for entry in entries], [entry.expression for entry in entries])


def _cross(groups: list[Side]) -> Side:
    node, scope = groups[0]
    for right, entries in groups[1:]:
        node, scope = plan.Join(node, right, "inner"), scope + entries
    return node, scope


def _is_in_parentheses(node: exp.Expression) -> bool:
    """Whether it is a table or a join in parentheses, which sqlglot takes for a subquery."""
    inner = node.this if isinstance(node, exp.Subquery) else None
    if isinstance(inner, exp.Subquery | exp.Values):
        return bool(inner.args.get("joins") or inner.args.get("pivots")) or _is_in_parentheses(inner)
    return isinstance(inner, exp.Table)


def _bind_source(node: exp.Expression, context: Context, before: Sequence[Entry]) -> Side:
    """All but the joins that sqlglot hangs on it."""
    if next(context.progress.tables) > MAX_TABLES:
        raise ValueError(f"the query reads more than {MAX_TABLES} tables, counting each use of a WITH name.")
    function = node.this if isinstance(node, exp.Table | exp.Lateral) else node
    if _is_in_parentheses(node):
        check_clauses(node, "this", "alias", *AROUND_SOURCE)
        side = bind_from(node.this, [], context)
        side = _named(_relation(side), node, before) if node.alias else side
    elif isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier):
        check_clauses(node, "this", "alias", *AROUND_SOURCE)
        tables = context.progress.stored if node.db else context.tables
        matches = [name for name in tables if name.lower() == node.name.lower()]
        if not matches:
            raise unknown("table", node.name, tables)
        side = _named(tables[node.name if node.name in matches else matches[0]](), node, before)
    elif isinstance(function, exp.Subquery | exp.Values):
        if function is not node:
            check_clauses(node, "this", "alias", "joins")
        side = _named(context.bind_query(function, context), node, before)
    elif isinstance(function, exp.Func):
        side = _table_function(node, function, context)
    else:
        raise unsupported(node)
    for pivot in node.args.get("pivots") or []:
        side = _named(pivots.bind_clause(pivot, _relation(side), context), pivot, before)
    return samples.sampled(side[0], node.args.get("sample"), context), side[1]


def _named(relation: Relation, node: exp.Expression, before: Sequence[Entry]) -> Side:
    names = list(renamed(relation, node.args.get("alias")).names)
    if not isinstance(node, exp.Table) or len(set(names)) < len(names):
        names = distinct_names(names)
    unnamed = len({entry.table for entry in before if (entry.table or "").startswith(_UNNAMED)})
    own = node.name if isinstance(node, exp.Table) else f"{_UNNAMED}{unnamed + 1 if unnamed else ''}"
    pairs = zip(names, relation.values, strict=True)
    return relation.node, [Entry(node.alias or own, *pair) for pair in pairs]


def _table_function(node: exp.Expression, function: exp.Expression, context: Context) -> Side:
    """As in DuckDB, an alias without names of columns also names the only column."""
    check_clauses(node, "this", "expressions", "alias", "ordinality", "offset", *AROUND_SOURCE)
    is_numbered = any(one.args.get(key) for one in (node, function) for key in ("ordinality", "offset"))
    relation = series.table_function(function, context, is_numbered=is_numbered)
    own, alias = relation.names[0], node.args.get("alias") or function.args.get("alias")
    names = list(renamed(relation, alias).names)
    if isinstance(offset := function.args.get("offset"), exp.Identifier):
        names[1] = offset.name
    scope = [Entry(alias.name if alias else own, *pair) for pair in zip(names, relation.values, strict=True)]
    if alias and not alias.columns and not is_numbered and alias.name.lower() != own:
        scope = [replace(scope[0], name=alias.name, other_name=own)]
    return relation.node, scope
