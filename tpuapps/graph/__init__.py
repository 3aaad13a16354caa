"""Paths, spanning trees, components and PageRank, for dense matrices, sparse matrices and tables of edges."""

from scipy.sparse.csgraph import NegativeCycleError

from tpuapps.graph._components import connected_components
from tpuapps.graph._pagerank import pagerank
from tpuapps.graph._paths import bfs, closure, shortest_path
from tpuapps.graph._spanning import minimum_spanning_tree

__all__ = [
    "NegativeCycleError",
    "bfs",
    "closure",
    "connected_components",
    "minimum_spanning_tree",
    "pagerank",
    "shortest_path",
]
