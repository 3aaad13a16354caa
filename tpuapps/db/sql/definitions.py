"""WITH and WITH RECURSIVE."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.sources import Source
from tpuapps.db.columns.types import INTEGER, NULL
from tpuapps.db.functions import call, cast
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import column_for
from tpuapps.db.logical.rules.decorrelation import free_refs
from tpuapps.db.physical.collecting import most_rows, too_large
from tpuapps.db.sql import sets
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.summaries import aggregate_name
from tpuapps.db.sql.scope import Relation, check_clauses, renamed
from tpuapps.db.sql.tables import constants

MAX_STEPS = 100_000


def with_definitions(definitions: exp.Expression, context: Context) -> Context:
    check_clauses(definitions, "expressions", "recursive")
    for definition in definitions.expressions:
        check_clauses(definition, "this", "alias", "materialized")
        body, name = definition.this.unnest(), definition.alias
        reads_itself = isinstance(body, exp.Union) and any(
            table.name.lower() == name.lower() for table in body.expression.find_all(exp.Table)
        )
        is_recursive = definitions.args.get("recursive") and reads_itself
        context = context.with_table(name, (_recursion if is_recursive else _definition)(definition, context))
    return context


def _definition(definition: exp.Expression, context: Context) -> Callable[[], Relation]:
    """Gives a plan for each use of a WITH name. One with several uses runs once, unless it is correlated."""

    def bind() -> Relation:
        return renamed(context.bind_query(definition.this, context), definition.args["alias"])

    @functools.cache
    def once() -> Relation:
        return bind().computed()

    def share() -> Relation:
        if free_refs(once().node):
            return bind()
        refs = {inner: column_for(inner) for inner in once().values}
        node = plan.Shared(once().node, {ref: inner for inner, ref in refs.items()})  # type: ignore[misc]
        return Relation(node, once().names, [refs[inner] for inner in once().values])

    return share if context.statement.table_uses.get(definition.alias.lower(), 0) > 1 else bind


def _rows_read(definition: exp.Expression, context: Context) -> float:
    """A recursion without an end is fine if the query only takes its first rows."""
    query = definition.parent and definition.parent.parent
    source = query and query.args.get("from_")
    if not (query and query.args.get("limit") and source and isinstance(source.this, exp.Table)):
        return math.inf
    limit, own = query.args["limit"], set(map(id, definition.find_all(exp.Table)))
    table, *others = (one for one in query.find_all(exp.Table) if id(one) not in own)
    given = {key for node in (query, table, limit) for key, value in node.args.items() if value}
    is_plain = given <= {"with_", "from_", "expressions", "limit", "this", "alias", "expression"}
    reads_all = any(
        aggregate_name(one) or one.key in ("window", "explode")
        for item in query.expressions
        for one in item.walk()
    )
    if others or reads_all or not is_plain:
        return math.inf
    return int(limit.expression.name) if limit.expression.is_int else math.inf


def _recursion(definition: exp.Expression, context: Context) -> Callable[[], Relation]:
    """It runs when its name is first read. The step is planned once, and runs until it gives no rows."""
    union, name = definition.this.unnest(), definition.alias

    @functools.cache
    def run() -> Callable[[], Relation]:
        check_clauses(union, "this", "expression", "distinct")
        first = renamed(context.bind_query(union.this, context), definition.args["alias"])
        values = [cast(one, INTEGER) if one.type == NULL else enums.as_text(one) for one in first.values]
        first, types = replace(first, values=values), [one.type for one in values]
        first = sets.distinct(first) if union.args.get("distinct") else first
        parts = [context.fetch(first.node, first.values, definition)]
        last, found = (
            constants.rows_source(f"{name}'s {which}", types, parts) for which in ("last rows", "rows so far")
        )
        inner = replace(context, changing=(*context.changing, last))
        step = context.bind_query(
            union.expression, inner.with_table(name, lambda: constants.scan(last, first.names))
        )
        if len(step.values) != len(types):
            raise ValueError(
                f"{name} starts with {len(types)} column(s), and goes on with {len(step.values)}."
            )
        step = replace(step, values=list(map(cast, step.values, types)))
        if union.args.get("distinct"):
            step, old = sets.distinct(step), constants.scan(found)
            same = tuple(call("same", *pair) for pair in zip(step.values, old.values, strict=True))
            step = replace(step, node=plan.Join(step.node, old.node, "anti", (), same))
        prepared, rows = context.prepared(step.node, step.values, definition), len(parts[0][0])
        wanted = _rows_read(definition, context)
        for _ in range(MAX_STEPS):
            if not len(parts[-1][0]) or rows >= wanted:
                return functools.partial(
                    constants.scan, constants.rows_source(name, types, parts), first.names
                )
            if rows > most_rows(len(types)):
                raise too_large(rows, len(types), is_all=False)
            tables: list[Source] = [constants.rows_source(last.name, types, parts[-1:])]
            if union.args.get("distinct"):
                tables.append(constants.rows_source(found.name, types, parts).load(list(found.types)))
                parts = [list(tables[1].read(list(found.types), ())[0].columns.values())]
            parts.append(prepared.reading(tables).run())
            rows += len(parts[-1][0])
        raise ValueError(
            f"{name} still gives rows after {MAX_STEPS:,} steps. End it with a WHERE in its step."
        )

    return lambda: run()()
