"""Bind aggregates and window functions.

Each becomes an expression of new columns at once, and the caller adds the nodes that compute those columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT, BOOLEAN, DOUBLE, INTEGER, NULL, TIMESTAMP
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.logical.expressions import Expression, Literal, Ref, refs_of
from tpuapps.db.logical.measures import Frame, Measure, SortKey, WindowFunction
from tpuapps.db.sql import enums
from tpuapps.db.sql.scalars import Binder
from tpuapps.db.sql.scope import check_clauses, unsupported

# DuckDB's name for each of sqlglot's.
_AGGREGATES = {
    **{name: name for name in ("sum", "count", "avg", "min", "max", "median", "product")},
    **{"mean": "avg", "logicaland": "bool_and", "logicalor": "bool_or", "anyvalue": "any_value"},
    **{"stddev": "stddev_samp", "stddevsamp": "stddev_samp", "stddevpop": "stddev_pop"},
    **{"variance": "var_samp", "variancepop": "var_pop", "percentilecont": "quantile_cont"},
    **{"argmax": "arg_max", "argmin": "arg_min", "countif": "count_if"},
}
_RANKINGS = {"rownumber": "row_number", "rank": "rank", "denserank": "dense_rank"}
_ENDS = {"firstvalue": "first_value", "lastvalue": "last_value"}
Measuring = Callable[[Measure], Expression]
Ordering = tuple[tuple[Expression, ...], tuple[SortKey, ...]]  # a window's partition and order


def sort_key(node: exp.Expression, expression: Expression) -> SortKey:
    check_clauses(node, "this", "desc", "nulls_first")
    return SortKey(enums.rank(expression), bool(node.args.get("desc")), bool(node.args.get("nulls_first")))


def aggregate_name(node: exp.Expression) -> str | None:
    if isinstance(node, exp.Filter) or (isinstance(node, exp.IgnoreNulls) and node.this.key == "anyvalue"):
        return aggregate_name(node.this)
    return _AGGREGATES.get(node.name.lower() if isinstance(node, exp.Anonymous) else node.key)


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

        return _aggregate(self.rows, node, measured)

    @property
    def window_results(self) -> frozenset[Ref]:
        return frozenset(ref for functions in self.windows.values() for ref in functions.values())

    @property
    def results(self) -> frozenset[Ref]:
        return self.window_results.union(self.measures.values())

    def _window(self, binder: Binder, node: exp.Window) -> Expression:
        check_clauses(node, "this", "partition_by", "order", "spec", "alias", "over")
        clauses = self._clauses(node, seen=())
        partition = tuple(map(binder.bind, clauses.get("partition_by", [])))
        ordering = clauses["order"].expressions if "order" in clauses else []
        order = tuple(sort_key(item, binder.bind(item.this)) for item in ordering)
        function, frame = node.this, _frame(binder, clauses.get("spec"))

        def over(name: str, argument: Expression | None = None, frame: Frame = frame) -> Ref:
            if refs_of([argument, *partition, *(key.expression for key in order)]) & self.window_results:
                raise ValueError(
                    f"windows cannot be nested, in {node.sql(dialect='duckdb')}. Use a subquery."
                )
            one = WindowFunction(name, argument, frame)
            return self.windows.setdefault((partition, order), {}).setdefault(one, Ref(str(one), one.type))

        def measured(measure: Measure) -> Ref:
            if not measure.is_mergeable:
                raise unsupported(node, f"the window function {function.sql(dialect='duckdb')}")
            return over(measure.function, measure.argument)

        if function.key in _RANKINGS:
            check_clauses(function)
            return over(_RANKINGS[function.key])
        if function.key in _ENDS:
            check_clauses(function, "this")
            return over(_ENDS[function.key], binder.bind(function.this))
        if isinstance(function, exp.Lag | exp.Lead):
            offset, default = function.args.get("offset"), function.args.get("default")
            steps = binder.whole_number(offset, f"the offset of {function.key.upper()}") if offset else 1
            steps *= -1 if isinstance(function, exp.Lag) else 1
            row = Frame(steps, steps, peers=False)
            value = over("first_value", binder.bind(function.this), row)
            if default is None:
                return value
            is_inside = call("gt", over("count", None, row), literal(0))
            other = binder.bind(default)
            return call("case", is_inside, value, other if value.type == NULL else cast(other, value.type))
        if not aggregate_name(function):
            raise unsupported(node, f"the window function {function.sql(dialect='duckdb')}")
        return _aggregate(binder, function, measured)

    def _clauses(self, node: exp.Window, seen: tuple[str, ...]) -> dict[str, Any]:
        own = {key: value for key, value in node.args.items() if value}
        name = node.text("alias").lower()
        if not name:
            return own
        if name not in self.named_windows or name in seen:
            raise KeyError(f"there is no window {name!r}. Define it with WINDOW {name} AS (...).")
        return self._clauses(self.named_windows[name], (*seen, name)) | own


def _aggregate(binder: Binder, node: exp.Expression, measured: Measuring) -> Expression:
    """An aggregate of SQL in terms of the plan's measures."""
    name, where = aggregate_name(node), None
    assert name is not None
    if isinstance(node, exp.Filter):
        node, where = node.this, binder.condition(node.expression.this)
    node = node.this if isinstance(node, exp.IgnoreNulls) else node
    if isinstance(node, exp.Anonymous):
        if len(node.expressions) != 1:
            raise ValueError(f"{name} takes one argument, not {len(node.expressions)}.")
        argument = node.expressions[0]
    else:
        check_clauses(node, "this", "expression", "big_int")
        argument = node.this
    if distinct := isinstance(argument, exp.Distinct):
        if len(argument.expressions) != 1:
            raise unsupported(node, "DISTINCT over several arguments")
        argument = argument.expressions[0]
    counts_rows = name == "count" and isinstance(argument, exp.Star | None)
    if counts_rows and where is None:
        return measured(Measure("count"))
    value = literal(1) if counts_rows else binder.bind(argument)

    def measure(function: str, of: Expression, **options: Any) -> Expression:
        of = of if where is None else call("case", where, of, literal(None))
        return measured(Measure(function, of, distinct and function not in ("min", "max"), **options))

    match name:
        case "count":
            return measure(name, value)
        case "min" | "max":
            return enums.in_order(functools.partial(measure, name), value)
        case "any_value":
            return measure("first", value)
        case "arg_min" | "arg_max":
            return measure(
                "first" if name == "arg_min" else "last", value, by=enums.rank(binder.bind(node.expression))
            )
        case "bool_and" | "bool_or" | "count_if":
            if value.type.kind not in ("boolean", "null") and not value.type.is_number:
                raise TypeError(f"{name.upper()} needs true or false, but {value} is {value.type}.")
            flags = cast(value, BOOLEAN)
            if name == "count_if":
                return measure("sum", cast(flags, INTEGER))
            return measure("min" if name == "bool_and" else "max", flags)
        case "median" | "quantile_cont":
            share = 0.5 if name == "median" else binder.constant(node.expression or exp.Null())
            if share is None or not 0 <= share <= 1:
                raise ValueError(f"{node.sql(dialect='duckdb')} needs a constant between 0 and 1.")
            return _quantile(name, value, float(share), measure)
    if name == "avg" and value.type.kind in ("date", "timestamp"):
        return _mean_time(cast(value, replace(TIMESTAMP, zone=value.type.zone)), measure)
    if value.type.kind in ("null", "boolean"):
        value = cast(value, INTEGER)
    if not value.type.is_number and not (name in ("sum", "avg") and value.type.kind == "interval"):
        raise TypeError(f"{name.upper()} needs numbers, but {value} is {value.type}. Use CAST.")
    if value.type.kind == "float" or name not in ("sum", "avg"):
        value = cast(value, DOUBLE)
    if name in ("sum", "product"):
        return measure(name, value)
    count = measure("count", value)
    if name == "avg":
        return call("truediv", measure("sum", value), count)
    if name.endswith("_samp"):
        count = call("case", call("gt", count, literal(1)), call("sub", count, literal(1)), literal(None))
    variance = call("truediv", measure("squares", value), count)
    return call("sqrt", variance) if name.startswith("stddev") else variance


def _mean_time(value: Expression, measure: Callable[..., Expression]) -> Expression:
    """The microseconds are summed as integers, since their total would soon overflow an interval."""
    start, in_utc = Literal(0, value.type), Literal(0, TIMESTAMP)
    ticks = call("date_diff", in_utc, call("add", in_utc, call("sub", value, start)), option="microsecond")
    count = measure("count", ticks)
    mean = call("floordiv", call("add", measure("sum", ticks), call("floordiv", count, literal(2))), count)
    return call("add", start, call("interval", cast(mean, BIGINT), option="microsecond"))


def _quantile(name: str, value: Expression, share: float, measure: Callable[..., Expression]) -> Expression:
    kind = value.type.kind
    if kind in ("text", "boolean", "other", "months", "null"):
        if name != "median" and kind != "null":
            raise TypeError(f"{name.upper()} needs numbers or times, but {value} is {value.type}. Use CAST.")
        return enums.in_order(functools.partial(measure, "quantile", share=share), value)
    result = {"integer": DOUBLE, "date": TIMESTAMP}.get(kind, value.type)
    low, high = (cast(measure("quantile", value, share=share, is_upper=up), result) for up in (False, True))
    rank = call("mul", call("sub", measure("count", value), literal(1)), literal(share))
    span, part = call("sub", high, low), call("sub", rank, call("floor", rank))
    if kind != "decimal":
        return call(
            "case", call("eq", low, high), low, cast(call("add", low, call("mul", span, part)), result)
        )
    # DuckDB cuts the digits that do not fit, towards zero.
    scale = literal(10.0**result.scale)
    units = call("mul", call("round", call("mul", span, scale)), part)
    down, up = (
        cast(call("add", low, cast(call("truediv", call(way, units), scale), span.type)), result)
        for way in ("floor", "ceil")
    )
    return call("case", call("lt", down, literal(0)), up, down)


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
