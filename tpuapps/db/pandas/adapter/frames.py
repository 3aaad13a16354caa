"""The steps of pandas' methods on whole frames and Series: sorting, choosing, encoding and copying rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_bool, is_integer, is_list_like
from pandas.core import algorithms, frame, series
from pandas.core.base import IndexOpsMixin
from pandas.core.internals.managers import BaseBlockManager
from pandas.core.methods.selectn import SelectNSeries

from tpuapps.db.columns.chunks import extremes
from tpuapps.db.columns.sources import on_threads
from tpuapps.db.pandas import costs, joins, keys, orders, plans
from tpuapps.db.pandas.adapter import dtypes
from tpuapps.db.pandas.plans import Numbers
from tpuapps.db.pandas.routing import Refusal, Request, Shortcut, hook, shortcut

_FEWEST_COPIED_ON_THREADS = 1 << 19
_MOST_KEYS = 32
_KEY_FUNCTION = Refusal("db.sort_values", "key= is a Python callable")


def _array(column: Any) -> Any:
    return column._values if isinstance(column, pd.Series | pd.Index) else column


def _why_unordered(column: Any) -> str | None:
    if column.dtype == object:
        is_ordered = pd.api.types.infer_dtype(column) == "string"
    else:
        is_ordered = (
            dtypes.family(column) != "other" or keys.is_text(column) or isinstance(column, pd.Categorical)
        )
    if not is_ordered or (keys.is_in_arrow(column) and column.dtype.kind == "f"):
        return f"{column.dtype} values are ordered by rules of their own"
    return dtypes.why_unsupported("first", column)


def _why_too_many(columns: Sequence[Any]) -> str | None:
    is_wide = len(columns) > _MOST_KEYS
    return f"a program for more than {_MOST_KEYS} keys would take long to compile" if is_wide else None


def _sort(columns: Sequence[Any], ascending: Sequence[Any], nulls: Any, is_stable: bool) -> Request | None:
    columns, rows = list(map(_array, columns)), len(columns[0])
    if nulls not in ("first", "last") or any(isinstance(x, pd.MultiIndex) or x.ndim != 1 for x in columns):
        return None
    numbers = functools.cache(lambda: [dtypes.to_numbers("min", column).without_nan() for column in columns])

    def obstacle() -> str | None:
        if reason := next(filter(None, map(_why_unordered, columns)), None):
            return reason
        if reason := _why_too_many(columns):
            return reason
        if not is_stable and _has_ties(numbers()[0]):
            return 'only NumPy knows its order of ties, unless kind="stable"'
        return None

    def run(strategy: str) -> np.ndarray:
        return orders.sorted_rows(
            numbers(), strategy, list(map(bool, ascending)), nulls_first=nulls == "first"
        )

    return Request("db.sort_values", rows, *costs.of_sort(columns, is_stable), run, obstacle)


def _has_ties(column: Numbers) -> bool:
    ordered = np.sort(column.values if column.valid is None else column.values[column.valid])
    return bool((ordered[1:] == ordered[:-1]).any())


# Registered first, so that it lies inside the hook.
@shortcut("nargsort", frame, series)
def _argsort(
    items: Any, kind: Any = "quicksort", ascending: Any = True, na_position: Any = "last", key: Any = None
) -> Shortcut | None:
    """pandas' own call of NumPy, for numbers without nulls, which it would set aside in several copies."""
    if key is not None or na_position not in ("first", "last") or len(items) < _FEWEST_COPIED_ON_THREADS:
        return None
    if (
        not isinstance(items, np.ndarray)
        or items.dtype.kind not in "iuf"
        or items.ndim != 1
        or np.isnan(items.min())
    ):
        return None
    if ascending:
        return Shortcut(lambda _: items.argsort(kind=kind))
    return Shortcut(lambda _: len(items) - 1 - items[::-1].copy().argsort(kind=kind)[::-1])


@hook("nargsort", frame, series, is_optional=True)
def _sort_by_one(
    items: Any,
    kind: Any = "quicksort",
    ascending: Any = True,
    na_position: Any = "last",
    key: Any = None,
    **more: Any,
) -> Request | Refusal | None:
    if key is not None:
        return _KEY_FUNCTION
    if more or kind not in ("quicksort", "heapsort", "stable", "mergesort"):
        return None
    return _sort(
        [items], [ascending], na_position, kind in ("stable", "mergesort") or keys.is_in_arrow(items)
    )


@hook("lexsort_indexer", frame, is_optional=True)
def _sort_by_several(
    columns: Any, orders: Any = None, na_position: Any = "last", key: Any = None, **more: Any
) -> Request | Refusal | None:
    if key is not None:
        return _KEY_FUNCTION
    if more or orders is None or not isinstance(columns, list) or not columns:
        return None
    return _sort(columns, orders if is_list_like(orders) else [orders] * len(columns), na_position, True)


@hook("compute", SelectNSeries, is_optional=True)
def _select(selection: Any, method: str) -> Request | Refusal | None:
    """`nlargest` and `nsmallest`. A frame's are those of its columns in turn."""
    source, n, keep = selection.obj, selection.n, selection.keep
    if not is_integer(n) or not 0 < n < len(source):
        return None
    if dtypes.family(source._values) in ("other", "arrow") or not selection.is_valid_dtype_n_method(
        source.dtype
    ):
        return Refusal(f"db.{method}", f"{method} of {source.dtype} values has no tensor program")
    numbers = functools.cache(lambda: dtypes.to_numbers("min", source._values).without_nan())

    def obstacle() -> str | None:
        if (valid := numbers().valid) is not None and np.count_nonzero(valid) <= n:
            return "pandas makes up the number with nulls"
        return dtypes.why_unsupported("min", source._values)

    def run(strategy: str) -> pd.Series:
        column = numbers().take(slice(None, None, -1 if keep == "last" else 1))
        best = functools.partial(orders.sorted_rows, [column], strategy, [method == "nsmallest"])
        rows = best(limit=int(n))
        if keep == "all":
            tied = np.flatnonzero(column.values == column.values[rows[-1]])
            tied = tied if column.valid is None else tied[column.valid[tied]]
            rows = np.append(rows, tied[tied > rows[-1]])
        return source.iloc[len(source) - 1 - rows if keep == "last" else rows]

    return Request(f"db.{method}", len(source), *costs.of_selection(len(source), int(n)), run, obstacle)


def _duplicates(columns: Sequence[Any], keep: Any, finish: Callable[[np.ndarray], Any]) -> Request | None:
    if not (keep in ("first", "last") if isinstance(keep, str) else is_bool(keep) and not keep):
        return None
    rows = len(columns[0])
    encoded = functools.cache(lambda: list(map(keys.encode, columns)))

    def obstacle() -> str | None:
        if reason := next(filter(None, (dtypes.why_unsupported("nunique", one) for one in columns)), None):
            return reason
        if len(columns) == 1 and columns[0].dtype == object and pd.isna(encoded()[0].all_labels).any():
            return "pandas tells None, NaN and NaT apart in an object column"
        if rows > plans.most_rows(rows, len(columns)):
            return "the keys do not fit in memory_limit"
        return _why_too_many(columns)

    def run(strategy: str) -> Any:
        flags = np.ones(rows, bool)
        flags[orders.unique_rows([key.codes for key in encoded()], keep, strategy)] = False
        return finish(flags)

    return Request("db.drop_duplicates", rows, *costs.of_duplicates(columns), run, obstacle)


@hook("_duplicated", IndexOpsMixin, is_optional=True)
def _duplicates_of_one(source: Any, keep: Any = "first") -> Request | None:
    return _duplicates([source._values], keep, lambda flags: flags) if isinstance(source, pd.Series) else None


@hook("duplicated", pd.DataFrame, is_optional=True)
def duplicated(table: Any, subset: Any = None, keep: Any = "first") -> Request | Refusal | None:
    """pandas hands a single column to its Series."""
    names = table.columns if subset is None else subset
    is_label = not is_list_like(names) or (isinstance(names, tuple) and names in table.columns)
    if table.empty or is_label or not isinstance(names, Collection) or len(names) < 2:
        return None
    if not table.columns.is_unique:
        return Refusal("db.drop_duplicates", "two columns have one name")
    places = dict(zip(table.columns, range(table.shape[1]), strict=True))
    if not all(isinstance(name, Hashable) and name in places for name in names):
        return None

    def finish(flags: np.ndarray) -> pd.Series:
        return table._constructor_sliced(flags, index=table.index).__finalize__(table, method="duplicated")

    columns = [table._get_column_array(places[name]) for name in names]
    return _duplicates(columns, keep, finish)


@hook("isin", pd.Series, is_optional=True)
def isin(source: Any, values: Any) -> Request | None:
    """pandas tests each distinct value, so its rules for unlike types and for nulls hold."""
    column = source._values
    if not is_list_like(values) or len(column) == 0:
        return None
    found = functools.cache(lambda: keys.repeats(column))

    def run(strategy: str) -> pd.Series:
        codes: Any = found()
        flags = joins.flags_of(codes.codes, np.asarray(algorithms.isin(codes.all_labels, values)), strategy)
        return source._constructor(flags, index=source.index, copy=False).__finalize__(source, method="isin")

    def obstacle() -> str | None:
        return None if found() else f"these {column.dtype} values have no codes that are quick to find"

    return Request("db.isin", len(column), *costs.of_isin(column), run, obstacle)


@shortcut("factorize", algorithms)
def _encode_text(values: Any, sort: Any = False, use_na_sentinel: Any = True, size_hint: Any = None) -> Any:
    """For the group-bys that pandas does, and much else."""
    if not costs.is_worth_encoding(values):
        return None

    def run(original: Callable[..., Any]) -> tuple[np.ndarray, Any]:
        found: Any = keys.repeats(values)
        codes, labels = original(found.all_labels, sort, use_na_sentinel)
        return keys.taken(codes, found.codes), labels

    return Shortcut(run)


@shortcut("reindex_indexer", BaseBlockManager)
def _copy_rows(
    manager: Any, new_axis: Any, indexer: Any, axis: int, fill_value: Any = None, **options: Any
) -> Any:
    """The rows of a merge, a sort or a filter, with a column for each core."""
    if axis != 1 or indexer is None or len(indexer) < _FEWEST_COPIED_ON_THREADS or fill_value is not None:
        return None
    if (
        not options.get("allow_dups")
        or len(manager.items) < 2
        or any(x.dtype.kind == "V" for x in manager.blocks)
    ):
        return None

    rows = indexer.astype(np.intp, copy=False)
    least, greatest = extremes(rows) or (0, 0)
    if least < -1 or greatest >= len(manager.axes[1]):
        return None

    def run(_: Any) -> Any:
        blocks = list(manager.blocks)
        slow: list[Callable[[], Any]] = []
        quick: list[Callable[[], Any]] = []
        validity = pa.py_buffer(np.packbits(rows >= 0, bitorder="little")) if least < 0 else None
        indices = pa.Array.from_buffers(
            pa.int64(), len(rows), [validity, pa.py_buffer(np.ascontiguousarray(rows))]
        )

        def take_whole(place: int) -> None:
            block = blocks[place]
            if keys.is_in_arrow(block.values) and keys.is_text(block.values):
                texts = pc.take(block.values.__arrow_array__(), indices, boundscheck=False)
                blocks[place] = block.make_block_same_class(block.dtype.__from_arrow__(texts))
            else:
                blocks[place] = block.take_nd(rows, axis=1, fill_value=block.fill_value)

        for place, block in enumerate(manager.blocks):
            values = block.values
            if least < 0 or dtypes.family(values) != "plain" or values.strides[1] != values.itemsize:
                (slow if keys.is_text(values) else quick).append(functools.partial(take_whole, place))
                continue
            copies = np.empty((len(values), len(rows)), values.dtype)
            blocks[place] = block.make_block_same_class(copies)
            quick += [
                functools.partial(x.take, rows, None, out, "clip")
                for x, out in zip(values, copies, strict=True)
            ]
        on_threads(operator.call, slow + quick, len(rows))
        return type(manager).from_blocks(blocks, [manager.axes[0].view(), new_axis])

    return Shortcut(run)
