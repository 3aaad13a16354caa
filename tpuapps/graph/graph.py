"""A graph as the kernels see it: numbered nodes, with edges as a list or as a matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from tpuapps.core import aligned_empty
from tpuapps.runtime import Work, spans

# Nodes and edges are numbered in int32, with room left for padding.
LARGEST_COUNT = 2**30
_PROBE_LEVELS, _PROBE_EDGES = 12, 8192


def check_count(count: int, what: str) -> None:
    if count > LARGEST_COUNT:
        raise ValueError(f"the graph has {count:,} {what}; the limit is {LARGEST_COUNT:,}.")


def _range_of(weights: np.ndarray) -> tuple[float, float] | None:
    """Block by block, so that the weights come from memory only once. NaN is passed on."""
    if not weights.size:
        return None
    ends = np.array([(weights[part].min(), weights[part].max()) for part in spans(len(weights), 1 << 17)])
    return float(ends.min()), float(ends.max())


@dataclass(frozen=True)
class EdgeList:
    """Edges as three columns. Two nodes may be joined more than once.

    `row_starts` is given if the edges are distinct and sorted, as in a CSR matrix.
    """

    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    row_starts: np.ndarray | None = None

    @cached_property
    def weight_range(self) -> tuple[float, float] | None:
        return _range_of(self.weights)

    def symmetrized(self) -> EdgeList:
        """Add the reverse of every edge but the loops, which are their own reverse."""
        proper = self.sources != self.targets
        return EdgeList(
            np.concatenate([self.sources, self.targets[proper]]),
            np.concatenate([self.targets, self.sources[proper]]),
            np.concatenate([self.weights, self.weights[proper]]),
        )


@dataclass(frozen=True)
class Adjacency:
    """Edges as a square matrix of weights, which count only where `present` is true."""

    weights: np.ndarray
    present: np.ndarray


@dataclass(frozen=True)
class Graph:
    """The edges stay in the form they came in until a strategy asks for the other one."""

    node_count: int
    edges: EdgeList | Adjacency
    labels: pd.Index | None = None
    directed: bool = True

    @cached_property
    def edge_count(self) -> int:
        """The length of `edge_list`, which a dense graph need not build for this."""
        if isinstance(self.edges, EdgeList):
            return len(self.edge_list.weights)
        stored, loops = np.count_nonzero(self.edges.present), np.count_nonzero(self.edges.present.diagonal())
        return int(stored if self.directed else 2 * stored - loops)

    @cached_property
    def _weights(self) -> np.ndarray:
        edges = self.edges
        return edges.weights[edges.present] if isinstance(edges, Adjacency) else edges.weights

    @cached_property
    def weight_range(self) -> tuple[float, float] | None:
        """The least and the greatest weight, if there is an edge."""
        return self.edges.weight_range if isinstance(self.edges, EdgeList) else _range_of(self._weights)

    @cached_property
    def has_integer_weights(self) -> bool:
        # A look at the first few usually settles it.
        return all(np.array_equal(part, np.rint(part)) for part in (self._weights[:100], self._weights))

    @property
    def has_equal_weights(self) -> bool:
        return self.weight_range is None or self.weight_range[0] == self.weight_range[1]

    @cached_property
    def branching_factor(self) -> float | None:
        """How many times a search's frontier grows in a step: about one in a mesh, the degree at random.

        It comes from the first few steps from one node, so it is known only if the edges are sorted.
        """
        edges = self.edges
        if not isinstance(edges, EdgeList) or edges.row_starts is None or not len(edges.sources):
            return None
        frontier, is_seen = edges.sources[[len(edges.sources) // 2]], np.zeros(self.node_count, bool)
        branching_factor = None
        for _ in range(_PROBE_LEVELS):
            is_seen[frontier] = True
            firsts = edges.row_starts[frontier]
            degrees = edges.row_starts[frontier + 1] - firsts
            ends = np.cumsum(degrees)
            # In a small graph, a longer search would slow down for lack of new nodes.
            if ends[-1] > min(_PROBE_EDGES, self.node_count // 2):
                return branching_factor
            reached = edges.targets[np.repeat(firsts + degrees - ends, degrees) + np.arange(ends[-1])]
            frontier = np.unique(reached[~is_seen[reached]])
            branching_factor = len(frontier) / len(degrees)
            if not branching_factor:
                break
        return 1.0  # the ratio of frontiers that stayed so small is mere chance

    def unweighted(self) -> Graph:
        return replace(
            self, edges=replace(self.edges, weights=np.broadcast_to(1.0, self.edges.weights.shape))
        )

    @cached_property
    def edge_list(self) -> EdgeList:
        edges = self.edges
        if isinstance(edges, Adjacency):
            nodes, counts = (
                np.arange(self.node_count, dtype=np.int32),
                np.count_nonzero(edges.present, axis=1),
            )
            targets = np.broadcast_to(nodes, edges.present.shape)[edges.present]
            edges = EdgeList(
                np.repeat(nodes, counts), targets, self._weights, np.append(0, np.cumsum(counts))
            )
        return edges if self.directed else edges.symmetrized()

    def conversion_work(self, *, is_sorted: bool = False) -> Work:
        """The host's work to make `edge_list`, or `sparse` if it must be sorted."""
        is_dense = isinstance(self.edges, Adjacency)
        has_order = self.directed and (isinstance(self.edges, Adjacency) or self.edges.row_starts is not None)
        sorting = self.edge_count if is_sorted and not has_order else 0
        return Work(host_sorted=sorting, host_steps=5 * self.node_count**2 * is_dense)

    def sparse(self, merge: np.ufunc) -> scipy.sparse.csr_array:
        """A CSR matrix with sorted indices, in which a stored zero is an edge. Do not write to it."""
        edges, size = self.edge_list, self.node_count
        weights, columns, row_starts = edges.weights, edges.targets, edges.row_starts
        if row_starts is None:
            cells = edges.sources.astype(np.int64) * size + columns
            if np.any(cells[1:] <= cells[:-1]):
                order = np.argsort(cells)
                cells = cells[order]
                starts = np.flatnonzero(np.diff(cells, prepend=-1))
                cells, columns = cells[starts], columns[order[starts]]
                weights = merge.reduceat(weights[order], starts)
            row_starts = np.searchsorted(cells, np.arange(size + 1) * size)
        # SciPy's routines want contiguous arrays that they could write to.
        weights, columns = (np.require(x, requirements=["C", "W"]) for x in (weights, columns))
        return scipy.sparse.csr_array((weights, columns, row_starts.astype(np.int32)), shape=(size, size))

    def positions(self, nodes: Any, argument: str) -> np.ndarray:
        """Turn the caller's nodes (labels, or numbers for a matrix) into an array of the same shape."""
        if self.labels is not None:
            single = isinstance(nodes, tuple) or not pd.api.types.is_list_like(nodes)
            wanted = pd.Index([nodes] if single else list(nodes), tupleize_cols=False)
            found = self.labels.get_indexer(wanted)
            if np.any(found < 0):
                raise KeyError(
                    f"{argument} names {wanted[found < 0].tolist()[:5]}, which no edge touches. "
                    f"The graph's nodes begin with {self.labels[:5].tolist()}."
                )
            return found.reshape(()) if single else found
        numbers = np.asarray(nodes)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(
                f"{argument} must hold node numbers, not {numbers.dtype}. "
                "To name nodes, pass the graph as a DataFrame of edges."
            )
        outside = (numbers < -self.node_count) | (numbers >= self.node_count)
        if np.any(outside):
            raise ValueError(
                f"{argument} holds {numbers[outside][0]}, but nodes run from 0 to {self.node_count - 1}."
            )
        return np.asarray(numbers.astype(np.intp) % max(self.node_count, 1))


@dataclass(frozen=True)
class DenseMatrix:
    """A graph's matrix, padded to `size`. It is filled when first read, so that planning allocates nothing.

    `merge` joins parallel edges, and `absent` must be its identity. Each node gets a loop of weight `loop`.
    """

    graph: Graph
    absent: float
    merge: np.ufunc
    loop: float
    size: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size

    @cached_property
    def _filled(self) -> np.ndarray:
        graph = self.graph
        matrix = aligned_empty(self.shape, self.dtype)
        matrix.fill(self.absent)
        if isinstance(graph.edges, EdgeList):
            edges = graph.edge_list
            cells = edges.sources.astype(np.int64) * self.size + edges.targets
            self.merge.at(matrix.reshape(-1), cells, edges.weights.astype(self.dtype))
        else:
            np.copyto(
                matrix[: graph.node_count, : graph.node_count], graph.edges.weights, where=graph.edges.present
            )
        diagonal = self.merge(matrix.diagonal(), self.loop)
        if isinstance(graph.edges, Adjacency) and not graph.directed:
            matrix = self.merge(matrix, matrix.T)
        np.fill_diagonal(matrix, diagonal)
        return matrix

    def __getitem__(self, region: Any) -> np.ndarray:
        return self._filled[region]
