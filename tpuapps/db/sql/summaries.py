"""Bind aggregates and window functions.

Each becomes a new column at once, and the caller adds the nodes that compute those columns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.query.expressions import Expression, Literal, Ref, call, refs_of
from tpuapps.db.query.plan import Frame, Measure, Node, SortKey, Window
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import check_clauses, is_date, unsupported

_AGGREGATES = {
    **{"sum": "sum", "count": "count", "avg": "mean", "mean": "mean", "min": "min", "max": "max"},
    **{"median": "median", "product": "prod", "logicaland": "all", "logicalor": "any", "anyvalue": "first"},
    **{"stddev": "std", "stddevsamp": "std", "stddevpop": "std", "variance": "var", "variancepop": "var"},
    **{"percentilecont": "quantile", "argmax": "idxmax", "argmin": "idxmin", "countif": "sum"},
}
_RANKINGS = {"rownumber": "row_number", "rank": "rank", "denserank": "dense_rank"}
_FRAMED = ("sum", "count", "size", "mean", "min", "max")


@dataclass(frozen=True)
class WindowCall:
    function: str
    arguments: tuple[Expression, ...]
    partition: tuple[Expression, ...]
    order: tuple[SortKey, ...]
    frame: Frame

    def node(self, child: Node, ref: Ref, lift: Callable[[Expression], Expression]) -> Window:
        arguments, partition = tuple(map(lift, self.arguments)), tuple(map(lift, self.partition))
        order = tuple(replace(key, expression=lift(key.expression)) for key in self.order)
        return Window(child, ref, self.function, arguments, partition, order, self.frame)


def sort_key(node: exp.Expression, expression: Expression) -> SortKey:
    check_clauses(node, "this", "desc", "nulls_first")
    return SortKey(expression, bool(node.args.get("desc")), bool(node.args.get("nulls_first")))


def _aggregate_name(node: exp.Expression) -> str | None:
    if isinstance(node, exp.Filter) or (isinstance(node, exp.IgnoreNulls) and node.this.key == "anyvalue"):
        return _aggregate_name(node.this)
    name = node.name.lower() if isinstance(node, exp.Anonymous) else node.key
    return name if name in _AGGREGATES else None


def refuse_summaries(binder: Binder, node: exp.Expression) -> None:
    if isinstance(node, exp.Window) or _aggregate_name(node):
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
    windows: dict[WindowCall, Ref] = field(default_factory=dict)

    def bind(self, binder: Binder, node: exp.Expression) -> Expression | None:
        if isinstance(node, exp.Window):
            window = self._window(binder, node)
            keeps_type = window.function in ("lag", "lead", "min", "max")
            ref = Ref(window.function, keeps_type and is_date(window.arguments[0]))
            return self.windows.setdefault(window, ref)
        if _aggregate_name(node) is None:
            return None
        measure = _measure(self.rows, node)
        if refs_of(measure.expressions) & self.results:
            raise ValueError(f"aggregates cannot be nested, in {node.sql(dialect='duckdb')}. Use a subquery.")
        keeps_type = measure.function in ("min", "max", "first", "idxmin", "idxmax")
        ref = Ref(str(measure), keeps_type and is_date(measure.expressions[0]))
        return self.measures.setdefault(measure, ref)

    @property
    def results(self) -> frozenset[Ref]:
        return frozenset([*self.measures.values(), *self.windows.values()])

    def _window(self, binder: Binder, node: exp.Window) -> WindowCall:
        check_clauses(node, "this", "partition_by", "order", "spec", "alias", "over")
        clauses = self._clauses(node, seen=())
        partition = tuple(map(binder.bind, clauses.get("partition_by", [])))
        ordering = clauses["order"].expressions if "order" in clauses else []
        order = tuple(sort_key(item, binder.bind(item.this)) for item in ordering)
        function = node.this
        if function.key in _RANKINGS:
            check_clauses(function)
            return WindowCall(_RANKINGS[function.key], (), partition, order, Frame())
        if isinstance(function, exp.Lag | exp.Lead):
            offset = function.args.get("offset")
            steps = binder.whole_number(offset, f"the offset of {function.key.upper()}") if offset else 1
            steps *= -1 if isinstance(function, exp.Lag) else 1
            arguments = (binder.bind(function.this), binder.bind(function.args.get("default") or exp.Null()))
            return WindowCall(function.key, arguments, partition, order, Frame(steps, steps, peers=False))
        measure = _measure(binder, function) if _aggregate_name(function) else None
        if measure is None or measure.function not in _FRAMED or measure.distinct:
            raise unsupported(node, f"the window function {function.sql(dialect='duckdb')}")
        argument = measure.argument or Literal(1)
        if measure.where is not None:
            argument = call("case", measure.where, argument, Literal(None))
        name = "count" if measure.function == "size" else measure.function
        return WindowCall(name, (argument,), partition, order, _frame(binder, clauses.get("spec")))

    def _clauses(self, node: exp.Window, seen: tuple[str, ...]) -> dict[str, Any]:
        own = {key: value for key, value in node.args.items() if value}
        name = node.text("alias").lower()
        if not name:
            return own
        if name not in self.named_windows or name in seen:
            raise KeyError(f"there is no window {name!r}. Define it with WINDOW {name} AS (...).")
        return self._clauses(self.named_windows[name], (*seen, name)) | own


def _measure(binder: Binder, node: exp.Expression) -> Measure:
    if isinstance(node, exp.Filter):
        return replace(_measure(binder, node.this), where=binder.bind(node.expression.this))
    if isinstance(node, exp.IgnoreNulls):
        return _measure(binder, node.this)
    name = _aggregate_name(node)
    assert name is not None
    function = _AGGREGATES[name]
    if isinstance(node, exp.Anonymous):
        if len(node.expressions) != 1:
            raise ValueError(f"{name} takes one argument, not {len(node.expressions)}.")
        argument = node.expressions[0]
    else:
        check_clauses(node, "this", "expression", "big_int")
        argument = node.this
    if name == "count" and isinstance(argument, exp.Star | None):
        return Measure("size")
    distinct = isinstance(argument, exp.Distinct)
    if distinct:
        if len(argument.expressions) != 1:
            raise unsupported(node, "DISTINCT over several arguments")
        argument = argument.expressions[0]
    measure = Measure(function, binder.bind(argument), distinct and function not in ("min", "max"))
    if function in ("std", "var"):
        return replace(measure, options=(("ddof", 0 if name.endswith("pop") else 1),))
    if function in ("idxmin", "idxmax"):
        return replace(measure, by=binder.bind(node.expression))
    if function == "quantile":
        share = binder.bind(node.expression) if node.expression else None
        if not isinstance(share, Literal) or isinstance(share.value, str | None) or not 0 <= share.value <= 1:
            raise ValueError(f"{node.sql(dialect='duckdb')} needs a constant between 0 and 1.")
        return replace(measure, options=(("q", float(share.value)),))
    return measure


def _frame(binder: Binder, spec: exp.WindowSpec | None) -> Frame:
    if spec is None:
        return Frame()
    check_clauses(spec, "kind", "start", "start_side", "end", "end_side")
    counts_rows = str(spec.args["kind"]).upper() == "ROWS"
    bounds: list[int | None] = []
    for key in ("start", "end"):
        bound = spec.args.get(key) or "CURRENT ROW"
        if isinstance(bound, str):
            bounds.append(None if bound.upper() == "UNBOUNDED" else 0)
        elif counts_rows:
            rows = binder.whole_number(bound, "a window's frame")
            bounds.append(-rows if str(spec.args.get(f"{key}_side")).upper() == "PRECEDING" else rows)
        else:
            raise unsupported(spec, f"{str(spec.args['kind']).upper()} with an offset")
    return Frame(bounds[0], bounds[1], peers=not counts_rows)
