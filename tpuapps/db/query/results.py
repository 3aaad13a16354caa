"""The DataFrame that a query returns. It never shares memory with an input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd

from tpuapps.db.query.plan import Relation
from tpuapps.db.query.table import MASKED, Column, Values, as_series, unwrapped

_SHORTEST_KEPT = 1 << 14


def pandas_frame(relation: Relation, columns: Sequence[Column]) -> pd.DataFrame:
    """`columns` are the relation's columns, then the levels of its index."""
    width = len(relation.columns)
    names = [name for name, _ in relation.index]
    index = _index(columns[width:], names)
    frame = _frame(_separate(columns[:width]), as_series, len(index))
    frame.index = index
    frame.columns = pd.Index([name for name, _ in relation.columns]) if width else pd.Index([], dtype=str)
    if frame.columns.nlevels == 1:
        frame.columns.name = relation.columns_name
    return frame


def sql_frame(names: Sequence[str], columns: Sequence[Column]) -> pd.DataFrame:
    frame = _frame(_separate(columns), _sql_series, columns[0].size)
    frame.columns = pd.Index(names)
    return frame


def _separate(columns: Sequence[Column]) -> list[Values]:
    """Each column's values in memory of their own."""
    kept: list[np.ndarray] = []
    arrays = []
    for column in columns:
        values = column.values if column.is_own else None
        is_free = isinstance(values, np.ndarray) and values.flags.writeable and values.size >= _SHORTEST_KEPT
        if is_free and not any(np.may_share_memory(values, other) for other in kept):
            kept.append(column.values)
            arrays.append(values)
        else:
            arrays.append(column.copy())
    return arrays


def _frame(arrays: Sequence[Values], to_series: Callable[[Values], pd.Series], size: int) -> pd.DataFrame:
    """Plain numbers need no Series, as pandas infers nothing from them."""
    columns = (
        one if isinstance(one, np.ndarray) and one.dtype.kind in "biuf" else to_series(one) for one in arrays
    )
    return pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(size), copy=False)


def _sql_series(values: Values) -> pd.Series:
    """As in DuckDB, integers are nullable only if they hold a null, and text has pandas' default dtype."""
    values = unwrapped(values)
    if isinstance(values, pd.arrays.FloatingArray):
        values = values.to_numpy(values.dtype.numpy_dtype, na_value=np.nan)
    elif isinstance(values, MASKED) and not values.isna().any():
        values = values.to_numpy(values.dtype.numpy_dtype)
    default_text = pd.Series([""]).dtype if isinstance(values.dtype, pd.StringDtype) else values.dtype
    if values.dtype != default_text:
        values = (
            values.to_numpy(object, na_value=None) if default_text == object else values.astype(default_text)
        )
    return pd.Series(values, copy=False)


def _level(values: Values) -> pd.Index:
    return (
        values if isinstance(values, pd.Index) else pd.Index(values, dtype=values.dtype, tupleize_cols=False)
    )


def _index(levels: Sequence[Column], names: Sequence[Hashable]) -> pd.Index:
    if len(levels) == 1:
        return _level(levels[0].copy()).rename(names[0])
    uniques, codes = zip(*map(_factorized, levels), strict=True)
    return pd.MultiIndex(uniques, codes, names=list(names), verify_integrity=False)


def _factorized(column: Column) -> tuple[pd.Index, np.ndarray]:
    """The sorted values that occur, and each row's place among them. Only the dictionary is hashed."""
    values, rows = column.dictionary()
    if rows is None:
        return _level(values).factorize(sort=True)[::-1]
    is_used = np.zeros(len(values), bool)
    is_used[rows] = True
    used_codes, uniques = _level(values)[is_used].factorize(sort=True)
    codes = np.zeros(len(values), np.min_scalar_type(-len(uniques) - 1))
    codes[is_used] = used_codes
    return uniques, codes.take(rows)
