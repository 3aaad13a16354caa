"""Bind a query: SELECT with all its clauses, WITH, VALUES and set operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.query import plan
from tpuapps.db.query.expressions import Expression, Literal, Ref, call, substitute
from tpuapps.db.query.plan import Measure, Node, Relation, SortKey
from tpuapps.db.sql.naming import default_name
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import Entry, check_clauses, column_for, find, unknown, unsupported, visible
from tpuapps.db.sql.sources import Context, bind_from, one_row, renamed
from tpuapps.db.sql.summaries import Summaries, sort_key

_WITH = ("with_", "with")  # sqlglot renamed its keys in version 28
_FROM = ("from_", "from")
_ENDING = ("order", "limit", "offset")
Outputs = list[tuple[str, Expression]]


def bind_query(node: exp.Expression, context: Context) -> Relation:
    if definitions := _clause(node, _WITH):
        context = _with_definitions(definitions, context)
    match node:
        case exp.Select():
            return _Select(node, context).bind()
        case exp.Subquery():
            check_clauses(node, "this", "alias", *_WITH, *_ENDING)
            relation = bind_query(node.this, context)
        case exp.SetOperation():
            check_clauses(node, "this", "expression", "distinct", *_WITH, *_ENDING)
            relation = _set_operation(node, context)
        case exp.Values():
            check_clauses(node, "expressions", "alias", *_ENDING)
            relation = _values(node, context)
        case _:
            raise unsupported(node)
    outputs = [(str(name), expression) for name, expression in relation.columns]
    binder = context.binder([Entry(None, *output) for output in outputs])
    order = _order(node, outputs, binder)
    return replace(
        relation, plan=_limited(plan.Sort(relation.plan, order) if order else relation.plan, node, binder)
    )


def _clause(node: exp.Expression, keys: Sequence[str]) -> exp.Expression | None:
    return next((node.args[key] for key in keys if node.args.get(key)), None)


def _with_definitions(definitions: exp.Expression, context: Context) -> Context:
    check_clauses(definitions, "expressions")

    def bind(definition: exp.Expression, earlier: Context) -> Relation:
        return renamed(bind_query(definition.this, earlier), definition.args["alias"])

    for definition in definitions.expressions:
        tables = {
            name: table for name, table in context.tables.items() if name.lower() != definition.alias.lower()
        }
        tables[definition.alias] = functools.partial(bind, definition, context)
        context = replace(context, tables=tables)
    return context


def _stacked(parts: Sequence[Relation]) -> Relation:
    widths = {len(part.columns) for part in parts}
    if len(widths) > 1:
        raise ValueError(
            f"the parts of a UNION or VALUES must be equally wide, not {sorted(widths)} columns."
        )
    columns = tuple((name, column_for(expression)) for name, expression in parts[0].columns)
    return Relation(plan.Stack(tuple(parts), tuple(ref for _, ref in columns)), columns)


def _values(node: exp.Values, context: Context) -> Relation:
    binder = context.binder([])
    rows = [row.expressions if isinstance(row, exp.Tuple) else [row] for row in node.expressions]
    named = [tuple((f"col{index}", binder.bind(cell)) for index, cell in enumerate(row)) for row in rows]
    return _stacked([Relation(one_row(), columns) for columns in named])


def _set_operation(node: exp.SetOperation, context: Context) -> Relation:
    parts = [bind_query(node.this, context), bind_query(node.expression, context)]
    if isinstance(node, exp.Union):
        return _distinct(_stacked(parts)) if node.args.get("distinct") else _stacked(parts)
    if not node.args.get("distinct"):
        raise unsupported(node, f"{node.key.upper()} ALL")
    # Mark each row with its side, and keep the distinct rows by the sides that they occur on.
    both = _stacked(
        [replace(part, columns=(*part.columns, ("", Literal(side)))) for side, part in enumerate(parts)]
    )
    *values, side = both.expressions
    keys = {column_for(value): value for value in values}
    lowest, highest = Ref("first side"), Ref("last side")
    grouped = plan.Aggregate(both.plan, keys, {lowest: Measure("min", side), highest: Measure("max", side)})
    keep = call("lt", lowest, highest) if isinstance(node, exp.Intersect) else call("eq", highest, Literal(0))
    names = [name for name, _ in parts[0].columns]
    return Relation(plan.Filter(grouped, (keep,)), tuple(zip(names, keys, strict=True)))


def _distinct(relation: Relation) -> Relation:
    refs = {expression: column_for(expression) for expression in relation.expressions}
    node = plan.Aggregate(relation.plan, {ref: expression for expression, ref in refs.items()}, {})
    return Relation(node, tuple((name, refs[expression]) for name, expression in relation.columns))


def _named(outputs: Outputs, name: str) -> Expression | None:
    return next((expression for alias, expression in outputs if alias.lower() == name.lower()), None)


def _by_position(node: exp.Expression, outputs: Outputs) -> Expression | None:
    if not (isinstance(node, exp.Literal) and node.is_int):
        return None
    if not 1 <= int(node.this) <= len(outputs):
        raise ValueError(f"there is no column number {node.this}: the query selects {len(outputs)}.")
    return outputs[int(node.this) - 1][1]


def _output_or_expression(node: exp.Expression, outputs: Outputs, binder: Binder) -> Expression:
    bare = isinstance(node, exp.Column) and not node.table
    return (_named(outputs, node.name) if bare else _by_position(node, outputs)) or binder.bind(node)


def _order(node: exp.Expression, outputs: Outputs, binder: Binder) -> tuple[SortKey, ...]:
    keys: list[SortKey] = []
    for item in node.args["order"].expressions if node.args.get("order") else []:
        if isinstance(item.this, exp.Var) and item.this.name.upper() == "ALL":
            keys.extend(sort_key(item, expression) for _, expression in outputs)
        else:
            keys.append(sort_key(item, _output_or_expression(item.this, outputs, binder)))
    return tuple(keys)


def _limited(child: Node, node: exp.Expression, binder: Binder) -> Node:
    numbers = {}
    for key in ("limit", "offset"):
        if clause := node.args.get(key):
            if options := clause.args.get("limit_options"):
                check_clauses(options, "rows")
            check_clauses(clause, "expression", "count", "direction", "limit_options")
            amount = clause.expression or clause.args.get("count") or exp.Literal.number(1)
            numbers[key] = binder.whole_number(amount, key.upper())
            if numbers[key] < 0:
                raise ValueError(f"{key.upper()} must not be negative, but is {numbers[key]}.")
    start = numbers.get("offset", 0)
    return (
        plan.Limit(child, start, start + numbers["limit"] if "limit" in numbers else None)
        if numbers
        else child
    )


class _Select:
    """The clauses of one SELECT, bound in the order in which SQL applies them."""

    def __init__(self, node: exp.Select, context: Context) -> None:
        clauses = ("expressions", "distinct", "joins", "where", "group", "having", "windows", "qualify")
        check_clauses(node, *clauses, *_FROM, *_WITH, *_ENDING)
        self.node = node
        source = _clause(node, _FROM)
        joins = node.args.get("joins") or []
        self.plan, self.scope = bind_from(source.this, joins, context) if source else (one_row(), [])
        self.outputs: Outputs = []
        self.rows = context.binder(self.scope, functools.partial(_named, self.outputs))
        self.summaries = Summaries(
            self.rows, {one.name.lower(): one for one in node.args.get("windows") or []}
        )
        self.binder = replace(self.rows, special=self.summaries.bind)
        self.keys: dict[Expression, Ref] = {}

    def bind(self) -> Relation:
        node, summaries = self.node, self.summaries
        if not node.expressions:
            raise ValueError("SELECT names no columns.")
        for item in node.expressions:
            self._add_outputs(item)
        if where := node.args.get("where"):
            self.plan = plan.Filter(self.plan, (self._row_wise(self.rows.bind(where.this), "WHERE"),))
        if group := node.args.get("group"):
            self.keys = {key: column_for(key) for key in self._group_keys(group)}

        late = self.binder.with_columns(self._late_column)
        having, qualify = (late.bind(node.args[key].this) if node.args.get(key) else None for key in _FILTERS)
        order = _order(node, self.outputs, late)
        distinct = node.args.get("distinct")
        distinct_on = distinct.args["on"].expressions if distinct and distinct.args.get("on") else []
        unique_keys = [_output_or_expression(key, self.outputs, late) for key in distinct_on]

        lift: Callable[[Expression], Expression] = lambda expression: expression  # noqa: E731
        # GROUP BY ALL finds no key among constants, and without an aggregate then groups nothing.
        if (group and not group.args.get("all")) or self.keys or having or summaries.measures:
            measures = {ref: measure for measure, ref in summaries.measures.items()}
            self.plan = plan.Aggregate(self.plan, {ref: key for key, ref in self.keys.items()}, measures)
            lift = self._over_groups
        if having:
            if having.refs & set(summaries.windows.values()):
                raise ValueError("HAVING cannot filter on a window function. Use QUALIFY.")
            self.plan = plan.Filter(self.plan, (lift(having),))
        for window, ref in summaries.windows.items():
            self.plan = window.node(self.plan, ref, lift)
        if qualify:
            self.plan = plan.Filter(self.plan, (lift(qualify),))
        relation = Relation(self.plan, tuple((name, lift(value)) for name, value in self.outputs))
        order = tuple(replace(key, expression=lift(key.expression)) for key in order)
        if distinct and not unique_keys:
            relation, order, unique_keys = _apply_distinct(relation, order)
        else:
            unique_keys = [lift(key) for key in unique_keys]
        result = plan.Sort(relation.plan, order) if order else relation.plan
        result = plan.Unique(result, tuple(unique_keys)) if unique_keys else result
        return replace(relation, plan=_limited(result, node, self.rows))

    def _add_outputs(self, item: exp.Expression) -> None:
        if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
            self._add_star(item if isinstance(item, exp.Star) else item.this, item.text("table"))
        elif isinstance(item, exp.Alias):
            self.outputs.append((item.alias, self.binder.bind(item.this)))
        else:
            expression = self.binder.bind(item)
            inner = item.unnest()
            entry = find(self.scope, inner.name, inner.table) if isinstance(inner, exp.Column) else None
            self.outputs.append((entry.name if entry else default_name(item), expression))

    def _add_star(self, star: exp.Expression, table: str) -> None:
        check_clauses(star, "except_", "except")
        entries = visible(self.scope, table)
        if not entries:
            raise unknown("table", table or "*", (entry.table for entry in self.scope if entry.table))
        for column in _clause(star, ("except_", "except")) or []:  # type: ignore[attr-defined]
            if not isinstance(column, exp.Column):
                raise ValueError(f"EXCLUDE needs the names of columns, not {column.sql(dialect='duckdb')}.")
            excluded = [
                entry
                for entry in visible(entries, column.table or table)
                if entry.name.lower() == column.name.lower()
            ]
            if not excluded:
                raise unknown("column", column.name, (entry.name for entry in entries))
            entries = [entry for entry in entries if entry not in excluded]
        self.outputs.extend((entry.name, entry.expression) for entry in entries)

    def _row_wise(self, expression: Expression, clause: str) -> Expression:
        if used := expression.refs & self.summaries.results:
            raise ValueError(f"{clause} cannot use {next(iter(used))}. Use HAVING, QUALIFY or a subquery.")
        return expression

    def _group_keys(self, group: exp.Expression) -> list[Expression]:
        check_clauses(group, "expressions", "all")
        if group.args.get("all"):
            values = (value for _, value in self.outputs)
            return [value for value in values if value.refs and not value.refs & self.summaries.results]
        nodes = [
            part
            for item in group.expressions
            for part in (item.expressions if item.key == "tuple" else [item])
        ]
        keys = (_by_position(node, self.outputs) or self.rows.bind(node) for node in nodes)
        return [self._row_wise(key, "GROUP BY") for key in keys]

    def _late_column(self, node: exp.Column) -> Expression:
        """After grouping, a name means an output unless it is a column that was grouped on."""
        output = None if node.table else _named(self.outputs, node.name)
        if output is None:
            return self.rows.column(node)
        columns = [
            entry.expression for entry in visible(self.scope) if entry.name.lower() == node.name.lower()
        ]
        grouped = self.keys or self.summaries.measures
        return columns[0] if len(columns) == 1 and (columns[0] in self.keys or not grouped) else output

    def _over_groups(self, expression: Expression) -> Expression:
        lifted = substitute(expression, self.keys)
        if stray := lifted.refs - self.summaries.results - set(self.keys.values()):
            name = min(ref.name for ref in stray)
            raise ValueError(f"column {name!r} must appear in GROUP BY or inside an aggregate such as MIN.")
        return lifted


_FILTERS = ("having", "qualify")


def _apply_distinct(
    relation: Relation, order: tuple[SortKey, ...]
) -> tuple[Relation, tuple[SortKey, ...], list[Expression]]:
    """DISTINCT is a grouping, unless the order reads other columns: then each row's first copy is kept."""
    grouped = _distinct(relation)
    refs = dict(zip(relation.expressions, grouped.expressions, strict=True))
    keys = tuple(replace(key, expression=substitute(key.expression, refs)) for key in order)
    if all(key.expression.refs <= plan.outputs(grouped.plan) for key in keys):
        return grouped, keys, []
    return relation, order, relation.expressions
