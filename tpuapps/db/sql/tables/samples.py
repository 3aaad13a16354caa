"""USING SAMPLE, TABLESAMPLE and a LIMIT in percent."""

from __future__ import annotations

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT
from tpuapps.db.functions import call, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Literal, Ref
from tpuapps.db.logical.measures import Measure, SortKey, WindowFunction
from tpuapps.db.logical.rules.decorrelation import used_twice
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.scope import check_clauses, unsupported


def row_count(node: exp.Expression, what: str, context: Context) -> int | None:
    value = context.known(node)
    if not isinstance(value, Literal) or value.type.kind not in ("integer", "null"):
        raise ValueError(f"{what} must be a whole number, not {node.sql(dialect='duckdb')}.")
    if value.value is not None and value.value < 0:
        raise ValueError(f"{what} must not be negative, but is {value.value}.")
    return value.value


def share(percent: exp.Expression, context: Context) -> float:
    value = context.known(percent)
    number = value.to_python() if isinstance(value, Literal) and value.type.is_number else None
    if number is None or not 0 <= number <= 100:
        raise ValueError(f"a percentage must be a number from 0 to 100, not {percent.sql(dialect='duckdb')}.")
    return float(number) / 100


def first_share(node: plan.Node, part: float, start: int = 0, rounding: str = "floor") -> plan.Node:
    """So large a part of all the rows, from the row `start` on."""
    number, count = Ref("row", BIGINT), Ref("rows", BIGINT)
    node, copy, _ = used_twice(node)
    total = plan.Aggregate(copy, {}, {count: Measure("count")})
    # Unlike `Number`, a window starts again for each row of an enclosing query.
    numbered = plan.Window(plan.Limit(node, start, None), {number: WindowFunction("row_number")}, (), ())
    counted = plan.Join(numbered, total, "inner", is_ordered=True)
    return plan.Filter(counted, (call("le", number, call(rounding, call("mul", count, literal(part)))),))


def sampled(node: plan.Node, sample: exp.Expression | None, context: Context) -> plan.Node:
    """A reservoir has the exact size. The other methods take each row with the given chance."""
    if sample is None:
        return node
    check_clauses(sample, "method", "size", "percent", "seed")
    method, seed = sample.text("method").upper(), sample.args.get("seed")
    size, percent = sample.args.get("size"), sample.args.get("percent")
    if method not in ("", "RESERVOIR", "SYSTEM", "BERNOULLI") or not (size or percent):
        raise unsupported(sample, "this kind of sample")
    number = Ref("row", BIGINT)
    draw = context.draw(number, seed and row_count(seed, "a sample's seed", context))
    node = plan.Number(node, number)
    if percent and method != "RESERVOIR":
        return plan.Filter(node, (call("lt", draw, literal(share(percent, context))),))
    shuffled = plan.Sort(node, (SortKey(draw),))
    if percent:
        return first_share(shuffled, share(percent, context), rounding="round")
    return plan.Limit(shuffled, 0, row_count(size, "a sample's size", context))
