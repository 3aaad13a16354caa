"""SQL's aggregates, each as an expression of the plan's measures. One entry serves groups and windows.

@aggregate("geomean geometric_mean")
def _geomean(use, value): return call("exp", _avg(use, call("ln", value)))
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tpuapps.db.columns.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTEGER, NULL, TEXT, TIME, TIMESTAMP, Type
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.logical.expressions import Call, Expression, Literal
from tpuapps.db.logical.measures import KEEPING_NULLS, Measure, SortKey
from tpuapps.db.sql.expressions import enums

Entry = TypeVar("Entry", bound=Callable[..., Expression])
AGGREGATES: dict[str, Callable[..., Expression]] = {}
_ORDERED = ("first", "last", "first_value", "last_value", "mode", "list", "string_agg")
_BLIND_TO_REPEATS = ("min", "max", "bit_and", "bit_or")
_NULL, _ZERO, _ONE, _NAN = literal(None), literal(0), literal(1), literal(math.nan)


@dataclass(frozen=True)
class Use:
    """One call of an aggregate. `distinct` has the values that DISTINCT compares, and `where` the FILTER."""

    name: str
    measured: Callable[[Measure], Expression]
    where: Expression | None = None
    distinct: tuple[Expression, ...] = ()
    order: tuple[SortKey, ...] = ()

    def measure(self, function: str, value: Expression, **options: Any) -> Expression:
        if self.where is not None and (function in KEEPING_NULLS or "where" in options):
            options["where"] = call("and", self.where, options.get("where", self.where))
        elif self.where is not None:
            value = call("case", self.where, value, _NULL)  # unlike `where`, this leaves a sum mergeable
        if self.distinct and function not in _BLIND_TO_REPEATS:
            options |= {"distinct": True, "beside": tuple(one for one in self.distinct if one != value)}
        if function in _ORDERED:
            options.setdefault("order", self.order)
        return self.measured(Measure(function, value, **options))

    def refusal(self, wanted: str, value: Expression) -> TypeError:
        return TypeError(f"{self.name.upper()} needs {wanted}, but {value} is {value.type}. Use CAST.")

    def number(self, value: Expression) -> Expression:
        """Exact, or a DOUBLE."""
        if value.type.kind in ("null", "boolean"):
            return cast(value, INTEGER)
        if not value.type.is_number:
            raise self.refusal("numbers", value)
        return cast(value, DOUBLE) if value.type.kind == "float" else value

    def flags(self, value: Expression) -> Expression:
        if value.type.kind not in ("boolean", "null") and not value.type.is_number:
            raise self.refusal("true or false", value)
        return cast(value, BOOLEAN)


def aggregate(names: str) -> Callable[[Entry], Entry]:
    """Add `entry(use, *arguments)` under each of these names."""

    def add(entry: Entry) -> Entry:
        AGGREGATES.update(dict.fromkeys(names.split(), entry))
        return entry

    return add


def is_known(value: Expression) -> Expression:
    return call("not", call("is_null", value))


def _over(top: Expression, bottom: Expression) -> Expression:
    return call("truediv", top, bottom)


def _times(*factors: Expression) -> Expression:
    return functools.reduce(functools.partial(call, "mul"), [cast(one, DOUBLE) for one in factors])


def _less(count: Expression, fewer: int) -> Expression:
    return call("sub", count, literal(fewer))


def _if_above(value: Expression, least: int, result: Expression) -> Expression:
    return call("case", call("gt", value, literal(least)), result, _NULL)


@aggregate("count count_star")
def _count(use: Use, value: Expression | None = None) -> Expression:
    if value is None and use.where is None and not use.distinct:
        return use.measured(Measure("count"))
    return use.measure("count", value or _ONE)


@aggregate("count_if countif")
def _count_if(use: Use, value: Expression) -> Expression:
    return use.measure("sum", cast(use.flags(value), INTEGER))


@aggregate("sum")
def _sum(use: Use, value: Expression) -> Expression:
    if use.order and value.type.kind == "float":
        return _precise_sum(use, value)  # the order is only ever given for the sake of the digits
    return use.measure("sum", value if value.type.kind in ("interval", "months") else use.number(value))


@aggregate("fsum kahan_sum sumkahan")
def _precise_sum(use: Use, value: Expression) -> Expression:
    return use.measure("precise_sum", cast(use.number(value), DOUBLE))


@aggregate("avg mean")
def _avg(use: Use, value: Expression) -> Expression:
    if value.type.kind in ("date", "timestamp", "time"):
        return _mean_time(use, value)
    value = value if value.type.kind in ("interval", "months") else use.number(value)
    return _over(use.measure("sum", value), use.measure("count", value))


def _mean_time(use: Use, value: Expression) -> Expression:
    """The microseconds are summed as integers, since their total would soon overflow an interval."""
    start = Literal(0, TIME if value.type.kind == "time" else replace(TIMESTAMP, zone=value.type.zone))
    ticks = call("epoch_us", cast(value, start.type))
    count, total = use.measure("count", ticks), use.measure("sum", ticks)
    # DuckDB rounds to the nearest microsecond after 1970, and towards 1970 before it.
    half = call("case", call("gt", total, _ZERO), call("floordiv", _less(count, 1), literal(2)), _ZERO)
    mean = call("floordiv", call("add", total, half), count)
    return call("add", start, call("interval", cast(mean, BIGINT), option="microsecond"))


aggregate("favg")(lambda use, value: _over(_precise_sum(use, value), use.measure("count", value)))
aggregate("product")(lambda use, value: use.measure("product", cast(use.number(value), DOUBLE)))
aggregate("geomean geometric_mean")(lambda use, value: call("exp", _avg(use, call("ln", value))))
aggregate("min max")(lambda use, value: enums.in_order(functools.partial(use.measure, use.name), value))
aggregate("bool_and")(lambda use, value: use.measure("min", use.flags(value)))
aggregate("bool_or")(lambda use, value: use.measure("max", use.flags(value)))
aggregate("any_value")(lambda use, value: use.measure("first", value))
aggregate("first arbitrary")(lambda use, value: use.measure("first_value", value))
aggregate("mode")(lambda use, value: use.measure("mode", value))
aggregate("list array_agg")(lambda use, value: use.measure("list", value))
aggregate("entropy")(lambda use, value: call("coalesce", use.measure("entropy", value), literal(0.0)))


@aggregate("weighted_avg wavg")
def _weighted_avg(use: Use, value: Expression, weight: Expression) -> Expression:
    return _over(
        _sum(use, call("mul", value, weight)), _sum(use, call("case", is_known(value), weight, _ZERO))
    )


@aggregate("approx_count_distinct approx_quantile reservoir_quantile")
def _approximate(use: Use, *_: Expression) -> Expression:
    exact = "COUNT(DISTINCT x)" if "count" in use.name else "QUANTILE_DISC"
    raise UnsupportedQueryError(f"{use.name.upper()} is not supported. Use {exact}, which is exact.")


@aggregate("bit_and bit_or bit_xor")
def _bits(use: Use, value: Expression) -> Expression:
    if value.type.kind not in ("integer", "null"):
        raise use.refusal("integers", value)
    return use.measure(use.name, cast(value, BIGINT) if value.type == NULL else value)


@aggregate("last")
def _last(use: Use, value: Expression) -> Expression:
    """As in DuckDB, it is the first of the rows that tie for the last place."""
    backwards = tuple(SortKey(key.expression, not key.descending, not key.nulls_first) for key in use.order)
    return use.measure("first_value" if backwards else "last_value", value, order=backwards)


@aggregate("arg_min argmin min_by arg_min_null arg_min_nulls_last")
@aggregate("arg_max argmax max_by arg_max_null arg_max_nulls_last")
def _arg_extreme(use: Use, value: Expression, by: Expression, count: Expression | None = None) -> Expression:
    if count is not None:
        raise UnsupportedQueryError(f"{use.name.upper()} of several rows is not supported. Use ROW_NUMBER.")
    options: dict[str, Any] = {"order": (SortKey(enums.rank(by), "max" in use.name), *use.order)}
    if not use.name.endswith("nulls_last"):
        options["where"] = is_known(by)
    return use.measure("first_value" if "null" in use.name else "first", value, **options)


@aggregate("string_agg group_concat listagg")
def _string_agg(use: Use, value: Expression, separator: Expression | None = None) -> Expression:
    separator = cast(separator or literal(","), TEXT)
    if not isinstance(separator, Literal):
        raise ValueError(f"the separator of {use.name.upper()} must be a constant, not {separator}.")
    text = Literal(None, TEXT) if separator.value is None else cast(enums.as_text(value), TEXT)
    return use.measure("string_agg", text, separator=separator.value or "")


def _squares(count: Expression, squares: Expression) -> Expression:
    """One value has no spread, even if it is not finite."""
    return call("case", call("eq", count, _ONE), literal(0.0), squares)


@aggregate("var_samp variance var_pop stddev_samp stddev stddev_pop")
def _spread(use: Use, value: Expression) -> Expression:
    count, squares = (use.measure(name, use.number(value)) for name in ("count", "squares"))
    if use.name.endswith("_pop"):
        variance = _over(_squares(count, squares), count)
    else:
        variance = _if_above(count, 1, _over(squares, _less(count, 1)))
    return call("sqrt", variance) if use.name.startswith("stddev") else variance


@aggregate("sem")
def _sem(use: Use, value: Expression) -> Expression:
    count, squares = (use.measure(name, use.number(value)) for name in ("count", "squares"))
    return _over(call("sqrt", squares), count)


def _standardized(use: Use, value: Expression, moment: str, power: int) -> tuple[Expression, Expression]:
    """The count, and a mean power of the distances in standard deviations. It is null if they are all 0."""
    count, squares, own = (use.measure(name, use.number(value)) for name in ("count", "squares", moment))
    variance = _over(squares, count)
    ratio = _over(_over(own, count), _times(variance, variance if power == 4 else call("sqrt", variance)))
    failure = Call("error", (), DOUBLE, f"{use.name.upper()} is out of range. Filter out NaN and infinity.")
    return count, _if_above(squares, 0, call("case", call("isfinite", ratio), ratio, failure))


@aggregate("skewness")
def _skewness(use: Use, value: Expression) -> Expression:
    n, ratio = _standardized(use, value, "cubes", 3)
    return _if_above(n, 2, _times(_over(call("sqrt", _times(n, _less(n, 1))), _less(n, 2)), ratio))


@aggregate("kurtosis kurtosis_pop")
def _kurtosis(use: Use, value: Expression) -> Expression:
    n, ratio = _standardized(use, value, "fourths", 4)
    if use.name == "kurtosis_pop":
        return _if_above(n, 1, _less(ratio, 3))
    excess = call("sub", _times(_less(n, -1), ratio), _times(literal(3), _less(n, 1)))
    return _if_above(n, 3, _over(_times(_less(n, 1), excess), _times(_less(n, 2), _less(n, 3))))


class _Pairs:
    """The rows in which neither is null. Only the measures that a result reads are ever computed."""

    def __init__(self, use: Use, y: Expression, x: Expression) -> None:
        y, x = use.number(y), use.number(x)
        both = call("and", is_known(y), is_known(x))
        measure = functools.partial(use.measure, where=both)
        self.count, self.xy = measure("count", x), measure("products", x, other=y)
        self.xx, self.yy = (_squares(self.count, measure("squares", one)) for one in (x, y))
        self.mean_x, self.mean_y = (_over(measure("sum", one), self.count) for one in (x, y))
        self.slope = call("case", call("eq", self.xx, _ZERO), _NAN, _over(self.xy, self.xx))
        spread = _times(call("sqrt", self.xx), call("sqrt", self.yy))
        self.corr = call("case", call("eq", spread, _ZERO), _NAN, _over(self.xy, spread))


def _of_pairs(name: str, result: Callable[[_Pairs], Expression]) -> None:
    aggregate(name)(lambda use, y, x: result(_Pairs(use, y, x)))


_of_pairs("corr", lambda p: p.corr)
_of_pairs("covar_pop", lambda p: _over(p.xy, p.count))
_of_pairs("covar_samp", lambda p: _if_above(p.count, 1, _over(p.xy, _less(p.count, 1))))
_of_pairs("regr_count", lambda p: cast(p.count, Type("integer", 32, False)))
_of_pairs("regr_avgx", lambda p: p.mean_x)
_of_pairs("regr_avgy", lambda p: p.mean_y)
_of_pairs("regr_sxx", lambda p: p.xx)
_of_pairs("regr_syy", lambda p: p.yy)
_of_pairs("regr_sxy", lambda p: p.xy)
_of_pairs("regr_slope", lambda p: p.slope)
_of_pairs("regr_intercept", lambda p: call("sub", p.mean_y, _times(call("nullif", p.slope, _NAN), p.mean_x)))
_of_pairs(
    "regr_r2",
    lambda p: _if_above(p.xx, 0, call("case", call("eq", p.yy, _ZERO), _ONE, _times(p.corr, p.corr))),
)


def _share(use: Use, share: Expression) -> tuple[Expression, float]:
    """Its size, and its value with the sign that `Measure` takes. A descending order negates it."""
    share = cast(share, DOUBLE) if share.type == TEXT else share
    given = share.to_python() if isinstance(share, Literal) and share.type.is_number else None
    if given is None or not -1 <= given <= 1:
        raise ValueError(f"{use.name.upper()} needs a constant between 0 and 1, not {share}.")
    if use.order and use.order[0].descending:
        return (call("abs", share), -float(given)) if given else (_ONE, 1.0)
    return call("abs", share), float(given)


def _place(count: Expression, share: float) -> Expression:
    return call("mul", _less(count, 1), literal(abs(share)))


@aggregate("quantile_disc quantile percentile_disc")
def _quantile_disc(use: Use, value: Expression, share: Expression) -> Expression:
    size, signed = _share(use, share)

    def picked(value: Expression) -> Expression:
        count = use.measure("count", value)
        low, high = (use.measure("quantile", value, share=signed, is_upper=up) for up in (False, True))
        rank = _less(call("sub", count, call("floor", call("sub", count, call("mul", count, size)))), 1)
        return call("case", call("gt", rank, call("floor", _place(count, signed))), high, low)

    return enums.in_order(picked, value)


@aggregate("quantile_cont percentile_cont")
def _quantile_cont(use: Use, value: Expression, share: Expression) -> Expression:
    value = cast(value, DOUBLE) if value.type == NULL else value
    if not value.type.is_number and value.type.kind not in ("date", "timestamp", "time", "interval"):
        raise use.refusal("numbers or times", value)
    return _interpolated(use, "quantile", value, _share(use, share)[1])


@aggregate("median")
def _median(use: Use, value: Expression) -> Expression:
    if value.type.kind in ("text", "boolean", "other"):
        return enums.in_order(functools.partial(use.measure, "quantile"), value)
    return _quantile_cont(replace(use, order=()), value, literal(0.5))


@aggregate("mad")
def _mad(use: Use, value: Expression) -> Expression:
    value = cast(value, _between(value.type))
    if not value.type.is_number and value.type.kind not in ("timestamp", "time"):
        raise use.refusal("numbers or times", value)
    return _interpolated(use, "deviation", value, 0.5)


def _between(type_: Type) -> Type:
    """The type of what lies between two values."""
    return {"integer": DOUBLE, "null": DOUBLE, "date": TIMESTAMP}.get(type_.kind, type_)


def _interpolated(use: Use, function: str, value: Expression, share: float) -> Expression:
    low, high = (use.measure(function, value, share=share, is_upper=up) for up in (False, True))
    result = _between(low.type)
    low, high, place = cast(low, result), cast(high, result), _place(use.measure("count", value), share)
    part = call("sub", place, call("floor", place))
    if result.kind == "float":
        between = call("add", _times(low, call("sub", _ONE, part)), _times(high, part))
        return call("case", call("eq", low, high), low, cast(between, result))
    ends = [call("add", Literal(0, DATE), one) if result.kind == "time" else one for one in (high, low)]
    span = call("sub", *ends)
    if result.kind != "decimal":
        ticks = cast(call("round", _times(call("epoch_us", span), part)), BIGINT)
        step = (
            call("mul", span, part) if result.unit == "ns" else call("interval", ticks, option="microsecond")
        )
        return cast(call("add", low, step), result)
    # DuckDB cuts the digits that do not fit, towards zero.
    scale = literal(10.0**result.scale)
    units = call("mul", call("round", call("mul", span, scale)), part)
    down, up = (
        cast(call("add", low, cast(_over(call(way, units), scale), span.type)), result)
        for way in ("floor", "ceil")
    )
    return call("case", call("lt", down, _ZERO), up, down)
