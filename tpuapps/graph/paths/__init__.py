"""Shortest paths, closures and breadth-first search."""
