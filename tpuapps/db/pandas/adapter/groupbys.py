"""The steps of pandas' group-bys and value counts that the engine takes over."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas._libs import groupby as group_kernels
from pandas.api.types import is_bool, is_integer, is_scalar
from pandas.core.base import IndexOpsMixin
from pandas.core.groupby import grouper as pandas_grouper
from pandas.core.groupby.generic import DataFrameGroupBy, SeriesGroupBy
from pandas.core.groupby.groupby import GroupBy
from pandas.core.groupby.ops import BaseGrouper

from tpuapps.db.pandas import costs, keys, reductions, windows
from tpuapps.db.pandas.adapter import dtypes, groupers
from tpuapps.db.pandas.adapter.blocks import Reduction, reduce_block, transform_block
from tpuapps.db.pandas.adapter.dtypes import PANDAS_VERSION
from tpuapps.db.pandas.adapter.groupers import GroupedRows
from tpuapps.db.pandas.routing import Refusal, Request, Shortcut, Steps, hook, shortcut

_ARITHMETIC = ("sum", "prod", "mean", "median", "var", "std", "min", "max")
_REDUCTIONS = (*_ARITHMETIC, "first", "last", "any", "all", "idxmin", "idxmax")
_SUMS = ("sum", "count", "size", "mean", "var", "std", "any", "all")
_CHOICES = ("min", "max", "first", "last", "idxmin", "idxmax", "prod")
_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
_TIES = ("average", "min", "max", "first", "dense")


def request(
    how: str, grouper: Any, blocks: Sequence[Any], run: Callable[[GroupedRows], Any], n: int = 1
) -> Request:
    def obstacle() -> str | None:
        reason = next(filter(None, (dtypes.why_unsupported(how, block) for block in blocks)), None)
        return reason or (why_too_long(grouper) if how == "rank" else None)

    rows = _rows(grouper)
    times = costs.of_group_step(how, rows, blocks, lambda: groupers.next_step(grouper), n)
    return Request(
        f"db.groupby.{how}",
        rows,
        *times,
        lambda name: run(groupers.rows_of(grouper, name)),
        obstacle,
        _strategies(how),
    )


def _strategies(how: str) -> tuple[str, ...]:
    return (
        ("matmul", "fused", "scatter", "sort")
        if how in _SUMS
        else ("scatter", "sort")
        if how in _CHOICES
        else ("sort",)
    )


def why_too_long(grouper: Any) -> str | None:
    return windows.why_too_long(_rows(grouper), lambda: groupers.rows_of(grouper, "auto").codes)


def _rows(grouper: Any) -> int:
    return len(grouper.axis) if hasattr(grouper, "axis") else int(grouper.bins.max(initial=0))  # time bins


def _blocks(manager: Any) -> list[Any]:
    return [block.values for block in manager.blocks]


def _is_by_columns(groupby: Any) -> bool:
    """pandas 2 can also group the columns of a frame."""
    return vars(groupby).get("axis", 0) != 0


def _reduction(
    groupby: Any, reduction: Reduction, numeric_only: Any, label: Callable[..., Any]
) -> Request | Refusal:
    """`label(labeller, result)` finishes an unlabelled Series or frame as pandas' method does."""
    how = reduction.how
    if _is_by_columns(groupby):
        return Refusal(f"db.groupby.{how}", "axis=1 has no tensor program")
    if not (is_bool(numeric_only) and is_bool(reduction.skipna)) or not (
        is_integer(reduction.min_count) and is_integer(reduction.ddof)
    ):
        return Refusal(f"db.groupby.{how}", "an option is not of its usual type")
    if not reduction.skipna and how not in _ARITHMETIC:
        return Refusal(f"db.groupby.{how}", f"{how} with skipna=False has no tensor program")
    manager = groupby._get_data_to_aggregate(numeric_only=numeric_only, name=how)
    blocks = _blocks(manager)
    if not blocks:
        return Refusal(f"db.groupby.{how}", "there are no columns to reduce")

    def run(rows: GroupedRows) -> Any:
        reduced = manager.grouped_reduce(lambda block: reduce_block(block, reduction, rows))
        return label(rows.labeller(groupby), groupby._wrap_agged_manager(reduced))

    return request(how, groupby._grouper, blocks, run, np.size(reduction.quantiles))


@hook("agg", SeriesGroupBy, DataFrameGroupBy)
@hook("aggregate", SeriesGroupBy, DataFrameGroupBy)
def _aggregate_several(groupby: Any, /, func: Any = None, *args: Any, **named: Any) -> Steps:
    if func is None:
        steps = [item[-1] if isinstance(item, tuple) and item else item for item in named.values()]
        steps = [getattr(step, "aggfunc", step) for step in steps]
    elif isinstance(func, dict):
        steps = [step for item in func.values() for step in (item if isinstance(item, list) else [item])]
    elif isinstance(func, list | tuple):
        steps = [*func] * math.prod(groupby._obj_with_exclusions.shape[1:])
    else:
        steps = [func]
    groupers.expect(groupby._grouper, steps)
    return Steps(costs.most_host_seconds(groupby.obj.size))


@shortcut("_insert_inaxis_grouper", GroupBy)
def _insert_keys(groupby: Any, *args: Any, **kwargs: Any) -> Shortcut | None:
    """With `as_index=False`, `agg` would hash the keys after all, only to label its steps' results."""
    if (rows := groupers.known_rows(groupby._grouper)) is None:
        return None
    return Shortcut(lambda original: original(rows.labeller(groupby), *args, **kwargs))


@shortcut("recode_for_groupby", pandas_grouper)
def _recode_categories(key: Any, sort: Any, observed: Any) -> Shortcut | None:
    """pandas drops unused categories and reorders the rest. The first row of each tells it as much as all."""
    if not observed or not isinstance(key, pd.Categorical) or not costs.is_worth_recoding(key):
        return None

    def run(original: Callable[..., Any]) -> Any:
        count = len(key.categories)
        old, rows = keys.first_rows(key.codes, count + 1, count + (key.codes.min() < 0))
        found = original(key.take(rows), sort, observed)
        few = found[0] if isinstance(found, tuple) else found  # pandas 2 also gives the key as it was
        table = np.zeros(count + 1, few.codes.dtype)
        table[old] = few.codes
        recoded = pd.Categorical.from_codes(keys.taken(table, key.codes), dtype=few.dtype, validate=False)
        return (recoded, key) if isinstance(found, tuple) else recoded

    return Shortcut(run)


@hook("_transform", GroupBy)
def _transform(groupby: Any, /, *args: Any, **kwargs: Any) -> Steps:
    """pandas spreads the groups' results over the rows with its own codes."""
    groupers.expect(groupby._grouper, ["transform"])
    return Steps(costs.most_host_seconds(groupby.obj.size))


@hook("_cython_agg_general", GroupBy)
def _aggregate(
    groupby: Any, how: str, alt: Any = None, numeric_only: Any = False, min_count: Any = -1, **options: Any
) -> Request | Refusal:
    if how not in _REDUCTIONS or options.keys() - {"skipna", "ddof"}:
        return Refusal(f"db.groupby.{how}", f"{how} has no tensor program")
    lists_unobserved = not groupby.observed and any(x._passed_categorical for x in groupby._grouper.groupings)
    if how in ("idxmin", "idxmax") and lists_unobserved and PANDAS_VERSION < (3, 0):
        return Refusal(f"db.groupby.{how}", "this pandas gives an unobserved category the first row")
    reduction = Reduction(how, min_count, **options)

    def label(labeller: Any, result: Any) -> Any:
        if how in ("idxmin", "idxmax"):
            checks = {"how": how, "skipna": reduction.skipna} if PANDAS_VERSION >= (3, 0) else {}
            result = labeller._wrap_idxmax_idxmin(result, **checks)
        result = labeller._wrap_aggregated_output(result)
        return result.__finalize__(groupby.obj, method="groupby") if PANDAS_VERSION >= (3, 1) else result

    return _reduction(groupby, reduction, numeric_only, label)


def _label_counts(labeller: Any, result: Any) -> Any:
    if PANDAS_VERSION >= (3, 0):
        return labeller._wrap_aggregated_output(result)
    # pandas 2 adds unobserved combinations of categories afterwards, and they count 0.
    observed, labeller.observed = labeller.observed, True
    result = labeller._wrap_aggregated_output(result)
    labeller.observed = observed
    return labeller._reindex_output(result, fill_value=0)


@hook("count", GroupBy)
def count(groupby: Any) -> Request | Refusal:
    return _reduction(groupby, Reduction("count"), False, _label_counts)


@hook("nunique", SeriesGroupBy)
def nunique(groupby: Any, dropna: Any = True) -> Request | Refusal:
    return _reduction(groupby, Reduction("nunique", keeps_nulls=not dropna), False, _label_counts)


@hook("quantile", GroupBy)
def quantile(groupby: Any, q: Any = 0.5, interpolation: Any = "linear", numeric_only: Any = False) -> Any:
    levels = np.atleast_1d(q)
    is_usual = levels.ndim == 1 and len(levels) > 0 and levels.dtype.kind in "iuf"
    if not (is_usual and ((levels >= 0) & (levels <= 1)).all() and interpolation in _INTERPOLATIONS):
        return Refusal("db.groupby.quantile", f"q={q!r} with interpolation={interpolation!r} is not usual")
    levels = levels.astype(np.float64)

    def label(labeller: Any, result: Any) -> Any:
        return labeller._wrap_aggregated_output(result, qs=None if is_scalar(q) else levels)

    if interpolation == "nearest" and PANDAS_VERSION < (3, 0):
        interpolation = "nearest, ties outward"
    reduction = Reduction("quantile", quantiles=levels, interpolation=interpolation)
    return _reduction(groupby, reduction, numeric_only, label)


@hook("size", BaseGrouper)
def _size(grouper: Any) -> Request | Refusal:
    def run(rows: GroupedRows) -> pd.Series:
        return pd.Series(rows.sizes(), index=rows.result_index, copy=False)

    return request("size", grouper, [], run)


@hook("_cython_transform", SeriesGroupBy, DataFrameGroupBy)
def _accumulate(groupby: Any, how: str, numeric_only: Any = False, axis: int = 0, **options: Any) -> Any:
    operation = f"db.groupby.{how}"
    if how not in ("cumsum", "rank"):
        return Refusal(operation, f"{how} has no tensor program")
    if _is_by_columns(groupby) or (how == "cumsum" and options not in ({}, {"skipna": True})):
        return Refusal(operation, "only the default axis and skipna have a tensor program")
    if how == "rank" and options["ties_method"] not in _TIES:
        return Refusal(operation, f"method={options['ties_method']!r} is not usual")
    source = groupby._obj_with_exclusions
    manager = (
        source._mgr
        if source.ndim == 1
        else groupby._get_data_to_aggregate(numeric_only=numeric_only, name=how)
    )

    has_masks = any(dtypes.family(block) in ("nullable", "arrow") for block in _blocks(manager))
    if has_masks and PANDAS_VERSION < (3, 1) and groupby._grouper.has_dropped_na:
        return Refusal(operation, "this pandas gives nullable rows without a group a NaN, not a null")

    def run(rows: GroupedRows) -> Any:
        if source.ndim == 1:
            return source._constructor(
                transform_block(source._values, how, options, rows), index=source.index, name=source.name
            )
        totals = manager.apply(lambda block: transform_block(block, how, options, rows))
        return groupby.obj._constructor_from_mgr(totals, axes=totals.axes)

    return request(how, groupby._grouper, _blocks(manager), run)


@hook("_cumcount_array", GroupBy)
def _number_rows(groupby: Any, ascending: Any = True) -> Request | Refusal:
    def run(rows: GroupedRows) -> np.ndarray:
        direction = slice(None, None, 1 if ascending else -1)
        places = windows.places(rows.codes[direction], rows.strategy)[direction]
        return (
            np.ascontiguousarray(places) if rows.dropped is None else np.where(rows.dropped, np.nan, places)
        )

    return request("cumcount", groupby._grouper, [], run)


def _end_rows(how: str, groupby: Any, n: Any) -> Request | Refusal:
    if _is_by_columns(groupby) or not is_integer(n):
        return Refusal(f"db.groupby.{how}", "only a whole number of rows has a tensor program")

    def run(rows: GroupedRows) -> Any:
        direction = slice(None, None, 1 if (how == "head") == (n >= 0) else -1)
        kept = np.full(len(rows.codes), n < 0)
        kept[direction][
            windows.leading_rows(rows.codes[direction], rows.count, abs(int(n)), rows.strategy)
        ] = n >= 0
        return groupby._selected_obj[kept if rows.dropped is None else kept & ~rows.dropped]

    return request(how, groupby._grouper, [], run, abs(int(n)))


@hook("head", GroupBy)
def head(groupby: Any, n: Any = 5) -> Request | Refusal:
    return _end_rows("head", groupby, n)


@hook("tail", GroupBy)
def tail(groupby: Any, n: Any = 5) -> Request | Refusal:
    return _end_rows("tail", groupby, n)


@hook("group_shift_indexer", group_kernels)
def _shift(out: np.ndarray, ids: np.ndarray, groups: int, periods: int) -> Request:
    """`shift`, `diff` and `pct_change` then take the rows in `out`."""

    def run(strategy: str) -> None:
        rows = windows.shifted_rows(ids, int(periods), strategy)
        out[:] = np.where(ids < 0, -1, rows) if periods else rows  # no shift keeps rows without a group

    def obstacle() -> str | None:
        return windows.why_too_long(len(ids), lambda: ids)

    return Request(
        "db.groupby.shift", len(ids), *costs.of_window("shift", len(ids)), run, obstacle, _strategies("shift")
    )


@hook("_python_agg_general", SeriesGroupBy, DataFrameGroupBy)
def _aggregate_with_callable(groupby: Any, func: Any, /, *args: Any, **kwargs: Any) -> Request | Refusal:
    """`len`, with which `crosstab` counts, is the size of each group. Any other callable needs Python."""
    source = groupby._obj_with_exclusions
    is_plain = source.size > 0 and all(block.dtype == np.int64 for block in source._mgr.blocks)
    if func is not len or args or kwargs or not is_plain or _is_by_columns(groupby):
        return Refusal("db.groupby.agg", "a Python callable runs once for each group")

    def run(rows: GroupedRows) -> Any:
        counts = rows.sizes()
        sizes = source._mgr.grouped_reduce(lambda block: np.tile(counts, (*block.shape[:-1], 1)))
        return rows.labeller(groupby)._wrap_aggregated_output(groupby._wrap_agged_manager(sizes))

    return request("size", groupby._grouper, [], run)


@hook("_transform_general", SeriesGroupBy, DataFrameGroupBy)
def _transform_with_callable(*args: Any, **kwargs: Any) -> Refusal:
    return Refusal("db.groupby.transform", "a Python callable runs once for each group")


@hook("value_counts", IndexOpsMixin)
def value_counts(
    series: Any,
    normalize: Any = False,
    sort: Any = True,
    ascending: Any = False,
    bins: Any = None,
    dropna: Any = True,
) -> Request | Refusal | None:
    if not isinstance(series, pd.Series):
        return None
    values = series._values
    reason = dtypes.why_unsupported("nunique", values)
    if bins is not None:
        reason = "bins have no tensor program"
    if values.dtype == object and not dropna:
        reason = "pandas counts None, NaN and NaT apart in an object column"
    if reason:
        return Refusal("db.value_counts", reason)

    def run(strategy: str) -> pd.Series:
        result = _count_values(series, dropna, strategy)
        if sort:
            result = result.sort_values(
                ascending=ascending, kind="stable" if PANDAS_VERSION >= (3, 0) else "quicksort"
            )
        return (result / result.sum()).rename("proportion") if normalize else result

    return Request("db.value_counts", len(series), *costs.of_value_counts(values), run)


def _count_values(series: pd.Series, dropna: bool, strategy: str) -> pd.Series:
    """Unsorted counts. pandas labels and orders them itself, from the first row of each value."""
    key = keys.encode(series._values)
    used, ((found, _),) = reductions.aggregate(
        key.codes, [], lambda measures: [measures.add("count")], strategy
    )
    codes, rows = keys.first_rows(key.codes, key.count, len(used))
    sizes = np.zeros(key.count, np.int64)
    sizes[used] = found
    distinct, sizes = series.iloc[rows], sizes[codes]
    ones = distinct.value_counts(sort=False, dropna=dropna)
    is_null, counts = distinct.isna().to_numpy(), np.zeros(len(ones), np.int64)
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    counts[distinct.array.codes[~is_null] if is_categorical else ~ones.index.isna()] = sizes[~is_null]
    counts[ones.index.isna()] = sizes[is_null].sum()
    return pd.Series(counts, index=ones.index, name=ones.name, dtype=ones.dtype)
