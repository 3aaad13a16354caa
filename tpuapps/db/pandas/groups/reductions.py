"""Reductions and running totals of groups, from arrays of values and of codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.db.pandas.groups.aggregation import AGGREGATE, Aggregate
from tpuapps.db.pandas.groups.running_totals import RUNNING_TOTALS, RunningTotals
from tpuapps.db.pandas.groups.statistics import STATISTICS, Part
from tpuapps.db.pandas.order_keys import from_order_key
from tpuapps.db.pandas.sorting import order_rows
from tpuapps.runtime import UnsupportedError, config

NEEDS_SORTING = frozenset({"median", "quantile", "nunique", "cumsum", "cumcount"})


@dataclass(frozen=True)
class Reduced:
    """A value for each code, and the number of rows behind it. Where that is 0, the value means nothing."""

    values: np.ndarray
    counts: np.ndarray


def reduce(
    how: str,
    values: np.ndarray | None,
    codes: np.ndarray,
    count: int,
    *,
    valid: np.ndarray | None = None,
    strategy: str = "auto",
    ddof: int = 1,
    q: float | Sequence[float] | np.ndarray = 0.5,
    interpolation: str = "linear",
) -> Reduced:
    """Reduce the `values` of each code below `count`, skipping NaN, the code -1 and rows not `valid`.

    `how` is the name of a pandas reduction. "idxmin" and "idxmax" give row numbers, as do "first" and "last"
    of no `values`. Integer sums and products come in 64 bits, and all floats as float64, except for the
    input's own values. A sequence `q` adds a last axis.

    >>> result = reduce("mean", np.array([1.0, 2.0, np.nan, 6.0]), np.array([0, 1, 1, 0]), 2)
    >>> result.values.tolist(), result.counts.tolist()
    ([3.5, 2.0], [2, 1])
    """
    problem = Aggregate("count", values, valid, codes, count)
    if how in NEEDS_SORTING:
        _require_sorting(how, strategy)
        if how == "nunique":
            return _count_distinct(problem, strategy)
        return _quantiles(problem, None if how == "median" else np.asarray(q, float), interpolation, strategy)
    if how in ("size", "count"):
        has_nan = how == "count" and values is not None and values.dtype.kind == "f"
        (counts,) = _find("count", problem if has_nan else replace(problem, values=None), strategy)
        return Reduced(counts, counts)
    if how in ("first", "last"):
        has_nan = values is not None and values.dtype.kind == "f"
        counts, rows = _find(how, problem if has_nan else replace(problem, values=None), strategy)
        rows = np.where(counts > 0, rows, 0)
        return Reduced(rows if values is None else _take(values, rows), counts)
    assert values is not None
    with np.errstate(all="ignore"):
        return _reduce_numbers(how, values.dtype, problem, ddof, strategy)


def sum_alone(values: np.ndarray, codes: np.ndarray, count: int, *, valid: Any, strategy: str) -> np.ndarray:
    """The sums of `reduce`, without the pass that counts rows."""
    (totals,) = _find("sum alone", Aggregate("sum alone", values, valid, codes, count), strategy)
    return totals


def cumulative(
    how: str,
    values: np.ndarray | None,
    codes: np.ndarray,
    count: int,
    *,
    valid: np.ndarray | None = None,
    strategy: str = "auto",
) -> np.ndarray:
    """Each row's "cumsum", or its "cumcount" from 0. A skipped row adds nothing, and the code -1 gives 0.

    >>> cumulative("cumsum", np.array([1, 2, 3, 4]), np.array([0, 1, 0, 0]), 2).tolist()
    [1, 2, 4, 8]
    """
    _require_sorting(how, strategy)
    terms = np.ones(len(codes), np.int64) if how == "cumcount" or values is None else values
    is_unsigned = terms.dtype.kind == "u"
    if terms.dtype.kind == "f":
        terms = np.where(np.isnan(terms), 0, terms).astype(
            np.promote_types(terms.dtype, np.float32), copy=False
        )
    else:
        terms = terms.astype(np.int64, copy=False)
    if valid is not None:
        terms = np.where(valid, terms, 0)
    totals = RUNNING_TOTALS.run(RunningTotals(terms, codes, count), strategy, stand_in=terms.copy)
    if how == "cumcount":
        return np.where(codes >= 0, totals - terms, 0)
    return totals.view(np.uint64) if is_unsigned else totals


def _require_sorting(how: str, strategy: str) -> None:
    if strategy in ("scatter", "matmul"):
        raise UnsupportedError(
            f'{how} needs its rows in order, so it has no "{strategy}" strategy. Use "sort".'
        )


def _find(statistic: str, problem: Aggregate, strategy: str) -> Part:
    problem = replace(problem, statistic=statistic)

    def stand_in() -> Part:
        ones = np.ones(problem.count, np.int64)
        is_float = problem.values is not None and problem.values.dtype.kind == "f"
        adds_floats = is_float and statistic in ("sum", "sum alone", "prod")
        others = np.zeros(problem.count, np.float64 if adds_floats or statistic == "moments" else np.int64)
        return (
            (others + 1,)
            if statistic == "sum alone"
            else (ones, *[others] * (STATISTICS[statistic].arrays - 1))
        )

    if strategy != "host":
        return AGGREGATE.run(problem, strategy, stand_in=stand_in)
    with config(backend="numpy", device="cpu", plan_for="cpu"):
        return AGGREGATE.run(problem, "scatter", stand_in=stand_in)


def _take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.take(values, rows, mode="clip") if len(values) else np.zeros(rows.shape, values.dtype)


def _reduce_numbers(how: str, dtype: np.dtype, problem: Aggregate, ddof: int, strategy: str) -> Reduced:
    if how in ("sum", "prod"):
        counts, totals = _find(how, problem, strategy)
        return Reduced(totals.view(np.uint64) if dtype.kind == "u" else totals, counts)
    if how == "mean" and dtype.kind in "iu" and dtype.itemsize == 8:
        counts, upper, lower = _find("halves", problem, strategy)
        totals = upper.astype(np.longdouble) * 2**32 + lower
        return Reduced(totals.astype(np.float64) / counts, counts)
    if how == "mean":
        counts, totals = _find("sum", problem, strategy)
        return Reduced(totals / counts, counts)
    if how in ("var", "std"):
        counts, _, linear, squares = _find("moments", problem, strategy)
        variances = np.maximum(squares - linear * linear / counts, 0) / (counts - ddof)
        variances[counts <= ddof] = np.nan
        return Reduced(variances if how == "var" else np.sqrt(variances), counts)
    if how in ("any", "all"):
        assert problem.values is not None
        signed = problem.values.view(f"i{dtype.itemsize}") if dtype.kind == "u" else problem.values
        counts, nonzero = _find("nonzero", replace(problem, values=signed), strategy)
        return Reduced(nonzero > 0 if how == "any" else nonzero == counts, counts)
    if how in ("min", "max"):
        counts, best = _find(how, problem, strategy)
        return Reduced(
            from_order_key(np.where(counts > 0, best, 0).astype(f"i{dtype.itemsize}"), dtype), counts
        )
    if how in ("idxmin", "idxmax"):
        counts, _, rows = _find(how, problem, strategy)
        return Reduced(np.where(counts > 0, rows, 0), counts)
    raise ValueError(f"{how!r} is not a reduction that tpuapps knows.")


def _skipped_last(problem: Aggregate) -> np.ndarray:
    """The codes, with `count` for every row that takes no part."""
    assert problem.values is not None
    takes_part = problem.codes >= 0
    if problem.valid is not None:
        takes_part &= problem.valid
    if problem.values.dtype.kind == "f":
        takes_part &= ~np.isnan(problem.values)
    return np.where(takes_part, problem.codes.astype(np.int32), problem.count)


def _count_distinct(problem: Aggregate, strategy: str) -> Reduced:
    assert problem.values is not None
    codes = _skipped_last(problem)
    ordering = order_rows([codes, problem.values], strategy=strategy)
    codes = np.where(codes < problem.count, codes, -1)[ordering.rows]
    counts, distinct = _find("sum", Aggregate("sum", ordering.is_new, None, codes, problem.count), strategy)
    return Reduced(distinct, counts)


def _quantiles(problem: Aggregate, q: np.ndarray | None, interpolation: str, strategy: str) -> Reduced:
    """Each group's quantiles, or with no `q` its median, off the sorted rows. It rounds as pandas does."""
    values = problem.values
    assert values is not None
    rows = order_rows([_skipped_last(problem), values], strategy=strategy).rows
    counts = reduce(
        "count", values, problem.codes, problem.count, valid=problem.valid, strategy=strategy
    ).counts
    fractions = np.atleast_1d(0.5 if q is None else q)
    weight, rank = np.modf(np.maximum(counts - 1, 0)[:, None] * fractions)
    places = (np.cumsum(counts) - counts)[:, None] + rank.astype(np.int64)
    lower, higher = (_take(values, _take(rows, places + step)).astype(np.float64) for step in (0, 1))
    with np.errstate(all="ignore"):
        if q is None or interpolation == "midpoint":
            between = (lower + higher) / 2
        elif interpolation == "linear":
            between = lower + (higher - lower) * weight
        elif interpolation.startswith("nearest"):
            tie_goes_up = rank % 2 == 1 if interpolation == "nearest" else fractions > 0.5
            between = np.where((weight > 0.5) | ((weight == 0.5) & tie_goes_up), higher, lower)
        else:
            between = {"lower": lower, "higher": higher}[interpolation]
    result = np.where(weight == 0, lower, between)
    return Reduced(result[:, 0] if q is None or q.ndim == 0 else result, counts)
