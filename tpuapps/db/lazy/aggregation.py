"""pandas' group-bys as plans: its reductions as measures, its dtypes, and its order of the groups."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns.frames import array_of
from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.functions import call
from tpuapps.db.functions.like_pandas import as_type, factored, nan_as_null
from tpuapps.db.lazy import kinds
from tpuapps.db.lazy.chain import Chain, through_frame
from tpuapps.db.lazy.kinds import OBJECT, Kind
from tpuapps.db.lazy.lowering import comparable, presence, rank
from tpuapps.db.lazy.operators import NoRule
from tpuapps.db.lazy.state import INT64, Binder, State, Value
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, calls_in, column_for
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.logical.plan import Node
from tpuapps.db.pandas.grouping import groupby
from tpuapps.db.pandas.reductions import Measures, or_neutral
from tpuapps.db.pandas.routing import unrouted

# The reductions that have measures, with the options that those model.
_OPTIONS = {
    **dict.fromkeys(
        ("size", "count", "nunique", "mean", "median", "min", "max", "first", "last", "any", "all"), ()
    ),
    **{"sum": ("min_count",), "prod": ("min_count",), "var": ("ddof",), "std": ("ddof",), "quantile": ("q",)},
}
_COUNTS = ("size", "count", "nunique")
_ARE_GROUPS_OBSERVED = int(pd.__version__.partition(".")[0]) >= 3


@dataclass(frozen=True, eq=False)
class Request:
    """pandas counts the rows of a nullable column in a nullable dtype, so even "size" may have a column."""

    name: Hashable
    column: Hashable
    function: Any
    options: tuple[tuple[str, Any], ...] = ()
    has_column: bool = True


def aggregated(
    chain: Chain,
    by: Sequence[Hashable],
    requests: Sequence[Request],
    options: Mapping[str, bool],
    binder: Binder,
) -> State:
    """A column for each request, and the keys as the index."""
    if all(isinstance(one.function, str) and one.function in _OPTIONS for one in requests):
        names = [*by, *(one.column for one in requests)]
        read = tuple((name, chain.column(name, "groupby", or_index=True)) for name in names)
        state = binder.once(requests, lambda: replace(chain, columns=read)).bound(binder)
        try:
            return _planned(binder, state, len(by), requests, options)
        except NoRule:
            pass

    def work() -> pd.DataFrame:
        strategy = "host" if binder.strategy == "host" else "auto"
        groups = groupby(chain.collect(binder), list(by), **options, strategy=strategy)
        results = [
            groups[one.column].agg(one.function, **dict(one.options)) if one.has_column else groups.size()
            for one in requests
        ]
        return pd.concat(results, axis=1)

    return through_frame(binder, (requests, "whole"), "aggregate a whole frame", work)


def _planned(
    binder: Binder, state: State, width: int, requests: Sequence[Request], options: Mapping[str, bool]
) -> State:
    keys, node = [comparable(key) for key in state.columns[:width]], state.plan
    is_listed = not options.get("observed", _ARE_GROUPS_OBSERVED) and any(x.kind.is_categorical for x in keys)
    # pandas finds the dtype of an index of objects from the keys that occur.
    is_listed |= any(x.kind.dtype == OBJECT and (x.kind.is_opaque or not x.kind.type.is_coded) for x in keys)
    if options["dropna"] and not is_listed:
        present = [call("not", call("is_null", key.expression)) for key in keys if key.kind.holds_nulls]
        node = plan.Filter(node, tuple(present)) if present else node
    measures = _Measures(node, binder.takes_factors)
    results = [measures.result(*pair) for pair in zip(requests, state.columns[width:], strict=True)]
    refs = {key.expression: column_for(key.expression) for key in keys}
    index = tuple(_as_label(key, refs[key.expression]) for key in keys)
    if options["sort"]:
        ranks = [key.expression if key.kind.is_opaque else rank(key) for key in index]
    else:
        number = state.order[0] if state.order else Ref("row", BIGINT)
        node, ranks = node if state.order else plan.Number(node, number), [measures.add("min", number)]  # type: ignore[arg-type]
    if (
        any(one.function in ("required", "pandas") for one in calls_in(*measures.arguments))
        and measures.joins
    ):
        node = plan.Limit(node, 0, None)  # no rule may try such a call on a row that has no partner
    node = plan.Aggregate(node, {ref: key for key, ref in refs.items()}, measures.by_ref)
    state = State(plan.Sort(node, tuple(map(SortKey, ranks))), tuple(value for value, _ in results), index)
    narrow = [dtype for _, dtype in results]
    if binder.is_dry or not (is_listed or any(dtype is not None for dtype in narrow)):
        return state

    def work() -> pd.DataFrame:
        groups = binder.frame(state)
        columns = [_narrowed(groups[place], dtype) for place, dtype in enumerate(narrow)]
        if is_listed:
            columns = [_listed(*pair, options) for pair in zip(columns, requests, strict=True)]
        return pd.concat(columns, axis=1)

    return through_frame(binder, (requests, "groups"), "settle the groups' dtypes", work)


def _as_label(key: Value, ref: Ref) -> Value:
    if key.kind.is_opaque:
        return Value(key.kind, ref, key.pool, ref)
    is_text = key.kind.dtype == OBJECT and key.kind.type.kind == "text"
    return Value(Kind(kinds.TEXT_DTYPE if is_text else key.kind.dtype, key.kind.type), ref)


def _narrowed(results: pd.Series, dtype: Any) -> pd.Series:
    """Sums keep a narrow dtype if all of them fit in it."""
    if dtype is None:
        return results
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return results.astype(dtype) if results.dropna().between(limits.min, limits.max).all() else results


def _listed(results: pd.Series, request: Request, options: Mapping[str, bool]) -> pd.Series:
    """With the empty groups, and pandas' labels. Each group has one row here, which its reduction keeps."""
    function = request.function
    levels = [results.index.get_level_values(level) for level in range(results.index.nlevels)]
    groups = results.reset_index(drop=True).groupby(levels, **options)
    if function in ("sum", "prod"):
        return groups.agg(function, min_count=min(dict(request.options).get("min_count", 0), 1))
    return groups.agg("sum" if function in _COUNTS else function if function in ("any", "all") else "first")


def _result_kind(kind: Kind, function: str) -> Kind:
    """The keys are out of order, since pandas 3.1 widens a mean of float32 only if they are sorted."""
    rows = kinds.sample(kind, 1, None if kind.holds_nulls and function in ("first", "last") else 1, 1)
    with unrouted():  # or `accelerate` would take this question for the user's work
        return kinds.kind_of(array_of(rows.groupby(np.array([1, 0, 1])).agg(function)))


_plain_result_kind = functools.lru_cache(maxsize=1024)(_result_kind)


class _Measures(Measures):
    """With the dtypes that pandas gives the results."""

    def __init__(self, node: Node, takes_factors: bool) -> None:
        self.joins = [part for part in plan.nodes_in(node) if isinstance(part, plan.Join)]
        self._takes_factors = takes_factors
        super().__init__()

    @property
    def arguments(self) -> list[Expression]:
        return [one for measure in self.by_ref.values() for one in measure.expressions]

    def add(self, function: str, argument: Expression | None = None, **options: Any) -> Expression:
        if function in ("sum", "count") and argument and not options and self._takes_factors:
            sides = (map(plan.outputs, plan.children(join)) for join in self.joins)
            if any(all(argument.refs & refs for refs in both) for both in sides):
                argument = factored(argument)
        return super().add(function, argument, **options)

    def result(self, request: Request, value: Value) -> tuple[Value, Any]:
        """A request's column, and maybe a narrower dtype that it has if its values allow."""
        function, options, kind = request.function, dict(request.options), value.kind
        has_sample = request.has_column and not kind.is_opaque and kind.type.kind not in ("other", "null")
        if not options.keys() <= {*_OPTIONS[function]} or not (has_sample or function in _COUNTS):
            raise NoRule
        # Two dtypes of unordered categories are equal whatever their order, so they cannot be looked up.
        ask = _result_kind if kind.is_categorical else _plain_result_kind
        kind = ask(kind, function) if has_sample else INT64
        if kind.is_opaque:
            raise NoRule
        if function in ("sum", "prod"):
            return self._total(function, value, kind, options.get("min_count", 0))
        result = self._reduced(function, value, **options)
        result = (
            result if kind.type.kind == "decimal" and kind.dtype == OBJECT else as_type(result, kind.type)
        )
        return Value(replace(kind, type=result.type), result), None

    def _total(self, function: str, value: Value, kind: Kind, fewest: int) -> tuple[Value, Any]:
        given, narrow = value.expression, None
        if given.type.kind not in (
            ("boolean", "integer", "decimal", "float", "interval") if function == "sum" else ("float",)
        ):
            raise NoRule
        total = self.total(function, given)
        if kind.type.kind == "integer" and kind.type.bits < 64:
            narrow, name = kind.dtype, str(kind.dtype).replace(str(kind.type.bits), "64")
            kind = Kind(pd.api.types.pandas_dtype(name), replace(kind.type, bits=64))
        total = total if kind.type.kind == "decimal" and kind.dtype == OBJECT else as_type(total, kind.type)
        kind = replace(kind, type=total.type, null=None)
        if fewest <= 0:
            total = or_neutral(function, total)
        elif fewest > 1 and not kind.holds_nulls:
            raise NoRule
        total = self.with_at_least(fewest, given, total)
        return Value(
            kind, nan_as_null(total) if total.type.kind == "float" and not kind.keeps_nan else total
        ), narrow

    def _reduced(self, function: str, value: Value, ddof: int = 1, q: float = 0.5) -> Expression:
        given, type_ = value.expression, value.expression.type
        if function == "size":
            return self.add("count")
        if function == "count":
            return self.add("count", presence(value))
        if function == "nunique":
            return self.add("count", comparable(value).expression, distinct=True)
        if function in ("min", "max") and (by := rank(value)) is not given:
            return self.add("first" if function == "min" else "last", given, by=by)
        if function in ("min", "max", "first", "last"):
            return self.add(function, given)
        if not (type_.is_number or type_ == BOOLEAN) or not 0 <= q <= 1:
            raise NoRule
        result = self.statistic(function, given, ddof, q)
        return nan_as_null(result) if result.type.kind == "float" else result
