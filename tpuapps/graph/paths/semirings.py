"""The ways of valuing paths: how edges add up along one, and which of two paths is better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.csgraph import NegativeCycleError

from tpuapps import core
from tpuapps.core import Array


@dataclass(frozen=True)
class PathSemiring:
    """`best` is "min" or "max". `zero` is the value of no path, and `one` that of a path of no edge."""

    name: str
    best: str
    times: np.ufunc
    zero: float
    one: float

    @property
    def plus(self) -> np.ufunc:
        return np.minimum if self.best == "min" else np.maximum

    def is_better(self, new: Any, old: Any) -> Any:
        """False for NaN, which only a product of zero and infinity gives."""
        return new < old if self.best == "min" else new > old

    def extend(self, path: Array, edge: Array) -> Array:
        return getattr(core, self.times.__name__)(path, edge)

    def cycle_error(self) -> Exception:
        if self.name == "min-plus":
            return NegativeCycleError(
                "graph.shortest_path: the graph has a negative cycle, so some paths have no least length. "
                "Remove the cycle; in an undirected graph any negative edge is one."
            )
        return ValueError(
            f'graph.closure: under "{self.name}" a cycle improves a path each time round, '
            "so no path is best. Remove the cycle; longest paths need a directed acyclic graph."
        )


PATH_SEMIRINGS = {
    semiring.name: semiring
    for semiring in (
        PathSemiring("min-plus", "min", np.add, np.inf, 0),
        PathSemiring("max-plus", "max", np.add, -np.inf, 0),
        PathSemiring("max-min", "max", np.minimum, -np.inf, np.inf),
        PathSemiring("min-max", "min", np.maximum, np.inf, -np.inf),
        PathSemiring("max-mul", "max", np.multiply, 0, 1),
        PathSemiring("min-mul", "min", np.multiply, np.inf, 1),
        PathSemiring("or-and", "max", np.minimum, 0, 1),
    )
}
