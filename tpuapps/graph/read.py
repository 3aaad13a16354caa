"""Turn a dense matrix, a SciPy sparse matrix or a DataFrame into a `Graph`."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from tpuapps.graph.graph import Adjacency, EdgeList, Graph
from tpuapps.runtime import format_bytes, host_memory

# Nodes and edges are numbered in int32, with room left for padding.
LARGEST_COUNT = 2**30
# A dense matrix is held as float64 weights and a mask.
_BYTES_PER_CELL = 9


@contextlib.contextmanager
def named_errors(function: str) -> Iterator[None]:
    """Put the public function's name before a complaint about its arguments."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        error.args = (f"{function}: {error.args[0]}", *error.args[1:])
        raise


def example_graph() -> Graph:
    """A ring of nine nodes with a few chords, and a node that stands alone."""
    sources, targets = (
        np.array([*range(9), 0, 5, 7], np.int32),
        np.array([*range(1, 9), 0, 4, 2, 3], np.int32),
    )
    return Graph(10, EdgeList(sources, targets, 2.0 ** np.arange(12)))


def read_graph(
    function: str,
    value: Any,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = None,
    *,
    directed: bool = True,
    unweighted: bool = False,
    infinity_marks_absence: bool = False,
) -> Graph:
    """Validate the caller's graph. `source`, `target` and `weight` name the columns of an edge table.

    In a dense matrix zero, infinity and NaN mean "no edge", as in SciPy. With `infinity_marks_absence`, a
    matrix that holds an infinity keeps its zeros as edges.
    """
    named = any(column is not None for column in (source, target, weight))
    with named_errors(function):
        if isinstance(value, pd.DataFrame) and (named or not _is_labelled_matrix(value)):
            graph = _from_table(value, source, target, weight, unweighted)
        elif isinstance(value, pd.DataFrame):
            matrix = value.to_numpy(np.float64, na_value=np.nan)
            graph = replace(_from_dense(matrix, infinity_marks_absence), labels=value.index)
        elif named:
            raise TypeError(
                f"source, target and weight name the columns of a DataFrame, but the graph is a "
                f"{type(value).__name__}. Leave them out."
            )
        elif scipy.sparse.issparse(value):
            graph = _from_sparse(value)
        else:
            graph = _from_dense(value, infinity_marks_absence)
    graph = replace(graph, directed=bool(directed))
    return graph.unweighted() if unweighted else graph


def _check_matrix(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise TypeError(
            f"the graph must be a matrix of real weights or a DataFrame of edges, not an array of {dtype}."
        )
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(
            f"the graph's matrix must be square, not {shape}. Pass a list of edges as a DataFrame."
        )
    _check_count(shape[0], "nodes")


def _check_count(count: int, what: str) -> None:
    if count > LARGEST_COUNT:
        raise ValueError(f"the graph has {count:,} {what}; the limit is {LARGEST_COUNT:,}.")


def _from_dense(value: Any, infinity_marks_absence: bool) -> Graph:
    weights = np.asarray(value)
    _check_matrix(weights.shape, weights.dtype)
    if _BYTES_PER_CELL * weights.size > host_memory():
        raise ValueError(
            f"a dense matrix of {len(weights):,} nodes needs {format_bytes(_BYTES_PER_CELL * weights.size)}, "
            f"but this machine has {format_bytes(host_memory())}. Pass a sparse matrix or a table of edges."
        )
    weights = weights.astype(np.float64, copy=False)
    present = np.isfinite(weights)
    if np.ma.isMaskedArray(value):
        present &= ~np.ma.getmaskarray(value)
    elif not (infinity_marks_absence and np.isinf(weights).any()):
        present &= weights != 0
    _check_count(int(np.count_nonzero(present)), "edges")
    return Graph(len(weights), Adjacency(weights, present))


def _from_sparse(value: Any) -> Graph:
    _check_matrix(value.shape, value.dtype)
    _check_count(value.nnz, "edges")
    # New objects over the same data: SciPy's checks store their findings on the matrix.
    if value.format in ("csr", "csc", "bsr", "coo"):
        value = type(value)(value)
    if hasattr(value, "check_format"):
        value.check_format()  # SciPy's routines would write out of bounds for an index out of range
    matrix = scipy.sparse.csr_array(value)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    size = matrix.shape[0]
    sources = np.repeat(np.arange(size, dtype=np.int32), np.diff(matrix.indptr))
    targets = matrix.indices.astype(np.int32, copy=False)
    weights = matrix.data.astype(np.float64, copy=False)
    finite = np.isfinite(weights)
    if finite.all():
        return Graph(size, EdgeList(sources, targets, weights, matrix.indptr))
    return Graph(size, EdgeList(sources[finite], targets[finite], weights[finite]))


def _is_labelled_matrix(frame: pd.DataFrame) -> bool:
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


def _from_table(
    frame: pd.DataFrame,
    source: Hashable | None,
    target: Hashable | None,
    weight: Hashable | None,
    unweighted: bool,
) -> Graph:
    source, target, weight = _choose_columns(frame, source, target, weight)
    _check_count(len(frame), "edges")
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
