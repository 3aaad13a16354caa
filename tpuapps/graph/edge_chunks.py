"""Feeding a list of edges to kernels, a chunk at a time if it does not fit in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.graph.graph import Graph
from tpuapps.runtime import Budget, Residents, Target, Tile, Work

# A CPU's gathers and scatters slow down once the vector that they index leaves its cache.
_NODES_IN_CACHE = 1 << 17


@dataclass(frozen=True)
class EdgeChunks:
    """Chunks of about equal length, padded to `size` edges.

    Padding joins node -1 to itself: gathers read node 0, and scatters drop it.
    """

    graph: Graph
    size: int
    nbytes: int
    residents: Residents

    @classmethod
    def fitting(
        cls,
        graph: Graph,
        residents: Residents,
        budget: Budget,
        *,
        edge_bytes: float,
        node_bytes: float,
        at_most: int | None = None,
    ) -> EdgeChunks:
        fixed_bytes = budget.bucket(graph.node_count) * node_bytes
        size = budget.by_memory_alone().batch(graph.edge_count, edge_bytes, fixed_bytes=fixed_bytes)
        size = min(size, at_most or size)
        nbytes = int(fixed_bytes + size * edge_bytes)
        return cls(graph, size, nbytes, residents)

    @property
    def count(self) -> int:
        return max(ceil_divide(self.graph.edge_count, self.size), 1)

    @property
    def length(self) -> int:
        return max(ceil_divide(self.graph.edge_count, self.count), 1)

    def span(self, first: int) -> slice:
        return slice(first, min(first + self.length, self.graph.edge_count))

    def ends(self, first: int) -> list[Any]:
        edges = self.graph.edge_list
        columns = {"sources": edges.sources, "targets": edges.targets}
        return [
            self.residents.keep(name, Tile(x, (self.span(first),), (self.size,), -1))
            for name, x in columns.items()
        ]

    def weights(self, first: int, dtype: Any) -> Any:
        return self.residents.keep(
            "weights",
            Tile(self.graph.edge_list.weights, (self.span(first),), (self.size,), 0, dtype),
        )


def cache_misses(graph: Graph, target: Target) -> int:
    """How many times slower a scatter is for the size of the vector that it writes."""
    return 2 if target.prefers_cached_blocks and graph.node_count > _NODES_IN_CACHE else 1


def pass_work(graph: Graph, target: Target, lanes: int = 1) -> Work:
    """One gather and one scatter over all edges, of a row of `lanes` values each."""
    edges, values = graph.edge_count, lanes * (graph.edge_count + graph.node_count)
    # A serial scatter takes a row's values one by one.
    scattered = cache_misses(graph, target) * (values if target.has_serial_kernels else edges)
    return Work(gathered=edges, scattered=scattered, elementwise=10 * values, loop_trips=1)


def estimated_diameter(graph: Graph) -> float:
    """A guess at the edges in the longest of the best paths. Thin graphs may be road maps or meshes."""
    nodes = graph.node_count
    return min(
        1.5 * math.log2(nodes + 1) + (2 * math.sqrt(nodes) if graph.edge_count < 7 * nodes else 0), nodes
    )


def find_roots(parents: Array) -> Array:
    """Point every node at the root of its tree. Each jump halves the depth."""

    def jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
        grandparents = core.gather(state[0], state[0])
        return grandparents, core.any(grandparents != state[0])

    return core.while_loop(lambda state: state[1], jump, (parents, np.True_))[0]
