"""Bind one SELECT with all its clauses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT
from tpuapps.db.functions import call
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, column_for, refs_of, substitute
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.logical.rules.decorrelation import free_refs, rebound
from tpuapps.db.sql import endings, grouping, sets, stars
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.expressions.summaries import Summaries
from tpuapps.db.sql.scope import (
    Entry,
    Outputs,
    Relation,
    Side,
    check_clauses,
    find,
    one_row,
    unsupported,
    visible,
)
from tpuapps.db.sql.syntax.naming import default_name
from tpuapps.db.sql.tables import samples, series
from tpuapps.db.sql.tables.sources import bind_from

_CLAUSES = ("expressions", "distinct", "joins", "sample", "where", "group", "having", "windows", "qualify")
_FILTERS = ("having", "qualify")
_GROUPING = ("grouping", "groupingid", "grouping_id")


class Select:
    """The clauses are bound in the order in which SQL applies them."""

    def __init__(self, node: exp.Select, context: Context) -> None:
        check_clauses(node, *_CLAUSES, "from_", "with_", *endings.CLAUSES)
        self.node, self.context = node, context
        source = node.args.get("from_")
        side = bind_from(source.this, node.args.get("joins") or [], context) if source else (one_row(), [])
        rows, self.scope = _apart(*side) if grouping.has_sets(node.args.get("group")) else side
        self.plan = samples.sampled(rows, node.args.get("sample"), context)
        self.outputs: Outputs = []
        self.aliases: Outputs = []  # the last comes first, since it hides the others
        # A subquery has new columns each time it is bound, so GROUP BY looks for it in the select list.
        self.selected: dict[exp.Expression, Expression] = {}
        self.rows = replace(context, before=self.plan).binder(self.scope, self._named)
        self.summaries = Summaries(
            self.rows, {one.name.lower(): one for one in node.args.get("windows") or []}
        )
        self.binder = replace(self.rows, special=self._special)
        self.subqueries = self.rows.subqueries
        self.keys: dict[Expression, Ref] = {}
        self.sets: Sequence[grouping.Keys] = ()
        self.groupings: dict[grouping.Keys, Ref] = {}
        self.constants: dict[Expression, Ref] = {}  # keys that are null in some grouping sets
        self.unnested: Relation | None = None
        self.ungrouped: frozenset[Ref] = frozenset()

    def _named(self, name: str) -> Expression | None:
        return endings.named(self.aliases, name) or endings.named(self.outputs, name)

    def _output(self, node: exp.Expression) -> Expression | None:
        return self._named(node.name) if isinstance(node, exp.Column) and not node.table else None

    def _special(self, binder: Binder, node: exp.Expression) -> Expression | None:
        if (node.name.lower() if isinstance(node, exp.Anonymous) else node.key) in _GROUPING:
            if not 0 < len(node.expressions) < 64 or not self.node.args.get("group"):
                raise ValueError("GROUPING takes 1 to 63 of the keys of a GROUP BY.")
            arguments = tuple(map(self.rows.bind, node.expressions))
            return self.groupings.setdefault(arguments, Ref(default_name(node), BIGINT))
        if isinstance(node, exp.Explode):
            if self.unnested:
                raise unsupported(node, "a second UNNEST in one SELECT")
            beside = self.context.beside((self.plan, self.scope))
            self.unnested = series.table_function(node, beside, is_numbered=False)
            return self.unnested.values[0]
        return self.context.special(self.scope, binder, node) or self.summaries.bind(binder, node)

    def bind(self) -> Relation:
        node, summaries = self.node, self.summaries
        for item in node.expressions:
            for one in stars.items(item, self.scope, self.rows):
                self._add_output(one)
        if not self.outputs:
            raise ValueError("SELECT names no columns.")
        if where := node.args.get("where"):
            terms = list(map(self.rows.condition, stars.expanded(where.this, self.scope, self.rows)))
            condition = call("and", *terms) if terms[1:] else terms[0]
            self.plan = self.subqueries.filtered(self.plan, self._row_wise(condition, "WHERE"))
        if group := node.args.get("group"):
            self.sets = self._grouping_sets(group)
            self.keys = {key: column_for(key) for keys in self.sets for key in keys}

        late = self.binder.with_columns(self._late_column)
        having, qualify = (
            late.condition(node.args[key].this) if node.args.get(key) else None for key in _FILTERS
        )
        order = endings.sort_keys(node, self._output, self.outputs, self.scope, late)
        distinct = node.args.get("distinct")
        distinct_on = distinct.args["on"].expressions if distinct and distinct.args.get("on") else []
        unique_keys = [
            endings.by_position(key, self.outputs) or self._output(key) or late.bind(key)
            for item in distinct_on
            for key in stars.expanded(item, self.scope, late)
        ]

        # GROUP BY ALL finds no key among constants, and without an aggregate then groups nothing.
        if (group and not _groups_by_all(group)) or self.keys or having or summaries.measures:
            self._group()
            order = tuple(
                replace(key, expression=self.constants.get(key.expression, key.expression)) for key in order
            )
        if having:
            if having.refs & summaries.window_results:
                raise ValueError("HAVING cannot filter on a window function. Use QUALIFY.")
            self._filter(having)
        for (partition, keys), functions in summaries.windows.items():
            own = {ref: one.mapped(self._lifted) for one, ref in functions.items()}
            ordering = tuple(map(self._lifted, partition)), self._lifted_order(keys)
            self.plan = plan.Window(self.plan, own, *ordering)
        if qualify:
            self._filter(qualify)
        if self.unnested:
            if self.ungrouped or self.keys or summaries.results:
                raise unsupported(node, "UNNEST beside aggregates or windows")
            self.plan = plan.Join(self.plan, self.unnested.node, "inner", is_ordered=True)
        values = [self._lifted(self.constants.get(value, value)) for _, value in self.outputs]
        order, unique_keys = self._lifted_order(order), list(map(self._lifted, unique_keys))
        relation = Relation(self.plan, [name for name, _ in self.outputs], values)
        if self.subqueries.row_numbers:  # so that a lateral subquery draws anew for each row that it reads
            relation = relation.computed()
        if distinct and not unique_keys:
            relation, order, unique_keys = _apply_distinct(relation, order)
        result = plan.Sort(relation.node, order) if order else relation.node
        result = plan.Unique(result, tuple(unique_keys)) if unique_keys else result
        return replace(relation, node=endings.limited(result, node, self.context))

    def _group(self) -> None:
        measures = {ref: measure for measure, ref in self.summaries.measures.items()}
        read = refs_of([*self.keys, *(part for one in measures.values() for part in one.expressions)])
        rows = self.subqueries.attached(self.plan, read)
        keys, groupings = ({ref: key for key, ref in own.items()} for own in (self.keys, self.groupings))
        self.plan = grouping.grouped(rows, keys, measures, self.sets, groupings)  # type: ignore[arg-type]
        self.constants = {key: ref for key, ref in self.keys.items() if not key.refs and self.sets[1:]}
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

        def over_groups(step: plan.Node) -> plan.Node:
            step = rebound(step, self.keys) if self.keys else step
            check(free_refs(step))
            return step

        lifted = substitute(expression, self.keys) if self.keys else expression
        check(lifted.refs)
        self.plan = self.subqueries.attached(self.plan, lifted.refs, over_groups)
        return lifted

    def _lifted_order(self, keys: Sequence[SortKey]) -> tuple[SortKey, ...]:
        return tuple(replace(key, expression=self._lifted(key.expression)) for key in keys)

    def _add_output(self, item: Entry | exp.Expression) -> None:
        if isinstance(item, Entry):
            self.outputs.append((item.name, item.expression))
            return
        value, inner = self.binder.bind(item.unalias()), item.unnest()
        if isinstance(item, exp.Alias):
            name = item.alias
            self.aliases.insert(0, (name, value))
        elif isinstance(inner, exp.PositionalColumn):
            name = visible(self.scope)[int(inner.name) - 1].name
        else:
            entry = find(self.scope, inner.name, inner.table) if isinstance(inner, exp.Column) else None
            name = entry.name if entry and entry.name.lower() == inner.name.lower() else default_name(item)
        self.outputs.append((name, value))
        if self.node.args.get("group") and item.find(exp.Select):
            self.selected[item.unalias()] = value

    @property
    def _results(self) -> frozenset[Ref]:
        """The columns that exist only after grouping."""
        unnested = plan.outputs(self.unnested.node) if self.unnested else ()
        return self.summaries.results.union(self.groupings.values(), unnested)

    def _row_wise(self, expression: Expression, clause: str) -> Expression:
        joins = self.subqueries.needed(self.plan, expression.refs)
        if used := expression.refs.union(*map(free_refs, joins)) & self._results:
            raise ValueError(f"{clause} cannot use {next(iter(used))}. Use HAVING, QUALIFY or a subquery.")
        return expression

    def _grouping_sets(self, group: exp.Expression) -> Sequence[grouping.Keys]:
        def keys(item: exp.Expression) -> list[Expression]:
            found = (
                endings.by_position(one, self.outputs) or self.selected.get(one) or self.rows.bind(one)
                for one in stars.expanded(item, self.scope, self.rows)
            )
            return [self._row_wise(key, "GROUP BY") for key in found]

        if not _groups_by_all(group):
            return grouping.grouping_sets(group, keys)
        check_clauses(group, "all" if group.args.get("all") else "expressions")
        varying = (value for _, value in self.outputs if value.refs - self.subqueries.row_numbers)
        return [tuple(value for value in varying if not value.refs & self._results)]

    def _late_column(self, node: exp.Column) -> Expression:
        """After grouping, a name means an output unless it is a column that was grouped on."""
        output = self._output(node)
        if output is None:
            return self.rows.column(node)
        columns = [
            entry.expression for entry in visible(self.scope) if entry.name.lower() == node.name.lower()
        ]
        grouped = self.keys or self.summaries.measures
        return columns[0] if len(columns) == 1 and (columns[0] in self.keys or not grouped) else output


def _groups_by_all(group: exp.Expression) -> bool:
    return bool(group.args.get("all")) or group.expressions == [exp.Star()]


def _apart(node: plan.Node, scope: list[Entry]) -> Side:
    """With a column for each name, since a grouping set may make one null and not another of equal value."""
    refs = {(one.name, one.expression): Ref(one.name, one.expression.type) for one in scope}
    node = plan.Compute(node, {ref: value for (_, value), ref in refs.items()})
    return node, [replace(one, expression=refs[one.name, one.expression]) for one in scope]


def _apply_distinct(
    relation: Relation, order: tuple[SortKey, ...]
) -> tuple[Relation, tuple[SortKey, ...], list[Expression]]:
    """DISTINCT is a grouping, unless the order reads other columns: then each row's first copy is kept."""
    grouped = sets.distinct(relation)
    refs = {value: ref for value, ref in zip(relation.values, grouped.values, strict=True) if value.refs}
    keys = tuple(replace(key, expression=substitute(key.expression, refs)) for key in order)
    if all(key.expression.refs <= plan.outputs(grouped.node) for key in keys):
        return grouped, keys, []
    return relation, order, list(relation.values)
