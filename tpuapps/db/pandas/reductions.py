"""pandas' reductions as the engine's measures. `db.lazy` and the drop-in calls share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.types import BIGINT, BOOLEAN, DOUBLE
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, substitute
from tpuapps.db.logical.measures import Measure
from tpuapps.db.pandas import long_groups, parts, plans
from tpuapps.db.pandas.plans import Numbers
from tpuapps.db.physical import execution
from tpuapps.runtime import config
from tpuapps.runtime.planning.plans import PlanEnds


class Measures:
    """The measures of one aggregate, each of them once. A result is null for a group that has none."""

    def __init__(self) -> None:
        self._refs: dict[Measure, Ref] = {}

    @property
    def by_ref(self) -> dict[Ref, Measure]:
        return {ref: measure for measure, ref in self._refs.items()}

    def add(self, function: str, argument: Expression | None = None, **options: Any) -> Expression:
        measure = Measure(function, argument, **options)
        return self._refs.setdefault(measure, Ref(str(measure), measure.type))

    def with_at_least(self, fewest: int, given: Expression, result: Expression) -> Expression:
        """Null where `given` has fewer values."""
        if fewest <= 1:
            return result
        return call("case", call("ge", self.add("count", given), literal(fewest)), result)

    def total(self, function: str, given: Expression) -> Expression:
        """The "sum" or "prod". A product of integers wraps."""
        given = cast(given, {"float": DOUBLE, "boolean": BIGINT}.get(given.type.kind, given.type))
        if function == "sum":
            return self.add("sum", given)
        return self.add("product", plans.in_one_word(given))

    def statistic(
        self, function: str, given: Expression, ddof: int = 1, q: float = 0.5, interpolation: str = "linear"
    ) -> Expression:
        """ "any", "all", "mean", "var", "std", "median" or "quantile" of numbers or booleans."""
        if function in ("any", "all"):
            flags = cast(cast(given, BOOLEAN), BIGINT)  # a product can count them
            least = literal(1) if function == "any" else self.add("count", flags)
            return call("coalesce", call("ge", self.add("sum", flags), least), literal(function == "all"))
        exact = (
            given if given.type.is_exact_number else cast(given, BIGINT if given.type == BOOLEAN else DOUBLE)
        )
        if function == "mean":
            return call("truediv", self.add("sum", exact), self.add("count", exact))
        if function in ("median", "quantile"):
            return self._quantile(exact, float(q), "median" if function == "median" else interpolation)
        free = call("sub", self.add("count", exact), literal(int(ddof)))
        variance = call("truediv", self.add("squares", cast(given, DOUBLE)), free)
        variance = call("case", call("gt", free, literal(0)), variance)
        return call("sqrt", variance) if function == "std" else variance

    def _quantile(self, given: Expression, q: float, interpolation: str) -> Expression:
        """It rounds as pandas does."""

        def neighbour(is_upper: bool) -> Expression:
            return cast(self.add("quantile", given, share=q, is_upper=is_upper), DOUBLE)

        if interpolation in ("lower", "higher"):
            return neighbour(interpolation == "higher")
        low, high = neighbour(False), neighbour(True)
        place = call("mul", call("sub", self.add("count", given), literal(1)), literal(q))
        share = call("sub", place, rank := call("floor", place))
        if interpolation == "linear":
            between = call("add", low, call("mul", call("sub", high, low), share))
        elif interpolation in ("median", "midpoint"):
            between = call("truediv", call("add", low, high), literal(2.0))
        else:
            is_odd = call("eq", call("mod", cast(rank, BIGINT), literal(2)), literal(1))
            tie_goes_up = is_odd if interpolation == "nearest" else literal(q > 0.5)
            is_up = call(
                "case", call("eq", share, literal(0.5)), tie_goes_up, call("gt", share, literal(0.5))
            )
            between = call("case", is_up, high, low)
        return call("case", call("eq", share, literal(0.0)), low, between)


def or_neutral(function: str, total: Expression) -> Expression:
    """The "sum" or "prod" of no values is not null."""
    neutral = int(function == "prod")
    return call(
        "coalesce", total, Literal(float(neutral) if total.type.kind == "float" else neutral, total.type)
    )


def aggregate(
    codes: np.ndarray, columns: Sequence[Numbers], lower: Callable[..., Sequence[Expression]], strategy: str
) -> tuple[np.ndarray, list[Numbers]]:
    """The codes in use, in any order, and for each of them the values of `lower(measures, *columns)`.

    >>> column = Numbers(np.array([1.0, 2.0, np.nan, 6.0]))
    >>> mean = lambda measures, given: [measures.statistic("mean", given)]
    >>> used, (means,) = aggregate(np.array([0, 1, 1, 0]), [column], mean, "auto")
    >>> dict(zip(used.tolist(), means.values.tolist()))
    {0: 3.5, 1: 2.0}
    """
    if strategy != "matmul" or len(codes) == 0 or int(codes.max()) < plans.PRODUCT_CODES:
        return _aggregate(codes, columns, lower, strategy)
    used, found = zip(
        *(
            _aggregate(codes[rows], [one.take(rows) for one in columns], lower, strategy)
            for rows in parts.by_number(codes // plans.PRODUCT_CODES)
        ),
        strict=True,
    )
    return np.concatenate(used), list(map(plans.joined, zip(*found, strict=True)))


def _aggregate(
    codes: np.ndarray, columns: Sequence[Numbers], lower: Callable[..., Sequence[Expression]], strategy: str
) -> tuple[np.ndarray, list[Numbers]]:
    table, (code, *refs) = plans.scan(codes, *columns)
    measures, key = Measures(), Ref("group", code.type)
    results = list(map(plans.in_one_word, lower(measures, *refs)))
    node = plan.Aggregate(table, {key: code}, measures.by_ref)
    # A TPU's float64 is short of bits and range, and XLA fuses products and flushes subnormals.
    ends_on_host = any(isinstance(one, Call) and one.type.kind == "float" for one in results)
    try:
        node = long_groups.within_memory(node, codes, dict(zip(refs, columns, strict=True)), strategy)
        used, *found = execution.run(node, [key, *(node.measures if ends_on_host else results)], strategy)
    except PlanEnds:  # `explain` goes on to the call's next step, with the real groups and made-up results
        groups = pd.unique(codes)
        ones = [Chunk(one.type, (np.ones(len(groups), np.int64),)) for one in results]
        return groups, list(map(plans.numbers_of, ones))
    if ends_on_host:
        table, refs = plans.scan(*found)
        renamed = dict(zip(node.measures, refs, strict=True))
        with config(strict=False, cluster=None):
            found = execution.run(table, [substitute(one, renamed) for one in results], "host")
    return used.words[0], list(map(plans.numbers_of, found))
