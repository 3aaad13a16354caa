"""Bind aggregates and window functions.

Each becomes an expression of new columns at once, and the caller adds the nodes that compute those columns.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.logical.expressions import Expression, Ref, refs_of
from tpuapps.db.logical.measures import Measure, SortKey, WindowFunction
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.aggregate_functions import AGGREGATES, Use
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.expressions.window_functions import WINDOW_FUNCTIONS, Over, frame_of
from tpuapps.db.sql.scope import check_clauses, unsupported

# DuckDB's names for sqlglot's classes, where they differ by more than underscores.
_NAMES = {
    **{name.replace("_", ""): name for name in (*AGGREGATES, *WINDOW_FUNCTIONS)},
    **{"logicaland": "bool_and", "logicalor": "bool_or", "variancepop": "var_pop", "argmax": "arg_max"},
    **{"bitwiseandagg": "bit_and", "bitwiseoragg": "bit_or", "bitwisexoragg": "bit_xor", "argmin": "arg_min"},
    "approxdistinct": "approx_count_distinct",
}
_MODIFIERS = exp.Filter | exp.IgnoreNulls | exp.RespectNulls | exp.WithinGroup
Ordering = tuple[tuple[Expression, ...], tuple[SortKey, ...]]  # a window's partition and order


def sort_key(node: exp.Expression, expression: Expression) -> SortKey:
    check_clauses(node, "this", "desc", "nulls_first")
    return SortKey(enums.rank(expression), bool(node.args.get("desc")), bool(node.args.get("nulls_first")))


def _function(node: exp.Expression) -> exp.Expression:
    return _function(node.this) if isinstance(node, _MODIFIERS) else node


def _name(node: exp.Expression) -> str:
    function = _function(node)
    if isinstance(function, exp.Anonymous):
        return function.name.lower()
    name = _NAMES.get(function.key, "") if isinstance(function, exp.Func) else ""
    return f"{name}_null" if function.args.get("include_nulls") else name


def aggregate_name(node: exp.Expression) -> str | None:
    return name if (name := _name(node)) in AGGREGATES else None


def refuse_summaries(binder: Binder, node: exp.Expression) -> None:
    if isinstance(node, exp.Window) or aggregate_name(node):
        raise ValueError(
            f"{node.sql(dialect='duckdb')} cannot stand in WHERE, ON, GROUP BY or inside an aggregate. "
            "Filter aggregates with HAVING and windows with QUALIFY, or use a subquery."
        )


@dataclass
class Summaries:
    """The aggregates and windows of one SELECT. `rows` binds the arguments of aggregates."""

    rows: Binder
    named_windows: Mapping[str, exp.Window]
    measures: dict[Measure, Ref] = field(default_factory=dict)
    windows: dict[Ordering, dict[WindowFunction, Ref]] = field(default_factory=dict)

    def bind(self, binder: Binder, node: exp.Expression) -> Expression | None:
        if isinstance(node, exp.Window):
            return self._window(binder, node)
        if aggregate_name(node) is None:
            return None

        def measured(measure: Measure) -> Ref:
            if refs_of(measure.expressions) & self.results:
                raise ValueError(
                    f"aggregates cannot be nested, in {node.sql(dialect='duckdb')}. Use a subquery."
                )
            return self.measures.setdefault(measure, Ref(str(measure), measure.type))

        return _aggregate(self.rows, _Syntax.of(node), measured)

    @property
    def window_results(self) -> frozenset[Ref]:
        return frozenset(ref for functions in self.windows.values() for ref in functions.values())

    @property
    def results(self) -> frozenset[Ref]:
        return self.window_results.union(self.measures.values())

    def _window(self, binder: Binder, node: exp.Window) -> Expression:
        check_clauses(node, "this", "partition_by", "order", "spec", "alias", "over")
        clauses = self._clauses(node, seen=())
        rows = (
            one.expressions if isinstance(one, exp.Tuple) else [one]
            for one in clauses.get("partition_by", [])
        )
        partition = tuple(binder.bind(one) for row in rows for one in row)
        order = _order(binder, clauses["order"].expressions if "order" in clauses else [])
        syntax, frame = _Syntax.of(node.this), frame_of(binder, clauses.get("spec"), order)

        def windowed(one: WindowFunction) -> Ref:
            if (
                refs_of([*one.expressions, *partition, *(key.expression for key in order)])
                & self.window_results
            ):
                raise ValueError(
                    f"windows cannot be nested, in {node.sql(dialect='duckdb')}. Use a subquery."
                )
            return self.windows.setdefault((partition, order), {}).setdefault(one, Ref(str(one), one.type))

        def measured(measure: Measure) -> Ref:
            return windowed(
                WindowFunction(**{x.name: getattr(measure, x.name) for x in fields(measure)}, frame=frame)
            )

        is_plain = not syntax.where and not syntax.is_distinct
        if syntax.name in WINDOW_FUNCTIONS and is_plain:
            over = Over(
                syntax.name, windowed, frame, _order(binder, syntax.order), order, syntax.ignores_nulls
            )
            return _entered(
                WINDOW_FUNCTIONS[syntax.name], over, syntax, list(map(binder.bind, syntax.arguments))
            )
        if syntax.name not in AGGREGATES:
            raise unsupported(node, f"the window function {node.this.sql(dialect='duckdb')}")
        return _aggregate(binder, syntax, measured)

    def _clauses(self, node: exp.Window, seen: tuple[str, ...]) -> dict[str, Any]:
        own = {key: value for key, value in node.args.items() if value}
        name = node.text("alias").lower()
        if not name:
            return own
        if name not in self.named_windows or name in seen:
            raise KeyError(f"there is no window {name!r}. Define it with WINDOW {name} AS (...).")
        return self._clauses(self.named_windows[name], (*seen, name)) | own


@dataclass
class _Syntax:
    """The parts of a call, which sqlglot nests in several ways."""

    node: exp.Expression
    name: str
    arguments: list[exp.Expression] = field(default_factory=list)
    order: list[exp.Expression] = field(default_factory=list)
    where: exp.Expression | None = None
    is_distinct: bool = False
    ignores_nulls: bool = False

    @staticmethod
    def of(node: exp.Expression) -> _Syntax:
        syntax = _Syntax(node, _name(node))
        while isinstance(node, _MODIFIERS):
            syntax.ignores_nulls |= isinstance(node, exp.IgnoreNulls)
            if isinstance(node, exp.Filter):
                syntax.where = node.expression.this
            elif isinstance(node, exp.WithinGroup):
                syntax.order = node.expression.expressions
                if syntax.name not in ("percentile_cont", "percentile_disc", "mode") or len(syntax.order) > 1:
                    raise unsupported(syntax.node, f"this WITHIN GROUP after {syntax.name.upper()}")
                syntax.arguments.append(syntax.order[0].this)
            node = node.this
        for key in ["expressions"] if isinstance(node, exp.Anonymous) else node.arg_types:
            syntax._add(node.args.get(key))
        return syntax

    def _add(self, part: Any) -> None:
        if isinstance(part, list):
            for one in part:
                self._add(one)
        elif isinstance(part, exp.Order):
            self.order = part.expressions
            self._add(part.this)
        elif isinstance(part, exp.Distinct):
            self.is_distinct = True
            self._add(part.expressions)
        elif isinstance(part, exp.IgnoreNulls | exp.RespectNulls):
            self.ignores_nulls = isinstance(part, exp.IgnoreNulls)
            self._add(part.this)
        elif isinstance(part, exp.Expression):
            self.arguments.append(part)


def _order(binder: Binder, items: list[exp.Expression]) -> tuple[SortKey, ...]:
    return tuple(sort_key(item, binder.bind(item.this)) for item in items)


def _entered(
    entry: Callable[..., Expression], use: Any, syntax: _Syntax, arguments: list[Expression]
) -> Expression:
    try:
        inspect.signature(entry).bind(use, *arguments)
    except TypeError as error:
        if "missing" in str(error):
            raise ValueError(f"{syntax.name.upper()} lacks an argument.") from None
        raise unsupported(syntax.node, f"{syntax.name.upper()} of {len(arguments)} arguments") from None
    return entry(use, *arguments)


def _aggregate(binder: Binder, syntax: _Syntax, measured: Callable[[Measure], Expression]) -> Expression:
    if syntax.ignores_nulls and syntax.name != "any_value":
        raise unsupported(syntax.node, "IGNORE NULLS in an aggregate")
    nodes, where = syntax.arguments, syntax.where and binder.condition(syntax.where)
    use = Use(syntax.name, measured, where, order=_order(binder, syntax.order))
    if syntax.name == "count" and len(nodes) == 1 and (nodes[0].is_star or isinstance(nodes[0], exp.Tuple)):
        if nodes[0].is_star and (syntax.is_distinct or not isinstance(nodes[0], exp.Star)):
            raise unsupported(syntax.node, "this * in COUNT")
        # A row of values is never null.
        row = tuple(map(binder.bind, nodes[0].expressions))
        return AGGREGATES["count"](replace(use, distinct=row) if syntax.is_distinct else use)
    arguments = list(map(binder.bind, nodes))
    if syntax.is_distinct:
        if not refs_of(key.expression for key in use.order) <= refs_of(arguments):
            raise ValueError(f"with DISTINCT, {syntax.name.upper()} can only be ordered by its arguments.")
        use = replace(use, distinct=tuple(arguments))
    return _entered(AGGREGATES[syntax.name], use, syntax, arguments)
