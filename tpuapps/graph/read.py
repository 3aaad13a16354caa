"""Turn a dense matrix, a SciPy sparse matrix or a DataFrame into a `Graph`."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from tpuapps.graph.edge_tables import from_edge_table, is_labelled_matrix
from tpuapps.graph.graph import Adjacency, EdgeList, Graph, check_count
from tpuapps.runtime import TaskGroup, format_bytes, host_memory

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
        if isinstance(value, pd.DataFrame) and (named or not is_labelled_matrix(value)):
            graph = from_edge_table(value, source, target, weight, unweighted)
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
    check_count(shape[0], "nodes")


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
    check_count(int(np.count_nonzero(present)), "edges")
    return Graph(len(weights), Adjacency(weights, present))


def _from_sparse(value: Any) -> Graph:
    _check_matrix(value.shape, value.dtype)
    check_count(value.nnz, "edges")
    # New objects over the same data: SciPy's checks store their findings on the matrix.
    if value.format in ("csr", "csc", "bsr", "coo"):
        value = type(value)(value)
    if hasattr(value, "check_format"):
        value.check_format()  # SciPy's routines would write out of bounds for an index out of range
    matrix = scipy.sparse.csr_array(value)
    with TaskGroup(1) as tasks:  # each side passes over all the edges
        is_canonical = tasks.submit(lambda: matrix.has_canonical_format)
        edges = _listed(matrix)
        if not is_canonical.result():
            matrix = matrix.copy()
            matrix.sum_duplicates()
            edges = _listed(matrix)
    if not np.isfinite(edges.weight_range or 0).all():
        finite = np.isfinite(edges.weights)
        edges = EdgeList(edges.sources[finite], edges.targets[finite], edges.weights[finite])
    return Graph(matrix.shape[0], edges)


def _listed(matrix: scipy.sparse.csr_array) -> EdgeList:
    sources = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    targets, weights = matrix.indices.astype(np.int32, copy=False), matrix.data.astype(np.float64, copy=False)
    return EdgeList(sources, targets, weights, matrix.indptr)
