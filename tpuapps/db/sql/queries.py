"""Bind a query of any kind."""

from __future__ import annotations

from dataclasses import replace

from sqlglot import exp

from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import refs_of
from tpuapps.db.sql import endings, sets
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.definitions import with_definitions
from tpuapps.db.sql.scope import Entry, Relation, check_clauses, unsupported
from tpuapps.db.sql.select import Select
from tpuapps.db.sql.tables import descriptions, pivots
from tpuapps.db.sql.tables.sources import AROUND_SOURCE, bind_table


def bind_query(node: exp.Expression, context: Context) -> Relation:
    if definitions := node.args.get("with_"):
        context = with_definitions(definitions, context)
    match node:
        case exp.Select():
            return Select(node, context).bind()
        case exp.Subquery():
            is_source = isinstance(node.parent, exp.From | exp.Join | exp.Pivot) or node.args.get("joins")
            check_clauses(node, "this", "alias", "with_", *endings.CLAUSES, *AROUND_SOURCE * bool(is_source))
            relation = bind_query(node.this, context)
        case exp.SetOperation():
            check_clauses(node, "this", "expression", "distinct", "by_name", "with_", *endings.CLAUSES)
            relation = sets.set_operation(node, context)
        case exp.Values():
            check_clauses(node, "expressions", "alias", *endings.CLAUSES, *AROUND_SOURCE)
            relation = sets.values(node.expressions, context)
        case exp.Pivot():
            return pivots.bind_statement(node, bind_table(node.this, context), context)
        case exp.Describe() | exp.Summarize():
            check_clauses(node, "this", "kind", "table")
            is_table = isinstance(node.this, exp.Table)
            relation = (bind_table if is_table else bind_query)(node.this, context)
            if isinstance(node, exp.Describe):
                return descriptions.described(relation)
            return descriptions.summarized(relation, context)
        case _:
            raise unsupported(node)
    outputs = list(zip(relation.names, relation.values, strict=True))
    scope = [Entry(None, *output) for output in outputs]
    binder = context.binder(scope)
    order = endings.sort_keys(node, lambda key: sets.selected(node, key, outputs), outputs, scope, binder)
    result = binder.subqueries.attached(relation.node, refs_of(key.expression for key in order))
    result = plan.Sort(result, order) if order else result
    return replace(relation, node=endings.limited(result, node, context))
