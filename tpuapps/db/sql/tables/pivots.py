"""PIVOT and UNPIVOT, as statements and after a table in FROM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.frames import distinct_names
from tpuapps.db.columns.types import TEXT
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.functions.binding import unified
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Literal, refs_of
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.sql import sets, stars
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.summaries import aggregate_name
from tpuapps.db.sql.scope import Entry, Relation, check_clauses, unsupported
from tpuapps.db.sql.syntax.naming import default_name
from tpuapps.db.sql.tables import constants

MAX_COLUMNS = 10_000
_SOURCE = "pivoted"
# sqlglot's guesses at the result's names, and its notes on other dialects.
_NOTES = ("columns", "identify_pivot_strings", "prefixed_pivot_columns", "pivot_column_naming")
Choice = tuple[str, list[exp.Expression]]  # the name of some of the new columns, and the conditions for them


def bind_statement(node: exp.Expression, source: Relation, context: Context) -> Relation:
    if not node.args.get("unpivot"):
        check_clauses(node, "this", "expressions", "using", "group", "with_")
        measures = [one.this if isinstance(one, exp.Paren) else one for one in node.args.get("using") or []]
        return _pivot(source, node.expressions or [], measures, node, context)
    check_clauses(node, "this", "expressions", "unpivot", "into", "with_")
    into = node.args.get("into")
    name, values = (into.this.name, [one.name for one in into.expressions]) if into else ("name", ["value"])
    return _unpivot(source, node.expressions or [], name, values, context, keeps_nulls=False)


def bind_clause(node: exp.Expression, source: Relation, context: Context) -> Relation:
    fields = node.args.get("fields") or []
    if not node.args.get("unpivot"):
        check_clauses(node, "expressions", "fields", "group", "alias", *_NOTES)
        return _pivot(source, fields, node.expressions, node, context)
    check_clauses(node, "expressions", "fields", "unpivot", "include_nulls", "alias", *_NOTES)
    if len(fields) != 1 or len(node.expressions) != 1 or isinstance(fields[0].this, exp.Tuple):
        raise ValueError("write UNPIVOT (value FOR name IN (a, b)), with one column for the names.")
    values, keeps_nulls = [one.name for one in _parts(node.expressions[0])], node.args.get("include_nulls")
    return _unpivot(
        source, fields[0].expressions, fields[0].this.name, values, context, keeps_nulls=bool(keeps_nulls)
    )


def _parts(node: exp.Expression) -> list[exp.Expression]:
    return node.expressions if isinstance(node, exp.Tuple) else [node.unnest()]


def _scope(source: Relation) -> list[Entry]:
    return [Entry(None, *pair) for pair in zip(distinct_names(source.names), source.values, strict=True)]


def _unread(scope: Sequence[Entry], nodes: Sequence[exp.Expression]) -> list[Entry]:
    read = {column.name.lower() for node in nodes for column in node.find_all(exp.Column)}
    return [entry for entry in scope if entry.name.lower() not in read]


def _texts(relation: Relation, reason: exp.Expression, context: Context) -> list[str]:
    """The distinct values of a column as text, in the order in which DuckDB lists them."""
    if len(relation.values) != 1:
        raise ValueError(f"{reason.sql(dialect='duckdb')} needs a subquery of one column.")
    found = sets.distinct(relation)
    (value,) = found.values
    rows = plan.Limit(plan.Filter(found.node, (call("not", call("is_null", value)),)), 0, MAX_COLUMNS + 1)
    text = cast(enums.as_text(value), TEXT)
    return context.fetch(plan.Sort(rows, (SortKey(text),)), [text], reason)[0].to_arrow().to_pylist()


def _choices(field: exp.Expression, source: Relation, context: Context) -> list[Choice]:
    binder = context.binder(_scope(source))
    subject = field.this if isinstance(field, exp.In) else field
    if not isinstance(field, exp.In):
        value = binder.bind(subject)
        rows = Relation(binder.subqueries.attached(source.node, value.refs), [""], [value])
        listed = [exp.Literal.string(text) for text in _texts(rows, field, context)]
    elif field.args.get("query") or any(isinstance(one, exp.Query) for one in field.expressions):
        # Here the columns come in the order of the subquery's rows.
        rows = context.bind_query(field.args.get("query") or field.expressions[0], context)
        (texts,) = context.fetch(rows.node, [cast(enums.as_text(rows.values[0]), TEXT)], field)
        listed = list(map(exp.Literal.string, dict.fromkeys(texts.to_arrow().drop_null().to_pylist())))
    else:
        check_clauses(field, "this", "expressions")
        listed = [one.this if isinstance(one, exp.Paren) else one for one in field.expressions]

    def choice(item: exp.Expression) -> Choice:
        # A bare word is a value here, and not a column.
        values = [
            exp.Literal.string(one.name) if isinstance(one, exp.Column) else one.copy()
            for one in _parts(item.unalias())
        ]
        texts = [cast(binder.bind(value), TEXT) for value in values]
        if len(values) != len(_parts(subject)) or not all(isinstance(text, Literal) for text in texts):
            raise ValueError(
                f"{item.sql(dialect='duckdb')} is not a value of {subject.sql(dialect='duckdb')}."
            )
        names = ["NULL" if (text := getattr(one, "value", None)) is None else text for one in texts]
        pairs = zip(_parts(subject), values, strict=True)
        tests: list[exp.Expression] = [exp.NullSafeEQ(this=one.copy(), expression=two) for one, two in pairs]
        return item.alias or "_".join(names), tests

    return list(map(choice, listed))


def _filtered(value: exp.Expression, tests: Sequence[exp.Expression]) -> exp.Expression:
    """With each of its aggregates over only the rows that pass the tests."""

    def change(node: exp.Expression) -> exp.Expression:
        if not aggregate_name(node) or not tests:
            return node
        own = [node.expression.this] if isinstance(node, exp.Filter) else []
        where = exp.Where(this=exp.and_(*tests, *own))
        return exp.Filter(this=(node.this if own else node).copy(), expression=where)

    if not any(map(aggregate_name, value.walk())):
        raise ValueError(f"PIVOT needs an aggregate, such as sum({value.sql(dialect='duckdb')}).")
    return value.transform(change)


def _pivot(
    source: Relation,
    fields: Sequence[exp.Expression],
    measures: Sequence[exp.Expression],
    node: exp.Expression,
    context: Context,
) -> Relation:
    measures = measures or [exp.Count(this=exp.Star())] * bool(fields)
    choices = [_choices(field, source, context) for field in fields]
    if math.prod(map(len, choices)) * len(measures) > MAX_COLUMNS:
        raise ValueError(f"PIVOT would make over {MAX_COLUMNS:,} columns. List the values to keep with IN.")
    if group := node.args.get("group"):
        check_clauses(group, "expressions")
        keys = [key.copy() for key in group.expressions]
    else:
        subjects = [field.this if isinstance(field, exp.In) else field for field in fields]
        keys = [exp.column(entry.name) for entry in _unread(_scope(source), [*subjects, *measures]) if fields]
    items = [key.copy() for key in keys]
    for combination, measure in itertools.product(itertools.product(*choices), measures):
        names = [name for name, _ in combination]
        if measure.alias or len(measures) > 1 or not names:
            names.append(measure.alias or default_name(measure))
        value = _filtered(measure.unalias(), [test for _, tests in combination for test in tests])
        items.append(exp.Alias(this=value, alias="_".join(names)))
    if any(column.table for item in items for column in item.find_all(exp.Column)):
        raise unsupported(node, "a column with its table's name in PIVOT")
    query = exp.Select(expressions=items, group=exp.Group(expressions=keys or [exp.Tuple()])).from_(_SOURCE)
    return context.bind_query(query, context.with_table(_SOURCE, lambda: source))


def _unpivot(
    source: Relation,
    items: Sequence[exp.Expression],
    name: str,
    value_names: Sequence[str],
    context: Context,
    *,
    keeps_nulls: bool,
) -> Relation:
    scope = _scope(source)
    binder, labels, rows = context.binder(scope), [], []
    for item in items:
        for one in stars.expanded(item.unalias(), scope, binder):
            rows.append(_parts(one))
            columns = [part.find(exp.Column) for part in rows[-1]]
            if len(columns) != len(value_names) or None in columns:
                raise ValueError(
                    f"UNPIVOT needs {len(value_names)} column(s) at a time, not {one.sql(dialect='duckdb')}."
                )
            own = {entry.name.lower(): entry.name for entry in scope}
            names = (own.get(column.name.lower(), column.name) for column in filter(None, columns))
            labels.append(literal(item.alias or "_".join(names)))
    if not rows:
        raise ValueError("UNPIVOT needs the columns to stack, after ON.")
    cells = [unified(list(map(binder.bind, column))) for column in zip(*rows, strict=True)]
    node = binder.subqueries.attached(source.node, refs_of(one for column in cells for one in column))
    stacked = constants.spread(node, [name, *value_names], [labels, *cells])
    if not keeps_nulls:
        present: list[Expression] = [call("not", call("is_null", value)) for value in stacked.values[1:]]
        stacked = replace(stacked, node=plan.filtered(stacked.node, present))
    kept = _unread(scope, [part for row in rows for part in row])
    return Relation(
        stacked.node,
        [*(entry.name for entry in kept), *stacked.names],
        [*(entry.expression for entry in kept), *stacked.values],
    )
