"""The problem that all path strategies solve, and SciPy's way of solving it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.csgraph

from tpuapps.graph.graph import Graph
from tpuapps.graph.paths.semirings import PathSemiring
from tpuapps.runtime import HostStrategy, Residents, Target, UnsupportedError, Work

NO_PREDECESSOR = -9999


class Paths(NamedTuple):
    """A row for each start. `progress` is what an unfinished strategy needs for its next round."""

    values: Any
    predecessors: Any = None
    progress: Any = None


@dataclass(frozen=True)
class PathSearch:
    """The best paths from `starts`, or from every node. `progress` belongs to the strategy."""

    graph: Graph
    semiring: PathSemiring
    starts: np.ndarray | None = None
    wants_predecessors: bool = False
    progress: Any = None
    residents: Residents = field(default_factory=Residents)

    @property
    def start_count(self) -> int:
        return self.graph.node_count if self.starts is None else len(self.starts)

    @property
    def can_diverge(self) -> bool:
        """Whether some edge improves a path, so that a cycle might."""
        return any(
            self.semiring.is_better(weight, self.semiring.one) for weight in self.graph.weight_range or ()
        )

    @property
    def dtype(self) -> np.dtype:
        """float32 where it is exact: it takes half the time, and a TPU need not emulate it."""
        largest = max(map(abs, self.graph.weight_range or (0,)))
        is_exact = self.semiring.times is not np.multiply and 2 * largest * self.graph.node_count < 2**24
        return np.dtype(np.float32 if is_exact and self.graph.has_integer_weights else np.float64)


class BySciPy(HostStrategy[PathSearch, Paths]):
    def work(self, problem: PathSearch, target: Target) -> Work:
        if problem.semiring.name not in ("min-plus", "max-plus", "or-and"):
            raise UnsupportedError(f'SciPy has no "{problem.semiring.name}" paths')
        nodes, edges = problem.graph.node_count, problem.graph.edge_count
        # With few edges to a node, a search reaches few nodes, or at least keeps few of them waiting.
        busy = min(max((edges / nodes - 1) / 2, 0.05), 1)
        busy *= 0.5 if problem.graph.has_equal_weights else 1  # no waiting node then moves up the heap
        search = 4 * edges + 36 * busy * nodes * math.log2(nodes + 1)
        reweighting = 2 * nodes * edges if problem.can_diverge else 0
        steps = 24 * edges + 20 * nodes + reweighting + problem.start_count * search
        return problem.graph.conversion_work(is_sorted=True) + Work(host_calls=10, host_steps=steps)

    def run(self, problem: PathSearch) -> Paths:
        semiring = problem.semiring
        sign = -1 if semiring.name == "max-plus" else 1
        matrix = problem.graph.sparse(semiring.plus) * sign
        if np.any(matrix.diagonal() < 0):
            raise semiring.cycle_error()
        # SciPy's Floyd-Warshall, which "auto" may choose, can take a weight of zero for a missing edge.
        method = "auto" if matrix.data.all() else "J" if problem.can_diverge else "D"
        try:
            result = scipy.sparse.csgraph.shortest_path(
                matrix, method, return_predecessors=problem.wants_predecessors, indices=problem.starts
            )
        except scipy.sparse.csgraph.NegativeCycleError:
            raise semiring.cycle_error() from None
        if problem.wants_predecessors:
            return Paths(*result)
        if semiring.name == "or-and":
            return Paths(np.isfinite(result).astype(np.float64))
        return Paths(result if sign == 1 else 0 - result)
