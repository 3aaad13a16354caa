"""Paths, spanning trees, components and PageRank, for dense matrices, sparse matrices and tables of edges."""

from scipy.sparse.csgraph import NegativeCycleError

from tpuapps.graph.components import connected_components
from tpuapps.graph.pagerank import pagerank
from tpuapps.graph.paths.searches import bfs, closure, shortest_path
from tpuapps.graph.spanning import minimum_spanning_tree

__all__ = [
    "NegativeCycleError",
    "bfs",
    "closure",
    "connected_components",
    "minimum_spanning_tree",
    "pagerank",
    "shortest_path",
]
