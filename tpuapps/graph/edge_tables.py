"""A DataFrame of edges as a `Graph`: which columns hold the ends and weights, and the nodes' numbers."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd

from tpuapps.graph.graph import EdgeList, Graph, check_count


def is_labelled_matrix(frame: pd.DataFrame) -> bool:
    """Rows and columns name the same nodes. Two or three unnamed columns are a table of edges."""
    if len(frame) <= 3 and isinstance(frame.index, pd.RangeIndex):
        return False
    return frame.index.equals(frame.columns) and frame.index.is_unique


def _shares_names_between_axes(frame: pd.DataFrame) -> bool:
    """As in a crosstab of edges. Numbers do not count: any table may have them on both axes."""
    names = [name for name in frame.columns if isinstance(name, str)]
    return frame.index.inferred_type in ("string", "categorical") and bool(frame.index.isin(names).any())


def _choose_columns(
    frame: pd.DataFrame, source: Hashable | None, target: Hashable | None, weight: Hashable | None
) -> tuple[Hashable, Hashable, Hashable | None]:
    columns = list(frame.columns)
    if source is None and "source" in columns:
        source = "source"
    if target is None and "target" in columns:
        target = "target"
    if weight is None and "weight" in columns:
        weight = "weight"
    for name in (source, target, weight):
        if name is not None and name not in columns:
            raise KeyError(f"the edges have no column {name!r}; their columns are {columns}.")
    if source is None and target is None and _shares_names_between_axes(frame):
        raise ValueError(
            "the frame looks like a matrix, but its index and columns are not the same nodes in the same "
            "order. Use reindex(index=nodes, columns=nodes, fill_value=0), or for a table of edges name "
            "its columns with source= and target=."
        )
    unclaimed = [name for name in columns if name not in (source, target, weight)]
    if source is None and target is None and len(unclaimed) >= 2 and len(columns) <= 3:
        source, target, *unclaimed = unclaimed
        if weight is None and unclaimed:
            weight = unclaimed[0]
    if source is None or target is None:
        raise ValueError(
            f"cannot tell which of the columns {columns} are the ends of the edges. "
            "Name them with source= and target=, and the weights with weight=."
        )
    for name in (source, target, weight):
        if name is not None and columns.count(name) > 1:
            raise ValueError(f"the edges have {columns.count(name)} columns named {name!r}. Keep one.")
    return source, target, weight


def _refuse_nulls(column: pd.Series) -> None:
    missing = column.isna().to_numpy()
    if missing.any():
        raise ValueError(
            f"column {column.name!r} is null in {missing.sum():,} edges, first at index "
            f"{column.index[missing][0]}. Drop them with dropna(subset=[{column.name!r}])."
        )


def _would_round(starts: pd.Series, ends: pd.Series) -> bool:
    """Whether pandas may join the columns as floats, and so make one node of two large integers."""
    kinds = {starts.dtype.kind, ends.dtype.kind}
    if kinds in ({"i", "f"}, {"u", "f"}):
        integers = ends if starts.dtype.kind == "f" else starts
        return not integers.between(-(2**53), 2**53).all()
    return kinds == {"i", "u"}


def from_edge_table(
    frame: pd.DataFrame,
    source: Hashable | None,
    target: Hashable | None,
    weight: Hashable | None,
    unweighted: bool,
) -> Graph:
    source, target, weight = _choose_columns(frame, source, target, weight)
    check_count(len(frame), "edges")
    starts, ends = frame[source], frame[target]
    _refuse_nulls(starts)
    _refuse_nulls(ends)
    is_number = pd.api.types.is_numeric_dtype
    if {is_number(starts), is_number(ends)} == {True, False} and any(
        pd.api.types.is_string_dtype(column) for column in (starts, ends)
    ):
        raise ValueError(
            f"{source!r} is {starts.dtype} and {target!r} is {ends.dtype}, so no node could be in both. "
            "Cast one column so that they match."
        )
    if _would_round(starts, ends):
        starts, ends = starts.astype(object), ends.astype(object)
    codes, labels = pd.factorize(pd.concat([starts, ends], ignore_index=True), sort=True)
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(labels.categories.dtype)
    if weight is None or unweighted:
        weights = np.ones(len(frame))
    elif len(frame) and (not is_number(frame[weight]) or pd.api.types.is_complex_dtype(frame[weight])):
        raise TypeError(
            f"the weights in column {weight!r} are {frame[weight].dtype}, not real numbers. "
            "Convert them with pd.to_numeric, or leave the column out."
        )
    else:
        _refuse_nulls(frame[weight])
        weights = frame[weight].to_numpy(np.float64)
        if np.isinf(weights).any():
            raise ValueError(
                f"the weight in column {weight!r} is infinite at index {frame.index[np.isinf(weights)][0]}. "
                "Drop such edges, or give them a large finite weight."
            )
    codes = codes.astype(np.int32)
    edges = EdgeList(codes[: len(frame)], codes[len(frame) :], weights)
    return Graph(len(labels), edges, labels.rename(None))
