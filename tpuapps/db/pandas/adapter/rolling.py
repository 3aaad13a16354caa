"""The step of pandas' grouped `rolling` that the engine takes over."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_integer
from pandas.core.window import rolling as pandas_rolling

from tpuapps.db.logical.measures import Frame
from tpuapps.db.pandas import keys, orders, windows
from tpuapps.db.pandas.adapter import dtypes
from tpuapps.db.pandas.adapter.groupbys import request, why_too_long
from tpuapps.db.pandas.adapter.groupers import GroupedRows
from tpuapps.db.pandas.routing import Refusal, Request, hook

_FUNCTIONS = ("sum", "mean", "min", "max", "count", "var", "std")
_OWNER = getattr(pandas_rolling, "RollingGroupBy", None) or pandas_rolling.RollingGroupby


def _why_pandas(window: Any, name: str, source: Any) -> str | None:
    grouper = window._grouper
    if name not in _FUNCTIONS or window.method != "single":
        return f"a rolling {name} has no tensor program"
    if not is_integer(window.window) or window.window < 1 or window.on is not None or window.win_type:
        return "only windows of a number of rows have a tensor program"
    if vars(window).get("axis", 0) != 0 or not window._as_index or source.empty:
        return "only some rows, with the keys as the index, have a tensor program"
    if any(grouping._passed_categorical for grouping in grouper.groupings) or not grouper.dropna:
        return "windows list categories and null keys by rules of their own"
    if not hasattr(grouper, "axis") or (len(grouper.groupings) > 1 and not grouper._sort):
        return "windows order time bins, and several unsorted keys, by rules of their own"
    if source.ndim == 2 and any(name in source.columns for name in grouper.names):
        return "a key is among the columns"
    if any(dtypes.family(block.values) not in ("plain", "nullable") for block in source._mgr.blocks):
        return "only windows over numbers have a tensor program"
    return None


@hook("_apply", _OWNER.__mro__[1])
def _apply(
    window: Any, func: Any, name: str, numeric_only: Any = False, *args: Any, **options: Any
) -> Request | Refusal | None:
    return None if name in ("var", "std") else _roll(window, name, numeric_only)


def _spread(
    name: str, window: Any, ddof: Any = 1, numeric_only: Any = False, *args: Any, **options: Any
) -> Request | Refusal | None:
    """`_apply` is not told `ddof`."""
    return _roll(window, name, numeric_only, ddof) if is_integer(ddof) and not options.get("engine") else None


for _name in ("var", "std"):
    hook(_name, pandas_rolling.RollingAndExpandingMixin)(functools.partial(_spread, _name))


def _roll(window: Any, name: str, numeric_only: Any, ddof: int = 1) -> Request | Refusal | None:
    if type(window) is not _OWNER:  # expanding, weighted or without groups
        return None
    source = window._selected_obj
    if numeric_only and source.ndim == 2:
        source = window._make_numeric_only(source)
    if reason := _why_pandas(window, name, source):
        return Refusal("db.groupby.rolling", reason)
    size = int(window.window)
    last = (size - 1) // 2 if window.center else 0
    first = last + 1 - size - (window.closed in ("left", "both"))
    frame = Frame(first, last - (window.closed in ("left", "neither")), peers=False)
    fewest = size if window.min_periods is None else window.min_periods

    def run(rows: GroupedRows) -> Any:
        places = rows.places()
        order = orders.sorted_rows([places], rows.strategy)[np.count_nonzero(places < 0) :]
        groups = keys.taken(places, order)

        def rolled(column: Any) -> np.ndarray:
            values = window._prep_values(pd.notna(column) if name == "count" else column)
            how = "sum" if name == "count" else name
            return windows.rolling(groups, keys.taken(values, order), how, frame, fewest, ddof, rows.strategy)

        index = _index(rows.result_index, groups, source.index, order)
        if source.ndim == 1:
            return source._constructor(rolled(source._values), index=index, name=source.name, copy=False)
        arrays = list(map(rolled, source._iter_column_arrays()))
        return type(source)._from_arrays(arrays, source.columns, index, verify_integrity=False)

    blocks = [block.values for block in source._mgr.blocks]
    return replace(
        request("rolling", window._grouper, blocks, run), obstacle=lambda: why_too_long(window._grouper)
    )


def _index(labels: pd.Index, groups: np.ndarray, index: pd.Index, order: np.ndarray) -> pd.MultiIndex:
    """The keys, and then the rows' own labels."""
    outer = (labels.levels, [x[groups] for x in labels.codes]) if labels.nlevels > 1 else ([labels], [groups])
    if isinstance(index, pd.RangeIndex) and index.step > 0 and len(order) == len(index):
        inner: Any = [index], [order]
    else:
        own = index.take(order)
        own = own if isinstance(own, pd.MultiIndex) else pd.MultiIndex.from_arrays([own])
        inner = own.levels, own.codes
    names = [*labels.names, *index.names]
    return pd.MultiIndex([*outer[0], *inner[0]], [*outer[1], *inner[1]], names=names, verify_integrity=False)
