"""Table functions: range, generate_series and unnest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sqlglot import exp

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import Batch, Bound, Source
from tpuapps.db.columns.types import BIGINT, DOUBLE, INTERVAL, NULL, TIMESTAMP, Type
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.functions.binding import is_text
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref
from tpuapps.db.logical.measures import Measure
from tpuapps.db.sql import sets
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.scope import Relation, check_clauses, one_row, unsupported
from tpuapps.db.sql.syntax import parsing
from tpuapps.db.sql.tables import constants
from tpuapps.runtime import spans

MAX_ROWS = 1 << 36
MAX_MONTHS = 120_000
_SHORTEST_MONTH = 28 * 86_400_000_000
_LATE_DAY = "a series of months that starts at a column's value cannot start after the 28th of a month."


@dataclass(frozen=True, eq=False)
class Counting(Source):
    """The integers `start`, `start + step` and so on, and their numbers from `first` on."""

    name: str
    rows: int
    types: Mapping[str, Type]
    start: int
    step: int
    first: int = 1

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        lines = {"value": (self.start, self.step), "ordinality": (self.first, 1)}
        words = {
            name: np.arange(self.rows, dtype=np.int64) * lines[name][1] + lines[name][0] for name in names
        }
        return [Batch(self.rows, {name: Chunk(self.types[name], (words[name],)) for name in names})]

    def split(self, names: Sequence[str], bounds: Sequence[Bound], rows: int) -> Sequence[Source]:
        return [
            replace(
                self,
                rows=s.stop - s.start,
                start=self.start + s.start * self.step,
                first=self.first + s.start,
            )
            for s in spans(self.rows, rows)
        ]


def _counting(type_: Type, start: int, step: int, rows: int) -> Relation:
    if rows > MAX_ROWS:
        raise ValueError(f"a series of {rows:,} rows is too long: the limit is {MAX_ROWS:,}.")
    return constants.scan(
        Counting("a series", max(rows, 0), {"value": type_, "ordinality": BIGINT}, start, step)
    )


def table_function(node: exp.Expression, context: Context, *, is_numbered: bool) -> Relation:
    name = "unnest"
    if isinstance(node, exp.Unnest | exp.Explode):
        given = [node.this] if isinstance(node, exp.Explode) else []
        if len(given := given + node.expressions) != 1:
            raise unsupported(node, "UNNEST of several lists")
        (listed,) = given
        relation = (_series if isinstance(listed, exp.GenerateSeries) else _items)(listed, context)
    elif isinstance(node, exp.GenerateSeries):
        name, relation = (
            "range" if node.args.get("is_end_exclusive") else "generate_series",
            _series(node, context),
        )
    else:
        raise unsupported(node, f"the table function {node.sql(dialect='duckdb').partition('(')[0].upper()}")
    return Relation(
        relation.node, [name, "ordinality"][: 1 + is_numbered], relation.values[: 1 + is_numbered]
    )


def _items(node: exp.Expression, context: Context) -> Relation:
    given = context.parameters[node.name.lower()] if isinstance(node, exp.Placeholder) else None
    if parsing.is_list(given):
        values = {f"item {place}": value for place, value in enumerate(given)}  # type: ignore[arg-type]
        items: list[exp.Expression] = [exp.Placeholder(this=name) for name in values]
        context = replace(context, parameters=values)
    elif isinstance(node, exp.Array):
        items = [item.copy() for item in node.expressions]
    else:
        return _elements(node, context)
    numbers = [exp.cast(exp.Literal.number(place + 1), "bigint") for place in range(len(items))]
    rows = [exp.Tuple(expressions=list(pair)) for pair in zip(items, numbers, strict=True)]
    return sets.values(rows, context) if rows else _counting(BIGINT, 0, 1, 0)


def _elements(node: exp.Expression, context: Context) -> Relation:
    """Of a list that is computed or stored."""
    lists, one = context.known(node), Literal(1, BIGINT)
    if lists.type.kind != "other":
        raise TypeError(f"UNNEST needs a list, but {node.sql(dialect='duckdb')} is {lists.type}.")
    places = _lateral(node, one, call("length", lists), one, True, context)
    return replace(places, values=[call("list_extract", lists, places.values[1]), places.values[1]])


def _series(node: exp.Expression, context: Context) -> Relation:
    check_clauses(node, "start", "end", "step", "is_end_exclusive")
    if not node.args.get("end"):
        raise ValueError("a series needs its end: range(stop), or range(start, stop, step).")
    start, stop, step = (
        context.known(node.args.get(key) or exp.Literal.number(1)) for key in ("start", "end", "step")
    )
    kinds = {one.type.kind for one in (start, stop, step) if one.type != NULL and not is_text(one)}
    if kinds <= {"integer"}:
        type_, step = BIGINT, cast(step, BIGINT)
    elif kinds <= {"date", "timestamp", "interval", "months"} and step.type.kind not in ("date", "timestamp"):
        type_ = replace(TIMESTAMP, zone=start.type.zone or stop.type.zone)
        step = cast(step, INTERVAL) if is_text(step) else step
    else:
        raise TypeError(
            f"{node.sql(dialect='duckdb')} needs integers, or two dates or timestamps and an INTERVAL."
        )
    start, stop = cast(start, type_), cast(stop, type_)
    if any(isinstance(one, Literal) and one.value is None for one in (start, stop, step)):
        return _counting(type_, 0, 1, 0)
    if not isinstance(step, Literal):
        raise unsupported(node, "a step that reads a column, or has both months and days,")
    if not step.value:
        raise ValueError(f"the step of {node.sql(dialect='duckdb')} must not be 0.")
    has_end = not node.args.get("is_end_exclusive")
    if not (isinstance(start, Literal) and isinstance(stop, Literal)):
        return _lateral(node, start, stop, step, has_end, context)
    end = stop.value + has_end * (1 if step.value > 0 else -1)
    if step.type.kind != "months":
        ticks = cast(step, BIGINT if type_ == BIGINT else INTERVAL)
        assert isinstance(ticks, Literal)
        return _counting(type_, start.value, ticks.value, -((start.value - end) // ticks.value))
    # Each step starts from the last, so a day that one month lacks stays lost.
    times: list[int] = []
    while isinstance(start, Literal) and (end - start.value) * step.value > 0:
        if len(times) == MAX_MONTHS:
            raise ValueError(f"a series of months is limited to {MAX_MONTHS:,} rows.")
        times.append(start.value)
        start = call("add", start, step)
    numbers = BIGINT, range(1, len(times) + 1)
    return constants.table("a series", ["value", "ordinality"], [(type_, times), numbers])


def _lateral(
    node: exp.Expression, start: Expression, stop: Expression, step: Literal, has_end: bool, context: Context
) -> Relation:
    """The ends read the tables before it. Each of their rows takes the first few of the longest's numbers."""
    if start.type == BIGINT:
        span, least = call("sub", cast(stop, DOUBLE), cast(start, DOUBLE)), step.value
    else:
        span = call("date_diff", literal("microsecond"), start, stop)
        least = step.value * (_SHORTEST_MONTH if step.type.kind == "months" else 1)
    # Enough steps, though perhaps too many: the exact test follows.
    steps = cast(call("add", call("floor", call("truediv", span, literal(least))), literal(1)), BIGINT)
    most = Ref("steps", BIGINT)
    (chunk,) = context.fetch(
        plan.Aggregate(context.before or one_row(), {}, {most: Measure("max", steps)}), [most], node
    )
    numbers = _counting(BIGINT, 0, 1, (chunk.to_arrow()[0].as_py() or 0) + 1)
    value = call("add", start, call("mul", step, numbers.values[0]))
    if step.type.kind == "months":
        is_late = call("gt", call("day", start), literal(28))
        value = call("case", is_late, Call("error", (), value.type, _LATE_DAY), value)
    is_inside = call(("l" if step.value > 0 else "g") + "te"[has_end], value, stop)
    rows = plan.Filter(numbers.node, (call("le", numbers.values[0], steps), is_inside))
    return Relation(rows, numbers.names, [value, numbers.values[1]])
