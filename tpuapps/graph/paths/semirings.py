"""The ways of valuing paths: how edges add up along one, and which of two paths is better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.csgraph import NegativeCycleError

from tpuapps import core
from tpuapps.core import Array


@dataclass(frozen=True)
class PathRule:
    """`best` is "min" or "max". `absent` is the value of no path, and `empty` that of a path of no edge."""

    semiring: str
    best: str
    along: np.ufunc
    absent: float
    empty: float

    @property
    def merge(self) -> np.ufunc:
        return np.minimum if self.best == "min" else np.maximum

    def is_better(self, new: Any, old: Any) -> Any:
        """False for NaN, which only a product of zero and infinity gives."""
        return new < old if self.best == "min" else new > old

    def extend(self, path: Array, edge: Array) -> Array:
        return getattr(core, self.along.__name__)(path, edge)

    def cycle_error(self) -> Exception:
        if self.semiring == "min-plus":
            return NegativeCycleError(
                "graph.shortest_path: the graph has a negative cycle, so some paths have no least length. "
                "Remove the cycle; in an undirected graph any negative edge is one."
            )
        return ValueError(
            f'graph.closure: under "{self.semiring}" a cycle improves a path each time round, '
            "so no path is best. Remove the cycle; longest paths need a directed acyclic graph."
        )


RULES = {
    rule.semiring: rule
    for rule in (
        PathRule("min-plus", "min", np.add, np.inf, 0),
        PathRule("max-plus", "max", np.add, -np.inf, 0),
        PathRule("max-min", "max", np.minimum, -np.inf, np.inf),
        PathRule("min-max", "min", np.maximum, np.inf, -np.inf),
        PathRule("max-mul", "max", np.multiply, 0, 1),
        PathRule("min-mul", "min", np.multiply, np.inf, 1),
        PathRule("or-and", "max", np.minimum, 0, 1),
    )
}
