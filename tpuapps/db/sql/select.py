"""Bind a query: SELECT with all its clauses, WITH, VALUES and set operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.types import TEXT
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.functions.binding import is_text, unified
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, column_for, refs_of, substitute
from tpuapps.db.logical.measures import Measure, SortKey
from tpuapps.db.logical.plan import Node
from tpuapps.db.logical.rules.decorrelation import free_refs, rebound
from tpuapps.db.sql import enums
from tpuapps.db.sql.naming import default_name
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import Entry, Relation, check_clauses, find, one_row, unknown, unsupported, visible
from tpuapps.db.sql.sources import Context, bind_from, renamed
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
    outputs = list(zip(relation.names, relation.values, strict=True))
    binder = context.binder([Entry(None, *output) for output in outputs])
    order = _order(node, outputs, binder)
    result = binder.subqueries.attached(relation.node, refs_of(key.expression for key in order))
    return replace(relation, node=_limited(plan.Sort(result, order) if order else result, node, binder))


def _clause(node: exp.Expression, keys: Sequence[str]) -> exp.Expression | None:
    return next((node.args[key] for key in keys if node.args.get(key)), None)


def _with_definitions(definitions: exp.Expression, context: Context) -> Context:
    check_clauses(definitions, "expressions")
    for definition in definitions.expressions:
        tables = {
            name: table for name, table in context.tables.items() if name.lower() != definition.alias.lower()
        }
        tables[definition.alias] = _definition(definition, context)
        context = replace(context, tables=tables)
    return context


def _definition(definition: exp.Expression, context: Context) -> Callable[[], Relation]:
    """Gives a plan for each use of a WITH name. One with several uses runs once, unless it is correlated."""

    def bind() -> Relation:
        return renamed(bind_query(definition.this, context), definition.args["alias"])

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


def _stacked(parts: Sequence[Relation], *, is_values: bool = False) -> Relation:
    widths = {len(part.values) for part in parts}
    if len(widths) > 1:
        raise ValueError(
            f"the parts of a UNION or VALUES must be equally wide, not {sorted(widths)} columns."
        )
    columns = {}
    for name, *values in zip(parts[0].names, *(part.values for part in parts), strict=True):
        # Unlike an expression, a column with text in one part is text in all.
        has_text = any(value.type == TEXT and not (is_values and is_text(value)) for value in values)
        same = [cast(value, TEXT) for value in values] if has_text else unified(values)
        columns[Ref(name, enums.shared_type(same) if same[0].type == TEXT else same[0].type)] = tuple(same)
    return Relation(plan.Stack(tuple(part.node for part in parts), columns), parts[0].names, list(columns))


def _values(node: exp.Values, context: Context) -> Relation:
    binder, parts = context.binder([]), []
    for row in node.expressions:
        cells = list(map(binder.bind, row.expressions if isinstance(row, exp.Tuple) else [row]))
        names = [f"col{place}" for place in range(len(cells))]
        parts.append(Relation(binder.subqueries.attached(one_row(), refs_of(cells)), names, cells))
    return _stacked(parts, is_values=True)


def _set_operation(node: exp.SetOperation, context: Context) -> Relation:
    parts = [bind_query(node.this, context), bind_query(node.expression, context)]
    if isinstance(node, exp.Union):
        return _distinct(_stacked(parts)) if node.args.get("distinct") else _stacked(parts)
    if not node.args.get("distinct"):
        raise unsupported(node, f"{node.key.upper()} ALL")
    # Mark each row with its side, and keep the distinct rows by the sides that they occur on.
    both = _stacked(
        [
            Relation(one.node, [*one.names, "side"], [*one.values, literal(side)])
            for side, one in enumerate(parts)
        ]
    )
    *values, side = both.values
    keys = {column_for(value): value for value in values}
    lowest, highest = Ref("first side", side.type), Ref("last side", side.type)
    grouped = plan.Aggregate(both.node, keys, {lowest: Measure("min", side), highest: Measure("max", side)})
    keep = call("lt", lowest, highest) if isinstance(node, exp.Intersect) else call("eq", highest, literal(0))
    return Relation(plan.Filter(grouped, (keep,)), parts[0].names, list(keys))


def _distinct(relation: Relation) -> Relation:
    refs = {value: column_for(value) for value in relation.values}
    node = plan.Aggregate(relation.node, {ref: value for value, ref in refs.items()}, {})
    return Relation(node, relation.names, [refs[value] for value in relation.values])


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
            if amount.key in ("null", "var", "column") and amount.sql().upper() in ("NULL", "ALL"):
                continue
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
        # A subquery has new columns each time it is bound, so GROUP BY looks for it in the select list.
        self.selected: dict[exp.Expression, Expression] = {}
        self.rows = context.binder(self.scope, functools.partial(_named, self.outputs))
        self.summaries = Summaries(
            self.rows, {one.name.lower(): one for one in node.args.get("windows") or []}
        )
        self.binder = replace(
            self.rows,
            special=lambda binder, node: (
                context.outer_aggregate(self.scope, node) or self.summaries.bind(binder, node)
            ),
        )
        self.subqueries = self.rows.subqueries
        self.keys: dict[Expression, Ref] = {}
        self.ungrouped: frozenset[Ref] = frozenset()

    def bind(self) -> Relation:
        node, summaries = self.node, self.summaries
        if not node.expressions:
            raise ValueError("SELECT names no columns.")
        for item in node.expressions:
            self._add_outputs(item)
            if node.args.get("group") and item.find(exp.Select):
                self.selected[item.unalias()] = self.outputs[-1][1]
        if where := node.args.get("where"):
            self.plan = self.subqueries.filtered(
                self.plan, self._row_wise(self.rows.condition(where.this), "WHERE")
            )
        if group := node.args.get("group"):
            self.keys = {key: column_for(key) for key in self._group_keys(group)}

        late = self.binder.with_columns(self._late_column)
        having, qualify = (
            late.condition(node.args[key].this) if node.args.get(key) else None for key in _FILTERS
        )
        order = _order(node, self.outputs, late)
        distinct = node.args.get("distinct")
        distinct_on = distinct.args["on"].expressions if distinct and distinct.args.get("on") else []
        unique_keys = [_output_or_expression(key, self.outputs, late) for key in distinct_on]

        # GROUP BY ALL finds no key among constants, and without an aggregate then groups nothing.
        if (group and not group.args.get("all")) or self.keys or having or summaries.measures:
            self._group()
        if having:
            if having.refs & summaries.window_results:
                raise ValueError("HAVING cannot filter on a window function. Use QUALIFY.")
            self._filter(having)
        for (partition, keys), functions in summaries.windows.items():
            own = {
                ref: replace(one, argument=one.argument and self._lifted(one.argument))
                for one, ref in functions.items()
            }
            ordering = tuple(map(self._lifted, partition)), self._lifted_order(keys)
            self.plan = plan.Window(self.plan, own, *ordering)
        if qualify:
            self._filter(qualify)
        values = [self._lifted(value) for _, value in self.outputs]
        order, unique_keys = self._lifted_order(order), list(map(self._lifted, unique_keys))
        relation = Relation(self.plan, [name for name, _ in self.outputs], values)
        if distinct and not unique_keys:
            relation, order, unique_keys = _apply_distinct(relation, order)
        result = plan.Sort(relation.node, order) if order else relation.node
        result = plan.Unique(result, tuple(unique_keys)) if unique_keys else result
        return replace(relation, node=_limited(result, node, self.rows))

    def _group(self) -> None:
        measures = {ref: measure for measure, ref in self.summaries.measures.items()}
        read = refs_of([*self.keys, *(part for one in measures.values() for part in one.expressions)])
        rows = self.subqueries.attached(self.plan, read)
        self.plan = plan.Aggregate(rows, {ref: key for key, ref in self.keys.items()}, measures)
        self.ungrouped = refs_of(entry.expression for entry in self.scope) & plan.outputs(rows)
        self.keys = {key: ref for key, ref in self.keys.items() if key.refs}

    def _filter(self, predicate: Expression) -> None:
        predicate = self._lifted(predicate)
        self.plan = plan.Filter(self.plan, (predicate,))

    def _lifted(self, expression: Expression) -> Expression:
        """The expression over the groups, if there are any. Its subqueries are added to the plan."""

        def check(refs: frozenset[Ref]) -> None:
            if stray := refs & self.ungrouped:
                name = min(ref.name for ref in stray)
                raise ValueError(
                    f"column {name!r} must appear in GROUP BY or inside an aggregate such as MIN."
                )

        def over_groups(join: plan.Join) -> plan.Join:
            join = rebound(join, self.keys) if self.keys else join  # type: ignore[assignment]
            check(free_refs(join))
            return join

        lifted = substitute(expression, self.keys) if self.keys else expression
        check(lifted.refs)
        self.plan = self.subqueries.attached(self.plan, lifted.refs, over_groups)
        return lifted

    def _lifted_order(self, keys: Sequence[SortKey]) -> tuple[SortKey, ...]:
        return tuple(replace(key, expression=self._lifted(key.expression)) for key in keys)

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
        joins = self.subqueries.needed(self.plan, expression.refs)
        if used := expression.refs.union(*map(free_refs, joins)) & self.summaries.results:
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
        keys = (
            _by_position(one, self.outputs) or self.selected.get(one) or self.rows.bind(one) for one in nodes
        )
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


_FILTERS = ("having", "qualify")


def _apply_distinct(
    relation: Relation, order: tuple[SortKey, ...]
) -> tuple[Relation, tuple[SortKey, ...], list[Expression]]:
    """DISTINCT is a grouping, unless the order reads other columns: then each row's first copy is kept."""
    grouped = _distinct(relation)
    refs = {value: ref for value, ref in zip(relation.values, grouped.values, strict=True) if value.refs}
    keys = tuple(replace(key, expression=substitute(key.expression, refs)) for key in order)
    if all(key.expression.refs <= plan.outputs(grouped.node) for key in keys):
        return grouped, keys, []
    return relation, order, list(relation.values)
